"""The trap under neural PPO: Tables 2 and 8, Figure 4 and the comparator of the traps paper (Appendix J)."""

import functools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots, stats
from scst_jax.agents import PPO, measure_trap, route_probability, two_step_ppo
from scst_jax.envs.config import Count, Natural, Range, override, validate
from scst_jax.reports import Picture, Table, number, span
from scst_jax.runner.workspace import Workspace

from .base import Preset, Study
from .claims import Claim, above, at_most, estimate, near, proportion

HIGH_SEEDS_FROM = 100_000
"""The two starts have independent seeds. Ranks and the comparator share theirs, and so all random streams."""
COMPARATOR = "comparator"

# Table 2.
REPORTED = {
    "trapped": {"rank2-low": 0.96, "rank2-high": 0.0, "rank64-low": 0.0, "rank64-high": 0.0},
    "gap": {"rank2-low": -0.313, "rank2-high": 0.651, "rank64-low": 0.153, "rank64-high": 0.154},
    "return": {"rank2-low": -0.2511, "rank2-high": -0.1205, "rank64-low": -0.0260, "rank64-high": -0.0281},
}


class TwoStepStudy(Study):
    seeds: Annotated[int, Range(1, HIGH_SEEDS_FROM)] = 100
    """For each arm."""
    comparator_seeds: Natural = 30
    """At most this many repeat the first arm with the route head at the full learning rate."""
    ranks: tuple[Count, ...] = (2, 64)
    low_start: float = 0.05
    high_start: float = 0.9
    steps: Count = 1_638_400
    episodes: Count = 20_000
    """For each final evaluation."""
    probes: Count = 4_096
    ppo: PPO = two_step_ppo().replace(eval_episodes=16)

    name = "two-step"
    title = "A self-confirming superposition trap under PPO"
    about = (
        "Branch E pays more than branch S, but needs different features kept apart. Agents start out "
        "preferring S (low) or E (high). At rank 2, one that starts low learns a code that confuses the "
        "features of E, so E really is worse for it, and it stays with S. The same capacity, started high, "
        "earns more. At rank 64 nothing has to be confused, and both starts find E."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {"seeds": 2, "steps": 2_048, "episodes": 256, "probes": 64, "ppo.num_envs": 128},
            "20 s, nearly all compilation",
        ),
        "quick": Preset({"seeds": 8}, "50 s"),
        "paper": Preset({}, "5 min"),
    }
    sample_sizes = ("seeds", "comparator_seeds")
    swept: ClassVar = {
        "ppo.network.rank": "Use ranks",
        "ppo.network.initial_route": "Use low_start and high_start",
    }

    def validate(self) -> None:
        super().validate()
        self.require_choices("ranks")
        for rank in self.ranks:
            for start in (self.low_start, self.high_start):
                validate(override(self.ppo, {"network.rank": rank, "network.initial_route": start}))

    def run(self, workspace: Workspace) -> xr.Dataset:
        measure = functools.partial(measure_trap, episodes=self.episodes, probes=self.probes)

        def arms(
            name: str, changes: dict[str, Any], seeds: range, ranks: tuple[int, ...]
        ) -> Iterator[xr.Dataset]:
            run = workspace.train(
                name,
                override(self.ppo, changes),
                seeds,
                steps=self.steps,
                sweep={"network.rank": ranks},
                evaluations=400,
                metrics={"route_curve": route_probability},
            )
            results = run.measure(measure).merge(run.metrics[["route_curve"]])
            results = results.assign(seed_number=results["seed"]).assign_coords(seed=range(len(seeds)))
            for rank in ranks:
                arm = name if name == COMPARATOR else f"rank{rank}-{name}"
                yield results.sel({"network.rank": rank}, drop=True).expand_dims(arm=[arm])

        low, high = ({"network.initial_route": start} for start in (self.low_start, self.high_start))
        lows = list(arms("low", low, range(self.seeds), self.ranks))
        highs = list(arms("high", high, range(HIGH_SEEDS_FROM, HIGH_SEEDS_FROM + self.seeds), self.ranks))
        parts = [arm for pair in zip(lows, highs, strict=True) for arm in pair]
        if count := min(self.seeds, self.comparator_seeds):
            parts += arms(COMPARATOR, low | {"learning_rate_scales.route": 1.0}, range(count), self.ranks[:1])
        return xr.concat(parts, "arm", join="outer")

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        arms = _arms(results)
        for quantity, reported in REPORTED.items():
            for name, arm in arms.items():
                value, source = reported.get(name), "Appendix J" if name == COMPARATOR else "Table 2"
                if quantity == "trapped":
                    what, measured = "share of runs ending with p(E) < 0.5", proportion(arm["trapped"])
                    tolerance = 0.1
                elif quantity == "gap":
                    # One run in a hundred that escapes moves the first arm's mean by 0.01.
                    what, measured = "forced return of E less that of S", estimate(arm["gap"])
                    tolerance = 0.1 if name == "rank2-low" else 0.03
                else:
                    what, measured, tolerance = "deployed return", estimate(arm["deployed_return"]), 0.015
                yield Claim(f"{quantity}/{name}", source, what, value, measured, near(value, tolerance))
        yield from self._gates(arms)

    def _gates(self, arms: dict[str, xr.Dataset]) -> Iterator[Claim]:
        """Table 8, with the paper's own bounds."""

        def gate(
            name: str, what: str, reported: float | None, measured: Any, accepts: tuple[float, float]
        ) -> Claim:
            return Claim(name, "Table 8", what, reported, measured, accepts)

        narrow, wide = (f"rank{rank}" for rank in (self.ranks[0], self.ranks[-1]))
        low, high = arms[f"{narrow}-low"], arms[f"{narrow}-high"]
        variance = self.ppo.env.noise**2  # type: ignore[attr-defined]
        achievable = variance / (1 + variance) + 2 * variance / (1 + 2 * variance)

        yield gate("F2", "low starts that are trapped", 0.96, proportion(low["trapped"]), above(0.8))
        yield gate("F3", "high starts that are not trapped", 1.0, proportion(1 - high["trapped"]), above(0.8))
        sides = {
            "trapped": (low, low["trapped"] == 1, "error_s", -1),
            "escaped": (high, high["trapped"] == 0, "error_e", 1),
        }
        for side, (arm, chosen, error, sign) in sides.items():
            runs = arm.isel(seed=chosen.values)
            competent = stats.binomial(runs[error] <= 1.1 * achievable)
            ordered = stats.binomial(sign * runs["contrast"] < 0)
            signed = stats.binomial(sign * runs["gap"] > 0)
            yield gate(
                f"F1/{side}", "own branch's error within 10% of a linear code's", 1.0, competent, above(0.8)
            )
            yield gate(f"F5/{side}", "more cross-talk on the avoided branch's pair", 1.0, ordered, above(0.5))
            yield gate(f"F6/{side}", "forced gap favours the run's own branch", 1.0, signed, above(0.5))

        returns = {name: arm["deployed_return"] for name, arm in arms.items()}
        by_start = stats.unpaired(returns[f"{narrow}-high"], returns[f"{narrow}-low"], drop_failed=True)
        yield gate(
            "F7/start", "return of high less low starts, at the narrow rank", 0.131, by_start, above(0)
        )
        if wide != narrow:
            one_in_100 = at_most(stats.binomial(1, 100).high)
            cost = {
                start: returns[f"{wide}-{start}"] - returns[f"{narrow}-{start}"] for start in ("low", "high")
            }
            extra = stats.unpaired(cost["low"], cost["high"], drop_failed=True)
            yield gate(
                "F7/rank", "return of wide less narrow rank, from low", 0.225, estimate(cost["low"]), above(0)
            )
            yield gate("F7/interaction", "that cost of rank from low, less from high", 0.133, extra, above(0))
            for start in ("low", "high"):
                arm = arms[f"{wide}-{start}"]
                yield gate(
                    f"F4/{start}", "wide runs that are trapped", 0.0, proportion(arm["trapped"]), one_in_100
                )

        drift = max(float(arm["drift"].max()) for arm in arms.values())
        yield gate("tail", "widest range of p(E) over a run's last quarter", None, drift, at_most(0.1))

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        rows = []
        for name, arm in _arms(results).items():
            trapped, gap, deployed = (reported.get(name) for reported in REPORTED.values())
            returns = estimate(arm["deployed_return"])
            failed = f" ({returns.dropped} failed)" if returns.dropped else ""
            rows.append(
                [
                    name,
                    f"{int(arm['trapped'].sum())}/{returns.seeds}{failed}",
                    "" if trapped is None else f"{round(100 * trapped)}/100",
                    f"{estimate(arm['gap']).value:.3f}",
                    number(gap),
                    f"{returns.value:.4f} {span(round(returns.low, 4), round(returns.high, 4))}",
                    number(deployed),
                ]
            )
        columns = ["arm", "trapped", "paper", "E-S gap", "paper", "return [95%]", "paper"]
        yield Table("Endpoints, beside the paper's Table 2", columns, rows)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        main = _derived(results.drop_sel(arm=COMPARATOR, errors="ignore"))
        figure = Figure((11, 6.4), layout="constrained")
        top, bottom = figure.subfigures(2, 1, squeeze=False)[:, 0]
        ax = plots.curves(main["route_curve"], top.subplots(), each_seed=True, legend=False)
        ax.set(
            title=f"Every seed's policy ({self.seeds} for each arm)", ylabel="p(E)", ylim=(0, 1), xmargin=0
        )
        ax.legend(loc="center right")
        panels = {
            "contrast": ("Cross-talk: E's pair less S's pair", None),
            "gap": ("Forced return: E less S", REPORTED["gap"]),
            "route_probability": ("Final p(E)", None),
            "deployed_return": ("Deployed return", REPORTED["return"]),
        }
        for ax, (name, (title, reported)) in zip(
            bottom.subplots(1, len(panels)), panels.items(), strict=True
        ):
            plots.dots(main[name], ax, reported=reported if self.same_protocol else None)
            ax.set(title=title, ylabel="", xticklabels=[arm.replace("-", "\n") for arm in main["arm"].values])
            if name in ("contrast", "gap"):
                ax.axhline(0, color="0.75", linewidth=0.8, zorder=0)
        ax.legend(loc="lower right")
        caption = (
            "Top: the probability of E through training. Bottom, as in the paper's Figure 4: each seed's "
            "endpoint, and the mean with its 95% seed-bootstrap interval."
        )
        yield Picture("trap", figure, caption)


def _derived(results: xr.Dataset) -> xr.Dataset:
    tail = results["route_curve"].isel(step=slice(3 * results.sizes["step"] // 4, None))
    return results.assign(
        trapped=(results["route_probability"] < 0.5).where(np.isfinite(results["deployed_return"])),
        contrast=results["cross_talk_12"] - results["cross_talk_23"],
        drift=tail.max("step") - tail.min("step"),
    )


def _arms(results: xr.Dataset) -> dict[str, xr.Dataset]:
    """Each arm's own seeds: the comparator has fewer."""
    arms = {str(name): _derived(results.sel(arm=name, drop=True)) for name in results["arm"].values}
    return {name: arm.dropna("seed", subset=["seed_number"]) for name, arm in arms.items()}
