"""Partial least squares correlation: the dimensions along which two recordings covary."""

import math
import warnings
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float, PRNGKeyArray

from scst_jax.envs.config import ConfigError, Natural, Range, require

from . import nulls, resampling, significance
from .nulls import Null
from .recordings import Activity, Mask, Recordings, Usage, read, rows
from .residuals import covariate_basis, own_residuals, squares, varying_residuals
from .significance import Draws, Values, Verdict

Test = Literal["step-down", "report", "paper"]
MOST_NULL_ENTRIES = 2**28
DRIFT = 0.5
"""The correlation with elapsed time above which a score is said to drift."""
FEW_STEPS = 50
"""With fewer held-out steps, even independent noise often correlates by 0.3."""


class SharedDimensions(NamedTuple):
    """What `plsc` found. Dimensions are in order of covariance, as many as the fewer varying units."""

    top_correlation: float
    """The first of `correlations`."""
    significant: int | None
    """The number of dimensions that pass the test. None if there were no draws."""
    correlations: Values
    """Of each dimension's two scores, on held-out data unless `held_out=False`."""
    in_sample_correlations: Values
    singular_values: Values
    """Of the matrix of correlations between x's units and y's."""
    p_values: Values
    null: Draws
    """The singular values that each dimension was tested against."""
    null_correlations: Draws | None
    """In-sample correlations under the null, with `test="paper"` only."""
    null_kind: Null
    x_loadings: Float[np.ndarray, "x_units dims"]
    """Orthonormal, for standardised units. Left-out units have zeros."""
    y_loadings: Float[np.ndarray, "y_units dims"]
    x_scores: Float[np.ndarray, "*steps dims"]
    """In-sample, laid out as x was. Left-out steps are NaN."""
    y_scores: Float[np.ndarray, "*steps dims"]
    x_scale: Float[np.ndarray, " x_units"]
    """The standard deviations that the residuals were divided by. Left-out units have ones."""
    y_scale: Float[np.ndarray, " y_units"]
    usage: Usage

    def __repr__(self) -> str:
        return (
            f"SharedDimensions(top_correlation={self.top_correlation:.4g}, significant={self.significant}, "
            f"null_kind={self.null_kind!r}, usage={self.usage})"
        )


def plsc(
    x: Any,
    y: Any,
    *,
    key: PRNGKeyArray,
    mask: Any = None,
    covariates: Any = None,
    drop_missing: bool = False,
    remove_time_locked: bool = True,
    held_out: bool = True,
    folds: int = 5,
    null: Null | None = None,
    min_shift: int = 0,
    test: Test = "step-down",
    draws: int = 200,
    alpha: float = 0.05,
) -> SharedDimensions:
    """The singular value decomposition of the correlations between x's units and y's, and its test.

    The report's procedure is `held_out=False, test="report"`, with `remove_time_locked=False` for its raw
    variant. The paper's is `remove_time_locked=False, held_out=False, test="paper", null="shift",
    min_shift=30, draws=2000`.

    Args:
        remove_time_locked: Subtract the mean over episodes at each step, if there are several episodes.
        held_out: Score the correlations on episodes, or blocks of time, that the loadings were not fitted
            on. This needs 4 episodes, and warns if few steps remain.
        null: "episodes" permutes y's episodes, "signs" flips their signs, "shift" turns all of y in a circle
            and "episode-shifts" turns each episode. The default is "signs" if steps are masked or lengths
            differ, and otherwise "episodes", or "shift" for one recording.
        min_shift: The smallest circular shift. Above 0 the test is no longer exact.
        test: "step-down" counts the leading run, each dimension against the null's largest value without the
            earlier ones. "report" counts all that exceed the null at their rank. "paper" counts the leading
            run that does so, at alpha / 2, in both singular value and correlation.
        draws: Of the null. With 0 there is no test, which needs fewer episodes and far less time.
    """
    require("null", null, Null | None)
    require("test", test, Test)
    require("folds", folds, Annotated[int, Range(2)])
    require("alpha", alpha, Annotated[float, Range(1e-6, 0.5)])
    require("draws", draws, Natural)
    require("min_shift", min_shift, Natural)
    rng = resampling.generator(key)
    data = read({"x": x, "y": y}, mask, covariates, drop_missing)
    time_locked = data.time_locked(remove_time_locked)
    null = null or nulls.default_null(data)
    _require_enough(data, null, test, draws, alpha, held_out)

    basis, steps = covariate_basis(data.covariates, data.mask, time_locked), int(data.mask.sum())
    first, second = (_standardize(data, name, basis, time_locked) for name in "xy")
    total = _product(first.values, second.values)
    left, values, right = np.linalg.svd(total.astype(np.float64))
    x_scores, y_scores, dims = _project(first.values, left), _project(second.values, right.T), len(values)
    sizes = squares(x_scores), squares(y_scores)
    in_sample = significance.correlation(values, sizes[0][:dims] * sizes[1][:dims])
    scored = (
        _held_out(first.values, second.values, total, data, time_locked, folds) if held_out else in_sample
    )

    verdict = Verdict(None, np.full(dims, np.nan), np.empty((0, dims)))
    if draws:
        products = nulls.null_products(null, x_scores, y_scores, data, min_shift, draws, rng)
        if test == "step-down":
            shortfall = nulls.shortfall(x_scores, y_scores, data, basis, time_locked, rng)
            verdict = significance.step_down(values, products, sizes, shortfall, alpha)
        elif test == "report":
            verdict = significance.rank_by_rank(values, products, alpha)
        else:
            grams = _product(x_scores, x_scores), _product(y_scores, y_scores)
            verdict = significance.value_and_correlation(values, in_sample, products, grams, alpha)
    if verdict.significant:
        _warn_of_drift(x_scores[..., 0], y_scores[..., 0], data)
    return SharedDimensions(
        top_correlation=float(scored[0]),
        significant=verdict.significant,
        correlations=scored,
        in_sample_correlations=in_sample,
        singular_values=values / steps,
        p_values=verdict.p_values,
        null=verdict.null / steps,
        null_correlations=verdict.null_correlations,
        null_kind=null,
        x_loadings=first.for_all_units(left[:, :dims], 0),
        y_loadings=second.for_all_units(right.T[:, :dims], 0),
        x_scores=data.as_given(rows(x_scores, data.mask)[:, :dims], np.nan),
        y_scores=data.as_given(rows(y_scores, data.mask)[:, :dims], np.nan),
        x_scale=first.for_all_units(first.scale, 1),
        y_scale=second.for_all_units(second.scale, 1),
        usage=data.usage(x=first.varying, y=second.varying),
    )


class _Standardized(NamedTuple):
    values: Activity
    scale: np.ndarray
    varying: np.ndarray

    def for_all_units(self, values: np.ndarray, fill: float) -> np.ndarray:
        whole = np.full((len(self.varying), *values.shape[1:]), float(fill))
        whole[self.varying] = values
        return whole


def _standardize(data: Recordings, name: str, basis: Activity, time_locked: bool) -> _Standardized:
    values, varying = varying_residuals(data, name, basis, time_locked)
    scale = np.sqrt(squares(values) / data.mask.sum())
    values /= scale.astype(values.dtype)
    return _Standardized(values.astype(np.float32, copy=False), scale, varying)


def _product(x: Activity, y: Activity) -> Float[np.ndarray, "x_units y_units"]:
    return x.reshape(-1, x.shape[-1]).T @ y.reshape(-1, y.shape[-1])


def _project(values: Activity, loadings: Float[np.ndarray, "units dims"]) -> Activity:
    return np.tensordot(values, loadings.astype(values.dtype), 1)


def _held_out(
    x: Activity, y: Activity, total: np.ndarray, data: Recordings, time_locked: bool, folds: int
) -> Values:
    """Each dimension's correlation, pooled over the test folds."""
    numbers = resampling.fold_numbers(data, folds, fewest=2)
    sums, free = np.zeros((3, min(x.shape[2], y.shape[2]))), 0
    for train, test in resampling.splits(numbers, guarded=len(x) == 1):
        left, _, right = scipy.linalg.svd(_product_within(x, y, total, data, train, time_locked), False)
        a, b = map(_project, own_residuals((x, y), data.covariates, test, time_locked), (left, right.T))
        sums += [np.einsum("etd,etd->d", a, b), squares(a), squares(b)]
        free += test.sum() - (test.any(axis=0).sum() if time_locked else 1)  # Each mean uses up a step.
    if not sums[1:, 0].all():  # As when no two episodes of a fold have a step in common.
        warnings.warn("No held-out fold varies once its means are removed. Try fewer folds.", stacklevel=3)
        return np.full(sums.shape[1], np.nan)
    if free < FEW_STEPS:
        warnings.warn(
            f"Few held-out steps remain once each fold's means are removed: {free}. The held-out "
            "correlations may be far from zero by chance. Add data, or try fewer folds.",
            stacklevel=3,
        )
    return significance.correlation(sums[0], sums[1] * sums[2])


def _product_within(
    x: Activity, y: Activity, total: np.ndarray, data: Recordings, chosen: Mask, time_locked: bool
) -> Float[np.ndarray, "x_units y_units"]:
    """X'Y of the chosen steps' `own_residuals`, found quickly by taking the rest from the total."""
    rest = (data.mask & ~chosen).any(axis=1) if len(x) > 1 else np.s_[:, ~chosen[0]]
    x_rest, y_rest, axes = x[rest], y[rest], (0,) if time_locked else (0, 1)
    counts = np.maximum(chosen.sum(axes), 1)[..., None].astype(x.dtype)
    # x and y are centred, so the chosen steps' sums are minus those of the rest.
    product = total - _product(x_rest, y_rest) - _product(x_rest.sum(axes) / counts, y_rest.sum(axes))
    basis = covariate_basis(data.covariates * chosen[..., None], chosen, time_locked).astype(x.dtype)
    return product - _product(basis, x).T @ _product(basis, y) if basis.shape[2] else product


def _warn_of_drift(x_score: np.ndarray, y_score: np.ndarray, data: Recordings) -> None:
    with_time = np.corrcoef([np.flatnonzero(data.given), x_score[data.mask], y_score[data.mask]])[0, 1:]
    if np.abs(with_time).min() > DRIFT:
        warnings.warn(
            "The top dimension drifts from start to end in both recordings, which unrelated ones can do too. "
            "Pass slow functions of elapsed time as covariates, to see what is left.",
            stacklevel=3,
        )


def _require_enough(
    data: Recordings, null: Null, test: Test, draws: int, alpha: float, held_out: bool
) -> None:
    episodes, left_out = len(data.mask), len(data.given) - len(data.mask)
    have = f"but there are {episodes}" + f" ({left_out} more are left out)" * bool(left_out)
    if draws:
        nulls.require_applicable(null, data)
        if test == "step-down" and 1 < episodes < (fewest := nulls.fewest_episodes(null, alpha)):
            raise ConfigError(
                f"Too few episodes: the null {null!r} needs {fewest} to reach alpha={alpha}, {have}. "
                "Set draws to 0 for the correlations alone."
            )
        if (draws + 1) * alpha < 1:
            raise ConfigError(
                f"draws is {draws}, but alpha={alpha} needs {math.ceil(1 / alpha) - 1} or more."
            )
    if held_out and 1 < episodes < 4:
        raise ConfigError(f"Too few episodes: held-out correlations need 4, {have}.")
    x_units, y_units = (each.shape[2] for each in data.arrays.values())
    if max(draws * x_units * y_units, 4 * max(x_units, y_units) ** 2) > MOST_NULL_ENTRIES:
        raise ConfigError(
            f"{x_units:,} by {y_units:,} units with {draws:,} draws are past the limits: "
            f"{MOST_NULL_ENTRIES:,} for their product, and 8,192 units. Use fewer draws, or each "
            "recording's principal components."
        )
