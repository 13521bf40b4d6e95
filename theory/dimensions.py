"""How many dimensions remove all interference (Proposition 12)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from .laws import check_weights

Graph = Bool[np.ndarray, "features features"]


class DimensionBounds(NamedTuple):
    """lower <= minrank (untied) <= orthogonality dimension (tied) <= upper, with the evidence for each."""

    lower: int
    upper: int
    clique: tuple[int, ...]  # features that all occur with one another
    axes: Int[np.ndarray, " features"]  # giving feature i the axis axes[i] removes all interference


def dimension_bounds(weights: Float[ArrayLike, "features features"]) -> DimensionBounds:
    """Bound the least dimension in which no pair of positive weight interferes.

    Pass one action's law, or `laws.sum(0)` for a code that serves them all. The exact dimension is
    NP-hard to find; the bounds come from greedy searches and often meet.
    """
    check_weights(weights)
    graph = np.asarray(weights) > 0
    clique = max((_greedy_clique(graph, first) for first in range(len(graph))), key=len)
    axes = _greedy_colouring(graph)
    upper = int(axes.max()) + 1
    # The colouring is exact on bipartite graphs. Any other has an odd cycle, which no plane can hold.
    return DimensionBounds(max(len(clique), min(upper, 3)), upper, clique, axes)


def _greedy_clique(graph: Graph, first: int) -> tuple[int, ...]:
    degrees = graph.sum(axis=1)
    members, candidates = [first], graph[first].copy()
    while candidates.any():
        members.append(int(np.argmax(degrees * candidates)))
        candidates &= graph[members[-1]]
    return tuple(sorted(members))


def _greedy_colouring(graph: Graph) -> Int[np.ndarray, " features"]:
    """DSATUR: always colour the vertex that has the fewest colours left."""
    degrees = graph.sum(axis=1)
    colours = np.full(len(graph), -1)
    forbidden = np.zeros_like(graph)
    for _ in range(len(graph)):
        vertex = np.argmax(np.where(colours < 0, forbidden.sum(axis=1) * len(graph) + degrees, -1))
        colours[vertex] = np.argmin(forbidden[vertex])
        forbidden[graph[vertex], colours[vertex]] = True
    return colours
