"""An exact certificate of row rank, by elimination modulo a prime (appendix E.1).

Floats are dyadic rationals, so they have residues modulo any odd prime, and a minor that is nonzero there is
nonzero over the reals. A rank that falls short modulo the prime is inconclusive. Conditioning plays no part.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt

from .frames import Mask, bits, mask, matrix, widen

PRIME = 65521
"""The largest whose products fit in uint32."""


class ExactRank(NamedTuple):
    rank: Int[Array, ""]
    """A proven lower bound. Rows that are not finite count for nothing."""
    full: Bool[Array, ""]
    """Whether it equals the number of unmasked rows, and so is exact."""
    pivots: Int[Array, " rows"]
    """The witness: each row's pivot column, or -1. Those rows and columns form a nonzero minor."""


def _residues(values: Float[Array, "rows d"]) -> UInt[Array, "rows d"]:
    """2^149 times each value, which is an integer, modulo the prime. Only the bits keep subnormals."""
    word = bits(values)
    exponent, fraction = (word >> 23) & 255, word & 0x7FFFFF
    significand = jnp.where(exponent > 0, fraction | 0x800000, fraction)
    powers = jnp.asarray(np.array([pow(2, max(field - 1, 0), PRIME) for field in range(256)], np.uint32))
    magnitude = significand % PRIME * powers[exponent] % PRIME
    finite = jnp.all(exponent < 255, axis=1, keepdims=True)
    return jnp.where(finite, jnp.where(word >> 31, (PRIME - magnitude) % PRIME, magnitude), 0)


@jax.jit
def _eliminate(rows: Float[Array, "rows d"], real: Bool[Array, " rows"]) -> ExactRank:
    def clear_column(
        residues: UInt[Array, "rows d"], index: Int[Array, ""]
    ) -> tuple[UInt[Array, "rows d"], Int[Array, ""]]:
        row = residues[index]
        column = jnp.argmax(row > 0).astype(jnp.int32)
        pivot, entries = row[column], residues[:, column, None]
        cleared = (pivot * residues % PRIME + (PRIME - entries) * row) % PRIME
        return jnp.where(pivot > 0, cleared, residues), jnp.where(pivot > 0, column, -1)

    residues = jnp.where(real[:, None], _residues(widen(rows)), 0)
    _, pivots = lax.scan(clear_column, residues, jnp.arange(len(rows)))
    return ExactRank(jnp.sum(pivots >= 0, dtype=jnp.int32), jnp.all((pivots >= 0) == real), pivots)


def exact_rank(rows: ArrayLike, row_mask: Mask = None) -> ExactRank:
    """Prove that stored rows are linearly independent, in exact arithmetic. Works under `jit` and `vmap`."""
    values = matrix("rows", rows, "(rows, d)")
    if 0 in values.shape:
        raise ValueError(f"rows must not be empty; got shape {values.shape}")
    return _eliminate(values, mask("row_mask", row_mask, len(values)))
