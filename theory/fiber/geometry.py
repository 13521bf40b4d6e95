"""The set of all repairs of a frame (sections 3.1 and 3.4, appendix A.2). On the host, in float64."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from .._inputs import require_shape
from .frames import Frame
from .ranks import exact_rank
from .targets import prescribe

RANK_SCREEN = 1e-10
"""Singular values under this fraction of the largest count as zero."""


class RepairSet(NamedTuple):
    """Every change that meets the target under the cap: a ball around `centre`, orthogonal to the rows."""

    centre: Float[np.ndarray, "classes d"]
    """The least-norm write; the least-squares one if the target is not `feasible`."""
    radius: float
    """NaN if the set is empty."""
    feasible: bool
    """Whether some change meets the target, cap aside. Dependent rows can ask for contradictory things."""
    exact: bool
    """Whether the rows are proven independent. If not, the three counts rest on a numerical rank."""
    fiber_dimension: int
    """q (d - rank C): the changes that leave the protected logits alone."""
    free_coordinates: int
    """q (d - rank A): the ball's dimension."""
    centred_coordinates: int
    """(q - 1) (d - rank A): the same, among changes whose classes sum to zero."""
    norm_range: tuple[float, float]
    """||D|| over the largest and the smallest nonzero singular value of H P, which bracket `norm`."""
    span: Float[np.ndarray, "rank d"]
    """An orthonormal basis of the rows."""
    class_mask: Bool[np.ndarray, " classes"]

    @property
    def norm(self) -> float:
        return float(np.linalg.norm(self.centre))

    def nearest(self, change: ArrayLike) -> Float[np.ndarray, "classes d"]:
        """The repair closest to `change`. It still has to pass `verify` once it is stored."""
        if math.isnan(self.radius):
            why = f"it needs a cap of {self.norm:.4g}" if self.feasible else "the rows' targets conflict"
            raise ValueError(f"the repair set is empty: {why}")
        require_shape("change", change, self.centre.shape, "as the head has")
        free = np.where(self.class_mask[:, None], np.asarray(change, np.float64), 0)
        free -= free @ self.span.T @ self.span
        length = float(np.linalg.norm(free))
        return self.centre + (free if length <= self.radius else free * (self.radius / length))


def repair_set(frame: Frame) -> RepairSet:
    """The geometry of a frame's repairs. Apart from the rank certificate it is an analysis, not a proof."""
    target = jax.jit(prescribe)(frame)
    if not target.valid:
        raise ValueError("the frame's entries and settings must be finite, and below 2^20 in magnitude")
    rows, real, m = np.asarray(frame.rows, np.float64), np.asarray(frame.row_mask), len(frame.protected)
    protected, history = rows[:m][real[:m]], rows[m:][real[m:]]
    changes = np.asarray(target.changes.middle, np.float64)[m:][real[m:]]
    floor = RANK_SCREEN * np.linalg.norm(rows, 2)

    _, values, right = np.linalg.svd(protected, full_matrices=False)
    blocked = right[values > floor]
    # N = H P, with P applied as two thin products.
    left, values, right = np.linalg.svd(history - history @ blocked.T @ blocked, full_matrices=False)
    left, right, values = left[:, values > floor], right[values > floor], values[values > floor]
    reachable = left.T @ changes
    centre = (reachable.T / values) @ right
    size, span = float(np.linalg.norm(changes)), np.concatenate([blocked, right])
    feasible = bool(np.linalg.norm(changes - left @ reachable) <= 1e-6 * size)

    exact = bool(exact_rank(frame.rows, real).full)
    protected_rank, rank = (len(protected), int(real.sum())) if exact else (len(blocked), len(span))
    classes, d = int(np.sum(frame.class_mask)), rows.shape[1]
    room = float(frame.cap) ** 2 - float(np.sum(centre**2))
    return RepairSet(
        centre=centre,
        radius=math.sqrt(room) if feasible and room >= 0 else math.nan,
        feasible=feasible,
        exact=exact,
        fiber_dimension=classes * (d - protected_rank),
        free_coordinates=classes * (d - rank),
        centred_coordinates=(classes - 1) * (d - rank),
        norm_range=(size / float(values[0]), size / float(values[-1])) if len(values) else (0.0, 0.0),
        span=span,
        class_mask=np.asarray(frame.class_mask),
    )
