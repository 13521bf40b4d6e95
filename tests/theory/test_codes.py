import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scst_jax import theory

LAWS = theory.three_feature_task().laws


def fit_at(laws, p, dim, **options):
    return theory.fit_code(theory.fitting_weights(laws, jnp.stack([1 - p, p])), dim, **options)


def test_proposition_8_under_jit_and_vmap(dtype, tolerance):
    p = np.linspace(0, 1, 11, dtype=dtype)
    fit = jax.jit(jax.vmap(lambda p: fit_at(LAWS.astype(dtype), p, 2)))(p)
    assert fit.code.dtype == fit.loss.dtype == fit.lower_bound.dtype == dtype
    assert fit.certified.all()
    frame = theory.three_feature_frame(p)
    np.testing.assert_allclose(fit.loss, frame.loss, atol=tolerance)
    np.testing.assert_allclose(theory.overlaps(fit.code)[:, 0, 1], frame.g12, atol=100 * tolerance)


@pytest.mark.parametrize("p", [0.0, 0.3, 0.45, 0.5, 0.7])
def test_theorem_2_and_proposition_13(p):
    laws = theory.matching_complement(3).laws
    matching = fit_at(laws, p, 3)
    assert matching.loss == pytest.approx(min(p, 1 - p) / 2, abs=1e-9)
    assert theory.matching_loss(p, 3) == pytest.approx(float(matching.loss), abs=1e-9)
    assert matching.certified
    if p != 0.5:  # the pairs that collide are those that the commoner action never draws
        np.testing.assert_allclose(theory.overlaps(matching.code) + np.eye(6), laws[round(p)] == 0, atol=1e-6)
    laws = theory.codimension_one_lift(3).laws
    lift = fit_at(laws, p, 3)
    gap = np.diff(theory.interference(lift.code, laws))
    np.testing.assert_allclose(gap, 0.4 * theory.order_parameter(p), atol=1e-6)
    assert lift.loss == pytest.approx(0.4 * float(theory.three_feature_frame(p).loss), abs=1e-9)


@pytest.mark.parametrize(
    ("task", "least"), [(theory.four_in_three(), 3 / 14), (theory.odd_cycle(7), 1 - np.cos(np.pi / 7))]
)
def test_the_bound_is_attained_where_interference_cannot_vanish(task, least):
    assert theory.lower_bound(task.laws[0], task.dim) == pytest.approx(least, abs=1e-9)
    assert theory.fit_code(task.laws[0], task.dim).certified


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 0.1, 0.3, 0.5, 1]), min_size=15, max_size=15), st.integers(2, 5))
def test_scipy_beats_neither_the_fit_nor_the_bound(local_optima, entries, dim):
    weights = np.zeros((6, 6))
    weights[np.triu_indices(6, 1)] = entries
    weights += weights.T
    fit = theory.fit_code(weights, dim)
    assert (
        fit.lower_bound - 1e-9 <= fit.loss <= np.sum(weights * local_optima(weights, dim, starts=2)[0]) + 1e-9
    )


def test_a_local_optimum_is_not_certified(rng):
    law, least = theory.odd_cycle(15).laws[0], 1 - np.cos(np.pi / 15)
    fits = [theory.fit_code(law[np.ix_(*[rng.permutation(15)] * 2)], 2, starts=1) for _ in range(40)]
    is_global = [bool(fit.loss < least + 1e-6) for fit in fits]
    assert 0 < sum(is_global) < len(fits)
    assert [bool(fit.certified) for fit in fits] == is_global


def test_a_large_group_of_rare_features_is_kept_on_one_axis():
    task = theory.unequal_frequency_partition(64, 16)
    assert theory.fit_code(task.laws[1], 16, starts=1).loss < 1e-15


def uneven_law(rng):
    """Sparse, with probabilities that span many orders of magnitude."""
    upper = np.triu(rng.random((40, 40)) ** 6 * (rng.random((40, 40)) < 0.3), 1)
    return (upper + upper.T) / upper.sum()


def test_a_sparse_uneven_law_is_fitted_with_the_default_effort(rng):
    weights = uneven_law(rng)
    code = np.asarray(theory.fit_code(weights, 6).code)
    pull = code @ (weights * (code.T @ code))
    np.testing.assert_allclose(pull, code * np.sum(code * pull, axis=0), atol=1e-8, equal_nan=False)


def test_an_unfinished_descent_is_not_a_solution(rng):
    fit = theory.fit_code(uneven_law(rng), 6, steps=1)
    assert not fit.converged
    assert not fit.certified
    assert np.isnan(fit.loss)
    assert np.isnan(fit.code).all()


@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=pytest.mark.slow), np.float64])
def test_envelope_and_implicit_derivatives_match_the_closed_form(dtype, tolerance):
    def adapted(p):
        return theory.optimal_return(LAWS.astype(dtype), np.array([0, 0.5], dtype), jnp.stack([1 - p, p]), 2)

    p = np.array([0.2, 0.45], dtype)
    first, second = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(adapted))))(p)
    np.testing.assert_allclose(first, 0.5 - theory.order_parameter(p), atol=100 * tolerance)
    np.testing.assert_allclose(second, -jax.vmap(jax.grad(theory.order_parameter))(p), atol=1000 * tolerance)


def test_a_failed_lane_leaves_a_shared_gradient_intact():
    def total(scale, p):
        weights = jax.vmap(lambda p: (1 - p) * LAWS[0] + p * LAWS[1] * scale)(p)
        return jnp.nansum(jax.vmap(lambda w: theory.fit_code(w, 2).loss)(weights))

    value, gradient = jax.jit(jax.value_and_grad(total))(1.0, jnp.array([0.45, -1]))
    frame = theory.three_feature_frame(0.45)
    assert value == pytest.approx(frame.loss)
    assert gradient == pytest.approx(0.45 * (frame.g12 + frame.g13))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"weights\[0, 2\] = -0.5 is negative"):
        theory.fit_code(-LAWS[0], 2)
    with pytest.raises(ValueError, match="dim must be an integer of at least 1"):
        theory.fit_code(LAWS[0], 0)
    with pytest.raises(ValueError, match="policy must sum to 1"):
        theory.fitting_weights(LAWS, [0.5, 0.6])
