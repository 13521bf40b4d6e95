"""An offline audit: the claims of a write, recomputed from the stored numbers in exact arithmetic.

It reads the fields of frames and certificates, and calls nothing that the verifier does.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from .certificates import Certificate, Reason
from .frames import Frame
from .rationals import Integers, exact_product, squared_distance, squared_least_norm
from .targets import BUFFER
from .writes import Outcome, Write

MAX_SOLVED_ROWS = 128
"""Exact elimination takes time like the fifth power of the rows."""

Exact = Fraction | float
"""A float only for an infinity."""


class Facts(NamedTuple):
    """The exact values that a certificate bounds, over unmasked rows and classes."""

    margins_before: list[Exact]
    margins_after: list[Exact]
    prediction_gap: Exact
    protected_residual: Fraction
    history_residual: Fraction
    squared_norm: Fraction
    squared_least_norm: Fraction | None
    """None if the rows are dependent, or if it was not asked for."""


class Audit(NamedTuple):
    """What exact arithmetic finds of a write's claims. It has `passed` if none is false."""

    violations: tuple[str, ...]
    """The claims that are false."""
    facts: Facts | None
    """None if there is nothing to compute with, as when an entry is NaN."""

    @property
    def passed(self) -> bool:
        return not self.violations


def _real(values: Any, keep: Any) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Converting a signalling NaN warns.
        return np.asarray(values)[np.asarray(keep)].astype(np.float64)


def _lead(logits: Integers, label: int, unit: Fraction) -> Exact:
    rivals = np.delete(logits, label)
    return (logits[label] - max(rivals)) * unit if len(rivals) else math.inf


def _rows(frame: Frame) -> np.ndarray:
    return np.concatenate(
        [_real(frame.protected, frame.protected_mask), _real(frame.history, frame.history_mask)]
    )


def _facts(frame: Frame, head: Any, lifts: Any, solve: bool) -> Facts | None:
    classes = np.flatnonzero(frame.class_mask).tolist()
    named = np.asarray(frame.labels)[np.asarray(frame.history_mask)].tolist()
    old, new = _real(frame.head, frame.class_mask), _real(head, frame.class_mask)
    rows, lifts = _rows(frame), _real(lifts, frame.history_mask)
    m, q = len(rows) - len(lifts), len(old)
    if not q or set(named) - set(classes) or not all(np.isfinite(x).all() for x in (old, new, rows, lifts)):
        return None
    if solve and len(rows) > MAX_SOLVED_ROWS:
        raise ValueError(
            f"an exact solve is limited to {MAX_SOLVED_ROWS} rows, got {len(rows)}; "
            "solve=False audits everything but the rank and the ideal norm"
        )

    logits, unit = exact_product(rows, np.concatenate([old, new]))
    before, after = logits[:, :q], logits[:, q:]
    targets = [int(np.argmax(row)) for row in before[:m]] + [classes.index(label) for label in named]
    rises = [Fraction(0)] * m + [Fraction(lift) for lift in lifts]
    leads, later = ([_lead(*pair, unit) for pair in zip(z, targets, strict=True)] for z in (before, after))
    residuals = []
    for moves, label, rise in zip(after - before, targets, rises, strict=True):
        others = np.delete(moves, label)
        extremes = [move * unit for move in (min(others), max(others))] if q > 1 else []
        residuals.append(max(abs(move + rise / q) for move in [moves[label] * unit - rise, *extremes]))
    return Facts(
        margins_before=leads[m:],
        margins_after=later[m:],
        prediction_gap=min(leads[:m] + later[:m], default=math.inf),
        protected_residual=max(residuals[:m], default=Fraction(0)),
        history_residual=max(residuals[m:], default=Fraction(0)),
        squared_norm=squared_distance(new, old),
        squared_least_norm=squared_least_norm(rows, rises, targets, q) if solve else None,
    )


def _covers(bound: Any, square: Fraction | None) -> bool:
    """Whether `bound` is at least the root of `square`. Python compares floats with fractions exactly."""
    bound = float(bound)
    return bound == math.inf or (bound >= 0 and square is not None and Fraction(bound) ** 2 >= square)


def _below(bounds: Any, keep: Any, values: list[Exact]) -> bool:
    return all(bound <= value for bound, value in zip(_real(bounds, keep).tolist(), values, strict=True))


def _lifts_are_due(frame: Frame, lifts: Any, margins: list[Exact]) -> bool:
    """Whether just the deficient rows are lifted, each by its shortfall and the buffer.

    Lifts come from margins estimated in float32, on a 29-bit grid. The slack allows for both roundings.
    """
    head, history = _real(frame.head, frame.class_mask), _real(frame.history, frame.history_mask)
    goal, buffer = float(frame.margin), BUFFER * float(frame.tolerance)
    weights, features = (np.maximum(abs(values), 2.0**-30) for values in (head, history))
    grid = features.max(1) * weights.sum(1).max() + features.sum(1) * weights.max()
    slacks = 2.0**-26 * grid + 2.0**-17 * (abs(history @ head.T).max(1) + goal + buffer)
    return all(
        margin < goal + slack and abs(max(goal - margin, 0) + buffer - lift) <= slack
        if lift
        else margin >= goal
        for lift, margin, slack in zip(
            _real(lifts, frame.history_mask), margins, slacks.tolist(), strict=True
        )
    )


def _defect_holds(frame: Frame, bound: float, inverse: Any, facts: Facts, solve: bool) -> bool:
    """The bound itself if there is a witness to check it with, and what it says of the rank."""
    if not bound >= 0 or (solve and bound < 1 and facts.squared_least_norm is None):
        return False
    if inverse is None or bound == math.inf:
        return True
    witness = _real(inverse, np.concatenate([frame.protected_mask, frame.history_mask]))
    if not np.isfinite(witness).all():
        return False
    products, unit = exact_product(_rows(frame), witness)
    return _covers(bound, (products**2).sum() * unit**2 - 2 * products.trace() * unit + len(witness))


def _bounds(frame: Frame, claimed: Certificate, facts: Facts, solve: bool) -> Iterator[tuple[str, bool]]:
    if int(claimed.reason) not in (Reason.INPUT, Reason.LABEL):  # Such a frame has no target.
        yield "lifts", _lifts_are_due(frame, claimed.lifts, facts.margins_before)
    yield "margins_before", _below(claimed.margins_before, frame.history_mask, facts.margins_before)
    yield "margins_after", _below(claimed.margins_after, frame.history_mask, facts.margins_after)
    yield "prediction_gap", float(claimed.prediction_gap) <= facts.prediction_gap
    yield "protected_residual", float(claimed.protected_residual) >= facts.protected_residual
    yield "history_residual", float(claimed.history_residual) >= facts.history_residual
    yield "stored_norm", _covers(claimed.stored_norm, facts.squared_norm)
    if solve:
        yield "ideal_norm", _covers(claimed.ideal_norm, facts.squared_least_norm)


def _promises(frame: Frame, head: Any, facts: Facts, solve: bool) -> Iterator[tuple[str, bool]]:
    """What acceptance says, whatever the bounds are."""
    masked = ~np.asarray(frame.class_mask)
    yield "masked classes", np.asarray(head)[masked].tobytes() == np.asarray(frame.head)[masked].tobytes()
    yield "margin", all(margin >= float(frame.margin) for margin in facts.margins_after)
    if facts.squared_norm:
        yield "tolerance", max(facts.protected_residual, facts.history_residual) <= float(frame.tolerance)
        yield "predictions", facts.prediction_gap > 0
        yield "cap", _covers(frame.cap, facts.squared_norm)
        if solve:
            yield "rank", facts.squared_least_norm is not None
            yield "ideal cap", _covers(frame.cap, facts.squared_least_norm)


def _false(claims: list[tuple[str, bool]]) -> tuple[str, ...]:
    return tuple(name for name, holds in claims if not holds)


def audit_certificate(
    frame: Frame,
    head: ArrayLike,
    certificate: Certificate,
    *,
    inverse: ArrayLike | None = None,
    solve: bool = True,
) -> Audit:
    """Check each bound of a certificate for the proposed `head`, and its promises if it was accepted.

    `rank_defect` is recomputed from the proposal's `inverse`. Without that, `solve` checks what it implies.
    """
    facts, accepted = _facts(frame, head, certificate.lifts, solve), int(certificate.reason) == 0
    if facts is None:
        upper = certificate.protected_residual, certificate.history_residual, certificate.stored_norm
        silent = all(float(bound) == math.inf for bound in upper)
        return Audit(_false([("finite", silent and not accepted)]), None)
    claims = [
        *_bounds(frame, certificate, facts, solve),
        ("rank_defect", _defect_holds(frame, float(certificate.rank_defect), inverse, facts, solve)),
        *(_promises(frame, head, facts, solve) if accepted else []),
    ]
    return Audit(_false(claims), facts)


def audit(frame: Frame, result: Write, *, solve: bool = True) -> Audit:
    """Check one write against the frame that it was made on. `solve` adds the rank and the ideal norm."""
    old, new = np.asarray(frame.head), np.asarray(result.head)
    if new.shape != old.shape:
        raise ValueError(f"the result's head has shape {new.shape}, and the frame's {old.shape}")
    outcome = Outcome(int(result.outcome))
    kept = ~np.asarray(frame.class_mask) | (outcome != Outcome.COMMITTED)
    claims = [("identity", old[kept].tobytes() == new[kept].tobytes())]
    if outcome == Outcome.REJECTED:  # Its certificate is about a head that was dropped.
        return Audit(_false(claims), None)
    violations, facts = audit_certificate(frame, new, result.certificate, solve=solve)
    changed = facts is not None and facts.squared_norm > 0
    claims.append(
        ("outcome", int(result.certificate.reason) == 0 and changed == (outcome == Outcome.COMMITTED))
    )
    return Audit(violations + _false(claims), facts)
