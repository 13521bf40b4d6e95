"""Exact optima of the tied tasks. Arguments broadcast, and p is the share of E in the fitting data.

On a phase boundary, or within rounding of one, derivatives are those of the collision side. At p = 0 and 1
they are the inward ones.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ._inputs import FINITE, NONNEGATIVE, PROBABILITY, Lanes, Range, lanewise

GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
PHASE_BOUNDARIES = (GOLDEN_RATIO**-2, GOLDEN_RATIO**-1)  # p_- and p_+ of Proposition 8
_BOUNDARY_WIDTH = 24  # in machine epsilons: no float lies on a boundary, and rounding must not pick the side


class Frame(NamedTuple):
    """The optimum for three lines in a plane: its loss and its squared overlaps."""

    loss: Float[Array, "..."]
    g12: Float[Array, "..."]
    g13: Float[Array, "..."]
    g23: Float[Array, "..."]

    @property
    def angles(self) -> Float[Array, "... 2"]:
        """The angles of the first two lines, measured from the third (Equation 26)."""
        first, second = _angle(self.g13), _angle(self.g23)
        return jnp.stack([first, jnp.where(self.g12 == 1, second, -second)], axis=-1)

    @property
    def code(self) -> Float[Array, "... 2 3"]:
        """A code with these overlaps."""
        angles = jnp.concatenate([self.angles, jnp.zeros_like(self.loss)[..., None]], axis=-1)
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-2)


def branch_losses(g12: Array, g13: Array, g23: Array) -> tuple[Array, Array]:
    """Equation 5 without noise: D_S and D_E, from the squared overlaps."""
    return g13 + g23, g12 + g13


def _angle(overlap: Array) -> Array:
    """Between two lines. At a collision the infinite slope of the arccosine must not meet a zero tangent."""
    oblique = (overlap > 0) & (overlap < 1)
    right_angles = 1 - jnp.round(overlap)
    return jnp.where(
        oblique, jnp.arccos(jnp.sqrt(jnp.where(oblique, overlap, 0.5))), right_angles * math.pi / 2
    )


@lanewise(a=NONNEGATIVE, b=NONNEGATIVE, c=NONNEGATIVE)
def weighted_frame(a: Lanes, b: Lanes, c: Lanes) -> Frame:
    """Lemma 9: minimise a g12 + b g13 + c g23 over three unit vectors in the plane.

    With two zero weights the optimum is not unique, and the first such pair collides.
    """
    first = (a == 0) | ((b > 0) & (c > 0) & _collides(a, b, c))
    second = ~first & ((b == 0) | ((c > 0) & _collides(b, a, c)))
    third = ~first & ~second & ((c == 0) | _collides(c, a, b))
    collided = first | second | third
    x, y, z = (jnp.where(collided, 1, weight) for weight in (a, b, c))
    slack_a, slack_b, slack_c = _slack(x, y, z), _slack(y, x, z), _slack(z, x, y)
    # Equations 10 to 12, factored so that nothing cancels.
    g12 = jnp.where(collided, first, slack_b * slack_c / 4)
    g13 = jnp.where(collided, second, slack_a * slack_c / 4)
    g23 = jnp.where(collided, third, slack_a * slack_b / 4)
    return Frame(a * g12 + b * g13 + c * g23, g12, g13, g23)


def _collides(own: Lanes, other: Lanes, another: Lanes) -> Array:
    slack = _slack(own, other, another)
    return slack <= _rounding(slack) * jnp.minimum(own / jnp.maximum(other, another), 1)


def _rounding(like: Array) -> float:
    return _BOUNDARY_WIDTH * float(jnp.finfo(like.dtype).eps)


def _slack(own: Lanes, other: Lanes, another: Lanes) -> Array:
    """own / other + own / another - 1: the pair with weight `own` collides unless this is positive."""
    ordered = other < another
    small, large = jnp.where(ordered, other, another), jnp.where(ordered, another, other)
    return own / large + (own - small) / small


@lanewise(p=PROBABILITY, overlap_penalty=NONNEGATIVE)
def three_feature_frame(p: Lanes, overlap_penalty: Lanes = 0.0) -> Frame:
    """Propositions 8 and 18: the optimal code of the three-feature task. Its loss includes the penalty."""
    return weighted_frame(p + overlap_penalty, 1 + overlap_penalty, 1 - p + overlap_penalty)


@lanewise(p=PROBABILITY, overlap_penalty=NONNEGATIVE)
def order_parameter(p: Lanes, overlap_penalty: Lanes = 0.0) -> Float[Array, "..."]:
    """Equation 23 and Proposition 18: D_E - D_S = g12 - g23 at the optimal code."""
    return CentralPhase.of(overlap_penalty).order_parameter(p)


class CentralPhase(NamedTuple):
    """The phase with three distinct lines, in the coordinate w = (1 - 2p) / width.

    There the order parameter of Proposition 18 is an odd function with one parameter, which is cheap to
    evaluate and invert. In this phase |w| <= 1/3 for every penalty.
    """

    width: Lanes  # the paper's S
    shape: Lanes  # S / 4B, from 1/4 up to 1/2

    @classmethod
    def of(cls, overlap_penalty: Lanes) -> "CentralPhase":
        width = 1 + 2 * overlap_penalty
        return cls(width, width / (4 + 4 * overlap_penalty))

    def coordinate(self, p: Lanes) -> Lanes:
        return (1 - 2 * p) / self.width

    def frequency(self, w: Lanes) -> Lanes:
        return (1 - w * self.width) / 2

    def edge(self) -> Array:
        """The w at which a pair collides."""
        return 2 * self.shape / (1 + jnp.sqrt(1 + 4 * self.shape**2))

    def value(self, w: Lanes) -> Lanes:
        return w / (self.shape * (1 - w**2) ** 2) - self.shape * w

    def slope(self, w: Lanes) -> Lanes:
        return (1 + 3 * w**2) / (self.shape * (1 - w**2) ** 3) - self.shape

    def order_parameter(self, p: Lanes) -> Array:
        # The clip keeps the pole at |w| = 1 out of gradients; by 1/2 the value is already past 1.
        value = jnp.asarray(self.value(jnp.clip(self.coordinate(p), -0.5, 0.5)))
        return jnp.where(jnp.abs(value) < 1 - _rounding(value), value, jnp.sign(value))


@lanewise(p=PROBABILITY, delta=FINITE, noise_variance=NONNEGATIVE)
def adapted_return(p: Lanes, delta: Lanes, noise_variance: Lanes = 0.0) -> Float[Array, "..."]:
    """Equation 6 with b_S = 0: the return of policy p in the three-feature task, after refitting."""
    return p * delta - 2 * noise_variance - three_feature_frame(p).loss


@lanewise(
    p=PROBABILITY,
    dim=Range("an integer of at least 2", lambda dim: (dim >= 2) & (dim % 1 == 0), stand_in=2),
    noise_variance=NONNEGATIVE,
)
def matching_loss(p: Lanes, dim: Lanes, noise_variance: Lanes = 0.0) -> Float[Array, "..."]:
    """Equation 21: the least fitting loss of `matching_complement(dim)`. At 1/2 the slope is the left one."""
    return 2 * noise_variance + jnp.where(p <= 0.5, p, 1 - p) / (dim - 1)
