"""The cross-architecture report on the chaser-explorer task, with the analyses and controls that it lacks."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar

import jax
import numpy as np
import xarray as xr

from scst_jax.agents import PairPPO, SequencePolicy, chaser_ppo
from scst_jax.agents.chaser import ARCHITECTURES, Recipe
from scst_jax.analysis import Usage
from scst_jax.envs import Chaser
from scst_jax.envs.config import ConfigError, Count, Natural, NonNegative, Range, validate
from scst_jax.reports import Picture, Table
from scst_jax.runner.run import Run
from scst_jax.runner.workspace import Workspace

from . import chaser_claims, chaser_figures, chaser_tables
from . import chaser_measures as measures
from .base import Preset, Study
from .chaser_geometry import PROBE_SEEDS, Probe, similarities
from .chaser_measures import ANALYSES, COUNTS, NAMES, NETWORKS, TASKS
from .chaser_recordings import Players, Recording, record, replay
from .claims import Claim

LONGEST = 512
"""The Transformer's positions."""
Steps = Annotated[int, Range(2, LONGEST)]


class ChaserStudy(Study):
    seeds: Count = 10
    first_seed: Natural = 0
    architectures: tuple[str, ...] = tuple(ARCHITECTURES)
    recipe: Recipe = "report"
    width: Count = 256
    matched: bool = False
    """Change the other architectures' widths until they have as many parameters as the RNN."""
    learning_rate: NonNegative | None = None
    epochs: Count | None = None
    """These two replace the recipe's."""
    updates: Count = 20_000
    """Of 40 episodes of 100 steps."""
    early_updates: Count = 1_000
    """When the early checkpoint of the action space (C4) is taken."""
    episodes: Count = 25
    """Of self-play, for decoding, shared dimensions and CKA."""
    steps: Steps = 500
    action_episodes: Count = 30
    """Of self-play, for the action space."""
    action_steps: Steps = 300
    keep_degenerate: bool = False
    """Analyse degenerate episodes too. They are still counted."""
    draws: Natural = 200
    """Of the null behind the counts of shared dimensions. With 0 they are not counted."""
    removed_dimensions: Count = 10
    animated_steps: Count = 100

    name = "chaser"
    title = "Shared dimensions of a chaser and an explorer, across four architectures"
    about = (
        "A chaser and an explorer learn independently on a grid, with or without seeing each other and being "
        "rewarded for collisions. Their activity is then searched for events and for shared dimensions. "
        "Beside each result are untrained networks, the steps out of sight alone, and cleared memories."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {
                "seeds": 1,
                "architectures": ("rnn",),
                "width": 8,
                "updates": 2,
                "early_updates": 1,
                "episodes": 8,
                "action_episodes": 8,
                "action_steps": 500,
                "keep_degenerate": True,
                "draws": 0,
                "removed_dimensions": 2,
                "animated_steps": 2,
            },
            "30 s, nearly all compilation",
        ),
        "quick": Preset(
            {
                "seeds": 3,
                "width": 32,
                "learning_rate": 0.005,
                "epochs": 1,
                "updates": 1_000,
                "early_updates": 200,
                "action_episodes": 25,
                "action_steps": 500,
                "keep_degenerate": True,  # Briefly trained pairs can have almost no valid episodes.
                "draws": 0,
                "removed_dimensions": 2,  # Ten of 32 hold more variance than any control could match.
            },
            "8 min",
        ),
        "paper": Preset({}, "6 days"),
    }
    sample_sizes = ("seeds", "first_seed", "architectures", "animated_steps")

    def validate(self) -> None:
        self.require_choices("architectures")
        if self.early_updates >= self.updates:
            raise ConfigError(
                f"early_updates is {self.early_updates}, but must be below updates, {self.updates}."
            )
        if 0 < self.draws < 19:
            raise ConfigError(f"draws is {self.draws}, but must be 0, or at least 19 for a test at 5%.")
        for architecture in self.architectures:
            validate(pair := self.pair(architecture))
            if self.removed_dimensions >= (width := _policy(pair).width):
                raise ConfigError(
                    f"removed_dimensions is {self.removed_dimensions}, but must be below the width of the "
                    f"{architecture}, {width}."
                )

    def pair(self, architecture: str) -> PairPPO:
        pair = chaser_ppo(architecture, self.recipe, self.width, self.matched)
        changes = {"learning_rate": self.learning_rate, "epochs": self.epochs}
        return pair.replace(**{name: value for name, value in changes.items() if value is not None})

    def run(self, workspace: Workspace) -> xr.Dataset:
        seeds = list(range(self.first_seed, self.first_seed + self.seeds))
        runs = {name: self._train(workspace, name, seeds) for name in self.architectures}
        coords = {"architecture": [*runs], "task": [*TASKS], "seed": seeds, "networks": [*NETWORKS]}
        results = xr.Dataset({name: xr.DataArray(np.nan, coords, list(coords)) for name in NAMES})
        counted = coords | {"analysis": [*ANALYSES], "quantity": [*COUNTS]}
        usage = xr.DataArray(np.nan, counted, list(counted))
        places = np.full((len(runs), min(self.animated_steps, self.steps), 2, 2), np.nan)
        watched: dict[str, list[Recording]] = {task: [] for task in TASKS}
        chasers, prober = {}, "rnn" if "rnn" in runs else self.architectures[0]
        for (index, architecture), task, seed in itertools.product(enumerate(runs), TASKS, seeds):
            early, late = (run.sel(env=task, seed=seed) for run in runs[architecture])
            if late.failures:
                continue
            players = _players(early, late, seed)
            recording = record(players["trained"], self.episodes, self.steps, self.keep_degenerate)
            for networks in NETWORKS:
                for name, value in self._measure(players, networks, recording, task):
                    if isinstance(value, Usage):
                        usage.loc[architecture, task, seed, networks, name] = measures.counts(value)
                    else:
                        results[name].loc[architecture, task, seed, networks] = value
            if architecture == prober and len(watched[task]) < PROBE_SEEDS:
                watched[task].append(recording)
            if task == "social":
                chasers[architecture, seed] = players
                if np.isnan(places[index]).all():
                    places[index] = recording.before["places"][0, : places.shape[1]]
        probes = {task: Probe.of(recordings) for task, recordings in watched.items() if recordings}
        policies = [_policy(self.pair(name)) for name in runs]
        return results.assign(
            usage=usage,
            cka=similarities(chasers, probes, self.architectures, seeds),
            curve=xr.concat([_curve(*stages) for stages in runs.values()], results["architecture"]),
            places=(("architecture", "time", "agent", "coordinate"), places),
            width=("architecture", [policy.width for policy in policies]),
            parameters=("architecture", [policy.parameters(Chaser()) for policy in policies]),
        )

    def _train(self, workspace: Workspace, architecture: str, seeds: list[int]) -> tuple[Run, Run]:
        """To the early checkpoint, and on from it. An empty arm is plain continuation."""
        pair = self.pair(architecture)
        tasks = dict(zip(TASKS, (pair.env, pair.env.non_social()), strict=True))
        first, rest = (
            n * pair.steps_per_update for n in (self.early_updates, self.updates - self.early_updates)
        )
        early = workspace.train(
            f"{architecture}-early", pair, seeds, steps=first, sweep={"env": tasks}, evaluations=2
        )
        return early, workspace.fork(architecture, early, {"on": {}}, steps=rest, evaluations=8).sel(arm="on")

    def _measure(
        self, players: Mapping[str, Players], networks: str, trained: Recording, task: str
    ) -> measures.Measures:
        own = players[networks]

        def recorded(episodes: int, steps: int) -> Recording:
            if networks not in ("trained", "yoked"):
                return record(own, episodes, steps, self.keep_degenerate)
            same = (episodes, steps) == (self.episodes, self.steps)
            played = trained if same else record(players["trained"], episodes, steps, self.keep_degenerate)
            return (
                played._replace(features=replay(own, played.observation)) if networks == "yoked" else played
            )

        recording = recorded(self.action_episodes, self.action_steps)
        yield from measures.partner_representation(own, recording)
        if networks == "early":
            return
        if (self.episodes, self.steps) != (self.action_episodes, self.action_steps):
            recording = recorded(self.episodes, self.steps)
        yield from measures.coverage(recording)
        yield from measures.decoding(recording, as_reported=networks == "trained")
        yield from measures.sharing(recording, self.draws if networks in ("trained", "untrained") else 0)
        if networks == "yoked":
            return
        yield from measures.playing(own)
        if task == "social":
            yield from measures.removal(own, recording, self.removed_dimensions)

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        return chaser_claims.claims(results)

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        return chaser_tables.tables(results, self.episodes, self.keep_degenerate)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        return chaser_figures.figures(results)


_initial_state = jax.jit(PairPPO.init)


def _policy(pair: PairPPO) -> SequencePolicy:
    assert isinstance(pair.network, SequencePolicy)
    return pair.network


def _players(early: Run, late: Run, seed: int) -> dict[str, Players]:
    pair = late.learner
    assert isinstance(pair, PairPPO)
    trained = Players(pair, late.state, seed=seed)
    untrained = trained._replace(state=_initial_state(pair, jax.random.key(seed)))
    return {
        "trained": trained,
        "untrained": untrained,
        "yoked": untrained,
        "no memory": trained._replace(forgetful=True),
        "early": trained._replace(state=early.state),
    }


def _curve(early: Run, late: Run) -> xr.DataArray:
    stages = early.metrics["chaser_collisions"], late.metrics["chaser_collisions"].drop_vars("arm")
    return xr.concat(stages, "step").rename(env="task")
