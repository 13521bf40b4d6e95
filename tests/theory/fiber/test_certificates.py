from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fiber_frames import HAZARDS, SMALL, audited, least_norm, ordinary, write
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from scst_jax.theory import fiber
from scst_jax.theory.fiber import Reason, enclosures, rationals

fractions = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])


def outside_the_rows(frame, rng):
    """A unit change that moves no logit of the frame."""
    rows = np.concatenate([frame.protected, frame.history]).astype(np.float64)
    change = rng.normal(size=frame.head.shape) @ (np.eye(SMALL["d"]) - np.linalg.pinv(rows) @ rows)
    return change / np.linalg.norm(change)


SPOILS = {
    "not made": (lambda frame, head, rng: frame.head, Reason.RESIDUAL),
    "halved": (lambda frame, head, rng: (frame.head + head) / 2, Reason.RESIDUAL),
    "overshot": (lambda frame, head, rng: head + 0.01 * (head - frame.head), Reason.RESIDUAL),
    "rounded to bfloat16": (lambda frame, head, rng: head.astype(jnp.bfloat16), Reason.RESIDUAL),
    "one bias moved": (
        lambda frame, head, rng: head + 1e-3 * np.outer(np.eye(6)[2], np.eye(48)[-1]),
        Reason.RESIDUAL,
    ),
    "padded past the cap": (lambda frame, head, rng: head + 4 * outside_the_rows(frame, rng), Reason.CAP),
    "one NaN": (lambda frame, head, rng: np.where(head == head.max(), np.nan, head), Reason.CAP),
}


@pytest.mark.parametrize("name", SPOILS)
def test_a_spoiled_write_fails_the_verifier_and_the_audit(rng, name):
    frame, (spoil, reason) = ordinary(rng), SPOILS[name]
    proposal = fiber.propose(frame)
    honest = fiber.verify(frame, proposal)
    assert honest.accepted
    head = spoil(frame, np.asarray(proposal.head), rng).astype(np.float32)
    certificate = fiber.verify(frame, proposal._replace(head=head))
    assert certificate.reason == reason
    assert fiber.audit_certificate(frame, head, certificate).passed
    assert not fiber.audit_certificate(frame, head, honest).passed


def test_no_false_certificate_among_hostile_frames(rng):
    endings = audited(hazard(rng, ordinary(rng)) for hazard in HAZARDS for _ in range(20))
    assert endings["COMMITTED"] > 100
    assert {"SATURATED", "INPUT", "RANK", "CAP", "RESIDUAL", "PREDICTION"} <= endings.keys()


def test_another_member_of_the_repair_set_passes(rng):
    frame = ordinary(rng)
    proposal = fiber.propose(frame)
    head = (proposal.head + outside_the_rows(frame, rng)).astype(np.float32)
    assert fiber.verify(frame, proposal._replace(head=head)).accepted


@pytest.mark.parametrize("scale", [0, 2, np.nan])
def test_a_false_witness_of_rank_is_refused(rng, scale):
    frame = ordinary(rng)
    proposal = fiber.propose(frame)
    assert fiber.verify(frame, proposal._replace(inverse=scale * proposal.inverse)).reason == Reason.RANK


def test_a_row_that_slips_under_the_margin_within_the_tolerance_is_caught(rng):
    frame = ordinary(rng)
    frame.labels[0] = np.argmax(frame.head @ frame.history[0])
    frame = frame._replace(margin=np.float32(least_norm(frame)[0][0] - 5e-5))
    head, inverse = proposal = fiber.propose(frame)
    assert fiber.verify(frame, proposal).accepted
    slipped = head.at[frame.labels[0]].add(-1e-4 * inverse[SMALL["m"]])
    assert fiber.verify(frame, proposal._replace(head=slipped)).reason == Reason.MARGIN


def test_no_lead_is_claimed_for_a_winner_too_faint_to_find(rng):
    frames = [ordinary(rng) for _ in range(10)]
    assert audited(frame._replace(head=frame.head * np.float32(1e-40)) for frame in frames) == {
        "PREDICTION": 10
    }


def test_a_proposal_of_another_shape_is_named(rng):
    frame = ordinary(rng)
    proposal = fiber.propose(frame)
    with pytest.raises(ValueError, match=r"proposed head must be float32 of shape \(6, 48\)"):
        fiber.verify(frame, proposal._replace(head=proposal.head.T))


def test_the_bounds_are_unchanged_when_matmul_operands_are_rounded_to_bfloat16(rng, monkeypatch):
    """A CPU ignores the precision setting, so every matmul is made to round as an accelerator may."""
    frames = [hazard(rng, ordinary(rng)) for hazard in HAZARDS]
    cases = [(frame, fiber.propose(frame)) for frame in frames]
    expected = [fiber.verify(*case) for case in cases]
    bind, rounded = jax.lax.dot_general_p.bind, []

    def coarse(*operands, **settings):
        rounded.append(operands)
        narrowed = (jax.lax.reduce_precision(x.astype(np.float32), 8, 7).astype(x.dtype) for x in operands)
        return bind(*narrowed, **settings)

    monkeypatch.setattr(jax.lax.dot_general_p, "bind", coarse)
    with jax.default_matmul_precision("bfloat16"):  # It also keeps these traces apart from the others.
        for case, certificate in zip(cases, expected, strict=True):
            jax.tree.map(np.testing.assert_array_equal, fiber.verify(*case), certificate)
        assert rounded
        assert jnp.dot(np.float32([257]), np.float32([1])) == 256


ENTRIES = st.floats(-(2.0**19), 2.0**19, width=32)
enclose = jax.jit(lambda a, b, c: enclosures.product(enclosures.on_grid(a), enclosures.difference(b, c)))


@given(arrays(np.float32, (3, 3, 5), elements=ENTRIES))
def test_products_against_fractions(matrices):
    a, b, c = fractions(matrices)
    middle, radius = map(fractions, enclose(*matrices))
    assert (abs(a @ (b - c).T - middle) <= radius).all()
    integers, unit = rationals.exact_product(*matrices[:2].astype(np.float64))
    assert (integers * unit == a @ b.T).all()
    assert rationals.squared_distance(*matrices[:2].astype(np.float64)) == ((a - b) ** 2).sum()


@pytest.mark.parametrize("d", [4097, enclosures.MAX_WIDTH])
def test_rows_longer_than_one_exact_chunk_with_the_largest_digits(d):
    """The integer whose three low digits are all -128, so that the sums are as large as they can be."""
    row = np.full((1, d), -0x10808080 * 2.0**-29, np.float32)
    middle, radius = map(fractions, enclose(row, row, 0 * row))
    assert abs(d * fractions(row[0, 0]) ** 2 - middle) <= radius < 1e-6 * middle


def test_the_audit_finds_the_values_that_float64_does(rng):
    frame = ordinary(rng)
    result, (margins, ideal) = write(frame), least_norm(frame)
    facts, change = fiber.audit(frame, result).facts, np.asarray(result.head, np.float64) - frame.head
    np.testing.assert_allclose(np.float64(facts.margins_before), margins, rtol=1e-12)
    assert float(facts.squared_norm) == pytest.approx(np.sum(change**2), rel=1e-12)
    assert float(facts.squared_least_norm) == pytest.approx(np.sum(ideal**2), rel=1e-6)
    assert float(facts.protected_residual) == pytest.approx(abs(frame.protected @ change.T).max(), rel=1e-6)
    targets = np.float64(result.certificate.lifts)[:, None] * (np.eye(6)[frame.labels] - 1 / 6)
    residual = abs(frame.history @ change.T - targets).max()
    assert float(facts.history_residual) == pytest.approx(residual, rel=1e-6)
    top = np.sort(frame.protected @ frame.head.T)
    assert float(facts.prediction_gap) == pytest.approx(np.min(top[:, -1] - top[:, -2]), abs=1e-5)


@pytest.mark.parametrize(
    ("field", "factor", "shift"),
    [
        ("protected_residual", 0, 0),
        ("history_residual", 0, 0),
        ("rank_defect", 0, -5),
        ("rank_defect", np.nan, 0),
        ("stored_norm", 0.999, 0),
        ("ideal_norm", 0.999, 0),
        ("ideal_norm", np.nan, 0),
        ("prediction_gap", 1, 1e-4),
        ("margins_before", 1, 1e-4),
        ("margins_after", 1, 1e-4),
    ],
)
def test_the_audit_catches_a_bound_that_is_slightly_false(rng, field, factor, shift):
    frame = ordinary(rng)
    result = write(frame)
    forged = result.certificate._replace(
        **{field: np.asarray(getattr(result.certificate, field)) * factor + shift}
    )
    assert fiber.audit(frame, result._replace(certificate=forged)).violations == (field,)


def test_the_audit_catches_false_promises(rng):
    frame = ordinary(rng)
    result = write(frame)
    assert fiber.audit(frame._replace(cap=0.1), result).violations == ("cap", "ideal cap")
    assert fiber.audit(frame._replace(margin=1.01), result).violations == ("lifts", "margin")
    assert fiber.audit(frame._replace(tolerance=1e-9), result).violations == ("lifts", "tolerance")
    assert fiber.audit(frame, result._replace(outcome=fiber.Outcome.REJECTED)).violations == ("identity",)
    doubled = frame._replace(protected=frame.protected[[0, 0, 2, 3]])
    assert {"rank_defect", "rank"} <= set(fiber.audit(doubled, result).violations)


def test_the_audit_catches_a_write_to_another_target(rng):
    frame = ordinary(rng)
    for margin in (1.001, 3.0):
        assert fiber.audit(frame, write(frame._replace(margin=margin))).violations == ("lifts",)


def test_the_audit_recomputes_the_rank_defect_from_the_witness(rng):
    frame = ordinary(rng)
    head, inverse = proposal = fiber.propose(frame)
    defect = np.linalg.norm(np.eye(9) - np.float64(frame.rows) @ np.float64(inverse).T)
    for factor, violations in ((1.001, ()), (0.999, ("rank_defect",))):
        claimed = fiber.verify(frame, proposal)._replace(rank_defect=factor * defect)
        assert fiber.audit_certificate(frame, head, claimed, inverse=inverse).violations == violations


@pytest.mark.parametrize("value", [np.nan, -0.0])
def test_a_proposal_must_keep_the_bits_of_masked_classes(rng, value):
    frame = ordinary(rng)._replace(labels=np.arange(5, dtype=np.int32), class_mask=np.arange(6) < 5)
    frame.head[5] = 0
    for each in (frame, frame._replace(head=np.asarray(write(frame).head))):  # The second is saturated.
        proposal = fiber.propose(each)
        honest, head = fiber.verify(each, proposal), np.array(proposal.head)
        head[5, 0] = value
        assert honest.accepted
        assert fiber.verify(each, proposal._replace(head=head)).reason == Reason.MASK
        assert fiber.audit_certificate(each, head, honest).violations == ("masked classes",)


def test_the_backend_meets_the_assumptions():
    assert all(fiber.self_test().values())


@pytest.mark.cpu
def test_the_self_test_notices_a_skipped_rounding(monkeypatch, rng):
    monkeypatch.setattr(fiber.self_tests, "settled", lambda values: values)
    assert not fiber.self_tests._settled_values_are_single(rng)


def test_the_self_test_notices_a_narrow_accumulator(monkeypatch, rng):
    def narrow(left, right):
        return jax.lax.reduce_precision(enclosures.digit_products(left, right).astype(np.float32), 8, 22)

    monkeypatch.setattr(fiber.self_tests, "digit_products", narrow)
    assert not fiber.self_tests._digits_multiply_exactly(rng)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "tensorfloat32", "highest"])
def test_an_accelerator_meets_the_assumptions_and_certifies_nothing_false(rng, precision):
    with jax.default_matmul_precision(precision):
        assert all(fiber.self_test().values())
        assert audited(ordinary(rng, 30, 8, 20, 769) for _ in range(5)) == {"COMMITTED": 5}
        assert (
            audited(hazard(rng, ordinary(rng, d=1100)) for hazard in HAZARDS for _ in range(10))["COMMITTED"]
            > 40
        )
