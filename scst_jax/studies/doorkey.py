"""Capacity, entropy and added starts on MiniGrid DoorKey: Tables 15 to 20 of the traps paper (Appendix P)."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from scst_jax.agents import PFO, PPO, Freeze, PPOState, StartMixture
from scst_jax.agents.doorkey import doorkey_outcomes, doorkey_ppo, doorkey_probes
from scst_jax.envs.config import Count, Fraction, override, unknown, validate
from scst_jax.reports import Picture, Table
from scst_jax.runner.run import Run
from scst_jax.runner.workspace import Workspace

from . import doorkey_claims, doorkey_report
from .base import Preset, Study
from .claims import Claim
from .doorkey_claims import FORKED, PARENT

CONDITIONS: dict[str, dict[str, Any]] = {
    **{f"5x5-rank{rank}": {"env.size": 5, "network.rank": rank} for rank in (16, 128)},
    **{
        f"rank{rank}{suffix}": {"network.rank": rank, "entropy_coef": entropy}
        for rank in (4, 16, 64, 128)
        for suffix, entropy in (("", 0.0), ("-entropy", 0.01))
    },
    "rank16-pfo": {"network.rank": 16, "interventions": (PFO(1.0),)},
}
EVALUATION_SEED = 2_000_000
"""Every final evaluation meets the same layouts and action noise, whatever its training seed."""


class DoorKeyStudy(Study):
    seeds: Count = 3
    conditions: tuple[str, ...] = tuple(CONDITIONS)
    """The rows of Tables 15 and 16 to train. rank16-entropy and rank128-entropy are then forked."""
    exposures: tuple[Literal["stage", "factor"], ...] = ("stage", "factor")
    """The added starts of the forks, each beside a native arm."""
    encoders: tuple[Literal["trainable", "frozen"], ...] = ("trainable", "frozen")
    steps: Count = 2_097_152
    small_steps: Count = 524_288
    """On the 5x5 grid."""
    fork_steps: Count = 262_144
    share: Fraction = 0.5
    """Of a mixture's resets, those that are added starts."""
    episodes: Count = 200
    """For each final evaluation."""
    ppo: PPO = doorkey_ppo()

    name = "doorkey"
    title = "Capacity and state access on MiniGrid DoorKey"
    about = (
        "PPO must pick up a key, unlock a door and reach a goal, with no reward on the way. Its actor is "
        "projected to a chosen rank. Trained agents then go on with half of their episodes begun by an "
        "oracle: along a shortest path (stage), or at the unlocked door with the key put down (factor). "
        "All are evaluated from native starts."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {
                "seeds": 1,
                "conditions": ("rank16-entropy",),
                "exposures": ("stage",),
                "encoders": ("frozen",),
                "steps": 64,
                "fork_steps": 64,
                "episodes": 2,
                "ppo.rollout_steps": 2,
                "ppo.epochs": 1,
                "ppo.minibatches": 1,
                "ppo.network.channels": (2,),
                "ppo.network.width": 16,
            },
            "30 s, nearly all compilation",
        ),
        "quick": Preset({"seeds": 2, "conditions": ("5x5-rank16", "5x5-rank128")}, "2 min, for 5x5 alone"),
        "paper": Preset({}, "4 h 30 min"),
    }
    sample_sizes = ("seeds", "conditions", "exposures", "encoders")
    swept: ClassVar = {
        f"ppo.{path}": "Choose among `conditions`"
        for path in ("env", "network.rank", "entropy_coef", "interventions")
    } | {"ppo.logged_info": "It measures the delivered exposure"}

    def validate(self) -> None:
        super().validate()
        self.require_choices("conditions", "exposures", "encoders")
        for name in self.conditions:
            if name not in CONDITIONS:
                raise unknown("condition", name, CONDITIONS)
            validate(override(self.ppo, CONDITIONS[name]))

    @property
    def arms(self) -> dict[str, dict[str, Any]]:
        starts: dict[str, list[StartMixture]] = {"native": []}
        starts |= {name: [StartMixture(name, self.share)] for name in self.exposures}
        held = {"trainable": [], "frozen": [Freeze("encoder")]}
        return {
            f"{encoder}-{exposure}": {"interventions": [*held[encoder], *mixture], "eval_episodes": 64}
            for encoder in self.encoders
            for exposure, mixture in starts.items()
        }

    def run(self, workspace: Workspace) -> xr.Dataset:
        measure = functools.partial(_measure, episodes=self.episodes)

        def endpoints(run: Run) -> xr.Dataset:
            exposure = run.metrics[[f"train_{label}" for label in self.ppo.logged_info]]
            return run.measure(measure).merge(exposure.mean("step", skipna=False))

        def condition(name: str) -> xr.Dataset:
            steps, evaluations = (self.small_steps, 8) if name.startswith("5x5") else (self.steps, 16)
            ppo = override(self.ppo, CONDITIONS[name])
            parent = workspace.train(name, ppo, self.seeds, steps=steps, evaluations=evaluations)
            parts = [endpoints(parent).expand_dims(arm=[PARENT])]
            if name in FORKED:
                forks = workspace.fork(
                    f"{name}-forks", parent, self.arms, steps=self.fork_steps, evaluations=2
                )
                parts.append(endpoints(forks))
            results = xr.concat(parts, "arm").assign(curve=parent.metrics["eval_return"])
            return results.expand_dims(condition=[name])

        return xr.concat(map(condition, self.conditions), "condition", join="outer")

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        return doorkey_claims.claims(results)

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        return doorkey_report.tables(results)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        return doorkey_report.figures(results)


def _measure(ppo: PPO, state: PPOState, _: PRNGKeyArray, episodes: int) -> dict[str, Array]:
    outcomes = doorkey_outcomes(ppo, state, jax.random.key(EVALUATION_SEED), episodes)
    return outcomes | doorkey_probes(ppo, state) | {"parameters": jnp.int32(optax.tree.size(state.params))}
