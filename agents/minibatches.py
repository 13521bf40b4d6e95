"""Shuffling without a sort."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from .hashing import mix

ROUNDS = 8


def shuffles(key: PRNGKeyArray, count: int, size: int) -> Int[Array, "count size"]:
    """`count` pseudorandom permutations of `range(size)`, for minibatches and not for significance tests.

    `jax.random.permutation` sorts, which on a CPU takes as long as a small network's update. This is a
    Feistel network: write an index as (row, column), and in turn shift each by a keyed hash of the other.
    Every shift can be undone, so the whole is a bijection for any size.
    """
    rows = next(divisor for divisor in range(math.isqrt(size), 0, -1) if size % divisor == 0)
    if rows < 8:  # Too few rows to mix well: the size is small or nearly prime.
        return jax.vmap(lambda key: jax.random.permutation(key, size))(jax.random.split(key, count))
    moduli = np.uint32(rows), np.uint32(size // rows)
    salts = jax.random.bits(key, (ROUNDS, count, 1), jnp.uint32)

    def shift(digits: tuple[Array, Array], salts: Array) -> tuple[tuple[Array, Array], None]:
        row, column = digits
        row = (row + (mix(column ^ salts[0]) >> 1)) % moduli[0]
        column = (column + (mix(row ^ salts[1]) >> 1)) % moduli[1]
        return (row, column), None

    index = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (count, size))
    (row, column), _ = jax.lax.scan(shift, divmod(index, moduli[1]), salts.reshape(-1, 2, count, 1))
    return (row * moduli[1] + column).astype(jnp.int32)


def take(x: Array, indices: Int[Array, "..."], axis: int) -> Array:
    """`jnp.take`, without the bounds checks that a shuffle cannot fail."""
    return x.at[(slice(None),) * axis + (indices,)].get(mode="promise_in_bounds", wrap_negative_indices=False)
