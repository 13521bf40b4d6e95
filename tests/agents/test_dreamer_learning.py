import jax
import jax.numpy as jnp
import pytest

import scst_jax as scst
from scst_jax import agents, envs
from scst_jax.agents.dreamer import Objective

pytestmark = pytest.mark.slow

SMALL = {"batch_size": 8, "batch_length": 16, "warmup_updates": 100, "buffer_size": 50_000}


class Recall(envs.Env):
    """A sign shows at the first step alone, and the third action must repeat it. Guessing earns 0."""

    action_space = envs.Discrete(2)
    horizon = 3

    def reset(self, key):
        state = jnp.float32([jax.random.rademacher(key, ()), 0])
        return state, state

    def step(self, key, state, action):
        sign, time = state[0], state[1] + 1
        over = time == self.horizon
        return jnp.float32([sign, time]), jnp.float32([0, time]), over * sign * (2 * action - 1), over, False


def test_it_balances_cartpole():
    dreamer = agents.DreamerV3(
        "gymnax/CartPole-v1", network="size1m", num_envs=4, train_ratio=16, learning_rate=4e-4, **SMALL
    )
    returns = scst.train(dreamer, 3, steps=24_000, evaluations=6, progress=False).metrics["eval_return"]
    print(returns.to_pandas())
    assert returns.median("seed").max() >= 400


def test_it_solves_a_task_that_needs_memory():
    dreamer = agents.DreamerV3(
        Recall(),
        network="tiny",
        objective=Objective(horizon=8),
        train_ratio=32,
        learning_rate=1e-3,
        eval_episodes=400,
        **SMALL,
    )
    returns = scst.train(dreamer, 3, steps=12_000, evaluations=4, progress=False).metrics["eval_return"]
    print(returns.to_pandas())
    assert returns.isel(step=-1).median() > 0.8
