"""Is a task trapped? Definition 1, checked at each pure policy of the tied, noiseless model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from ._inputs import FINITE, concrete, require, require_count, require_shape
from ._optima import OptimalSet, Search, leads
from ._proofs import least_possible_loss, proves_trap, proves_unstable, unattributed
from ._remedies import least_overlap_penalty, least_replay_fraction
from .codes import check_search
from .laws import Law, Laws, Pair, check_laws, pair_law, pairs_of

PerAction = Float[np.ndarray, " actions"]

_LEAST_OVERLAP = 1e-6  # below this, a pair counts as orthogonal
_SAME_OVERLAP = 1e-4
_LEAST_MARGIN = 1e-8  # relative to the total weight; below this, returns count as tied


class Margins(NamedTuple):
    """Each is the worst over the optimal codes of the action, and all are positive in a trap."""

    allocation: PerAction  # (i) the least overlap of a witness pair; 0 without a witness
    reversal: PerAction  # (ii) the action's return minus the rival's
    reference: PerAction  # (ii) the rival's lead without interference
    attribution: PerAction  # (ii) the witness's interference, beyond what the reversal needs
    feedback: PerAction  # (iii) the action's return minus the best other's: gamma of Theorem 6
    suboptimality: PerAction  # (iv) the rival's lead when each has a code of its own


class Diagnosis(NamedTuple):
    """One entry for each action's pure policy."""

    trapped: Bool[np.ndarray, " actions"]
    proved: Bool[np.ndarray, " actions"]  # otherwise the verdict is numerical: it rests on the codes found
    margins: Margins
    rival: Int[np.ndarray, " actions"]  # the pure policy y that the margins compare with
    witness: tuple[tuple[Pair, ...], ...]  # the pairs P, costliest first
    replay_fraction: PerAction  # the least that removes the trap: 0 without one, inf if none does
    overlap_penalty: PerAction  # likewise
    adapted_returns: PerAction  # each action's return under its own best code
    optimality_gap: PerAction  # how far that code's loss lies above the lower bound
    converged: Bool[np.ndarray, " actions"]  # if not, raise `steps`
    codes: Float[np.ndarray, "actions dim features"]


class _Comparison(NamedTuple):
    """One action against one rival."""

    rival: int
    witness: tuple[Pair, ...]
    margins: dict[str, float]


def diagnose(
    laws: Float[ArrayLike, "actions features features"],
    base_rewards: Float[ArrayLike, " actions"] | Sequence[float],
    dim: int,
    *,
    feature_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
    remedies: bool = True,
    starts: int | None = None,
    steps: int | None = None,
    seed: int = 0,
) -> Diagnosis:
    """Say which actions are superposition traps in `dim` dimensions, why, and what cures them.

    `laws[a, i, j]` is the probability that features i and j are both active after action a; any number of
    features may be. The names are used in error messages. `starts` and `steps` set the search effort, and
    default by size. With `remedies=False` the two remedies, which take most of the time, are NaN for a trap.

    This is a search run from the host in float64: it cannot be traced.
    """
    host_laws, host_rewards = concrete(laws), concrete(base_rewards)
    if host_laws is None or host_rewards is None:
        raise ValueError("diagnose cannot run under jit, vmap or grad; fit_code and exact_flow can")
    check_laws(host_laws, feature_names, action_names)
    actions, features, _ = host_laws.shape
    require_count("the number of actions", actions, 2)
    require("base_rewards", host_rewards, FINITE)
    require_shape("base_rewards", host_rewards, (actions,), "one per action")
    search = Search(
        dim,
        max(4, min(32, 1024 // features)) if starts is None else starts,
        max(3000, min(40_000, 768_000 // features)) if steps is None else steps,
        np.random.default_rng(seed),
    )
    check_search(dim, search.starts, search.steps)
    host_laws = host_laws.astype(float)
    with jax.enable_x64(True):
        return _diagnose(
            (host_laws + host_laws.swapaxes(1, 2)) / 2, host_rewards.astype(float), search, remedies
        )


def _diagnose(laws: Laws, rewards: PerAction, search: Search, remedies: bool) -> Diagnosis:
    actions = range(len(laws))
    tie = _LEAST_MARGIN * laws.sum(axis=(1, 2)).max()
    optima = [OptimalSet(search, law, search.fresh(law, search.starts)) for law in laws]
    comparisons = _examine(optima, laws, rewards, tie)
    margins = Margins(*(np.array([case.margins[name] for case in comparisons]) for name in Margins._fields))
    trapped = np.array([_holds(case, tie) for case in comparisons])

    losses = np.array([own.loss for own in optima])
    bounds = [least_possible_loss(own) for own in optima]
    gaps = np.maximum(losses - bounds, 0)
    adapted = rewards - losses

    def proved(action: int) -> bool:
        rival, witness, _ = comparisons[action]
        if trapped[action]:
            outdone = adapted[rival] > adapted[action] + gaps[action]
            return bool(outdone) and proves_trap(optima[action], laws, rewards, action, rival, witness)
        # Each of these rules out every rival, mixed policies included.
        is_best = (
            rewards[action] == rewards.max() or adapted[action] >= np.delete(adapted + gaps, action).max()
        )
        return bool(is_best) or proves_unstable(optima[action], laws, rewards, action, bounds[action])

    replay_fraction, overlap_penalty = np.where(trapped, np.full((2, 1), math.nan), 0)
    for action in np.flatnonzero(trapped & remedies).tolist():
        replay_fraction[action] = least_replay_fraction(optima, laws, rewards, action)
        overlap_penalty[action] = least_overlap_penalty(optima, laws, rewards, action)

    return Diagnosis(
        trapped=trapped,
        proved=np.array([proved(action) for action in actions]),
        margins=margins,
        rival=np.array([case.rival for case in comparisons]),
        witness=tuple(case.witness for case in comparisons),
        replay_fraction=replay_fraction,
        overlap_penalty=overlap_penalty,
        adapted_returns=adapted,
        optimality_gap=gaps,
        converged=np.array([own.converged for own in optima]),
        codes=np.stack([own.members[0].code for own in optima]),
    )


def _examine(optima: Sequence[OptimalSet], laws: Laws, rewards: PerAction, tie: float) -> list[_Comparison]:
    """Probe each action's optimal codes, those that serve other actions best above all, and compare."""
    for action, own in enumerate(optima):
        for _ in range(2):  # a probe that finds a better code voids the probes before it
            before = own.loss
            for other in np.delete(laws, action, axis=0):
                own.explore(other, max(1, own.search.starts // 4))
            if own.loss > before - tie or not own.converged:
                break
    return [_strongest_case(optima, laws, rewards, action, tie) for action in range(len(laws))]


def _holds(case: _Comparison, tie: float) -> bool:
    return bool(case.witness) and all(
        margin > tie for name, margin in case.margins.items() if name != "allocation"
    )


def _strongest_case(
    optima: Sequence[OptimalSet], laws: Laws, rewards: PerAction, action: int, tie: float
) -> _Comparison:
    """The comparison with the best rival that shows a trap; failing that, with the best that might have."""
    adapted = rewards - [own.loss for own in optima]
    others = [other for other in np.argsort(-adapted).tolist() if other != action]
    better = [
        other
        for other in others
        if min(rewards[other] - rewards[action], adapted[other] - adapted[action]) > tie
    ]
    cases = []
    for rival in better or others[:1]:
        cases.append(_compare(optima, laws, rewards, action, rival))
        if _holds(cases[-1], tie):
            return cases[-1]
    return cases[0]


def _compare(
    optima: Sequence[OptimalSet], laws: Laws, rewards: PerAction, action: int, rival: int
) -> _Comparison:
    own, contrast = optima[action], laws[rival] - laws[action]
    witness = _witness(own, contrast)
    if own.spread().max() > _SAME_OVERLAP:
        own.explore(unattributed(contrast, witness), max(1, own.search.starts // 8))
    advantage = rewards[rival] - rewards[action]
    least_overlaps = own.least_overlaps()
    witness = tuple(pair for pair in witness if least_overlaps[pair] > _LEAST_OVERLAP)
    margins = {
        "allocation": min((least_overlaps[pair] for pair in witness), default=0.0),
        "reversal": own.least(contrast) - advantage,
        "reference": advantage,
        "attribution": advantage + own.least(unattributed(contrast, witness)),
        "feedback": leads(own, laws, rewards, action).min(),
        "suboptimality": advantage - optima[rival].loss + own.loss,
    }
    return _Comparison(rival, witness, margins)


def _witness(optima: OptimalSet, contrast: Law) -> tuple[Pair, ...]:
    """The pairs that the rival activates more often and that no optimal code separates, costliest first.

    A pair whose overlap differs between optimal codes might vanish at one not yet seen, so it is admitted
    only after an attempt to separate it. Attempts are limited, and go to the costliest pairs.
    """
    tried = np.zeros_like(contrast, bool)
    for attempts_left in reversed(range(2 * optima.search.starts)):
        least = optima.least_overlaps()
        cost = np.where(least > _LEAST_OVERLAP, contrast * least, 0)
        doubtful = (cost > 0) & (optima.spread() > _SAME_OVERLAP) & ~tried
        if not doubtful.any() or not attempts_left:
            break
        probe = pair_law(len(contrast), [divmod(int(np.argmax(cost * doubtful)), len(contrast))])
        optima.explore(probe, 1)
        tried |= probe > 0
    return tuple(
        sorted(pairs_of((cost > 0) & ~doubtful), key=lambda pair: -round(cost[pair] / cost.max(), 6))
    )
