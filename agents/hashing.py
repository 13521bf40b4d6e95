"""Random bits from a hash of an index, which are far cheaper than a key's."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, UInt32


def mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: every input bit reaches every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def hashed(salt: UInt32[Array, "..."], index: Int[ArrayLike, "..."]) -> UInt32[Array, "..."]:
    """Random bits for each index under a random salt. One salt gives no ties."""
    return mix(salt + mix(jnp.asarray(index, jnp.uint32) + 1))


def drop(x: Float[Array, "..."], rate: Float[ArrayLike, ""], bits: UInt32[Array, "..."]) -> Array:
    """Dropout, which the bits of each element decide."""
    kept = (bits >> 8).astype(jnp.int32) >= jnp.asarray(rate * 2**24, jnp.int32)
    return jnp.where(kept, x * (1 / (1 - rate)), 0)
