"""The verifier: proofs about a stored head, whoever proposed it (section 3.6)."""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..fusion import settled
from .enclosures import Ball, difference, frobenius_bound, on_grid, product, up
from .frames import Frame, Proposal, bits
from .targets import Target, class_margins, prescribe

MAX_RANK_DEFECT = 0.5


class Reason(IntEnum):
    """The first check that failed."""

    NONE = 0
    INPUT = 1
    """An input is NaN or infinite, an entry reaches 2^20, or a traced setting is out of range."""
    LABEL = 2
    """A traced label is not an active class, or no class is active."""
    RANK = 3
    """The rows could not be shown to be independent."""
    CAP = 4
    """The stored write or the ideal one could not be shown to fit under the cap."""
    RESIDUAL = 5
    """A logit could not be shown to be within the tolerance of its target."""
    PREDICTION = 6
    """A protected row could not be shown to keep a strict winner."""
    MARGIN = 7
    """A history row could not be shown to reach the margin."""
    NATIVE = 8
    """The certificate held, but the model's own forward pass did not bear it out."""
    MASK = 9
    """The proposal changes a masked class."""


class Certificate(NamedTuple):
    """Bounds that hold in exact arithmetic for the proposed head W', whether or not it was accepted.

    Masked rows and classes take no part in them. One that could not be found is infinite, and says nothing.
    """

    reason: Int[Array, ""]
    lifts: Float[Array, " p"]
    """delta, which defines the target D."""
    rank_defect: Float[Array, ""]
    """At least ||I - A R||_F. Below 1, it proves that the rows are independent."""
    protected_residual: Float[Array, ""]
    """At least max |C (W' - W)^T|. No protected cross-entropy moves by more than twice this."""
    history_residual: Float[Array, ""]
    """At least max |H (W' - W)^T - D|."""
    stored_norm: Float[Array, ""]
    """At least ||W' - W||_F."""
    ideal_norm: Float[Array, ""]
    """At least the norm of the exact least-norm write, and of the stored one: a cap that suffices."""
    prediction_gap: Float[Array, ""]
    """At most the lead of any protected row's old winner, both before and after."""
    margins_before: Float[Array, " p"]
    """At most each history row's margin under W; infinite for a masked row."""
    margins_after: Float[Array, " p"]
    """The same under W'."""

    @property
    def accepted(self) -> Bool[Array, ""]:
        return self.reason == Reason.NONE.value


def certify(frame: Frame, target: Target, proposal: Proposal) -> Certificate:
    """The frame and the proposal must be `settled`."""
    head, inverse = proposal
    m, real = len(frame.protected), frame.row_mask
    rows, change = on_grid(frame.rows), difference(frame.active(head), frame.active(frame.head))
    witness = on_grid(inverse, digits=3)

    identity = jnp.diag(real).astype(jnp.float32)
    defect = frobenius_bound(product(rows, witness).minus(Ball(identity, 0 * identity)).magnitude())
    moves = product(rows, change)
    residuals = moves.minus(target.changes).magnitude()
    residuals = jnp.where(real[:, None] & frame.class_mask, residuals, 0)

    # W' - W plus A^+ (its residual) meets the target exactly, and ||A^+|| <= ||R|| / (1 - defect).
    stored_norm = change.norm()
    ideal_norm = up(stored_norm + witness.norm() * frobenius_bound(residuals) / (1 - MAX_RANK_DEFECT))

    before = Ball(*(part[:m] for part in target.logits))
    winners = jnp.argmax(jnp.where(frame.class_mask, before.middle, -jnp.inf), 1).astype(jnp.int32)
    _, leads = class_margins(before, winners, frame.class_mask)
    _, after = class_margins(
        target.logits.plus(moves), jnp.concatenate([winners, frame.labels]), frame.class_mask
    )
    # Without a positive lead, the class that we followed may not be the winner at all.
    gaps = jnp.where(leads > 0, jnp.minimum(leads, after[:m]), -jnp.inf)
    gap = gaps.min(where=frame.protected_mask, initial=jnp.inf)

    named = (jnp.arange(len(frame.class_mask)) == frame.labels[:, None]) & frame.class_mask
    labelled = jnp.all(named.any(1) | ~frame.history_mask) & frame.class_mask.any()
    framed = target.valid & labelled
    bounded = framed & change.in_range
    defect = jnp.where(framed & witness.in_range, defect, jnp.inf)
    bounds = Certificate(
        reason=jnp.int32(Reason.NONE),
        lifts=target.lifts,
        rank_defect=defect,
        protected_residual=jnp.where(bounded, residuals[:m].max(initial=0), jnp.inf),
        history_residual=jnp.where(bounded, residuals[m:].max(initial=0), jnp.inf),
        stored_norm=jnp.where(bounded, stored_norm, jnp.inf),
        ideal_norm=jnp.where(bounded & (defect <= MAX_RANK_DEFECT), ideal_norm, jnp.inf),
        prediction_gap=jnp.where(bounded, gap, -jnp.inf),
        margins_before=jnp.where(
            frame.history_mask, jnp.where(framed, target.margin_bounds, -jnp.inf), jnp.inf
        ),
        margins_after=jnp.where(frame.history_mask, jnp.where(bounded, after[m:], -jnp.inf), jnp.inf),
    )
    untouched = jnp.all(bits(head) == bits(frame.head), axis=1)
    return bounds._replace(reason=_first_failure(frame, bounds, target.valid, labelled, untouched))


def _first_failure(
    frame: Frame,
    bounds: Certificate,
    valid: Bool[Array, ""],
    labelled: Bool[Array, ""],
    untouched: Bool[Array, " classes"],
) -> Int[Array, ""]:
    """Each check is written so that NaN fails it."""
    saturated = untouched.all() & jnp.all(bounds.margins_before >= frame.margin)
    residual = jnp.maximum(bounds.protected_residual, bounds.history_residual)
    checks = [
        (Reason.MASK, jnp.all(untouched | frame.class_mask)),
        (Reason.RANK, bounds.rank_defect <= MAX_RANK_DEFECT),
        (Reason.CAP, bounds.stored_norm <= frame.cap),
        (Reason.RESIDUAL, residual <= frame.tolerance),
        (Reason.CAP, bounds.ideal_norm <= frame.cap),  # After the residuals, since large ones loosen it.
        (Reason.PREDICTION, bounds.prediction_gap > 0),
        (Reason.MARGIN, jnp.all(bounds.margins_after >= frame.margin)),
    ]
    reason = jnp.int32(Reason.NONE)
    for failure, passed in reversed(checks):
        reason = jnp.where(passed | saturated, reason, failure.value)
    return jnp.where(valid, jnp.where(labelled, reason, Reason.LABEL.value), Reason.INPUT.value)


@jax.jit
def verify(frame: Frame, proposal: Proposal) -> Certificate:
    """Check any proposal. The target comes from the frame, so the proposal cannot choose an easier one."""
    head, inverse = proposal
    if (head.shape, head.dtype) != (frame.head.shape, frame.head.dtype):
        raise ValueError(
            f"the proposed head must be {frame.head.dtype} of shape {frame.head.shape}, as the frame's is; "
            f"got {head.dtype} of shape {head.shape}"
        )
    if (inverse.shape, inverse.dtype) != (frame.rows.shape, jnp.float32):
        raise ValueError(
            f"the inverse must be float32 of shape {frame.rows.shape}; "
            f"got {inverse.dtype} of shape {inverse.shape}"
        )
    frame, proposal = settled((frame, proposal))
    return certify(frame, prescribe(frame), proposal)
