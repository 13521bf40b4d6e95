"""Bounds on matrix products and norms that hold under XLA, on any backend and at any matmul precision.

A product is split into products of small integers, which are exact (Ozaki, Ogita, Oishi and Rump). We assume:

(a) These are exact: integer operations, bitcasts, rounding to an integer, scaling by a power of two,
    converting integers that the new type can hold, and widening from 16 bits. So are comparisons, minima and
    maxima of numbers other than NaN, except that a subnormal may count as zero.
(b) Any other float32 sum, product or conversion has a relative error of at most `ROUNDING` (four times that
    for a reciprocal), plus 2^-126. This allows any rounding direction, any order of summation, fused
    multiply-adds and flushed subnormals.
(c) An int8 matmul is exact while its partial sums stay within 2^24, as it is even if it sums in float32.
(d) What has passed `fusion.settled` has one value, wherever it is used.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

ROUNDING = 2.0**-23
LARGEST_EXPONENT = 20
"""Magnitudes stay below 2^20, so that no bound overflows."""
SMALLEST_EXPONENT = -30
"""Smaller rows are put on the grid of this one, so that no bound underflows."""
CHUNK = 1024
"""The longest dot product of digits that assumption (c) makes exact."""
MAX_WIDTH = 40_000
"""The longest rows whose digit products add up within int32."""


def up(value: Float[Array, "..."]) -> Float[Array, "..."]:
    """An upper bound on a formula of nonnegative terms, from its value after at most 24 roundings."""
    return value * (1 + 2.0**-18) + 2.0**-100


def _sum_bound(terms: Float[Array, "... n"]) -> Float[Array, "..."]:
    """An upper bound on a sum of nonnegative terms, each of them rounded at most four times."""
    return up(terms.sum(-1) * (1 - ROUNDING) ** -(terms.shape[-1] + 4) + terms.shape[-1] * 2.0**-124)


def norm_bound(values: Float[Array, "... n"]) -> Float[Array, "..."]:
    """An upper bound on the Euclidean norm along the last axis. The square root is checked, not trusted."""
    square = _sum_bound(values * values)
    root = jnp.sqrt(square) * (1 + 2.0**-16)
    return jnp.where(root * root * (1 - 4 * ROUNDING) >= square, root, jnp.inf)


def frobenius_bound(values: Float[Array, "rows columns"]) -> Float[Array, ""]:
    """By rows, since the slack of a sum grows with its length."""
    return norm_bound(norm_bound(values))


class Ball(NamedTuple):
    """Real numbers, each within `radius` of `middle`."""

    middle: Float[Array, "..."]
    radius: Float[Array, "..."]

    def plus(self, other: "Ball") -> "Ball":
        rounding = 2 * ROUNDING * (abs(self.middle) + abs(other.middle))
        return Ball(self.middle + other.middle, up(self.radius + other.radius + rounding))

    def minus(self, other: "Ball") -> "Ball":
        return self.plus(Ball(-other.middle, other.radius))

    def lower(self) -> Float[Array, "..."]:
        return self.middle - up(self.radius + 2 * ROUNDING * abs(self.middle))

    def magnitude(self) -> Float[Array, "..."]:
        """An upper bound on the absolute values."""
        return up(abs(self.middle) + self.radius)


def exponents(rows: Float[Array, "... d"]) -> Int[Array, "..."]:
    """For each row, an e with 2^e above every magnitude. NaN and infinity give 129.

    It is read from the bits, because XLA's maximum can drop a NaN.
    """
    fields = (lax.bitcast_convert_type(rows, jnp.int32) >> 23) & 255
    return fields.astype(jnp.float32).max(-1).astype(jnp.int32) - 126  # A CPU is faster at this in floats.


def _power_of_two(exponent: Int[Array, "..."]) -> Float[Array, "..."]:
    """`exp2` is not exact."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


class Grid(NamedTuple):
    """A matrix in fixed point: each entry is within `error` units of `integers` units."""

    integers: Int[Array, "rows d"]
    unit: Float[Array, " rows"]
    in_range: Bool[Array, ""]
    """If not, the other fields are finite and mean nothing."""
    error: float
    digits: int

    def norm(self) -> Float[Array, ""]:
        """An upper bound on the matrix's Frobenius norm."""
        slack = self.error * math.sqrt(self.integers.shape[1])
        return norm_bound(up((norm_bound(self.integers.astype(jnp.float32)) + slack) * self.unit))


def on_grid(
    rows: Float[Array, "rows d"], digits: int = 4, exponent: Int[Array, " rows"] | None = None
) -> Grid:
    """Round each row to 8 `digits` - 3 bits, which leaves the leading digit room for a difference."""
    exponent = exponents(rows) if exponent is None else exponent
    shift = 8 * digits - 3 - jnp.clip(exponent, SMALLEST_EXPONENT, LARGEST_EXPONENT)
    scaled = lax.round(rows * _power_of_two(shift)[:, None], lax.RoundingMethod.TO_NEAREST_EVEN)
    in_range = jnp.all(exponent <= LARGEST_EXPONENT)
    return Grid(scaled.astype(jnp.int32), _power_of_two(-shift), in_range, 0.5, digits)


def difference(new: Float[Array, "rows d"], old: Float[Array, "rows d"]) -> Grid:
    """new - old, subtracted as integers: in floats, a compiler may simplify (old + step) - old to step."""
    exponent = jnp.maximum(exponents(new), exponents(old))
    first, second = on_grid(new, exponent=exponent), on_grid(old, exponent=exponent)
    return first._replace(integers=first.integers - second.integers, error=first.error + second.error)


def _split(grid: Grid) -> Int[Array, "chunks digits_by_rows width"]:
    """Base-256 digits in [-128, 127], least significant first, padded with zeros."""
    count, d = grid.integers.shape
    rows = count + -count % 4  # Matmul kernels are much faster on whole tiles.
    chunks = -(-d // CHUNK)
    width = -(-d // chunks)
    padded = jnp.pad(grid.integers, ((0, rows - count), (0, chunks * width - d)))
    chunked = padded.reshape(rows, chunks, width).swapaxes(0, 1)
    # Adding 128 to every digit at once makes the carries, and then each digit can be read alone.
    biased = lax.bitcast_convert_type(chunked, jnp.uint32) + jnp.uint32(0x80808080)
    shifts = 8 * jnp.arange(grid.digits, dtype=jnp.uint32)[:, None, None]
    digits = ((biased[:, None] >> shifts) & 255).astype(jnp.int32) - 128
    return digits.astype(jnp.int8).reshape(chunks, grid.digits * rows, width)


def digit_products(
    left: Int[Array, "chunks m width"], right: Int[Array, "chunks n width"]
) -> Int[Array, "m n"]:
    """The verifier's only matmul, and all that assumption (c) is about."""
    return jnp.einsum("cmw,cnw->cmn", left, right, preferred_element_type=jnp.int32).sum(0, dtype=jnp.int32)


def _integer_product(a: Grid, b: Grid) -> Ball:
    """a.integers @ b.integers.T, added up in integers and rounded only at the end."""
    products = digit_products(_split(a), _split(b))
    blocks = products.reshape(
        a.digits, products.shape[0] // a.digits, b.digits, products.shape[1] // b.digits
    )
    blocks = blocks[:, : len(a.unit), :, : len(b.unit)]
    top = a.digits + b.digits - 2
    whole = fraction = jnp.zeros_like(blocks[0, :, 0])
    for place in range(top + 1):
        # Move the point one digit to the left, keeping 24 bits behind it.
        whole, fraction = whole >> 8, (fraction >> 8) | ((whole & 255) << 16)
        whole += sum(blocks[i, :, place - i] for i in range(a.digits) if 0 <= place - i < b.digits)
    middle = whole.astype(jnp.float32) + fraction.astype(jnp.float32) * 2.0**-24
    return Ball(middle * 256.0**top, (3 * ROUNDING * abs(middle) + 2.0**-24) * 256.0**top)


def product(a: Grid, b: Grid) -> Ball:
    """An enclosure of a @ b.T."""
    integers = _integer_product(a, b)
    mass_a, mass_b = (_sum_bound(abs(grid.integers.astype(jnp.float32))) for grid in (a, b))
    rounding = b.error * mass_a[:, None] + a.error * mass_b + a.error * b.error * a.integers.shape[1]
    unit = a.unit[:, None] * b.unit
    return Ball(integers.middle * unit, up((integers.radius + rounding) * unit))
