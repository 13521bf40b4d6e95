"""What the simulations of the three-feature task share.

They hold many runs on the last axis, so a code has shape (dim, 3, runs). Sums over the short axes are written
out, which lets each step compile to a few loops that vectorise over the runs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ._inputs import Lanes, Range, floats, require

Codes = Float[Array, "dim 3 runs"]
PerRun = Float[Array, " runs"]
Numbers = Lanes | np.ndarray


class Outcome(NamedTuple):
    """Where runs end. The leading axes are those of their settings."""

    policy: Float[Array, "..."]  # the probability of E
    code: Float[Array, "... dim 3"]
    loss_s: Float[Array, "..."]  # D_S and D_E of that code: exact, not sampled
    loss_e: Float[Array, "..."]

    @classmethod
    def of(cls, policy: PerRun, code: Codes, loss_s: PerRun, loss_e: PerRun) -> "Outcome":
        return cls(policy, jnp.moveaxis(code, -1, 0), loss_s, loss_e)

    def reshape(self, shape: tuple[int, ...]) -> "Outcome":
        return Outcome(*(part.reshape(shape + part.shape[1:]) for part in self))

    def gap(self, delta: Numbers) -> Float[Array, "..."]:
        """q_E - q_S through the final code."""
        return self.loss_s - self.loss_e + delta

    def expected_return(self, delta: Numbers) -> Float[Array, "..."]:
        """The final policy's own return, with b_S = 0."""
        return self.policy * self.gap(delta) - self.loss_s


def as_runs[Fields: tuple[Any, ...]](
    setting: Fields, ranges: dict[str, Range], *like: Any
) -> tuple[Fields, tuple[int, ...]]:
    """A named tuple of numbers that broadcast, checked and flattened to one axis; and their common shape."""
    for name, allowed in ranges.items():
        require(name, getattr(setting, name), allowed)
    values = floats(*setting, *like)[: len(setting)]
    shape = np.broadcast_shapes(*(value.shape for value in values))
    return type(setting)(*(jnp.broadcast_to(value, shape).ravel() for value in values)), shape


def dot(first: Array, second: Array) -> Array:
    """The inner product along the first axis."""
    return jnp.asarray(sum(a * b for a, b in zip(first, second, strict=True)))


def normalise(code: Codes) -> Codes:
    """`unit_columns`, in this layout."""
    return code * jax.lax.rsqrt(dot(code, code))


def gram(code: Codes) -> Float[Array, "3 3 runs"]:
    return dot(code[:, :, None], code[:, None])


def pair_matrix(a: PerRun, b: PerRun, c: PerRun) -> Float[Array, "3 3 runs"]:
    """The symmetric weights of the loss a g12 + b g13 + c g23."""
    zero = jnp.zeros_like(a)
    return jnp.array([[zero, a, b], [a, zero, c], [b, c, zero]])


def overlap_gradient(code: Codes, weights: Float[Array, "3 3 runs"]) -> Codes:
    """The gradient of that loss, with the columns free."""
    pull = weights * gram(code)
    return 2 * jnp.asarray(sum(code[:, j, None] * pull[j] for j in range(3)))


def floored_policy(logit: PerRun, floor: Lanes) -> PerRun:
    return floor + (1 - 2 * floor) * jax.nn.sigmoid(logit)
