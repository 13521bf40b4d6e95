"""Which shared dimensions exceed their null."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from .kernels import Products, mean_squares, top_singular_values

TIE = 1e-4
"""A draw this close to the observed value, relatively, equals it but for rounding."""
MOST_TAKEN = 0.99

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


def tail_sums(matrix: Float[ArrayLike, "x_units y_units"]) -> Values:
    """For each k, the sum of the matrix without its first k rows and columns."""
    return np.asarray(matrix, np.float64)[::-1, ::-1].cumsum(axis=0).cumsum(axis=1)[::-1, ::-1].diagonal()


def step_down(
    values: Values, products: Products, sizes: tuple[Values, Values], shortfall: Values, alpha: float
) -> Verdict:
    """Test each dimension against the largest singular value of the null without the dimensions before it.

    Once k dimensions are real, the next is the largest of the noise, so the null's (k + 1)-th value is too
    low a bar (Winkler et al. 2020). Removing more dimensions only lowers the null, so all that pass one null
    are accepted together, and their p-values are upper bounds. `products` are in the singular vectors' bases,
    `sizes` are the scores' sums of squares, and `shortfall` is a factor that the null's variance lacks.
    """
    null, passed = np.empty((len(products), len(values))), 0
    widening = np.sqrt(shortfall) * _widening(np.asarray(mean_squares(products), np.float64), *sizes)
    while True:
        null[:, passed:] = top_singular_values(products, passed)[:, None] * widening[passed:]
        # Beyond the rank of the data, values and null are both rounding error.
        p = np.maximum.accumulate(np.where(values > 1e-5 * values[0], p_values(values, null), 1))
        before, passed = passed, leading_run(p <= alpha)
        if passed in (before, len(values)):
            return Verdict(passed, p, null)


def _widening(variances: Float[np.ndarray, "x_units y_units"], x_sizes: Values, y_sizes: Values) -> Values:
    """For each dimension, the factor that gives its null back the variance that the earlier ones took.

    What is left of x and y lacks the same k time courses, but in the null the two lack different ones. With n
    effective samples, that shrinks the null's variance by the share k / n. Each time course's part in that
    share is read from how much of the remaining x and y it picks up by chance.
    """
    dims = min(variances.shape)
    x_rest, y_rest = (np.cumsum(each[::-1], axis=0)[::-1] for each in (variances, variances.T))
    picked_up = x_rest[:dims, :dims] * y_rest[:dims, :dims] / (x_sizes[:dims] * y_sizes[:dims]).clip(1e-30)
    share = np.tril(picked_up, -1).sum(axis=1) / tail_sums(variances).clip(1e-30)
    return 1 / np.sqrt(1 - share.clip(0, MOST_TAKEN))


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
