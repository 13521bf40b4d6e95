"""The four-stage task of the traps paper (Appendix M.1), in which poor control keeps later stages unseen."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .base import Env, Step
from .batch import Start, where
from .config import NonNegative
from .features import ROOT, E, Features, Posed, Problem, S, three_features
from .spaces import RouteAction, RouteControl

STAGES, BUDGET = 4, 32


class SequentialState(NamedTuple):
    stage: Int[Array, ""]
    """From 0, the Hub. It is `STAGES` after the high exit."""
    budget: Int[Array, ""]
    """The phases that remain."""
    problem: Problem


class Sequential(Env):
    """At each stage, route and then control. Control with error L succeeds with probability exp(-L / scale).

    Success on S exits with `exit_bonus + stage_bonus * stage`. Success on E advances a stage, or after the
    last one exits with `final_bonus`. Failure returns to routing. Each phase costs `phase_cost`, and each
    control its error. Running out of budget is terminal.
    """

    noise: NonNegative = 0.3
    scale: NonNegative = 0.5
    phase_cost: float = 0.02
    exit_bonus: float = 1.0
    stage_bonus: float = 0.5
    final_bonus: float = 3.0

    action_space = RouteControl(routes=2, controls=3)
    horizon = BUDGET

    @property
    def senses(self) -> Features:
        return three_features(self.noise)

    def reset(self, key: PRNGKeyArray) -> Start:
        return self.place(0, BUDGET, self.senses.blank())

    def reset_uniform(self, key: PRNGKeyArray) -> Start:
        """At any stage, with a fresh budget."""
        return self.place(jax.random.randint(key, (), 0, STAGES, jnp.int32), BUDGET, self.senses.blank())

    def reset_balanced(self, key: PRNGKeyArray) -> Start:
        """At the last stage's control of E, with one phase left."""
        return self.place(STAGES - 1, 1, self.senses.pose(key, E))

    def reset_mask12(self, key: PRNGKeyArray) -> Start:
        """Likewise, with only the pair that S never activates."""
        return self.place(STAGES - 1, 1, self.senses.given(jnp.array([True, True, False])).pose(key, E))

    def reset_mask13(self, key: PRNGKeyArray) -> Start:
        """Likewise, with only the pair that both branches activate."""
        return self.place(STAGES - 1, 1, self.senses.given(jnp.array([True, False, True])).pose(key, E))

    def step(self, key: PRNGKeyArray, state: SequentialState, action: RouteAction) -> Step:
        branch, error = state.problem.branch, state.problem.error(action.control)
        routing = branch == ROOT
        # A phase either draws a problem or tosses for success, so one key serves both.
        success = jax.random.uniform(key, dtype=jnp.float32) < jnp.exp(-error / self.scale)
        posed = where(routing, self.senses.pose(key, action.route, routing), self.senses.blank())
        stage = state.stage + (success & (branch == E))
        exited, finished = success & (branch == S), stage == STAGES
        bonus = exited * (self.exit_bonus + self.stage_bonus * stage) + finished * self.final_bonus
        state, observation = self.place(stage, state.budget - 1, posed)
        terminated = exited | finished | (state.budget == 0)
        return Step(state, observation, bonus - error - self.phase_cost, terminated, jnp.bool(False))

    def place(self, stage: Int[ArrayLike, ""], budget: Int[ArrayLike, ""], posed: Posed) -> Start:
        """A state and its observation."""
        state = SequentialState(jnp.int32(stage), jnp.int32(budget), posed[0])
        return state, self.observe(state, posed[1])

    def observe(self, state: SequentialState, senses: Float[Array, " senses"]) -> dict[str, Array]:
        branch = state.problem.branch
        flags = [*(state.stage == stage for stage in range(STAGES)), branch == ROOT, branch != ROOT]
        context = jnp.array([*flags, branch == S, branch == E, state.budget / BUDGET], jnp.float32)
        return {"senses": senses, "context": context, "routing": branch == ROOT}

    def info(self, state: SequentialState) -> dict[str, Array]:
        return {"stage": state.stage, "budget": state.budget, **state.problem._asdict()}
