"""Every side of the Fiber cases: the certified write, and two uncertified ones in NumPy's float64.

The NumPy sides are handed the stacked rows and the targets in float64, and are timed on the solve alone.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

ROUNDS = 9


def writer(case: dict[str, Any]) -> Callable[[], Any]:
    """A function that makes one write, and returns its norm."""
    rng, m, classes, d = np.random.default_rng(0), case["protected"], case["classes"], case["d"]
    rows = (rng.normal(size=(m + case["history"], d)) + rng.normal(size=d)).astype(np.float32)
    head = rng.normal(0, 0.5 / np.sqrt(d), (classes, d)).astype(np.float32)
    labels = np.arange(case["history"], dtype=np.int32)

    if case["method"] == "certified":
        from scst_jax.theory import fiber

        def certified() -> Any:
            result = fiber.write(head, rows[:m], rows[m:], labels)
            assert int(result.outcome) == fiber.Outcome.COMMITTED
            return result.norm

        return certified

    stacked, own = rows.astype(np.float64), np.eye(classes)[labels]
    logits = stacked[m:] @ head.T
    margins = (logits * own).sum(1) - np.where(own, -np.inf, logits).max(1)
    lifts = np.where(margins < 1, 1 + 2.0**-10 - margins, 0)
    targets = np.concatenate([np.zeros((m, classes)), lifts[:, None] * (own - 1 / classes)])

    def projected() -> Any:
        null = np.linalg.svd(stacked[:m].T @ stacked[:m])[0][:, m:]
        return np.linalg.norm(np.linalg.pinv(stacked[m:] @ (null @ null.T)) @ targets[m:])

    return (
        projected
        if case["method"] == "projector"
        else lambda: np.linalg.norm(np.linalg.lstsq(stacked, targets, rcond=None)[0])
    )


def main(case: dict[str, Any]) -> dict[str, Any]:
    write = writer(case)
    start = time.perf_counter()
    norm = float(write())
    times = [time.perf_counter()]
    for _ in range(ROUNDS):
        for _ in range(case["count"]):
            write()
        times.append(time.perf_counter())
    return {
        "compile_seconds": times[0] - start if case["method"] == "certified" else 0.0,
        "run_seconds": statistics.median(np.diff(times).tolist()),
        "outcomes": [norm],
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
