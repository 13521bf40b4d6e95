import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from toys import Corridor, Network, Walk, assert_same_run, small_ppo

import scst_jax as scst
from scst_jax import ConfigError, StorageError
from scst_jax.runner import directory

QUIET = {"progress": False, "report": False}
WALK = Walk(size=2_000)
FORMAT_1 = Path(__file__).parent / "format-1"


def train(steps, learner=WALK, **options):
    return scst.train(learner, 3, steps=steps, evaluations=steps // 50, **QUIET | options)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def stored(tmp_path):
    """A run with checkpoints at steps 100 and 200."""
    train(100, out=tmp_path)
    scst.resume(tmp_path, WALK, steps=200, **QUIET)
    return tmp_path


def test_a_run_opens_whole_without_its_learner_and_trains_with_it(stored):
    bare, expected = scst.load(stored), train(200)
    assert bare.metrics.identical(expected.metrics)
    np.testing.assert_array_equal(bare.state["position"], expected.state["position"])
    with pytest.raises(ConfigError, match=r"your own Walk.*learner="):
        scst.resume(stored, steps=300)
    assert_same_run(scst.resume(stored, WALK, steps=300, **QUIET), train(300))


def test_own_parts_are_recognised_when_they_are_built_again(tmp_path):
    def build(rate=0.01, **env):
        return small_ppo(Corridor(**env), network=Network(), optimizer=optax.sgd(rate))

    scst.train(build(), steps=64, out=tmp_path, **QUIET)
    assert scst.load(tmp_path).state["params"]["encoder"]["kernel"].shape == (1, 3, 8)
    assert scst.load(tmp_path, build()).state.params["encoder"]["kernel"].shape == (1, 3, 8)
    with pytest.raises(ConfigError, match=r"learner.env.cost was 0.1 but is now 0.5"):
        scst.resume(tmp_path, build(cost=0.5))
    with pytest.raises(ConfigError, match=r"learner.optimizer was"):
        scst.resume(tmp_path, build(rate=0.02))


def test_keys_of_another_kind_survive(tmp_path):
    class Rbg(Walk):
        def init(self, key):
            return super().init(jax.random.key(jax.random.bits(key), impl="rbg"))

    train(100, Rbg(), out=tmp_path)
    assert_same_run(scst.resume(tmp_path, Rbg(), steps=200, **QUIET), train(200, Rbg()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("on_disk", [True, False])
def test_a_signal_leaves_a_run_that_resumes_exactly(number, on_disk, tmp_path):
    walk, handler, sent = Walk(effort=3_000), signal.getsignal(number), []

    def send_once(_):
        if not sent:
            sent.extend(signal.raise_signal(number) for _ in range(2))  # A quick repeat changes nothing.

    with pytest.raises(scst.Interrupted) as stop:
        train(10_000, walk, out=tmp_path if on_disk else None, callback=send_once)
    run = stop.value.run
    assert not run.finished
    assert run.state["position"].shape == (3, 3)
    assert signal.getsignal(number) is handler
    assert_same_run(scst.resume(run, **QUIET), train(10_000, walk))


@pytest.mark.parametrize("victim", ["manifest.json", "history.npz", "state/**/d/*"])
@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[::-1]], ids=["cut", "scrambled"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(stored, victim, damage):
    file = max(max((stored / "checkpoints").iterdir()).glob(victim), key=lambda file: file.stat().st_size)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.warns(UserWarning, match="damaged.*last good checkpoint"):
        run = scst.resume(stored, WALK, steps=300, **QUIET)
    assert_same_run(run, train(300))


def test_a_full_disk_is_reported_and_damages_nothing(stored):
    before, limits = contents(stored / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(StorageError, match="Could not write a checkpoint"):
            scst.resume(stored, WALK, steps=300, **QUIET)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(stored / "checkpoints") == before
    assert_same_run(scst.resume(stored, WALK, **QUIET), train(300))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace('"drift": 1.0', '"drift": 2.0'), "has been changed"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 99'), "format version 99"),
        (lambda text: text[:100], "is damaged"),
    ],
)
def test_an_edited_config_is_refused(stored, edit, message):
    config = stored / "config.json"
    config.write_text(edit(config.read_text()))
    before = contents(stored)
    with pytest.raises(StorageError, match=message):
        scst.resume(stored, WALK, steps=300)
    assert contents(stored) == before


def test_a_second_writer_is_refused_but_a_reader_is_not(stored):
    with directory.locked(stored, new=False):
        with pytest.raises(StorageError, match="Another process"):
            scst.resume(stored, WALK, steps=300)
        assert scst.load(stored).finished


def test_a_wrong_path_or_missing_checkpoints_never_start_afresh(stored):
    with pytest.raises(StorageError, match="holds no run"):
        scst.resume(stored / "elsewhere")
    assert not (stored / "elsewhere").exists()
    shutil.rmtree(stored / "checkpoints")
    assert scst.load(stored).metrics.identical(train(200).metrics)
    with pytest.raises(StorageError, match="no checkpoints"):
        scst.resume(stored, WALK, steps=300)


def test_old_checkpoints_are_retired(stored):
    for steps in (300, 400):
        scst.resume(stored, WALK, steps=steps, **QUIET)
    assert len(list((stored / "checkpoints").iterdir())) == 2


def test_a_report_escapes_users_text_and_names_failures(tmp_path):
    sweep = {"drift": {"<script>$\\x{": 1.0}}
    with pytest.warns(RuntimeWarning):
        train(100, Walk(noise=0, fails=1), sweep=sweep, out=tmp_path, report=True)
    page, summary = (
        (tmp_path / "report.html").read_text(),
        json.loads((tmp_path / "summary.json").read_text()),
    )
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "data:image/png;base64" in page
    final = next(each for each in summary["final"] if each["metric"] == "first")
    assert (final["mean"], final["seeds"], final["left_out"]) == (10, 2, 1)


def test_a_run_of_format_1_opens_and_resumes(tmp_path):
    """The folder was written by:

    scst train ppo --env gymnax/CartPole-v1 --seeds 2 --steps 128 --sweep learning_rate=0,0.01
        --num-envs 4 --rollout-steps 16 --network.hidden 8 --normalize-observations
    """
    path = shutil.copytree(FORMAT_1, tmp_path / "run")
    old = scst.load(path)
    assert old.metrics.identical(directory.read_dataset(path / "metrics.nc")[list(old.metrics)])
    params = old.state.params
    norms = np.sqrt(sum((x.reshape(2, 2, -1) ** 2).sum(-1) for x in jax.tree.leaves(params)))
    np.testing.assert_allclose(norms, old.metrics["parameter_norm"].isel(step=-1), rtol=1e-5)

    new = scst.resume(path, steps=256, **QUIET)
    assert new.metrics.isel(step=[0, 1]).identical(old.metrics)
    np.testing.assert_array_equal(new.state.normalizer.batches, 4)
    before, after = (each["critic"]["hidden_0"]["kernel"] for each in (params, new.state.params))
    assert (before == after).all((1, 2, 3)).tolist() == [True, False]


def test_an_arms_own_function_is_never_mistaken_for_the_parents(tmp_path):
    class Pushed(Walk):
        push: object = None

        def update(self, state, iteration):
            return super().update(state | {"position": state["position"] + self.push()}, iteration)

    learner, harder = Pushed(push=lambda: 1.0), lambda: 100.0
    parent, arms = train(100, learner), {"same": {}, "harder": {"push": harder}}
    scst.fork(parent, arms, steps=50, out=tmp_path, **QUIET)
    with pytest.raises(ConfigError, match="external="):
        scst.resume(tmp_path, learner, steps=100)
    resumed = scst.resume(scst.load(tmp_path), learner, steps=100, external=[harder], **QUIET)
    assert_same_run(resumed, scst.fork(parent, arms, steps=100, **QUIET))


def test_fingerprints_tell_settings_apart_and_hold_across_processes():
    code = """
import enum, gymnax, optax
from scst_jax.runner.fingerprints import fingerprint
schedules = [optax.linear_schedule(1, 0, 9), optax.linear_schedule(0, 1, 9)]
schedules += [optax.piecewise_constant_schedule(1, {step: 0.5}) for step in (1, 2)]
own = [lambda x: optax.adam(x), lambda x: optax.sgd(x), lambda x: x in {"a", "b", "c"}]
catches = [gymnax.make("Catch-bsuite", rows=rows)[0] for rows in (5, 10)]
print(*map(fingerprint, [*schedules, *map(optax.adamw, schedules), *own, *catches, *enum.Enum("E", "a b")]))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", code]).split() for _ in range(2))
    assert first == second
    assert len(set(first)) == 15


@pytest.mark.parametrize("damage", [lambda x: x[:9], lambda x: x[::-1]], ids=["cut", "scrambled"])
@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_a_finished_run_with_damaged_states_keeps_its_metrics_and_can_be_mended(stored, damage):
    file = max(max((stored / "checkpoints").iterdir()).glob("**/d/*"), key=lambda file: file.stat().st_size)
    file.write_bytes(damage(file.read_bytes()))
    run = scst.load(stored, WALK)
    assert run.metrics.identical(train(200).metrics)
    with pytest.raises(StorageError):
        run.state  # noqa: B018
    assert_same_run(scst.resume(stored, WALK, **QUIET), train(200))


def test_a_run_without_checkpoints_continues_from_memory_and_stays_as_it_was(tmp_path):
    run = train(100, out=tmp_path, checkpoint_every=None)
    assert_same_run(scst.resume(run, steps=200, **QUIET), train(200))
    assert_same_run(run, train(100))
    with pytest.raises(StorageError, match="no checkpoints"):
        scst.resume(run, steps=300)
