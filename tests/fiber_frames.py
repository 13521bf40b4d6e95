"""Frames for Fiber writes, from ordinary to hostile, and an independent float64 oracle."""

from collections import Counter

import numpy as np

from scst_jax.theory import fiber

SMALL = {"classes": 6, "m": 4, "p": 5, "d": 48}
"""Most tests share this shape, and so one compilation."""


def ordinary(rng, classes=6, m=4, p=5, d=48, **settings):
    """Correlated features with a bias column, and a head that leaves most margins short."""
    rows = rng.normal(size=(m + p, d)) + rng.normal(size=d)
    rows[:, -1] = 1
    head = rng.normal(size=(classes, d)) / np.sqrt(d)
    return fiber.make_frame(
        head, rows[:m], rows[m:], rng.integers(0, classes, p), **({"cap": 4.0} | settings)
    )


def write(frame):
    return fiber.write(**frame._asdict())


def least_norm(frame):
    """The margins and the least-norm write in float64, for a frame without masks."""
    head, protected, history = (np.asarray(x, np.float64) for x in frame[:3])
    own = np.eye(len(head))[frame.labels]
    logits = history @ head.T
    margins = (logits * own).sum(1) - np.where(own, -np.inf, logits).max(1)
    lifts = np.where(margins >= frame.margin, 0, float(frame.margin) + 2.0**-10 - margins)
    targets = np.concatenate([np.zeros((len(protected), len(head))), lifts[:, None] * (own - 1 / len(head))])
    return margins, np.linalg.lstsq(np.concatenate([protected, history]), targets, rcond=None)[0].T


def _edit(frame, head=None, rows=None, **settings):
    m = len(frame.protected)
    fields = {} if rows is None else {"protected": rows[:m], "history": rows[m:]}
    with np.errstate(over="ignore"):
        return fiber.make_frame(
            **frame._asdict() | fields | settings | ({} if head is None else {"head": head})
        )


def _rows(frame):
    return np.concatenate([frame.protected, frame.history]).astype(np.float64)


def nearly_dependent(rng, frame):
    rows = _rows(frame)
    row, *others = rng.choice(len(rows), rng.integers(2, 5), replace=False)
    noise = rng.choice([0, 1], p=[0.1, 0.9]) * 10 ** rng.uniform(-8, -1) * rng.normal(size=rows.shape[1])
    rows[row] = rng.dirichlet(np.ones(len(others))) @ rows[others] + noise
    return _edit(frame, rows=rows, cap=rng.choice([4, 1e3, np.inf]))


def rescaled(rng, frame):
    """Features from tiny to past the limit, with a head that may or may not make up for it."""
    scale = 2 ** rng.uniform(-24, 22)
    head = frame.head / scale * rng.choice([1, 1, 2 ** rng.uniform(-20, 12)])
    return _edit(frame, head, _rows(frame) * scale, cap=np.inf)


def _sprinkled(rng, frame, values, share):
    parts = [frame.head.astype(np.float64), _rows(frame)]
    for part in [parts, parts[:1], parts[1:]][rng.integers(3)]:
        places = rng.choice(part.size, max(1, int(share * part.size)), replace=False)
        part.flat[places] = rng.choice([-1, 1], len(places)) * values(len(places))
    return _edit(frame, *parts)


def huge(rng, frame):
    top = rng.choice([8, 19.99, 20.01, 127.9])
    return _sprinkled(rng, frame, lambda count: 2 ** rng.uniform(top - 4, top, count), 0)


def subnormal(rng, frame):
    share = rng.choice([0.01, 0.3, 0.9, 1])
    return _sprinkled(rng, frame, lambda count: 2 ** rng.uniform(-150, -120, count), share)


def many_binades(rng, frame):
    return _sprinkled(rng, frame, lambda count: 2 ** rng.uniform(-100, 2, count), 0.5)


def not_finite(rng, frame):
    return _sprinkled(rng, frame, lambda count: rng.choice([np.nan, np.inf], count), 0)


def tied(rng, frame):
    """A protected row's winner has a twin, exactly or nearly."""
    head = frame.head.astype(np.float64)
    winner = np.argmax(head @ frame.protected[0])
    head[winner - 1] = head[winner] * (1 - rng.choice([0, 2 ** rng.uniform(-24, -10)]))
    return _edit(frame, head)


def on_the_margin(rng, frame):
    """The margin asked for is one that a row has, to within a few float32 steps or a few dozen."""
    frame = frame._replace(labels=np.argmax(frame.history @ frame.head.T, 1).astype(np.int32))
    margins, _ = least_norm(frame)
    margin = rng.choice([margins.min(), rng.choice(margins)]) * (
        1 + rng.normal() * 2 ** rng.uniform(-24, -16)
    )
    return _edit(frame, margin=abs(margin))


def on_the_cap(rng, frame):
    return _edit(
        frame, cap=np.linalg.norm(least_norm(frame)[1]) * (1 + rng.normal() * 10 ** rng.uniform(-7, -2))
    )


def on_the_tolerance(rng, frame):
    return _edit(frame, tolerance=2 ** rng.uniform(-24, -16))


def masked(rng, frame):
    keep, active = rng.random(len(_rows(frame))) < 0.7, rng.random(len(frame.head)) < 0.8
    m, active[0] = len(frame.protected), True
    keep[m:] &= active[frame.labels]
    head, rows = np.where(active[:, None], frame.head, np.nan), np.where(keep[:, None], _rows(frame), np.inf)
    labels = np.where(keep[m:], frame.labels, -7)
    return _edit(
        frame, head, rows, labels=labels, protected_mask=keep[:m], history_mask=keep[m:], class_mask=active
    )


def unchanged(rng, frame):
    return frame


HAZARDS = (
    unchanged,
    nearly_dependent,
    rescaled,
    huge,
    subnormal,
    many_binades,
    not_finite,
    tied,
    on_the_margin,
    on_the_cap,
    on_the_tolerance,
    masked,
)


def audited(frames):
    """How the writes ended, after an exact audit of each, and of the bounds of each rejected proposal."""
    endings = Counter()
    for frame in frames:
        result = write(frame)
        violations = fiber.audit(frame, result).violations
        if int(result.outcome) == fiber.Outcome.REJECTED:
            proposal = fiber.propose(frame)
            violations += fiber.audit_certificate(
                frame, proposal.head, fiber.verify(frame, proposal), inverse=proposal.inverse
            ).violations
        assert not violations, violations
        ending = fiber.Reason(int(result.reason)) or fiber.Outcome(int(result.outcome))
        endings[ending.name] += 1
    return endings
