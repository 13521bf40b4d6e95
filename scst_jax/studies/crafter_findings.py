"""The Crafter study's claims, tables and figures, beside Table 23 and Figure 7 of the traps paper."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots, stats
from scst_jax.reports import Picture, Table, number

from .claims import Claim, estimate

UNIFORM, PROTECTED = ARMS = ("uniform", "protected")
REPORTED = {UNIFORM: 7.830, PROTECTED: 8.431}
SHOWN = (1, 2, 4, 8, 16, 32)
"""Steps ahead."""


def success_rates(results: xr.Dataset) -> xr.DataArray:
    """The share of all training episodes so far that reached each achievement."""
    successes = (results["rate"] * results["episodes"]).where(results["episodes"] != 0, 0)
    return successes.cumsum("step", skipna=False) / results["episodes"].cumsum("step", skipna=False)


def score(results: xr.Dataset) -> xr.DataArray:
    """Appendix R's cumulative score: the geometric mean of one plus each percentage, less one."""
    logs = xr.apply_ufunc(np.log1p, 100 * success_rates(results))
    return xr.apply_ufunc(np.expm1, logs.mean("achievement", skipna=False))


def claims(results: xr.Dataset) -> Iterator[Claim]:
    """None has a range, since the game is not the paper's."""
    final = score(results).isel(step=-1, drop=True)
    lead = results["return"].isel(step=-1, drop=True) - results["random_return"]
    ahead = min(8, results.sizes["ahead"])
    ratio = (results["error"] / results["repeat_error"]).sel(ahead=ahead, drop=True)
    for arm in ARMS:
        for name, source, about, reported, values in (
            ("score", "Table 23", "cumulative score", REPORTED[arm], final),
            ("lead", "", "latest training return less a random policy's", None, lead),
            ("forecast", "", f"pixel error {ahead} steps ahead, over that of repeating a frame", None, ratio),
        ):
            measured = estimate(values.sel(arm=arm))
            yield Claim(f"{arm}-{name}", source, f"{arm}: {about}", reported, measured, None)
    gain = stats.paired(final, PROTECTED, UNIFORM, drop_failed=True)
    yield Claim("score-gain", "Table 23", "protected less uniform score", 0.601, gain, None)


def tables(results: xr.Dataset) -> Iterator[Table]:
    final = score(results).isel(step=-1).transpose("seed", "arm")
    rows = [
        [str(seed), *map(number, (a, b, b - a))]
        for seed, (a, b) in zip(final["seed"].values, final.values, strict=True)
    ]
    yield Table("Cumulative training score on Craftax-Classic", ["seed", *ARMS, "difference"], rows)
    rates = 100 * success_rates(results).isel(step=-1).mean("seed", skipna=False)
    rows = [[name, *map(number, rates.sel(achievement=name).values)] for name in rates["achievement"].values]
    yield Table("Training episodes with each achievement, %", ["achievement", *ARMS], rows)
    shares = 100 * results["tier_share"].mean("seed", skipna=False)
    rows = [[name, *map(number, shares.sel(tier=name).values)] for name in shares["tier"].values]
    note = "While replay holds a single tier, every weight is 1."
    yield Table("Steps of the final replay in each tier, %", ["tier", *ARMS], rows, note)


def figures(results: xr.Dataset) -> Iterator[Picture]:
    figure = Figure((11, 3.2), layout="constrained")
    axes = figure.subplots(1, 3)
    plots.curves(score(results), axes[0], each_seed=True).set(title="Cumulative score", ylabel="")
    plots.curves(results["return"], axes[1], each_seed=True, legend=False).set(
        title="Training return", ylabel=""
    )
    axes[1].axhline(
        float(results["random_return"].mean()), color="black", linestyle=":", label="random policy"
    )
    plots.curves(results["error"].rename(ahead="step"), axes[2], each_seed=True, legend=False)
    axes[2].plot(
        results["ahead"],
        results["repeat_error"].mean(["arm", "seed"]),
        "k:",
        label="repeating the last frame",
    )
    axes[2].set(title="Forecasts' squared pixel error", xlabel="steps ahead", ylabel="")
    for ax in axes[1:]:
        ax.legend(handles=ax.lines[-1:])
    yield Picture(
        "learning", figure, "Each seed on Craftax-Classic. All models forecast the same fresh clips."
    )

    films = {"truth": results["truth"]} | {arm: results["forecast"].sel(arm=arm) for arm in ARMS}
    shown = [ahead for ahead in SHOWN if ahead in results["ahead"]]
    figure = Figure((1.5 * len(shown), 4.6), layout="constrained")
    for row, (name, film) in zip(figure.subplots(3, len(shown), squeeze=False), films.items(), strict=True):
        for ax, ahead in zip(row, shown, strict=True):
            ax.imshow(film.sel(ahead=ahead).astype(np.uint8))
            ax.set(xticks=[], yticks=[], title=f"+{ahead}" if name == "truth" else "")
        row[0].set_ylabel(name)
    caption = "Open-loop forecasts of the first clip by the first seed's models, given the true actions."
    yield Picture("forecasts", figure, caption)

    figure = Figure((6, 2.3), layout="constrained")
    screens = {}
    for ax, (name, film) in zip(figure.subplots(1, 3), films.items(), strict=True):
        screens[name] = ax.imshow(film.isel(ahead=0).astype(np.uint8))
        ax.set(xticks=[], yticks=[], title=name)

    def draw(frame: int) -> None:
        for name, screen in screens.items():
            screen.set_data(films[name].isel(ahead=frame).values.astype(np.uint8))

    yield Picture(
        "forecast-film", figure, "The same forecasts, step by step.", (draw, results.sizes["ahead"])
    )
