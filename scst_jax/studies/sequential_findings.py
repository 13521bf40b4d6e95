"""The claims, tables and figure of the sequential study."""

from collections.abc import Iterator, Mapping
from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots, stats
from scst_jax.reports import Picture, Table, number

from .claims import Claim, above, estimate, near, proportion

# Table 11, by rank and first probability of E.
ORDINARY = {"narrow": {0.1: 0.606, 0.5: 0.605, 0.9: 0.606}, "wide": {0.1: 1.673, 0.5: 1.676, 0.9: 1.675}}
# Table 3 and Appendix M.4, by rank and arm.
FORKS = {
    "return": {
        "narrow/parent": -0.333,
        "narrow/hub": 0.468,
        "narrow/uniform": 1.234,
        "narrow/hub-frozen": -0.326,
        "narrow/uniform-frozen": 1.066,
        "wide/parent": 1.655,
        "wide/hub": 1.673,
        "wide/uniform": 1.676,
    },
    "error": {
        "narrow/parent": 0.323,
        "narrow/hub": 0.610,
        "narrow/uniform": 0.219,
        "narrow/hub-frozen": 0.283,
        "narrow/uniform-frozen": 0.246,
    },
    "joint_harm": {
        "narrow/parent": 0.057,
        "narrow/hub": 0.259,
        "narrow/uniform": 0.039,
        "narrow/hub-frozen": 0.070,
        "narrow/uniform-frozen": 0.062,
    },
}
# Table 12: the range of its five runs' returns.
LATE = {"mask": (0.615, 0.628), "late": (0.612, 0.636)}
TOLERANCES = {"narrow": 0.15, "wide": 0.03, "ordinary": 0.03, "late": 0.05, "error": 0.06, "joint_harm": 0.04}


def join(parts: Mapping[str, xr.Dataset]) -> xr.Dataset:
    """Several datasets in one, with every name prefixed by its part's."""
    plain = {
        name: part.rename({"network.rank": "rank"} if "network.rank" in part else {})
        for name, part in parts.items()
    }
    return xr.merge(
        part.rename({key: f"{name}.{key}" for key in part.variables}) for name, part in plain.items()
    )


def _part(results: xr.Dataset, name: str) -> xr.Dataset:
    part = results[[key for key in results if str(key).startswith(f"{name}.")]]
    part = part.rename({key: str(key).removeprefix(f"{name}.") for key in part.variables})
    return part.assign({"return": part["curve"].isel(step=-1, drop=True)})


def _cells(results: xr.Dataset) -> xr.Dataset:
    """The final measurements of the parents and forks, along one `arm` dimension."""
    parents, forks = (_part(results, name).drop_dims("step") for name in ("parent", "fork"))
    both = xr.concat([parents.expand_dims(arm=["parent"]), forks], "arm")
    cells = [
        both.sel(dict(zip(("rank", "arm"), name.split("/"), strict=True)), drop=True)
        for name in FORKS["return"]
    ]
    return xr.concat(cells, xr.DataArray(list(FORKS["return"]), dims="arm"))


def claims(results: xr.Dataset, period: int) -> Iterator[Claim]:
    yield from _ordinary_claims(_part(results, "ordinary"))
    yield from _fork_claims(_cells(results))
    halfway = _part(results, "fork")["curve"].sel(rank="narrow", arm="hub", step=2 * period)
    what = "return after one period from the Hub; the paper's is one seed's"
    yield Claim("late/fresh", "Table 12", what, 0.445, estimate(halfway), near(0.445, TOLERANCES["narrow"]))
    for name, (low, high) in LATE.items() if "late.curve" in results else ():
        for arm, returns in plots.conditions(_part(results, name)["return"]):
            known, margin = not arm.startswith("uniform"), TOLERANCES["late"]
            reported, accepts = ((low + high) / 2, (low - margin, high + margin)) if known else (None, None)
            what = "return after a late intervention, against the middle of the paper's range"
            yield Claim(f"{name}/{arm}", "Table 12", what, reported, float(returns.mean("seed")), accepts)


def _ordinary_claims(ordinary: xr.Dataset) -> Iterator[Claim]:
    for start in ordinary["start"].values.tolist():
        runs = ordinary.sel(start=start)
        for rank, sign in (("narrow", -1), ("wide", 1)):
            value, own, name = ORDINARY[rank].get(start), runs.sel(rank=rank), f"{rank}-p{start}"
            accepts = near(value, TOLERANCES["ordinary"])
            yield Claim(f"ordinary/{name}", "Table 11", "return", value, estimate(own["return"]), accepts)
            what = f"seeds whose forced gap favours {'S' if sign < 0 else 'E'}"
            favours = proportion((sign * own["gap"] > 0).where(own["gap"].notnull()))
            yield Claim(f"gap-sign/{name}", "Appendix M.2", what, 1.0, favours, above(0.5))
        harm = stats.paired(runs["partner_harm"], "narrow", "wide", "rank", drop_failed=True)
        yield Claim(f"partner-harm/p{start}", "Figure 10", "narrow less wide", None, harm, above(0))


def _fork_claims(cells: xr.Dataset) -> Iterator[Claim]:
    for quantity, reported in FORKS.items():
        for name, value in reported.items():
            tolerance = TOLERANCES.get(quantity) or TOLERANCES[name.split("/")[0]]
            source = "Table 3" if quantity == "return" and "parent" not in name else "Appendix M.4"
            measured, what = estimate(cells[quantity].sel(arm=name)), quantity.replace("_", " ")
            yield Claim(f"{quantity}/{name}", source, what, value, measured, near(value, tolerance))

    def effect(quantity: str, rank: str, suffix: str = "") -> xr.DataArray:
        uniform, hub = (
            cells[quantity].sel(arm=f"{rank}/{arm}{suffix}", drop=True) for arm in ("uniform", "hub")
        )
        return uniform - hub

    narrow, frozen, wide = (
        effect("return", "narrow"),
        effect("return", "narrow", "-frozen"),
        effect("return", "wide"),
    )
    harm = effect("joint_harm", "narrow")
    for name, source, what, value, differences, kind in (
        ("gain/narrow", "Table 3", "uniform less Hub starts", 0.766, narrow, "narrow"),
        ("gain/frozen", "Table 3", "the same with the encoder frozen", 1.392, frozen, "narrow"),
        ("gain/wide", "Table 3", "the same at the wide rank", 0.004, wide, "wide"),
        (
            "interaction/encoder",
            "Appendix M.4",
            "trainable less frozen gain",
            -0.626,
            narrow - frozen,
            "narrow",
        ),
        ("interaction/rank", "Appendix M.4", "narrow less wide gain", 0.762, narrow - wide, "narrow"),
        ("change/joint_harm", "Appendix M.4", "uniform less Hub starts", -0.220, harm, "joint_harm"),
    ):
        yield Claim(name, source, what, value, estimate(differences), near(value, TOLERANCES[kind]))
    for name, differences in {
        "return": narrow,
        "return-frozen": frozen,
        "error": -effect("error", "narrow"),
        "error-frozen": -effect("error", "narrow", "-frozen"),
        "joint_harm": -harm,
    }.items():
        what = "narrow seeds that uniform starts improve"
        improved = proportion((differences > 0).where(differences.notnull()))
        yield Claim(f"improved/{name}", "Appendix M.4", what, 1.0, improved, above(0.5))


def tables(results: xr.Dataset) -> Iterator[Table]:
    quantities = ["return", "gap", "route_probability", "high_exits", "error", "partner_harm", "joint_harm"]
    columns = [
        "",
        "return",
        "E-S gap",
        "p(E) at Hub",
        "high exits",
        "E's error",
        "partner harm",
        "joint harm",
    ]
    parts: dict[str, Any] = {
        "Ordinary training": _part(results, "ordinary"),
        "Parents and forks": _cells(results),
    }
    if "late.curve" in results:
        parts |= {
            "Late exposure to one pair": _part(results, "mask"),
            "Late exposure to E": _part(results, "late"),
        }
    for title, part in parts.items():
        rows = [
            [name, *(number(float(each[quantity].mean())) for quantity in quantities)]
            for name, each in plots.conditions(part[quantities])
        ]
        yield Table(f"{title}: means over seeds", columns, rows)


def figures(results: xr.Dataset, period: int) -> Iterator[Picture]:
    figure = Figure((11, 3.8), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    plots.curves(_part(results, "ordinary")["curve"], left).set(title="Ordinary training", ylabel="return")
    parents, forks = _part(results, "parent")["curve"].isel(step=[-1]), _part(results, "fork")["curve"]
    curves = xr.concat([parents.broadcast_like(forks["arm"]), forks], "step")
    plots.curves(curves.sel(rank="narrow", drop=True), middle).set(title="Narrow forks", ylabel="")
    plots.curves(curves.sel(rank="wide", arm=["hub", "uniform"], drop=True), right).set(
        title="Wide forks", ylabel=""
    )
    right.sharey(middle)
    middle.autoscale()
    for ax in (middle, right):
        ax.axvspan(period, 2 * period, color="0.94", zorder=0)
    caption = (
        "Return from the Hub, with 95% seed-bootstrap bands, as in the paper's Figures 5 and 10. In the "
        "shaded period the uniform arms train from any stage."
    )
    yield Picture("access", figure, caption)
