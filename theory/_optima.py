"""Sampling the whole set of optimal codes, and above all its worst members.

Definition 1 speaks of every optimal code, and sparse laws have many. Tilting the loss slightly by another
objective, then fading the tilt out, ends at an optimal code that is best for that objective.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from ._descent import descend, greedy_code
from .laws import Law, Laws

Start = Float[ArrayLike, "dim features"]

_TILT_STRENGTHS = (1e-1, 1e-2, 1e-3, 1e-4)


class Candidate(NamedTuple):
    code: Float[np.ndarray, "dim features"]
    overlaps: Law
    converged: bool

    def cost(self, weights: Law) -> float:
        return float(np.vdot(weights, self.overlaps))


@dataclasses.dataclass(frozen=True)
class Search:
    """The budget and the randomness of one diagnosis."""

    dim: int
    starts: int
    steps: int
    rng: np.random.Generator

    def start(self, weights: Law, near: Candidate | None = None) -> Start:
        """A random code, or one beside `near`: a collision is stationary even where it is not optimal."""
        noise = self.rng.normal(size=(self.dim, len(weights))) / self.dim**0.5
        return noise if near is None else near.code + 1e-2 * noise

    def fresh(self, weights: Law, count: int) -> list[Candidate]:
        """Local optima from the greedy start and from random ones."""
        first, *rest = (self.start(weights) for _ in range(count))
        return [self.settle(weights, start) for start in (greedy_code(weights, first), *rest)]

    def settle(self, weights: Law, start: Start, tilts: Iterable[Law] = ()) -> Candidate:
        """A local optimum, reached by way of the loss with each of `tilts` added."""
        for tilt in tilts:
            start = descend(weights + tilt, start, self.steps // 4)[0]
        code, converged = map(np.asarray, descend(weights, start, self.steps))
        return Candidate(code, (code.T @ code) ** 2, bool(converged))


def tilt_scale(weights: Law, tilt: Law, strength: float) -> float:
    """The factor that makes `tilt` a given fraction of the size of `weights`."""
    return float(strength * weights.max() / np.abs(tilt).max())


def rarest(weights: Law) -> float:
    return float(weights[weights > 0].min())


def _same_loss(weights: Law) -> float:
    """Closer losses count as equal. Even a very rare pair can decide which codes are optimal."""
    return float(np.clip(1e-3 * rarest(weights), 1e-13 * weights.sum(), 1e-9 * weights.sum()))


class OptimalSet:
    """The codes found so far that minimise one loss, best first."""

    def __init__(self, search: Search, weights: Law, candidates: Iterable[Candidate]) -> None:
        self.search, self.weights = search, weights
        self.members: list[Candidate] = []
        self._explored = True
        self.admit(candidates)

    @property
    def loss(self) -> float:
        return self.members[0].cost(self.weights)

    @property
    def converged(self) -> bool:
        """Whether the descents that define the set, and those that probe its extent, ran to their end."""
        return self._explored and any(member.converged for member in self.members)

    def admit(self, candidates: Iterable[Candidate]) -> None:
        self.members = sorted([*self.members, *candidates], key=lambda member: member.cost(self.weights))
        limit = self.loss + _same_loss(self.weights)
        self.members = [member for member in self.members if member.cost(self.weights) <= limit]

    def least(self, objective: Law) -> float:
        """The least value of sum(objective * overlaps) among the members."""
        return min(member.cost(objective) for member in self.members)

    def spread(self) -> Law:
        """How much each overlap differs between members."""
        return np.ptp([member.overlaps for member in self.members], axis=0)

    def least_overlaps(self) -> Law:
        return np.min([member.overlaps for member in self.members], axis=0)

    def explore(self, objective: Law, tries: int, strengths: Sequence[float] = _TILT_STRENGTHS) -> None:
        """Look for optimal codes that lower `objective`: from members, and afresh for other components."""
        if not objective.any():
            return
        search, weights = self.search, self.weights
        tilts = [tilt_scale(weights, objective, strength) * objective for strength in strengths]
        nearby = sorted(self.members, key=lambda member: member.cost(objective))[:tries]
        moved = [search.settle(weights, search.start(weights, near), tilts) for near in nearby]
        self._explored &= any(candidate.converged for candidate in moved)
        self.admit([*moved, *(search.settle(weights, search.start(weights), tilts) for _ in range(tries))])


def leads(optima: OptimalSet, laws: Laws, rewards: np.ndarray, action: int) -> Float[np.ndarray, " actions"]:
    """The least lead of `action` over each other one, at any of the codes."""
    worst = rewards[action] - rewards + [optima.least(law - laws[action]) for law in laws]
    return np.where(np.arange(len(laws)) == action, np.inf, worst)
