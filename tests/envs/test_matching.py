import itertools

import jax
import numpy as np
import pytest
import scipy.stats

from scst_jax import ConfigError, envs
from scst_jax.envs.features import E, S

KEYS = jax.random.split(jax.random.key(0), 40_000)


@pytest.mark.parametrize(
    ("branch", "couples"), [(S, [(0, 1), (2, 3), (4, 5)]), (E, [(1, 2), (3, 4), (0, 5)])]
)
def test_a_branch_draws_uniformly_the_pairs_outside_its_matching(branch, couples):
    env, action = envs.Matching(6), envs.RouteAction(branch, np.zeros(6))
    entered = jax.vmap(lambda key: env.step(key, env.reset(key)[0], action))(KEYS)
    active = np.asarray(entered.state.active, int)
    assert (active.sum(1) == 2).all()
    counts = {pair: (active.T @ active)[pair] for pair in itertools.combinations(range(6), 2)}
    assert [counts.pop(pair) for pair in couples] == [0, 0, 0]
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 1e-3
    np.testing.assert_allclose(entered.observation["senses"].var(0), [1 / 3 + 0.09] * 6 + [1] * 3, atol=0.03)
    rewards = jax.vmap(lambda key, state: env.step(key, state, action).reward)(KEYS, entered.state)
    np.testing.assert_allclose(rewards, branch / 4 - (entered.state.target**2).sum(1), atol=1e-5)


def test_an_odd_feature_count_is_refused():
    with pytest.raises(ConfigError, match=r"features is 7.*even"):
        envs.check(envs.make("matching", features=7))
