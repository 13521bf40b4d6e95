"""The neural action space, and how much of it a partner's behaviour explains."""

from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from scst_jax.envs.config import ConfigError, Count, Natural, Range, require

from . import resampling
from .recordings import Usage, padded, read, rows, unpadded
from .residuals import ROUNDING, varying_residuals

Method = Literal["held-out", "report", "paper"]
Rows = Float[np.ndarray, "steps columns"]


class PartnerRepresentation(NamedTuple):
    """What `partner_representation` found, in shares of the response's variance."""

    value: float
    """The share of variance that only the partner explains: `full` minus `displaced`."""
    full: float
    """R^2 from the agent's own predictors and the partner's."""
    displaced: float
    """R^2 with the partner's predictors displaced, averaged over the repeats."""
    usage: Usage


def neural_action_space(activity: Any, action_weights: Any) -> Any:
    """W W' h: the logits without their bias, mapped back to the units. W is (units, actions).

    It is no orthogonal projection: a direction counts by how strongly it drives the actions. The result is
    laid out as the activity is, so episodes of unequal lengths give a list.
    """
    (activity, lengths), weights = padded("activity", activity), np.asarray(action_weights)
    if weights.ndim != 2 or activity.shape[-1:] != weights.shape[:1]:
        raise ConfigError(
            f"action_weights has shape {weights.shape}, but must be (units, actions) for activity of shape "
            f"{activity.shape}."
        )
    return unpadded(activity @ weights @ weights.T, lengths)


def partner_representation(
    response: Any,
    own: Any,
    partner: Any,
    *,
    key: PRNGKeyArray,
    mask: Any = None,
    drop_missing: bool = False,
    method: Method = "held-out",
    folds: int = 5,
    repeats: int = 10,
    min_shift: int = 30,
) -> PartnerRepresentation:
    """The share of the response's variance that the partner's predictors explain beyond the agent's own.

    All three arrays are laid out as activity is. The response is usually a `neural_action_space`.

    Args:
        method: "held-out" scores least squares on held-out episodes or blocks, takes the displaced predictors
            from other episodes, and can be below zero. "report" is in-sample, shuffles steps once, and clips
            at zero. "paper" is in-sample, shifts the predictors in a circle by `min_shift` or more, and
            subtracts from each R^2 that of its whole design, shifted.
    """
    require("method", method, Method)
    require("folds", folds, Annotated[int, Range(2)])
    require("repeats", repeats, Count)
    require("min_shift", min_shift, Natural)
    rng = resampling.generator(key)
    data = read({"response": response, "own": own, "partner": partner}, mask, None, drop_missing)
    centered, varying = varying_residuals(data, "response", data.covariates, time_locked=False)
    target = _principal_scores(rows(centered, data.mask))
    mine, theirs = (_standardized(rows(data.arrays[name], data.mask)) for name in ("own", "partner"))
    steps = len(target)
    if steps < 2 * (columns := 1 + mine.shape[1] + theirs.shape[1]):
        raise ConfigError(f"{columns} coefficients need at least {2 * columns} steps, but there are {steps}.")
    splits: list[Any] = [(slice(None), slice(None))]
    if method == "held-out":
        masks = resampling.splits(resampling.fold_numbers(data, folds), guarded=len(data.mask) == 1)
        splits = [(train[data.mask], test[data.mask]) for train, test in masks]

    def shifted(values: Rows) -> Rows:
        return np.roll(values, resampling.offsets(rng, steps, min_shift, ()), axis=0)

    def explained(others: Rows) -> float:
        design = np.column_stack([np.ones(steps), mine, others])
        score = _r_squared(design, target, splits)
        if method == "paper":
            score -= float(np.mean([_r_squared(shifted(design), target, splits) for _ in range(repeats)]))
        return score

    def displace() -> Rows:
        if method == "held-out":
            return theirs[resampling.displacement(data, rng, move_all=True)]
        return shifted(theirs) if method == "paper" else rng.permutation(theirs)

    full = explained(theirs)
    displaced = float(np.mean([explained(displace()) for _ in range(1 if method == "report" else repeats)]))
    value = max(0.0, full - displaced) if method == "report" else full - displaced
    return PartnerRepresentation(value, full, displaced, data.usage(response=varying))


def _principal_scores(values: Rows) -> Rows:
    """The same sums of squares in fewer columns: an action space has only as many as there are actions."""
    values = values.astype(np.float64)
    variances, axes = np.linalg.eigh(values.T @ values)
    return values @ axes[:, variances > ROUNDING**2 * variances[-1]]


def _standardized(values: Rows) -> Rows:
    values = values[:, np.ptp(values, axis=0) > 0].astype(np.float64)
    return (values - values.mean(axis=0)) / values.std(axis=0)


def _r_squared(design: Rows, target: Rows, splits: list[Any]) -> float:
    """For a centred target, with squares summed over all of its columns."""
    error = 0.0
    for train, test in splits:
        known = design[train]
        weights = np.linalg.lstsq(known.T @ known, known.T @ target[train], rcond=ROUNDING**2)[0]
        error += np.sum((target[test] - design[test] @ weights) ** 2)
    return float(1 - error / np.sum(target**2))
