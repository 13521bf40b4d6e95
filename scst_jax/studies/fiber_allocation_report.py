"""The allocation study's claims, tables and figures."""

from collections.abc import Iterator

import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots, stats
from scst_jax.reports import Picture, Table
from scst_jax.theory.fiber import Outcome

from .claims import Claim, above, at_least, at_most, estimate, near
from .fiber_coupling_report import listed

TERMINAL = {
    "no-fiber": 950,
    "standard": 950,
    "guided": 953,
    "deprioritized": 948,
    "withdrawn": 851,
    "random": 953,
    "permuted": 955,
    "shadow": 952,
}
"""The source's final validation counts, from one root."""
FRESH = {("guided", "standard"): -0.6, ("guided", "random"): -0.4, ("random", "standard"): -0.2}
"""Its mean differences in test count, over five roots."""
TOLERANCE = 10
"""In correct items. The source finds that arms of one workload differ by a few, with no stable sign."""


def _arms(results: xr.Dataset) -> list[str]:
    return list(results["arm"].values.tolist())


def _against_standard(values: xr.DataArray) -> xr.DataArray:
    return values - values.sel(arm="standard", drop=True)


def claims(results: xr.Dataset) -> Iterator[Claim]:
    arms, final = _arms(results), results.isel(updates=-1)
    for arm in arms:
        if arm != "standard":
            reported = TERMINAL[arm] - TERMINAL["standard"]
            accepts = at_most(-TOLERANCE) if arm == "withdrawn" else near(reported, TOLERANCE)
            measured = estimate(_against_standard(final["correct"]).sel(arm=arm))
            what = f"Final validation count: {arm} minus standard"
            yield Claim(f"final-{arm}", "Sections 6.2 and 6.3", what, reported, measured, accepts)
    matched = results.sel(arm=[arm for arm in arms if arm != "withdrawn"])
    for name, reported in (("events", 799), ("examples", 12_784)):
        counts = matched[f"replay_{name}"]
        what = f"Replay {name}: of all arms but withdrawn, the count farthest from the source's"
        farthest = max(float(counts.min()), float(counts.max()), key=lambda count: abs(count - reported))
        yield Claim(f"replay-{name}", "Section 6.2", what, reported, farthest, near(reported, 0))

    for (first, second), mean in FRESH.items():
        if "test_correct" in results and {first, second} <= {*arms}:
            gain = stats.paired(results["test_correct"], first, second, drop_failed=True)
            what = f"Test count: {first} minus {second}"
            yield Claim(f"test-{first}-{second}", "Section 6.4", what, mean, gain, near(mean, TOLERANCE))
    if "test_correct" in results and "guided" in arms:
        change = stats.paired(results["test_cross_entropy"], "guided", "standard", drop_failed=True)
        what = "Test cross-entropy: guided minus standard"
        yield Claim("test-loss", "Section 6.4", what, -0.0026145, change, at_most(0))

    if {"random", "permuted"} <= {*arms} and results.sizes["updates"] > 1:
        distance = results["head_distance"].sel(pair="random / permuted")
        growth = estimate(distance.isel(updates=-1) - distance.isel(updates=-2))
        what = "The change in head distance between random and permuted, over the last stretch"
        yield Claim("head-distance", "Section 7.2", what, 0.25538 - 0.24563, growth, at_least(0))
    if "pair" in results.dims:
        lead = results["segment_guaranteed"].min("pair") - final["correct"].sel(arm="standard")
        what = "The count certified on all of the controls' output segments, minus standard's"
        yield Claim("segments", "Appendix E.2", what, 2, estimate(lead), above(0))


def tables(results: xr.Dataset) -> Iterator[Table]:
    final = results.isel(updates=-1)
    work = {
        "commits": (results["outcome"] == Outcome.COMMITTED).sum("consultation"),
        "swaps": results["swaps"],
        "replay events": results["replay_events"],
        "replay examples": results["replay_examples"],
        "frame rows": results["frame_rows"].sum("consultation"),
    }
    changes = {"validation count": (final["correct"], "+.0f")}
    if "test_correct" in results:
        changes["test count"] = results["test_correct"], "+.0f"
        changes["test cross-entropy"] = results["test_cross_entropy"], "+.4f"
    rows = [
        [
            arm,
            *(
                listed(values.sel(arm=arm), style[1:])
                if arm == "standard"
                else listed(_against_standard(values).sel(arm=arm), style)
                for values, style in changes.values()
            ),
            listed(_against_standard(results["correct"]).sel(arm=arm).mean("seed"), "+.1f"),
        ]
        for arm in _arms(results)
    ]
    columns = ["arm", *changes, f"mean validation count after {listed(results['updates'], 'd')}"]
    yield Table("Final results by root: standard, and each arm's difference from it", columns, rows)
    rows = [[arm, *(listed(each.sel(arm=arm), ".0f") for each in work.values())] for arm in _arms(results)]
    note = "A consultation encodes its frame's rows once, and has no backward pass."
    yield Table("Workload by root", ["arm", *work], rows, note)

    if "pair" in results.dims:
        shown = {"segment_guaranteed": ".0f", "segment_minimum": ".0f", "head_distance": ".3f"}
        rows = [
            [pair, *(listed(final[name].sel(pair=pair), style) for name, style in shown.items())]
            for pair in results["pair"].values.tolist()
        ]
        count, loss = listed(final["hull_guaranteed"], ".0f"), listed(final["hull_loss_bound"], ".3f")
        note = (
            f"Over the hull of all the controls, the count is at least {count} and the cross-entropy at most "
            f"{loss}. Mixtures of logits are not trained models."
        )
        columns = ["controls", "right at both ends", "least count on the segment", "head distance"]
        yield Table("Between the controls, by root", columns, rows, note)


def figures(results: xr.Dataset) -> Iterator[Picture]:
    # Withdrawal's loss would flatten the rest, so it is left to the tables.
    arms = [arm for arm in _arms(results) if arm not in ("standard", "withdrawn")] or _arms(results)
    final = results.isel(updates=-1, drop=True)
    panels = {
        "correct": "validation count",
        "test_correct": "test count",
        "test_cross_entropy": "test cross-entropy",
    }
    panels = {name: title for name, title in panels.items() if name in results}
    figure = Figure((4 * len(panels), 3.6), layout="constrained")
    for ax, (name, title) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        plots.dots(_against_standard(final[name]).sel(arm=arms), ax)
        ax.axhline(0, color="black", linewidth=0.6)
        ax.set(title=f"{title}, minus standard", ylabel="")
        ax.tick_params("x", labelrotation=30)
    caption = (
        "Each arm at standard's workload: every root, and the mean with its 95% seed-bootstrap interval."
    )
    yield Picture("arms", figure, caption)

    if "pair" in results.dims:
        figure = Figure((5.5, 3.4), layout="constrained")
        distances = results["head_distance"].rename(updates="step", pair="arm")
        plots.curves(distances, figure.add_subplot(), each_seed=True).set(ylabel="distance between heads")
        yield Picture(
            "distances", figure, "The Frobenius distance between the controls' heads, in each root."
        )
