"""Class-incremental learning with replay, distillation and Fiber writes. See docs/continual.md."""

from .consultations import NOT_CONSULTED, Fiber
from .encoders import BertEncoder, Encoder, FlaxEncoder
from .learner import Continual, ContinualState, undo_write
from .losses import Distillation
from .probes import first_order_value, future_sensitivity, future_value, gradient_change
from .replay import ALLOCATIONS, Replay
from .tasks import Tasks

__all__ = [
    "ALLOCATIONS",
    "NOT_CONSULTED",
    "BertEncoder",
    "Continual",
    "ContinualState",
    "Distillation",
    "Encoder",
    "Fiber",
    "FlaxEncoder",
    "Replay",
    "Tasks",
    "first_order_value",
    "future_sensitivity",
    "future_value",
    "gradient_change",
    "undo_write",
]
