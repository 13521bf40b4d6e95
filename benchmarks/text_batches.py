"""The batches on which every contender fine-tunes. It needs NumPy alone, so that peers can run it too."""

from typing import Any

import numpy as np

LENGTH, EXAMPLES_PER_CLASS = 32, 100


def make(case: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens padded with -1, labels, and each update's rows, with one more update to warm up on.

    Lengths are like CLINC150's: a mean of 11.4 and a 99th percentile of 22. The second token gives the label.
    """
    rng, count = np.random.default_rng(0), EXAMPLES_PER_CLASS * case["classes"]
    lengths = np.clip(np.rint(rng.gamma(9.5, 1.2, count)), 3, LENGTH)
    tokens, labels = (
        rng.integers(case["vocabulary"], size=(count, LENGTH)),
        np.arange(count) % case["classes"],
    )
    tokens[:, 0], tokens[:, 1] = case["classes"], labels
    tokens[np.arange(LENGTH) >= lengths[:, None]] = -1
    return tokens, labels, rng.integers(count, size=(case["updates"] + 1, case["rows"]))
