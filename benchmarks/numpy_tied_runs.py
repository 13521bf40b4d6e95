"""The baseline of those cases: NumPy, with gradients in closed form and each batch as one matrix.

The bridge's episodes are drawn and laid out before the clock starts, since all runs of a seed share them.
Our side's time includes drawing them.
"""

import json
import math
import sys
import time
from typing import Any

import jax
import numpy as np

from scst_jax.benchmarks.tied_runs import FIRST_CODE, bridge_runs, grid_runs
from scst_jax.theory import bridge, closed_loop

Array = np.ndarray
ON_S, ON_E = np.array([[[0, 0, 1], [0, 0, 1], [1, 1, 0]], [[0, 1, 1], [1, 0, 0], [1, 0, 0]]])
FEATURES = np.arange(3)[:, None]


def unit(code: Array) -> Any:
    return code / np.sqrt((code * code).sum(axis=-2, keepdims=True))


def final_return(code: Array, p: Any, delta: Any, variance: float = 0.0) -> Any:
    gram, together = code.mT @ code, np.multiply.outer(1 - p, ON_S) + np.multiply.outer(p, ON_E)
    lengths = np.diagonal(gram, axis1=-2, axis2=-1)
    alone = (lengths - 1) ** 2 + variance * lengths
    return p * delta - (together * (gram**2 + alone[..., None])).sum(axis=(-2, -1)) / 2


def exact_run(delta: Any, start: Any) -> Any:
    """One run from numbers, or a batch from arrays."""
    steps, code_steps, code_rate, actor_rate = closed_loop.Schedule()
    code, logit, p = unit(FIRST_CODE), np.log(start / (1 - start)), start
    for _ in range(steps):
        pull = 2 * code_rate * (ON_S + np.multiply.outer(p, ON_E - ON_S))
        for _ in range(code_steps):
            code = unit(code - code @ (pull * (code.mT @ code)))
        gram = code.mT @ code
        logit = np.clip(logit + actor_rate * (delta - gram[..., 0, 1] ** 2 + gram[..., 1, 2] ** 2), -60, 60)
        p = 1 / (1 + np.exp(-logit))
    return final_return(code, p, delta)


def lay_out(key: Any, schedule: bridge.Schedule) -> list[Any]:
    """For each step and batch: the routes, the noise, and the mask and the inputs on either branch."""
    steps = []
    for step in range(schedule.warmup + schedule.steps):
        episodes = bridge.step_episodes(key, step, schedule.code_steps, schedule.batch_size)
        route, exclusive, values, noise = map(np.asarray, episodes)
        branches = []
        for own_pair in (1, 0):
            pair = np.where(exclusive, own_pair, 2)[:, None]
            first, second = pair == FEATURES, (pair + 1) % 3 == FEATURES
            inputs = first * values[0, :, None] + second * values[1, :, None]
            branches.append(np.stack([first | second, inputs], axis=1))
        steps.append([*zip(route, schedule.noise * noise.swapaxes(0, 1).copy(), *branches, strict=True)])
    return steps


def sampled_run(
    steps: list[Any], code: Array, delta: float, start: float, floor: float, dim: int, constrained: bool
) -> Any:
    schedule, logit, errors = bridge.Schedule(), math.log(start / (1 - start)), [0.0, 0.0]
    code, p = unit(code[:dim]) if constrained else code[:dim], floor + (1 - 2 * floor) * start
    for step, batches in enumerate(steps):
        for index, (route, noise, on_s, on_e) in enumerate(batches):
            takes_e = route < p
            mask, inputs = np.where(takes_e, on_e, on_s)
            hidden = code @ inputs + noise[:dim]
            residual = mask * (code.T @ hidden - inputs)
            if index < schedule.code_steps:
                gradient = hidden @ residual.T + code @ (residual @ inputs.T)
                code = code - 2 * schedule.code_rate / len(route) * gradient
                code = unit(code) if constrained else code
        losses = (residual * residual).sum(axis=0)
        for branch, taken in enumerate((~takes_e, takes_e)):
            if count := np.count_nonzero(taken):
                errors[branch] += (1 - schedule.averaging) * (float(losses @ taken) / count - errors[branch])
        if step >= schedule.warmup:
            logit += schedule.actor_rate * (delta - errors[1] + errors[0])
            p = floor + (1 - 2 * floor) / (1 + math.exp(-logit))
    return final_return(code, p, delta, schedule.noise**2)


def main(case: dict[str, Any]) -> dict[str, Any]:
    if case["study"] == "bridge":
        key = jax.random.key(0)
        steps, code = lay_out(key, bridge.Schedule()), np.asarray(bridge.first_code(key))
        runs = zip(*(np.asarray(field).tolist() for field in bridge_runs(case["runs"])), strict=True)
        start = time.perf_counter()
        returns = [sampled_run(steps, code, *run) for run in runs]
    else:
        deltas, starts = map(np.asarray, grid_runs(case["runs"])[:2])
        start = time.perf_counter()
        returns = exact_run(deltas, starts) if case.get("batched") else [*map(exact_run, deltas, starts)]
    seconds = time.perf_counter() - start
    return {
        "compile_seconds": 0.0,
        "run_seconds": seconds,
        "outcomes": [*map(float, returns[: case["sample"]])],
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
