"""The trap over four stages, and what access to later stages is worth: Appendix M of the traps paper."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar

import xarray as xr

from scst_jax.agents import PPO, Freeze, StartMixture, measure_sequential, sequential_ppo
from scst_jax.agents.routing import Floored, before_floor
from scst_jax.envs.config import ConfigError, Count, Natural, override, validate
from scst_jax.reports import Picture, Table
from scst_jax.runner.run import Run
from scst_jax.runner.workspace import Workspace

from . import sequential_findings as findings
from .base import Preset, Study
from .claims import Claim

FROZEN = Freeze("encoder")


class SequentialStudy(Study):
    seeds: Count = 20
    late_seeds: Natural = 1
    """At most this many repeat Table 12's attempts to rescue a mature trap."""
    narrow_rank: Count = 2
    wide_rank: Count = 64
    starts: tuple[Floored, ...] = (0.1, 0.5, 0.9)
    """Ordinary training's first probabilities of E, floor included. The late parents take the first."""
    parent_start: Floored = 0.9
    period: Count = 4_194_304
    """Steps of pretraining, and of each exposure. Forks take two periods, and ordinary training four."""
    probes: Count = 4_096
    ppo: PPO = sequential_ppo()

    name = "sequential"
    title = "Sequential control and access to training states"
    about = (
        "S exits for a small reward, and E advances towards a large one, but only accurate control succeeds. "
        "Narrow agents learn to exit at once, and never see the later stages. Parents pretrained on E are "
        "forked: one arm always starts at the Hub, and the other starts at any stage for a while."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {"seeds": 2, "late_seeds": 0, "starts": (0.1,), "period": 64, "probes": 16}
            | {"ppo.num_envs": 8, "ppo.rollout_steps": 8, "ppo.eval_episodes": 16},
            "1 min, nearly all compilation",
        ),
        "quick": Preset({"seeds": 2, "late_seeds": 0, "starts": (0.1,)}, "4 min"),
        "paper": Preset({}, "1.2 h"),
    }
    sample_sizes = ("seeds", "late_seeds", "starts")
    swept: ClassVar = {
        "ppo.network.rank": "Use narrow_rank and wide_rank",
        "ppo.network.initial_route": "Use starts and parent_start",
    }

    def validate(self) -> None:
        super().validate()
        self.require_choices("starts")
        if self.period % self.ppo.steps_per_update:
            raise ConfigError(
                f"period is {self.period}, but must be a multiple of {self.ppo.steps_per_update}."
            )
        for rank in (self.narrow_rank, self.wide_rank):
            validate(override(self.ppo, {"network.rank": rank}))

    def run(self, workspace: Workspace) -> xr.Dataset:
        ranks = {"network.rank": {"narrow": self.narrow_rank, "wide": self.wide_rank}}
        starts = {"network.initial_route": list(map(before_floor, self.starts))}
        ordinary = workspace.train(
            "ordinary", self.ppo, self.seeds, steps=4 * self.period, sweep=ranks | starts
        )

        pretraining = StartMixture("balanced", 0.5, "environment", until=self.period)
        learner = self._starting(self.parent_start).replace(
            interventions=[*self.ppo.interventions, pretraining]
        )
        parents = workspace.train(
            "parents", learner, self.seeds, steps=self.period, sweep=ranks, evaluations=4
        )
        trainable = {"hub": [], "uniform": [StartMixture("uniform", 1.0, until=self.period)]}
        forks = [
            self._fork(workspace, rank, parents.sel({"network.rank": rank}), arms, periods=2)
            for rank, arms in (("narrow", trainable | _frozen(trainable)), ("wide", trainable))
        ]
        parts = {
            "ordinary": self._measured(ordinary)
            .rename({"network.initial_route": "start"})
            .assign_coords(start=list(self.starts)),
            "parent": self._measured(parents),
            "fork": xr.concat(forks, "network.rank", join="outer"),
        }
        return findings.join(parts | (self._late(workspace) if self.late_seeds else {}))

    def _late(self, workspace: Workspace) -> dict[str, xr.Dataset]:
        """The paper does not list Table 12's arms. Here exposure takes half the lanes for one period."""
        seeds = min(self.seeds, self.late_seeds)
        mature = workspace.train("mature", self._starting(self.starts[0]), seeds, steps=2 * self.period)

        def arms(*sources: str, **others: list[Any]) -> dict[str, Any]:
            exposed = {name: [StartMixture(name, 0.5, "environment", until=self.period)] for name in sources}
            return {"hub": []} | exposed | others | _frozen(exposed | others)

        uniform = [StartMixture("uniform", 1.0, until=self.period)]
        return {
            "mask": self._fork(workspace, "late-masks", mature, arms("mask12", "mask13"), periods=1),
            "late": self._fork(workspace, "late", mature, arms("balanced", uniform=uniform), periods=2),
        }

    def _starting(self, start: float) -> PPO:
        return override(
            self.ppo, {"network.rank": self.narrow_rank, "network.initial_route": before_floor(start)}
        )

    def _fork(
        self, workspace: Workspace, name: str, parent: Run, arms: dict[str, Any], periods: int
    ) -> xr.Dataset:
        run = workspace.fork(name, parent, arms, steps=periods * self.period, evaluations=4 * periods)
        inherited = {key: value for key, value in parent.metrics.coords.items() if not value.ndim}
        return self._measured(run).assign_coords(inherited)

    def _measured(self, run: Run) -> xr.Dataset:
        measure = functools.partial(measure_sequential, episodes=self.ppo.eval_episodes, probes=self.probes)
        return run.measure(measure).assign(curve=run.metrics["eval_return"])

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        return findings.claims(results, self.period)

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        return findings.tables(results)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        return findings.figures(results, self.period)


def _frozen(arms: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {f"{name}-frozen": [*interventions, FROZEN] for name, interventions in arms.items()}
