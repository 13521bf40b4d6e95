"""The convolutional actor-critic of the traps paper (Appendix P.1)."""

import math

import flax.linen as nn
from jaxtyping import Array, Float, PyTree, Shaped

from scst_jax.envs import Discrete, Env
from scst_jax.envs.config import ConfigError, Count
from scst_jax.envs.spaces import Space

from .convolutions import Conv, flatten_images
from .distributions import Categorical
from .layers import Dense, LowRank, RankProjector, orthogonal, tanh
from .policies import Policy

GAIN = math.sqrt(2)


class _Encoder(nn.Module):
    channels: tuple[int, ...]
    width: int

    @nn.compact
    def __call__(self, x: Shaped[Array, "batch x y channels"]) -> Float[Array, "batch width"]:
        for index, features in enumerate(self.channels):
            x = Conv(features, 2, nn.relu, GAIN, name=f"conv_{index}")(x)
        # Our `Dense` is for inputs stored by rows, and these are stored by columns.
        linear = nn.Dense(self.width, kernel_init=orthogonal(GAIN), name="linear")
        return tanh(linear(flatten_images(x)))


class _Head(nn.Module):
    hidden: tuple[int, ...]
    outputs: int
    gain: float

    @nn.compact
    def __call__(self, x: Array | LowRank) -> Float[Array, "batch outputs"]:
        for index, width in enumerate(self.hidden):
            x = tanh(Dense(width, gain=GAIN, name=f"linear_{index}")(x))
        return Dense(self.outputs, gain=self.gain, name="output")(x)


class CNNPolicy(Policy):
    """Separate actor and critic for small images and discrete actions, initialised as in Stable-Baselines3.

    Each has 2x2 ReLU convolutions, a tanh feature layer, and a tanh MLP. The actor's layers are `encoder`,
    `projector` and `actor`, whose preactivations are `actor/linear_0` and so on. The critic's are
    `critic_encoder` and `critic`. Images are not rescaled.
    """

    rank: Count = 128
    """The actor's features are projected onto this many dimensions, with the gain sqrt(width / rank)."""
    channels: tuple[Count, ...] = (16, 32, 64)
    width: Count = 128
    hidden: tuple[Count, ...] = (64, 64)

    separate_critic = True

    def validate(self) -> None:
        if self.rank > self.width:
            raise ConfigError(f"rank is {self.rank}, but must be from 1 to the width, {self.width}.")

    def validate_for(self, env: Env) -> None:
        if not isinstance(env.action_space, Discrete):
            raise ConfigError(f"CNNPolicy needs discrete actions, but the space is {env.action_space}.")

    def forward(self, *inputs: PyTree, space: Space) -> tuple[Categorical, Array]:
        (images,) = inputs
        assert isinstance(space, Discrete)
        features = _Encoder(self.channels, self.width, name="encoder")(images)
        code = RankProjector(self.rank, rescale=True, factored=True, name="projector")(features)
        logits = _Head(self.hidden, space.size, 0.01, name="actor")(code)
        features = _Encoder(self.channels, self.width, name="critic_encoder")(images)
        return Categorical(logits), _Head(self.hidden, 1, 1.0, name="critic")(features)

    def decide(self, params: PyTree, code: Float[Array, "*batch width"]) -> Categorical:
        """What the actor would do if the projector gave this code."""
        actor = _Head(self.hidden, len(params["actor"]["output"]["bias"]), 0.01)
        return Categorical(actor.apply({"params": params["actor"]}, code))  # type: ignore[arg-type]
