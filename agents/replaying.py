"""What the learners that replay have in common."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs import Step
from scst_jax.envs.batch import Episodes, merge_leading, repeat
from scst_jax.envs.config import ConfigError, Count, Fraction, NonNegative
from scst_jax.theory.fusion import unfused

from .interactive import Interactive
from .interventions import Batch, Losses, Schedule, refuse, total
from .layers import named
from .learner import Actions, Average, Metrics, Stream
from .optimizer_states import hold
from .parameters import signature
from .pfo import PFO
from .replay import Replay

SHOWN = 65_536
"""Samples of the replay that a new intervention sees."""
SHOWN_AT_FIRST = 1_000
"""Or steps of untrained play, if it is there from the start."""
MOST_TRANSITIONS = 2**30
"""Positions in the replay are 32-bit integers."""

Params = dict[str, PyTree]
Scalars = dict[str, Float[Array, ""]]


class Model(NamedTuple):
    """All that learning changes."""

    params: Params
    slow: PyTree
    """What follows `params` by averaging, such as target networks."""
    optimizers: dict[str, optax.OptState]


class Lesson(NamedTuple):
    """One batch from replay, and the interventions on learning from it."""

    steps: PyTree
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
        # Fused with its gradients, an optimiser rounds differently beside a loss term of weight 0.
        own, moments = unfused(step)(gradients, moments, own)
        return Model(model.params | own, model.slow, model.optimizers | {name: moments}), means, extra


def repeated(
    step: Callable[[Int[Array, ""], PyTree], tuple[PyTree, Scalars]], start: PyTree, count: Int[Array, ""]
) -> tuple[PyTree, Metrics]:
    """Apply `step(index, carry)` `count` times, which may be none, and average its metrics."""
    step, count = jax.jit(step), count.astype(jnp.int32)  # Its names and the loop then share one trace.

    def again(index: Array, now: tuple[PyTree, Scalars]) -> tuple[PyTree, Scalars]:
        carry, metrics = step(index, now[0])
        return carry, jax.tree.map(jnp.add, now[1], metrics)

    zeros = jax.tree.map(jnp.zeros_like, step.eval_shape(count, start)[1])
    end, sums = jax.lax.fori_loop(jnp.int32(0), count, again, (start, zeros))
    return end, {name: Average(each, count) for name, each in sums.items()}


def sound_reward(observation: PyTree, reward: Float[Array, " envs"]) -> Float[Array, ""]:
    """The mean reward as a metric, by which a simulator's NaN fails the seed before it is ever replayed."""
    sound = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(observation)]).all()
    return jnp.where(sound, reward.mean(), jnp.nan)


class ReplayAgent(Interactive):
    """An update is one step in every environment, and then any gradient steps that are due.

    Its state has a `model`, a `replay`, the interventions' `slots` and the seed's `key`.
    """

    _: dataclasses.KW_ONLY
    buffer_size: Count = 1_000_000
    """Steps, over all environments."""
    batch_size: Count = 256
    learning_rate: NonNegative = 3e-4
    discount: Fraction = 0.99
    eval_actions: Actions = "mean"

    fixed_in_forks: ClassVar[tuple[str, ...]] = ("num_envs",)

    def validate(self) -> None:
        super().validate()
        if not (least := self.sequence_length * self.num_envs) <= self.buffer_size <= MOST_TRANSITIONS:
            raise ConfigError(
                f"buffer_size is {self.buffer_size:,}, but must be from {least:,} to {MOST_TRANSITIONS:,}."
            )
        if any(isinstance(intervention, PFO) for intervention in self.interventions):
            raise ConfigError(f"PFO restrains PPO's epochs, and does not apply to {type(self).__name__}.")
        refuse(self, self.interventions, "distribution", "its policy has a fixed form")

    # What a subclass defines

    @property
    def sequence_length(self) -> int:
        """The rows in each sample of a batch."""
        return 1

    def layers(self, params: Params, observation: PyTree) -> dict[str, Array]:
        """The named layers that depend on an observation alone."""
        raise NotImplementedError

    def _explore(self, state: Any, iteration: Int[Array, ""]) -> tuple[Any, PyTree]:
        """One step of untrained play, and its row."""
        raise NotImplementedError

    def _shown(self, rows: Any) -> tuple[PyTree, dict[str, Array]]:
        """The observations and labels in some rows."""
        return rows.observation, rows.info

    # The learner contract

    @property
    def steps_per_update(self) -> int:
        return self.num_envs

    def adopt(self, state: Any, iteration: Int[Array, ""], parent: Self) -> Any:
        """Keep the latest rows that fit the replay. The policy's memory restarts if its shape has changed."""
        for name in self.fixed_in_forks:
            if getattr(self, name) != getattr(parent, name):
                raise ConfigError(f"A fork of {type(self).__name__} cannot change {name}.")
        fresh = jax.eval_shape(self.init, state.key)
        if signature(state.params) != signature(fresh.params):
            return state  # The runner says which parameters differ.
        if signature(state.carry) != signature(fresh.carry):
            state = state._replace(carry=repeat(self.initial_carry(), self.num_envs))
        state = state._replace(replay=state.replay.resized(fresh.replay.shape[0], iteration))
        return self._with_slots(state, iteration)

    def activations(self, state: Any, carry: PyTree, observation: PyTree) -> dict[str, Array]:
        return self.layers(state.params, observation)

    def _empty_replay(self, row: PyTree) -> Replay:
        return Replay.empty(row, -(-self.buffer_size // self.num_envs))

    def _step_envs(
        self, episodes: Episodes, action: Array, seed_key: PRNGKeyArray, iteration: Int[Array, ""]
    ) -> tuple[Episodes, Episodes, Step]:
        envs = self._envs(iteration)
        draws = jax.tree.map(lambda x: x[0], envs.draw(Stream.ENVIRONMENT.key(seed_key, iteration), 1))
        return envs.step(episodes, action, draws._replace(starts=None))  # A start is drawn only when needed.

    def _batch(self, state: Any, rows: PyTree, key: PRNGKeyArray) -> Batch:
        def layer(name: str, params: Params, observation: PyTree) -> Array:
            return named(self.layers(params, observation), name)

        return Batch(state.params, state.params, *self._shown(rows), layer, key)

    def _with_slots(self, state: Any, written: Int[Array, ""] | None) -> Any:
        """Fill the slots of the interventions that have none yet, from replay or else from untrained play."""

        def sample() -> Batch:
            key = Stream.INTERVENTIONS.key(state.key)
            if written is not None:
                rows = state.replay.read(state.replay.draw(key, SHOWN, written))
            else:
                steps = jnp.arange(-(-SHOWN_AT_FIRST // self.num_envs), dtype=jnp.int32)
                rows = jax.lax.scan(self._explore, state._replace(replay=None), steps)[1]
            return self._batch(state, merge_leading(rows), key)

        return self._fill_slots(state, sample)
