"""The write as a transaction: propose, verify, and then commit or leave the head as it was."""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .certificates import Certificate, Reason, certify
from .frames import TOLERANCE, Frame, Mask, make_frame, replace_head
from .proposals import factor, solve
from .targets import prescribe

RANK_THRESHOLD = 2.0**-17
"""Singular values under this fraction of the largest are too small for a float32 write."""


class Outcome(IntEnum):
    SATURATED = 0
    """Every history row provably has the margin already."""
    COMMITTED = 1
    REJECTED = 2
    """No proof was found. That does not show that no write exists."""


class Write(NamedTuple):
    head: Float[Array, "classes d"]
    """The old head, bit for bit, unless the outcome is COMMITTED."""
    outcome: Int[Array, ""]
    reason: Int[Array, ""]
    margins: Float[Array, " p"]
    """Each history row's margin before the write: infinite if masked, NaN after INPUT or LABEL."""
    norm: Float[Array, ""]
    """The proposed write's Frobenius norm, rounded up; infinite if there was none to measure."""
    missing_rank: Int[Array, ""]
    """After a rejection for RANK, how many rows depend on the others, to float32 precision. Otherwise 0."""
    certificate: Certificate


def _missing_rank(frame: Frame) -> Int[Array, ""]:
    _, triangle = factor(frame)
    real = jnp.where(frame.row_mask & jnp.isfinite(triangle), triangle, 0)
    values = jnp.linalg.svd(real, compute_uv=False)
    rank = jnp.sum(values > RANK_THRESHOLD * values.max(initial=0))
    return jnp.maximum(frame.row_mask.sum() - rank, 1).astype(jnp.int32)


@jax.jit
def transact(frame: Frame) -> Write:
    """`write`, on a frame."""
    old, frame = frame.head, lax.optimization_barrier(lax.stop_gradient(frame))
    target = prescribe(frame)
    # The barrier makes the head that is returned the head that is checked.
    proposal = lax.optimization_barrier(solve(frame, target))
    certificate = certify(frame, target, proposal)
    reason, needed = certificate.reason, jnp.any(target.lifts > 0)
    commit = certificate.accepted & needed
    outcome = jnp.where(
        certificate.accepted,
        jnp.where(needed, Outcome.COMMITTED.value, Outcome.SATURATED.value),
        Outcome.REJECTED.value,
    )
    unreadable = (reason == Reason.INPUT.value) | (reason == Reason.LABEL.value)
    dependent = reason == Reason.RANK.value
    return Write(
        head=replace_head(commit, proposal.head, old),
        outcome=outcome.astype(jnp.int32),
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
    """
    masks = {"protected_mask": protected_mask, "history_mask": history_mask, "class_mask": class_mask}
    return transact(make_frame(head, protected, history, labels, margin, cap, tolerance=tolerance, **masks))
