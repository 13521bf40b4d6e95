import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Corridor

from scst_jax import envs
from scst_jax.envs.batch import SMALL_START_BYTES


class Heavy(Corridor):
    """Its starts are too large to draw ahead."""

    def observe(self, state):
        return super().observe(state) | {"ballast": jnp.zeros(SMALL_START_BYTES)}


@pytest.mark.parametrize("env", [Corridor(limit=2), Heavy(limit=2)], ids=["drawn ahead", "drawn on demand"])
def test_each_episode_starts_afresh_and_its_last_observation_is_kept(env):
    copies = envs.AutoReset(env, 3)

    def advance(episodes, draws):
        following, ended, step = copies.step(episodes, jnp.ones(3, jnp.int32), draws)
        return following, (episodes.state["place"], step.observation["place"][:, 0], ended, step.truncated)

    _, (before, seen, ended, truncated) = jax.jit(
        lambda a, b: jax.lax.scan(advance, copies.reset(a), copies.draw(b, 200))
    )(jax.random.key(0), jax.random.key(1))
    assert len(np.unique(before[::2])) == 300
    assert before[::2].max() < 1
    np.testing.assert_allclose(seen, (before + 1) / env.length, rtol=1e-6)
    np.testing.assert_array_equal(truncated[:, 0], np.arange(200) % 2)
    np.testing.assert_allclose(ended.total_reward[1::2], -0.2)
    np.testing.assert_array_equal(ended.length[1::2], 2)
