"""Error rates. Of 200 tests at the 5% level, 3 to 19 reject with probability 0.995."""

import numpy as np
import pytest

from scst_jax import analysis
from scst_jax.benchmarks.plsc_errors import DESIGNS, Design, counts, simulate

QUICK = {"draws": 39, "held_out": False}


def stationary(*quick):
    """The designs without drift. All but those named are slow."""
    names = (name for name, design in DESIGNS.items() if not design.drifts)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def test_independent_pairs_with_a_shared_clock_have_a_dimension_one_time_in_twenty():
    assert 3 <= np.count_nonzero(counts(Design(), planted=0, pairs=200)) <= 19


@pytest.mark.parametrize("name", stationary("episodes, masked", "episodes, covariates", "continuous"))
def test_no_default_null_is_too_easily_beaten(name):
    assert np.count_nonzero(counts(DESIGNS[name], planted=0, pairs=200, **QUICK)) <= 19


@pytest.mark.parametrize("name", stationary("episodes"))
def test_planted_dimensions_are_found_and_no_more(name):
    found = counts(DESIGNS[name], planted=2, pairs=200, **QUICK)
    assert np.sum(found > 2) <= 19
    assert np.sum(found == 2) >= (50 if DESIGNS[name].spikes else 150)  # Sparse counts carry little signal.


@pytest.mark.filterwarnings("ignore:Few held-out steps")
@pytest.mark.parametrize("design", [Design(4), Design(6, masked=True, covariates=2), Design(1, 300)])
def test_the_held_out_correlation_of_unrelated_recordings_averages_zero(design, rng, key):
    found = [analysis.plsc(**simulate(rng, design), key=key, draws=0) for _ in range(100)]
    held_out = [each.top_correlation for each in found]
    assert abs(np.mean(held_out)) < 3 * np.std(held_out) / 10
    assert np.mean([each.in_sample_correlations[0] for each in found]) > 0.6
