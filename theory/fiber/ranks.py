"""An exact certificate of row rank, by elimination modulo a prime (appendix E.1).

Floats are dyadic rationals, so they have residues modulo any odd prime, and a minor that is nonzero there is
nonzero over the reals. A rank that falls short modulo the prime is inconclusive. Conditioning plays no part.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt

from .._inputs import concrete
from .frames import Mask, bits, mask, matrix, widen

PRIME = 65521
"""The largest whose products fit in uint32."""


class ExactRank(NamedTuple):
    """What `exact_rank` proved. If the rank is not `full`, the rows may still be independent."""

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


def _unrounded(rows: Any, values: Float[Array, "rows d"], real: Any) -> Float[Array, "rows d"]:
    """`values`, the float32 cast of `rows`, provided it lost nothing: rounding can make rows independent."""
    given, kept = concrete(rows), concrete(real)
    if given is None:
        whole = jnp.issubdtype(jnp.asarray(rows).dtype, jnp.integer)
        return jnp.where(abs(values) < 2**24, values, jnp.nan) if whole else values
    # Python compares an integer with a float exactly, and NumPy does not.
    changed = (np.asarray(rows, object) != given.astype(np.float32).astype(object)) & ~np.isnan(given)
    if len(places := np.argwhere(changed if kept is None else changed & kept[:, None])):
        row, column = places[0]
        raise ValueError(
            f"rows[{row}, {column}] is {given[row, column]}, which float32 cannot hold, and rounding can "
            "change the rank. For a proof about the rounded rows, cast them to float32 first."
        )
    return values


def exact_rank(rows: ArrayLike, row_mask: Mask = None) -> ExactRank:
    """Prove that stored rows are linearly independent, in exact arithmetic. Works under `jit` and `vmap`.

    Concrete entries that float32 cannot hold are refused. A traced row with an integer of 2^24 or more counts
    for nothing.
    """
    values = matrix("rows", rows, "(rows, d)")
    if 0 in values.shape:
        raise ValueError(f"rows must not be empty; got shape {values.shape}")
    real = mask("row_mask", row_mask, len(values))
    if getattr(rows, "dtype", None) != values.dtype:
        values = _unrounded(rows, values, real)
    return _eliminate(values, real)
