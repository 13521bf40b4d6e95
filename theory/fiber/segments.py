"""Certificates for mixtures of stored logits (section 7.1). They say nothing about reachable models.

These run on the host, where comparisons are exact and subnormals are kept. A tie goes to the lowest class.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int
from scipy.special import logsumexp

from .._inputs import FINITE, require
from .frames import Mask, class_labels, mask

End = tuple[Fraction, int]
"""A point t, and -1, 0 or 1 for just before it, at it, or just after it."""


class Hull(NamedTuple):
    """Bounds on the correct count and the loss of every mixture of some matrices of logits."""

    counts: tuple[int, ...]
    """How many items each vertex gets right."""
    losses: tuple[float, ...]
    """Each vertex's mean cross-entropy, in float64. No mixture exceeds the largest, by convexity."""
    common: Bool[np.ndarray, " items"]
    """The items that every vertex gets strictly right, and so every mixture does."""

    @property
    def guaranteed(self) -> int:
        """A lower bound on the count of every mixture."""
        return int(self.common.sum())

    @property
    def loss_bound(self) -> float:
        return max(self.losses)


class Segment(NamedTuple):
    """The bounds of a `Hull` between two matrices of logits, and their worst mixture."""

    hull: Hull
    minimum: int
    """The exact smallest count of (1 - t) first + t second, for t in [0, 1]."""
    at: Fraction
    """A t that has it."""


def _checked(
    vertices: Sequence[ArrayLike], labels: ArrayLike, class_mask: Mask
) -> tuple[Float[np.ndarray, "vertices items classes"], Int[np.ndarray, " items"]]:
    """The active classes' logits in float64, and the labels renumbered to match."""
    shapes = [np.shape(vertex) for vertex in vertices]
    if len(set(shapes)) != 1 or len(shapes[0]) != 2 or 0 in shapes[0]:
        raise ValueError(f"the logits must share one nonempty shape (items, classes); got {shapes}")
    items, classes = shapes[0]
    active = np.asarray(mask("class_mask", class_mask, classes))
    names = np.asarray(class_labels(labels, np.ones(items, bool), active))
    logits = np.stack([np.asarray(vertex).astype(np.float64) for vertex in vertices])
    require("logits", np.where(active, logits, 0), FINITE)
    return logits[..., active], (np.cumsum(active) - 1)[names]


def certify_hull(vertices: Sequence[ArrayLike], labels: ArrayLike, *, class_mask: Mask = None) -> Hull:
    """Bounds for every convex combination of the `vertices`, each a matrix of logits (items, classes)."""
    logits, names = _checked(vertices, labels, class_mask)
    own = logits[:, np.arange(len(names)), names]
    strictly_right = (logits >= own[..., None]).sum(-1) == 1
    return Hull(
        counts=tuple((logits.argmax(-1) == names).sum(1).tolist()),
        losses=tuple((logsumexp(logits, -1) - own).mean(1).tolist()),
        common=strictly_right.all(0),
    )


def _right_between(ends: Float[np.ndarray, "2 classes"], label: int) -> tuple[End, End] | None:
    """The interval of t on which one item is right: the intersection of a half-line for each rival."""
    own, wins_ties = ends[:, label, None], np.arange(ends.shape[1]) >= label
    beaten = (own > ends) | ((own == ends) & wins_ties)
    if not beaten.any(0).all():
        return None
    start, stop = (Fraction(0), 0), (Fraction(1), 0)
    for rival in np.flatnonzero(~beaten.all(0)):
        first, second = (Fraction(end[label]) - Fraction(end[rival]) for end in ends)
        crossing, is_open = first / (first - second), int(not wins_ties[rival])
        if beaten[0, rival]:
            stop = min(stop, (crossing, -is_open))
        else:
            start = max(start, (crossing, is_open))
    return (start, stop) if start <= stop else None


def certify_segment(
    first: ArrayLike, second: ArrayLike, labels: ArrayLike, *, class_mask: Mask = None
) -> Segment:
    """The bounds of `certify_hull` between two matrices of logits, and the exact smallest count."""
    logits, names = _checked([first, second], labels, class_mask)
    intervals = [span for item, label in enumerate(names) if (span := _right_between(logits[:, item], label))]
    starts, stops = sorted(start for start, _ in intervals), sorted(stop for _, stop in intervals)
    points = sorted({Fraction(0), Fraction(1), *(t for t, _ in starts + stops)})
    probes = points + [(left + right) / 2 for left, right in pairwise(points)]
    minimum, at = min((bisect_right(starts, (t, 0)) - bisect_left(stops, (t, 0)), t) for t in probes)
    return Segment(certify_hull(list(logits), names), minimum, at)
