"""Our side of the `closed-loop` and `bridge` cases, and the runs that both sides simulate."""

import json
import statistics
import sys
import time
from typing import Any

import jax
import numpy as np

from scst_jax.theory import bridge, closed_loop

FIRST_CODE = np.random.default_rng(0).normal(size=(2, 3))


def grid_runs(count: int) -> closed_loop.Setting:
    """A longer list of runs begins with a shorter one, so a slow contender can time a sample."""
    delta, start = np.random.default_rng(1).uniform([0.05, 0.02], [0.95, 0.98], (count, 2)).T
    return closed_loop.Setting(delta, start)


def bridge_runs(count: int) -> bridge.Setting:
    """The three arms take turns."""
    delta, start = grid_runs(count)[:2]
    arm = np.arange(count) % 3
    return bridge.Setting(delta, start, np.full(count, 0.05), np.where(arm == 2, 3, 2), arm == 0)


def main(case: dict[str, Any]) -> dict[str, Any]:
    jax.config.update("jax_enable_x64", case["study"] == "closed-loop")
    grid, arms = grid_runs(case["runs"]), bridge_runs(case["runs"])
    times = [time.perf_counter()]
    for _ in range(4):
        if case["study"] == "closed-loop":
            ends = closed_loop.closed_loop(FIRST_CODE, grid, closed_loop.Schedule())
        else:
            ends = bridge.sampled_loop(jax.random.key(0), arms, bridge.Schedule())
        jax.block_until_ready(ends)
        times.append(time.perf_counter())
    first, *later = np.diff(times).tolist()
    return {
        "compile_seconds": max(0.0, first - statistics.median(later)),
        "run_seconds": statistics.median(later),
        "outcomes": ends.expected_return(grid.delta)[: case["sample"]].tolist(),
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
