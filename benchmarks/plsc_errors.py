"""How often `analysis.plsc` miscounts, on simulated pairs of recordings whose shared dimensions are known.

Run it as `python -m scst_jax.benchmarks.plsc_errors [PAIRS]`.
"""

import sys
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.signal

from scst_jax import analysis

UNITS = 12, 9
AUTOCORRELATION = 0.95


class Design(NamedTuple):
    episodes: int = 20
    """With one, the recording is continuous."""
    time: int = 60
    masked: bool = False
    """Half of the steps, in runs."""
    ragged: bool = False
    covariates: int = 0
    spikes: bool = False
    drifts: bool = False
    """Each unit follows its own random walk through the whole session."""


DESIGNS = {
    "episodes": Design(),
    "episodes, spike counts": Design(spikes=True),
    "episodes, masked": Design(masked=True),
    "episodes, unequal lengths": Design(ragged=True),
    "episodes, covariates": Design(covariates=4),
    "continuous": Design(1, 2000),
    "continuous, masked": Design(1, 2000, masked=True),
    "continuous, covariates": Design(1, 2000, covariates=4),
    "episodes, drifting": Design(drifts=True),
    "continuous, drifting": Design(1, 2000, drifts=True),
}


def smooth_noise(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Stationary AR(1) noise of unit variance, of shape (episodes, time, units)."""
    white, gain = rng.standard_normal(shape), np.sqrt(1 - AUTOCORRELATION**2)
    white[:, 0] /= gain
    return scipy.signal.lfilter([gain], [1, -AUTOCORRELATION], white, axis=1)


def simulate(rng: np.random.Generator, design: Design, planted: int = 0) -> dict[str, Any]:
    """The arguments of `plsc`. Both recordings follow any covariates, and episodes follow one clock."""
    steps = design.episodes, design.time
    shared, covariates = smooth_noise(rng, *steps, planted), smooth_noise(rng, *steps, design.covariates)
    clock = np.sin(np.arange(design.time) / 7)[:, None] * (design.episodes > 1)
    arrays = {}
    for name, units in zip("xy", UNITS, strict=True):
        directions = np.linalg.qr(rng.standard_normal((units, planted)))[0]
        activity = smooth_noise(rng, *steps, units) + 2 * shared @ directions.T
        activity += clock * rng.normal(0, 2, units) + covariates @ rng.standard_normal(
            (design.covariates, units)
        )
        if design.drifts:
            activity += rng.normal(0, 0.1, (np.prod(steps), units)).cumsum(axis=0).reshape(activity.shape)
        arrays[name] = rng.poisson(0.2 * np.logaddexp(0, activity)) if design.spikes else activity
    if design.covariates:
        arrays["covariates"] = covariates
    if design.masked:
        level = smooth_noise(rng, *steps, 1)[..., 0]
        arrays["mask"] = level > np.median(level)
    if design.ragged:
        arrays["mask"] = np.arange(design.time) < rng.integers(design.time // 5, design.time, (steps[0], 1))
    return arrays if design.episodes > 1 else {name: array[0] for name, array in arrays.items()}


def counts(design: Design, planted: int, pairs: int, **options: Any) -> np.ndarray:
    """The number of significant dimensions in each of many pairs."""
    rng, keys = np.random.default_rng(planted), jax.random.split(jax.random.key(0), pairs)
    found = (analysis.plsc(**simulate(rng, design, planted), key=key, **options) for key in keys)
    return np.array([each.significant for each in found])


def main(pairs: int) -> None:
    print(f"{'':32}{'any, of 0':>12}{'over 2, of 2':>14}{'under 2, of 2':>15}")
    rows: list[tuple[str, Design, dict[str, str]]] = [(name, design, {}) for name, design in DESIGNS.items()]
    for name, design, options in [*rows, ("episodes, the report's test", Design(), {"test": "report"})]:
        # Held-out scoring has no part in the test.
        none, two = (counts(design, planted, pairs, held_out=False, **options) for planted in (0, 2))
        print(
            f"{name:32}{np.mean(none > 0):12.1%}{np.mean(two > 2):14.1%}{np.mean(two < 2):15.1%}", flush=True
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
