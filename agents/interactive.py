"""What every reinforcement learner has: copies of an environment, interventions and evaluation episodes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Float, Int, PRNGKeyArray

from scst_jax.envs.batch import AutoReset
from scst_jax.envs.checks import check_shapes
from scst_jax.envs.config import Count
from scst_jax.envs.registry import as_env

from .episodes import evaluation
from .interventions import Batch, Intervention, Schedule
from .learner import Actions, Agent


class Interactive(Agent):
    """An agent that trains on its own play. Its state has a slot for each intervention, in `slots`."""

    _: dataclasses.KW_ONLY
    num_envs: Count = 1
    """Copies of the environment that step together."""
    interventions: tuple[Intervention, ...] = ()
    eval_episodes: Count = 10
    eval_actions: Actions = "sample"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "env", as_env(self.env))

    def validate(self) -> None:
        check_shapes(self.env)
        for intervention in self.interventions:
            intervention.validate_for(self.env)

    def evaluate(self, state: Any, key: PRNGKeyArray) -> dict[str, Float[Array, ""]]:
        return evaluation(self, state, key, self.eval_episodes, self.eval_actions)

    def _schedule(self, iteration: Int[Array, ""]) -> Schedule:
        return Schedule(self.interventions, iteration, self.steps_per_update)

    def _envs(self, iteration: Int[Array, ""]) -> AutoReset:
        starts = functools.partial(self._schedule(iteration).starts, self.env)
        return AutoReset(self.env, self.num_envs, starts)

    def _fill_slots(self, state: Any, sample: Callable[[], Batch]) -> Any:
        """Those of the interventions that have none yet."""
        new = tuple(intervention.init(sample) for intervention in self.interventions[len(state.slots) :])
        return state._replace(slots=state.slots + new)
