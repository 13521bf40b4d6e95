"""Our side of the separator cases: `value_and_grad` of `theory.separator`, under `vmap` and `jit`."""

import json
import statistics
import sys
import time
from typing import Any

import jax
import numpy as np

from scst_jax import theory


def main(case: dict[str, Any]) -> dict[str, Any]:
    jax.config.update("jax_enable_x64", True)
    lanes = {name: np.full(case["count"], value) for name, value in case["interventions"].items()}
    low, high = case["delta"]
    lanes = jax.device_put(lanes | {"delta": np.linspace(low, high, case["count"])})
    solve = jax.jit(jax.vmap(jax.value_and_grad(lambda lane: theory.separator(**lane))))

    start = time.perf_counter()
    compiled = solve.lower(lanes).compile()
    times = [time.perf_counter()]
    for _ in range(5):
        values, gradients = jax.block_until_ready(compiled(lanes))
        times.append(time.perf_counter())
    return {
        "compile_seconds": times[0] - start,
        "run_seconds": statistics.median(np.diff(times).tolist()),
        "outcomes": [float(np.mean(values))] * case.get("all_exist", True),
        "mean_gradients": {name: float(np.mean(gradient)) for name, gradient in gradients.items()},
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
