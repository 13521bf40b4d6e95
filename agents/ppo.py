"""Proximal policy optimisation (Schulman et al. 2017): `collect` a rollout, then `learn` from it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs.batch import merge_leading, repeat
from scst_jax.envs.config import ConfigError, Count, Fraction, NonNegative

from .interventions import Batch, Schedule, refuse, total
from .layers import named
from .learner import Metrics, Stream
from .minibatches import shuffles, take
from .normalizer import Normalizer
from .optimizer_states import hold, inherit
from .parameters import graft, map_named, signature
from .ppo_collecting import Collector
from .ppo_data import Minibatch, PPOState, Trajectory
from .ppo_losses import SquaredError, Standardize, clipped_surrogate
from .returns import generalized_advantages
from .slices import averaged

DEFAULT_RATE = 1e-3


class PPO(Collector):
    """PPO for discrete, continuous and route-then-control actions.

    The losses, the network and their coefficients default to Stable-Baselines3's. The batch defaults to its
    2,048 steps too, but from 16 environments and in 4 epochs of 4 minibatches. That is a twentieth as many
    optimiser steps, so the learning rate is higher than its 3e-4.
    """

    _: dataclasses.KW_ONLY
    epochs: Count = 4
    minibatches: Count = 4
    cpu_slice: Count | None = None
    """On a CPU, average a minibatch's gradient over slices of at most this many windows, which stay in
    cache. The gradient is the same, unless a loss term couples samples."""
    learning_rate: NonNegative | Callable[..., Any] = DEFAULT_RATE
    """A number, or an optax schedule over minibatch steps."""
    learning_rate_scales: dict[str, NonNegative] = dataclasses.field(default_factory=dict)
    """Multipliers for named layers."""
    optimizer: optax.GradientTransformation | Callable[..., Any] | None = None
    """Replaces Adam: a function of the learning rate such as `optax.adamw`, or a finished optimiser."""
    adam_eps: NonNegative = 1e-5
    max_grad_norm: NonNegative | None = 0.5
    discount: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    target_lambda: Fraction | None = None
    """The lambda of the value targets, if it is not `gae_lambda`."""
    clip: NonNegative = 0.2
    value_coef: NonNegative = 0.5
    entropy_coef: float = 0.0
    value_loss: Callable[[Array, Array, Array], Array] = SquaredError()
    advantages: Callable[[Array], Array] | None = Standardize()
    """Applied to each epoch's advantages, of shape (minibatches, time, windows)."""

    def validate(self) -> None:
        super().validate()
        if self._windows % self.minibatches:
            raise ConfigError(
                f"minibatches is {self.minibatches}, but must divide the batch of {self._windows} "
                "(num_envs * rollout_steps / sequence_length)."
            )
        if isinstance(self.optimizer, optax.GradientTransformation) and self.learning_rate != DEFAULT_RATE:
            raise ConfigError(
                f"learning_rate is {self.learning_rate}, but a finished optimizer has its own rate. "
                "Pass a function of the rate, such as optimizer=optax.adamw."
            )
        refuse(
            self, self.interventions, "samples", "it has no replay. GroupWeights reweights its minibatches"
        )

    @property
    def _windows(self) -> int:
        return self.steps_per_update // self.sequence_length

    @property
    def _slices(self) -> int:
        size = self._windows // self.minibatches
        if self.cpu_slice is None or jax.default_backend() != "cpu":
            return 1
        return next(count for count in range(-(-size // self.cpu_slice), size + 1) if size % count == 0)

    # The learner contract

    def init(self, key: PRNGKeyArray) -> PPOState:
        return self._with_slots(self._fresh(key), jnp.int32(0))

    def update(self, state: PPOState, iteration: Int[Array, ""]) -> tuple[PPOState, Metrics]:
        state, trajectory, played = self.collect(state, iteration)
        state, learned = self.learn(state, trajectory, iteration)
        return state, played | learned

    def adopt(self, state: PPOState, iteration: Int[Array, ""], parent: Self) -> PPOState:
        """Keep all that fits. Episodes restart only if their shapes have changed."""
        fresh = self._fresh(state.key)
        if signature((state.episodes, state.carry)) != signature((fresh.episodes, fresh.carry)):
            state = state._replace(episodes=fresh.episodes, carry=fresh.carry)
        new_schedule = parent.optimizer is not self.optimizer or (
            callable(self.learning_rate) and parent.learning_rate is not self.learning_rate
        )
        parents_fresh = parent._optimizer().init(fresh.params)
        state = state._replace(
            constants=graft(fresh.constants, state.constants),
            normalizer=graft(fresh.normalizer, state.normalizer),
            optimizer=inherit(fresh.optimizer, parents_fresh, state.optimizer, new_schedule),
        )
        if signature(state.params) != signature(fresh.params):
            return state  # The runner says which parameters differ.
        return self._with_slots(state, iteration)

    def _fresh(self, key: PRNGKeyArray) -> PPOState:
        episodes = self._envs(jnp.int32(0)).reset(Stream.STARTS.key(key))
        example = jax.tree.map(lambda x: x[:1], episodes.observation)
        constants = self.network.init(Stream.NETWORK.key(key), example, self.env.action_space)
        params = constants.pop("params")
        normalizer = Normalizer.init(example) if self.normalize_observations else None
        carry = repeat(self.initial_carry(), self.num_envs)
        optimizer = self._optimizer().init(params)
        return PPOState(params, constants, optimizer, normalizer, episodes, carry, (), key, jnp.int32(0))

    def _with_slots(self, state: PPOState, iteration: Int[Array, ""]) -> PPOState:
        def sample() -> Batch:
            _, trajectory, _ = self.collect(state, iteration)
            return self._batch(
                state, state.params, trajectory, Stream.INTERVENTIONS.key(state.key, iteration)
            )

        return self._fill_slots(state, sample)

    # Learning

    def learn(
        self, state: PPOState, trajectory: Trajectory, iteration: Int[Array, ""]
    ) -> tuple[PPOState, Metrics]:
        """Take `epochs` passes over a trajectory."""
        schedule, optimizer = self._schedule(iteration), self._optimizer()
        t = trajectory
        estimate = functools.partial(
            generalized_advantages, t.reward, t.value, t.next_value, t.terminated, t.truncated, self.discount
        )
        advantage = estimate(self.gae_lambda)
        target = t.value + (advantage if self.target_lambda is None else estimate(self.target_lambda))

        def by_window(x: Array) -> Array:
            x = x.reshape(-1, self.sequence_length, *x.shape[1:]).swapaxes(0, 1)
            return x.reshape(self.sequence_length, self._windows, *x.shape[3:])

        windows, advantage, target = jax.tree.map(by_window, (t._replace(carry=()), advantage, target))
        carries = merge_leading(t.carry)

        def gradient(params: PyTree, key: PRNGKeyArray, indices: Array, advantage: Array) -> tuple[Any, Any]:
            chosen, targets = jax.tree.map(lambda x: take(x, indices, 1), (windows, target))
            chosen = chosen._replace(carry=jax.tree.map(lambda x: take(x, indices, 0), carries))
            minibatch = Minibatch(chosen, advantage, targets, key)
            return jax.grad(self.loss, has_aux=True)(params, state, minibatch, schedule)

        def descend(
            now: tuple[PyTree, optax.OptState], inputs: tuple[Array, Array, PRNGKeyArray]
        ) -> tuple[Any, Any]:
            (params, moments), (indices, advantage, key) = now, inputs
            gradients, metrics = averaged(
                functools.partial(gradient, params, key), self._slices, indices, advantage
            )
            gradients = schedule.mask(gradients)
            if self.max_grad_norm is not None:
                metrics["gradient_norm"] = optax.tree.norm(gradients)
                scale = jnp.minimum(1, self.max_grad_norm / (metrics["gradient_norm"] + 1e-6))
                gradients = optax.tree.scale(scale, gradients)
            updates, advanced = optimizer.update(gradients, moments, params)
            moments = hold(advanced, moments, params, schedule.mask)
            for name, factor in self.learning_rate_scales.items():
                updates = map_named(functools.partial(jnp.multiply, factor), updates, [name])
            return (optax.apply_updates(params, schedule.mask(updates)), moments), metrics

        order = shuffles(Stream.MINIBATCHES.key(state.key, iteration), self.epochs, self._windows)
        order = order.reshape(self.epochs, self.minibatches, -1)
        advantages = jnp.moveaxis(take(advantage, order, 1), 0, 2)
        if self.advantages is not None:
            advantages = jax.vmap(self.advantages)(advantages)
        keys = jax.random.split(Stream.INTERVENTIONS.key(state.key, iteration), order.shape[:2])
        (params, moments), metrics = jax.lax.scan(
            descend, (state.params, state.optimizer), merge_leading((order, advantages, keys))
        )
        metrics = jax.tree.map(jnp.mean, metrics) | {"parameter_norm": optax.tree.norm(params)}
        return state._replace(params=params, optimizer=moments), metrics

    def loss(
        self, params: PyTree, state: PPOState, minibatch: Minibatch, schedule: Schedule
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        """The objective on one minibatch, and its metrics."""
        t = minibatch.trajectory
        distribution, value = self.network.unroll(
            state.variables(params), t.carry, t.observation, t.first, self.env.action_space
        )
        distribution = schedule.distribution(distribution)
        log_ratio = distribution.log_prob(merge_leading(t.action)) - t.log_prob.ravel()
        ratio, entropy = jnp.exp(log_ratio), distribution.entropy()
        losses = {
            "policy": clipped_surrogate(ratio, minibatch.advantage.ravel(), self.clip),
            "value": self.value_coef * self.value_loss(value, minibatch.target.ravel(), t.value.ravel()),
            "entropy": -self.entropy_coef * entropy,
        }
        losses = schedule.losses(losses, self._batch(state, params, t, minibatch.key), state.slots)
        objective, terms = total(losses)
        diagnostics = {
            "entropy": entropy.mean(),
            "approx_kl": (ratio - 1 - log_ratio).mean(),
            "clip_fraction": (jnp.abs(ratio - 1) > self.clip).mean(dtype=jnp.float32),
        }
        return objective, terms | diagnostics

    def _batch(self, state: PPOState, params: PyTree, trajectory: Trajectory, key: PRNGKeyArray) -> Batch:
        def layer(name: str, params: PyTree, seen: PyTree) -> Array:
            carry = repeat(self.initial_carry(), len(jax.tree.leaves(seen)[0]))
            variables = state.variables(params)
            return named(self.network.activations(variables, carry, seen, self.env.action_space), name)

        observation, info = merge_leading((trajectory.observation, trajectory.info))
        return Batch(params, state.params, observation, info, layer, key)

    def _optimizer(self) -> optax.GradientTransformation:
        if self.optimizer is None:
            return optax.adam(self.learning_rate, eps=self.adam_eps)
        if isinstance(self.optimizer, optax.GradientTransformation):
            return self.optimizer
        return self.optimizer(self.learning_rate)
