"""The learners at their default settings, on tasks whose values and best actions are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Memory

import scst_jax as scst
from scst_jax import agents, envs

CUES = np.array([[1.0, 0], [-1, 0]], np.float32)


class Probe(envs.Env):
    """Shows a random sign and the time. The last step pays `base + cued * sign + matched * score`."""

    base: float = 0.0
    cued: float = 0.0
    matched: float = 0.0
    length: float = 1.0
    visible: float = 1.0
    """Whether the sign still shows after the first step."""

    action_space = envs.Discrete(2)

    def reset(self, key):
        state = jnp.float32([jax.random.rademacher(key, ()), 0])
        return state, state

    def step(self, key, state, action):
        sign, time = state[0], state[1] + 1
        last = time >= self.length
        reward = last * (self.base + self.cued * sign + self.matched * self.score(sign, action))
        return jnp.float32([sign, time]), jnp.float32([self.visible * sign, time]), reward, last, False

    def score(self, sign, action):
        return sign * (2 * action - 1)


class Aim(Probe):
    action_space = envs.Box(1)

    def score(self, sign, action):
        return -((action[0] - sign / 2) ** 2)


class Endless(envs.Env):
    """A reward of 1 for ever, cut every five steps."""

    action_space = envs.Discrete(2)

    def reset(self, key):
        return 0, jnp.ones(2)

    def step(self, key, time, action):
        return time + 1, jnp.ones(2), 1.0, False, time >= 4


def trained(env, steps=61_440, **fields):
    return scst.train(agents.PPO(env, discount=0.9, **fields), 2, steps=steps, progress=False)


def on_cues(ppo, state, key):
    distribution, value = ppo.policy(state, CUES)[1]
    return {"value": value, "action": distribution.draw(0, "greedy")}


@pytest.mark.parametrize(
    ("env", "values"),
    [
        (Probe(base=1), [1, 1]),
        (Probe(cued=1), [1, -1]),
        (Probe(cued=1, length=2), [0.9, -0.9]),
        (Probe(matched=1), [1, 1]),
    ],
    ids=["constant", "observed", "discounted", "chosen"],
)
def test_it_learns_a_probes_values(env, values):
    found = trained(env).measure(on_cues)
    np.testing.assert_allclose(found["value"], [values] * 2, atol=0.05)
    if env.matched:
        np.testing.assert_array_equal(found["action"], [[1, 0]] * 2)


def test_it_learns_the_value_beyond_a_time_limit():
    run = trained(Endless(), steps=204_800)
    values = run.measure(lambda ppo, state, _: ppo.policy(state, np.ones((1, 2)))[1].value)["value"]
    np.testing.assert_allclose(values, 1 / (1 - 0.9), atol=0.1)


def test_it_learns_the_best_continuous_action():
    found = trained(Aim(matched=1)).measure(on_cues)
    np.testing.assert_allclose(found["action"].squeeze(), [[0.5, -0.5]] * 2, atol=0.1)


@pytest.mark.slow
def test_memory_carries_a_cue_to_the_last_step():
    env = Probe(matched=1, length=4, visible=0)
    run = trained(env, network=Memory(), sequence_length=8, learning_rate=3e-3)
    assert (run.metrics["train_return"].isel(step=-1) > 0.95).all()


@pytest.mark.slow
def test_it_solves_cartpole():
    run = scst.train(agents.PPO(envs.make("gymnax/CartPole-v1")), 16, steps=524_288, progress=False)
    assert run.metrics["eval_return"].isel(step=-1).median() >= 475


@pytest.mark.slow
def test_sac_swings_up_the_cartpole():
    sac = agents.SAC("dmc/cartpole-swingup", buffer_size=50_000)
    run = scst.train(sac, 4, steps=50_000, evaluations=1, progress=False)
    assert run.metrics["eval_return"].median() >= 800


@pytest.mark.slow
def test_the_small_tdmpc2_swings_up_the_cartpole_within_that_budget():
    tdmpc2 = agents.TDMPC2.small("dmc/cartpole-swingup", buffer_size=50_000)
    run = scst.train(tdmpc2, 2, steps=50_000, evaluations=5, progress=False)
    assert (run.metrics["eval_return"].max("step") >= 750).all()
