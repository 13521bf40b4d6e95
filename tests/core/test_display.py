import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from toys import Walk

import scst_jax as scst
from scst_jax import plots, stats

pytestmark = pytest.mark.unoptimized

LUCK = np.array([0.0, 100, -50, 7])
VALUES = xr.DataArray(
    (LUCK + np.array([[0], [2]]))[..., None] * [1, 3],
    {"arm": ["control", "treated"], "seed": range(4), "step": [10, 20]},
)


def test_a_paired_plot_cancels_each_seeds_luck():
    ax = plots.curves(VALUES, Figure().subplots(), against="control")
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), [2, 6])
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {2, 6}
    dots = plots.dots(VALUES, Figure().subplots(), against="control")
    np.testing.assert_allclose(dots.collections[0].get_offsets()[:, 1], 6)
    with pytest.raises(scst.ConfigError, match="Did you mean 'control'"):
        plots.curves(VALUES, ax, against="contrl")


def test_a_curve_keeps_a_seed_at_the_steps_where_it_has_a_value():
    gappy = xr.DataArray([[1, np.nan], [np.nan, 5], [3, 9]], {"seed": range(3), "step": [10, 20]})
    (line,) = plots.curves(gappy, Figure().subplots()).lines
    assert (list(line.get_ydata()), line.get_label()) == ([2, 7], " (up to 1 seeds have no value)")


def test_tables_in_a_notebook_hold_the_means_and_keep_names_as_text():
    parent = scst.train(Walk(), 3, steps=10, evaluations=1, progress=False)
    run = scst.fork(parent, {"<b>": {}}, steps=10, evaluations=1, progress=False)
    last = next(iter(run.metrics.values())).isel(step=-1)
    for shown in (run, stats.interval(last), run.sel(seed=0)):
        assert "&lt;b&gt;" in shown._repr_html_()
        assert "<b>" not in shown._repr_html_()
    assert f"{float(last.mean()):.4g}" in run._repr_html_()


def test_a_proportion_can_drop_and_count_failed_seeds():
    assert stats.binomial([1, 0, np.nan, 1], drop_failed=True) == stats.binomial(2, 3)._replace(dropped=1)
