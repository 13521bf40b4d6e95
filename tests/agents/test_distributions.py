import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from scst_jax import ConfigError, envs
from scst_jax.agents import Categorical, Gaussian, RouteThenControl
from scst_jax.agents.distributions import as_distribution, draw_noise

LOGITS = jnp.array([0.5, -1.0, -jnp.inf, 2.0])
MEAN, LOG_STD = jnp.array([1.0, -2.0]), jnp.array([-0.5, 0.3])


def test_categorical_matches_scipy_and_respects_a_mask():
    ours, probs = Categorical(LOGITS), scipy.special.softmax(LOGITS)
    np.testing.assert_allclose(jnp.exp(ours.log_prob(jnp.arange(4))), probs, rtol=1e-6)
    assert ours.entropy() == pytest.approx(scipy.stats.entropy(probs))
    assert np.isfinite(jax.grad(lambda x: Categorical(x).entropy())(LOGITS)).all()
    counts = np.bincount(ours.draw(draw_noise(envs.Discrete(4), jax.random.key(0), (50_000,))))
    assert counts[2] == 0
    np.testing.assert_allclose(counts / 50_000, probs, atol=0.007)


def test_gaussian_matches_scipy():
    ours, theirs = Gaussian(MEAN, LOG_STD), scipy.stats.multivariate_normal(MEAN, np.exp(2 * LOG_STD))
    samples = ours.draw(draw_noise(envs.Box(2), jax.random.key(0), (50_000,)))
    np.testing.assert_allclose(ours.log_prob(samples), theirs.logpdf(samples), rtol=1e-5)
    np.testing.assert_allclose(np.cov(samples.T), theirs.cov, atol=0.04)
    assert ours.entropy() == pytest.approx(theirs.entropy())
    np.testing.assert_array_equal(ours.draw(samples[0], "mean"), MEAN)


@pytest.mark.parametrize("routing", [True, False])
def test_only_the_part_in_use_counts(routing):
    both = RouteThenControl(Categorical(LOGITS), Gaussian(MEAN, LOG_STD), jnp.bool(routing))
    action = envs.RouteAction(jnp.int32(1), jnp.zeros(2))
    assert both.log_prob(action) == both[not routing].log_prob(action[not routing])
    assert both.entropy() == both[not routing].entropy()


def test_distrax_outputs_are_converted_and_wrong_ones_refused():
    normal, choice = (
        distrax.MultivariateNormalDiag(MEAN[None], jnp.exp(LOG_STD)),
        distrax.Categorical([[0, 1.0]]),
    )
    action = jnp.ones((1, 2))
    assert as_distribution(normal, envs.Box(2), 1).log_prob(action) == pytest.approx(normal.log_prob(action))
    np.testing.assert_allclose(as_distribution(choice, envs.Discrete(2), 1).probs, choice.probs, rtol=1e-6)
    with pytest.raises(ConfigError, match=r"shape \(1, 2\)"):
        as_distribution(choice, envs.Discrete(3), 1)
    with pytest.raises(ConfigError, match="a Gaussian"):
        as_distribution(normal, envs.Discrete(2), 1)
