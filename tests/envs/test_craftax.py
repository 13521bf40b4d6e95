"""Craftax takes a minute to prepare its textures, and long to compile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scst_jax import envs
from scst_jax.envs.craftax_adapter import ACHIEVEMENTS

pytestmark = [pytest.mark.slow, pytest.mark.unoptimized]

KEY, DOWN = jax.random.key(0), 4


@pytest.fixture(scope="module")
def started():
    env = envs.make("craftax/classic-pixels", horizon=2)
    return env, *env.reset(KEY)


def test_pixels_are_craftaxs_as_bytes_and_achievements_keep_their_names(started):
    from craftax.craftax_classic.constants import Achievement
    from craftax.craftax_classic.envs.craftax_pixels_env import CraftaxClassicPixelsEnvNoAutoReset

    _, state, pixels = started
    assert (pixels.shape, pixels.dtype) == ((64, 64, 3), np.uint8)
    theirs = jax.jit(CraftaxClassicPixelsEnvNoAutoReset().get_obs)(state)
    np.testing.assert_allclose(pixels[:63, :63] / 255, theirs, atol=0.51 / 255)
    assert list(ACHIEVEMENTS) == [
        each.name.lower() for each in sorted(Achievement, key=lambda each: each.value)
    ]


def test_lava_terminates_and_the_time_limit_truncates(started):
    from craftax.craftax_classic.constants import BlockType

    env, state, _ = started
    below = tuple(state.player_position + jnp.array([1, 0]))
    burnt = env.step(KEY, state.replace(map=state.map.at[below].set(BlockType.LAVA.value)), DOWN)
    assert (burnt.terminated, burnt.truncated, burnt.reward) == (True, False, pytest.approx(-0.9))
    waited = env.step(KEY, env.step(KEY, state, 0).state, 0)
    assert (waited.terminated, waited.truncated) == (False, True)


@pytest.mark.parametrize(
    ("held", "tier"),
    [
        ({"iron": 3}, 0),
        ({"wood_sword": 1}, 1),
        ({"wood_sword": 2, "stone_pickaxe": 1}, 2),
        ({"iron_sword": 1}, 3),
    ],
)
def test_the_tier_is_the_best_tool_held(started, held, tier):
    env, state, _ = started
    assert env.info(state.replace(inventory=state.inventory.replace(**held)))["tier"] == tier


def test_the_symbolic_game_keeps_the_contract():
    envs.checks.check_shapes(envs.make("craftax/classic-symbolic"))
