import jax
import numpy as np
import pytest

from scst_jax import envs
from scst_jax.envs.features import E, S

EPISODES = 40_000
ENV = envs.TwoStep(delta=0.2, noise=0.4)


@jax.jit
def play(branch, gain):
    def episode(key):
        state, root = ENV.reset(key)
        entered = ENV.step(key, state, envs.RouteAction(branch, np.ones(3)))
        control = gain * entered.observation["senses"][:3]
        return root, entered, ENV.step(key, entered.state, envs.RouteAction(1 - branch, control))

    return jax.vmap(episode)(jax.random.split(jax.random.key(0), EPISODES))


@pytest.mark.parametrize(("branch", "shares"), [(S, [0.5, 0.5, 1]), (E, [1, 0.5, 0.5])])
def test_a_branch_activates_its_own_pairs(branch, shares):
    root, entered, last = play(branch, 0.0)
    assert (entered.state.active.sum(-1) == 2).all()
    np.testing.assert_allclose(entered.state.active.mean(0), shares, atol=0.01)
    variances = [*(np.array(shares) + 0.4**2), 1, 1, 1, 1, 1]
    np.testing.assert_allclose(np.cov(entered.observation["senses"].T), np.diag(variances), atol=0.04)
    assert root["routing"].all()
    assert not any(x.any() for x in (root["senses"], entered.reward, entered.terminated))
    assert last.terminated.all()


@pytest.mark.parametrize("branch", [S, E])
@pytest.mark.parametrize("gain", [0.0, 0.7, 1.0])
def test_a_linear_controller_earns_its_exact_return(branch, gain):
    reward = np.asarray(play(branch, gain)[2].reward, float)
    expected = 0.2 * (branch == E) - 2 * ((1 - gain) ** 2 + (0.4 * gain) ** 2)
    assert reward.mean() == pytest.approx(expected, abs=4 * reward.std() / EPISODES**0.5)
