"""Action spaces. Observations need none: their shapes are read from `reset`."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int


def _static(**kwargs: Any) -> Any:
    return struct.field(pytree_node=False, **kwargs)


class Discrete(struct.PyTreeNode):
    """An integer from 0 to `size - 1`."""

    size: int = _static()

    def example(self) -> Int[Array, ""]:
        return jnp.zeros((), jnp.int32)

    def clip(self, action: Int[Array, "*batch"]) -> Int[Array, "*batch"]:
        return action


class Box(struct.PyTreeNode):
    """A vector of `size` reals. Each bound is one number, or one for each coordinate."""

    size: int = _static()
    low: float | tuple[float, ...] = _static(default=-math.inf)
    high: float | tuple[float, ...] = _static(default=math.inf)

    def __post_init__(self) -> None:
        for name in ("low", "high"):
            bound = np.broadcast_to(np.asarray(getattr(self, name), float), self.size)
            object.__setattr__(self, name, tuple(bound.tolist()))

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite(np.array([self.low, self.high])).all())

    def from_unit(self, action: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        """Map [-1, 1] onto the bounds."""
        low, high = np.array([self.low, self.high], np.float32)
        return (high + low) / 2 + (high - low) / 2 * action

    def to_unit(self, action: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        low, high = np.array([self.low, self.high], np.float32)
        return (2 * action - high - low) / (high - low)

    def example(self) -> Float[Array, " size"]:
        return self.clip(jnp.zeros(self.size, jnp.float32))

    def clip(self, action: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        if np.isinf(np.array([self.low, self.high])).all():
            return action
        return jnp.clip(action, np.asarray(self.low, action.dtype), np.asarray(self.high, action.dtype))


class RouteAction(NamedTuple):
    """Both parts are always present; the environment reads the one that its phase calls for."""

    route: Int[Array, "*batch"]
    control: Float[Array, "*batch controls"]


class RouteControl(struct.PyTreeNode):
    """A choice among `routes` at some steps, and a vector of `controls` reals at the others.

    The observation must be a dict whose boolean `"routing"` says which of the two this step takes.
    """

    routes: int = _static()
    controls: int = _static()

    def example(self) -> RouteAction:
        return RouteAction(Discrete(self.routes).example(), Box(self.controls).example())

    def clip(self, action: RouteAction) -> RouteAction:
        return action


Space = Discrete | Box | RouteControl
