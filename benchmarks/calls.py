"""A solver or an analysis, called twice from plain Python: at a usual size, or at a multiple of it."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from scst_jax import analysis, theory
from scst_jax.benchmarks.plsc import recordings


def prepared(name: str, size: int) -> Callable[[], Any]:
    """The call, with its inputs made. It returns one number."""
    if name == "separator":
        deltas = jax.numpy.linspace(0.05, 0.6, 10_000 * size, dtype=np.float32)
        return lambda: theory.separator(deltas).mean()
    if name == "fit_code":
        weights = theory.fitting_weights(theory.construct_trap(8, 3).laws, np.array([0.9, 0.1]))
        return lambda: theory.fit_code(weights, 3, starts=16 * size).loss
    if name == "exact_flow":

        def end(p: jax.Array) -> jax.Array:
            start, times = jax.numpy.stack([1 - p, p]), np.array([0, 5.0])
            return theory.exact_flow(theory.three_feature_response, np.array([0, 0.5]), start, times).policy[
                -1, 1
            ]

        slopes = jax.jit(jax.vmap(jax.grad(end)))
        return lambda: slopes(np.linspace(0.1, 0.9, 100 * size, dtype=np.float32)).mean()
    x, y = recordings({"episodes": 25 * size, "time": 500, "units": 256})
    if name == "cka":
        return lambda: analysis.cka(x, y)
    return lambda: analysis.decode(x, y[..., 0] > 0).balanced_accuracy


def main(case: dict[str, Any]) -> dict[str, Any]:
    call, times = prepared(case["call"], case["size"]), [time.perf_counter()]
    for _ in range(2):
        outcome = float(call())
        times.append(time.perf_counter())
    cold, warm = np.diff(times).tolist()
    return {"compile_seconds": max(0.0, cold - warm), "run_seconds": warm, "outcomes": [outcome]}


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    for changes in settings["series"]:
        print(json.dumps(main(settings | changes) | {"changes": changes}), flush=True)
