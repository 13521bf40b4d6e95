"""Turning a numerical verdict into a proved one, up to rounding, with the lower bounds of `bounds`."""

from collections.abc import Sequence

import numpy as np

from ._optima import OptimalSet, rarest, tilt_scale
from .bounds import bound_towards, default_steps
from .laws import Law, Laws, Pair, pair_law

ROUNDING = 1e-11  # relative to the total weight
_AFFORDABLE = 2**20  # witness pairs times features squared: each pair costs one semidefinite program


def least_possible_loss(optima: OptimalSet) -> float:
    return _bound(optima, optima.weights, optima.loss - ROUNDING * optima.weights.sum())


def proves_trap(
    optima: OptimalSet, laws: Laws, rewards: np.ndarray, action: int, rival: int, witness: Sequence[Pair]
) -> bool:
    """Whether feedback, reversal and allocation hold at every optimal code, found or not."""
    features = laws.shape[-1]
    if len(witness) * features**2 > _AFFORDABLE:
        return False
    claims = [
        (laws[other], rewards[other] - rewards[action] + optima.loss)
        for other in range(len(laws))
        if other != action
    ]
    claims.append((unattributed(laws[rival] - laws[action], witness), rewards[action] - rewards[rival]))
    claims.extend((pair_law(features, [pair]), 0.0) for pair in witness)
    return all(_always_exceeds(optima, objective, threshold) for objective, threshold in claims)


def proves_unstable(optima: OptimalSet, laws: Laws, rewards: np.ndarray, action: int, bound: float) -> bool:
    """Whether another action is ahead at a code whose loss meets the lower `bound`.

    Meeting it to rounding is not enough. Moving an overlap by h may cost as little as h^2 times the rarest
    pair's weight, so the code's excess must also be too small to account for the other action's lead.
    """
    for member in optima.members:
        losses = np.array([member.cost(law) for law in laws])
        lead = (rewards - losses).max() - (rewards - losses)[action]
        excess = losses[action] - bound + np.spacing(losses[action])
        harmless = 1e-2 * rarest(optima.weights) * (lead / laws.sum(axis=(1, 2)).max()) ** 2
        if lead > 0 and excess <= min(harmless, 2 * ROUNDING * optima.weights.sum()):
            return True
    return False


def unattributed(contrast: Law, witness: Sequence[Pair]) -> Law:
    """The second inequality of Reversal reads b_rival - b_action + sum(this * overlaps) > 0."""
    return -contrast * (pair_law(len(contrast), witness) == 0) if witness else -contrast


def _always_exceeds(optima: OptimalSet, objective: Law, threshold: float) -> bool:
    """Whether sum(objective * overlaps) > threshold at every optimal code.

    An optimal code loses no more than the best one found. So one that broke the claim would have a tilted
    loss of at most loss + scale * threshold, and a lower bound above that rules it out.
    """
    if np.minimum(objective, 0).sum() > threshold:
        return True
    for strength in (0.3, 0.03, 0.003):
        scale = tilt_scale(optima.weights, objective, strength)
        needed = optima.loss + scale * threshold + ROUNDING * optima.weights.sum()
        if _bound(optima, optima.weights + scale * objective, needed) >= needed:
            return True
    return False


def _bound(optima: OptimalSet, weights: Law, target: float) -> float:
    return float(bound_towards(weights, optima.search.dim, float(target), default_steps(len(weights))))
