"""Curves and per-seed dots, with seed-bootstrap intervals."""

import itertools
from collections.abc import Hashable, Iterator, Mapping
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

Control = Hashable | Mapping[str, Hashable]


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
    against: Control = None,
    each_seed: bool = False,
    legend: bool = True,
) -> Axes:
    """A metric against steps, for each condition: the mean with its 95% band, or a line for each seed.

    `against` names an arm or a swept value, alone or as `{dimension: value}`. The others are then drawn as
    paired differences from it. Each step uses the seeds that have a value there, and the legend says if
    any has none.
    """
    metric = _prepared(metric, against)
    if "step" not in metric.dims:
        raise ConfigError("The values have no 'step' dimension. plots.dots draws those of one step.")
    ax, styles = _axes(ax, against), itertools.cycle(itertools.product(("-", "--", ":"), COLORS))
    for (name, values), (dash, color) in zip(conditions(metric), styles, strict=False):
        values = values.dropna("step", how="all").transpose("step", "seed")
        if each_seed:
            faint = min(0.8, max(0.1, 6 / values.sizes["seed"]))
            ax.plot(values["step"], values, color=color, linestyle=dash, linewidth=0.7, alpha=faint)
            ax.plot([], [], color=color, linestyle=dash, label=name)
        elif values.size:
            (mean, low, high), missing = _at_each_step(values)
            name += f" (up to {missing} seeds have no value)" * bool(missing)
            marker = "o" if values.sizes["step"] == 1 else None
            ax.plot(values["step"], mean, color=color, linestyle=dash, marker=marker, label=name)
            ax.fill_between(values["step"], low, high, color=color, alpha=0.2, linewidth=0)
    ax.set(xlabel="step", ylabel=metric.name)
    ax.xaxis.set_major_formatter(lambda step, _: _THOUSANDS(step) if step >= 1000 else f"{step:g}")
    if legend and ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax


def _at_each_step(values: xr.DataArray) -> tuple[np.ndarray, int]:
    """The mean and its bounds, and the most seeds that any step lacks."""
    present, bands = np.isfinite(values.values), np.empty((3, values.sizes["step"]))
    for seeds in np.unique(present, axis=0):  # Steps with the same seeds are resampled together.
        steps = (present == seeds).all(1)
        bands[:, steps] = stats.interval(values[steps], resamples=1000, drop_failed=True)[:3]
    return bands, int((~present).sum(1).max())


def dots(
    values: xr.DataArray,
    ax: Axes | None = None,
    *,
    against: Control = None,
    reported: dict[str, float] | None = None,
) -> Axes:
    """For each condition: a dot for each seed, the mean with its 95% interval, and any reported mean.

    Values that still have steps are taken at the last. `against` is as in `curves`.
    """
    values = _prepared(values, against).isel(step=-1, missing_dims="ignore")
    ax, names = _axes(ax, against), []
    for index, ((name, each), color) in enumerate(zip(conditions(values), itertools.cycle(COLORS))):
        ax.scatter(index + np.linspace(-0.3, 0.0, each.size), each, s=9, color=color, alpha=0.5, linewidths=0)
        value, low, high, _, dropped = stats.interval(each, drop_failed=True)
        names.append(name + f"\n({dropped} left out)" * bool(dropped))
        ax.vlines(index + 0.14, low, high, color="black")
        ax.plot(index + 0.14, value, "o", color="black", markersize=4, label=None if index else "mean")
        if reported and name in reported:
            style: Any = {"color": "black", "markerfacecolor": "white", "markersize": 4.5}
            ax.plot(index + 0.32, reported[name], "D", label=None if index else "source's mean", **style)
    ax.set_xticks(range(len(names)), names)
    ax.set_ylabel(str(values.name or ""))
    return ax


def _prepared(values: xr.DataArray, control: Control) -> xr.DataArray:
    """With a dimension of seeds, and less any control."""
    if not isinstance(values, xr.DataArray):
        raise ConfigError(
            f"Plot one metric, such as run.metrics['eval_return'], not a {type(values).__name__}."
        )
    values = values if "seed" in values.dims else values.expand_dims("seed")
    if isinstance(control, Mapping):
        for dim, label in control.items():
            values = stats.differences(values, label, dim)
        return values
    if control is None:
        return values
    labels = {str(dim): values[dim].values.tolist() for dim in values.dims if dim not in ("seed", "step")}
    if not labels:
        raise ConfigError(f"There is one condition, and so none to set against {control!r}. Select several.")
    found = {dim: each for dim, along in labels.items() for each in (control, str(control)) if each in along}
    if not found:
        raise unknown("arm or swept value", control, map(str, itertools.chain(*labels.values())))
    dim = "arm" if "arm" in found else next(iter(found))
    if dim != "arm" and len(found) > 1:
        raise ConfigError(
            f"{control!r} is a value of {' and '.join(found)}. Choose, as in against={ {dim: control} }."
        )
    return stats.differences(values, found[dim], dim)


def _axes(ax: Axes | None, control: Control) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(layout="constrained")[1]
    if control is not None:
        ax.axhline(0, color="black", linewidth=0.6)
    return ax
