"""How well a linear classifier reads labels from activity that it was not trained on."""

from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from scst_jax.envs.config import ConfigError, Count, Natural, Range, require

from . import resampling, significance, svm
from .recordings import Recordings, Usage, read, rows
from .residuals import ROUNDING

Split = Literal["episodes", "steps"]
Rows = Float[np.ndarray, "steps columns"]
Codes = Int[np.ndarray, " steps"]
MOST_CLASSES = 100


class Decoding(NamedTuple):
    """What `decode` found, on steps that the classifier was not trained on."""

    balanced_accuracy: float
    """The mean of the recalls. Chance is 1 / classes."""
    classes: np.ndarray
    counts: Int[np.ndarray, " classes"]
    recalls: Float[np.ndarray, " classes"]
    """Each averaged over the folds that hold the class."""
    folds: Int[np.ndarray, "*steps"]
    """The fold that tested each step, laid out as x was. Left-out steps are -1."""
    null: Float[np.ndarray, " draws"]
    """Balanced accuracies with displaced labels."""
    p_value: float
    """NaN with no draws."""
    usage: Usage


def decode(
    x: Any,
    labels: Any,
    *,
    key: PRNGKeyArray | None = None,
    mask: Any = None,
    covariates: Any = None,
    drop_missing: bool = False,
    folds: int = 5,
    split: Split = "episodes",
    cost: float = 1.0,
    min_count: int = 2,
    draws: int = 0,
) -> Decoding:
    """Cross-validate a linear SVM with balanced class weights, one class against the rest.

    Scaling and covariates are fitted on each training fold. The report's variant is `split="steps",
    min_count=50, draws=1`.

    Args:
        labels: A class for each step, or for each episode.
        key: For the folds and the null. Without one, both are the same at every call.
        split: "episodes" keeps each episode, or block of one recording, within a fold. "steps" deals out
            shuffled steps, so a test step's neighbours are trained on.
        cost: The SVM's C.
        min_count: The fewest steps that a class may have.
        draws: Repeats with displaced labels, for `null` and `p_value`. Each costs as much as the decoding.
    """
    require("split", split, Split)
    require("folds", folds, Annotated[int, Range(2)])
    require("cost", cost, Annotated[float, Range(1e-8, 1e4)])
    require("min_count", min_count, Count)
    require("draws", draws, Natural)
    rng, data = resampling.generator(key), read({"x": x}, mask, covariates, drop_missing)
    given = rows(data.per_step("labels", labels), data.mask)
    if given.dtype.kind == "f" and np.isnan(given).any():
        if not drop_missing:
            raise ConfigError("labels has NaN. Mask those steps, or set drop_missing to leave them out.")
        data = read({"x": x}, data.as_given(~np.isnan(given), False), covariates, drop_missing)
        given = rows(data.per_step("labels", labels), data.mask)
    classes, codes, counts = _classes(given, min_count)
    features, confounds = (rows(a, data.mask).astype(np.float64) for a in (data.arrays["x"], data.covariates))
    if not (varying := np.ptp(features, axis=0) > 0).any():
        raise ConfigError("Every unit of x is constant, so there is nothing to decode from.")
    features = features[:, varying]

    def cross_validate(codes: Codes) -> tuple[np.ndarray, np.ndarray]:
        """Each class's recall, which is NaN if it could not be both trained and tested, and the folds."""
        numbers, recalls = _folds(data, codes, folds, split, rng), []
        for masks in resampling.splits(numbers, guarded=split == "episodes" and len(data.mask) == 1):
            train, test = (each[data.mask] for each in masks)
            if (untrained := np.bincount(codes[train], minlength=len(classes)) == 0).any():
                return np.where(untrained, np.nan, 0), numbers
            design = _design(features, confounds, train)
            hits = _predict(design[train], codes[train], design[test], cost) == codes[test]
            recalls.append([hits[own].mean() if (own := codes[test] == c).any() else np.nan for c in kinds])
        return np.nanmean(recalls, axis=0), numbers

    kinds = range(len(classes))
    recalls, numbers = cross_validate(codes)
    for lonely in classes[np.isnan(recalls)].tolist():
        raise ConfigError(
            f"The class {lonely!r} occurs in only one episode or block of time, so it cannot be both "
            "trained on and tested. Mask it, or add data."
        )
    orders = (
        rng.permutation(len(codes)) if split == "steps" else resampling.displacement(data, rng)
        for _ in range(draws)
    )
    null = np.array([cross_validate(codes[order])[0].mean() for order in orders])
    null, accuracy = null[~np.isnan(null)], float(recalls.mean())
    p_value = float(significance.p_values(accuracy, null)) if len(null) else np.nan
    tested_in = data.as_given(numbers[data.mask], -1)
    return Decoding(accuracy, classes, counts, recalls, tested_in, null, p_value, data.usage(x=varying))


def _classes(labels: np.ndarray, min_count: int) -> tuple[np.ndarray, Codes, np.ndarray]:
    try:
        classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    except TypeError:
        raise ConfigError("labels must be all numbers or all text, with none missing.") from None
    if len(classes) < 2:
        raise ConfigError(f"labels has a single class, {classes.tolist()[0]!r}. Decoding needs at least two.")
    if len(classes) > MOST_CLASSES:
        raise ConfigError(
            f"labels has {len(classes):,} distinct values, past the limit of {MOST_CLASSES} classes. "
            "Bin a continuous variable first."
        )
    if counts.min() < min_count:
        rarest = classes.tolist()[counts.argmin()]
        raise ConfigError(f"The class {rarest!r} has {counts.min()} steps, fewer than min_count={min_count}.")
    return classes, codes, counts


def _folds(data: Recordings, codes: Codes, folds: int, split: Split, rng: np.random.Generator) -> np.ndarray:
    """Each step's fold. Steps or episodes are sorted by class and dealt out, to spread the classes."""
    if split == "episodes" and len(data.mask) == 1:
        return resampling.fold_numbers(data, folds)
    groups = np.arange(len(codes)) if split == "steps" else np.nonzero(data.mask)[0]
    holds = np.zeros((groups[-1] + 1, codes.max() + 1), bool)
    holds[groups, codes] = True
    # The last key leads the sort: the class that the fewest groups hold.
    order = np.lexsort([rng.random(len(holds)), *holds.T[np.argsort(-holds.sum(axis=0))]])
    numbers = np.full(data.mask.shape, -1)
    numbers[data.mask] = (np.argsort(order) % folds)[groups]
    return numbers


def _design(features: Rows, covariates: Rows, train: np.ndarray) -> Rows:
    """Standardised residuals and a column of ones, from the training steps' statistics."""
    design = np.ones((len(features), features.shape[1] + 1))
    left = np.subtract(features, features[train].mean(axis=0), out=design[:, :-1])
    if covariates.shape[1]:
        covariates = covariates - covariates[train].mean(axis=0)
        covariates /= np.abs(covariates).max(axis=0).clip(1e-300)
        left -= covariates @ np.linalg.lstsq(covariates[train], left[train], rcond=ROUNDING)[0]
    spread, size = (np.sqrt(np.einsum("s,su,su->u", train / train.sum(), a, a)) for a in (left, features))
    left /= np.where(spread > ROUNDING**2 * size, spread, np.inf)
    return design


def _predict(train: Rows, codes: Codes, test: Rows, cost: float) -> Codes:
    counts = np.bincount(codes)
    costs = cost * len(codes) / (len(counts) * counts[codes])
    if len(counts) == 2:
        return (test @ svm.fit(train, codes == 1, costs) > 0).astype(int)
    return np.argmax([test @ svm.fit(train, codes == each, costs) for each in range(len(counts))], axis=0)
