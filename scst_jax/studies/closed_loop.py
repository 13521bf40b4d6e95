"""Basins when the code learns at a finite rate: Table 6 and Figure 12 of the traps paper (Appendix J)."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots, theory
from scst_jax.envs.config import ConfigError, Count, Natural, NonNegative, Range
from scst_jax.reports import Picture, Table
from scst_jax.runner.workspace import Workspace
from scst_jax.theory.closed_loop import Schedule, Setting, closed_loop, tipping_point
from scst_jax.theory.tied_runs import Outcome

from .base import Preset, Study
from .claims import Claim, at_most, near
from .gates import Gate, gates_table

LOW, HIGH = 0.02, 0.98
"""The extreme starts. A basin counts as present while it holds its own."""
DELTA = 0.3
"""For the floors and for replay."""
FLOORS = np.array([0.05, 0.1, 0.15, 0.2])
REFERENCES, THREATENED = np.array([0.2, 0.5]), np.array([HIGH, LOW])
"""Replay from 0.2 can remove only the high basin, and replay from 0.5 only the low one."""
ENTROPY_DELTAS, TEMPERATURES, SINK_TEMPERATURE = np.array([0.2, 0.5, 0.8]), np.arange(1, 51) / 20, 0.8
PENALTY_DELTAS, ENDPOINT_PENALTY = np.array([0.3, 0.6]), 1.5
PENALTY_SHARES = np.array([0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.94, 0.98, 1.05])
"""Of the critical penalty."""


class ClosedLoopStudy(Study):
    deltas: Count = 19
    """Evenly spaced from 0.05 to 0.95."""
    starts: Annotated[int, Range(2)] = 41
    steps: Count = 8_000
    grid_code_steps: Count = 20
    code_steps: tuple[Count, ...] = (1, 5, 20, 80)
    """The separators are found at each of these kappas, and the interventions run at the last."""
    code_rate: NonNegative = 0.05
    actor_rate: NonNegative = 0.05
    tolerance: Annotated[float, Range(1e-12, 0.1)] = 1e-3
    """Of every bisection."""
    escape_start: Annotated[float, Range(0, 0.5)] = 0.05
    """G6's fixed start, which the paper does not give."""
    code_seed: Natural = 0
    """Of the one first code."""

    name = "closed-loop"
    title = "Basins when the code and the actor learn together"
    about = (
        "The theory refits the code exactly for each policy. Here the code takes a few gradient steps for "
        "each step of the actor. If it is fast enough, the basins and every intervention's threshold are "
        "those that the theory computes. With a third dimension there is no trap."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {"deltas": 2, "starts": 4, "steps": 100, "code_steps": (5,), "tolerance": 0.05},
            "7 s, nearly all compilation",
        ),
        "quick": Preset({}, "15 s"),
        "paper": Preset({}, "15 s"),
    }
    sample_sizes = ()

    def validate(self) -> None:
        if not self.code_steps or list(self.code_steps) != sorted(set(self.code_steps)):
            raise ConfigError(f"code_steps is {self.code_steps}, but must be one or more rising numbers.")

    def run(self, workspace: Workspace) -> xr.Dataset:
        with jax.enable_x64(True):
            parts = [self._basins(), self._floors(), self._entropy(), self._penalty(), self._replay()]
        return xr.merge(parts)

    def _ends(self, setting: Setting, code_steps: int | None = None, dim: int = 2) -> Outcome:
        code = np.random.default_rng(self.code_seed).normal(size=(3, 3))[:dim]
        schedule = Schedule(self.steps, code_steps or self.code_steps[-1], self.code_rate, self.actor_rate)
        return closed_loop(code, setting, schedule)

    def _tips(
        self, setting: Callable[[Any], Setting], trapped: Any, free: Any, kappa: int | None = None
    ) -> Any:
        """The value of the setting's parameter at which runs stop ending with p < 1/2."""
        return tipping_point(
            lambda x: self._ends(setting(x), kappa).policy < 0.5, trapped, free, self.tolerance
        )

    def _basins(self) -> xr.Dataset:
        deltas, starts = np.linspace(0.05, 0.95, self.deltas), np.linspace(LOW, HIGH, self.starts)
        grids = [self._ends(Setting(deltas[:, None], starts), self.grid_code_steps, dim) for dim in (2, 3)]
        separators = [self._tips(lambda s: Setting(deltas, s), LOW, HIGH, kappa) for kappa in self.code_steps]
        return _dataset(
            {"dim": [2, 3], "delta": deltas, "start": starts, "kappa": list(self.code_steps)},
            final_policy=("dim delta start", [grid.policy for grid in grids]),
            separator=("kappa delta", separators),
            separator_theory=("delta", theory.separator(jnp.asarray(deltas))),
        )

    def _floors(self) -> xr.Dataset:
        return _dataset(
            {"floor": FLOORS},
            floor_separator=("floor", self._tips(lambda s: Setting(DELTA, s, FLOORS), LOW, HIGH)),
            floor_separator_theory=("floor", theory.separator(DELTA, jnp.asarray(FLOORS))),
        )

    def _entropy(self) -> xr.Dataset:
        deltas = ENTROPY_DELTAS[:, None]
        ends = self._ends(Setting(deltas[..., None], np.array([[LOW], [HIGH]]), entropy=TEMPERATURES))
        rest = theory.equilibria(deltas, entropy=TEMPERATURES)
        sinks = np.where(rest.stable, rest.s, np.nan)
        return _dataset(
            {"entropy_delta": ENTROPY_DELTAS, "side": ["low", "high"], "entropy": TEMPERATURES},
            sink=("entropy_delta side entropy", ends.policy),
            sink_theory=("side entropy_delta entropy", [np.nanmin(sinks, -1), np.nanmax(sinks, -1)]),
            entropy_theory=("entropy_delta", theory.critical_entropy(ENTROPY_DELTAS)),
        )

    def _penalty(self) -> xr.Dataset:
        critical, deltas = theory.critical_overlap_penalty(PENALTY_DELTAS), PENALTY_DELTAS[:, None]
        penalties = critical[:, None] * PENALTY_SHARES
        escape = self._tips(lambda x: Setting(PENALTY_DELTAS, self.escape_start, overlap_penalty=x), 0, 5)
        starts = np.array([self.escape_start, 1 - self.escape_start])
        ends = self._ends(Setting(deltas, starts, overlap_penalty=ENDPOINT_PENALTY))

        def sinking(start: Any) -> Any:
            # Beside an endpoint the policy moves too slowly for p to tell the basin. Its direction does.
            return self._ends(Setting(deltas, start, overlap_penalty=penalties)).gap(deltas) < 0

        return _dataset(
            {"penalty_delta": PENALTY_DELTAS, "side": ["low", "high"], "share": PENALTY_SHARES},
            escape=("penalty_delta", escape),
            escape_theory=("penalty_delta", critical),
            endpoint=("penalty_delta side", ends.loss_e - ends.loss_s),
            endpoint_theory=("side", theory.order_parameter(np.array([0.0, 1.0]), ENDPOINT_PENALTY)),
            width=("penalty_delta share", tipping_point(sinking, 0, 1, self.tolerance)),
            width_theory=("penalty_delta share", theory.trapped_fraction(deltas, overlap_penalty=penalties)),
        )

    def _replay(self) -> xr.Dataset:
        def setting(fraction: Any) -> Setting:
            return Setting(DELTA, THREATENED, replay_fraction=fraction, replay_reference=REFERENCES)

        endpoint = THREATENED.round()  # Proposition 16: its basin goes when it is fitted at the separator.
        return _dataset(
            {"reference": REFERENCES},
            replay=("reference", self._tips(setting, endpoint, 1 - endpoint)),
            replay_theory=("reference", (theory.separator(DELTA) - endpoint) / (REFERENCES - endpoint)),
        )

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        yield from (gate.claim("Table 6") for gate in _gates(results))
        for gate in _gates(results):
            if gate.id in ("G3", "G5"):  # Table 5 gives these two a tighter bound.
                yield gate._replace(id=f"{gate.id}/tight", most=0.01).claim("Table 5")
        # What G6 was meant to test, with G3's bound on a width and G6's on a penalty.
        for delta, reported in zip(PENALTY_DELTAS, (2.824, 1.526), strict=True):
            cell, source = results.sel(penalty_delta=delta), "Figure 12"
            what, error = "largest error of the low basin's width", float(_error(cell, "width").max())
            yield Claim(f"width/error/{delta}", source, what, None, error, at_most(0.02))
            last, critical = (
                cell["width"].where(cell["share"] < 1, drop=True)[-3:],
                float(cell["escape_theory"]),
            )
            slope, intercept = np.polyfit(critical * last["share"], last, 1)
            what, root = "penalty at which that width extrapolates to 0", -intercept / slope
            yield Claim(f"width/vanishes/{delta}", source, what, reported, root, near(critical, 0.1))
            what, beyond = "that width at 1.05 times the critical penalty", float(cell["width"][-1])
            yield Claim(
                f"width/beyond/{delta}", "Proposition 18", what, None, beyond, at_most(self.tolerance)
            )

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        yield gates_table("Table 6", _gates(results))

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        figure = Figure((10, 7), layout="constrained")
        basins, speed, entropy, penalty = figure.subplots(2, 2).flat

        ends = results["final_policy"].sel(dim=2)
        starts, deltas = np.meshgrid(results["start"], results["delta"])
        for name, chosen, color in zip(("S", "E"), (ends < 0.5, ends >= 0.5), plots.COLORS, strict=False):
            basins.scatter(starts[chosen], deltas[chosen], s=9, color=color, label=f"ends on {name}")
        basins.plot(results["separator_theory"], results["delta"], color="black", label="separator")
        basins.set(title=f"Basins at kappa = {self.grid_code_steps}", xlabel="first p(E)", ylabel="delta")
        basins.set_ylim(top=1.12)
        basins.legend(loc="upper center", ncols=3)

        for kappa, color in zip(self.code_steps, plots.COLORS, strict=False):
            error = results["separator"].sel(kappa=kappa) - results["separator_theory"]
            speed.plot(results["delta"], error, "o-", markersize=3, color=color, label=f"kappa = {kappa}")
        speed.set(title="A slow code moves the separator", xlabel="delta", ylabel="measured less theory")

        for delta, color in zip(ENTROPY_DELTAS, plots.COLORS, strict=False):
            cell = results.sel(entropy_delta=delta, side="low")
            entropy.plot(TEMPERATURES, cell["sink"], "o", markersize=3, color=color, label=f"delta = {delta}")
            entropy.axvline(float(cell["entropy_theory"]), color=color, linewidth=0.8)
        entropy.set(title=f"Entropy frees a start at {LOW}", xlabel="temperature", ylabel="final p(E)")

        for delta, color in zip(PENALTY_DELTAS, plots.COLORS, strict=False):
            cell, shares = results.sel(penalty_delta=delta), np.linspace(0, PENALTY_SHARES[-1], 211)
            exact = theory.trapped_fraction(delta, overlap_penalty=shares * float(cell["escape_theory"]))
            penalty.plot(shares, exact, color=color, linewidth=0.8)
            penalty.plot(
                PENALTY_SHARES, cell["width"], "o", markersize=4, color=color, label=f"delta = {delta}"
            )
            penalty.plot(cell["escape"] / cell["escape_theory"], self.escape_start, "x", color=color)
        penalty.plot([], [], "x", color="black", label="G6's start escapes")
        penalty.set(
            title="A penalty narrows the low basin", xlabel="penalty / critical penalty", ylabel="width"
        )
        for ax in (speed, entropy, penalty):
            ax.legend()
        caption = "Marks are runs. The black line and the thin ones are the theory of exact adaptation."
        yield Picture("basins", figure, caption)


def _dataset(coords: dict[str, Any], **variables: tuple[str, Any]) -> xr.Dataset:
    return xr.Dataset({name: (dims.split(), np.array(x)) for name, (dims, x) in variables.items()}, coords)


def _error(results: xr.Dataset, name: str) -> xr.DataArray:
    return abs(results[name] - results[f"{name}_theory"])


def _gates(results: xr.Dataset) -> Iterator[Gate]:
    def worst(name: str, **labels: Any) -> float:
        return float(_error(results.sel(labels), name).max(skipna=False))

    trapped = results["final_policy"] < 0.5
    yield Gate("G1", "trapped runs in three dimensions", 0, int(trapped.sel(dim=3).sum()), most=0)
    offset = results["start"] - results["separator_theory"]
    agreement = (trapped.sel(dim=2) == (offset < 0)).where(abs(offset) > 0.02)
    what = f"share of the {int(agreement.count())} starts clear of the separator that end on their own side"
    yield Gate("G2", what, 1, float(agreement.mean()), least=0.99)
    error = worst("separator", kappa=results["kappa"][-1])
    yield Gate("G3", "largest separator error at the largest kappa", 0.0044, error, most=0.02)

    stays = results["sink"].sel(side="low") < 0.5
    bracketed = (stays == (results["entropy"] < results["entropy_theory"])).all("entropy")
    what = "deltas at which just the temperatures below the critical one trap"
    yield Gate("G4/bracket", what, 3, int(bracketed.sum()), least=3)
    error = worst("sink", entropy=SINK_TEMPERATURE)
    yield Gate("G4/sinks", f"largest sink error at temperature {SINK_TEMPERATURE}", 0, error, most=0.01)
    yield Gate("G5", "largest separator error with a floor", 0.00063, worst("floor_separator"), most=0.02)

    for delta, reported in zip(PENALTY_DELTAS, (0.169, 0.1007), strict=True):
        what = "distance of a fixed start's escape from the critical penalty"
        error = worst("escape", penalty_delta=delta)
        yield Gate(f"G6/escape/{delta}", what, reported, error, most=0.1, source_passed=False)
    for delta, reported in zip(PENALTY_DELTAS, (0, 1.2222), strict=True):
        what = f"largest error of the final D_E - D_S at penalty {ENDPOINT_PENALTY}"
        error = worst("endpoint", penalty_delta=delta)
        yield Gate(f"G6/endpoint/{delta}", what, reported, error, most=0.1, source_passed=reported == 0)
    for reference, reported in zip(REFERENCES, (0.0122, 0.0046), strict=True):
        what, error = (
            "error of the replay fraction that removes a basin",
            worst("replay", reference=reference),
        )
        yield Gate(f"G7/{reference}", what, reported, error, most=0.02)
