"""Pure environments, their contract, and adapters."""

from .base import Env, Step
from .batch import AutoReset
from .chaser import Chaser
from .checks import check
from .doorkey import DoorKey
from .gymnax_adapter import from_gymnax
from .one_hot import OneHot
from .registry import make
from .sequential import Sequential
from .spaces import Box, Discrete, RouteAction, RouteControl
from .two_step import Matching, TwoStep

__all__ = [
    "AutoReset",
    "Box",
    "Chaser",
    "Discrete",
    "DoorKey",
    "Env",
    "Matching",
    "OneHot",
    "RouteAction",
    "RouteControl",
    "Sequential",
    "Step",
    "TwoStep",
    "check",
    "from_gymnax",
    "make",
]
