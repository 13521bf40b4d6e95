import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scst_jax import ConfigError, analysis


def assert_same(first, second):
    np.testing.assert_allclose(first.correlations, second.correlations, atol=2e-4)
    np.testing.assert_allclose(first.singular_values, second.singular_values, atol=2e-5)
    np.testing.assert_array_equal(first.p_values, second.p_values)


def test_masked_episodes_are_as_if_never_recorded(pair, key):
    (x, y), kept = pair, np.arange(20) % 7 != 1
    x[~kept] = np.nan
    found = analysis.plsc(x, y, key=key, mask=kept)
    assert_same(found, analysis.plsc(x[kept], y[kept], key=key))
    assert found.usage == (17, 17 * 60, (1, 8, 15), 3 * 60, {"x": (), "y": ()})
    np.testing.assert_array_equal(np.isfinite(found.y_scores).all(axis=(1, 2)), kept)


def test_unequal_lengths_are_lists_or_masks_or_padding(pair, key):
    lengths = 60 - 2 * np.arange(20)
    mask = np.arange(60) < lengths[:, None]
    lists = [[episode[:length] for episode, length in zip(each, lengths, strict=True)] for each in pair]
    found = analysis.plsc(*lists, key=key)
    assert (found.null_kind, found.significant, found.usage.left_out_steps) == ("signs", 2, 0)
    assert_same(found, analysis.plsc(*pair, key=key, mask=mask))
    hidden = np.ma.masked_array(pair[0], np.repeat(~mask[..., None], 12, axis=2))
    for x in (hidden, hidden.filled(np.nan)):
        assert_same(found, padded := analysis.plsc(x, pair[1], key=key, drop_missing=True))
        assert padded.usage.left_out_steps == np.sum(~mask)
    with pytest.raises(ConfigError, match="episodes of mask must be as long"):
        analysis.plsc(*lists, key=key, mask=[np.ones(length) for length in lengths[::-1]])
    with pytest.raises(ConfigError, match="Episode 0 has 60 steps in x and 22 in y"):
        analysis.plsc(lists[0], lists[1][::-1], key=key)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_units_that_are_constant_or_absent_or_only_a_clock_are_left_out_and_named(pair, key, dtype):
    x, y = (each.astype(dtype) for each in pair)
    extra = np.broadcast_to(
        np.stack([np.full(60, 0.1), np.full(60, np.nan), np.arange(60) / 7], 1), (20, 60, 3)
    )
    found = analysis.plsc(np.concatenate([extra.astype(dtype), x], axis=2), y, key=key, drop_missing=True)
    assert_same(found, analysis.plsc(x, y, key=key))
    assert found.usage.left_out_units == {"x": (0, 1, 2), "y": ()}
    assert not found.x_loadings[:3].any()


def test_units_of_measurement_do_not_matter(pair, key):
    x, y = pair
    extreme = (x * np.logspace(-25, 25, 12)).astype(np.float32)
    assert_same(analysis.plsc(extreme, y + 1e8, key=key), analysis.plsc(x, y, key=key))


def test_redundant_covariates_change_nothing(pair, rng, key):
    one = rng.standard_normal(20)
    many = np.stack([one, 1e6 * one + 3, np.ones(20)], axis=1)
    assert_same(*(analysis.plsc(*pair, key=key, covariates=each) for each in (one, many)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"x": x[:, :50]}, r"\(20, 50, 12\) and y has shape \(20, 60, 9\)"),
        (lambda x: {"x": x[0, 0]}, r"must be \(episodes, time, units\) or"),
        (lambda x: {"x": x[..., :0]}, "not empty"),
        (lambda x: {"x": [x[0], x[1, :, :5]]}, "may differ in length only"),
        (lambda x: {"x": x * 1j}, "real numbers"),
        (lambda x: {"x": x.astype(str)}, "real numbers"),
        (lambda x: {"x": np.where(x == x[3, 4, 5], np.inf, x)}, "episode 3, step 4, column 5"),
        (lambda x: {"x": x * 0 + x[0]}, "Every unit of x is constant once the time-locked means"),
        (lambda x: {"covariates": x}, "Every unit of x is constant once .* covariates"),
        (lambda x: {"covariates": np.full(20, np.nan)}, "covariates has 1,200 NaN"),
        (lambda x: {"mask": np.arange(20)}, "only True"),
        (lambda x: {"mask": np.ones(60)}, r"must be \(20,\) or \(20, 60\)"),
        (lambda x: {"mask": np.zeros(20)}, "No step is left"),
    ],
)
def test_bad_input_is_named(pair, key, change, message):
    arguments = {"x": pair[0], "y": pair[1]} | change(pair[0])
    with pytest.raises(ConfigError, match=message):
        analysis.plsc(**arguments, key=key)
    with pytest.raises(ConfigError, match=message):
        analysis.cka(**arguments)


@given(st.integers(0, 1000))
def test_time_locked_residuals_are_numpys_masked_anomalies(seed):
    rng = np.random.default_rng(seed)
    x, mask = rng.standard_normal((5, 6, 2)), rng.random((5, 6)) < 0.6
    hidden = np.ma.masked_array(x, np.repeat(~mask[..., None], 2, axis=2))
    expected = hidden.anom(axis=0).filled(np.nan)
    np.testing.assert_allclose(analysis.time_locked_residuals(x, mask=mask), expected, atol=1e-12)
