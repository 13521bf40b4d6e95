"""The last check of a write: what the model's own forward pass shows. It is an observation, not a proof."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._inputs import NONNEGATIVE, POSITIVE, floats
from .certificates import Reason
from .frames import TOLERANCE, Mask, class_labels, mask, replace_head, setting
from .writes import Outcome, Write


class NativeCheck(NamedTuple):
    """What a model's logits showed of a write. `confirm` undoes one that they contradict."""

    passed: Bool[Array, ""]
    finite: Bool[Array, ""]
    same_predictions: Bool[Array, ""]
    """Whether each protected row has one strict winner, before and after."""
    loss_change: Float[Array, ""]
    """The most that a protected row's cross-entropy moved, under any label."""
    margin: Float[Array, ""]
    """The smallest margin of a history row afterwards."""
    margin_met: Bool[Array, ""]


def _leads(
    logits: Float[Array, "rows classes"], labels: Int[Array, " rows"], active: Bool[Array, " classes"]
) -> Float[Array, " rows"]:
    own = jnp.arange(len(active)) == labels[:, None]
    best_rival = logits.max(1, where=active & ~own, initial=-jnp.inf)
    return logits.max(1, where=active & own, initial=-jnp.inf) - best_rival


@jax.jit
def _compare(
    old: Float[Array, "rows classes"],
    new: Float[Array, "rows classes"],
    labels: Int[Array, " p"],
    margin: Float[Array, ""],
    tolerance: Float[Array, ""],
    current: Bool[Array, " m"],
    history: Bool[Array, " p"],
    active: Bool[Array, " classes"],
) -> NativeCheck:
    m = len(current)
    real = jnp.concatenate([current, history])[:, None] & active
    finite = jnp.all(jnp.isfinite(old) & jnp.isfinite(new), where=real)
    winners = jnp.argmax(jnp.where(active, old[:m], -jnp.inf), 1)
    kept = jnp.all(
        (_leads(old[:m], winners, active) > 0) & (_leads(new[:m], winners, active) > 0), where=current
    )
    changes = jax.nn.log_softmax(new[:m], where=active) - jax.nn.log_softmax(old[:m], where=active)
    loss_change = abs(changes).max(where=real[:m], initial=0)
    smallest = _leads(new[m:], labels, active).min(where=history, initial=jnp.inf)
    met = smallest >= margin
    passed = finite & kept & (loss_change <= 2 * tolerance) & met
    return NativeCheck(passed, finite, kept, loss_change, smallest, met)


def check_native(
    before: ArrayLike,
    after: ArrayLike,
    labels: ArrayLike,
    margin: ArrayLike = 1.0,
    *,
    tolerance: ArrayLike = TOLERANCE,
    protected_mask: Mask = None,
    history_mask: Mask = None,
    class_mask: Mask = None,
) -> NativeCheck:
    """Whether a model's logits bear out a write.

    `before` and `after` have shape (m + p, classes): the protected rows, then the p history rows that
    `labels` names. The protected rows must keep their winners and move no cross-entropy by more than twice
    `tolerance`, and the history rows must have `margin`. Compute the logits at the highest matmul precision.
    """
    old, new = floats(before, after)
    p = jnp.asarray(labels).size
    if old.ndim != 2 or old.shape != new.shape or len(old) < p:
        raise ValueError(
            f"before and after must both have shape (protected rows + {p} history rows, classes); "
            f"got {old.shape} and {new.shape}"
        )
    m = len(old) - p
    current, history = mask("protected_mask", protected_mask, m), mask("history_mask", history_mask, p)
    active = mask("class_mask", class_mask, old.shape[1])
    names = class_labels(labels, history, active)
    limits = setting("margin", margin, NONNEGATIVE), setting("tolerance", tolerance, POSITIVE)
    return _compare(old, new, names, *limits, current, history, active)


@jax.jit
def confirm(result: Write, head: Float[Array, "classes d"], check: NativeCheck) -> Write:
    """`result`, unless `check` contradicts it: then it is rejected, with the old `head`.

    Saturation claims only the margins, so a tie among a protected row's classes does not contradict it.
    """
    saturated = result.outcome == Outcome.SATURATED.value
    borne_out = jnp.where(saturated, check.finite & check.margin_met, check.passed)
    undo = (result.outcome != Outcome.REJECTED.value) & ~borne_out
    return result._replace(
        head=replace_head(~undo, result.head, jnp.asarray(head, result.head.dtype)),
        outcome=jnp.where(undo, Outcome.REJECTED.value, result.outcome),
        reason=jnp.where(undo, Reason.NATIVE.value, result.reason),
    )
