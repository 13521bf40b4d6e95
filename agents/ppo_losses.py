"""The terms of PPO's objective, each per sample."""

from typing import Literal

import chex
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from scst_jax.envs.config import Config, Natural, NonNegative


def clipped_surrogate(
    ratio: Float[Array, "*batch"], advantage: Float[Array, "*batch"], clip: Float[ArrayLike, ""]
) -> Float[Array, "*batch"]:
    """Minus Equation 7 of Schulman et al. (2017)."""
    chex.assert_equal_shape([ratio, advantage])
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


class SquaredError(Config):
    """The default value loss. Any function of the same three arrays can take its place."""

    cap: NonNegative | None = None
    """Samples whose squared error exceeds this give no gradient."""

    def __call__(
        self, value: Float[Array, "*batch"], target: Float[Array, "*batch"], old_value: Float[Array, "*batch"]
    ) -> Float[Array, "*batch"]:
        error = (value - target) ** 2
        return error if self.cap is None else jnp.minimum(error, self.cap)


class Standardize(Config):
    """Shift and scale advantages to mean 0 and standard deviation 1."""

    over: Literal["rollout", "minibatch", "step"] = "minibatch"
    """`step` treats each position of the windows in a minibatch on its own."""
    ddof: Natural = 1

    def __call__(self, advantages: Float[Array, "minibatches time windows"]) -> Array:
        axis = {"rollout": (0, 1, 2), "minibatch": (1, 2), "step": (2,)}[self.over]
        centered = advantages - advantages.mean(axis, keepdims=True)
        if centered.size <= self.ddof * centered.sum(axis).size:
            return advantages  # Too few samples to have a spread.
        return centered / (advantages.std(axis, ddof=self.ddof, keepdims=True) + 1e-8)
