"""What the networks and measurements of the traps paper's route-then-control tasks have in common."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs import Env
from scst_jax.envs.batch import Start, anywhere
from scst_jax.envs.config import ConfigError, Count, Range
from scst_jax.envs.features import E, Features, Posed, S
from scst_jax.envs.spaces import Space
from scst_jax.envs.two_step import BranchTask

from .distributions import Categorical, RouteThenControl
from .episodes import begin, episode_returns, force
from .learner import Actions
from .policies import Output, Policy
from .ppo import PPO
from .ppo_data import PPOState
from .probes import interference

FLOOR = 0.05
Floored = Annotated[float, Range(0.051, 0.949)]
"""A probability that the floor allows."""
LOG_STD_LIMITS = (-5.0, 1.0)


def before_floor(probability: float) -> float:
    """The softmax probability that the paper's visitation floor turns into `probability`."""
    return (probability - FLOOR) / (1 - 2 * FLOOR)


class RoutingPolicy(Policy):
    """A policy whose senses pass through an `encoder` of some width and a fixed `projector` of some rank."""

    rank: Count = 2
    width: Count = 64
    initial_route: Annotated[float, Range(1e-6, 1 - 1e-6)] = 0.05
    """The probability of E at the start, before any visitation floor (q0)."""
    initial_log_std: float = -0.5

    def validate(self) -> None:
        if self.rank > self.width:
            raise ConfigError(f"network.rank is {self.rank}, but must be from 1 to the width, {self.width}.")

    @property
    def initial_logits(self) -> Float[Array, " 2"]:
        return jnp.array([0, jax.scipy.special.logit(self.initial_route)], jnp.float32)


class BranchPolicy(RoutingPolicy):
    """For two-step tasks. Every root observation is the same, so it is evaluated once for a whole batch."""

    episode_length = 2

    def validate_for(self, env: Env) -> None:
        if not isinstance(env, BranchTask):
            raise ConfigError(f"{type(self).__name__} serves two-step tasks alone, not {type(env).__name__}.")

    def step(
        self, variables: PyTree, carry: PyTree, observation: PyTree, space: Space
    ) -> tuple[PyTree, Output]:
        plain, size = super().step, len(observation["routing"])

        def at_root() -> Output:
            _, root = plain(variables, carry, jax.tree.map(lambda x: x[:1], observation), space)
            return _map_rows(lambda x: jnp.broadcast_to(x, (size, *x.shape[1:])), root)

        return carry, jax.lax.cond(
            anywhere(~observation["routing"]), lambda: plain(variables, carry, observation, space)[1], at_root
        )

    def unroll(
        self,
        variables: PyTree,
        carry: PyTree,
        observations: PyTree,
        first: Bool[Array, "time batch"],
        space: Space,
    ) -> Output:
        steps, size = first.shape
        if steps != self.episode_length:
            return super().unroll(variables, carry, observations, first, space)
        # A window of two steps is one episode: a root, then a control.
        rows = jax.tree.map(lambda x: jnp.concatenate([x[1], x[0, :1]]), observations)
        _, output = super().step(variables, carry, rows, space)
        output = _map_rows(
            lambda x: jnp.concatenate([jnp.broadcast_to(x[-1], x[:size].shape), x[:size]]), output
        )
        # A fork can inherit episodes that are out of step. Such a seed must fail, and not learn from this.
        return output._replace(value=jnp.where(observations["routing"][0].all(), output.value, jnp.nan))


def _map_rows(function: Callable[[Array], Array], output: Any) -> Output:
    """Apply `function` to each part of an output that has one row per sample."""
    (route, control, routing), value = output
    control = control._replace(mean=function(control.mean))
    return Output(
        RouteThenControl(Categorical(function(route.logits)), control, function(routing)), function(value)
    )


def route_probability(ppo: PPO, state: PPOState, key: PRNGKeyArray) -> Float[Array, ""]:
    """p(E), floor included."""
    start = begin(ppo, key, 1)
    distribution: Any = ppo.policy(state, start.observation, start.carry)[1].distribution
    return distribution.route.probs[0, E]


def branch_returns(
    ppo: PPO, state: PPOState, keys: PRNGKeyArray, episodes: int, actions: Actions, discount: Any = 1.0
) -> Float[Array, " 3"]:
    """The mean return when the first route is the agent's own, S, and E. There is one key for each."""

    def mean_return(condition: tuple[PRNGKeyArray, Array, Array]) -> Array:
        key, branch, steps = condition
        return episode_returns(ppo, state, key, episodes, actions, force(branch, steps), discount)[0].mean()

    return jax.lax.map(mean_return, (keys, jnp.array([S, S, E]), jnp.array([0, 1, 1])))


def mean_control(ppo: PPO, state: PPOState, observation: PyTree) -> Float[Array, "batch features"]:
    distribution: Any = ppo.policy(state, observation)[1].distribution
    return distribution.control.mean


def probe_branch(
    ppo: PPO,
    state: PPOState,
    key: PRNGKeyArray,
    branch: Int[ArrayLike, ""],
    probes: int,
    place: Callable[[Posed], Start],
) -> dict[str, Float[Array, ""]]:
    """The mean control's `error` and `interference` on a branch's problems, which `place` sets in context."""
    senses: Features = ppo.env.senses  # type: ignore[attr-defined]
    problem_key, probe_key = jax.random.split(key)
    problems, seen = jax.vmap(lambda key: senses.pose(key, branch))(jax.random.split(problem_key, probes))

    def controller(seen: Float[Array, "probes senses"]) -> Array:
        return mean_control(ppo, state, jax.vmap(place)((problems, seen))[1])

    found = interference(
        controller, lambda key, active: senses.given(active).pose(key, branch)[1], problems.active, probe_key
    )
    return {"error": jax.vmap(type(problems).error)(problems, controller(seen)).mean(), **found._asdict()}
