import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scst_jax.agents import ControllerProbe, ProbeTask, measure_controllers
from scst_jax.agents.controller_probe import CONTROLLERS, least_squares, loss_and_gradient, predict
from scst_jax.envs.config import ConfigError, validate

pytestmark = pytest.mark.unoptimized

KEY = jax.random.key(0)
SMALL = ControllerProbe(width=16, samples=8_192, batch_size=128, minibatches=1_500, learning_rate=0.01)


def test_the_network_has_the_papers_number_of_parameters():
    for code, count in ((ProbeTask().code, 4_547), (((1.0, 0, 0), (0, 1.0, 0), (0, 0, 1.0)), 4_611)):
        network = jax.eval_shape(ControllerProbe(task=ProbeTask(code)).init, KEY).network
        assert sum(leaf.size for leaf in jax.tree.leaves(network)) == count


def test_the_written_out_gradient_is_that_of_automatic_differentiation():
    rng = np.random.default_rng(0)
    hidden, targets, active = rng.normal(size=(40, 2)), rng.normal(size=(40, 3)), rng.random((40, 3)) < 0.6

    def loss(network):
        return jnp.sum(active * (predict(network, hidden) - targets) ** 2) / 40

    network = jax.jit(SMALL.init)(KEY).network
    ours = jax.jit(loss_and_gradient)(network, hidden.T, targets.T, active.T)
    expected = jax.jit(jax.value_and_grad(loss))(network)
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)


def test_fitting_data_follows_the_exposure_and_least_squares_matches_numpy():
    code = jnp.array(SMALL.task.code)

    @jax.jit
    def fit(key):
        data = SMALL.fitting_data(SMALL.init(key))
        return data.hidden(code), data.inputs(3), data.active(3) > 0, least_squares(data, code)

    hidden, targets, active, weights = map(np.asarray, fit(KEY))
    np.testing.assert_allclose((~active).mean(axis=0), [0.45, 0.5, 0.05], atol=0.02)  # pairs 23, 13 and 12
    for feature, rows in enumerate(active.T):
        expected = np.linalg.lstsq(hidden[rows], targets[rows, feature])[0]
        np.testing.assert_allclose(weights[:, feature], expected, atol=1e-4)


def test_a_trained_network_lies_between_the_best_linear_controller_and_bayes():
    probe = SMALL.replace(final_from=1_000, final_learning_rate=1e-3)

    @jax.jit
    def train(key):
        state, _ = probe.update(probe.init(key), jnp.int32(0))
        return measure_controllers(probe, state, jax.random.key(1))["error"]

    errors = dict(zip(CONTROLLERS, np.asarray(train(KEY)), strict=True))
    # Equation 5: E's merged pair costs 1 on average, and the noise costs 2 sigma^2 on either branch.
    np.testing.assert_allclose(errors["tied"], [0.02, 1.02], rtol=0.04)
    risk = {name: error @ [0.9, 0.1] for name, error in errors.items()}
    assert risk["Bayes"] < risk["MLP"] < risk["population linear"] - 0.01 < risk["tied"] - 0.015
    assert risk["OLS"] == pytest.approx(risk["population linear"], abs=0.001)


def test_a_code_needs_a_column_for_each_feature():
    with pytest.raises(ConfigError, match="rows of 3 numbers"):
        validate(ControllerProbe(task=ProbeTask(code=((1.0, 0.0),))))
