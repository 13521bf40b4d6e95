"""Which shared dimensions exceed their null."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .kernels import Products, top_singular_values

TIE = 1e-4
"""A draw this close to the observed value, relatively, equals it but for rounding."""

Values = Float[np.ndarray, " dims"]
Draws = Float[np.ndarray, "draws dims"]


class Verdict(NamedTuple):
    significant: int | None
    p_values: Values
    null: Draws
    null_correlations: Draws | None = None


def p_values(observed: np.ndarray | float, null: np.ndarray) -> np.ndarray:
    """The share of draws, the data itself counted as one, that reach the observed value."""
    return (1 + np.sum(null >= observed - TIE * np.abs(observed), axis=0)) / (1 + len(null))


def leading_run(passed: Bool[np.ndarray, " dims"]) -> int:
    return int(np.cumprod(passed).sum())


def step_down(values: Values, products: Products, alpha: float) -> Verdict:
    """Test each dimension against the largest singular value of the null without the dimensions before it.

    Once k dimensions are real, the next is the largest of the noise, so the null's (k + 1)-th value is too
    low a bar (Winkler et al. 2020). Removing more dimensions only lowers the null, so all that pass one null
    are accepted together, and their p-values are upper bounds. `products` are in the singular vectors' bases.
    """
    null, passed = np.empty((len(products), len(values))), 0
    while True:
        null[:, passed:] = top_singular_values(products, passed)[:, None]
        # Beyond the rank of the data, values and null are both rounding error.
        p = np.maximum.accumulate(np.where(values > 1e-5 * values[0], p_values(values, null), 1))
        before, passed = passed, leading_run(p <= alpha)
        if passed in (before, len(values)):
            return Verdict(passed, p, null)


def rank_by_rank(values: Values, products: Products, alpha: float) -> Verdict:
    """The report's test: count every singular value above the null's quantile at the same rank."""
    null = np.linalg.svd(np.asarray(products), compute_uv=False)
    return Verdict(int(_exceeds(values, null, alpha).sum()), p_values(values, null), null)


def value_and_correlation(
    values: Values,
    correlations: Values,
    products: Products,
    grams: tuple[np.ndarray, np.ndarray],
    alpha: float,
) -> Verdict:
    """The paper's test: the leading run whose value and score correlation both exceed the null's, by rank.

    `grams` are X'X and Y'Y, which no reordering of the steps changes.
    """
    null, chance = np.empty((2, len(products), len(values)))
    for draw, product in enumerate(np.asarray(products)):
        left, null[draw], right = np.linalg.svd(product, full_matrices=False)
        spread = np.sum(left * (grams[0] @ left), axis=0) * np.sum(right * (right @ grams[1]), axis=1)
        chance[draw] = correlation(null[draw], spread)
    passed = _exceeds(values, null, alpha / 2) & _exceeds(correlations, chance, alpha / 2)
    p = np.maximum(p_values(values, null), p_values(correlations, chance))
    return Verdict(leading_run(passed), p, null, chance)


def correlation(product: Values, spread: Values) -> Values:
    """A correlation from a sum of products and the product of two sums of squares. Zero with no variance."""
    return np.divide(product, np.sqrt(spread.clip(0)), out=np.zeros(len(spread)), where=spread > 0).clip(
        -1, 1
    )


def _exceeds(observed: Values, null: Draws, alpha: float) -> Bool[np.ndarray, " dims"]:
    return observed * (1 - TIE) > np.quantile(null, 1 - alpha, axis=0)
