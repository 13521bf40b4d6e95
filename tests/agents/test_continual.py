"""The continual learner's parts, against plain Python and NumPy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import scst_jax as scst
from scst_jax import ConfigError
from scst_jax.agents import continual
from scst_jax.agents.bert import PAD, Architecture
from scst_jax.agents.continual import ALLOCATIONS, Continual, Distillation, Fiber, FlaxEncoder, Replay, Tasks
from scst_jax.agents.continual.replay import Reservoir, Signal, shifted_flags
from scst_jax.agents.continual.tasks import Rows
from scst_jax.envs.config import override, validate
from scst_jax.runner.plan import strengthen
from scst_jax.studies.fiber_protocol import clusters
from scst_jax.theory.fiber import Outcome

X, Y = np.zeros((4, 3)), np.array([0, 1, 2, 2])


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        ((X[:3], Y), r"inputs have shape \(3, 3\), but need a row for each of 4 labels"),
        ((X[:, :2], Y), r"validation input has shape \(2,\), but a train input has \(3,\)"),
        ((X, Y + 1), "labels hold 3, but 3 classes are numbered 0 to 2"),
        ((X, Y - 1), "labels hold -1"),
        ((X, Y / 1), "not a list of integers"),
        ((X + np.nan, Y), "finite"),
        ((X, Y % 2), "class '2' has too few examples: none is in the validation split"),
    ],
)
def test_bad_arrays_are_explained(validation, message):
    with pytest.raises(ConfigError, match=message):
        Tasks.of((X, Y), validation, classes_per_task=2)


@pytest.mark.parametrize(
    "changes",
    [{"replay.swap": "yes"}, {"fiber.until": -1}, {"replay.until": 2.5}, {"replay.batch_size": 129}],
)
def test_bad_settings_are_named(changes):
    with pytest.raises(ConfigError, match=next(iter(changes)).split(".")[1]):
        validate(override(Continual(clusters(4, 2, 4)), changes))


def test_the_sources_schedule():
    learner = Continual(clusters(50, 10, 100, width=2))
    assert learner.schedule.ends == [160, 320, 480, 640, 800]
    assert list(learner.consultations) == [step for step in range(160, 800) if step % 32 == 31]


def test_the_reservoir_and_its_draws_are_uniform():
    @jax.jit
    @jax.vmap
    def sample(salts):
        batches = Rows(jnp.arange(24).reshape(3, 8), jnp.arange(24).reshape(3, 8) % 6 != 5)
        empty = Reservoir(jnp.zeros(5, jnp.int32), jnp.int32(0))
        full, _ = jax.lax.scan(lambda now, x: (now.admit(*x), None), empty, (batches, salts[:3]))
        return full.ids, full.draw(2, salts[3]).ids

    for ids in map(
        np.asarray, sample(np.random.default_rng(0).integers(2**32, size=(8000, 4), dtype=np.uint32))
    ):
        counts = np.bincount(ids.ravel(), minlength=24).reshape(4, 6)
        assert (np.diff(np.sort(ids)) > 0).all()
        assert not counts[:, 5].any()
        assert scipy.stats.chisquare(counts[:, :5].ravel()).pvalue > 0.001


shift = jax.jit(shifted_flags, static_argnums=1)


@given(st.lists(st.sampled_from(["absent", "safe", "flagged"]), min_size=7, max_size=7), st.integers(0, 99))
def test_permuted_flags_are_a_nonzero_rotation_within_each_task(kinds, salt):
    represented, flagged = np.array(kinds) != "absent", np.array(kinds) == "flagged"
    shifted = np.asarray(shift(Signal(0, represented, flagged, np.uint32(salt)), 4))
    assert not shifted[~represented].any()
    for task in (slice(4), slice(4, 7)):
        before, after = flagged[task][represented[task]], shifted[task][represented[task]]
        assert after.tolist() in [np.roll(before, by).tolist() for by in range(1, max(2, len(before)))]


@jax.jit(static_argnums=(1, 2))
def history(learner, steps, keep=lambda state: state):
    """What `keep` takes from the state after each update, and the metrics."""

    def step(state, iteration):
        state, metrics = learner.update(state, iteration)
        return state, (keep(state), metrics)

    return jax.lax.scan(step, learner.init(jax.random.key(0)), jnp.arange(steps))[1]


def draws(state):
    return state._replace(key=None, params=state.params["head"], optimizer=None)


@pytest.fixture(scope="module")
def arms():
    """Every policy's whole history, at the source's sizes."""
    learner = Continual(clusters(50, 10, 100, width=96), head_rate=0.01, fiber=Fiber(cap=5.0))
    changes = ALLOCATIONS | {"off": {"replay.until": 0}, "thinned": {"replay.retention": 0.75}}
    found = {
        name: history(strengthen(override(learner, each)), 800, draws)[0] for name, each in changes.items()
    }
    return learner.tasks.train.labels, jax.tree.map(np.asarray, found)


@pytest.mark.slow
def test_each_epoch_presents_its_task_once_in_a_new_order(arms):
    ids, live = arms[1]["standard"].batch
    epochs = ids[live].reshape(5, 5, 1000)
    np.testing.assert_array_equal(
        np.sort(epochs), np.broadcast_to(np.arange(5000).reshape(5, 1, -1), epochs.shape)
    )
    assert len({tuple(epoch[:9] % 1000) for epoch in epochs.reshape(25, -1)}) == 25
    assert (live.sum(1).reshape(-1, 32) == [32] * 31 + [8]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["guided", "deprioritized", "random", "permuted", "shadow"])
def test_a_swap_policy_keeps_the_workload_and_follows_its_rule(arms, name):
    labels, arm, native = arms[0], arms[1][name], arms[1]["standard"].replayed.ids
    assert (arm.workload.replay_events[-1], arm.workload.replay_examples[-1]) == (799, 12_784)
    assert arm.replayed.live[1:].all()
    np.testing.assert_array_equal(labels[arm.replayed.ids] // 10, labels[native] // 10)
    steps, positions = np.nonzero(arm.replayed.ids != native)
    assert len(set(steps)) == len(steps) == arm.workload.swaps[-1] > 20

    given, taken = arm.replayed.ids[steps, positions], native[steps, positions]
    signal = jax.tree.map(lambda x: x[steps - 1], arm.writes.signal)
    assert ((signal.step < steps) & (steps <= signal.step + 32)).all()
    assert (given[:, None] != native[steps]).all()
    assert (given[:, None] == arm.reservoir.ids[steps - 1]).any(1).all()
    flags = tuple(set(signal.flagged[np.arange(len(steps)), labels[ids]].tolist()) for ids in (taken, given))
    expected = {"deprioritized": ({True}, {False}), "random": ({False}, {False, True})}
    assert (flags == expected.get(name, ({False}, {True}))) == (name != "permuted")


@pytest.mark.slow
def test_turning_replay_off_or_down_changes_no_other_draw(arms):
    standard, off, thinned = (arms[1][name] for name in ("standard", "off", "thinned"))
    for arm in (off, thinned):
        for part in (lambda x: x.batch, lambda x: x.reservoir, lambda x: x.replayed.ids):
            jax.tree.map(np.testing.assert_array_equal, part(arm), part(standard))
    assert off.workload.replay_examples[-1] == 0
    assert scipy.stats.binomtest(thinned.workload.replay_events[-1], 799, 0.75).pvalue > 0.001


@pytest.mark.slow
def test_withdrawal_lasts_from_a_commit_to_its_tasks_end(arms):
    arm = arms[1]["withdrawn"]
    commits = np.arange(191, 800, 32)[arm.writes.log.outcome[-1] == Outcome.COMMITTED]
    expected = [
        step > 0 and not any(s < step and s // 160 == step // 160 for s in commits) for step in range(800)
    ]
    assert arm.replayed.live.any(1).tolist() == expected
    assert sum(expected) < 700


@pytest.mark.slow
def test_a_commit_repairs_the_first_residents_and_keeps_the_batch(arms):
    labels, arm, shadow = arms[0], arms[1]["standard"], arms[1]["shadow"]
    inputs = np.pad(clusters(50, 10, 100, width=96).train.inputs, ((0, 0), (0, 1)), constant_values=1)
    commits = np.arange(191, 800, 32)[arm.writes.log.outcome[-1] == Outcome.COMMITTED]
    assert len(commits) > 1
    for step in commits:
        old, residents = step // 160 * 10, np.sort(arm.reservoir.ids[step])
        before, after = (head[step, : old + 10] for head in (arm.unwritten[0], arm.params))
        assert abs(inputs[arm.batch.ids[step, :8]] @ (after - before).T).max() < 2**-12
        for label in set(labels[residents]) & set(range(old)):
            row = inputs[residents[labels[residents] == label][0]]
            margins = [z[label] - np.delete(z, label).max() for z in (before @ row, after @ row)]
            assert (arm.writes.signal.flagged[step, label], margins[1] >= 1) == (margins[0] < 1, True)
        np.testing.assert_array_equal(arm.params[step, old + 10 :], arm.params[0, old + 10 :])
    assert shadow.writes.commits[-1] > 0
    np.testing.assert_array_equal(shadow.params, shadow.unwritten[0])


@pytest.mark.slow
def test_the_loss_with_replay_and_distillation_from_the_last_tasks_end():
    tasks = clusters(5, 2, 5)
    learner = Continual(tasks, batch_size=4, epochs=2, head_rate=0.1, replay=Replay(8, 3), fiber=None)
    learner = learner.replace(
        distillation=Distillation(0.7, 3.0, until=14), encoder=continual.Encoder(room=2)
    )
    assert learner.schedule.ends == [6, 12, 16]
    states, metrics = jax.tree.map(np.asarray, history(learner, 16, draws))
    inputs = np.pad(tasks.train.inputs, ((0, 0), (0, 1)), constant_values=1)
    for step in range(1, 16):
        current, replayed = (rows.ids[step][rows.live[step]] for rows in (states.batch, states.replayed))
        ids, old = np.concatenate([current, replayed]), step // 6 * 2
        logits = inputs[ids] @ states.params[step - 1, : old + 2].T
        loss = -scipy.special.log_softmax(logits, 1)[np.arange(len(ids)), tasks.train.labels[ids]].mean()
        if 6 <= step < 14:
            heads = states.params[[step // 6 * 6 - 1, step - 1], :old]
            teacher, student = (scipy.special.softmax(inputs[current] @ head.T / 3, 1) for head in heads)
            loss += 0.7 * 9 * scipy.stats.entropy(teacher, student, axis=1).mean()
        assert metrics["loss"][step] == pytest.approx(loss, abs=1e-5)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(24)(x))
        return nn.Dropout(0.3, deterministic=not train)(jnp.tanh(x))


@pytest.mark.slow
def test_replay_leaves_the_current_rows_dropout_alone():
    """With rates of zero, a step's loss depends only on its rows and their masks."""
    learner = Continual(
        clusters(4, 4, 8), FlaxEncoder(Network()), 32, encoder_rate=0, head_rate=0, fiber=None
    )
    absent, off = (
        history(learner.replace(replay=each), 4)[1]["loss"] for each in (Replay(1, 0), Replay(until=0))
    )
    np.testing.assert_allclose(absent, off, rtol=1e-6)
    assert abs(np.diff(off)).min() > 1e-4


@pytest.mark.slow
def test_the_probes_agree_with_the_chain_rule_and_finite_differences():
    sizes = {"batch_size": 6, "epochs": 2, "encoder_rate": 0.01, "head_rate": 0.02, "replay": Replay(16, 4)}
    learner = Continual(clusters(6, 2, 8), FlaxEncoder(Network()), fiber=Fiber(3.0, 9.0, 3), **sizes)
    states = history(learner, 12)[0]
    state = jax.tree.map(lambda x: x[8], states)
    before, after = state.unwritten[0], state.params["head"]
    assert state.writes.commits == 1

    found = jax.jit(continual.gradient_change)(learner, state)
    inputs, labels = learner.tasks.train.take(state.batch.ids[state.batch.live])
    residuals = scipy.special.softmax(learner.features(state, inputs) @ before[:4].T, 1) - np.eye(4)[labels]
    change, size = (np.linalg.norm(residuals @ head[:4, :-1]) for head in (after - before, before))
    assert found["feature_gradient_change"] == pytest.approx(change / size, rel=1e-3)
    assert max(found["logit_change"], found["head_gradient_change"]) < 1e-4 < 0.1 < change / size

    parent = continual.undo_write(state)
    value = jax.jit(continual.future_value(learner, parent, 3))
    later = jax.tree.map(lambda x: x[11], states)
    trained = learner.evaluate(continual.undo_write(later), None)["cross_entropy"]
    assert value(after) == pytest.approx(-float(trained), abs=1e-5)
    slope = float(value(before + 0.003 * (after - before)) - value(before - 0.003 * (after - before))) / 0.006
    assert continual.first_order_value(learner, state, 3) == pytest.approx(slope, rel=0.02)
    gradient = continual.future_sensitivity(learner, parent, 3)
    assert jnp.vdot(gradient, after - before) == pytest.approx(slope, rel=0.02)


@pytest.mark.slow
def test_bert_with_distillation_and_writes_keeps_its_types_and_vmaps_over_arms():
    rng, labels = np.random.default_rng(0), np.arange(24) % 4
    tokens = np.where(np.arange(6) < rng.integers(3, 7, (24, 1)), rng.integers(30, size=(24, 6)), PAD)
    tasks = Tasks.of((tokens, labels), (tokens, labels), classes_per_task=2)
    encoder = continual.BertEncoder(Architecture(30, 6, 16, 1, 2, 16, "mean"), room=16)
    parts = {
        "replay": Replay(8, 2, swap=True),
        "distillation": Distillation(),
        "fiber": Fiber(cap=9.0, period=2),
    }
    learner = strengthen(Continual(tasks, encoder, 5, 2, **parts))
    with jax.enable_x64(True):
        first = jax.eval_shape(learner.init, jax.random.key(0))
        assert first == jax.eval_shape(learner.update, first, np.int32(0))[0]

    options = {"steps": 12, "evaluations": 1, "sweep": {"fiber.until": [0, 99]}, "progress": False}
    with jax.default_matmul_precision("highest"):
        lone, together = (scst.train(learner, 2, block_size=size, **options).metrics for size in (1, 4))
    assert (lone["commits"] > 0).values.ravel().tolist() == [False, False, True, True]
    np.testing.assert_allclose(together.to_array(), lone.to_array(), rtol=1e-3)
