import jax
import jax.numpy as jnp
import optax
import pytest

import scst_jax as scst
from scst_jax import agents, envs
from scst_jax.agents.dreamer import SIZES, Objective

pytestmark = pytest.mark.slow

SMALL = {"batch_length": 16, "warmup_updates": 100, "buffer_size": 50_000}


class Recall(envs.Env):
    """One of 8 symbols shows at the start, and the fifth action must name it. Guessing earns 1/8.

    It shows again once the episode is over.
    """

    action_space = envs.Discrete(8)
    horizon = 5

    def reset(self, key):
        state = jax.random.randint(key, (), 0, 8), 0
        return state, self.observe(*state)

    def step(self, key, state, action):
        symbol, time = state[0], state[1] + 1
        over = time == self.horizon
        return (symbol, time), self.observe(symbol, time), over & (action == symbol), over, False

    def observe(self, symbol, time):
        return jnp.append(3 * jax.nn.one_hot(symbol, 8) * (time % self.horizon == 0), time)


def medians(dreamer, steps):
    returns = scst.train(dreamer, 3, steps=steps, evaluations=4, progress=False).metrics["eval_return"]
    print(returns.to_pandas())
    return returns.median("seed")


def test_it_reaches_400_on_cartpole():
    """It does not hold that return reliably: see docs/dreamer.md."""
    dreamer = agents.DreamerV3(
        "gymnax/CartPole-v1",
        network=SIZES["tiny"].replace(variables=16, classes=4),
        objective=Objective(horizon=8, representation_coef=0.003, free_nats=0.1),
        num_envs=16,
        train_ratio=8,
        learning_rate=optax.cosine_decay_schedule(6e-4, 6_000, alpha=0.02),
        eval_episodes=50,
        **SMALL | {"buffer_size": 192_000},
    )
    assert medians(dreamer, 192_000).max() >= 400


def test_it_solves_a_task_that_needs_memory():
    dreamer = agents.DreamerV3(
        Recall(),
        network="tiny",
        objective=Objective(horizon=8, entropy_coef=0.05),
        batch_size=8,
        train_ratio=32,
        learning_rate=1e-3,
        eval_episodes=400,
        **SMALL,
    )
    assert medians(dreamer, 16_000)[-1] > 0.8
