"""What SAC and TD-MPC2 share: random steps, then updates on transitions or short sequences of them."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs.batch import Episodes, merge_leading, repeat, where
from scst_jax.envs.config import ConfigError, Count, Natural
from scst_jax.envs.spaces import Box

from .episodes import finished
from .interventions import Batch, Proposals
from .learner import Actions, Metrics, Stream
from .replay import Replay
from .replaying import Lesson, Model, Params, ReplayAgent, Scalars, repeated, sound_reward

CANDIDATES = 4
"""Starts tried for each sequence, until one stays within an episode."""


class Transition(NamedTuple):
    observation: PyTree
    info: dict[str, Array]
    action: Float[Array, "*batch actions"]
    """Scaled to [-1, 1]."""
    reward: Float[Array, "*batch"]
    next_observation: PyTree
    terminated: Bool[Array, "*batch"]
    last: Bool[Array, "*batch"]
    """The episode ended, by termination or by a time limit."""


class OffPolicyState(NamedTuple):
    model: Model
    replay: Replay
    episodes: Episodes
    carry: PyTree
    slots: tuple[PyTree, ...]
    key: PRNGKeyArray
    """The seed's key. It never changes."""

    @property
    def params(self) -> Params:
        return self.model.params


class OffPolicy(ReplayAgent):
    """Base of the learners that act in a bounded `Box` and learn from uniform replay."""

    features: nn.Module | None = None
    """Your own flax module from a batch of observations to vectors, in place of flattening them."""
    warmup_steps: Natural = 100
    """Steps of uniformly random actions, and no learning, at the start."""
    gradient_steps: Count = 1
    """Batches learned from after each step of all environments."""

    fixed_in_forks = ("num_envs", "warmup_steps")

    def validate(self) -> None:
        super().validate()
        if not (isinstance(space := self.env.action_space, Box) and space.bounded):
            raise ConfigError(
                f"{type(self).__name__} needs continuous actions with finite bounds, but "
                f"{type(self.env).__name__} has {space}. PPO takes every kind of action."
            )

    # What a subclass defines

    def init_model(self, key: PRNGKeyArray, observation: PyTree) -> Model:
        raise NotImplementedError

    def choose(
        self, model: Model, carry: PyTree, observation: PyTree, noise: PyTree, actions: Actions
    ) -> tuple[PyTree, Float[Array, "batch actions"]]:
        """As `act`, with actions in [-1, 1]."""
        raise NotImplementedError

    def learn(self, model: Model, lesson: Lesson, key: PRNGKeyArray) -> tuple[Model, Scalars]:
        raise NotImplementedError

    @property
    def first_gradient_steps(self) -> int:
        """Batches learned from when the warm-up ends."""
        return self.gradient_steps

    # The learner contract

    def init(self, key: PRNGKeyArray) -> OffPolicyState:
        episodes = self._envs(jnp.int32(0)).reset(Stream.STARTS.key(key))
        model = self.init_model(Stream.NETWORK.key(key), jax.tree.map(lambda x: x[:1], episodes.observation))
        state = OffPolicyState(
            model, Replay(()), episodes, repeat(self.initial_carry(), self.num_envs), (), key
        )
        row = jax.eval_shape(self._explore, state, jnp.int32(0))[1]
        return self._with_slots(state._replace(replay=self._empty_replay(row)), None)

    def update(self, state: OffPolicyState, iteration: Int[Array, ""]) -> tuple[OffPolicyState, Metrics]:
        warmup, key = -(-self.warmup_steps // self.num_envs), Stream.ACTIONS.key(state.key, iteration)
        seen, noise = state.episodes.observation, self.noise(key, (self.num_envs,))
        carry, action = jax.lax.cond(
            iteration < warmup,
            lambda: (state.carry, self._random(key)),
            lambda: self.choose(state.model, state.carry, seen, noise, "sample"),
        )
        episodes, row, played = self._step(state.episodes, action, state.key, iteration)
        carry = where(row.last, self.initial_carry(), carry)
        state = state._replace(episodes=episodes, carry=carry, replay=state.replay.add(row, iteration))

        def step(index: Array, model: Model) -> tuple[Model, Scalars]:
            key = jax.random.fold_in(Stream.LEARNING.key(state.key, iteration), index)
            return self.learn(model, self.lesson(state, iteration, index), key)

        first = max(warmup, self.sequence_length - 1)
        count = jnp.where(iteration == first, self.first_gradient_steps, self.gradient_steps)
        model, learned = repeated(step, state.model, jnp.where(iteration < first, 0, count))
        return state._replace(model=model), played | learned

    def act(
        self,
        state: OffPolicyState,
        carry: PyTree,
        observation: PyTree,
        noise: PyTree,
        actions: Actions = "sample",
    ) -> tuple[PyTree, Float[Array, "batch actions"]]:
        carry, action = self.choose(state.model, carry, observation, noise, actions)
        return carry, self._box.from_unit(action)

    # Collecting

    @property
    def _box(self) -> Any:
        return self.env.action_space

    @property
    def action_size(self) -> int:
        return int(self._box.size)

    def _random(self, key: PRNGKeyArray) -> Float[Array, "envs actions"]:
        return jax.random.uniform(key, (self.num_envs, self.action_size), jnp.float32, -1, 1)

    def _explore(self, state: OffPolicyState, iteration: Int[Array, ""]) -> tuple[OffPolicyState, Transition]:
        action = self._random(Stream.ACTIONS.key(state.key, iteration))
        episodes, row, _ = self._step(state.episodes, action, state.key, iteration)
        return state._replace(episodes=episodes), row

    def _step(
        self, episodes: Episodes, action: Array, seed_key: PRNGKeyArray, iteration: Int[Array, ""]
    ) -> tuple[Episodes, Transition, Metrics]:
        following, ended, step = self._step_envs(episodes, self._box.from_unit(action), seed_key, iteration)
        info, last = jax.vmap(self.env.info)(episodes.state), step.terminated | step.truncated
        row = Transition(
            episodes.observation, info, action, step.reward, step.observation, step.terminated, last
        )
        return (
            following,
            row,
            finished(ended, last) | {"train_reward": sound_reward(step.observation, step.reward)},
        )

    # Replaying

    def lesson(self, state: OffPolicyState, iteration: Int[Array, ""], index: Int[Array, ""]) -> Lesson:
        """The batch for gradient step `index` of an update whose own step is in the replay already."""
        schedule, length = self._schedule(iteration), self.sequence_length
        key = jax.random.fold_in(Stream.INTERVENTIONS.key(state.key, iteration), index)

        def draw(key: PRNGKeyArray, count: int) -> Int[Array, " count"]:
            if length == 1:
                return state.replay.draw(key, count, iteration + 1)
            starts = state.replay.draw(key, CANDIDATES * count, iteration + 1, length).reshape(CANDIDATES, -1)
            crosses = state.replay.read(starts, length - 1).last.any(0)
            return jnp.take_along_axis(starts, crosses.argmin(0)[None], 0)[0]

        def look(positions: Int[Array, " count"]) -> Batch:
            return self._batch(state, merge_leading(state.replay.read(positions)), key)

        draw_key = jax.random.fold_in(Stream.MINIBATCHES.key(state.key, iteration), index)
        starts = schedule.samples(Proposals(draw, look), draw_key, self.batch_size)
        return Lesson(state.replay.read(starts, length), schedule, look(starts), state.slots)
