"""Play whole episodes with a fixed agent, from the environment's own starts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs.batch import Episodes, repeat, reset_all, step_all, where
from scst_jax.envs.spaces import RouteAction

from .learner import Actions, Agent, Average, Metrics

SEGMENT = 50
"""Steps between checks for the end of every episode."""

Steering = Callable[[Int[Array, ""], PyTree], PyTree]
"""Maps the step number and a batch of the agent's actions to the actions that are taken."""


class Position(NamedTuple):
    """A batch of episodes. One that has ended keeps its last state and observation."""

    state: PyTree
    observation: PyTree
    carry: PyTree
    running: Bool[Array, " episodes"]
    time: Int[Array, ""]
    key: PRNGKeyArray


class Moment(NamedTuple):
    """One step of a batch of episodes."""

    before: Position
    action: PyTree
    reward: Float[Array, " episodes"]
    terminated: Bool[Array, " episodes"]
    truncated: Bool[Array, " episodes"]


def force(action: Any, steps: Int[Array, ""] | int = 1) -> Steering:
    """Take `action` for the first `steps` steps. With routes, an integer forces the route alone."""

    def steer(time: Int[Array, ""], chosen: PyTree) -> PyTree:
        wanted = action
        if isinstance(chosen, RouteAction) and not isinstance(action, RouteAction):
            wanted = chosen._replace(route=action)
        return jax.tree.map(lambda a, b: jnp.where(time < steps, a, b).astype(b.dtype), wanted, chosen)

    return steer


def begin(agent: Agent, key: PRNGKeyArray, episodes: int) -> Position:
    start_key, key = jax.random.split(key)
    state, observation = reset_all(agent.env.reset, jax.random.split(start_key, episodes))
    carry = repeat(agent.initial_carry(), episodes)
    return Position(state, observation, carry, jnp.ones(episodes, bool), jnp.int32(0), key)


def play(
    agent: Agent,
    state: Any,
    position: Position,
    keep: Callable[[Moment], PyTree],
    actions: Actions = "sample",
    steer: Steering | None = None,
) -> tuple[Position, PyTree]:
    """Advance one segment, stacking what `keep` takes from each step."""
    shape = (min(SEGMENT, agent.env.horizon), len(position.running))
    step_key, noise_key = jax.random.split(jax.random.fold_in(position.key, position.time))

    def advance(now: Position, draws: tuple[PRNGKeyArray, PyTree]) -> tuple[Position, PyTree]:
        keys, noise = draws
        carry, action = agent.act(state, now.carry, now.observation, noise, actions)
        action = agent.env.action_space.clip(action if steer is None else steer(now.time, action))
        step = step_all(agent.env, keys, now.state, action)
        latest = where(now.running, (step.state, step.observation), (now.state, now.observation))
        running = now.running & ~(step.terminated | step.truncated) & (now.time + 1 < agent.env.horizon)
        terminated = now.running & step.terminated
        truncated = now.running & (step.truncated | (~running & ~step.terminated))
        moment = Moment(now, action, jnp.where(now.running, step.reward, 0), terminated, truncated)
        return Position(*latest, carry, running, now.time + 1, now.key), keep(moment)  # type: ignore[call-arg]

    return jax.lax.scan(advance, position, (jax.random.split(step_key, shape), agent.noise(noise_key, shape)))


def episode_returns(
    agent: Agent,
    state: Any,
    key: PRNGKeyArray,
    episodes: int,
    actions: Actions = "sample",
    steer: Steering | None = None,
    discount: Float[Array, ""] | float = 1.0,
) -> tuple[Float[Array, " episodes"], Int[Array, " episodes"]]:
    """Each episode's return and length. One key gives the same starts and noise whatever the agent does."""
    agent, state = jax.lax.stop_gradient((agent, state))  # A while loop has no reverse-mode derivative.

    def keep(moment: Moment) -> tuple[Array, Array]:
        return jnp.float32(discount) ** moment.before.time * moment.reward, moment.before.running

    def segment(sums: tuple[Position, Array, Array]) -> tuple[Position, Array, Array]:
        position, total, length = sums
        position, (rewards, running) = play(agent, state, position, keep, actions, steer)
        return position, total + rewards.sum(0), length + running.sum(0, dtype=jnp.int32)

    start = begin(agent, key, episodes), jnp.zeros(episodes, jnp.float32), jnp.zeros(episodes, jnp.int32)
    return jax.lax.while_loop(lambda sums: sums[0].running.any(), segment, start)[1:]


def evaluation(
    agent: Agent, state: Any, key: PRNGKeyArray, episodes: int, actions: Actions
) -> dict[str, Float[Array, ""]]:
    """The metrics that every agent's `evaluate` reports."""
    returns, lengths = episode_returns(agent, state, key, episodes, actions)
    return {"eval_return": returns.mean(), "eval_length": lengths.mean()}


def finished(episodes: Episodes, done: Bool[Array, "*batch"]) -> Metrics:
    """The metrics that every agent reports of the training episodes that have just ended."""
    return {
        "train_return": Average(jnp.where(done, episodes.total_reward, 0).sum(), done.sum()),
        "train_length": Average(jnp.where(done, episodes.length, 0).sum(), done.sum()),
    }
