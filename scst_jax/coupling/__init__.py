"""What a Fiber write is worth under different continuations, measured on forks. See docs/continual.md."""

from .calibration import calibrate, matched_rates
from .cells import Anchor, cell_changes, contrasts, four_cells
from .readouts import by_label, consultations, scores
from .telescoping import telescope
from .trajectories import Trajectory

__all__ = [
    "Anchor",
    "Trajectory",
    "by_label",
    "calibrate",
    "cell_changes",
    "consultations",
    "contrasts",
    "four_cells",
    "matched_rates",
    "scores",
    "telescope",
]
