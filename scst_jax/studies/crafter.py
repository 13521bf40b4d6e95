"""Protected world-model fitting with DreamerV3: Appendix R of the traps paper, on Craftax-Classic."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt8

from scst_jax.agents import DreamerV3, ProtectedFitting
from scst_jax.agents.dreamer import SIZES, Networks, Objective
from scst_jax.agents.dreamer.learner import DreamerState
from scst_jax.agents.episodes import episode_returns
from scst_jax.envs.checks import random_actions
from scst_jax.envs.config import ConfigError, Count, Fraction
from scst_jax.envs.craftax_adapter import ACHIEVEMENTS, TIERS, Craftax
from scst_jax.reports import Picture, Table
from scst_jax.runner.rollouts import rollout
from scst_jax.runner.workspace import Workspace

from . import crafter_findings
from .base import Preset, Study
from .claims import Claim
from .crafter_findings import ARMS

MIXING = "interventions.0.mixing"
FORECAST_SEED = 0
PICTURE = ("ahead", "y", "x", "colour")


class CrafterStudy(Study):
    seeds: Count = 3
    steps: Count = 1_000_000
    mixing: Fraction = 0.25
    """The protected arm's rho. The uniform arm's is 0."""
    evaluations: Count = 40
    episodes: Count = 64
    """Of the random policy, which the returns are set beside."""
    clips: Count = 4
    """The starts of fresh episodes that each final agent plays. All models then forecast all of them."""
    history: Count = 32
    horizon: Count = 32
    dreamer: DreamerV3 = DreamerV3(Craftax(), num_envs=4, train_ratio=128, eval_episodes=1)

    name = "crafter"
    title = "Protected world-model fitting on Craftax-Classic"
    about = (
        "DreamerV3 learns from pixels. In the protected arm, a quarter of its world model's fitting is "
        "shared equally among the tool tiers in replay. The game is Craftax-Classic, a JAX port, and not "
        "the Crafter that the paper used, so no score here can be compared with the paper's."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {"seeds": 1, "steps": 24, "evaluations": 2, "episodes": 1, "clips": 1, "history": 2, "horizon": 2}
            | {
                "dreamer.network": Networks(
                    deterministic=8, variables=2, classes=2, width=8, depth=1, blocks=2
                )
            }
            | {"dreamer.objective": Objective(horizon=2), "dreamer.batch_size": 2, "dreamer.batch_length": 2}
            | {"dreamer.num_envs": 1, "dreamer.train_ratio": 1, "dreamer.env.horizon": 8},
            "2 min, nearly all compilation",
        ),
        "quick": Preset(
            {"seeds": 1, "steps": 80_000, "evaluations": 10, "episodes": 128, "clips": 16}
            | {"dreamer.network": SIZES["size1m"]}
            | {"dreamer.batch_size": 8, "dreamer.batch_length": 16, "dreamer.train_ratio": 16}
            | {"dreamer.learning_rate": 4e-4, "dreamer.warmup_updates": 100}
            # At ten times the usual rate, the usual entropy bonus lets the policy collapse.
            | {"dreamer.objective.entropy_coef": 0.01},
            "1 h 15 min of one core",
        ),
        "paper": Preset(
            {},
            "5 weeks, so use an accelerator. Each of 6 runs has 17 GB of replay, "
            "and needs 34 GB more on the host and 34 GB of disk",
        ),
    }
    swept: ClassVar = {
        "dreamer.interventions": "Use mixing",
        "dreamer.logged_outcomes": "It counts the achievements",
        "dreamer.env.observations": "It forecasts pixels",
    }

    def validate(self) -> None:
        super().validate()
        if self.mixing == 0:
            raise ConfigError("mixing is 0, which would make the protected arm the uniform one.")

    def run(self, workspace: Workspace) -> xr.Dataset:
        dreamer = self.dreamer.replace(
            interventions=[ProtectedFitting()],
            logged_outcomes=ACHIEVEMENTS,
            buffer_size=min(self.dreamer.buffer_size, self.steps),
        )
        sweep = {MIXING: [0.0, self.mixing]}
        run = workspace.train(
            "dreamer", dreamer, self.seeds, steps=self.steps, sweep=sweep, evaluations=self.evaluations
        )
        played = rollout(run, self.clips)[["observation", "action", "valid"]]
        played = played.reindex(time=range(self.history + self.horizon), fill_value=0)
        played = played.stack(clip=[MIXING, "seed", "episode"]).transpose("time", "clip", ...)
        clips = Clips(
            played["observation"].values, played["action"].values, played["valid"].values.astype(bool)
        )
        measured = run.measure(
            functools.partial(_measure, clips=clips, history=self.history, episodes=self.episodes)
        )

        metrics, steps = run.metrics, np.diff(run.metrics["step"], prepend=0)
        rates = metrics[[f"final_{name}" for name in ACHIEVEMENTS]].to_dataarray("achievement")
        results = xr.Dataset(
            {
                "rate": rates.assign_coords(achievement=list(ACHIEVEMENTS)),
                "episodes": (metrics["train_episodes"] * steps).round(),
                "return": metrics["train_return"],
                "random_return": measured["random_return"],
                "tier_share": ((MIXING, "seed", "tier"), measured["tier_share"].values),
                "error": ((MIXING, "seed", "ahead"), measured["error"].values),
                "repeat_error": ((MIXING, "seed", "ahead"), measured["repeat_error"].values),
                "forecast": ((MIXING, *PICTURE), measured["shown"].isel(seed=0).values),
                "truth": (
                    PICTURE,
                    clips.frames[self.history :, 0].astype(np.int16),
                ),  # netCDF 3 has no unsigned bytes.
            },
            {"ahead": range(1, self.horizon + 1), "tier": list(TIERS)},
        )
        return results.rename({MIXING: "arm"}).assign_coords(arm=list(ARMS))

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        return crafter_findings.claims(results)

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        return crafter_findings.tables(results)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        return crafter_findings.figures(results)


class Clips(NamedTuple):
    frames: UInt8[np.ndarray, "time clips 64 64 3"]
    actions: Int[np.ndarray, "time clips"]
    valid: Bool[np.ndarray, "time clips"]
    """False after an episode's end."""


def _measure(
    dreamer: DreamerV3, state: DreamerState, key: PRNGKeyArray, clips: Clips, history: int, episodes: int
) -> dict[str, Array]:
    frames, valid = jnp.asarray(clips.frames), clips.valid[history:]
    forecast: Any = dreamer.forecast(
        state.params, frames[:history], clips.actions[:-1], jax.random.key(FORECAST_SEED)
    ).image

    def error(predicted: Float[Array, "*#ahead clips 64 64 3"]) -> Float[Array, " ahead"]:
        return ((predicted - frames[history:] / 255) ** 2).mean((2, 3, 4)).mean(1, where=valid)

    def at_random(time: Array, chosen: Array) -> Array:
        return random_actions(dreamer.space, jax.random.fold_in(action_key, time), chosen.shape)

    key, action_key = jax.random.split(key)
    tiers = state.replay.rows.arrival.info["tier"].ravel()  # The study fills its replay.
    return {
        "tier_share": jnp.bincount(tiers, length=len(TIERS)) / len(tiers),
        "error": error(forecast),
        "repeat_error": error(frames[history - 1] / 255),
        "shown": (255 * forecast[:, 0]).round().astype(jnp.int16),
        "random_return": episode_returns(dreamer, state, key, episodes, steer=at_random)[0].mean(),
    }
