"""The exact rank, the repair set, the native check and the output segments."""

from fractions import Fraction
from itertools import pairwise

import jax
import numpy as np
import pytest
from fiber_frames import least_norm, masked, ordinary
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import log_softmax

from scst_jax.theory import fiber


@given(arrays(np.int8, (4, 5), elements=st.integers(-2, 2)), arrays(int, 5, elements=st.integers(-149, 120)))
def test_the_exact_rank_of_small_integers_at_any_scale(integers, exponents):
    """Their minors are smaller than the prime, so its rank is the real one."""
    rank, full, pivots = map(np.asarray, fiber.exact_rank((integers * 2.0**exponents).astype(np.float32)))
    assert rank == np.linalg.matrix_rank(integers)
    assert full == (rank == 4)
    assert abs(np.linalg.det(integers[pivots >= 0][:, pivots[pivots >= 0]])) > 0.5


def test_the_exact_rank_sees_one_bit_and_skips_masked_and_broken_rows(rng):
    rows = np.tile(rng.integers(-(2**22), 2**22, (4, 5)).astype(np.float32), (4, 1, 1))
    rows[:, 3] = rows[:, 0] - rows[:, 1]
    rows[1, 3, 0] = np.nextafter(rows[1, 3, 0], np.float32(0))
    rows[2:, 3] = np.nan
    result = jax.vmap(fiber.exact_rank)(rows, np.arange(4) < np.array([[4], [4], [4], [3]]))
    assert result.rank.tolist() == [3, 4, 3, 3]
    assert result.full.tolist() == [False, True, False, True]


@pytest.mark.parametrize("scale", [1, 2.0**-30, np.int64(2**30)])
def test_the_exact_rank_refuses_rows_that_float32_would_round(rng, scale):
    rows = rng.integers(-(2**30), 2**30, (4, 5)) * scale
    rows[3] = rows[0] + rows[1]
    with pytest.raises(ValueError, match=r"rows\[0, \d\] is .* float32 cannot hold"):
        fiber.exact_rank(rows)
    rows[:3] = np.eye(3, 5)
    assert fiber.exact_rank(rows, np.arange(4) < 3).full


def test_no_rank_is_proved_from_rounded_integers():
    with pytest.raises(ValueError, match="float32 cannot hold"):
        fiber.exact_rank([[2**60 + 1]])
    rows = np.int32([[1, 2**24 + 1], [3, 3 * 2**24 + 3], [0, 1]])
    assert jax.jit(fiber.exact_rank)(rows).pivots.tolist() == [-1, -1, 1]


def test_a_multiple_of_the_prime_is_inconclusive():
    assert not fiber.exact_rank(65521 * np.eye(4, 5)).full


def test_the_first_frames_free_coordinates(rng):
    frame = ordinary(rng, classes=30, m=8, p=20, d=769, cap=1.0)
    repairs = fiber.repair_set(frame)
    assert repairs.exact
    assert (repairs.free_coordinates, repairs.centred_coordinates) == (22_230, 21_489)
    assert repairs.fiber_dimension == 30 * 761
    np.testing.assert_allclose(repairs.centre, least_norm(frame)[1], atol=1e-7)
    assert repairs.norm_range[0] < repairs.norm < repairs.norm_range[1]


def test_members_of_the_repair_set_meet_the_target_within_the_cap(rng):
    frame = ordinary(rng)
    repairs = fiber.repair_set(frame)
    far = repairs.nearest(100 * rng.normal(size=(6, 48)))
    assert np.linalg.norm(far) == pytest.approx(4)
    np.testing.assert_allclose(np.asarray(frame.rows) @ (far - least_norm(frame)[1]).T, 0, atol=1e-5)
    inside = (far + repairs.centre) / 2
    np.testing.assert_allclose(repairs.nearest(inside), inside, atol=1e-12)
    with pytest.raises(ValueError, match="empty: it needs a cap of"):
        fiber.repair_set(ordinary(rng, cap=0.01)).nearest(far)


def test_the_repair_set_of_dependent_and_of_masked_rows(rng):
    frame = ordinary(rng, margin=5.0, cap=50.0)
    frame.protected[0] = frame.protected[1]
    repairs = fiber.repair_set(frame)
    assert (repairs.feasible, repairs.exact, repairs.free_coordinates) == (True, False, 6 * 40)
    frame.history[0] = frame.protected[0]
    assert not fiber.repair_set(frame).feasible

    frame = masked(rng, ordinary(rng))
    rows = frame.protected_mask.sum() + frame.history_mask.sum()
    assert fiber.repair_set(frame).free_coordinates == frame.class_mask.sum() * (48 - rows)


BEFORE = np.array([[2, 1.9999, 0], [0, 3, 0], [0, 0, 0]], np.float32)
AFTER = np.array([[2, 1.9999, 0], [0, 3, 0], [0, 0, 1]], np.float32)


@pytest.mark.parametrize(
    ("place", "value", "passed"),
    [
        ((1, 0), 1e-4, True),
        ((1, 0), 1e-3, False),  # The loss under label 0 moves.
        ((0, 1), 2.0, False),  # A tie.
        ((0, 1), 2.0001, False),  # Another winner.
        ((2, 0), 1e-4, False),  # A margin under 1.
        ((2, 2), np.inf, False),
        ((1, 2), np.nan, False),
    ],
)
def test_the_native_check(place, value, passed):
    after, labels = AFTER.copy(), np.array([2])
    after[place] = value
    assert fiber.check_native(BEFORE, after, labels).passed == passed
    others = np.arange(3) != place[0]
    assert fiber.check_native(
        BEFORE, after, labels, protected_mask=others[:2], history_mask=others[2:]
    ).passed


def test_the_native_check_ignores_masked_classes():
    before, after = (np.pad(z, ((0, 0), (0, 1)), constant_values=np.nan) for z in (BEFORE, AFTER))
    assert fiber.check_native(before, after, [2], class_mask=np.arange(4) < 3).passed
    with pytest.raises(ValueError, match=r"must both have shape .* got \(3, 4\) and \(3, 3\)"):
        fiber.check_native(before, AFTER, [2])


@settings(max_examples=60)
@given(arrays(int, (2, 6, 3), elements=st.integers(0, 3)), arrays(int, 6, elements=st.integers(0, 2)))
def test_a_segments_minimum_against_brute_force(ends, labels):
    def count(t):
        return np.sum(np.argmax((t.denominator - t.numerator) * ends[0] + t.numerator * ends[1], 1) == labels)

    crossings = sorted({Fraction(above, below) for below in range(1, 7) for above in range(below + 1)})
    segment = fiber.certify_segment(*(ends * 2.0**-149).astype(np.float32), labels)
    assert segment.minimum == min(map(count, crossings + [(a + b) / 2 for a, b in pairwise(crossings)]))
    assert segment.minimum == count(segment.at) >= segment.hull.guaranteed
    assert segment.hull.counts == (count(Fraction(0)), count(Fraction(1)))


def test_a_hull_bounds_its_mixtures(rng):
    labels = rng.integers(1, 5, 200)
    vertices = rng.normal(size=(3, 200, 5)) + 2 * np.eye(5)[labels]
    vertices[..., 0] = np.nan
    hull = fiber.certify_hull(vertices, labels, class_mask=np.arange(5) > 0)
    weights = np.concatenate([np.eye(3), rng.dirichlet(np.ones(3), 50)])
    mixtures = np.tensordot(weights, vertices[..., 1:], 1)
    np.testing.assert_array_equal(hull.common, (mixtures.argmax(-1) == labels - 1).all(0))
    losses = -log_softmax(mixtures, -1)[:, np.arange(200), labels - 1].mean(1)
    assert hull.loss_bound == pytest.approx(losses.max())
    with pytest.raises(ValueError, match=r"logits\[0, 0, 0\] must be finite"):
        fiber.certify_hull(vertices, labels)
    with pytest.raises(ValueError, match="share one nonempty shape"):
        fiber.certify_segment(vertices[0], vertices[1, :5], labels)
