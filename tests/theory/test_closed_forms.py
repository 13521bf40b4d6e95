from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scst_jax import theory

LOW, HIGH = theory.PHASE_BOUNDARIES
weight = st.floats(0.05, 5)


def overlaps_at(first, second):
    return np.stack([np.cos(first - second), np.cos(first), np.cos(second)], axis=-1) ** 2


def exact_frame(*weights):
    """Equations 9 to 12 as printed, in rational arithmetic."""
    a, b, c = (Fraction(float(w)) for w in weights)
    turns = [(a, b, c), (b, a, c), (c, a, b)]
    for pair, (x, y, z) in enumerate(turns):
        if x * (y + z) <= y * z:
            return [float(x), *np.eye(3)[pair]]
    loss = (a + b + c) / 2 - (a * b / c + a * c / b + b * c / a) / 4
    return [float(loss), *(float(2 - y / z - z / y + y * z / x**2) / 4 for x, y, z in turns)]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(weight, weight, weight)
def test_lemma_9_matches_a_search_over_angles(search_angles, a, b, c):
    found = overlaps_at(*search_angles(lambda x, y: overlaps_at(x, y) @ [a, b, c]))
    frame = theory.weighted_frame(a, b, c)
    assert frame.loss == pytest.approx(found @ [a, b, c], abs=1e-9)
    np.testing.assert_allclose(frame[1:], found, atol=1e-4)
    np.testing.assert_allclose(theory.overlaps(frame.code)[np.triu_indices(3, 1)], frame[1:], atol=1e-9)


def test_frame_is_accurate_over_many_orders_of_magnitude(rng, dtype, tolerance):
    small = 10 ** rng.uniform(-7, 0, 300)
    # Two nearly equal small weights keep the frame central, where the printed formulas cancel worst.
    delicate = np.stack([small, np.ones(300), small * (1 + small * rng.uniform(-1, 1, 300))])
    weights = np.hstack([delicate, delicate[[1, 0, 2]], rng.random((3, 300))]).astype(dtype)
    frame = theory.weighted_frame(*weights)
    assert frame.loss.dtype == dtype
    np.testing.assert_allclose(np.transpose(frame), [exact_frame(*w) for w in weights.T], atol=tolerance)


@pytest.mark.parametrize("weights", [(0, 1, 1), (1, 0, 0), (0, 0, 1), (0, 0, 0), (1, 1e-30, 1), (1, 1, 0)])
def test_vanishing_weights_give_a_collision_and_finite_derivatives(weights, dtype):
    weights = np.array(weights, dtype)
    frame = theory.weighted_frame(*weights)
    assert sorted(frame[1:]) == [0, 0, 1]
    assert frame.loss == weights.min()
    assert np.isfinite(jax.hessian(lambda w: theory.weighted_frame(*w).loss)(weights)).all()


@pytest.mark.parametrize("penalty", [0, 0.5, 1, 1.5, 20])
def test_order_parameter_is_the_overlap_difference(penalty, dtype, tolerance):
    p = np.linspace(0, 1, 201, dtype=dtype)
    exact = np.array([exact_frame(x + penalty, 1 + penalty, 1 - x + penalty) for x in p.astype(float)])
    value = theory.order_parameter(p, penalty)
    assert value.dtype == dtype
    np.testing.assert_allclose(value, exact[:, 1] - exact[:, 3], atol=tolerance)
    np.testing.assert_allclose(
        np.transpose(theory.three_feature_frame(p, penalty))[:, 1:], exact[:, 1:], atol=tolerance
    )


def test_values_quoted_in_the_paper():
    np.testing.assert_allclose(theory.three_feature_frame(0.5), [7 / 16, 3 / 8, 1 / 16, 3 / 8])
    assert theory.order_parameter(0.4) == pytest.approx(589 / 720)
    assert theory.order_parameter(0.0, 1.5) == pytest.approx(5.5 / 9)
    assert theory.adapted_return(1, 0.5, 0.09) - theory.adapted_return(0, 0.5, 0.09) == pytest.approx(0.5)
    assert theory.matching_loss(0.4, 2, 0.09) == pytest.approx(0.58)


@pytest.mark.parametrize("p", [0.2, 0.41, 0.5, 0.6, 0.9])
def test_derivatives_match_finite_differences(p, slope):
    def adapted(p):
        return theory.adapted_return(p, 0.3)

    assert jax.grad(adapted)(p) == pytest.approx(0.3 - theory.order_parameter(p))
    for function in (adapted, theory.order_parameter, lambda p: theory.three_feature_frame(p).g13):
        assert jax.grad(function)(p) == pytest.approx(slope(function, p), abs=1e-7)
        assert jax.hessian(function)(p) == pytest.approx(slope(jax.grad(function), p), abs=1e-6)


def test_derivatives_at_the_ends_and_boundaries_are_one_sided(dtype):
    def loss(p):
        return theory.three_feature_frame(p).loss

    points = np.array([0, 1, LOW, HIGH], dtype)
    np.testing.assert_allclose(jax.vmap(jax.grad(loss))(points), [1, -1, 1, -1], atol=1e-5)
    for curvature in (jax.hessian(loss), jax.grad(theory.order_parameter)):
        assert not jax.vmap(curvature)(points).any()
        inside = jax.vmap(curvature)(points + np.array([0, 0, 1e-6, -1e-6], dtype))
        np.testing.assert_allclose(inside[2:], -2.5 * (2 + 5**0.5), rtol=1e-4)
    assert not jax.vmap(jax.hessian(theory.order_parameter))(points).any()
    assert not jax.vmap(jax.jacfwd(lambda p: theory.three_feature_frame(p).code))(points).any()


def test_bad_input_raises_when_concrete_and_voids_its_lane_when_traced():
    with pytest.raises(ValueError, match=r"p\[1\] must be in \[0, 1\], got 1.5"):
        theory.order_parameter([0.5, 1.5])
    with pytest.raises(ValueError, match="b must be finite and at least 0, got -1"):
        theory.weighted_frame(1, -1, 1)
    with pytest.raises(ValueError, match=r"must broadcast.*'p': \(2,\), 'overlap_penalty': \(3,\)"):
        theory.order_parameter([0.1, 0.2], [0, 1, 2])
    p = jnp.array([0.45, 1.5, np.nan])
    assert np.isnan(jax.jit(theory.order_parameter)(p)).tolist() == [False, True, True]
    shared = jax.jit(jax.grad(lambda penalty, p: jnp.nansum(theory.order_parameter(p, penalty))))
    assert shared(0.2, p) == pytest.approx(jax.grad(theory.order_parameter, 1)(0.45, 0.2))
