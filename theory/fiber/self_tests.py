"""A test of what `enclosures` assumes about the backend. Passing it is evidence, not proof."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..fusion import settled
from .enclosures import CHUNK, difference, digit_products, frobenius_bound, on_grid, product
from .frames import widen
from .rationals import exact_product, squared_distance


def _digits_multiply_exactly(rng: np.random.Generator) -> bool:
    """Sums that climb to 2^24 and end in small odd terms, which any narrower accumulator loses.

    Pairs of the largest products also overflow a kernel that first adds them in 16 bits.
    """
    digits = rng.integers(-128, 128, (2, 128, CHUNK))
    digits[:, :64] = np.where(rng.random((2, 64, CHUNK)) < np.linspace(0, 0.1, 64)[:, None], 1, -128)
    digits[:, 64:80] = rng.choice([125, 127], (2, 16, CHUNK))
    computed = jax.jit(digit_products)(*[digits.astype(np.int8)] * 2)
    return np.array_equal(computed, np.einsum("cmw,cnw->mn", digits, digits))


def _awkward(rng: np.random.Generator) -> Float[np.ndarray, "16 769"]:
    """Rows from subnormal to nearly 2^20, half of them with entries spread over many binades."""
    exponents = (
        np.linspace(-140, 19, 16)[:, None] - rng.integers(0, 40, (16, 769)) * (np.arange(16) % 2)[:, None]
    )
    return (rng.uniform(-1, 1, exponents.shape) * 2.0**exponents).astype(np.float32)


def _products_are_enclosed(rng: np.random.Generator) -> bool:
    a, b = _awkward(rng), _awkward(rng)
    ball = jax.jit(lambda a, b: product(on_grid(a), on_grid(b)))(a, b)
    integers, unit = exact_product(a.astype(np.float64), b.astype(np.float64))
    entries = zip(integers.flat, *(np.ravel(part).tolist() for part in ball), strict=True)
    return all(abs(exact * unit - Fraction(middle)) <= radius for exact, middle, radius in entries)


def _norms_are_bounded(rng: np.random.Generator) -> bool:
    rows = _awkward(rng)
    bound = float(jax.jit(frobenius_bound)(rows))
    return squared_distance(rows.astype(np.float64), np.zeros(rows.shape)) <= bound**2 < np.inf


def _roundings_are_kept(rng: np.random.Generator) -> bool:
    """A compiler must not look through the rounding of a stored head."""
    old, step = rng.uniform(1, 2, (2, 4, 64)).astype(np.float32)
    lost = jax.jit(lambda old, step: difference(old + step * 2.0**-26, old).integers)(old, step)
    narrowed = jax.jit(lambda old: [widen(old.astype(dtype)) for dtype in (jnp.bfloat16, jnp.float16)])(old)
    expected = [old.astype(dtype).astype(np.float32) for dtype in (jnp.bfloat16, jnp.float16)]
    return not np.any(lost) and np.array_equal(narrowed, expected)


def _settled_values_are_single(rng: np.random.Generator) -> bool:
    """A multiply-add would subtract from the product before its rounding."""

    def twice(a: jax.Array, b: jax.Array, rounded: jax.Array) -> tuple[jax.Array, jax.Array]:
        stored = settled(a * b)
        return stored - rounded, jnp.where(a > 0, stored, b)

    a, b = rng.uniform(1, 2, (2, 4096)).astype(np.float32)
    excess, stored = jax.jit(twice)(a, b, a * b)
    return np.array_equal(excess, np.asarray(stored) - a * b)


def self_test() -> dict[str, bool]:
    """Run the verifier's arithmetic on hard cases on the default device. Every value should be True."""
    rng = np.random.default_rng(0)
    return {
        "digits multiply exactly": _digits_multiply_exactly(rng),
        "products are enclosed": _products_are_enclosed(rng),
        "norms are bounded": _norms_are_bounded(rng),
        "roundings are kept": _roundings_are_kept(rng),
        "settled values are single": _settled_values_are_single(rng),
    }
