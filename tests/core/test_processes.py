"""Runs across real processes: killed, moved between devices, and joined by jax.distributed."""

import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from toys import Walk, assert_same_run

import scst_jax as scst

pytestmark = pytest.mark.cpu
QUIET = {"progress": False, "report": False}
PRELUDE = f"import jax, scst_jax as scst; from toys import Walk; QUIET = {QUIET}\n"


@pytest.fixture
def spawn():
    children = []

    def start(code, **options):
        variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        children.append(subprocess.Popen([sys.executable, "-c", PRELUDE + code], env=variables, **options))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.communicate()


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_run_killed_at_random_moments_ends_as_if_it_had_not_been(kills, spawn, tmp_path):
    walk, steps, rng = Walk(size=200, effort=1_000), 3_000 * kills, random.Random(0)
    checkpoints = tmp_path / "checkpoints"
    options = "checkpoint_every=0, callback=lambda _: print(flush=True), **QUIET"
    code = f"scst.train({walk}, 3, steps={steps}, evaluations={steps // 10}, out='{tmp_path}', {options})"
    torn = 0
    for kill in range(kills):
        child = spawn(code, stdout=subprocess.PIPE)
        assert child.stdout.readline()  # It is training.
        time.sleep(rng.uniform(0, 0.8))
        while kill % 2 and child.poll() is None and not any(checkpoints.glob(".partial-*")):
            time.sleep(0.001)
        child.kill()
        assert child.wait() == -9
        torn += any(checkpoints.glob(".partial-*"))
        code = f"scst.resume('{tmp_path}', {walk}, steps={steps}, {options})"
    assert torn >= kills // 2
    whole = scst.train(walk, 3, steps=steps, evaluations=steps // 10, **QUIET)
    assert_same_run(scst.resume(tmp_path, walk, **QUIET), whole)
    assert not any(checkpoints.glob(".partial-*"))


def test_a_run_moves_from_four_devices_to_one_and_to_three(spawn, tmp_path):
    seeds = [9, 2, 7, 0, 5, 3, 8]

    def on(count, call):
        code = (
            f"jax.config.update('jax_num_cpu_devices', {count}); scst.{call}, devices=jax.devices(), **QUIET)"
        )
        assert spawn(code).wait(timeout=120) == 0

    on(4, f"train(Walk(), {seeds}, steps=100, evaluations=1, out='{tmp_path}'")
    scst.resume(tmp_path, Walk(), steps=200, **QUIET)
    on(3, f"resume('{tmp_path}', Walk(), steps=300")
    assert_same_run(scst.load(tmp_path, Walk()), scst.train(Walk(), seeds, steps=300, evaluations=3, **QUIET))


def test_two_joined_processes_give_one_processes_results_in_one_folder(spawn, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    code = """
import os, pathlib, pytest, signal, time
jax.distributed.initialize("{address}", 2, {index}, coordinator_bind_address="{address}")
seen = set()
run = scst.train(Walk(), 5, steps=100, out="{out}/parent", callback=lambda row: seen.add(row["seed"]))
assert run.finished and seen == set(range({index}, 5, 2))
scst.fork(run, dict(a=dict(), b=dict(drift=2)), steps=50, out="{out}/fork", **QUIET)
assert scst.resume("{out}/fork", Walk(), steps=100, **QUIET).finished

# The first process has finished its share when the job is told to stop.
def stop_both(row):
    if row["effort"]:
        time.sleep(1)
        for pid in pathlib.Path("{out}").glob("*.pid"):
            os.kill(int(pid.stem), signal.SIGTERM)
            pid.unlink()

pathlib.Path("{out}", str(os.getpid()) + ".pid").touch()
with pytest.raises(scst.Interrupted):
    sweep = dict(effort=[0, 200_000])
    scst.train(Walk(), steps=50_000, sweep=sweep, evaluations=500, out="{out}/stopped", callback=stop_both)
with pytest.raises(OSError, match="refused"):
    scst.runner.hosts.once(lambda: open("{out}/absent/refused"))
"""
    children = [spawn(code.format(address=address, index=index, out=tmp_path)) for index in range(2)]
    assert [child.wait(timeout=180) for child in children] == [0, 0]
    parent = scst.train(Walk(), 5, steps=100, **QUIET)
    assert_same_run(scst.load(tmp_path / "parent", Walk()), parent)
    arms = scst.fork(parent, {"a": {}, "b": {"drift": 2}}, steps=100, **QUIET)
    assert_same_run(scst.load(tmp_path / "fork", Walk()), arms)
    assert (tmp_path / "parent" / "report.html").exists()
    quick, slow = scst.load(tmp_path / "stopped").status["steps_done"].values.ravel()
    assert 0 < slow < quick == 50_000
