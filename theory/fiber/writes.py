"""The write as a transaction: propose, verify, and then commit or leave the head as it was."""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from ..fusion import settled
from .certificates import Certificate, Reason, certify
from .frames import TOLERANCE, Frame, Mask, make_frame, replace_head
from .proposals import factor, solve
from .targets import prescribe

RANK_THRESHOLD = 2.0**-17
"""Singular values under this fraction of the largest are too small for a float32 write."""
HEADROOM = 3
"""Another tolerance moves the target, so the weights round differently and the residual may grow."""

ADVICE = {
    Reason.INPUT: "every entry must be finite and below 2^20 in magnitude, and every setting in its range.",
    Reason.LABEL: "every history row's label must be an active class.",
    Reason.RANK: "the rows' rank is short by {missing}, to float32 precision. Drop or mask duplicate, zero "
    "and nearly dependent rows; there can be at most d.",
    Reason.CAP: "the write has norm {norm:.4g}, and needs a cap of {cap:.4g}.",
    Reason.RESIDUAL: "the stored head meets its targets only within {residual:.4g}. Try a tolerance "
    "of {tolerance:.4g}, or float32 weights if it has 16 bits.",
    Reason.PREDICTION: "a protected row's top two classes are tied, or too close to call. Mask that row.",
    Reason.MARGIN: "a history row ends too close to the margin to tell. Try a slightly larger margin, or a "
    "larger tolerance if the logits are large.",
    Reason.NATIVE: "the certificate held, but the model's own logits did not bear it out. They must be the "
    "head's output, computed at float32 precision unless the tolerance is raised.",
    Reason.MASK: "the proposal changes a masked class, which must keep its bits.",
}
RESCALE = (
    "no row depends on the others, but float32 cannot prove it. Rescale the features, or mask the rows of "
    "extreme size, so that all norms are near 1. If they are, mask the rows that are most alike."
)


class Outcome(IntEnum):
    """How a write ended."""

    SATURATED = 0
    """Every history row provably has the margin already."""
    COMMITTED = 1
    REJECTED = 2
    """No proof was found. That does not show that no write exists."""


class Write(NamedTuple):
    """The head to go on with, and the proof or the reason why there is none."""

    head: Float[Array, "classes d"]
    """The old head, bit for bit, unless the outcome is COMMITTED."""
    outcome: Int[Array, ""]
    reason: Int[Array, ""]
    margins: Float[Array, " p"]
    """Each history row's margin before the write: infinite if masked, NaN after INPUT or LABEL."""
    norm: Float[Array, ""]
    """The proposed write's Frobenius norm, rounded up; infinite if there was none to measure."""
    missing_rank: Int[Array, ""]
    """After a rejection for RANK, how many rows depend on the others, to float32 precision and whatever their
    scale, which may be none. Otherwise 0."""
    certificate: Certificate

    def explain(self) -> str:
        """What happened, and after a rejection what would be needed. For one write, outside `jit`."""
        if self.outcome.shape:
            raise ValueError(
                f"explain describes one write, but this is a batch of shape {self.outcome.shape}"
            )
        bounds, outcome, reason = self.certificate, Outcome(int(self.outcome)), Reason(int(self.reason))
        if outcome == Outcome.SATURATED:
            return "Saturated: every history row has the margin already."
        if outcome == Outcome.COMMITTED:
            return f"Committed: lifted {(bounds.lifts > 0).sum()} of the rows, at a norm of {self.norm:.4g}."
        residual = max(float(bounds.protected_residual), float(bounds.history_residual))
        advice = (RESCALE if reason == Reason.RANK and not self.missing_rank else ADVICE[reason]).format(
            norm=float(self.norm),
            missing=int(self.missing_rank),
            cap=1.001 * float(bounds.ideal_norm),  # The factor keeps four digits from rounding it down.
            residual=residual,
            tolerance=HEADROOM * residual,
        )
        return f"Rejected ({reason.name}): {advice}"


def _missing_rank(frame: Frame) -> Int[Array, ""]:
    _, triangle = factor(frame)
    real = jnp.where(frame.row_mask & jnp.isfinite(triangle), triangle, 0)
    sizes = abs(real).max(0)  # A column of the triangle is a row of the frame, rotated.
    values = jnp.linalg.svd(real / jnp.where(sizes > 0, sizes, 1), compute_uv=False)
    rank = jnp.sum(values > RANK_THRESHOLD * values.max(initial=0))
    return (frame.row_mask.sum() - rank).astype(jnp.int32)


@jax.jit
def transact(frame: Frame) -> Write:
    """`write`, on a frame."""
    frame = settled(frame)
    old, frame = frame.head, lax.stop_gradient(frame)
    target = prescribe(frame)
    proposal = settled(solve(frame, target))  # The head that is returned is the head that is checked.
    certificate = certify(frame, target, proposal)
    reason, needed = certificate.reason, jnp.any(target.lifts > 0)
    commit = certificate.accepted & needed
    outcome = jnp.where(needed, Outcome.COMMITTED.value, Outcome.SATURATED.value)
    unreadable = (reason == Reason.INPUT.value) | (reason == Reason.LABEL.value)
    dependent = reason == Reason.RANK.value
    return Write(
        head=replace_head(commit, proposal.head, old),
        outcome=jnp.where(certificate.accepted, outcome, Outcome.REJECTED.value).astype(jnp.int32),
        reason=reason,
        margins=jnp.where(frame.history_mask, jnp.where(unreadable, jnp.nan, target.margins), jnp.inf),
        norm=jnp.where(unreadable | dependent, jnp.inf, jnp.where(needed, certificate.stored_norm, 0)),
        missing_rank=lax.cond(dependent, _missing_rank, lambda _: jnp.int32(0), frame),
        certificate=certificate,
    )


def write(
    head: ArrayLike,
    protected: ArrayLike,
    history: ArrayLike,
    labels: ArrayLike,
    margin: ArrayLike = 1.0,
    cap: ArrayLike = 1.0,
    *,
    tolerance: ArrayLike = TOLERANCE,
    protected_mask: Mask = None,
    history_mask: Mask = None,
    class_mask: Mask = None,
) -> Write:
    """The smallest change to a linear head that repairs old margins and leaves protected logits alone.

    Args:
        head: (classes, d). The logits of a feature row h are `head @ h`; for a bias, append 1 to every row.
        protected: (m, d), the rows whose logits must stay.
        history: (p, d), the rows whose `labels` must lead every other class by `margin`.
        cap: the largest Frobenius norm that the change may have.
        tolerance: how far any logit may be from its target.
        protected_mask, history_mask, class_mask: True for what is real. The rest may hold anything.

    Float64 arrays are rounded to float32 first, and the certificate is about the rounded numbers.
    """
    masks = {"protected_mask": protected_mask, "history_mask": history_mask, "class_mask": class_mask}
    return transact(make_frame(head, protected, history, labels, margin, cap, tolerance=tolerance, **masks))
