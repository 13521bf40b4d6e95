"""DreamerV3 (Hafner et al. 2025): a world model, and an actor and critic that learn in its imagination."""

from .learner import DreamerV3
from .losses import Objective
from .networks import SIZES, Networks

__all__ = ["SIZES", "DreamerV3", "Networks", "Objective"]
