import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import unoptimized
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from toys import Slide, assert_identical, small_ppo, small_sac, small_tdmpc2

import scst_jax as scst
from scst_jax import agents
from scst_jax.agents.groups import balancing_weights
from scst_jax.agents.interventions import Proposals, Schedule
from scst_jax.agents.parameters import leaves_by_path
from scst_jax.agents.replay import Replay
from scst_jax.envs.batch import nbytes
from scst_jax.envs.config import ConfigError

pytestmark = pytest.mark.unoptimized

CAPACITY, ENVS, LENGTH = 7, 2, 3


@jax.jit
def sequences(written):
    """Each stored number is 10 times its step, plus its environment."""

    def add(step, replay):
        return replay.add(10 * step + jnp.arange(ENVS), step)

    replay = jax.lax.fori_loop(0, written, add, Replay.empty(jnp.arange(ENVS), CAPACITY))
    return replay.read(replay.draw(jax.random.key(0), 4_000, written, LENGTH), LENGTH)


@given(st.integers(LENGTH, 30))
def test_sequences_are_uniform_among_those_still_stored(written):
    drawn = np.array(sequences(written))
    assert (np.diff(drawn, axis=0) == 10).all()
    starts, counts = np.unique(drawn[0], return_counts=True)
    steps = range(max(0, written - CAPACITY), written - LENGTH + 1)
    assert starts.tolist() == [10 * step + env for step in steps for env in range(ENVS)]
    assert chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(("written", "capacity", "oldest"), [(5, 12, 0), (17, 12, 10), (17, 4, 15)])
def test_a_resized_ring_keeps_the_latest_rows_and_offers_no_others(written, capacity, oldest):
    steps = np.arange(max(0, written - CAPACITY), written)
    replay = Replay(jnp.zeros((CAPACITY, 1), jnp.int32).at[steps % CAPACITY, 0].set(steps)).resized(
        capacity, written
    )
    for step in (written, written + 1):
        replay = replay.add(jnp.int32([step]), step)
    drawn = replay.read(replay.draw(jax.random.key(0), 500, written + 2, 2), 2)
    assert set(map(tuple, drawn.T.tolist())) == {(step, step + 1) for step in range(oldest, written + 1)}


def test_a_sequence_stays_within_an_episode():
    learner = small_tdmpc2(Slide(limit=50), horizon=3, batch_size=2_000, buffer_size=200)
    state = jax.tree.map(jnp.zeros_like, jax.eval_shape(learner.init, jax.random.key(0))._replace(key=None))
    steps = jnp.arange(200)[:, None]
    rows = state.replay.rows._replace(last=steps % 50 == 49, reward=jnp.float32(steps))
    state = state._replace(replay=Replay(rows), key=jax.random.key(0))
    starts = jax.jit(lambda state: learner.lesson(state, 199, 0).steps.reward[0])(state)
    assert set(np.array(starts)) == {step for step in range(200) if step % 50 < 48}


def appendix_q(counts, mixing=0.25, cap=4):
    """Each candidate's probability, with the mixing fraction lowered in small steps until the cap holds."""
    sizes, total = np.repeat(counts, counts), sum(counts)
    for fraction in np.linspace(mixing, 0, 10_001):
        probabilities = (1 - fraction) / total + fraction / np.count_nonzero(counts) / sizes
        if probabilities.max() <= cap / total:
            return probabilities
    raise AssertionError


@given(st.lists(st.integers(0, 200), min_size=3, max_size=3).map(sorted))
def test_the_weights_follow_appendix_q(cuts):
    counts = np.diff([0, *cuts, 200])
    weights = balancing_weights(jnp.array(np.repeat([7, -1, 3, 2**20], counts)), 0.25, 4.0)
    np.testing.assert_allclose(weights / 200, appendix_q(counts), rtol=1e-3)


@pytest.mark.parametrize("counts", [(600, 300, 124, 0), (900, 100, 20, 4)], ids=["mixing limit", "cap"])
def test_phase_replay_draws_each_cell_as_often_as_appendix_q_says(counts):
    labels = jnp.array(np.repeat(np.arange(4), counts))
    proposals = Proposals(
        lambda key, count: jnp.arange(count) + (0 if count == 256 else 256),
        lambda positions: agents.Batch(None, None, positions, {"phase": labels[positions]}, None, None),
    )
    draw = jax.jit(jax.vmap(lambda key: Schedule([agents.PhaseReplay()], 0, 1).samples(proposals, key, 256)))
    drawn = np.bincount(labels[draw(jax.random.split(jax.random.key(0), 400))].ravel())
    expected = np.bincount(labels, appendix_q(counts)) * drawn.sum()
    assert chisquare(drawn, expected).pvalue > 0.01


def test_group_weights_reweight_per_sample_losses():
    batch = agents.Batch(None, None, jnp.float32([1, 2, 3, -1]), {}, None, None)
    balanced = agents.GroupWeights(lambda batch: batch.observation > 0, mixing=1.0)
    losses = balanced.losses({"value": batch.observation, "decay": jnp.float32(5)}, batch, ())
    assert (losses["value"].mean(), losses["decay"]) == pytest.approx(((2 - 1) / 2, 5))
    with pytest.raises(ConfigError, match=r"PhaseReplay does not apply to PPO.*GroupWeights"):
        scst.train(small_ppo(interventions=[agents.PhaseReplay("place")]), steps=64)
    with pytest.raises(ConfigError, match=r"gives float32\[32\]"):
        scst.train(small_ppo(interventions=[agents.GroupWeights("place")]), steps=64)


@pytest.mark.slow
def test_group_weights_change_what_ppo_learns():
    balanced = agents.GroupWeights(lambda batch: batch.info["place"] > 2)
    run = scst.train(
        small_ppo(interventions=[balanced]), steps=64, sweep={"interventions.0.mixing": [0.0, 1.0]}
    )
    assert np.ptp(run.metrics["value_loss"].values) > 1e-3


class Features(nn.Module):
    @nn.compact
    def __call__(self, observation):
        return agents.RankProjector(2, name="projector")(nn.Dense(4, name="code")(observation["place"]))


class Labelled(Slide):
    def reset(self, key):
        state, place = super().reset(key)
        return state, {"place": place}

    def step(self, key, state, action):
        state, place, *rest = super().step(key, state, action)
        return state, {"place": place}, *rest


@pytest.mark.slow
@pytest.mark.parametrize(("make", "changes"), [(small_sac, {}), (small_tdmpc2, {"horizon": 3})])
def test_a_users_features_can_be_frozen_in_a_resized_fork_and_recorded(make, changes):
    with unoptimized():
        parent = scst.train(make(Labelled(), features=Features()), steps=20, evaluations=1)
        arm = changes | {"buffer_size": 64, "interventions": [agents.Freeze("code")]}
        child = scst.fork(parent, {"arm": arm}, steps=5, evaluations=1).sel(arm="arm")
        assert scst.rollout(child, 1, record="encoder")["encoder"].notnull().any()
    before, after = (leaves_by_path(run.state.params) for run in (parent, child))
    moved = {path for path in before if not np.array_equal(before[path], after[path])}
    assert moved
    assert any("basis" in path for path in before)
    assert not any("code/" in path or "basis" in path for path in moved)
    with pytest.raises(ConfigError, match="cannot change warmup_steps"):
        scst.fork(parent, {"arm": {"warmup_steps": 50}}, steps=5)


@pytest.mark.cpu
@pytest.mark.parametrize("make", [small_sac, pytest.param(small_tdmpc2, marks=pytest.mark.slow)])
def test_interventions_that_do_nothing_equal_the_baseline_bit_for_bit(make):
    parent = scst.train(make(), steps=10, evaluations=1, progress=False)
    arms = {
        "baseline": {},
        "zero": [agents.OverlapPenalty(0.0), agents.PhaseReplay(start=100)],
        "overlap": [agents.OverlapPenalty(0.03), agents.PhaseReplay(start=100)],
    }
    forks = scst.fork(parent, arms, steps=10, evaluations=1, progress=False)
    baseline, zero, overlap = (forks.sel(arm=arm).state.model for arm in arms)
    assert_identical(zero, baseline)
    assert not jax.tree.all(jax.tree.map(np.array_equal, overlap.params, baseline.params))


class Fragile(Slide):
    """One start in many blows up, in the observation alone."""

    def step(self, key, state, action):
        state, seen, *rest = super().step(key, state, action)
        return state, jnp.where(jax.random.uniform(key) < 0.02, jnp.nan, seen), *rest


@pytest.mark.slow
@pytest.mark.parametrize("make", [small_sac, small_tdmpc2])
def test_a_simulators_nan_stays_in_its_seed(make):
    options = {"steps": 12, "evaluations": 1, "block_size": 8, "progress": False}
    with pytest.warns(RuntimeWarning, match="went non-finite"):
        fragile = scst.train(make(Fragile()), 8, **options)
    spared = fragile.metrics["seed"].values[fragile.status["failed_step"] == 0]
    assert 0 < len(spared) < 8
    sound = scst.train(make(), 8, **options).sel(seed=spared).state.model
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), fragile.sel(seed=spared).state.model, sound
    )


@pytest.mark.slow
@pytest.mark.parametrize("make", [small_sac, small_tdmpc2])
@pytest.mark.parametrize("seeds", [1, 4])
def test_training_never_copies_the_buffer(make, seeds):
    from scst_jax.runner.blocks import make_groups
    from scst_jax.runner.engine import _Trainer

    learner = make(buffer_size=1_000_000, interventions=[agents.PhaseReplay()])
    run = scst.train(learner, seeds, steps=5, evaluations=1, block_size=seeds, progress=False)
    (group,) = make_groups(run.plan, run.lanes)
    group.size = seeds
    task = _Trainer(run.plan, run._store, scst.runner.execution.Execution(), None, None).tasks(group)["train"]
    use = group.lower(task, jax.devices()[0]).compile().memory_analysis()
    assert use.alias_size_in_bytes >= nbytes(run.state.replay)
    assert use.temp_size_in_bytes < nbytes(run.state.replay) / 50
