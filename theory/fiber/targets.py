"""What a write must do: the margins that a frame has now, and the logit changes that repair them."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..fusion import settled
from .enclosures import LARGEST_EXPONENT, ROUNDING, Ball, exponents, on_grid, product
from .frames import Frame

BUFFER = 4
"""A repair aims this many tolerances above the margin. Two are for its residuals, two for their bounds."""


class Target(NamedTuple):
    logits: Ball
    """Of all rows, protected first, before the write."""
    margins: Float[Array, " p"]
    margin_bounds: Float[Array, " p"]
    lifts: Float[Array, " p"]
    """delta: how far each history row's margins are to rise."""
    changes: Ball
    """B = [0; D]: how each row's logits are to change."""
    valid: Bool[Array, ""]
    """Whether the frame's numbers are finite and in range."""


def class_margins(
    logits: Ball, labels: Int[Array, " rows"], class_mask: Bool[Array, " classes"]
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """Each row's lead of its label over the best other class: an estimate, and a lower bound."""
    own = Ball(*(jnp.take_along_axis(part, labels[:, None], 1, mode="clip") for part in logits))
    leads = own.minus(logits)
    rivals = class_mask & (jnp.arange(len(class_mask)) != labels[:, None])
    return leads.middle.min(1, where=rivals, initial=jnp.inf), leads.lower().min(
        1, where=rivals, initial=jnp.inf
    )


def prescribe(frame: Frame) -> Target:
    """Section 3.2: D_i = delta_i (e_y - 1/q) raises every margin of row i by delta_i, and sums to zero."""
    rows, head = on_grid(frame.rows), on_grid(frame.active(frame.head))
    logits, m = product(rows, head), len(frame.protected)
    margins, bounds = class_margins(Ball(*(part[m:] for part in logits)), frame.labels, frame.class_mask)
    settings = jnp.stack([frame.margin, frame.tolerance])
    valid = rows.in_range & head.in_range & (exponents(settings) <= LARGEST_EXPONENT) & (frame.cap >= 0)
    valid &= (frame.margin >= 0) & (frame.tolerance > 0)

    # A margin too close to call counts as deficient: left alone, it would fail the check afterwards.
    deficient = valid & frame.history_mask & (bounds < frame.margin)
    shortfall = jnp.maximum(frame.margin - margins, 0) + BUFFER * frame.tolerance
    lifts = settled(jnp.where(deficient, shortfall, 0))

    own = jnp.arange(len(frame.class_mask)) == frame.labels[:, None]
    centred = own.astype(jnp.float32) - 1 / frame.class_mask.sum(dtype=jnp.float32)
    changes = jnp.pad(jnp.where(frame.class_mask, lifts[:, None] * centred, 0), ((m, 0), (0, 0)))
    return Target(logits, margins, bounds, lifts, Ball(changes, 6 * ROUNDING * abs(changes)), valid)
