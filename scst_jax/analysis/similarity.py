"""Linear centred kernel alignment (Kornblith et al. 2019)."""

import math
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from scst_jax.envs.config import ConfigError, require

from . import resampling
from .recordings import read, rows
from .residuals import covariate_basis, own_residuals, varying_residuals

Debias = Literal["episodes", "steps", "none"]
Rows = Float[np.ndarray, "steps units"]
FOLDS = 5


def cka(
    x: Any,
    y: Any,
    *,
    mask: Any = None,
    covariates: Any = None,
    drop_missing: bool = False,
    remove_time_locked: bool = True,
    debias: Debias = "episodes",
) -> float:
    """How alike two representations of the same steps are: 1 if one is the other, rotated and scaled.

    A debiased value can fall a little outside [0, 1]. The report's variant is `remove_time_locked=False,
    debias="none"`.

    Args:
        remove_time_locked: Subtract the mean over episodes at each step, if there are several episodes.
        debias: "episodes" cuts the episodes, or one recording, into five folds, centres each by itself, and
            uses only pairs of steps from different folds, so autocorrelation adds no bias. "steps" is the
            estimator of Song et al. (2012), for rows that are independent, such as responses to images.
            "none" is the plain ratio, which grows with the number of units.
    """
    require("debias", debias, Debias)
    data = read({"x": x, "y": y}, mask, covariates, drop_missing)
    used, episodes = data.mask, len(data.mask)
    time_locked = data.time_locked(remove_time_locked)
    if debias == "episodes" and time_locked and episodes < 4:
        raise ConfigError(f"Too few episodes: debiased CKA needs 4, but there are {episodes}.")
    if used.sum() < 4:
        raise ConfigError(f"CKA needs at least 4 steps, but there are {used.sum()}.")
    basis = covariate_basis(data.covariates, used, time_locked)
    pair = [varying_residuals(data, name, basis, time_locked)[0] for name in "xy"]
    steps, edges = [rows(each, used) for each in pair], np.zeros(0, int)
    if debias == "episodes":
        numbers = resampling.fold_numbers(data, FOLDS, fewest=1 + time_locked)
        folds = [
            own_residuals(pair, data.covariates, test, time_locked)
            for _, test in resampling.splits(numbers, False)
        ]
        steps = [
            np.concatenate([part.reshape(-1, part.shape[2]) for part in parts])
            for parts in zip(*folds, strict=True)
        ]
        edges = np.cumsum([math.prod(part.shape[:2]) for part, _ in folds])[:-1]
    a, b = (_narrowed(each.astype(np.float64)) for each in steps)

    def dependence(first: Rows, second: Rows) -> float:
        if debias == "episodes":
            return _between_groups(np.split(first, edges), np.split(second, edges))
        return _between_steps(first, second) if debias == "steps" else float(np.sum((first.T @ second) ** 2))

    within = dependence(a, a), dependence(b, b)
    for name, value, each in zip("xy", within, (a, b), strict=True):
        if value <= 1e-12 * np.sum(each**2) ** 2:
            raise ConfigError(f"CKA is undefined: no covariance of {name} repeats across the data.")
    return float(dependence(a, b) / np.sqrt(within[0]) / np.sqrt(within[1]))


def _narrowed(values: Rows) -> Rows:
    """The same inner products between steps, in no more columns than steps."""
    return np.asarray(np.linalg.qr(values.T, mode="r")).T if values.shape[1] > len(values) else values


def _between_groups(x: list[Rows], y: list[Rows]) -> float:
    """The sum of <X'Y of one group, X'Y of another> over all pairs of different groups."""
    total, own = np.zeros((x[0].shape[1], y[0].shape[1])), 0.0
    for a, b in zip(x, y, strict=True):
        product = a.T @ b
        total += product
        own += float(np.sum(product**2))
    return float(np.sum(total**2)) - own


def _between_steps(x: Rows, y: Rows) -> float:
    """Unbiased HSIC of centred rows, times n (n - 3)."""
    n, a, b = len(x), np.sum(x**2, axis=1), np.sum(y**2, axis=1)
    return float(np.sum((x.T @ y) ** 2) - n / (n - 2) * (a @ b) + a.sum() * b.sum() / ((n - 1) * (n - 2)))
