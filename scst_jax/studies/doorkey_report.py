"""The DoorKey study's tables and figures."""

from collections.abc import Iterable, Iterator
from typing import SupportsFloat

import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots
from scst_jax.reports import Picture, Table

from .doorkey_claims import (
    DELIVERED,
    ENDINGS,
    ENDPOINTS,
    FAILURES,
    FORKED,
    PANEL,
    PARENT,
    PROBES,
    by_exposure,
    cells,
    delivered,
    endings,
    reported_success,
)

DIAGNOSTICS = {
    "optimal_probability": "p(optimal)",
    "greedy_correct": "greedy correct",
    "oracle_regret": "oracle regret",
    "encoder_alignment": "alignment: encoder",
    "code_alignment": "code",
    "hidden_alignment": "hidden",
    "patch_parallel": "patch: parallel",
    "patch_orthogonal": "orthogonal",
    "patch_full": "full",
}


def _percent(shares: Iterable[SupportsFloat], between: str = ", ") -> str:
    return between.join(f"{100 * float(share):.1f}" for share in shares)


def tables(results: xr.Dataset) -> Iterator[Table]:
    found, forks = cells(results), by_exposure(results)
    rows = [
        [
            *key,
            _percent(cell["success"]),
            _percent(reported_success(*key)),
            f"{cell['return'].mean():.3f}",
            f"{ENDPOINTS[key][1]:.3f}",
        ]
        for key, cell in found.items()
    ]
    columns = ["condition", "arm", "success by seed, %", "paper", "return", "paper"]
    yield Table("Endpoints, beside the paper's Tables 15 to 18", columns, rows)
    if forks:
        yield from _panel_tables(found)
        yield from _exposure_tables(forks)


def _panel_tables(found: dict[tuple[str, str], xr.Dataset]) -> Iterator[Table]:
    rows = []
    for (condition, encoder), (levels, _) in PANEL.items():
        keys = [(condition, f"{encoder}-{exposure}") for exposure in ("native", "factor")]
        if all(key in found for key in keys):
            for probe, reported in zip(PROBES, levels, strict=True):
                pairs = [float(found[key][probe].mean()) for key in keys], reported
                rows.append([condition, encoder, probe, *(f"{a:.3f} → {b:.3f}" for a, b in pairs)])
    if rows:
        columns = ["condition", "encoder", "probe", "native → factor", "paper"]
        yield Table("The probe panel, beside the paper's Table 19", columns, rows)
    rows = [
        [*key, *(f"{cell[name].mean():.2g}" for name in DIAGNOSTICS)]
        for key, cell in found.items()
        if key[0] in FORKED
    ]
    note = "Means over seeds. A patch's entry is its change in p(optimal)."
    yield Table("Other diagnostics on the panel", ["condition", "arm", *DIAGNOSTICS.values()], rows, note)


def _exposure_tables(forks: dict[str, xr.Dataset]) -> Iterator[Table]:
    rows = [
        [exposure, what, _percent([share.min(), share.max()], " to "), _percent(reported, " to ")]
        for exposure, runs in forks.items()
        for what, share in delivered(runs).items()
        if (reported := DELIVERED[what].get(exposure))
    ]
    for exposure, runs in forks.items():
        visits = f"{100 * runs['train_on_factor_board'].mean():.2f}"
        rows.append([exposure, "steps on a factor board, mean", visits, "1.82" * (exposure == "factor")])
    yield Table("Delivered exposure, beside the paper's P.4", ["exposure", "share of", "%", "paper"], rows)

    rows = [
        [
            exposure,
            *(
                f"{100 * share.mean():.1f} ({100 * count / sum(FAILURES[exposure]):.1f})"
                for share, count in zip(endings(runs).values(), FAILURES[exposure], strict=True)
            ),
        ]
        for exposure, runs in forks.items()
    ]
    note = "In brackets is the paper's Table 20, which pools ranks 16 and 128."
    yield Table("How final episodes end, %", ["exposure", *ENDINGS], rows, note)


def figures(results: xr.Dataset) -> Iterator[Picture]:
    curves = results["curve"]
    small = curves["condition"].str.startswith("5x5")
    grids = {name: curves[chosen] for name, chosen in (("5x5", small), ("8x8", ~small)) if chosen.any()}
    figure = Figure((5.5 * len(grids), 3.4), layout="constrained")
    for ax, (grid, each) in zip(figure.subplots(1, len(grids), squeeze=False)[0], grids.items(), strict=True):
        plots.curves(each.rename(condition="arm"), ax, each_seed=True)
        ax.set(title=f"DoorKey {grid}", ylabel="return", ylim=(0, 1))
    yield Picture("learning", figure, "Each seed's return from native starts, through training.")

    found = cells(results)
    if forked := [condition for condition in FORKED if (condition, PARENT) in found]:
        figure = Figure((11, 3.4 * len(forked)), layout="constrained")
        for axes, condition in zip(figure.subplots(len(forked), 2, squeeze=False), forked, strict=True):
            arms = [arm for name, arm in found if name == condition]
            runs = results.sel(condition=condition, arm=arms, drop=True)
            reported = {arm: reported_success(condition, arm).mean() for arm in arms}
            plots.dots(runs["success"], axes[0], reported=reported).legend()
            plots.dots(runs["optimal_probability"], axes[1])
            titles = "success from native starts", "p(optimal action) at the unlocked door"
            for ax, title in zip(axes, titles, strict=True):
                labels = [arm.replace("-", "\n") for arm in arms]
                ax.set(title=f"{condition}: {title}", ylabel="", ylim=(-0.02, 1), xticklabels=labels)
        caption = "Each parent and its forks: every seed, and the mean with its 95% seed-bootstrap interval."
        yield Picture("forks", figure, caption)
