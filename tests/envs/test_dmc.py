"""The DeepMind Control tasks against dm_control itself."""

import functools
import itertools
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import scst_jax as scst
from scst_jax import ConfigError, agents, envs
from scst_jax.envs import dmc, dmc_physics
from scst_jax.envs.batch import reset_all, step_all
from scst_jax.runner.descriptions import describe, rebuild

os.environ.setdefault("MUJOCO_GL", "disable")
suite = pytest.importorskip("dm_control.suite")

COUNT = 1_000
KEYS = jax.random.split(jax.random.key(0), COUNT)
FINGER, HOPPER, CARTPOLE = "finger-turn-hard", "hopper-hop", "cartpole-swingup"
TASKS = [FINGER, *(pytest.param(name, marks=pytest.mark.slow) for name in (HOPPER, CARTPOLE))]

# The error |ours - theirs| / (1 + |theirs|) that 99% of states stay under, and that all do.
TOLERANCES = {FINGER: (1e-3, 1e-2), HOPPER: (1e-3, 1e-2), CARTPOLE: (1e-5, 1e-5)}


def load(name):
    domain, task = name.split("-", 1)
    return suite.load(domain, task.replace("-", "_"), task_kwargs={"random": 0})


def flat(observation):
    return np.hstack(list(observation.values()))


def force_finger(physics, rng, index):
    """Half of the poses touch the spinner, and half of the targets lie near its tip."""
    while True:
        physics.data.qpos = rng.uniform([-1.95, -1.95, -np.pi], [1.95, 1.95, np.pi])
        physics.forward()
        if (physics.data.ncon > 0) == index % 2 and (physics.data.contact.dist > -0.01).all():
            break
    physics.data.qvel = rng.normal(0, 2, 3)
    if index % 4 < 2:
        angle = rng.normal(-physics.data.qpos[2], 0.2)
        physics.named.model.site_pos["target"] = 0.2 + 0.13 * np.sin(angle), 0, 0.4 + 0.13 * np.cos(angle)


def force_hopper(physics, rng, index):
    """Half stand and half lie anyhow. Each is lowered until it is at most 1 cm into the floor."""
    while True:
        low, high = physics.model.jnt_range[3:].T
        pose = rng.uniform([-np.pi, *low - 0.02], [np.pi, *high + 0.02])
        physics.data.qpos = [0, 1, *pose * (0.3 if index % 2 else 1)]
        physics.forward()
        if (physics.data.contact.dist > -0.01).all():
            break
    radius, half_length = physics.model.geom_size[1:, :2].T
    lowest = physics.data.geom_xpos[1:, 2] - half_length * np.abs(physics.data.geom_xmat[1:, 8]) - radius
    physics.data.qpos[1] -= lowest.min() + rng.uniform(-0.005, 0.01)
    physics.data.qvel = rng.normal([1.5, 0, 0, 0, 0, 0, 0], 1)


def force_cartpole(physics, rng, index):
    """A third start at an end of the rail, and half near upright."""
    cart = rng.choice([-1, 1]) * rng.uniform(1.78, 1.85) if index % 3 == 0 else rng.normal(0, 0.4)
    physics.data.qpos = cart, rng.uniform(-0.1, 0.1) if index % 2 else rng.uniform(-7, 7)
    physics.data.qvel = rng.normal(0, 2, 2)


def conditions(name, physics):
    if name == FINGER:
        return physics.touch().any(), physics.dist_to_target() <= 0
    if name == HOPPER:
        return physics.height() >= 0.6, physics.speed() >= 2
    return physics.pole_angle_cosine()[0] >= 0.995, abs(physics.cart_position()) <= 0.25


def state_of(name, physics):
    qpos, qvel = physics.data.qpos.copy(), physics.data.qvel.copy()
    motion = dmc_physics.Motion(qpos, qvel, np.zeros_like(qvel), np.zeros(0 if name == CARTPOLE else 2))
    target = physics.target_position() if name == FINGER else np.zeros(0)
    return dmc.ControlState(motion, target, np.zeros(2, bool), np.int32(0))


@functools.cache
def forced_steps(name, repeat):
    """States, actions, and what dm_control makes of them."""
    reference, rng, rows = load(name), np.random.default_rng(0), []
    physics = reference.physics
    force = {FINGER: force_finger, HOPPER: force_hopper, CARTPOLE: force_cartpole}[name]
    for index in range(COUNT):
        reference.reset()
        force(physics, rng, index)
        physics.forward()
        state, action = state_of(name, physics), rng.uniform(-1, 1, physics.model.nu)
        constrained = physics.data.nefc > 0 if name == CARTPOLE else physics.data.ncon > 0
        steps = [reference.step(action) for _ in range(repeat)]
        theirs = {
            "observation": flat(steps[-1].observation),
            "reward": sum(step.reward for step in steps),
            "conditions": np.array(conditions(name, physics)),
            "constrained": constrained,
        }
        rows.append((state, action, theirs))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def assert_agrees(name, env):
    states, actions, theirs = forced_steps(name, env.action_repeat)
    ours = jax.jit(step_all)(env, KEYS, states, actions)
    most, worst = TOLERANCES[name]
    for field in ("observation", "reward"):
        error = np.abs(getattr(ours, field) - theirs[field]) / (1 + np.abs(theirs[field]))
        error = np.reshape(error, (COUNT, -1)).max(axis=1)
        assert np.quantile(error, 0.99) < most
        assert error.max() < worst
    return ours, theirs


@pytest.mark.parametrize("name", TASKS)
def test_forced_steps_match_dm_control(name):
    env = envs.make(f"dmc/{name}")
    ours, theirs = assert_agrees(name, env)
    assert theirs["constrained"].mean() > (0.2 if name == CARTPOLE else 0.45)
    assert (theirs["reward"] > 0).mean() > 0.25
    assert ours.observation.dtype == np.float32
    assert not (ours.terminated | ours.truncated).any()

    info = jax.vmap(env.info)(ours.state)
    np.testing.assert_array_equal(np.stack([info[key] for key in env.conditions], 1), theirs["conditions"])
    np.testing.assert_array_equal(info["phase"], theirs["conditions"] @ [1, 2])
    assert set(info["phase"].tolist()) == {0, 1, 2, 3}


@pytest.mark.slow
def test_the_accelerators_path_matches_too_without_action_repeat(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_agrees(FINGER, envs.make(f"dmc/{FINGER}", action_repeat=1))


@pytest.mark.slow
def test_a_whole_episode_in_double_precision_follows_dm_control_to_its_time_limit():
    reference = load(CARTPOLE)
    reference.reset()
    start = state_of(CARTPOLE, reference.physics)
    actions = np.sin(np.arange(500) / 20)[:, None] / 4
    theirs = [reference.step(action) for action in np.repeat(actions, 2, axis=0)]
    with jax.enable_x64():
        env = envs.make(f"dmc/{CARTPOLE}")

        def advance(state, action):
            step = env.step(KEYS[0], state, action)
            return step.state, step

        ours = jax.tree.map(np.asarray, jax.lax.scan(advance, start, actions)[1])
    assert env.horizon == 500
    np.testing.assert_array_equal(ours.truncated, [step.last() for step in theirs[1::2]])
    assert ours.truncated[-1]
    assert not ours.terminated.any()
    np.testing.assert_allclose(ours.observation, [flat(step.observation) for step in theirs[1::2]], atol=1e-5)
    np.testing.assert_allclose(ours.reward.sum(), sum(step.reward for step in theirs), rtol=1e-6)


@functools.cache
def starts(name):
    keys = jax.random.split(jax.random.key(1), 4 * COUNT)
    return jax.tree.map(
        np.asarray, jax.jit(functools.partial(reset_all, envs.make(f"dmc/{name}").reset))(keys)
    )


@pytest.mark.parametrize("name", TASKS)
def test_starts_are_distributed_as_in_dm_control(name):
    reference, ours = load(name), starts(name)[1]
    theirs = np.array([flat(reference.reset().observation) for _ in ours], np.float32)
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 0.01 / ours.shape[1]

    varying = (theirs != 0).mean(axis=0) > 0.5
    correlations = [np.corrcoef(x[:, varying].T.astype(float)) for x in (ours, theirs)]
    np.testing.assert_allclose(*correlations, atol=4 * np.sqrt(2 / len(ours)))


@pytest.mark.parametrize("name", TASKS)
def test_dm_control_observes_the_same_at_our_starts(name):
    reference, (states, ours) = load(name), starts(name)
    physics, theirs, contacts = reference.physics, [], []
    for qpos, qvel, target in zip(states.motion.qpos, states.motion.qvel, states.target, strict=True):
        with physics.reset_context():
            physics.data.qpos, physics.data.qvel = qpos, qvel
            if name == FINGER:
                physics.named.model.site_pos["target"] = 0.2 + target[0], 0, 0.4 + target[1]
        theirs.append(flat(reference.task.get_observation(physics)))
        contacts.append(physics.data.ncon)
    np.testing.assert_allclose(ours, theirs, atol=2e-2 if name == HOPPER else 1e-6)
    assert any(contacts) == (name == HOPPER)
    assert states.motion.touch.any() == (name == HOPPER)


def test_the_fingers_other_geoms_never_touch():
    physics, touching = load(FINGER).physics, set()
    for qpos in itertools.product(np.linspace(-np.pi, np.pi, 25), repeat=3):
        physics.data.qpos = qpos
        physics.forward()
        touching |= set(physics.data.contact.geom.flat)
    assert {physics.model.id2name(geom, "geom") for geom in touching} == set(dmc.FingerTurnHard.colliders)


@pytest.mark.parametrize("name", TASKS)
def test_a_nan_shows_in_its_own_copy_and_in_no_other(name):
    env, (states, actions, _) = envs.make(f"dmc/{name}"), forced_steps(name, 2)
    qvel, spoilt_actions = states.motion.qvel.copy(), actions.copy()
    qvel[3, 0] = spoilt_actions[4, 0] = np.nan
    spoilt_states = states._replace(motion=states.motion._replace(qvel=qvel))
    sound, spoilt = (
        np.asarray(jax.jit(step_all)(env, KEYS, *inputs).observation)
        for inputs in [(states, actions), (spoilt_states, spoilt_actions)]
    )
    failed = np.isnan(spoilt).any(axis=1)
    assert np.flatnonzero(failed).tolist() == [3, 4]
    np.testing.assert_array_equal(spoilt[~failed], sound[~failed])


class Faulty(dmc.CartpoleSwingup):
    """The simulator turns NaN at decision 50 of each episode whose cart starts beyond `edge`."""

    edge: float = 1.0

    def reset(self, key):
        state, observation = super().reset(key)
        return (state, observation[0] > self.edge), observation

    def step(self, key, state, action):
        state, doomed = state
        qvel = jnp.where(doomed & (state.time == 50), jnp.nan, state.motion.qvel)
        step = super().step(key, state._replace(motion=state.motion._replace(qvel=qvel)), action)
        return step._replace(state=(step.state, doomed))

    def info(self, state):
        return {}


@pytest.mark.slow
@pytest.mark.cpu
def test_a_simulators_nan_fails_its_seed_and_leaves_the_others_of_its_block():
    def train(edge):
        ppo = agents.PPO(Faulty(edge=edge), num_envs=1, rollout_steps=64, eval_episodes=1)
        return scst.train(ppo, 8, steps=128, evaluations=1, block_size=8, progress=False)

    with pytest.warns(RuntimeWarning, match="of 8 seeds"):
        spoilt = train(0.008)
    sound, failed = train(1.0), {failure["seed"] for failure in spoilt.failures}
    assert 0 < len(failed) < 8
    assert not sound.failures
    others = sorted(set(range(8)) - failed)
    for ours, theirs in zip(*(jax.tree.leaves(run.state.params) for run in (spoilt, sound)), strict=True):
        np.testing.assert_array_equal(ours[others], theirs[others])


@pytest.mark.slow
@pytest.mark.parametrize("name", [FINGER, HOPPER, CARTPOLE])
def test_ppo_runs(name):
    ppo = agents.PPO(envs.make(f"dmc/{name}"), num_envs=2, rollout_steps=256, eval_episodes=2)
    run = scst.train(ppo, 1, steps=1024, evaluations=1, progress=False)
    assert not run.failures
    assert 0 <= run.metrics["eval_return"].isel(step=-1).item() <= 1000


def test_a_stored_description_rebuilds_the_task():
    env = envs.make(f"dmc/{FINGER}", action_repeat=4)
    assert rebuild(describe(env)) == env
    assert (env.horizon, env.action_space) == (250, envs.Box(2, -1, 1))


@pytest.mark.parametrize("repeat", [0, 3, 1.5])
def test_an_action_repeat_that_does_not_fit_is_refused(repeat):
    with pytest.raises(ConfigError, match=f"action_repeat is {repeat}"):
        envs.make(f"dmc/{FINGER}", action_repeat=repeat)


def test_an_action_of_the_wrong_size_is_refused():
    with pytest.raises(ConfigError, match=r"shape \(3,\), but finger needs \(2,\)"):
        envs.make(f"dmc/{FINGER}").step(KEYS[0], None, np.zeros(3))


@pytest.mark.parametrize("package", ["dm_control", "mujoco.mjx"])
def test_a_missing_extra_is_named_and_a_typo_needs_none(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(dmc, "load", dmc_physics.load.__wrapped__)
    with pytest.raises(ConfigError, match=r"pip install '\.\[control\]' && pip install --no-deps dm-control"):
        envs.make(f"dmc/{HOPPER}")
    with pytest.raises(ConfigError, match="Did you mean 'dmc/finger-turn-hard'"):
        envs.make("dmc/finger_turn_hard")
