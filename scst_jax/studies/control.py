"""Replay, overlap and entropy interventions on DeepMind Control: Appendix Q of the traps paper."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, Float

from scst_jax import envs
from scst_jax.agents import SAC, TDMPC2, OverlapPenalty, PhaseReplay
from scst_jax.agents.off_policy import OffPolicy, OffPolicyState
from scst_jax.envs.config import ConfigError, Count, override, unknown, validate
from scst_jax.envs.dmc import FingerTurnHard
from scst_jax.reports import Picture, Table
from scst_jax.runner.plan import strengthen
from scst_jax.runner.run import Run
from scst_jax.runner.workspace import Workspace

from . import control_findings
from .base import Preset, Study
from .claims import Claim
from .control_findings import BASELINE

ARMS = (BASELINE, "phase-replay", "overlap-0.003", "overlap-0.03", "more-entropy", "most-entropy")
REEVALUATION_SEED = 3_000_000
"""Every selected checkpoint meets the same fresh episodes and planner noise."""

_SMALL = TDMPC2.small(FingerTurnHard(), warmup_steps=500)


class ControlStudy(Study):
    seeds: Count = 3
    tasks: tuple[str, ...] = ("dmc/finger-turn-hard", "dmc/hopper-hop")
    learners: tuple[Literal["tdmpc2", "sac", "sac-no-entropy"], ...] = ("tdmpc2", "sac", "sac-no-entropy")
    """The families of parents. The last has two arms of its own: entropy left off, or restored."""
    arms: tuple[str, ...] = ARMS
    steps: Count = 100_000
    fork_steps: Count = 32_000
    episodes: Count = 50
    """In each evaluation. A seed meets the same ones in every arm. In the paper, all seeds do."""
    groups: Count = 5
    """Fresh evaluations of each arm's best seed."""
    sac: SAC = SAC(FingerTurnHard())
    tdmpc2: TDMPC2 = TDMPC2(FingerTurnHard())

    name = "control"
    title = "Replay, overlap and entropy interventions on DeepMind Control"
    about = (
        "TD-MPC2 and SAC agents are trained, and then each goes on for a matched budget under every "
        "intervention: replay balanced over the task's phases, a penalty on overlapping local responses, or "
        "more entropy. Starts, rewards and networks stay the task's own."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {
                "seeds": 1,
                "tasks": ("dmc/cartpole-swingup",),
                "learners": ("sac",),
                "arms": (BASELINE, "most-entropy"),
                "steps": 8,
                "fork_steps": 8,
                "episodes": 1,
                "groups": 2,
                "sac.hidden": (8,),
                "sac.warmup_steps": 4,
            },
            "30 s, nearly all compilation",
        ),
        "quick": Preset(
            {"seeds": 2, "steps": 2_000, "fork_steps": 500, "episodes": 2, "groups": 2, "tdmpc2": _SMALL},
            "12 min: every arm, far too briefly to learn",
        ),
        "paper": Preset({}, "about a week: SAC takes 1.5 h, and TD-MPC2 needs 200 PFLOP"),
    }
    sample_sizes = ("seeds", "tasks", "learners", "arms")
    swept: ClassVar = {
        f"{learner}.{field}": advice
        for learner in ("sac", "tdmpc2")
        for field, advice in (("env", "Change `tasks`"), ("eval_episodes", "Change `episodes`"))
    } | {"sac.target_entropy": "Its arms change it", "sac.entropy_coef": "Choose among `learners`"}

    def validate(self) -> None:
        super().validate()
        self.require_choices("tasks", "learners", "arms")
        for name in self.arms:
            if name not in ARMS:
                raise unknown("arm", name, ARMS)
        if BASELINE not in self.arms:
            raise ConfigError(f"arms is {self.arms}, but needs {BASELINE!r} to compare the others with.")
        for task in self.tasks:
            for family in self.learners:
                parent, arms = self.protocol(family, task)
                for changes in arms.values():
                    validate(override(parent, changes))

    def protocol(self, family: str, task: str) -> tuple[OffPolicy, dict[str, dict[str, Any]]]:
        """A family's parent, and its arms."""
        base = self.tdmpc2 if family == "tdmpc2" else self.sac
        rows = min(base.buffer_size, self.steps + self.fork_steps + 2 * base.num_envs)  # No more are filled.
        parent = base.replace(env=envs.make(task), eval_episodes=self.episodes, buffer_size=rows)
        if family == "sac-no-entropy":
            return parent.replace(entropy_coef=0.0), {
                BASELINE: {},
                "entropy-restored": {"entropy_coef": None},
            }
        if family == "sac":
            parent = parent.replace(target_entropy=-parent.action_size)
            entropies = [{"target_entropy": target} for target in (-parent.action_size / 2, 0.0)]
        else:
            entropies = [{"entropy_coef": factor * self.tdmpc2.entropy_coef} for factor in (2, 5)]
        attached = [
            {"interventions": [each]} for each in (PhaseReplay(), OverlapPenalty(0.003), OverlapPenalty(0.03))
        ]
        arms: dict[str, Any] = dict(zip(ARMS, [{}, *attached, *entropies], strict=True))
        return parent, {name: arms[name] for name in self.arms}

    def run(self, workspace: Workspace) -> xr.Dataset:
        def condition(family: str, task: str) -> xr.Dataset:
            (learner, arms), name = self.protocol(family, task), f"{family}-{task.replace('/', '-')}"
            parent = workspace.train(name, learner, self.seeds, steps=self.steps, evaluations=4)
            forks = workspace.fork(f"{name}-forks", parent, arms, steps=self.fork_steps, evaluations=1)
            results = xr.Dataset({"return": forks.metrics["eval_return"].isel(step=-1, drop=True)})
            results["curve"] = parent.metrics["eval_return"]
            results["best_seed"] = results["return"].fillna(-np.inf).idxmax("seed")
            results["best_return"] = (
                ("arm", "group"),
                [
                    self._reevaluate(learner, forks.sel(arm=arm, seed=int(results["best_seed"].sel(arm=arm))))
                    for arm in arms
                ],
            )
            return results.expand_dims(learner=[family], task=[task])

        grid = [[condition(family, task) for task in self.tasks] for family in self.learners]
        return xr.combine_nested(grid, ["learner", "task"], join="outer")

    def _reevaluate(self, learner: OffPolicy, chosen: Run) -> np.ndarray:
        """No arm changes how an agent acts, so the parent's program serves them all."""
        state = chosen.state._replace(replay=(), slots=())
        return np.asarray(_group_returns(strengthen(learner), state, self.groups))

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        return control_findings.claims(results)

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        return control_findings.tables(results)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        return control_findings.figures(results)


@jax.jit(static_argnums=2)
def _group_returns(learner: OffPolicy, state: OffPolicyState, groups: int) -> Float[Array, " groups"]:
    keys = jax.random.split(jax.random.key(REEVALUATION_SEED), groups)
    return jax.lax.map(lambda key: learner.evaluate(state, key)["eval_return"], keys)
