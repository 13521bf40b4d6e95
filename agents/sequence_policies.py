"""The four architectures of the cross-architecture report, as policies for any environment."""

import bisect
import math
from typing import Any, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from scst_jax.envs import Env
from scst_jax.envs.batch import merge_leading, repeat
from scst_jax.envs.config import ConfigError, Count, require
from scst_jax.envs.one_hot import ABSENT, OneHot
from scst_jax.envs.spaces import Space

from .attention import Block, Cache, Layout, layer_norm
from .layers import Head, flatten, orthogonal, torch_uniform
from .policies import Output, Policy, action_heads
from .sequence_layers import (
    HE,
    GlorotHead,
    Initializer,
    Linear,
    Restarts,
    UniformHead,
    composed,
    gated_recurrence,
    glorot,
    relu_recurrence,
    steps_since,
)

Inputs = Float[Array, "rows inputs"] | OneHot
Features = Float[Array, "rows width"]


class _Named(nn.Module):
    """Gives a value a name to be recorded by."""

    def __call__(self, x: Array) -> Array:
        return x


def _inputs(observation: PyTree) -> Inputs:
    single = isinstance(observation, OneHot) and observation.indices.ndim == 2
    return observation if single else flatten(observation)


def _example(env: Env) -> PyTree:
    """A batch of one observation, in shapes alone."""
    return jax.eval_shape(lambda env: repeat(env.reset(jax.random.key(0))[1], 1), env)


class SequencePolicy(Policy):
    """An episode so far becomes the layer `features`, which affine `heads` read for the action and value.

    A subclass defines `memory` and `encode`. Acting is `encode` on windows of one step.
    """

    width: Count = 256
    initial_log_std: float = 0.0

    recurrent = True

    def memory(self, inputs: Inputs, steps: int) -> PyTree:
        """The carry at the start of one episode, with room for `steps`. `inputs` gives shapes alone."""
        raise NotImplementedError

    def encode(self, carry: PyTree, inputs: Inputs, time: int, restarts: Restarts) -> tuple[PyTree, Features]:
        """The features of windows of `time` steps, and for windows of one step the next carry."""
        raise NotImplementedError

    @property
    def head(self) -> type[Head]:
        return GlorotHead

    @property
    def width_step(self) -> int:
        """The width must be a multiple of this."""
        return 1

    def initial_carry_in(self, env: Env) -> PyTree:
        # An episode's last observation is seen too, for its value.
        return self.memory(jax.eval_shape(_inputs, _example(env)), env.horizon + 1)

    def forward(self, *inputs: PyTree, space: Space) -> tuple[Any, ...]:
        carry, observation, *window = inputs
        time, restarts = window or (1, None)
        x = _inputs(observation)
        if carry is None:
            carry = repeat(self.memory(x, 0), len(jax.tree.leaves(x)[0]) // time)
        carry, features = self.encode(carry, x, time, restarts)
        distribution, others = action_heads(
            _Named(name="features")(features),
            observation,
            space,
            self.initial_log_std,
            lambda name, size: self.head(name, size, 0.1),
            self.head("value", 1),
        )
        return carry, distribution, others["value"][:, 0]

    def init(self, key: PRNGKeyArray, observation: PyTree, space: Space) -> dict[str, PyTree]:
        return dict(self.module(space).init(key, None, observation))

    def unroll(
        self,
        variables: PyTree,
        carry: PyTree,
        observations: PyTree,
        first: Bool[Array, "time batch"],
        space: Space,
    ) -> Output:
        window = len(first), None if carry is None else first
        _, distribution, value = self.module(space).apply(
            variables, carry, merge_leading(observations), *window
        )  # type: ignore[misc]
        return Output(distribution, value)

    def parameters(self, env: Env) -> int:
        """How many numbers it learns in this environment."""

        def init(observation: PyTree) -> PyTree:
            return self.init(jax.random.key(0), observation, env.action_space)

        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(init, _example(env))["params"]))

    def matched(self, parameters: int, env: Env) -> Self:
        """The same policy at the width whose count of parameters is nearest to this one."""
        require("parameters", parameters, Count)

        def resized(steps: int) -> Any:
            return self.replace(width=steps * self.width_step)

        # Each architecture has a square matrix, which bounds the width.
        options = range(1, math.isqrt(parameters) // self.width_step + 2)
        above = 1 + bisect.bisect(options, parameters, key=lambda steps: resized(steps).parameters(env))
        nearest = resized(max(1, above - 1)), resized(above)
        return min(nearest, key=lambda policy: abs(policy.parameters(env) - parameters))


class _Recurrence(nn.Module):
    kernel_init: Initializer
    bias_init: Initializer

    @nn.compact
    def __call__(self, start: Array, drive: Float[Array, "time batch width"], restarts: Restarts) -> Array:
        width = drive.shape[-1]
        kernel = self.param("kernel", self.kernel_init, (width, width), jnp.float32)
        bias = self.param("bias", self.bias_init, (width,), jnp.float32)
        return relu_recurrence(start, drive + bias, kernel, restarts)


class RNNPolicy(SequencePolicy):
    """h_t = relu(W_in x_t + b_in + W_rec h_{t-1} + b_rec), in the layers `input` and `recurrent`."""

    initialization: Literal["report", "uniform"] = "report"
    """He inputs and 0.8 times an orthogonal recurrence, or all weights and biases within 1 / sqrt(width)."""

    @property
    def head(self) -> type[Head]:
        return GlorotHead if self.initialization == "report" else UniformHead

    def memory(self, inputs: Inputs, steps: int) -> Array:
        return jnp.zeros(self.width, jnp.float32)

    def encode(self, carry: Array, inputs: Inputs, time: int, restarts: Restarts) -> tuple[Array, Features]:
        if self.initialization == "report":
            incoming, recurrent, bias = HE, orthogonal(0.8), nn.initializers.zeros
        else:
            incoming = recurrent = bias = torch_uniform(self.width)[0]
        drive = Linear(self.width, incoming, bias, name="input")(inputs).reshape(time, -1, self.width)
        states = _Recurrence(recurrent, bias, name="recurrent")(carry, drive, restarts)
        return states[-1], merge_leading(states)


class FrameStackPolicy(SequencePolicy):
    """Two ReLU layers over the latest observations, oldest first, with zeros before the episode's start."""

    frames: Count = 8

    def memory(self, inputs: Inputs, steps: int) -> Array:
        if isinstance(inputs, OneHot):
            return jnp.full((self.frames - 1, inputs.indices.shape[-1]), ABSENT, jnp.int32)
        return jnp.zeros((self.frames - 1, inputs.shape[-1]), jnp.float32)

    def encode(self, carry: Array, inputs: Inputs, time: int, restarts: Restarts) -> tuple[Array, Features]:
        latest, blank = (inputs.indices, ABSENT) if isinstance(inputs, OneHot) else (inputs, 0)
        history = jnp.concatenate([carry.swapaxes(0, 1), latest.reshape(time, len(carry), -1)])
        stack = jnp.stack([history[frame : frame + time] for frame in range(self.frames)], 2)
        if restarts is not None:
            lags = jnp.arange(self.frames)[::-1, None]
            stack = jnp.where(lags > steps_since(restarts, self.frames)[..., None, None], blank, stack)
        stack = merge_leading(stack)
        x: Any = OneHot(stack, inputs.size) if isinstance(inputs, OneHot) else flatten(stack)
        for layer in range(2):
            x = nn.relu(Linear(self.width, HE, name=f"hidden_{layer}")(x))
        return history[time:].swapaxes(0, 1), x


class SSMPolicy(SequencePolicy):
    """Gated diagonal linear recurrences, each followed by a ReLU layer, whose last output is `features`."""

    layers: Count = 2

    def memory(self, inputs: Inputs, steps: int) -> tuple[Array, ...]:
        return (jnp.zeros(self.width, jnp.float32),) * self.layers

    def encode(self, carry: PyTree, inputs: Inputs, time: int, restarts: Restarts) -> tuple[PyTree, Features]:
        x: Any = inputs
        ends, shape = [], (time, -1, self.width)
        for layer, start in enumerate(carry):
            to_drive = Linear(self.width, glorot(1), name=f"input_{layer}")
            to_gate = Linear(self.width, glorot(0.5), nn.initializers.ones, name=f"gate_{layer}")
            drive = to_drive(x)
            gate = nn.sigmoid(composed(to_drive, to_gate, x))
            states = gated_recurrence(start, gate.reshape(shape), drive.reshape(shape), restarts)
            x = nn.relu(Linear(self.width, glorot(1), name=f"output_{layer}")(merge_leading(states)))
            ends.append(states[-1])
        return tuple(ends), x


class TransformerPolicy(SequencePolicy):
    """Pre-norm blocks that attend to the whole episode so far, with learned positions and a final norm."""

    layers: Count = 2
    heads: Count = 4
    context: Count = 512
    """Positions. In a longer episode, the memory is cleared after each stretch of this many steps."""

    @property
    def width_step(self) -> int:
        return self.heads

    def validate(self) -> None:
        if self.width % self.heads:
            raise ConfigError(f"width is {self.width}, but must be a multiple of heads, {self.heads}.")

    def memory(self, inputs: Inputs, steps: int) -> tuple[Array | None, tuple[Cache | None, ...]]:
        if not steps:
            return None, (None,) * self.layers
        blank = jnp.zeros((self.heads, min(steps, self.context), self.width // self.heads), jnp.float32)
        return jnp.int32(0), (Cache(blank, blank),) * self.layers

    def encode(self, carry: PyTree, inputs: Inputs, time: int, restarts: Restarts) -> tuple[PyTree, Features]:
        cached, caches = carry
        capacity = self.context if cached is None else caches[0].keys.shape[2]
        never = jnp.zeros((time, 1), bool)
        steps = steps_since(never if restarts is None else restarts, 0 if cached is None else cached)
        layout = Layout(steps % capacity, cached)
        table = nn.Embed(
            self.context, self.width, embedding_init=nn.initializers.normal(0.02), name="positions"
        )
        tokens = Linear(self.width, glorot(1), name="input")(inputs).reshape(time, -1, self.width)
        z, advanced = merge_leading(tokens + table(layout.positions)), []
        for layer, cache in enumerate(caches):
            cache, z = Block(self.heads, name=f"block_{layer}")(cache, z, layout)
            advanced.append(cache)
        return ((layout.positions[-1] + 1) % capacity, tuple(advanced)), layer_norm("norm")(z)
