"""Return estimators."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float


def generalized_advantages(
    reward: Float[Array, "time *batch"],
    value: Float[Array, "time *batch"],
    next_value: Float[Array, "time *batch"],
    terminated: Bool[Array, "time *batch"],
    truncated: Bool[Array, "time *batch"],
    discount: Float[ArrayLike, "*#steps"],
    decay: Float[ArrayLike, ""],
) -> Float[Array, "time *batch"]:
    """GAE (Schulman et al. 2016, Equation 16) with lambda = `decay`. Adding `value` gives lambda-returns.

    `next_value[t]` is the value of the true observation after step t. A truncated step bootstraps from it
    and a terminated one does not; neither looks into the next episode. `discount` may differ by step.
    """
    chex.assert_equal_shape([reward, value, next_value, terminated, truncated])
    errors = reward + discount * jnp.where(terminated, 0, next_value) - value

    def back(later: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        error, done, factor = inputs
        advantage = error + factor * jnp.where(done, 0, later)
        return advantage, advantage

    steps = errors, terminated | truncated, jnp.broadcast_to(discount * decay, errors.shape)
    return jax.lax.scan(back, jnp.zeros_like(errors[0]), steps, reverse=True)[1]
