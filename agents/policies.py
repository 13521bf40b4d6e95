"""Actor-critic policies: `step` for acting, `unroll` for training."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from scst_jax.envs import Env
from scst_jax.envs.batch import merge_leading, repeat, where
from scst_jax.envs.config import Config, ConfigError, Count
from scst_jax.envs.spaces import Box, Discrete, Space

from .distributions import Categorical, Distribution, Gaussian, RouteThenControl, as_distribution
from .layers import ACTIVATIONS, MLP, Head, Heads, LowRank, RankProjector, flatten, layer_outputs, tanh


class Output(NamedTuple):
    distribution: Distribution
    value: Float[Array, " batch"]


def per_sample(output: Output) -> Output:
    """Give a shared standard deviation the batch axis that every other leaf has."""

    def widen(part: Any) -> Any:
        if not isinstance(part, Gaussian):
            return part
        return Gaussian(part.mean, jnp.broadcast_to(part.log_std, part.mean.shape))

    return jax.tree.map(widen, output, is_leaf=lambda part: isinstance(part, Gaussian))


class _Compact(nn.Module):
    """Gives a function a flax scope to create layers in."""

    body: Callable[..., Any]

    @nn.compact
    def __call__(self, *inputs: PyTree) -> Any:
        return self.body(*inputs)


class Free(nn.Module):
    """A learned vector that depends on no input, such as log standard deviations."""

    size: int
    initial: Any
    limits: tuple[float, float] | None = None

    @nn.compact
    def __call__(self) -> Float[Array, " size"]:
        value = self.param("value", lambda _: jnp.full(self.size, self.initial, jnp.float32))
        return value if self.limits is None else jnp.clip(value, *self.limits)


def critic(x: Float[Array, "batch inputs"], widths: tuple[int, ...], activation: Any = tanh) -> Array:
    """A value network of its own, with the layers `critic` and `value_head`."""
    return Heads(name="value_head")(MLP(widths, activation, name="critic")(x), Head("value", 1))["value"]


def action_heads(
    features: Array | LowRank,
    observation: PyTree,
    space: Space,
    initial_log_std: float,
    head: Callable[[str, int], Head],
    *others: Head,
) -> tuple[Distribution, dict[str, Array]]:
    """The distribution that any action space needs, from the layer `heads`, and every head's output."""

    def gaussian(mean: Array) -> Gaussian:
        return Gaussian(mean, Free(mean.shape[-1], initial_log_std, name="log_std")())

    heads = Heads(name="heads")
    if isinstance(space, Discrete):
        y = heads(features, head("logits", space.size), *others)
        return Categorical(y["logits"]), y
    if isinstance(space, Box):
        y = heads(features, head("mean", space.size), *others)
        return gaussian(y["mean"]), y
    y = heads(features, head("route", space.routes), head("control", space.controls), *others)
    return RouteThenControl(Categorical(y["route"]), gaussian(y["control"]), observation["routing"]), y


class Policy(Config):
    """A network and the way to run it. Unlike a bare flax module, its coefficients can be swept.

    Subclasses write flax layers in `forward`, as in a compact module. A policy with memory also defines
    `initial_carry`; its `forward` then takes the carry first and returns it first.
    """

    @property
    def separate_critic(self) -> bool:
        """Whether values are cheaper in one batch after the rollout than step by step beside the actions."""
        return False

    @property
    def episode_length(self) -> int | None:
        """Set if `unroll` takes windows of this length to be whole episodes from the native start."""
        return None

    def validate_for(self, env: Env) -> None:
        """Raise `ConfigError` if the policy cannot serve this environment."""

    def initial_carry(self) -> PyTree:
        """The memory at the start of one episode."""
        return ()

    def initial_carry_in(self, env: Env) -> PyTree:
        """The same, for a policy whose memory takes its shape from the environment."""
        return self.initial_carry()

    def forward(self, *inputs: PyTree, space: Space) -> tuple[Any, ...]:
        """`(distribution, value)` for a batch of observations."""
        raise NotImplementedError

    def module(self, space: Space) -> nn.Module:
        return _Compact(functools.partial(self.forward, space=space))

    @property
    def recurrent(self) -> bool:
        return bool(jax.tree.leaves(self.initial_carry()))

    def _inputs(self, carry: PyTree, observation: PyTree) -> tuple[PyTree, ...]:
        return (carry, observation) if self.recurrent else (observation,)

    def init(self, key: PRNGKeyArray, observation: PyTree, space: Space) -> dict[str, PyTree]:
        """Flax variables, from a batch of one observation."""
        return dict(self.module(space).init(key, *self._inputs(repeat(self.initial_carry(), 1), observation)))

    def step(
        self, variables: PyTree, carry: PyTree, observation: PyTree, space: Space
    ) -> tuple[PyTree, Output]:
        """One decision for each of a batch of observations."""
        result = self.module(space).apply(variables, *self._inputs(carry, observation))
        expected = ("carry", "distribution", "value")[not self.recurrent :]
        if type(result) is not tuple or len(result) != len(expected):
            raise ConfigError(f"The network must return a tuple ({', '.join(expected)}).")
        carry, distribution, value = result if self.recurrent else (carry, *result)
        batch = len(jax.tree.leaves(observation)[0])
        if jnp.shape(value) not in ((batch,), (batch, 1)):
            raise ConfigError(f"The network's value has shape {jnp.shape(value)} for a batch of {batch}.")
        return carry, Output(as_distribution(distribution, space, batch), value.reshape(batch))

    def unroll(
        self,
        variables: PyTree,
        carry: PyTree,
        observations: PyTree,
        first: Bool[Array, "time batch"],
        space: Space,
    ) -> Output:
        """Outputs for windows of steps, with time and batch merged. `first` clears the memory.

        A `carry` of None says that each window is one episode from its start.
        """
        if not self.recurrent:
            return self.step(variables, carry, merge_leading(observations), space)[1]

        def advance(carry: PyTree, inputs: tuple[PyTree, Array]) -> tuple[PyTree, Output]:
            observation, first = inputs
            carry, output = self.step(
                variables, where(first, self.initial_carry(), carry), observation, space
            )
            return carry, per_sample(output)

        carry = repeat(self.initial_carry(), first.shape[1]) if carry is None else carry
        return merge_leading(jax.lax.scan(advance, carry, (observations, first))[1])

    def activations(
        self, variables: PyTree, carry: PyTree, observation: PyTree, space: Space
    ) -> dict[str, Array]:
        """Each layer's output by its path, such as `encoder` or `encoder/hidden_0`."""
        batch = len(jax.tree.leaves(observation)[0])
        return layer_outputs(self.module(space), variables, self._inputs(carry, observation), batch)


class FlaxPolicy(Policy):
    """A user's own flax module, which maps a batch of observations to `(distribution, value)`.

    A module with memory has a method `initial_carry()`, and maps `(carry, observation)` to
    `(carry, distribution, value)`.
    """

    network: nn.Module

    def initial_carry(self) -> PyTree:
        return self.network.initial_carry() if hasattr(self.network, "initial_carry") else ()

    def module(self, space: Space) -> nn.Module:
        return self.network


class MLPPolicy(Policy):
    """Separate actor and critic MLPs, initialised as in Stable-Baselines3.

    The layers are `encoder` (the actor's hidden layers), `projector` (with a rank), `heads` and `critic`.
    """

    hidden: tuple[Count, ...] = (64, 64)
    activation: Literal["tanh", "relu", "silu"] = "tanh"
    rank: Count | None = None
    """Project the encoder's output onto this many dimensions."""
    initial_log_std: float = 0.0

    separate_critic = True

    def forward(self, *inputs: PyTree, space: Space) -> tuple[Distribution, Array]:
        (observation,) = inputs
        x, activation = flatten(observation), ACTIVATIONS[self.activation]
        features: Any = MLP(self.hidden, activation, name="encoder")(x)
        if self.rank is not None:
            features = RankProjector(self.rank, name="projector")(features)
        value = critic(x, self.hidden, activation)
        head = functools.partial(Head, gain=0.01)
        return action_heads(features, observation, space, self.initial_log_std, head)[0], value
