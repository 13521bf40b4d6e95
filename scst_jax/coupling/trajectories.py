"""A learner's own path, stopped wherever something is to branch from it."""

from collections.abc import Iterable
from typing import Any

from scst_jax.agents.continual import Continual
from scst_jax.envs.config import ConfigError
from scst_jax.runner.plan import read_seeds
from scst_jax.runner.run import Run
from scst_jax.runner.workspace import Workspace
from scst_jax.theory.fiber import Outcome

from .readouts import consultations


def carry_on(workspace: Workspace, name: str, run: Run, updates: int) -> Run:
    """`run` continued unchanged to this many updates in all. It stays as it was, to be forked later."""
    if not (steps := updates - run.plan.grid.steps[-1]):
        return run
    return workspace.fork(f"{name}-{updates}", run, {"on": {}}, steps=steps, evaluations=1).sel(arm="on")


class Trajectory:
    """Seeds of one learner that train forward on request, so that no prefix is ever trained twice.

    Its runs are kept in memory with the options `execution`, or else stored in a study's `workspace`.
    """

    def __init__(
        self,
        learner: Continual,
        seeds: int | Iterable[int] = 1,
        *,
        name: str = "path",
        workspace: Workspace | None = None,
        **execution: Any,
    ):
        if not isinstance(learner, Continual) or not learner.consultations:
            raise ConfigError("The learner must be a Continual with a Fiber and a consultation after task 0.")
        self.learner, self.seeds, self.name = learner, read_seeds(seeds), name
        self.workspace = workspace or Workspace(None, execution)
        self.updates = 0
        self._run: Run | None = None

    def at(self, updates: int) -> Run:
        """The run after this many updates."""
        if updates < self.updates:
            raise ConfigError(
                f"The trajectory is past {updates} updates, at {self.updates}. Begin a new one."
            )
        if self._run is None:
            name = f"{self.name}-{updates}"
            self._run = self.workspace.train(name, self.learner, self.seeds, steps=updates, evaluations=1)
        self._run, self.updates = carry_on(self.workspace, self.name, self._run, updates), updates
        return self._run

    def commits(self, step: int) -> dict[int, list[int]]:
        """Train through `step`, and list the steps at which each seed has committed."""
        outcomes = consultations(self.at(step + 1))["outcome"]
        steps = outcomes["consultation"].values
        return {seed: steps[outcomes.sel(seed=seed) == Outcome.COMMITTED].tolist() for seed in self.seeds}

    def branch(self, seeds: list[int], arms: dict[str, Any], steps: int) -> Run:
        """Fork some seeds from where the trajectory is now."""
        parent, name = self.at(self.updates).sel(seed=seeds), f"{self.name}-{self.updates}-branch"
        return self.workspace.fork(name, parent, arms, steps=steps, evaluations=1)
