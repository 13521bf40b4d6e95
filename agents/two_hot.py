"""Regression as classification: a number is shared between the two bins nearest to it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def symlog(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.sign(x) * jnp.log1p(jnp.abs(x))


def symexp(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.sign(x) * jnp.expm1(jnp.abs(x))


class TwoHot(NamedTuple):
    """`bins` even steps from `-limit` to `limit`, on the scale of `symlog`."""

    bins: int
    limit: float

    def encode(self, value: Float[Array, "*batch"]) -> Float[Array, "*batch bins"]:
        place = (jnp.clip(symlog(value), -self.limit, self.limit) / self.limit + 1) * (self.bins - 1) / 2
        return jnp.maximum(1 - jnp.abs(place[..., None] - jnp.arange(self.bins, dtype=value.dtype)), 0)

    def decode(self, logits: Float[Array, "*batch bins"]) -> Float[Array, "*batch"]:
        centres = jnp.linspace(-self.limit, self.limit, self.bins, dtype=logits.dtype)
        weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
        return symexp((weights * centres).sum(-1) / weights.sum(-1))

    def loss(
        self, logits: Float[Array, "*batch bins"], value: Float[Array, "*#batch"]
    ) -> Float[Array, "*batch"]:
        """The cross-entropy."""
        return jax.nn.logsumexp(logits, -1) - (self.encode(value) * logits).sum(-1)


class RawTwoHot(TwoHot):
    """The same bins, in an odd number, with interpolation and expectation on the scale of the values."""

    @property
    def _centres(self) -> Float[np.ndarray, " bins"]:
        half = np.expm1(np.linspace(0, self.limit, self.bins // 2 + 1), dtype=np.float32)
        return np.concatenate([-half[:0:-1], half])

    def encode(self, value: Float[Array, "*batch"]) -> Float[Array, "*batch bins"]:
        centres = self._centres
        gaps, offset = np.diff(centres), jnp.clip(value, centres[0], centres[-1])[..., None] - centres
        return jnp.maximum(
            1 - jnp.abs(offset) / jnp.where(offset < 0, np.r_[gaps[0], gaps], np.r_[gaps, gaps[-1]]), 0
        )

    def decode(self, logits: Float[Array, "*batch bins"]) -> Float[Array, "*batch"]:
        """Mirrored bins are paired first, since the outer ones are huge and an even spread must give 0."""
        middle, weights = self.bins // 2, jax.nn.softmax(logits)
        return ((weights[..., middle:] - weights[..., middle::-1]) * self._centres[middle:]).sum(-1)
