"""Sampled episodes of the three-feature task (Section 2).

An episode is drawn before the policy is known, so that every policy can share it. Pair k holds features k and
k + 1, cyclically: pair 0 occurs only on E, pair 1 only on S, and pair 2 on both.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ._inputs import Lanes, matmul
from .losses import Code


class Episodes(NamedTuple):
    route: Float[Array, "*episodes"]  # uniform: a policy takes E if this is below its p
    exclusive: Bool[Array, "*episodes"]  # whether the pair is the one that only this branch has
    values: Float[Array, "2 *episodes"]  # of the pair's two features
    noise: Float[Array, "channels *episodes"]  # standard normal

    @classmethod
    def draw(cls, key: PRNGKeyArray, shape: tuple[int, ...], channels: int = 0) -> "Episodes":
        # One draw serves all four fields, since each call to the generator compiles to a loop of its own.
        normals = jax.random.normal(key, (4 + channels, *shape))
        return cls(jax.scipy.special.ndtr(normals[0]), normals[1] > 0, normals[2:4], normals[4:])

    def pair(self, p: Lanes) -> Int[Array, "*episodes"]:
        return jnp.where(self.exclusive, jnp.where(self.route < p, 0, 1), 2)

    def pair_weights(self, p: Lanes) -> Float[Array, " 3"]:
        """Appendix I: with unit columns and no noise, the mean loss is these times g12, g13 and g23."""
        energy = self.values[0] ** 2 + self.values[1] ** 2
        return jnp.stack([jnp.mean(jnp.where(self.pair(p) == k, energy, 0)) for k in (0, 2, 1)])

    def rollout_loss(self, code: Code, p: Lanes) -> Float[Array, ""]:
        """The mean loss from passing each episode through the code and the tied controller, without noise."""
        pair, features = self.pair(p).ravel(), jnp.arange(3)[:, None]
        first, second = features == pair, features == (pair + 1) % 3
        observed = first * self.values[0].ravel() + second * self.values[1].ravel()
        error = matmul(code.T, matmul(code, observed)) - observed
        return jnp.sum((first | second) * error**2) / len(pair)
