"""Running statistics of observations."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

LIMIT = 10.0


def is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


class Normalizer(NamedTuple):
    """Standardises the float parts of an observation. Integers and booleans pass through."""

    mean: PyTree
    variance: PyTree
    batches: Int[Array, ""]
    """Batches have equal sizes, so they are counted in place of samples, which would overflow."""

    @classmethod
    def init(cls, observations: PyTree) -> Self:
        mean = jax.tree.map(
            lambda x: jnp.zeros(x.shape[1:] if is_float(x) else (), jnp.float32), observations
        )
        return cls(mean, jax.tree.map(jnp.ones_like, mean), jnp.int32(0))

    def update(self, observations: PyTree) -> "Normalizer":
        """Pool in a batch (Chan et al. 1979). One that is not finite is ignored."""
        share = 1 / (self.batches + 1).astype(jnp.float32)

        def pool(x: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
            if not is_float(x):
                return mean, variance
            shift = x.mean(0) - mean
            pooled = (1 - share) * (variance + share * shift**2) + share * x.var(0)
            usable = jnp.isfinite(pooled)
            return jnp.where(usable, mean + share * shift, mean), jnp.where(usable, pooled, variance)

        pairs = jax.tree.map(pool, observations, self.mean, self.variance)
        mean, variance = jax.tree.transpose(
            jax.tree.structure(observations), jax.tree.structure((0, 0)), pairs
        )
        return Normalizer(mean, variance, self.batches + 1)

    def __call__(self, observations: PyTree) -> PyTree:
        def standardize(x: Array, mean: Array, variance: Array) -> Array:
            return jnp.clip((x - mean) * jax.lax.rsqrt(variance + 1e-8), -LIMIT, LIMIT) if is_float(x) else x

        return jax.tree.map(standardize, observations, self.mean, self.variance)
