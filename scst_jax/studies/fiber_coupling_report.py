"""The coupling study's tables and figures."""

import itertools
from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from scst_jax import coupling, plots
from scst_jax.reports import Picture, Table
from scst_jax.theory.fiber import Outcome, Reason

from .fiber_coupling_claims import part, sites, whole_conditions, whole_gain

MARKS = {
    Outcome.SATURATED: (".", plots.COLORS[6]),
    Outcome.COMMITTED: ("o", plots.COLORS[1]),
    Outcome.REJECTED: ("x", plots.COLORS[0]),
}
PROBES = {
    "logit_change": "largest logit change",
    "head_gradient_change": "head gradient, relative",
    "feature_gradient_change": "feature gradient, relative",
}


def listed(values: xr.DataArray, style: str = "+.0f") -> str:
    """One entry for each root. A dash is a missing value, and zero has no sign."""
    return ", ".join("-" if np.isnan(x) else format(x, style) if x else "0" for x in values.values.ravel())


def tables(results: xr.Dataset) -> Iterator[Table]:
    if sites(results, ""):
        yield from _cell_tables(results)
    if "logit_change" in results:
        yield _probe_table(results)
    yield _profile_table(results)
    if conditions := whole_conditions(results):
        yield _whole_table(results, conditions)
    if "nested_correct" in results:
        nested = part(results, "nested")
        rows = []
        for seed in nested["seed"].values.tolist():
            counts = coupling.scores(nested.sel(seed=seed))["correct"]
            steps = nested["step"].sel(seed=seed).dropna("commits")
            terms = counts.diff("commits").sel(commits=steps["commits"])
            rows.append([str(seed), listed(steps, ".0f"), listed(terms), listed(terms.sum())])
        columns = ["root", "commits", "what each adds to the final count", "sum"]
        yield Table(
            "Telescoping under reduced replay", columns, rows, "The source's terms are 0, -3, -1, -3."
        )
    if "sgdw_mismatch" in results:
        chosen = part(results, "sgdw")
        columns = ["encoder_rate", "head_rate", "encoder_ratio", "head_ratio", "relative_accuracy"]
        rows = [
            [name, *(f"{chosen[column].sel(calibrated=name):.3g}" for column in columns)]
            for name in chosen["calibrated"].values.tolist()
        ]
        note = "Ratios are of mean update norms on the first task of a separate root, SGDW's over AdamW's."
        yield Table("SGDW's rates", ["condition", *(each.replace("_", " ") for each in columns)], rows, note)


def _cell_tables(results: xr.Dataset) -> Iterator[Table]:
    scores, rows, breakdown = coupling.scores(results), [], []
    for site in sites(results, ""):
        for horizon in results["horizon"].values.tolist():
            at = {"site": site, "horizon": horizon}
            found = {name: coupling.contrasts(values.sel(at)) for name, values in scores.items()}
            counts = (listed(found["correct"][name]) for name in ("value_off", "value_on", "interaction"))
            losses = listed(1000 * found["negative_cross_entropy"]["interaction"], "+.2g")
            rows.append([site, listed(results["step"].sel(site=site), ".0f"), str(horizon), *counts, losses])
            gains = (
                listed(found[name]["gain_after_identity"]) for name in ("old_correct", "current_correct")
            )
            moved = coupling.contrasts(results["correct"].sel(at))["value_off"].sum("seed")
            largest = moved[np.argsort(-abs(moved.values), kind="stable")[:3]]
            labels = ", ".join(f"{each['label'].item()} {each.item():+.0f}" for each in largest if each)
            breakdown.append([site, str(horizon), *gains, listed(found["old_correct"]["value_off"]), labels])
    note = "One entry for each root; a dash is nonactivation. The first three contrasts are in correct count."
    note += f" {int(results['failed'].any('site').sum())} roots went non-finite." * bool(
        results["failed"].any()
    )
    columns = ["anchor", "step", "horizon", "value, off", "value, on", "interaction", "in -CE x 1000"]
    yield Table("The write's value with the continuation off and on", columns, rows, note)
    columns = [
        "anchor",
        "horizon",
        "continuation: old",
        "current",
        "write: old",
        "write: most changed labels",
    ]
    note = "The continuation's gain without the write, and the write's value without the continuation."
    yield Table(
        "Where the correct counts change", columns, breakdown, f"{note} Labels are summed over roots."
    )


def _probe_table(results: xr.Dataset) -> Table:
    columns = dict(PROBES)
    if "first_order_on" in results:
        values = coupling.contrasts(coupling.scores(results)["negative_cross_entropy"].isel(horizon=0))
        results = results.assign(values)
        for each in ("off", "on"):
            columns |= {f"first_order_{each}": f"-CE, {each}: first order", f"value_{each}": "measured"}
    rows = [
        [site, *(listed(results[name].sel(site=site), ".2g") for name in columns)]
        for site in sites(results, "replay:")
    ]
    note = "On the protected batch (A.4), and then the write's value at the first horizon (A.6)."
    return Table("What a write changes", ["anchor", *columns.values()], rows, note)


def _profile_table(results: xr.Dataset) -> Table:
    rows = []
    for name in results["condition"].values.tolist():
        outcomes, reasons = (results[each].sel(condition=name) for each in ("outcome", "reason"))
        counts = [listed((outcomes == each).sum("consultation"), "d") for each in Outcome]
        why = {each.name.lower(): int((reasons == each).sum()) for each in Reason if each != Reason.NONE}
        rows.append([name, *counts, ", ".join(f"{reason} {n}" for reason, n in why.items() if n)])
    columns = ["condition", *(each.name.lower() for each in Outcome), "reasons, over all roots"]
    return Table("Consultations by root", columns, rows, "A path is followed only as far as it is needed.")


def _whole_table(results: xr.Dataset, conditions: list[str]) -> Table:
    rows = []
    for name in conditions:
        correct, gain = results["whole_correct"].sel(condition=name), whole_gain(results, name)
        by_task = correct.diff("policy").mean("seed").groupby(results["task"]).sum()
        without = correct.sel(policy="no-fiber").sum("label", skipna=False)
        loss = listed(-gain["negative_cross_entropy"], "+.3f")
        rows.append([name, listed(without, ".0f"), listed(gain["correct"]), loss, listed(by_task, "+.1f")])
    columns = [
        "condition",
        "correct without Fiber",
        "change with it",
        "in cross-entropy",
        "mean change by task",
    ]
    return Table("Whole policies", columns, rows)


def figures(results: xr.Dataset) -> Iterator[Picture]:
    if "step" in results and results["step"].notnull().any():
        yield _interactions(results)
    conditions = results["condition"].values.tolist()
    figure = Figure((8, 0.9 + len(conditions) * (0.45 + 0.12 * results.sizes["seed"])), layout="constrained")
    axes = figure.subplots(len(conditions), sharex=True, squeeze=False)[:, 0]
    for ax, name in zip(axes, conditions, strict=True):
        outcomes = results["outcome"].sel(condition=name).transpose("seed", "consultation")
        for outcome, (marker, color) in MARKS.items():
            roots, entries = np.nonzero(outcomes.values == outcome)
            steps = outcomes["consultation"].values[entries]
            ax.plot(steps, roots, marker, color=color, markersize=4, label=outcome.name.lower())
        ax.set(title=name, ylabel="root", ylim=(-0.7, len(outcomes) - 0.3))
        ax.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes[-1].set_xlabel("step")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    yield Picture("commits", figure, "Each consultation's outcome, as far as its path was followed.")


def _interactions(results: xr.Dataset) -> Picture:
    scores, names = coupling.scores(results), sites(results, "")
    figure = Figure((10, 1.3 + 0.36 * len(names)), layout="constrained")
    readouts = {"correct": "correct count", "negative_cross_entropy": "minus cross-entropy"}
    for ax, (readout, title) in zip(figure.subplots(1, 2, sharey=True), readouts.items(), strict=True):
        found = coupling.contrasts(scores[readout])["interaction"].transpose("horizon", "site", "seed")
        offsets = np.linspace(-0.35, 0.35, len(found) * found.sizes["seed"] + 2)[1:-1].reshape(
            len(found), 1, -1
        )
        for values, offset, color in zip(found, offsets, itertools.cycle(plots.COLORS), strict=False):
            label = f"{values['horizon'].item()} updates"
            ax.scatter(values, np.arange(len(names))[:, None] + offset, s=12, color=color, label=label)
        ax.axvline(0, color="black", linewidth=0.6)
        ax.set(xlabel=f"interaction in {title}", ylim=(len(names) - 0.5, -0.5))
        ax.set_yticks(range(len(names)), names)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper right", ncols=len(found))
    caption = (
        "The write's value with the continuation, minus its value without: a dot for each activated root."
    )
    return Picture("interactions", figure, caption)
