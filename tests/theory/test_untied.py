import jax
import numpy as np
import pytest

from scst_jax import theory

GRID = np.linspace(0, 1, 51)


def branch_losses(first, second, p, noise):
    """(D_S, D_E) with the controller found by matrix inversion, as in Equation 29."""
    angles = np.stack([first, second, 0 * first], axis=-1)
    lines = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    laws = np.array([[[0, 0, 1], [0, 0, 1], [1, 1, 0]], [[0, 1, 1], [1, 0, 0], [1, 0, 0]]]) / 2
    law = (1 - p) * laws[0] + p * laws[1]
    present = law / law.sum(axis=1, keepdims=True) + np.eye(3)
    moments = np.einsum("ij,...jd,...je->...ide", present, lines, lines) + noise * np.eye(2)
    controller = np.linalg.solve(moments, lines[..., None])[..., 0]
    errors = (controller @ lines.swapaxes(-1, -2) - np.eye(3)) ** 2
    alone = np.einsum("...ii->...i", errors) + noise * np.sum(controller**2, axis=-1)
    return np.einsum("...ij,aij->...a", errors, laws) + alone @ laws.sum(axis=-1).T


@pytest.mark.parametrize("noise", [0.01, 0.2, 5])
@pytest.mark.parametrize("p", [0.15, 0.42, 0.48, 0.55])
def test_optimum_matches_a_search_over_angles(search_angles, p, noise):
    best = search_angles(lambda x, y: branch_losses(x, y, p, noise) @ [1 - p, p])
    losses = branch_losses(*best, p, noise)
    for dtype in (np.float32, np.float64):
        optimum = theory.untied_optimum(dtype(p), dtype(noise))
        assert optimum.loss.dtype == dtype
        assert optimum.loss == pytest.approx(losses @ [1 - p, p], abs=1e-6 if dtype == np.float32 else 1e-10)
        assert optimum.order_parameter == pytest.approx(losses[1] - losses[0], abs=1e-5)


def curve(noise, dtype=np.float64):
    """The order parameter on `GRID`. One point at a time, to share the compilation of the test above."""
    return np.array([theory.untied_order_parameter(dtype(p), dtype(noise)) for p in GRID])


@pytest.mark.parametrize("noise", [0.05, 0.2, 1, 20, 1000])
def test_lemma_19_and_a_monotone_odd_curve_between_the_ends(noise, dtype, tolerance):
    scaled = curve(noise, dtype) * (1 + noise) ** 2
    np.testing.assert_allclose(scaled[0], 1, atol=tolerance)
    np.testing.assert_allclose(scaled, -scaled[::-1], atol=2 * tolerance)
    assert (np.diff(scaled) < tolerance).all()


def test_proposition_20_large_noise_has_one_separator_and_recovers_the_tied_curve():
    (crossing,) = np.flatnonzero(np.diff(curve(20) > 1 / (8 * 20**2)))
    assert 0.4 <= GRID[crossing] < 0.5
    np.testing.assert_allclose(curve(1e5) * 1e10, theory.order_parameter(GRID), atol=1e-4)


@pytest.mark.slow
def test_derivatives_match_finite_differences(slope):
    point, direction = np.array([0.48, 0.3]), np.array([1, 0.5])

    def value(step):
        return theory.untied_order_parameter(*(point + step * direction))

    derivatives = jax.jit(jax.value_and_grad(lambda step: jax.jvp(value, (step,), (1.0,))[1]))
    for step in (0.0, -0.25):  # central phase, then collision
        first, second = map(float, derivatives(step))
        assert first == pytest.approx(slope(value, step), abs=1e-7)
        assert second == pytest.approx(slope(lambda step: derivatives(step)[0], step), abs=1e-5)
    for end, inside in [(-0.48, -0.48 + 1e-9), (0.52, 0.52 - 1e-9)]:  # p = 0 and 1
        np.testing.assert_allclose(derivatives(end), derivatives(inside), atol=1e-6, equal_nan=False)


def test_zero_noise_is_refused():
    with pytest.raises(ValueError, match="noise_variance must be finite and above 0"):
        theory.untied_order_parameter(0.3, 0)
