"""The paper's two-action tasks with a trap at S. Action 0 is S, action 1 is E, and features count from 0."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ._inputs import require_count
from .laws import Law, Laws, Pair, pair_law, pairs_of, uniform_law


class Construction(NamedTuple):
    """A task in which pure S is a trap exactly when 0 < delta < `window`, where delta = b_E - b_S."""

    laws: Laws
    dim: int
    window: float
    witness: tuple[Pair, ...]
    code: Float[np.ndarray, "dim features"]  # optimal for S


def three_feature_task() -> Construction:
    """Section 2: S draws {0, 2} or {1, 2}, and E draws {0, 1} or {0, 2}."""
    return codimension_one_lift(2)


def codimension_one_lift(dim: int) -> Construction:
    """Proposition 13: dim + 1 features; S draws any pair but {0, 1}, and E any but {1, 2}."""
    require_count("dim", dim, 2)
    rest = list(range(2, dim))
    return partition_task([0, 0, 1, *rest], [0, 1, 1, *rest])


def matching_complement(dim: int) -> Construction:
    """Theorem 2: 2 dim features; each action draws any pair outside its own perfect matching."""
    require_count("dim", dim, 2)
    features = np.arange(2 * dim)
    return partition_task(features // 2, features % dim)


def partition_task(
    groups_s: Sequence[int] | np.ndarray, groups_e: Sequence[int] | np.ndarray
) -> Construction:
    """Appendix D.4.2: each action draws uniformly the pairs that join two of its groups.

    `groups_s[i]` labels the group of feature i under S. The number of groups is the dimension.
    """
    s, e = (np.unique(groups, return_inverse=True)[1] for groups in (groups_s, groups_e))
    if s.shape != e.shape or s.ndim != 1 or not s.size or not 1 <= s.max() == e.max():
        raise ValueError(
            "the partitions must split the same features into the same number of groups, at least 2"
        )
    joins_s, joins_e = (groups[:, None] != groups for groups in (s, e))
    if (joins_s == joins_e).all():
        raise ValueError("the partitions are the same, so no pair tells the actions apart")
    return _collapsed(np.stack([2 * joins / joins.sum() for joins in (joins_s, joins_e)]), s)


def unequal_frequency_partition(features: int, dim: int) -> Construction:
    """Equation 18: one large group and dim - 1 singletons; E trades a member for a singleton."""
    _require_trap(features, dim, equal_frequencies=False)
    groups = np.maximum(np.arange(features) - (features - dim), 0)
    return partition_task(groups, groups[_swap(features, 0, features - dim + 1)])


def equal_frequency_partition(features: int, dim: int) -> Construction:
    """Equation 19: balanced groups, weighted so that every feature has frequency 2 / features."""
    _require_trap(features, dim, equal_frequencies=True)
    groups = np.sort(np.arange(features) % dim)
    sizes = np.bincount(groups)
    if features % dim and 2 * sizes[0] >= features:
        raise ValueError(
            f"no partition of {features} features into {dim} groups has equal frequencies; "
            "construct_trap(..., equal_frequencies=True) covers this case"
        )
    law = (_group_weights(2 * sizes / features) / np.outer(sizes, sizes))[np.ix_(groups, groups)]
    return _collapsed(_with_relabelled(law, _swap(features, 0, int(sizes[0]))), groups)


def odd_cycle(features: int) -> Construction:
    """Equation 20: in the plane, S draws neighbours on an odd cycle and E draws second neighbours."""
    require_count("features", features, 5)
    if features % 2 == 0:
        raise ValueError(f"features must be odd, got {features}")
    laws = np.stack(
        [pair_law(features, [(j, (j + hop) % features) for j in range(features)]) for hop in (1, 2)]
    )
    angles = math.pi * (features // 2) * np.arange(features) / features
    window = math.cos(2 * math.pi / features) + math.cos(math.pi / features)
    return Construction(laws, 2, window, pairs_of(laws[1] > 0), np.stack([np.cos(angles), np.sin(angles)]))


def four_in_three() -> Construction:
    """Appendix D.4.3: four equally frequent features in three dimensions, where no two collide."""
    matching = ((0, 1), (2, 3))
    law = 9 / 8 * uniform_law(4) - pair_law(4, matching, 1 / 16)
    own, shared = math.sqrt(5 / 7), math.sqrt(2 / 7)
    code = np.array([[own, own, 0, 0], [shared, -shared, shared, -shared], [0, 0, own, own]])
    return Construction(_with_relabelled(law, _swap(4, 1, 2)), 3, 5 / 196, matching, code)


def trap_exists(features: int, dim: int, equal_frequencies: bool = False) -> bool:
    """Theorem 3: whether some two-action task with one active pair has a trap at these sizes."""
    require_count("features", features, 2)
    require_count("dim", dim, 1)
    return features > dim >= 2 and (features >= 4 or not equal_frequencies)


def construct_trap(features: int, dim: int, equal_frequencies: bool = False) -> Construction:
    """A task with a trap, for any sizes that Theorem 3 admits."""
    _require_trap(features, dim, equal_frequencies)
    if not equal_frequencies:
        return unequal_frequency_partition(features, dim)
    if (features, dim) == (4, 3):
        return four_in_three()
    if dim == 2 and features % 2:
        return odd_cycle(features)
    return equal_frequency_partition(features, dim)


def _require_trap(features: int, dim: int, equal_frequencies: bool) -> None:
    if not trap_exists(features, dim, equal_frequencies):
        rule = "features > dim >= 2" + (
            ", and features >= 4 for equal frequencies" if equal_frequencies else ""
        )
        raise ValueError(f"no trap exists with features={features}, dim={dim}: Theorem 3 needs {rule}")


def _collapsed(laws: Laws, groups: np.ndarray) -> Construction:
    """Equation 17: S gives each group one axis, and E pays for the pairs that it draws within a group."""
    shared = groups[:, None] == groups
    dim = int(groups.max()) + 1
    window = float(laws[1][shared].sum())
    return Construction(laws, dim, window, pairs_of(shared & (laws[1] > 0)), np.eye(dim)[:, groups])


def _group_weights(degrees: Float[np.ndarray, " groups"]) -> Float[np.ndarray, "groups groups"]:
    """Positive symmetric weights between groups, with the given row sums (Appendix D.4.2)."""
    count = len(degrees)
    between = 1 - np.eye(count)
    if np.ptp(degrees) == 0:  # uniform weights, as in Appendix L.2
        return between * degrees[0] / (count - 1)
    reserve = min(degrees.min(), 2 * (1 - degrees.max()) / (count - 2)) / (count - 1) / 2
    # Lay the remaining degrees round a circle, and join each point to its antipode.
    edges = np.concatenate([[0], np.cumsum(degrees - (count - 1) * reserve)])
    opposite = edges + edges[-1] / 2
    shared = np.minimum.outer(edges[1:], opposite[1:]) - np.maximum.outer(edges[:-1], opposite[:-1])
    return between * (shared.clip(0) + shared.clip(0).T + reserve)


def _swap(features: int, i: int, j: int) -> np.ndarray:
    order = np.arange(features)
    order[[i, j]] = j, i
    return order


def _with_relabelled(law: Law, order: np.ndarray) -> Laws:
    return np.stack([law, law[np.ix_(order, order)]])
