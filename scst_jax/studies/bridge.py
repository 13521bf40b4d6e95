"""Basins when the code learns from samples: Table 7 and Figure 21 of the traps paper (Appendix J.1)."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots, stats, theory
from scst_jax.envs.config import ConfigError, Count, Fraction, Natural, NonNegative, Range
from scst_jax.reports import Picture, Table, number, span
from scst_jax.runner.workspace import Workspace
from scst_jax.theory.bridge import Schedule, Setting, free_separator, sampled_loop

from .base import Preset, Study
from .claims import Claim, above, near
from .gates import Gate, gates_table
from .seed_threads import each_seed

ARMS = {"constrained": (2, True), "unconstrained": (2, False), "control": (3, False)}
"""Each code's dimension, and whether its columns have unit length."""
BOUNDARY_TOLERANCES = {"constrained": 0.02, "unconstrained": 0.03}
PLANAR = [*BOUNDARY_TOLERANCES]
CELLS = ("arm", "delta", "floor")
FLOORS, ANCHORS, WINDOW, RESAMPLES = (0.05, 0.25), (0.05, 0.95), 0.03, 2_000
DELTAS = (0.15, 0.3, 0.6)
TABLE_5_BOUNDS = {"B1": 0, "B2": 0.01}
"""Tighter than those of Table 7."""


class BridgeStudy(Study):
    seeds: Count = 50
    spacing: Annotated[float, Range(1e-4, WINDOW)] = 0.0075
    """Of the starts near each predicted boundary."""
    steps: Count = 3_000
    warmup: Natural = 200
    code_steps: Count = 2
    batch_size: Count = 256
    code_rate: NonNegative = 0.02
    actor_rate: NonNegative = 0.02
    averaging: Fraction = 0.98
    noise: NonNegative = 0.1

    name = "bridge"
    title = "Basins when the code learns from its own policy's episodes"
    about = (
        "A tied code learns by SGD on sampled episodes, and the actor follows the errors that it observes. "
        "In the plane, with or without unit columns, the boundary between the basins lies where the best "
        "code of the class puts it. A trapped policy earns less. With a third dimension there is no trap."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {"seeds": 2, "spacing": 0.03, "steps": 200, "warmup": 20, "batch_size": 16},
            "5 s, nearly all compilation",
        ),
        "quick": Preset({"seeds": 20}, "15 s"),
        "paper": Preset({}, "30 s"),
    }

    def run(self, workspace: Workspace) -> xr.Dataset:
        delta, floor = jnp.array(DELTAS)[:, None], jnp.array(FLOORS)
        predicted = np.stack([theory.separator(delta, floor), free_separator(delta, floor, self.noise**2)])
        if np.isnan(predicted).any():
            raise ConfigError(f"noise is {self.noise}, which leaves some unconstrained cell with one basin.")
        lattice = np.arange(0, 1, self.spacing)
        starts = np.union1d(lattice[np.abs(lattice[:, None] - predicted.ravel()).min(1) <= WINDOW], ANCHORS)

        dim, unit = np.transpose([*ARMS.values()]).reshape(2, -1, 1, 1, 1)
        setting = Setting(delta[..., None], starts, floor[:, None], dim, unit)
        schedule = Schedule(**{name: getattr(self, name) for name in Schedule._fields})

        def one_seed(seed: int) -> xr.Dataset:
            ends = sampled_loop(jax.random.key(seed), setting, schedule)
            overlaps = theory.overlaps(theory.unit_columns(ends.code))
            values = {
                "policy": ends.policy,
                "gap": ends.gap(setting.delta),
                "contrast": overlaps[..., 0, 1] - overlaps[..., 1, 2],
                "own_return": ends.expected_return(setting.delta),
                "balanced_return": ends._replace(policy=jnp.array(0.5)).expected_return(setting.delta),
            }
            return xr.Dataset({name: ((*CELLS, "start"), np.array(x)) for name, x in values.items()})

        results = each_seed(one_seed, self.seeds)
        if failed := int((~np.isfinite(results["own_return"])).sum()):
            raise ConfigError(f"{failed} runs diverged. Lower code_rate, which is {self.code_rate}.")
        coords = {"arm": [*ARMS], "delta": [*DELTAS], "floor": [*FLOORS], "start": starts}
        results = results.assign_coords(coords)
        return results.assign(predicted=xr.DataArray(predicted, {"arm": PLANAR}, CELLS).reindex(arm=[*ARMS]))

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        gates = list(_gates(results))
        yield from (gate.claim("Table 7") for gate in gates)
        for gate in gates:
            if gate.id in TABLE_5_BOUNDS:
                yield gate._replace(id=f"{gate.id}/tight", most=TABLE_5_BOUNDS[gate.id]).claim("Table 5")
        # What B7 was meant to test: each policy's own return, one floor at a time, resampling seeds.
        for name, cell in _cells(results):
            deficit, source = _deficit(cell), "Appendix J.1"
            predicted = round(-(1 - 2 * float(cell["floor"])) * float(cell["delta"]), 12)
            what = "on-policy return of trapped less escaped runs, against -(1 - 2 floor) delta"
            yield Claim(f"deficit/{name}", source, what, predicted, deficit, near(predicted, 0.02))
        worst = -float(np.max([_deficit(cell).high for _, cell in _cells(results)]))
        what = "least lower bound, over the cells, on the return that trapped runs lose"
        yield Claim("deficit/sign", "Appendix J.1", what, None, worst, above(0))

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        yield gates_table("Table 7", _gates(results))
        rows = []
        for name, cell in _cells(results):
            boundary, trapped = _interval(_boundaries(cell)), cell["policy"] < 0.5
            signed = f"{int((trapped & (cell['gap'] < 0)).sum())}/{int(trapped.sum())}"
            predicted, interval = float(cell["predicted"]), span(boundary.low, boundary.high)
            rows.append([name, number(predicted), number(boundary.value), interval, signed])
        columns = ["arm/delta/floor", "predicted", "measured", "95% interval", "trapped runs with gap < 0"]
        yield Table("Boundaries, in the start before the floor", columns, rows)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        figure = Figure((11, 6.6), layout="constrained")
        top, bottom = figure.subplots(2, 3)
        for ax, delta in zip(top, DELTAS, strict=True):
            for arm, color in zip(ARMS, plots.COLORS, strict=False):
                for floor, dash in zip(FLOORS, ("-", "--"), strict=True):
                    cell = results.sel(arm=arm, delta=delta, floor=floor)
                    share, label = (cell["policy"] < 0.5).mean("seed"), f"{arm}, floor {floor}"
                    ax.plot(results["start"], share, dash, color=color, linewidth=1.2, label=label)
                    ax.plot(cell["predicted"], 0.5, "o", color=color, markerfacecolor="white", markersize=4)
            ax.set(title=f"delta = {delta}", xlabel="start", ylabel="share trapped", xlim=(0.1, 0.6))
        top[0].legend(loc="center left")

        for arm, color in zip(PLANAR, plots.COLORS, strict=False):
            for delta in DELTAS:
                pair = results.sel(arm=arm, delta=delta)
                cells = [pair.sel(floor=floor) for floor in FLOORS]
                low, high = map(_boundaries, cells)
                _compare(bottom[1], -pair["predicted"].diff("floor").item(), _interval(low - high), color)
                for floor, cell, draws in zip(FLOORS, cells, (low, high), strict=True):
                    _compare(bottom[0], float(cell["predicted"]), _interval(draws), color)
                    _compare(bottom[2], -(1 - 2 * floor) * delta, _deficit(cell), color)
        titles = "Boundary", "Its shift with the floor", "Return: trapped less escaped"
        for ax, title in zip(bottom, titles, strict=True):
            ax.axline((ax.get_xlim()[0],) * 2, slope=1, color="0.75", linewidth=0.8, zorder=0)
            ax.set(title=title, xlabel="predicted", ylabel="measured")
        caption = (
            "Top: the share of seeds that end trapped, with a circle at each predicted boundary. Bottom: "
            "each cell against its prediction, with its 95% seed-bootstrap interval."
        )
        yield Picture("boundaries", figure, caption)


def _compare(ax: Any, predicted: float, measured: stats.Estimate, color: str) -> None:
    ax.plot([predicted] * 2, [measured.low, measured.high], color=color)
    ax.plot(predicted, measured.value, "o", color=color, markersize=3.5)


def _cells(results: xr.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    for arm in PLANAR:
        for delta in DELTAS:
            for floor in FLOORS:
                yield f"{arm}/{delta}/{floor}", results.sel(arm=arm, delta=delta, floor=floor)


def crossing(starts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """For each row of trapped shares, the interpolated start at which it first falls below 1/2, or NaN."""
    falls = (shares[:, :-1] >= 0.5) & (shares[:, 1:] < 0.5)
    rows, left = np.arange(len(shares)), falls.argmax(axis=1)
    before, after = shares[rows, left], shares[rows, left + 1]
    drop = np.where(falls.any(axis=1), before - after, np.nan)
    return np.asarray(starts[left] + np.diff(starts)[left] * (before - 0.5) / drop)


def _boundaries(cell: xr.Dataset) -> np.ndarray:
    """The boundary, then its bootstrap draws. Every cell resamples the same seeds, so draws can be paired."""
    seeds = cell.sizes["seed"]
    counts = np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES)
    trapped = (cell["policy"] < 0.5).transpose("seed", "start").values
    return crossing(cell["start"].values, np.vstack([np.ones(seeds), counts]) @ trapped / seeds)


def _interval(draws: np.ndarray) -> stats.Estimate:
    """The paper's rule: if over 5% of the draws have no crossing, there is no interval."""
    resolved = np.isnan(draws[1:]).mean() <= 0.05
    low, high = np.nanpercentile(draws[1:], [2.5, 97.5]) if resolved else (np.nan, np.nan)
    return stats.Estimate(float(draws[0]), float(low), float(high), 0)


def _deficit(cell: xr.Dataset) -> stats.Estimate:
    """Within each seed that has both kinds of run."""
    trapped, returns = cell["policy"] < 0.5, cell["own_return"]
    difference = returns.where(trapped).mean("start") - returns.where(~trapped).mean("start")
    return stats.interval(difference, resamples=RESAMPLES, drop_failed=True)


def _balanced_deficit(runs: xr.Dataset) -> stats.Estimate:
    """B7 as registered, which pools the floors and resamples runs as if they were independent."""
    trapped, returns = runs["policy"].values < 0.5, runs["balanced_return"].values
    return stats.unpaired(returns[trapped], returns[~trapped], resamples=RESAMPLES, method="percentile")


def _gates(results: xr.Dataset) -> Iterator[Gate]:
    control = results["policy"].sel(arm="control") < 0.5
    yield Gate(
        "B1", f"share of the {control.size} controls that end trapped", 0, float(control.mean()), 0.005
    )

    shifts = []
    for name, arm, reported in zip(("B2", "B3"), PLANAR, (0.007, 0.023), strict=True):
        errors = []
        for delta in DELTAS:
            cells = [results.sel(arm=arm, delta=delta, floor=floor) for floor in FLOORS]
            low, high = draws = [_boundaries(cell) for cell in cells]
            errors += [_interval(x - float(c["predicted"]))[1:3] for x, c in zip(draws, cells, strict=True)]
            shifts.append(_interval(low - high).low)
        what = f"furthest end of the six {arm} boundaries' intervals from their predictions"
        yield Gate(name, what, reported, float(np.abs(errors).max()), most=BOUNDARY_TOLERANCES[arm])
    what = "pairs whose boundary falls with the floor, by its whole interval"
    yield Gate("B4", what, 6, sum(shift > 0 for shift in shifts), least=6)

    planar = results.sel(arm=PLANAR)
    trapped = planar["policy"] < 0.5
    links = {
        "B5": ("overlap more on the avoided branch's pair", planar["contrast"], (1.0, 0.999)),
        "B6": ("have a forced gap that favours their own branch", -planar["gap"], (0.992, 1.0)),
    }
    for name, (what, toward_s, shares) in links.items():
        sides = ("trapped", trapped, toward_s > 0), ("escaped", ~trapped, toward_s < 0)
        for (side, chosen, holds), reported in zip(sides, shares, strict=True):
            text, share = (
                f"share of the {int(chosen.sum())} {side} runs that {what}",
                holds.where(chosen).mean(),
            )
            yield Gate(f"{name}/{side}", text, reported, float(share), least=0.95)

    for arm, reported in zip(PLANAR, (3, 0), strict=True):
        lower = [_balanced_deficit(results.sel(arm=arm, delta=delta)).high < 0 for delta in DELTAS]
        what = "deltas, of three, at which trapped codes are not shown to have the lower balanced return"
        yield Gate(f"B7/{arm}", what, reported, len(DELTAS) - sum(lower), most=0, source_passed=reported == 0)
