import itertools

import numpy as np
import pytest
import scipy.stats
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from scst_jax import ConfigError, stats


def test_the_percentile_interval_is_that_of_every_possible_resample():
    values = np.array([0.0, 1, 3, 7, 12])
    every = np.mean(list(itertools.product(values, repeat=5)), axis=1)
    estimate = stats.interval(values, method="percentile", resamples=200_000)
    np.testing.assert_allclose(estimate[:3], [4.6, *np.quantile(every, [0.025, 0.975])], atol=0.01)


@pytest.mark.parametrize("seeds", [2, 4, 8])
def test_the_default_interval_keeps_its_coverage_with_few_seeds(seeds):
    samples = np.random.default_rng(0).normal(size=(seeds, 1500))
    expanded, plain = (stats.interval(samples, method=m, resamples=2000) for m in ("expanded", "percentile"))
    assert 0.93 < ((expanded.low < 0) & (expanded.high > 0)).mean() < 0.97
    assert ((plain.low < 0) & (plain.high > 0)).mean() < 0.91


@given(st.integers(1, 200), st.floats(0, 1))
def test_binomial_intervals_are_scipys_exact_ones(trials, share):
    count = round(share * trials)
    expected = [count / trials, *scipy.stats.binomtest(count, trials).proportion_ci()]
    np.testing.assert_allclose(stats.binomial(count, trials)[:3], expected, atol=1e-9)
    np.testing.assert_allclose(stats.binomial(np.arange(trials) < count)[:3], expected, atol=1e-9)


def test_contrasts_cancel_what_a_seed_shares():
    shared = 100 * np.random.default_rng(0).normal(size=400)
    cells = {"neither": 0, "first": 1, "second": 2, "both": 7}
    values = xr.DataArray(np.add.outer(list(cells.values()), shared), {"arm": list(cells)}, ["arm", "seed"])
    np.testing.assert_allclose(stats.paired(values, "second", "neither")[:3], 2)
    np.testing.assert_allclose(stats.interaction(values, "both", "first", "second", "neither")[:3], 4)
    apart = stats.unpaired(values.sel(arm="second"), values.sel(arm="neither"))
    assert apart.high - apart.low == pytest.approx(2 * 1.96 * shared.std() * (2 / 400) ** 0.5, rel=0.05)
    with pytest.raises(ConfigError, match="Did you mean 'second'"):
        stats.paired(values, "secnd", "neither")


def test_the_interquartile_mean_ignores_both_tails():
    values = [1000, 2, 3, -50, 4, 7, 1, 90]
    assert (
        stats.interquartile_mean(values)
        == stats.interval(values, statistic=stats.interquartile_mean).value
        == 4
    )


def test_a_failed_seed_is_never_dropped_silently():
    values = xr.DataArray([1, np.nan, 3], {"seed": [5, 6, 7]})
    with pytest.raises(ConfigError, match=r"Seeds \[6\]"):
        stats.interval(values)
    estimate = stats.interval(values, drop_failed=True)
    np.testing.assert_allclose(estimate[:3], [2, *scipy.stats.t.interval(0.95, 1, 2, 1)], rtol=0.02)
    assert str(estimate).endswith("(2 seeds, 1 left out)")
