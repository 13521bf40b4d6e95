import jax
import numpy as np
import pytest

from scst_jax import theory

SAMPLES = 400_000
LAWS = theory.three_feature_task().laws
S_CODE = np.array([[1.0, 1, 0], [0, 0, 1]])


def squared_errors(rng, masks, code, control, noise_variance):
    values = rng.normal(size=masks.shape) * masks
    hidden = values @ code.T + rng.normal(size=(len(masks), len(code))) * noise_variance**0.5
    return np.sum(masks * (control(hidden) - values) ** 2, axis=1)


def assert_is_mean(value, samples):
    assert abs(value - samples.mean()) < 4 * samples.std() / len(samples) ** 0.5


@pytest.mark.parametrize("tied", [True, False])
def test_losses_match_sampling_with_any_number_of_active_features(rng, tied):
    code, controller = rng.normal(size=(2, 3, 5)) / 2
    masks = rng.random((SAMPLES, 5)) < rng.random((SAMPLES, 1))
    recorded = masks, np.zeros(SAMPLES, int)
    laws, frequencies = theory.estimate_laws(*recorded), theory.estimate_frequencies(*recorded)
    loss = theory.action_losses(code, laws, 0.3, None if tied else controller, frequencies)
    assert_is_mean(
        loss[0], squared_errors(rng, masks, code, lambda h: h @ (code if tied else controller), 0.3)
    )


def test_baseline_is_the_loss_of_the_orthogonal_reference_of_appendix_c1(rng):
    code, controller = np.asarray(theory.unit_columns(rng.normal(size=(2, 3)))), rng.normal(size=(2, 3))
    gains = np.sum(code * controller, axis=0)
    reference = np.vstack([np.diag(gains), np.sqrt(np.sum(controller**2, axis=0) - gains**2)])
    separated = theory.action_losses(np.eye(4, 3), LAWS, 0.2, reference)
    np.testing.assert_allclose(theory.decompose(code, LAWS, 0.2, controller).baseline, separated)


def test_worked_example_of_appendix_d1(dtype):
    parts = theory.decompose(S_CODE.astype(dtype), LAWS.astype(dtype))
    assert parts.total.dtype == dtype
    assert parts.total.tolist() == theory.interference(S_CODE, LAWS).tolist() == [0, 1]
    assert parts.pairs[1, 0, 1] == 1


def test_optimal_controller_is_stationary(rng):
    code, weights = rng.normal(size=(3, 5)), theory.odd_cycle(5).laws[0]
    controller = theory.optimal_controller(code, weights, 0.2)
    gradient = jax.grad(lambda w: theory.action_losses(code, weights[None], 0.2, w)[0])(controller)
    np.testing.assert_allclose(gradient, 0, atol=1e-12)


def test_bayes_control_beats_linear_control_by_the_gap_of_table_13(rng):
    weights = theory.fitting_weights(LAWS, [0.9, 0.1])
    errors = [
        squared_errors(
            rng,
            np.tile(masks, (SAMPLES, 1)),
            S_CODE,
            lambda h: theory.bayes_control(S_CODE, weights, 0.09, h),
            0.09,
        )
        for masks in ([[1, 0, 1], [0, 1, 1]], [[1, 1, 0], [1, 0, 1]])
    ]
    assert 0.5 - errors[1].mean() + errors[0].mean() == pytest.approx(-0.0950, abs=0.005)
    linear = theory.action_losses(S_CODE, LAWS, 0.09, theory.optimal_controller(S_CODE, weights, 0.09))
    assert 0.5 - linear[1] + linear[0] == pytest.approx(-0.2134, abs=0.002)


@pytest.mark.parametrize("isometric", [True, False])
def test_proposition_10_matches_sampling_through_a_nuisance(rng, isometric):
    sizes = [2, 1, 2]
    blocks = [rng.normal(size=(3, size)) for size in sizes]
    code = np.hstack([np.linalg.qr(block)[0] if isometric else block for block in blocks])
    embedding, nuisance = rng.normal(size=(9, 5)), rng.normal(size=(9, 3))
    encoder = np.asarray(theory.block_encoder(code, embedding, nuisance))
    masks = np.tile(np.repeat([[1, 0, 1], [0, 1, 1]], sizes, axis=1), (SAMPLES, 1))
    values = rng.normal(size=masks.shape) * masks
    observed = values @ embedding.T + 10 * rng.normal(size=(len(masks), 3)) @ nuisance.T
    control = (observed @ encoder.T + 0.5 * rng.normal(size=(len(masks), 3))) @ code
    assert_is_mean(
        theory.block_losses(code, sizes, LAWS, 0.25)[0], np.sum(masks * (control - values) ** 2, axis=1)
    )


def test_a_nuisance_that_hides_a_feature_is_refused():
    hidden = S_CODE, np.eye(4, 3), np.eye(4, 1)
    with pytest.raises(ValueError, match="Equation 14"):
        theory.block_encoder(*hidden)
    assert np.isnan(jax.jit(theory.block_encoder)(*hidden)).all()


def test_frequencies_are_not_guessed_when_more_than_a_pair_can_be_active():
    laws = 1 - np.eye(3)[None]  # all three features, always
    assert theory.action_losses(np.eye(3), laws, 0.1, frequencies=[[1, 1, 1]])[0] == pytest.approx(0.3)
    for guess in (
        lambda: theory.action_losses(np.eye(3), laws, 0.1),
        lambda: theory.optimal_controller(S_CODE, laws[0], 0.1),
        lambda: theory.block_losses(S_CODE, [1, 1, 1], laws),
    ):
        with pytest.raises(ValueError, match=r"sum to 3, .* pass frequencies"):
            guess()


def test_a_code_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="one column per feature"):
        theory.action_losses(S_CODE.T, LAWS)
