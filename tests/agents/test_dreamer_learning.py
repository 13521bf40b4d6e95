import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Slide, assert_identical, small_dreamer

import scst_jax as scst
from scst_jax import agents, envs
from scst_jax.agents.dreamer import Objective

pytestmark = pytest.mark.slow


class Recall(envs.Env):
    """A sign shows at the first step alone, and the fifth action must repeat it. Guessing earns 0."""

    action_space = envs.Discrete(2)
    horizon = 5

    def reset(self, key):
        state = jnp.float32([jax.random.rademacher(key, ()), 0])
        return state, state

    def step(self, key, state, action):
        sign, time = state[0], state[1] + 1
        return (
            jnp.float32([sign, time]),
            jnp.float32([0, time]),
            (time == 5) * sign * (2 * action - 1),
            time == 5,
            False,
        )


def tiny(env, **fields):
    sizes = {"network": "tiny", "batch_size": 8, "batch_length": 16, "objective": Objective(horizon=8)}
    return agents.DreamerV3(env, learning_rate=1e-3, warmup_updates=100, buffer_size=50_000, **sizes | fields)


def test_it_solves_a_task_that_needs_memory():
    run = scst.train(
        tiny(Recall(), train_ratio=32, eval_episodes=200), 3, steps=6_000, evaluations=1, progress=False
    )
    assert (run.metrics["eval_return"] > 0.9).all()


@pytest.mark.cpu
def test_protection_with_no_mixing_equals_uniform_fitting_bit_for_bit():
    options = {"steps": 30, "evaluations": 1, "progress": False}
    uniform = scst.train(small_dreamer(Slide()), **options).sel(seed=0).state
    protected = small_dreamer(Slide(), interventions=[agents.ProtectedFitting("phase")])
    swept = scst.train(protected, sweep={"interventions.0.mixing": [0.0, 0.25]}, **options).sel(seed=0).state
    assert_identical(jax.tree.map(lambda x: x[0], swept.model), uniform.model)
    assert not jax.tree.all(jax.tree.map(lambda x: np.array_equal(*x), swept.params))
