"""Our side of the `plsc` cases, and the recordings that both sides analyse."""

import json
import statistics
import sys
import time
from typing import Any

import numpy as np
import scipy.signal


def recordings(case: dict[str, Any]) -> list[np.ndarray]:
    """Two float32 recordings of autocorrelated noise, with a clock and three planted dimensions in common."""
    rng = np.random.default_rng(0)

    def noise(units: int) -> np.ndarray:
        white = rng.standard_normal((case["episodes"], case["time"], units), np.float32)
        return scipy.signal.lfilter(
            np.array([0.6], np.float32), np.array([1, -0.8], np.float32), white, axis=1
        )

    shared = 0.2 * (noise(3) + np.sin(np.arange(case["time"], dtype=np.float32) / 20)[:, None])
    return [noise(case["units"]) + shared @ rng.standard_normal((3, case["units"]), np.float32) for _ in "xy"]


def main(case: dict[str, Any]) -> dict[str, Any]:
    import jax  # Here, so that the NumPy side can import the recordings without it.

    from scst_jax import analysis

    (x, y), key, times = recordings(case), jax.random.key(0), [time.perf_counter()]
    for _ in range(1 + case["repeats"]):
        correlation, significant, *_ = analysis.plsc(x, y, key=key, draws=case["draws"])
        times.append(time.perf_counter())
    first, *later = np.diff(times).tolist()
    return {
        "compile_seconds": max(0.0, first - statistics.median(later)),
        "run_seconds": statistics.median(later),
        "outcomes": [correlation],
        "significant": significant,
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
