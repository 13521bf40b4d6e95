"""The least replay or overlap penalty at which a trapped action loses its lead."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ._optima import OptimalSet, leads
from .laws import Law, Laws, uniform_law

# Both remedies mix another law into the fitting weights. These are the shares tried before refining.
_REPLAY_SHARES = (0.2, 0.4, 0.6, 0.8, 1.0)
_PENALTY_SHARES = (0.1, 0.3, 0.6, 0.9, 0.99, 0.9999)


def least_replay_fraction(
    optima: Sequence[OptimalSet], laws: Laws, rewards: np.ndarray, action: int
) -> float:
    return _least_share(optima, laws, rewards, action, laws.mean(axis=0), _REPLAY_SHARES)


def least_overlap_penalty(
    optima: Sequence[OptimalSet], laws: Laws, rewards: np.ndarray, action: int
) -> float:
    uniform = uniform_law(laws.shape[-1]) * laws[action].sum() / 2
    share = _least_share(optima, laws, rewards, action, uniform, _PENALTY_SHARES)
    return share if math.isinf(share) else 2 * uniform[0, 1] * share / (1 - share)


def _least_share(
    optima: Sequence[OptimalSet],
    laws: Laws,
    rewards: np.ndarray,
    action: int,
    mixed_in: Law,
    shares: Sequence[float],
) -> float:
    from scipy.optimize import brentq  # slow to import, and only needed here

    # There are dozens of fits to make, and most start beside their answer.
    search = dataclasses.replace(optima[action].search, steps=optima[action].search.steps // 4)
    tries = max(1, search.starts // 8)
    fitted = {0.0: optima[action]}
    tie = 1e-9 * laws[action].sum()  # a tie counts as an escape, as it does in the verdict

    def fit(share: float) -> OptimalSet:
        weights = (1 - share) * laws[action] + share * mixed_in
        # The optimum may move smoothly from either side, or jump to the closest rival's code.
        below = fitted[max(known for known in fitted if known < share)]
        rival = int(np.argmin(leads(below, laws, rewards, action)))
        above = min((known for known in fitted if known > share), default=None)
        origins = below, optima[rival] if above is None else fitted[above]
        moved = [search.settle(weights, search.start(weights, origin.members[0])) for origin in origins]
        found = OptimalSet(search, weights, [*moved, *search.fresh(weights, tries)])
        found.explore(laws[rival] - laws[action], tries, strengths=[0.03 * max(1 - share, 1e-4)])
        return found

    def lead(share: float) -> float:
        if share not in fitted:
            fitted[share] = fit(share)
        return leads(fitted[share], laws, rewards, action).min() - tie

    for low, high in zip((0.0, *shares), shares, strict=False):
        if lead(high) <= 0:
            brentq(lead, low, high, xtol=1e-9, rtol=1e-8 if tries > 1 else 1e-2)
            # The lead may jump, so answer with the side of the root at which it was seen to be lost.
            return min(share for share in fitted if lead(share) <= 0)
    return math.inf
