"""Layers that run over windows of steps. Their rows are time and batch merged, with time leading."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from scst_jax.envs.one_hot import ABSENT, OneHot

from .layers import Head, matmul, torch_uniform

Initializer = Callable[..., Array]
Restarts = Bool[Array, "time batch"] | None
"""The steps that begin an episode, and so clear the memory. None if no step does."""

HE: Initializer = nn.initializers.he_uniform()


def glorot(gain: float) -> Initializer:
    return nn.initializers.variance_scaling(gain**2, "fan_avg", "uniform")


class GlorotHead(Head):
    def init(self, key: PRNGKeyArray, fan_in: int) -> dict[str, Array]:
        kernel = glorot(self.gain)(key, (fan_in, self.features), jnp.float32)
        return {"kernel": kernel, "bias": jnp.zeros(self.features, jnp.float32)}


class UniformHead(Head):
    def init(self, key: PRNGKeyArray, fan_in: int) -> dict[str, Array]:
        drawn = torch_uniform(fan_in)[0](key, (fan_in + 1, self.features), jnp.float32)
        return {"kernel": drawn[:-1], "bias": drawn[-1]}


def lookup(table: Float[Array, "inputs width"], indices: Int[Array, "rows parts ones"]) -> Array:
    """The product with the table of rows that are each some `OneHot` parts side by side."""
    rows, parts, _ = indices.shape
    size = len(table) // parts
    # What is absent reads a spare row. A CPU takes 80 times as long over a scatter that is out of bounds.
    places = indices + size * jnp.arange(parts, dtype=jnp.int32)[:, None]
    places = jnp.where((indices >= 0) & (indices < size), places, len(table)).reshape(rows, -1)
    padded = jnp.pad(table, ((0, 1), (0, 0)))

    def add(total: Array, place: Array) -> tuple[Array, None]:
        return total + padded.at[place].get(mode="promise_in_bounds", wrap_negative_indices=False), None

    # A loop, or XLA would repeat the lookups inside every operation that reads their sum.
    return jax.lax.scan(add, jnp.zeros((rows, table.shape[1]), table.dtype), places.T)[0]


def _in_parts(x: OneHot) -> Int[Array, "rows parts ones"]:
    return x.indices.reshape(len(x.indices), -1, x.indices.shape[-1])


class Linear(nn.Module):
    """An affine layer with a chosen start. For a `OneHot` it adds up rows in place of a product."""

    features: int
    kernel_init: Initializer
    bias_init: Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(self, x: Float[Array, "rows inputs"] | OneHot) -> Float[Array, "rows features"]:
        inputs = x.size * _in_parts(x).shape[1] if isinstance(x, OneHot) else x.shape[-1]
        kernel = self.param("kernel", self.kernel_init, (inputs, self.features), jnp.float32)
        bias = self.param("bias", self.bias_init, (self.features,), jnp.float32)
        return (lookup(kernel, _in_parts(x)) if isinstance(x, OneHot) else matmul(x, kernel)) + bias


def composed(first: Linear, second: Linear, x: Float[Array, "rows inputs"] | OneHot) -> Array:
    """`second(first(x))`. For many rows of a `OneHot`, it is computed once for each place and looked up."""
    if not isinstance(x, OneHot) or len(x.indices) <= 2 * x.size:
        return second(first(x))
    outputs = second(first(OneHot(jnp.append(jnp.arange(x.size), ABSENT)[:, None], x.size)))
    return lookup(outputs[:-1] - outputs[-1], _in_parts(x)) + outputs[-1]


def steps_since(restarts: Bool[Array, "time batch"], elapsed: Any) -> Int[Array, "time batch"]:
    """Each step's number within its episode, for windows that begin `elapsed` steps into one."""
    time = jnp.arange(len(restarts), dtype=jnp.int32)[:, None]
    return time - jax.lax.cummax(jnp.where(restarts, time, -elapsed), axis=0)


def _scan(advance: Callable[..., Array], start: Array, restarts: Restarts, *inputs: Array) -> Array:
    """Every state of `state = advance(state, *inputs)`, with the state zeroed at restarts."""

    def step(state: Array, now: tuple[Any, ...]) -> tuple[Array, Array]:
        state = advance(_cleared(state, now[0]), *now[1:])
        return state, state

    if len(inputs[0]) == 1:
        return step(start, jax.tree.map(lambda x: x[0], (restarts, *inputs)))[0][None]
    return jax.lax.scan(step, start, (restarts, *inputs))[1]


def _cleared(state: Array, restarts: Array | None) -> Array:
    return state if restarts is None else jnp.where(restarts[..., None], 0, state)


def _previous(start: Array, states: Array, restarts: Restarts) -> Array:
    return _cleared(jnp.concatenate([start[None], states[:-1]]), restarts)


# Both recurrences have their own derivative rules, which leave in the loop only what must be sequential.


@jax.custom_jvp
def gated_recurrence(
    start: Float[Array, "batch width"],
    gate: Float[Array, "time batch width"],
    drive: Float[Array, "time batch width"],
    restarts: Restarts,
) -> Float[Array, "time batch width"]:
    """s_t = a_t s_{t-1} + (1 - a_t) u_t, where a is `gate` and u is `drive`."""
    return _scan(lambda s, a, u: a * s + (1 - a) * u, start, restarts, gate, drive)


@gated_recurrence.defjvp
def _gated_tangent(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    (start, gate, drive, restarts), (d_start, d_gate, d_drive, _) = primals, tangents
    states = gated_recurrence(*primals)
    direct = d_gate * (_previous(start, states, restarts) - drive) + (1 - gate) * d_drive
    return states, _scan(lambda d_state, a, direct: a * d_state + direct, d_start, restarts, gate, direct)


@jax.custom_jvp
def relu_recurrence(
    start: Float[Array, "batch width"],
    drive: Float[Array, "time batch width"],
    kernel: Float[Array, "width width"],
    restarts: Restarts,
) -> Float[Array, "time batch width"]:
    """h_t = relu(u_t + h_{t-1} W), where u is `drive` and W is `kernel`."""
    return _scan(lambda h, u: nn.relu(u + h @ kernel), start, restarts, drive)


@relu_recurrence.defjvp
def _relu_tangent(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    (start, _, kernel, restarts), (d_start, d_drive, d_kernel, _) = primals, tangents
    states = relu_recurrence(*primals)
    previous = _previous(start, states, restarts)
    d_drive += jax.jvp(lambda kernel: matmul(previous, kernel), (kernel,), (d_kernel,))[1]

    def advance(d_state: Array, d_drive: Array, state: Array) -> Array:
        return jnp.where(state > 0, d_drive + d_state @ kernel, 0)

    return states, _scan(advance, d_start, restarts, d_drive, states)
