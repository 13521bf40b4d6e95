"""The `diagnose` cases: one call with the default search, on a task with two actions."""

import json
import sys
import time
from typing import Any

import jax
import numpy as np

from scst_jax import theory

DENSITIES = {"dense": 1.0, "sparse": 0.05}


def task(kind: str, features: int, dim: int) -> tuple[np.ndarray, float]:
    """The laws, and the second action's lead in base reward."""
    if kind == "partition":
        construction = theory.construct_trap(features, dim, equal_frequencies=True)
        return construction.laws, construction.window / 2
    weights, draws = np.random.default_rng(0).random((2, 2, features, features))
    upper = np.triu(weights * (draws < DENSITIES[kind]), 1)
    return (upper + upper.swapaxes(1, 2)) / upper.sum(axis=(1, 2), keepdims=True), 0.005


def main(case: dict[str, Any]) -> dict[str, Any]:
    laws, delta = task(case["laws"], case["features"], case["dim"])
    compiling = []

    def note(event: str, duration_secs: float, **_: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            compiling.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(note)
    start = time.perf_counter()
    diagnosis = theory.diagnose(laws, np.array([0, delta]), case["dim"])
    return {
        "compile_seconds": sum(compiling),
        "run_seconds": time.perf_counter() - start - sum(compiling),
        "outcomes": [diagnosis.margins.feedback[0]],
        "trapped": diagnosis.trapped.tolist(),
        "converged": diagnosis.converged.tolist(),
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
