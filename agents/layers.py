"""Flax layers for small, fast networks. They work in users' own modules too."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from scst_jax.envs.config import ConfigError, unknown
from scst_jax.envs.one_hot import OneHot
from scst_jax.theory.fusion import unfused

NARROW = 16
"""Below this width, copying inputs side by side is cheaper than a second product."""
THIN = 16
"""A matrix up to this width costs next to nothing to transpose."""


@jax.custom_jvp
def tanh(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`jnp.tanh`, with a derivative that takes one pass over the activations."""
    return jnp.tanh(x)


tanh.defjvps(lambda tangent, y, _: tangent * (1 - y * y))

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": tanh, "relu": nn.relu, "silu": nn.silu}


@jax.custom_jvp
def _cpu_matmul(x: Float[Array, "batch inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
    return x @ kernel


def _kernel_tangent(tangent: Array, _: Array, x: Array, kernel: Array) -> Array:
    """`x @ tangent`, written so that its transpose, the kernel's gradient, is a fast product.

    XLA's CPU backend runs `x.T @ g` 2 to 15 times slower than a product whose left operand is stored by
    rows. So x is really transposed, or g if that is thin, in a way that XLA cannot undo. A large
    transposition is also five times faster alone than fused with the layer before it.
    """
    inputs, outputs = kernel.shape
    if outputs >= min(inputs, 2 * THIN):
        columns = unfused(jnp.transpose)(x) if min(x.shape) > THIN else lax.optimization_barrier(x.T)
        return lax.dot_general(columns, tangent, (((0,), (0,)), ((), ())))
    product = lax.dot_general(lax.optimization_barrier(tangent.T), x, (((1,), (1,)), ((), ())))
    return lax.optimization_barrier(product).T


_cpu_matmul.defjvps(lambda tangent, _, x, kernel: tangent @ kernel, _kernel_tangent)


def matmul(x: Float[Array, "*batch inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
    """`x @ kernel`, with a faster gradient on a CPU."""
    if jax.default_backend() != "cpu":
        return x @ kernel
    return _cpu_matmul(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)


def flatten(observation: PyTree) -> Float[Array, "batch features"]:
    """A batch of observations, dicts included, as one float vector each."""
    parts = jax.tree.leaves(observation, is_leaf=lambda part: isinstance(part, OneHot))
    arrays = [part.dense() if isinstance(part, OneHot) else part for part in parts]
    leaves = [array.reshape(len(array), -1).astype(jnp.float32) for array in arrays]
    return jnp.concatenate(leaves, axis=-1)


class LowRank(NamedTuple):
    """The vectors `coordinates @ basis`, kept as factors so that `Dense` can skip the wide product."""

    coordinates: Float[Array, "*batch rank"]
    basis: Float[Array, "rank width"]


def expand(x: Array | LowRank) -> Array:
    return x.coordinates @ x.basis if isinstance(x, LowRank) else x


def layer_outputs(
    module: nn.Module, variables: PyTree, inputs: tuple[PyTree, ...], batch: int
) -> dict[str, Array]:
    """Each layer's output by its path, such as `encoder` or `encoder/hidden_0`."""
    _, captured = module.apply(variables, *inputs, capture_intermediates=True, mutable="intermediates")
    layers = {}
    for (*path, _), calls in traverse_util.flatten_dict(captured["intermediates"]).items():
        output = calls[-1]
        if isinstance(output, tuple) and not isinstance(output, LowRank):
            output = output[-1]  # A recurrent cell returns its carry, then its output.
        for suffix, value in output.items() if isinstance(output, dict) else [(None, output)]:
            if path and isinstance(value, jax.Array | LowRank) and expand(value).shape[:1] == (batch,):
                layers["/".join(path if suffix is None else [*path, suffix])] = expand(value)
    return layers


def nested(name: str, output: Array, inner: dict[str, Array]) -> dict[str, Array]:
    """A module's output and its layers' outputs, under the names that they have as part of a larger one."""
    return {name: output} | {f"{name}/{path}": value for path, value in inner.items()}


def named(arrays: dict[str, Array], name: str, what: str = "layer") -> Array:
    if name not in arrays:
        raise unknown(what, name, arrays)
    return arrays[name]


Initializers = Callable[[int], tuple[nn.initializers.Initializer, nn.initializers.Initializer]]
"""A layer's kernel and bias initialisers, given its number of inputs."""


def _in_turn(draw: Callable[[PRNGKeyArray], Array]) -> Callable[[PRNGKeyArray], Array]:
    """Under `vmap` on a CPU, take one key at a time.

    A batch of QR decompositions waits there for XLA's threads. When each thread runs one, all wait for ever.
    """
    return jax.custom_batching.sequential_vmap(draw) if jax.default_backend() == "cpu" else draw


def orthogonal(gain: float = 1.0) -> nn.initializers.Initializer:
    """flax's initialiser, which is safe to vmap over many seeds on a CPU."""

    def init(key: PRNGKeyArray, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> Array:
        return gain * _in_turn(lambda key: nn.initializers.orthogonal()(key, shape, dtype))(key)

    return init


def torch_uniform(fan_in: int) -> tuple[nn.initializers.Initializer, nn.initializers.Initializer]:
    """PyTorch's default for a linear layer."""

    def uniform(key: PRNGKeyArray, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> Array:
        return jax.random.uniform(key, shape, dtype, -1, 1) / math.sqrt(fan_in)

    return uniform, uniform


class Dense(nn.Module):
    """A layer over the concatenation of its inputs. A single `x` may serve a whole batch of `context`."""

    features: int
    activation: Callable[[Array], Array] | None = None
    gain: float = 1.0
    initializers: Initializers | None = None
    """The default is an orthogonal kernel with `gain`, and a zero bias."""

    @nn.compact
    def __call__(self, x: Array | LowRank, context: Array | None = None) -> Float[Array, "*batch features"]:
        x, basis = x if isinstance(x, LowRank) else (x, None)
        width = (x if basis is None else basis).shape[-1]
        fan_in = width + (0 if context is None else context.shape[-1])
        defaults = orthogonal(self.gain), nn.initializers.zeros
        kernel_init, bias_init = defaults if self.initializers is None else self.initializers(fan_in)
        weights = self.param("kernel", kernel_init, (fan_in, self.features), jnp.float32)
        bias = self.param("bias", bias_init, (self.features,), jnp.float32)
        kernel = weights[:width] if basis is None else basis @ weights[:width]
        if context is None:
            y = matmul(x, kernel) + bias
        elif x.shape[-1] < NARROW and x.shape[:-1] == context.shape[:-1]:
            joined = jnp.concatenate([x, context], axis=-1)
            y = matmul(joined, jnp.concatenate([kernel, weights[width:]])) + bias
        else:
            y = matmul(x, kernel) + matmul(context, weights[width:]) + bias
        return y if self.activation is None else self.activation(y)


class MLP(nn.Module):
    """Hidden layers named `hidden_0`, `hidden_1` and so on, each followed by the activation."""

    widths: Sequence[int]
    activation: Callable[[Array], Array] = tanh
    gain: float = math.sqrt(2)
    initializers: Initializers | None = None

    @nn.compact
    def __call__(self, x: Any, context: Array | None = None) -> Float[Array, "*batch width"]:
        for index, width in enumerate(self.widths):
            layer = Dense(width, self.activation, self.gain, self.initializers, name=f"hidden_{index}")
            x, context = layer(x, context), None
        return x


class Head(NamedTuple):
    """One linear output of `Heads`."""

    name: str
    features: int
    gain: float = 1.0
    bias: Any = 0.0

    def init(self, key: PRNGKeyArray, fan_in: int) -> dict[str, Array]:
        kernel = orthogonal(self.gain)(key, (fan_in, self.features), jnp.float32)
        return {"kernel": kernel, "bias": jnp.full(self.features, self.bias, jnp.float32)}


class Heads(nn.Module):
    """Several linear heads, each with its own parameters, computed as one product."""

    @nn.compact
    def __call__(self, x: Array | LowRank, *heads: Head) -> dict[str, Array]:
        x = expand(x)
        params = [self.param(head.name, head.init, x.shape[-1]) for head in heads]
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=-1), *params)
        y, outputs = matmul(x, joined["kernel"]) + joined["bias"], {}
        for head in heads:
            outputs[head.name], y = y[..., : head.features], y[..., head.features :]
        return outputs


class RankProjector(nn.Module):
    """A fixed random orthogonal projection onto `rank` dimensions: less capacity, the same parameters.

    One full basis is drawn per seed and kept in the `constants` collection, so the subspaces of different
    ranks are nested, and a fork can change the rank.
    """

    rank: int
    rescale: bool = False
    """Multiply by sqrt(width / rank), which keeps the expected norm."""
    factored: bool = False
    """Return `LowRank` factors, which our `Dense` accepts."""

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Array | LowRank:
        width = x.shape[-1]
        if not 1 <= self.rank <= width:
            raise ConfigError(f"rank is {self.rank}, but must be from 1 to the layer's width, {width}.")
        full = self.variable(
            "constants",
            "basis",
            lambda: _in_turn(lambda key: jax.random.orthogonal(key, width, dtype=jnp.float32))(
                self.make_rng("params")
            ),
        )
        if self.rank == width:
            return x
        basis = full.value[: self.rank]
        factors = LowRank(matmul(x, basis.T), basis * (math.sqrt(width / self.rank) if self.rescale else 1))
        return factors if self.factored else expand(factors)
