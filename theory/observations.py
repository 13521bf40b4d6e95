"""Samples of the two-step task's control step: one active pair, Gaussian values and channel noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ._inputs import matmul
from .losses import Code, Weights

Pairs = Int[Array, "*batch 2"]


class Observations(NamedTuple):
    pairs: Pairs
    values: Float[Array, "*batch 2"]  # of the two active features
    noise: Float[Array, "*batch dim"]

    def active(self, features: int) -> Float[Array, "*batch features"]:
        """One where a feature is active, and zero elsewhere."""
        return self._replace(values=jnp.ones_like(self.values)).inputs(features)

    def inputs(self, features: int) -> Float[Array, "*batch features"]:
        """Each feature's value, or zero if it is not active."""
        slots = jnp.where(self.pairs[..., None] == jnp.arange(features), self.values[..., None], 0)
        return slots[..., 0, :] + slots[..., 1, :]

    def hidden(self, code: Code) -> Float[Array, "*batch dim"]:
        """h = V x + noise, which is all that a controller sees."""
        return matmul(self.inputs(code.shape[-1]), code.T) + self.noise

    def errors(self, outputs: Float[Array, "*batch features"]) -> Float[Array, "*batch"]:
        """A controller's squared error, summed over the active pair."""
        features = outputs.shape[-1]
        return jnp.sum(self.active(features) * (outputs - self.inputs(features)) ** 2, axis=-1)


def draw_pairs(key: PRNGKeyArray, law: Weights, count: int) -> Pairs:
    """Independent draws of the active pair. One key gives common random numbers under different laws."""
    first, second = np.triu_indices(len(law), 1)
    return jax.random.choice(key, np.stack([first, second], axis=-1), (count,), p=law[first, second])


def observe(key: PRNGKeyArray, pairs: Pairs, dim: int, noise: ArrayLike) -> Observations:
    """Give each pair standard normal values, and channel noise of standard deviation `noise`."""
    # Drawn as one long vector, since XLA's CPU backend does not vectorise over a short last axis.
    flat = jax.lax.optimization_barrier(jax.random.normal(key, (pairs.size // 2 * (2 + dim),)))
    normals = flat.reshape(*pairs.shape[:-1], 2 + dim)
    return Observations(pairs, normals[..., :2], noise * normals[..., 2:])
