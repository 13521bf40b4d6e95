"""Linear centred kernel alignment (Kornblith et al. 2019)."""

from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from scst_jax.envs.config import ConfigError, require

from . import resampling
from .recordings import read
from .residuals import covariate_basis, recursive_residuals, varying_residuals

Debias = Literal["episodes", "steps", "none"]
Rows = Float[np.ndarray, "steps units"]
BLOCKS = 10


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
        debias: "episodes" uses only pairs of steps from different episodes, or from different tenths of one
            recording, so autocorrelation adds no bias. "steps" is the estimator of Song et al. (2012), for
            independent rows. "none" is the plain ratio, which grows with the number of units.
    """
    require("debias", debias, Debias)
    data = read({"x": x, "y": y}, mask, covariates, drop_missing)
    used, episodes = data.mask, len(data.mask)
    time_locked = remove_time_locked and episodes > 1
    if debias == "episodes" and time_locked and episodes < 3:
        raise ConfigError(f"Too few episodes: debiased CKA needs 3, but there are {episodes}.")
    if used.sum() < 4:
        raise ConfigError(f"CKA needs at least 4 steps, but there are {used.sum()}.")
    basis = covariate_basis(data.covariates, used, time_locked)
    pair = [varying_residuals(data, name, basis, time_locked)[0] for name in "xy"]
    if debias == "episodes":
        if episodes == 1:
            count = min(BLOCKS, max(2, used.sum() // resampling.SHORTEST_BLOCK))
            *pair, basis, used = (resampling.as_episodes(each[used], count) for each in (*pair, basis, used))
        pair = [recursive_residuals(each, basis, used, time_locked) for each in pair]
    a, b = (_narrowed(each[used].astype(np.float64)) for each in pair)
    # Runs of episodes stand in for single ones, so that many short episodes cost no more than a few long.
    runs = np.array_split(used.sum(axis=1), min(len(used), 3 * BLOCKS))
    edges = np.cumsum([run.sum() for run in runs])[:-1]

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
    return np.linalg.qr(values.T, mode="r").T if values.shape[1] > len(values) else values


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
