"""The figures of the `phase-diagram` study."""

import itertools

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scst_jax.plots import COLORS
from scst_jax.reports import Picture

LOW, HIGH = COLORS[:2]
GUIDE = "0.75"


def bistability(results: xr.Dataset) -> Picture:
    figure = Figure((11.5, 3.4), layout="constrained")
    codes, returns, paths = figure.subplots(1, 3)
    for pair, color in zip(results["pair"].values, (LOW, COLORS[6], HIGH), strict=True):
        codes.plot(results["p"], results["overlap"].sel(pair=pair), color=color, label=f"pair {pair}")
        codes.plot(results["grid"], results["descended_overlap"].sel(pair=pair), ".", color=color)
    for boundary in results["boundary"].values:
        codes.axvline(boundary, color=GUIDE, linewidth=0.8, zorder=0)
    codes.set(title="Squared overlaps of the best code", xlabel="p(E)")
    codes.legend(loc="center left")

    curve, separator = results["adapted_return"], float(results["separator"])

    def at(p: float) -> tuple[float, float]:
        return p, float(np.interp(p, results["p"], curve))

    returns.plot(results["p"], curve, color="black", linewidth=1)
    for end, color in ((0, LOW), (1, HIGH)):
        returns.plot(*at(end), "o", color=color)
        for tail, head in ((0.25, 0.45), (0.6, 0.8)):
            start, stop = (at(separator + share * (end - separator)) for share in (tail, head))
            returns.annotate(
                "", stop, start, arrowprops={"arrowstyle": "-|>", "color": color, "linewidth": 2}
            )
    returns.plot(*at(separator), "o", color="black", markerfacecolor="white")
    returns.set(title="Return once the code has adapted", xlabel="p(E)")

    for path in results["path"].sel(time=slice(0, 15)):
        paths.plot(path["time"], path, color=HIGH if path[0] > separator else LOW, linewidth=0.7)
    paths.axhline(separator, color="black", linestyle="--", linewidth=0.8)
    paths.set(title=f"p(E) from each start; the separator is {separator:.4f}", xlabel="time", xmargin=0)
    caption = (
        "The paper's Figure 2. Left: lines are the closed form, and dots are descents from random codes. "
        "Middle: return rises in both directions from the unstable policy (open) to a stable one (filled)."
    )
    return Picture("bistability", figure, caption)


def interventions(results: xr.Dataset) -> Picture:
    figure = Figure((11.5, 3.6), layout="constrained")
    axes = figure.subplots(1, results.sizes["intervention"], sharey=True)
    for ax, name in zip(axes, results["intervention"].values, strict=True):
        line = results.sel(intervention=name)
        strengths = line["strength"].broadcast_like(line["rest_point"]).values
        for stable, label, color in ((True, "stable", "black"), (False, "unstable", LOW)):
            chosen = line["stable"].values == stable
            ax.plot(strengths[chosen], line["rest_point"].values[chosen], ".", color=color, markersize=2)
            ax.plot([], [], color=color, label=label)
        ax.axvline(line["critical"], color=GUIDE, linewidth=0.8, zorder=0)
        ax.set(title=f"The low basin ends at {float(line['critical']):.4f}", xlabel=name.replace("_", " "))
    axes[0].set_ylabel("p(E) at rest")
    axes[0].legend(loc="upper left", bbox_to_anchor=(0, 0.93))
    caption = (
        "The paper's Figure 11, computed where the paper sketches it. A penalty or uniform replay pushes the "
        "separator down to p = 0. Entropy lifts the low policy until it meets the separator."
    )
    return Picture("interventions", figure, caption)


def basin_width(results: xr.Dataset) -> Picture:
    figure, ax = _single()
    for width, color in zip(results["width"], itertools.cycle(COLORS)):
        ax.plot(width["share"], width, color=color, label=f"delta = {float(width['width_delta']):g}")
    ax.axvline(1, color=GUIDE, linewidth=0.8, zorder=0)
    ax.set(title="Width of the low basin", xlabel="overlap penalty / its critical value")
    ax.legend()
    caption = (
        "The paper's Figure 12, for a code that is optimal at every instant. The closed-loop study measures "
        "the same widths with a code that learns."
    )
    return Picture("basin-width", figure, caption)


def untied(results: xr.Dataset) -> Picture:
    figure, ax = _single()
    scaled = results["untied_difference"] * (1 + results["noise"]) ** 2
    for curve, color in zip(scaled, itertools.cycle(COLORS)):
        ax.plot(curve["grid"], curve, color=color, label=f"noise variance {float(curve['noise']):g}")
    tied = results["overlap"].sel(pair="12") - results["overlap"].sel(pair="23")
    ax.plot(tied["p"], tied, color="black", linestyle=":", linewidth=1, label="tied controller")
    ax.axhline(0, color=GUIDE, linewidth=0.8, zorder=0)
    ax.set(title="E's loss less S's, as a share of its value at p = 0", xlabel="p(E)")
    ax.legend()
    caption = "The paper's Figure 13: with a controller of its own, the best code still favours its own data."
    return Picture("untied", figure, caption)


def replay(results: xr.Dataset) -> Picture:
    figure = Figure((7, 3.2), layout="constrained")
    for ax, data in zip(figure.subplots(1, 2, sharey=True), results["data"].values, strict=True):
        fit, actions = results.sel(data=data), results["action"].values
        ax.vlines(actions, fit["shared_return"], fit["separate_return"], color=GUIDE, zorder=0)
        ax.plot(actions, fit["separate_return"], "o", color="black", fillstyle="none", label="a fit for each")
        ax.plot(actions, fit["shared_return"], "o", color=LOW, markersize=4, label="one shared fit")
        share = float(fit["fitting_weight"][0])
        ax.set(title=f"{data.capitalize()}: a1 is {share:.1%} of the data", xlim=(-0.5, 1.5))
    figure.axes[0].set_ylabel("return")
    ax.legend(loc="lower right")
    caption = "The paper's Figure 14: replay restores the order of the actions, but not their full returns."
    return Picture("replay", figure, caption)


def _single() -> tuple[Figure, Axes]:
    figure = Figure((5.2, 3.5), layout="constrained")
    return figure, figure.subplots()
