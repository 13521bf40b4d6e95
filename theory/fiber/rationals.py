"""Exact linear algebra on floats read as rationals, for the audit. It shares nothing with the verifier."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from jaxtyping import Float, Shaped

LIMB = 17
"""Bits in a limb: float64 then adds up 2^17 products of limbs, or of their differences, without rounding."""

Matrix = Float[np.ndarray, "rows d"]
Integers = Shaped[np.ndarray, "..."]
"""An array of Python integers."""


def _limbs(values: Matrix) -> tuple[Float[np.ndarray, "limbs rows d"], Fraction]:
    """Finite float32 values, held in float64, as base-2^LIMB integers (leading limb first) times a unit."""
    exponents = np.frexp(values)[1]
    lowest, highest = int(exponents.min(initial=0)) - 24, int(exponents.max(initial=0))
    rest, limbs = values * 2.0**-lowest, []
    for place in reversed(range(math.ceil((highest - lowest) / LIMB))):
        limbs.append(np.trunc(rest * 2.0 ** (-LIMB * place)))
        rest = rest - limbs[-1] * 2.0 ** (LIMB * place)
    return np.stack(limbs), Fraction(2) ** lowest


def _join(products: Float[np.ndarray, "limbs other_limbs ..."]) -> Integers:
    first, second, *shape = products.shape
    places = np.zeros((first + second - 1, *shape), np.int64)
    for limb in range(first):
        places[limb : limb + second] += products[limb].astype(np.int64)
    total = np.zeros(shape, object)
    for place in places:
        total = total * 2**LIMB + place.astype(object)
    return total


def exact_product(a: Matrix, b: Matrix) -> tuple[Integers, Fraction]:
    """a @ b.T, as integers and their unit."""
    (left, left_unit), (right, right_unit) = _limbs(a), _limbs(b)
    return _join(np.tensordot(left, right, (2, 2)).swapaxes(1, 2)), left_unit * right_unit


def squared_distance(a: Matrix, b: Matrix) -> Fraction:
    limbs, unit = _limbs(np.concatenate([a, b]))
    gaps = (limbs[:, : len(a)] - limbs[:, len(a) :]).swapaxes(0, 1)
    return sum(_join(np.moveaxis(gaps @ gaps.swapaxes(1, 2), 0, -1))) * unit**2


def squared_least_norm(
    rows: Matrix, lifts: Sequence[Fraction], labels: Sequence[int], classes: int
) -> Fraction | None:
    """min ||X||^2 subject to X rows[i] = lifts[i] (e_labels[i] - 1/classes); None if the rows are dependent.

    With G the Gram matrix, l the lifts and l_c those of class c, it is the sum of l_c G^-1 l_c, less
    l G^-1 l / classes. Bareiss's elimination of G, bordered by these vectors, never leaves the integers.
    """
    order = sorted(range(len(rows)), key=lambda row: lifts[row])  # Leading zeros keep the border cheap.
    gram, unit = exact_product(rows[order], rows[order])
    denominator = math.lcm(*(lift.denominator for lift in lifts))
    lifted = sorted({label for label, lift in zip(labels, lifts, strict=True) if lift})
    border = [
        [int(lifts[i] * denominator) * (c in (None, labels[i])) for c in (None, *lifted)] for i in order
    ]
    upper = [gram[i, i:].tolist() + border[i] for i in range(len(rows))]

    total, previous = 0, 1
    for k, row in enumerate(upper):
        pivot, (overall, *by_class) = row[0], row[len(rows) - k :]
        if pivot == 0:  # G is positive semidefinite, so no other pivot could help.
            return None
        total = (total * pivot + classes * sum(entry**2 for entry in by_class) - overall**2) // previous
        for step in range(1, len(rows) - k):
            pairs = zip(upper[k + step], row[step:], strict=True)
            upper[k + step] = [(entry * pivot - row[step] * above) // previous for entry, above in pairs]
        previous = pivot
    return Fraction(total, previous * classes * denominator**2) / unit
