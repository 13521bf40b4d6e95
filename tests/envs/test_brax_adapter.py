import sys

import jax
import numpy as np
import pytest

import scst_jax as scst
from scst_jax import ConfigError, agents, envs
from scst_jax.envs import brax_adapter
from scst_jax.envs.checks import check_shapes
from scst_jax.runner.descriptions import describe, rebuild

KEY = jax.random.key(0)


def test_a_missing_extra_is_named_and_a_typo_needs_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "brax.envs", None)
    monkeypatch.setattr(brax_adapter, "_built", brax_adapter._built.__wrapped__)
    with pytest.raises(ConfigError, match=r"pip install '\.\[brax\]'"):
        envs.make("brax/ant")
    with pytest.raises(ConfigError, match="Did you mean 'brax/halfcheetah'"):
        envs.make("brax/half_cheetah")


@pytest.fixture
def brax():
    return pytest.importorskip("brax.envs")


@pytest.mark.slow
def test_the_names_are_braxs_own(brax):
    assert set(brax_adapter.BRAX_NAMES) == {
        f"brax/{name}" for name in brax._envs.keys() - {"fast", "swimmer"}
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", brax_adapter.BRAX_NAMES)
def test_every_environment_keeps_the_contract(name, brax):
    check_shapes(envs.make(name))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Brax System")
def test_episodes_equal_braxs_and_a_fall_is_told_from_the_time_limit(brax):
    env = envs.make("brax/inverted_pendulum", horizon=8)
    reference = brax.create("inverted_pendulum", episode_length=8, auto_reset=False)
    their_reset, their_step, endings = jax.jit(reference.reset), jax.jit(reference.step), []
    for push in (0, 1):
        (state, observation), theirs = env.reset(KEY), their_reset(KEY)
        np.testing.assert_allclose(observation, theirs.obs, atol=1e-6)
        while not theirs.done:
            action = np.full(1, push, np.float32)
            state, observation, reward, terminated, truncated = env.step(KEY, state, action)
            theirs = their_step(theirs, action)
            np.testing.assert_allclose(observation, theirs.obs, atol=1e-5)
            assert (reward, terminated | truncated) == (theirs.reward, theirs.done)
        endings.append((terminated.item(), truncated.item()))
    assert endings == [(False, True), (True, False)]
    assert abs(observation[1]) > 0.2  # The fallen pole, and no new start.


@pytest.mark.slow
def test_every_restart_is_fresh(brax):
    batch = envs.AutoReset(envs.make("brax/inverted_pendulum", horizon=1), 1)

    def advance(episodes, draws):
        episodes = batch.step(episodes, np.zeros((1, 1), np.float32), draws)[0]
        return episodes, episodes.observation[0]

    starts = jax.jit(lambda: jax.lax.scan(advance, batch.reset(KEY), batch.draw(KEY, 100))[1])()
    assert len(np.unique(starts, axis=0)) == 100


@pytest.mark.slow
def test_settings_reach_the_constructor_and_survive_storage(brax):
    env = envs.make("brax/hopper", backend="spring", healthy_z_range=[0.5, 2.0], horizon=50)
    assert (env._env.backend, env._env._healthy_z_range, env.horizon) == ("spring", (0.5, 2.0), 50)
    assert rebuild(describe(env)) == env


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"healthy_rewards": 1}, "Did you mean 'healthy_reward'"),
        ({"backend": "bullet"}, "backend is 'bullet'"),
        ({"horizon": 0}, "horizon is 0"),
    ],
)
def test_bad_settings_are_refused(settings, message, brax):
    with pytest.raises(ConfigError, match=message):
        envs.make("brax/hopper", **settings)


@pytest.mark.slow
def test_ppo_learns_to_balance_the_pendulum(brax):
    ppo = agents.PPO(envs.make("brax/inverted_pendulum", horizon=100), eval_episodes=4)
    run = scst.train(ppo, 1, steps=65_536, evaluations=1, progress=False)
    assert run.metrics["eval_return"].isel(step=-1).item() > 80
