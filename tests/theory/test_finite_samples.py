import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scst_jax.theory.frame_fits import Descent, fit_angles, fit_columns
from scst_jax.theory.pair_episodes import Episodes

WEIGHTS = np.array([[0.2, 1, 0.8], [0.47, 0.9, 0.55], [0.8, 1.1, 0.2]])


def overlaps(code):
    return jnp.square(code.T @ code)[[0, 0, 1], [1, 2, 2]]


def lines(angles):
    angles = jnp.append(angles, 0)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def test_three_weights_give_the_loss_and_gradient_of_raw_episodes():
    episodes, angles = Episodes.draw(jax.random.key(0), (200,)), jnp.array([0.4, 2.0])
    raw = jax.jit(jax.value_and_grad(lambda x: episodes.rollout_loss(lines(x), 0.3)))(angles)
    reduced = jax.jit(jax.value_and_grad(lambda x: episodes.pair_weights(0.3) @ overlaps(lines(x))))(angles)
    np.testing.assert_allclose(np.hstack(raw), np.hstack(reduced), atol=1e-14)


def test_the_weights_average_to_those_of_the_population():
    weights = jax.jit(lambda key: Episodes.draw(key, (400_000,)).pair_weights(0.3))(jax.random.key(0))
    np.testing.assert_allclose(weights, [0.3, 1, 0.7], atol=0.011)  # four standard errors


def test_descent_on_angles_finds_what_a_grid_search_does(search_angles, rng):
    codes = fit_angles(WEIGHTS.T, rng.uniform(0, np.pi, (2, 3)), Descent())
    for run, (a, b, c) in enumerate(WEIGHTS):
        best = search_angles(
            lambda x, y, a=a, b=b, c=c: a * np.cos(x - y) ** 2 + b * np.cos(x) ** 2 + c * np.cos(y) ** 2
        )
        np.testing.assert_allclose(overlaps(codes[..., run]), overlaps(lines(best)), atol=1e-6)


def test_a_step_follows_the_gradient_and_a_settled_run_stays():
    angles = np.array([[0.4, 1.5], [2.0, 1.5]])
    codes = fit_angles(WEIGHTS[[0, 0]].T, angles, Descent(steps=1, rate=0.1, tolerance=0.3))
    slope = jax.grad(lambda x: WEIGHTS[0] @ overlaps(lines(x)))(angles[:, 0])
    np.testing.assert_allclose(codes[..., 0], lines(angles[:, 0] - 0.1 * slope), atol=1e-14)
    np.testing.assert_allclose(codes[..., 1], lines(angles[:, 1]), atol=1e-14)


@pytest.mark.parametrize("dim", [2, 3])
def test_descent_on_columns_finds_what_scipy_does(dim, local_optima, rng):
    codes = fit_columns(WEIGHTS.T, rng.normal(size=(dim, 3, 3)), Descent())
    for run, (a, b, c) in enumerate(WEIGHTS):
        best = local_optima(np.array([[0, a, b], [0, 0, c], [0, 0, 0]]), dim, starts=2)[0]
        np.testing.assert_allclose(np.square(codes[..., run].T @ codes[..., run]), best, atol=1e-6)
