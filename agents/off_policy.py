"""What SAC and TD-MPC2 share: one step in every environment, then updates on batches from replay."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs.batch import AutoReset, Episodes, where
from scst_jax.envs.checks import check_shapes
from scst_jax.envs.config import ConfigError, Count, Fraction, Natural, NonNegative
from scst_jax.envs.registry import as_env
from scst_jax.envs.spaces import Box

from .episodes import evaluation, finished
from .interventions import Batch, Intervention, Losses, Proposals, Schedule, refuse, total
from .layers import named
from .learner import Actions, Agent, Average, Metrics, Stream
from .optimizer_states import hold
from .parameters import signature
from .policies import merge_leading, repeat
from .replay import Replay

CANDIDATES = 4
"""Starts tried for each sequence, until one stays within an episode."""
SHOWN = 65_536
"""Samples of the replay that a new intervention sees."""
SHOWN_AT_FIRST = 1_000
"""Or steps of random play, if it is there from the start."""
MOST_TRANSITIONS = 2**30
"""Positions in the replay are 32-bit integers."""

Params = dict[str, PyTree]
Scalars = dict[str, Float[Array, ""]]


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


class Model(NamedTuple):
    """All that learning changes."""

    params: Params
    slow: PyTree
    """What follows `params` by averaging, such as target networks."""
    optimizers: dict[str, optax.OptState]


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


class Lesson(NamedTuple):
    """One batch from replay, and the interventions on learning from it."""

    steps: Transition
    """Leaves of shape (sequence length, batch, ...)."""
    schedule: Schedule
    batch: Batch
    slots: tuple[PyTree, ...]

    def descend(
        self,
        model: Model,
        name: str,
        optimizer: optax.GradientTransformation,
        parts: tuple[str, ...],
        losses: Callable[[Params], tuple[Losses, Any]],
    ) -> tuple[Model, Scalars, Any]:
        """One step of the optimiser `name` on some parts of the parameters, with the others held.

        Returns the model, each loss term's mean, and what else `losses` returned.
        """

        def objective(own: Params) -> tuple[Array, Any]:
            params = model.params | own
            terms, extra = losses(params)
            value, means = total(self.schedule.losses(terms, self.batch._replace(params=params), self.slots))
            return value, (means, extra)

        def mask(changes: Params) -> Params:
            masked = self.schedule.mask(model.params | changes)  # It may name a layer of another part.
            return {part: masked[part] for part in parts}

        def step(gradients: Params, moments: optax.OptState, own: Params) -> tuple[Any, optax.OptState]:
            updates, advanced = optimizer.update(mask(gradients), moments, own)
            return optax.apply_updates(own, mask(updates)), hold(advanced, moments, own, mask)

        own, moments = {part: model.params[part] for part in parts}, model.optimizers[name]
        gradients, (means, extra) = jax.grad(objective, has_aux=True)(own)
        own, moments = _unfused(step)(gradients, moments, own)
        return Model(model.params | own, model.slow, model.optimizers | {name: moments}), means, extra


def _unfused(function: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU, keep XLA from fusing `function` with what computes its arguments.

    An optimiser that is fused with its gradients rounds differently beside a loss term of weight 0.
    """
    if jax.default_backend() != "cpu":
        return function
    return lambda *arguments: set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")


class OffPolicy(Agent):
    """Base of the learners that act in a bounded `Box` and learn from uniform replay."""

    features: nn.Module | None = None
    """Your own flax module from a batch of observations to vectors, in place of flattening them."""
    num_envs: Count = 1
    buffer_size: Count = 1_000_000
    """Transitions, over all environments."""
    batch_size: Count = 256
    warmup_steps: Natural = 100
    """Steps of uniformly random actions, and no learning, at the start."""
    gradient_steps: Count = 1
    """Batches learned from after each step of all environments."""
    learning_rate: NonNegative = 3e-4
    discount: Fraction = 0.99
    interventions: tuple[Intervention, ...] = ()
    eval_episodes: Count = 10
    eval_actions: Actions = "mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "env", as_env(self.env))

    def validate(self) -> None:
        check_shapes(self.env)
        name, space = type(self).__name__, self.env.action_space
        if not isinstance(space, Box) or not np.isfinite([space.low, space.high]).all():
            raise ConfigError(
                f"{name} needs continuous actions with finite bounds, but {type(self.env).__name__} has "
                f"{space}. PPO takes every kind of action."
            )
        if not (least := self.sequence_length * self.num_envs) <= self.buffer_size <= MOST_TRANSITIONS:
            raise ConfigError(
                f"buffer_size is {self.buffer_size:,}, but must be from {least:,} to {MOST_TRANSITIONS:,}."
            )
        for intervention in self.interventions:
            intervention.validate_for(self.env)
        refuse(self, self.interventions, "distribution", "its policy has a fixed form")

    # What a subclass defines

    @property
    def sequence_length(self) -> int:
        """The steps in each sample of a batch."""
        return 1

    def init_model(self, key: PRNGKeyArray, observation: PyTree) -> Model:
        raise NotImplementedError

    def choose(
        self, model: Model, carry: PyTree, observation: PyTree, noise: PyTree, actions: Actions
    ) -> tuple[PyTree, Float[Array, "batch actions"]]:
        """As `act`, with actions in [-1, 1]."""
        raise NotImplementedError

    def layers(self, params: Params, observation: PyTree) -> dict[str, Array]:
        raise NotImplementedError

    def learn(self, model: Model, lesson: Lesson, key: PRNGKeyArray) -> tuple[Model, Scalars]:
        raise NotImplementedError

    @property
    def first_gradient_steps(self) -> int:
        """Batches learned from when the warm-up ends."""
        return self.gradient_steps

    # The learner contract

    @property
    def steps_per_update(self) -> int:
        return self.num_envs

    def init(self, key: PRNGKeyArray) -> OffPolicyState:
        episodes = self._envs(jnp.int32(0)).reset(Stream.STARTS.key(key))
        model = self.init_model(Stream.NETWORK.key(key), jax.tree.map(lambda x: x[:1], episodes.observation))
        row = jax.eval_shape(self._step, episodes, self._random(key), key, jnp.int32(0))[1]
        replay = Replay.empty(row, -(-self.buffer_size // self.num_envs))
        state = OffPolicyState(model, replay, episodes, repeat(self.initial_carry(), self.num_envs), (), key)
        return self._with_slots(state, None)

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

        def again(index: Array, now: tuple[Model, Scalars]) -> tuple[Model, Scalars]:
            model, metrics = _learn(self, state._replace(model=now[0]), iteration, index)
            return model, jax.tree.map(jnp.add, now[1], metrics)

        first = max(warmup, self.sequence_length - 1)
        count = jnp.where(iteration == first, self.first_gradient_steps, self.gradient_steps)
        count = jnp.where(iteration < first, 0, count).astype(jnp.int32)
        zeros = jax.tree.map(jnp.zeros_like, _learn.eval_shape(self, state, iteration, count)[1])
        model, sums = jax.lax.fori_loop(jnp.int32(0), count, again, (state.model, zeros))
        return state._replace(model=model), played | {name: Average(x, count) for name, x in sums.items()}

    def evaluate(self, state: OffPolicyState, key: PRNGKeyArray) -> Scalars:
        return evaluation(self, state, key, self.eval_episodes, self.eval_actions)

    def adopt(self, state: OffPolicyState, iteration: Int[Array, ""], parent: Self) -> OffPolicyState:
        if signature(state.params) != signature(jax.eval_shape(self.init, state.key).params):
            return state  # The runner says which parameters differ.
        return self._with_slots(state, iteration)

    def act(
        self,
        state: OffPolicyState,
        carry: PyTree,
        observation: PyTree,
        noise: PyTree,
        actions: Actions = "sample",
    ) -> tuple[PyTree, Float[Array, "batch actions"]]:
        carry, action = self.choose(state.model, carry, observation, noise, actions)
        return carry, self._scaled(action)

    def activations(self, state: OffPolicyState, carry: PyTree, observation: PyTree) -> dict[str, Array]:
        return self.layers(state.params, observation)

    # Collecting

    @property
    def action_size(self) -> int:
        return len(self.env.action_space.example())

    def _scaled(self, action: Float[Array, "batch actions"]) -> Float[Array, "batch actions"]:
        space: Any = self.env.action_space
        low, high = np.float32(space.low), np.float32(space.high)
        return (high + low) / 2 + (high - low) / 2 * action

    def _random(self, key: PRNGKeyArray) -> Float[Array, "envs actions"]:
        return jax.random.uniform(key, (self.num_envs, self.action_size), jnp.float32, -1, 1)

    def _schedule(self, iteration: Int[Array, ""]) -> Schedule:
        return Schedule(self.interventions, iteration, self.steps_per_update)

    def _envs(self, iteration: Int[Array, ""]) -> AutoReset:
        return AutoReset(
            self.env, self.num_envs, functools.partial(self._schedule(iteration).starts, self.env)
        )

    def _step(
        self, episodes: Episodes, action: Array, seed_key: PRNGKeyArray, iteration: Int[Array, ""]
    ) -> tuple[Episodes, Transition, Metrics]:
        envs = self._envs(iteration)
        draws = jax.tree.map(lambda x: x[0], envs.draw(Stream.ENVIRONMENT.key(seed_key, iteration), 1))
        following, ended, step = envs.step(episodes, self._scaled(action), draws._replace(starts=None))
        info, last = jax.vmap(self.env.info)(episodes.state), step.terminated | step.truncated
        row = Transition(
            episodes.observation, info, action, step.reward, step.observation, step.terminated, last
        )
        # A simulator's NaN fails the seed now, rather than whenever it is first replayed.
        sound = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(step.observation)]).all()
        reward = jnp.where(sound, step.reward.mean(), jnp.nan)
        return following, row, finished(ended, last) | {"train_reward": reward}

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

    def _batch(self, state: OffPolicyState, rows: Transition, key: PRNGKeyArray) -> Batch:
        def layer(name: str, params: Params, observation: PyTree) -> Array:
            return named(self.layers(params, observation), name)

        return Batch(state.params, state.params, rows.observation, rows.info, layer, key)

    def _with_slots(self, state: OffPolicyState, written: Int[Array, ""] | None) -> OffPolicyState:
        """Fill the slots of the interventions that have none yet, from replay or else from random play."""

        def play(episodes: Episodes, iteration: Array) -> tuple[Episodes, Transition]:
            action = self._random(Stream.ACTIONS.key(state.key, iteration))
            return self._step(episodes, action, state.key, iteration)[:2]

        def sample() -> Batch:
            key = Stream.INTERVENTIONS.key(state.key)
            if written is not None:
                rows = state.replay.read(state.replay.draw(key, SHOWN, written))
            else:
                steps = jnp.arange(-(-SHOWN_AT_FIRST // self.num_envs), dtype=jnp.int32)
                rows = jax.lax.scan(play, state.episodes, steps)[1]
            return self._batch(state, merge_leading(rows), key)

        new = tuple(intervention.init(sample) for intervention in self.interventions[len(state.slots) :])
        return state._replace(slots=state.slots + new)


@jax.jit  # So that finding the metrics' names and building the loop share one trace.
def _learn(
    learner: OffPolicy, state: OffPolicyState, iteration: Int[Array, ""], index: Int[Array, ""]
) -> tuple[Model, Scalars]:
    key = jax.random.fold_in(Stream.LEARNING.key(state.key, iteration), index)
    return learner.learn(state.model, learner.lesson(state, iteration, index), key)
