import gymnasium
import gymnax
import jax
import numpy as np
import pytest
from gymnax.wrappers import FlattenObservationWrapper

from scst_jax import ConfigError, envs
from scst_jax.envs.batch import reset_all, step_all
from scst_jax.envs.checks import random_actions

COUNT = 1_000
KEYS = jax.random.split(jax.random.key(0), COUNT)
LIMITS = {
    "CartPole-v1": {"x": 2.4, "x_dot": 3, "theta": 0.209, "theta_dot": 3},
    "Pendulum-v1": {"theta": np.pi, "theta_dot": 8},
    "Acrobot-v1": {"joint_angle1": np.pi, "joint_angle2": np.pi, "velocity_1": 4, "velocity_2": 8},
}


@pytest.mark.parametrize("name", LIMITS)
def test_forced_steps_match_gymnasium(name):
    env, reference = envs.make(f"gymnax/{name}"), gymnasium.make(name).unwrapped
    limits = np.array(list(LIMITS[name].values()))
    states = np.random.default_rng(0).uniform(-limits, limits, (COUNT, len(limits))).astype(np.float32)
    forced = reset_all(env.reset, KEYS)[0].replace(**dict(zip(LIMITS[name], states.T, strict=True)))
    actions = np.asarray(random_actions(env.action_space, KEYS[0], (COUNT,)))
    ours = jax.tree.map(np.asarray, jax.jit(step_all)(env, KEYS, forced, actions))
    for index, (state, action) in enumerate(zip(states, actions, strict=True)):
        reference.reset()
        reference.state = state.astype(float)
        observation, reward, terminated, *_ = reference.step(action)
        np.testing.assert_allclose(ours.observation[index], observation, atol=2e-5)
        assert ours.reward[index] == pytest.approx(reward, abs=1e-5)
        assert ours.terminated[index] == terminated


@pytest.mark.parametrize("wrap", [lambda env: env, FlattenObservationWrapper], ids=["bare", "wrapped"])
def test_the_time_limit_truncates_and_shows_the_true_observation(wrap):
    source, params = gymnax.make("CartPole-v1")
    env = envs.from_gymnax(wrap(source), params.replace(max_steps_in_episode=1))
    state, before = env.reset(KEYS[0])
    step = env.step(KEYS[1], state, np.int32(1))
    assert step.truncated
    assert not step.terminated
    assert step.observation[0] == pytest.approx(before[0] + 0.02 * before[1])


def test_settings_become_coefficients():
    assert 5.0 in jax.tree.leaves(envs.make("gymnax/CartPole-v1", gravity=5.0))
    with pytest.raises(ConfigError, match="Did you mean 'gravity'"):
        envs.make("gymnax/CartPole-v1", gravty=5.0)


def test_bounds_follow_a_changed_parameter():
    changes = {"params.max_torque": 10.0, "params.max_steps_in_episode": 20_000}
    env = envs.make("gymnax/Pendulum-v1").replace(**changes)
    assert (env.action_space, env.horizon) == (envs.Box(1, -10, 10), 20_000)
    with pytest.raises(ConfigError, match="Did you mean 'max_torque'"):
        env.replace(**{"params.max_torq": 1.0})
