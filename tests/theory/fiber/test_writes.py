import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fiber_frames import least_norm, masked, ordinary, write

from scst_jax.theory import fiber
from scst_jax.theory.fiber import Outcome, Reason


def assert_least_norm(frame):
    result, (margins, expected) = write(frame), least_norm(frame)
    assert result.outcome == Outcome.COMMITTED
    change = np.asarray(result.head, np.float64) - frame.head
    assert np.linalg.norm(change - expected) <= 1e-4 * np.linalg.norm(expected)
    np.testing.assert_allclose(result.margins, margins, atol=1e-5)
    np.testing.assert_allclose(result.norm, np.linalg.norm(expected), rtol=1e-3 + 1e-7 * len(change.T))


def assert_rejected(frame, reason):
    result = write(frame)
    assert (result.outcome, result.reason) == (Outcome.REJECTED, reason)
    assert np.asarray(result.head).tobytes() == frame.head.tobytes()
    assert reason.name in result.explain()
    return result


def test_a_write_is_the_least_norm_solution(rng):
    for _ in range(5):
        assert_least_norm(ordinary(rng))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [(30, 8, 20, 769), (1000, 32, 200, 4096), (5, 2, 3, 4097), (2, 0, 1, 1), (3, 2, 2, 40_000)],
    ids=str,
)
def test_other_sizes(rng, sizes):
    frame = ordinary(rng, *sizes, margin=5.0, cap=100.0)
    assert_least_norm(frame)
    assert fiber.audit(frame, write(frame), solve=sizes[2] < 100).passed


def test_a_repaired_frame_is_saturated(rng):
    frame = ordinary(rng)
    repaired = np.asarray(write(frame).head)
    again = write(frame._replace(head=repaired, protected=frame.history[:4]))  # It needs no rank.
    assert (again.outcome, again.reason, again.norm) == (Outcome.SATURATED, Reason.NONE, 0)
    assert np.asarray(again.head).tobytes() == repaired.tobytes()


def test_a_margin_too_close_to_call_is_lifted():
    rows = np.eye(9, 48, dtype=np.float32)
    result = fiber.write(
        np.roll(np.eye(6, 48), 4, 1) + np.outer(np.eye(6)[0], rows[:4].sum(0)), rows[:4], rows[4:], range(5)
    )
    assert result.outcome == Outcome.COMMITTED
    np.testing.assert_array_equal(result.certificate.lifts, 2.0**-10)


def test_a_rejection_over_the_cap_names_a_cap_that_passes(rng):
    frame = ordinary(rng, cap=0.01)
    result = assert_rejected(frame, Reason.CAP)
    needed = float(result.explain().split()[-1].rstrip("."))
    assert needed == pytest.approx(np.linalg.norm(least_norm(frame)[1]), rel=3e-3)
    assert write(frame._replace(cap=needed)).outcome == Outcome.COMMITTED
    assert write(frame._replace(cap=result.certificate.ideal_norm)).outcome == Outcome.COMMITTED


def test_a_rejection_for_rank_counts_the_dependent_rows(rng):
    frame = ordinary(rng)
    frame.history[0] = frame.protected[1]
    assert assert_rejected(frame, Reason.RANK).missing_rank == 1
    frame.protected[2], frame.history[3] = 0, frame.history[1] + frame.history[2]
    assert "short by 3" in assert_rejected(frame, Reason.RANK).explain()
    mended = frame._replace(protected_mask=np.arange(4) != 2, history_mask=np.arange(5) % 3 > 0)
    assert write(mended).outcome == Outcome.COMMITTED


@pytest.mark.parametrize("rows", [slice(None), 4])
def test_badly_scaled_rows_are_not_called_dependent(rng, rows):
    frame, scales = ordinary(rng, cap=np.inf), np.ones((9, 1), np.float32)
    scales[rows] = 1e-8
    frame = frame._replace(protected=frame.protected * scales[:4], history=frame.history * scales[4:])
    result = assert_rejected(frame, Reason.RANK)
    assert result.missing_rank == 0
    assert "Rescale" in result.explain()
    frame.history[1] = frame.protected[0]
    assert assert_rejected(frame, Reason.RANK).missing_rank == 1


def test_the_tolerance_advised_for_a_bfloat16_head_passes(rng):
    for _ in range(40):
        frame = ordinary(rng, cap=9.0)._replace(labels=np.arange(5), class_mask=np.arange(6) < 5)
        frame.head[5] = np.nan
        frame = frame._replace(head=frame.head.astype(jnp.bfloat16))
        advised = re.search(r"tolerance of (\S+),", assert_rejected(frame, Reason.RESIDUAL).explain())[1]
        assert write(frame._replace(tolerance=float(advised))).outcome == Outcome.COMMITTED


@pytest.mark.parametrize("field", ["head", "protected", "history"])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 2.0**20])
def test_an_unusable_entry_is_rejected_and_the_head_keeps_its_bits(rng, field, value):
    frame = ordinary(rng)
    frame.head[0, :2] = -0.0, 1e-42
    getattr(frame, field)[1, 7] = value
    assert np.isnan(assert_rejected(frame, Reason.INPUT).margins).all()


def test_a_tied_protected_row_is_rejected(rng):
    frame = ordinary(rng)
    assert_rejected(frame._replace(head=np.zeros_like(frame.head)), Reason.PREDICTION)


def test_masks_give_the_write_of_the_compact_frame(rng):
    for _ in range(5):
        frame = masked(rng, ordinary(rng, margin=3.0, cap=50.0))
        active, real = frame.class_mask, frame.history_mask
        labels = (np.cumsum(active) - 1)[frame.labels[real]]
        compact = frame._replace(
            head=frame.head[active],
            protected=frame.protected[frame.protected_mask],
            history=frame.history[real],
            labels=labels,
        )
        head = np.asarray(write(frame).head)
        np.testing.assert_allclose(head[active] - compact.head, least_norm(compact)[1], atol=2e-6)
        assert head[~active].tobytes() == frame.head[~active].tobytes()


def test_lanes_under_jit_and_vmap_are_independent_and_bad_ones_carry_a_reason(rng):
    good = ordinary(rng)
    frames = [
        good,
        good._replace(labels=good.labels + 6),
        good._replace(labels=good.labels - 6),
        good._replace(margin=np.float32("nan")),
        good._replace(cap=np.float32(-1)),
        good._replace(history=good.history * np.nan),
        good._replace(history=good.history[[0, 0, 0, 1, 2]]),
    ]
    results = jax.jit(jax.vmap(write))(jax.tree.map(lambda *lanes: np.stack(lanes), *frames))
    expected = [
        Reason.NONE,
        Reason.LABEL,
        Reason.LABEL,
        Reason.INPUT,
        Reason.INPUT,
        Reason.INPUT,
        Reason.RANK,
    ]
    assert results.reason.tolist() == expected
    assert results.missing_rank.tolist() == [0] * 6 + [2]
    np.testing.assert_allclose(results.head[0], write(good).head, atol=1e-6)
    for lane, frame in enumerate(frames):
        assert fiber.audit(frame, jax.tree.map(lambda x, lane=lane: np.asarray(x)[lane], results)).passed


@pytest.mark.slow
def test_to_a_derivative_the_write_is_a_constant_shift(rng):
    frame = ordinary(rng)
    gradient = jax.grad(lambda head: jnp.sum(write(frame._replace(head=head)).head ** 2))(frame.head)
    np.testing.assert_allclose(gradient, 2 * write(frame).head, atol=1e-6)


@pytest.mark.slow
def test_it_works_with_x64_on_and_without_history(rng):
    frame = ordinary(rng)
    with jax.enable_x64(True):
        assert_least_norm(frame)
        assert write(frame).head.dtype == np.float32
    assert fiber.write(frame.head, frame.protected, frame.history[:0], []).outcome == Outcome.SATURATED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head": np.ones(48)}, r"head must have shape \(classes, d\); got \(48,\)"),
        ({"head": np.ones((48, 6))}, "Is the head transposed"),
        ({"head": np.ones((6, 49))}, "For a bias"),
        ({"head": np.ones((1, 48))}, "at least 2 classes"),
        ({"head": np.ones((2, 40_001))}, "1 to 40,000 features"),
        ({"head": np.ones((6, 48), complex)}, "head must be float32"),
        ({"history": np.ones((5, 40))}, r"history must have rows of length 48.*got shape \(5, 40\)"),
        ({"protected": [[1.0], [1.0, 2.0]]}, "protected must be a rectangular array"),
        ({"labels": [0, 1]}, r"labels must have shape \(5,\)"),
        ({"labels": [0, 1, 6, 0, 0]}, r"labels\[2\] must be a class from 0 to 5, got 6"),
        ({"labels": [0, -1, 0, 0, 0]}, r"labels\[1\] must be a class from 0 to 5, got -1"),
        ({"labels": np.zeros(5)}, "labels must be integers"),
        ({"labels": [0, 0, 0, 5, 0], "class_mask": np.arange(6) < 5}, r"labels\[3\] is 5, a class that"),
        ({"history_mask": np.ones(5)}, "history_mask must be 5 booleans"),
        ({"margin": -1}, "margin must be finite and at least 0"),
        ({"cap": np.nan}, "cap must be at least 0"),
        ({"cap": [1, 2]}, "cap must be one number"),
        ({"tolerance": 0}, "tolerance must be finite and above 0"),
    ],
)
def test_bad_input_is_named(rng, change, message):
    with pytest.raises(ValueError, match=message):
        write(ordinary(rng)._replace(**change))


def test_float64_is_refused_where_jax_would_keep_it(rng):
    frame = ordinary(rng)
    with jax.enable_x64(True), pytest.raises(ValueError, match=r"head must be float32.*got float64"):
        write(frame._replace(head=frame.head.astype(np.float64)))
