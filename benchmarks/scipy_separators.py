"""The baseline of the separator cases: a loop of `brentq` calls on plain floats, with implicit derivatives.

It is told a bracket that holds exactly one root, which `theory.separator` has to find for itself.
"""

import json
import math
import sys
import time
from typing import Any

import numpy as np
from scipy.optimize import brentq

LOW = (3 - math.sqrt(5)) / 2


def plain(delta: float) -> tuple[float, dict[str, float]]:
    """Equations 23 and 24."""
    p = brentq(lambda p: delta - (1 - 2 * p) / 4 * ((p * (1 - p)) ** -2 - 1), LOW, 1 - LOW)
    chi = p * (1 - p)
    return p, {"delta": -2 / (chi**-2 - 1 + (1 - 2 * p) ** 2 / chi**3)}


def combined(
    delta: float, floor: float, entropy: float, overlap_penalty: float, replay_fraction: float
) -> tuple[float, dict[str, float]]:
    """Propositions 16 to 18, with the gap's partial derivatives by forward differences."""

    def gap(s: float, floor: float, entropy: float, penalty: float, replay: float) -> float:
        p = floor + (1 - 2 * floor) * s
        r = p + replay * (0.5 - p)
        ratio = (1 + 2 * penalty) / ((r + penalty) * (1 - r + penalty))
        order = (1 - 2 * r) / 4 * ((1 + penalty) * ratio**2 - 1 / (1 + penalty))
        return delta - order + entropy * math.log((1 - p) / p)

    setting = floor, entropy, overlap_penalty, replay_fraction
    point = [brentq(gap, 0.2, 0.5, setting), *setting]
    slopes = [gap(*[*point[:i], point[i] + 1e-8, *point[i + 1 :]]) / 1e-8 for i in range(5)]
    names = "delta", "floor", "entropy", "overlap_penalty", "replay_fraction"
    return point[0], {name: -slope / slopes[0] for name, slope in zip(names, [1, *slopes[1:]], strict=True)}


def main(case: dict[str, Any]) -> dict[str, Any]:
    interventions, (low, high) = case["interventions"], case["delta"]
    deltas = np.linspace(low, high, case["count"]).tolist()
    solve: Any = combined if interventions else plain
    start = time.perf_counter()
    solutions = [solve(delta, **interventions) for delta in deltas]
    seconds = time.perf_counter() - start
    values, gradients = zip(*solutions, strict=True)
    return {
        "compile_seconds": 0.0,
        "run_seconds": seconds,
        "outcomes": [float(np.mean(values))],
        "mean_gradients": {name: float(np.mean([each[name] for each in gradients])) for name in gradients[0]},
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
