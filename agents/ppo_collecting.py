"""PPO's policy in its environment: acting, and collecting a rollout."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from scst_jax.envs.batch import Draws, Episodes, anywhere, merge_leading, where
from scst_jax.envs.config import ConfigError, Count

from .distributions import draw_noise
from .episodes import finished
from .interactive import Interactive
from .interventions import Schedule
from .layers import named
from .learner import Actions, Metrics, Stream
from .policies import FlaxPolicy, MLPPolicy, Output, Policy
from .ppo_data import PPOState, Trajectory


class Collector(Interactive):
    """The half of `PPO` that plays."""

    network: Policy = MLPPolicy()
    """A `Policy`, or a flax module as `FlaxPolicy` describes."""
    _: dataclasses.KW_ONLY
    num_envs: Count = 16
    rollout_steps: Count = 128
    sequence_length: Count = 1
    """Minibatches are made of windows of this many steps. A policy with memory learns across no more."""
    normalize_observations: bool = False
    logged_info: tuple[str, ...] = ()
    """Labels from the environment's `info` whose means over training steps join the metrics."""
    eval_episodes: Count = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.network, nn.Module):
            object.__setattr__(self, "network", FlaxPolicy(self.network))

    def validate(self) -> None:
        if self.rollout_steps % self.sequence_length:
            raise ConfigError(
                f"sequence_length is {self.sequence_length}, but must divide "
                f"rollout_steps, {self.rollout_steps}."
            )
        if self.network.recurrent and self.sequence_length == 1 < self.rollout_steps:
            raise ConfigError("The network has memory, which it cannot learn to use with sequence_length=1.")
        moves_starts = any(each.uses("starts") for each in self.interventions)
        if moves_starts and self.sequence_length == self.network.episode_length:
            raise ConfigError(
                f"With sequence_length={self.sequence_length}, {type(self.network).__name__} takes a "
                "window to be an episode, but an intervention changes the starts. Set sequence_length=1."
            )
        super().validate()
        self.network.validate_for(self.env)

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.rollout_steps

    def initial_carry(self) -> PyTree:
        return self.network.initial_carry_in(self.env)

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> PyTree:
        return draw_noise(self.env.action_space, key, shape)

    def policy(self, state: PPOState, observation: PyTree, carry: PyTree = ()) -> tuple[PyTree, Output]:
        """The next carry, and the action distribution and value, for a batch of raw observations."""
        return self._step(state, carry, state.normalized(observation), self._schedule(state.iteration))

    def act(
        self, state: PPOState, carry: PyTree, observation: PyTree, noise: PyTree, actions: Actions = "sample"
    ) -> tuple[PyTree, PyTree]:
        carry, output = self.policy(state, observation, carry)
        return carry, output.distribution.draw(noise, actions)

    def activations(self, state: PPOState, carry: PyTree, observation: PyTree) -> dict[str, Array]:
        variables = state.variables(state.params)
        return self.network.activations(
            variables, carry, state.normalized(observation), self.env.action_space
        )

    def _step(
        self, state: PPOState, carry: PyTree, seen: PyTree, schedule: Schedule
    ) -> tuple[PyTree, Output]:
        carry, output = self.network.step(state.variables(state.params), carry, seen, self.env.action_space)
        return carry, Output(schedule.distribution(output.distribution), output.value)

    def collect(self, state: PPOState, iteration: Int[Array, ""]) -> tuple[PPOState, Trajectory, Metrics]:
        """Act for `rollout_steps` steps in every environment."""
        schedule, shape = self._schedule(iteration), (self.rollout_steps, self.num_envs)
        envs = self._envs(iteration)

        def values(carry: PyTree, observation: PyTree, wanted: Bool[Array, "..."] | None = None) -> Array:
            def compute() -> Array:
                return self._step(state, carry, state.normalized(observation), schedule)[1].value

            if wanted is None:
                return compute()
            return jax.lax.cond(anywhere(wanted), compute, lambda: jnp.zeros(wanted.size, jnp.float32))

        def advance(now: tuple[Episodes, PyTree], inputs: tuple[Draws, PyTree]) -> tuple[Any, Any]:
            (episodes, carry), (draws, noise) = now, inputs
            seen = state.normalized(episodes.observation)
            carry, (distribution, value) = self._step(state, carry, seen, schedule)
            action: Any = distribution.draw(noise)
            following, ended, step = envs.step(episodes, action, draws)
            transition = Trajectory(
                seen,
                jax.vmap(self.env.info)(episodes.state),
                episodes.length == 0,
                action,
                distribution.log_prob(action),
                value,
                step.reward,
                step.terminated,
                step.truncated,
                next_value=value
                if self.network.separate_critic
                else values(carry, step.observation, step.truncated),
                carry=(),
            )
            carry = where(step.terminated | step.truncated, self.initial_carry(), carry)
            raw = state.normalizer and episodes.observation  # Without a normaliser it would be a second copy.
            return (following, carry), (transition, raw, ended._replace(state=()))

        inputs = (
            envs.draw(Stream.ENVIRONMENT.key(state.key, iteration), self.rollout_steps),
            self.noise(Stream.ACTIONS.key(state.key, iteration), shape),
        )
        (episodes, carry), (trajectory, raw, ended), carries = self._scan(
            advance, (state.episodes, state.carry), inputs
        )

        raw = merge_leading(trajectory.observation if raw is None else raw)
        value, at_cut = trajectory.value, trajectory.next_value
        if self.network.separate_critic:
            value = values((), raw).reshape(shape)
            at_cut = values((), merge_leading(ended.observation), trajectory.truncated).reshape(shape)
        following = jnp.concatenate([value[1:], values(carry, episodes.observation)[None]])
        next_value = jnp.where(trajectory.truncated, at_cut, following)

        metrics = finished(ended, trajectory.terminated | trajectory.truncated)
        metrics |= self._logged(trajectory)
        normalizer = state.normalizer and state.normalizer.update(raw)
        state = state._replace(episodes=episodes, carry=carry, normalizer=normalizer, iteration=iteration)
        return state, trajectory._replace(value=value, next_value=next_value, carry=carries), metrics

    def _logged(self, trajectory: Trajectory) -> Metrics:
        return {
            f"train_{name}": named(trajectory.info, name, "info label").mean(dtype=jnp.float32)
            for name in self.logged_info
        }

    def _scan(
        self, advance: Callable[..., Any], start: tuple[Any, PyTree], inputs: PyTree
    ) -> tuple[Any, ...]:
        """Scan over the rollout, also keeping the policy's memory at the start of each window."""
        if not self.network.recurrent:
            return *jax.lax.scan(advance, start, inputs), ()

        def window(now: tuple[Episodes, PyTree], inputs: PyTree) -> tuple[Any, Any]:
            later, outputs = jax.lax.scan(advance, now, inputs)
            return later, (outputs, now[1])

        inputs = jax.tree.map(lambda x: x.reshape(-1, self.sequence_length, *x.shape[1:]), inputs)
        end, (outputs, carries) = jax.lax.scan(window, start, inputs)
        return end, merge_leading(outputs), carries
