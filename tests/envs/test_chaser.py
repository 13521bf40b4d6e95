import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scst_jax import envs
from scst_jax.envs.config import ConfigError, validate

pytestmark = pytest.mark.unoptimized

SOCIAL = envs.Chaser()
FLAGS = {
    "collision",
    "approach",
    *(f"escape_{kind}" for kind in ("close", "near", "far")),
    *(f"{role}_new_field" for role in ("chaser", "explorer")),
}
BOTH_NEW = "chaser_new_field explorer_new_field"
# Measured on the paper's own arena: places, actions and whether every cell was visited; then places, rewards,
# flags and the ones of the chaser's observation. A place is 10 * row + column.
VECTORS = [
    ((55, 56), (1, 1), False, (55, 57), (1, -1), "collision explorer_new_field", [55, 157]),
    ((55, 56), (1, 3), False, (55, 56), (1, -1), "collision", [55, 156]),
    ((54, 56), (1, 3), False, (55, 56), (1, -1), "collision chaser_new_field", [55, 156]),
    ((55, 56), (3, 3), False, (54, 55), (0.1, 1), BOTH_NEW, [54, 155]),
    ((0, 99), (0, 2), False, (0, 99), (-0.1, -0.5), "", [0]),
    ((51, 55), (1, 0), False, (52, 45), (0.1, 1), BOTH_NEW, [52, 145]),
    ((52, 56), (1, 1), True, (53, 57), (-0.1, -0.5), "approach escape_far", [53]),
    ((55, 56), (1, 1), True, (55, 57), (1, -1), "collision escape_close", [55, 157]),
]


@jax.jit
def one_step(env, cells, actions, all_visited):
    state = env.start(jnp.stack(divmod(cells, 10), -1))
    state, rewards = env.move(state._replace(visited=state.visited | all_visited), actions)
    return state.places @ jnp.array([10, 1]), rewards, env.info(state), env.observe(state)


@pytest.mark.parametrize(("cells", "actions", "visited", "after", "rewards", "flags", "ones"), VECTORS)
def test_one_step_matches_the_papers_arena(cells, actions, visited, after, rewards, flags, ones):
    found = jax.device_get(one_step(SOCIAL, np.array(cells), np.array(actions), visited))
    assert tuple(found[0]) == after
    np.testing.assert_allclose(found[1], rewards)
    assert {name for name in FLAGS if found[2][name]} == set(flags.split())
    np.testing.assert_array_equal(found[3][0], np.isin(np.arange(200), ones))


@given(st.lists(st.integers(0, 22), min_size=2, max_size=2, unique=True), st.integers(0, 15))
def test_agents_never_share_or_swap_cells_and_non_social_ones_see_only_themselves(cells, moves):
    step = one_step(SOCIAL.non_social(), np.array(cells), np.array(divmod(moves, 4)), False)
    after, _, info, seen = jax.device_get(step)
    assert after[0] != after[1]
    assert after.tolist() != cells[::-1]
    np.testing.assert_array_equal(seen, np.eye(200)[after])
    for seat, role in enumerate(("chaser", "explorer")):
        assert info[f"{role}_stuck"] == (after[seat] == cells[seat] and not info[f"{role}_blocked"])


EPISODES = 4000
# Per episode of random play, from 50,000 of them: with all starts, with the paper's starts, and the SD.
RANDOM_PLAY = {
    "collision": (1.595, 1.616, 2.1),
    "in_vision": (33.1, 33.6, 20),
    "distance": (523.4, 519.1, 126),
    "chaser_new_field": (34.2, 34.3, 7.6),
    "explorer_new_field": (34.2, 34.3, 7.6),
    "approach": (28.2, 28.4, 4.5),
    "escape": (26.7, 26.7, 4.6),
    "social chaser": (-1.449, -1.410, 2.7),
    "social explorer": (0.16, 0.33, 11.4),
    "non-social chaser": (-3.203, -3.187, 1.5),
    "non-social explorer": (0.96, 1.14, 11.3),
}


@functools.cache
def starts(side):
    keys = jax.random.split(jax.random.key(side), EPISODES)
    return jax.jit(jax.vmap(envs.Chaser(start_side=side).reset))(keys)[0]


@jax.jit
@jax.vmap
def random_episode(state, moves):
    def advance(state, actions):
        following, social = SOCIAL.move(state, actions)
        rewards = [*social, *SOCIAL.non_social().move(state, actions)[1]]
        return following, SOCIAL.info(following) | dict(zip(list(RANDOM_PLAY)[-4:], rewards, strict=True))

    steps = jax.lax.scan(advance, state, moves)[1]
    return {name: steps[name].sum() for name in RANDOM_PLAY}


@pytest.mark.parametrize(("column", "side"), [(0, 10), (1, 9)])
def test_random_play_has_the_measured_statistics(column, side):
    totals = random_episode(starts(side), np.random.default_rng(0).integers(4, size=(EPISODES, 100, 2)))
    for name, row in RANDOM_PLAY.items():
        assert np.mean(np.asarray(totals[name])) == pytest.approx(row[column], abs=4 * row[2] / EPISODES**0.5)


@pytest.mark.parametrize("side", [9, 10])
def test_starts_are_distinct_and_cover_their_square(side):
    places = np.asarray(starts(side).places)
    assert (places[:, 0] != places[:, 1]).any(-1).all()
    for seat in range(2):
        assert {*map(tuple, places[:, seat].tolist())} == {*np.ndindex(side, side)}


def test_a_seat_gets_its_own_view_and_reward_against_a_uniform_opponent():
    env = envs.make("chaser", role="explorer", length=1, sparse=True)
    state = env.start(np.array([[5, 5], [2, 2]], np.int32))
    keys = jax.random.split(jax.random.key(0), 400)
    step = jax.device_get(jax.jit(jax.vmap(lambda key: env.step(key, state, 2)))(keys))
    assert (step.observation.indices[:, 0] == 32).all()
    shown, counts = np.unique(step.observation.indices[:, 1], return_counts=True)
    assert shown.tolist() == [-1, 145, 154, 165]  # Moving right takes the chaser out of sight.
    assert counts.min() > 70
    assert (step.reward == 1).all()
    assert step.terminated.all()


def test_rewards_must_be_pairs():
    with pytest.raises(ConfigError, match="the chaser's and the explorer's"):
        validate(envs.make("chaser", other_rewards=[0.1]))
