import collections
import copy
import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from minigrid.core.world_object import Door, Key
from minigrid.wrappers import FullyObsWrapper, ImgObsWrapper

from scst_jax import envs
from scst_jax.envs.config import ConfigError, validate
from scst_jax.envs.doorkey_planner import steps_to_goal
from scst_jax.envs.doorkey_rules import CARRIED, CLOSED, LOCKED, OPEN, Action, Board

KEY = jax.random.key(0)


def real(size):
    """The real task. Its own partial view, which the wrapper discards, is most of a step's cost."""
    env = gymnasium.make(f"MiniGrid-DoorKey-{size}x{size}-v0").unwrapped
    env.gen_obs = dict
    return ImgObsWrapper(FullyObsWrapper(env))


def read(world):
    """The board that minigrid holds."""
    found = {
        type(cell): (cell, *reversed(divmod(index, world.width)))
        for index, cell in enumerate(world.grid.grid)
    }
    (door, *door_at), (_, *key_at) = found[Door], found.get(Key, (None, CARRIED, CARRIED))
    return Board(*map(int, (*door_at, door.encode()[2], *key_at, *world.agent_pos, world.agent_dir)))


def stack(boards):
    return Board(*np.array(boards, np.int32).T)


def unstack(boards):
    return [Board(*row) for row in np.array(boards).reshape(len(Board._fields), -1).T.tolist()]


def branch(world, action):
    """A copy of minigrid's state after an action, and whether that reached the goal."""
    world = copy.copy(world)
    world.grid = copy.copy(world.grid)
    world.grid.grid = [copy.copy(cell) if isinstance(cell, Door) else cell for cell in world.grid.grid]
    world.step_count = 0
    return world, world.step(action)[2]


@functools.cache
def search(size, seed):
    """By brute force in minigrid from a layout: each board's depth, and each action's steps to the goal."""
    env = real(size)
    env.reset(seed=seed)
    depths, successors = {read(env.unwrapped): 0}, {}
    queue = collections.deque([(read(env.unwrapped), env.unwrapped)])
    while queue:
        board, world = queue.popleft()
        successors[board] = []
        for action in Action:
            after, arrived = branch(world, action)
            successors[board].append(following := None if arrived else read(after))
            if following and following not in depths:
                depths[following] = depths[board] + 1
                queue.append((following, after))
    steps, previous = dict.fromkeys(depths, np.inf) | {None: 0}, None
    while steps != previous:
        previous = dict(steps)
        steps |= {board: 1 + min(map(previous.get, after)) for board, after in successors.items()}
    return depths, {board: [1 + steps[each] for each in after] for board, after in successors.items()}


@pytest.mark.parametrize(("size", "episodes"), [(5, 240), (6, 60), (8, 240)])
def test_it_equals_minigrid_step_by_step_under_random_and_planned_actions(size, episodes):
    env, theirs = envs.DoorKey(size), real(size)
    boards = []
    for seed in range(episodes):
        theirs.reset(seed=seed)
        boards.append(read(theirs.unwrapped))

    def play(board, planned_share, key):
        def advance(state, key):
            coin, random = jax.random.uniform(key, 2)
            action = jnp.where(coin < planned_share, env.best_action(state), (7 * random).astype(int))
            step = env.step(key, state, action)
            return step.state, (action, *step[1:])

        state, first = env.start(board)
        return first, jax.lax.scan(advance, state, jax.random.split(key, env.horizon))[1]

    shares = np.resize([0, 0, 0.05, 0.15, 1], episodes)
    played = jax.device_get(jax.jit(jax.vmap(play))(stack(boards), shares, jax.random.split(KEY, episodes)))
    steps, endings = 0, collections.Counter()
    for seed in range(episodes):
        first, (actions, *ours) = jax.tree.map(lambda x: x[seed], played)  # noqa: B023
        np.testing.assert_array_equal(first, theirs.reset(seed=seed)[0], strict=True)
        expected = []
        while not (expected and any(expected[-1][2:])):
            expected.append(theirs.step(actions[len(expected)])[:4])
        for mine, column in zip(ours, zip(*expected, strict=True), strict=True):
            np.testing.assert_allclose(mine[: len(expected)], column, atol=2e-7)
        steps += len(expected)
        endings[expected[-1][2:]] += 1
    assert steps > {5: 25_000, 6: 10_000, 8: 75_000}[size]
    assert min(endings[True, False], endings[False, True]) > episodes / 10


@pytest.mark.parametrize("size", [5, 8])
def test_its_layouts_have_minigrids_distribution(size):
    theirs, expected = real(size).unwrapped, []
    for seed in range(6_000):
        theirs.reset(seed=seed)
        expected.append(read(theirs))
    ours = unstack(jax.jit(jax.vmap(envs.DoorKey(size).reset))(jax.random.split(KEY, 60_000))[0].board)
    views = [
        lambda b: (b.door_x, b.door_y, b.door, b.direction),
        lambda b: (b.door_x, b.x, b.y),
        lambda b: (b.door_x, b.key_x, b.key_y),
        lambda b: (b.key_x - b.x, b.key_y - b.y),
        lambda b: (b.y - b.door_y, b.key_y - b.door_y),
    ]
    for view in [*views, tuple] if size == 5 else views:
        counts = [collections.Counter(map(view, boards)) for boards in (ours, expected)]
        table = [[each[cell] for cell in counts[0] | counts[1]] for each in counts]
        assert scipy.stats.chi2_contingency(table).pvalue > 1e-3
    assert all((b.x, b.y) != (b.key_x, b.key_y) for b in ours)


@pytest.mark.parametrize(
    ("size", "seed"),
    [
        (5, 0),
        (5, 1),
        (6, 0),
        (8, 0),
        *(pytest.param(8, seed, marks=pytest.mark.slow) for seed in range(1, 12)),
    ],
)
def test_the_planner_equals_brute_force_on_every_reachable_board(size, seed):
    _, expected = search(size, seed)
    ours = jax.jit(jax.vmap(functools.partial(steps_to_goal, size)))(stack(list(expected)))
    np.testing.assert_array_equal(ours, list(expected.values()))


def test_action_values_are_the_returns_of_the_shortest_paths_that_finish_in_time():
    env = envs.DoorKey(5)
    board = Board(2, 1, OPEN, CARRIED, CARRIED, 3, 2, 1)  # Facing the goal.
    values = [env.action_values(env.start(board, time)[0]) for time in (0, 248)]
    # A turn must be undone. Everything else but walking wastes one step.
    np.testing.assert_allclose(values[0], 1 - 0.9 * np.array([3, 3, 1, 2, 2, 2, 2]) / 250, rtol=1e-6)
    np.testing.assert_allclose(values[1], [0, 0, 0.1036, 0.1, 0.1, 0.1, 0.1], atol=1e-6)


@pytest.mark.parametrize(("size", "seed"), [(5, 0), (8, 0)])
def test_stage_starts_lie_on_a_shortest_path_just_after_each_event(size, seed):
    depths, steps = search(size, seed)
    native = next(iter(depths))

    class Fixed(envs.DoorKey):
        def _layout(self, key):
            return jax.tree.map(jnp.int32, native)

    states, _ = jax.jit(jax.vmap(Fixed(size).reset_stage))(jax.random.split(KEY, 900))
    counts = collections.Counter(zip(states.time.tolist(), unstack(states.board), strict=True))
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 1e-3
    for time, board in counts:
        assert time == depths[board] == min(steps[native]) - min(steps[board])
        assert board.carrying
    (picked_at, picked), (unlocked_at, unlocked), (_, through) = sorted(counts)
    assert picked.door == LOCKED
    assert picked_at == 1 + depths[picked._replace(key_x=native.key_x, key_y=native.key_y)]
    assert (unlocked.door, unlocked.x, unlocked.y) == (OPEN, native.door_x - 1, native.door_y)
    assert unlocked_at == 1 + depths[unlocked._replace(door=LOCKED)]
    assert (through.x, through.y) == (native.door_x + 1, native.door_y)


@pytest.mark.parametrize(("size", "seed"), [(5, 0), (5, 1), (8, 0)])
def test_factor_boards_can_be_reached_by_time_100(size, seed):
    depths, _ = search(size, seed)
    boards = unstack(envs.DoorKey(size).factor_boards(*next(iter(depths))[:2]))
    assert len(set(boards)) == 4
    assert all(depths[board] <= 100 for board in boards)


@pytest.mark.parametrize(("size", "geometries"), [(5, 2), (8, 20)])
def test_factor_starts_have_one_best_action_whatever_the_keys_place(size, geometries):
    env, keys = envs.DoorKey(size), jax.random.split(KEY, 4_000)

    @jax.jit
    @jax.vmap
    def draw(key):
        state, _ = env.reset_factor(key)
        return state, env.action_values(state), env.info(state), env.reset(key)[0].board

    states, values, info, native = jax.device_get(draw(keys))
    boards = unstack(states.board)
    counts = collections.Counter(boards)
    assert len(counts) == 4 * geometries
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 1e-3
    np.testing.assert_array_equal(states.board[:2], native[:2])
    assert set(states.time) == {100}
    assert all(info[name].all() for name in ("unlocked", "added_first", "on_factor_board"))
    seen = {}
    for board, each in zip(boards, values.tolist(), strict=True):
        assert seen.setdefault(board[:3], each) == each
        assert each.count(max(each)) == 1
        assert np.argmax(each) == {OPEN: Action.FORWARD, CLOSED: Action.TOGGLE}[board.door]


def test_labels_remember_a_pickup_and_tell_added_starts_from_native_ones():
    env = envs.DoorKey(5)
    state, _ = env.start(Board(2, 1, LOCKED, 1, 2, 1, 1, 1))  # Facing the key.

    def labels(state):
        return {name for name, value in env.info(state).items() if value}

    assert labels(state) == {"first"}
    for action in (Action.PICKUP, Action.DROP):
        state = env.step(KEY, state, action).state
        assert labels(state) == {"picked_up"}
    state, _ = env.start(Board(2, 1, OPEN, CARRIED, CARRIED, 3, 2, 1), 9)
    assert labels(env.step(KEY, state, Action.FORWARD).state) == {"picked_up", "unlocked", "arrived", "added"}


def test_it_keeps_the_contract():
    envs.check(envs.make("doorkey", size=5))


@pytest.mark.parametrize("size", [4, 16, 5.5])
def test_an_unsupported_size_is_refused(size):
    with pytest.raises(ConfigError, match=f"size is {size}, but must be one of 5, 6, 8"):
        validate(envs.make("doorkey", size=size))
