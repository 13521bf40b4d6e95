"""PLSC as a NumPy loop over draws, in float32: one product and one set of singular values for each.

It tests rank by rank, which is less work than the step-down test's decomposition of each draw in each round.
"""

import json
import sys
import time
from typing import Any

import numpy as np

from scst_jax.benchmarks.plsc import recordings


def rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[2])


def residuals(values: np.ndarray) -> np.ndarray:
    return values - values.mean(axis=0)


def held_out_correlation(x: np.ndarray, y: np.ndarray) -> float:
    scores = []
    for fold in range(5):
        test = np.arange(len(x)) * 5 // len(x) == fold
        left, _, right = np.linalg.svd(rows(residuals(x[~test])).T @ rows(residuals(y[~test])))
        scores.append([rows(residuals(x[test])) @ left[:, 0], rows(residuals(y[test])) @ right[0]])
    return float(np.corrcoef(np.concatenate(scores, axis=1))[0, 1])


def singular_values(product: np.ndarray) -> np.ndarray:
    """From the Gram matrix, which is quicker than NumPy's SVD."""
    return np.sqrt(np.linalg.eigvalsh(product @ product.T)[::-1].clip(0))


def main(case: dict[str, Any]) -> dict[str, Any]:
    pair, rng = recordings(case), np.random.default_rng(0)
    start = time.perf_counter()
    x, y = (each / each.std(axis=(0, 1)) for each in map(residuals, pair))
    values = np.linalg.svd(rows(x).T @ rows(y))[1]
    null = [singular_values(rows(x).T @ rows(y[rng.permutation(len(y))])) for _ in range(case["draws"])]
    significant = np.cumprod(values > np.quantile(null, 0.95, axis=0)).sum()
    correlation = held_out_correlation(x, y)
    return {
        "compile_seconds": 0.0,
        "run_seconds": time.perf_counter() - start,
        "outcomes": [correlation],
        "significant": int(significant),
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
