"""Curves and per-seed dots, with seed-bootstrap intervals."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from scst_jax import stats
from scst_jax.envs.config import ConfigError, unknown

COLORS = ("#D55E00", "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#7F7F7F", "#000000")
"""Okabe and Ito's palette, which colour-blind readers can tell apart."""
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # Labels may be users' text.
}
"""The matplotlib settings of reports."""
_THOUSANDS = EngFormatter(sep="")


def conditions(values: Any) -> Iterator[tuple[str, Any]]:
    """A name and a slice for each combination of labels besides seed and step."""
    dims = [dim for dim in values.dims if dim not in ("seed", "step")]
    for labels in itertools.product(*(values[dim].values.tolist() for dim in dims)):
        chosen = dict(zip(dims, labels, strict=True))
        name = ", ".join(str(label) if dim == "arm" else f"{dim}={label}" for dim, label in chosen.items())
        yield name, values.sel(chosen)


def curves(
    metric: xr.DataArray,
    ax: Axes | None = None,
    *,
    against: Hashable = None,
    each_seed: bool = False,
    legend: bool = True,
) -> Axes:
    """A metric against steps, for each condition: the mean with its 95% band, or a line for each seed.

    `against` names an arm or a swept value. The others are then drawn as paired differences from it.
    """
    ax = ax or _new_axes()
    metric = _paired(metric, against, ax)
    styles = itertools.cycle(itertools.product(("-", "--", ":"), COLORS))
    for (name, values), (dash, color) in zip(conditions(metric), styles, strict=False):
        values = values.dropna("step", how="all")
        if "seed" not in values.dims:
            values = values.expand_dims("seed")
        if each_seed:
            faint = min(0.8, max(0.1, 6 / values.sizes["seed"]))
            lines = values.transpose("step", "seed")
            ax.plot(values["step"], lines, color=color, linestyle=dash, linewidth=0.7, alpha=faint)
            ax.plot([], [], color=color, linestyle=dash, label=name)
        elif values.size:
            estimate = stats.interval(values, resamples=1000, drop_failed=True)
            name += f" ({estimate.dropped} incomplete seeds left out)" if estimate.dropped else ""
            marker = "o" if values.sizes["step"] == 1 else None
            ax.plot(values["step"], estimate.value, color=color, linestyle=dash, marker=marker, label=name)
            ax.fill_between(values["step"], estimate.low, estimate.high, color=color, alpha=0.2, linewidth=0)
    ax.set(xlabel="step", ylabel=metric.name)
    ax.xaxis.set_major_formatter(lambda step, _: _THOUSANDS(step) if step >= 1000 else f"{step:g}")
    if legend and ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax


def dots(
    values: xr.DataArray,
    ax: Axes | None = None,
    *,
    against: Hashable = None,
    reported: dict[str, float] | None = None,
) -> Axes:
    """For each condition: a dot for each seed, the mean with its 95% interval, and any reported mean.

    Values that still have steps are taken at the last. `against` is as in `curves`.
    """
    ax, names = ax or _new_axes(), []
    values = _paired(values.isel(step=-1) if "step" in values.dims else values, against, ax)
    for index, ((name, each), color) in enumerate(zip(conditions(values), itertools.cycle(COLORS))):
        names.append(name)
        ax.scatter(index + np.linspace(-0.3, 0.0, each.size), each, s=9, color=color, alpha=0.5, linewidths=0)
        value, low, high, *_ = stats.interval(each, drop_failed=True)
        ax.vlines(index + 0.14, low, high, color="black")
        ax.plot(index + 0.14, value, "o", color="black", markersize=4, label=None if index else "mean")
        if reported and name in reported:
            style: Any = {"color": "black", "markerfacecolor": "white", "markersize": 4.5}
            ax.plot(index + 0.32, reported[name], "D", label=None if index else "source's mean", **style)
    ax.set_xticks(range(len(names)), names)
    ax.set_ylabel(str(values.name or ""))
    return ax


def _paired(values: xr.DataArray, control: Hashable, ax: Axes) -> xr.DataArray:
    if control is None:
        return values
    labels = {str(dim): values[dim].values.tolist() for dim in values.dims if dim not in ("seed", "step")}
    dims = [dim for dim, along in labels.items() if control in along]
    if not dims:
        raise unknown("arm or swept value", control, map(str, itertools.chain(*labels.values())))
    if len(dims) > 1:
        raise ConfigError(
            f"{control!r} is a value of {' and '.join(dims)}. Plot stats.differences along one."
        )
    ax.axhline(0, color="black", linewidth=0.6)
    return stats.differences(values, control, dims[0])


def _new_axes() -> Axes:
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]
