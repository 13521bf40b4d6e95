"""DreamerV3's objective on a batch of replayed windows: Equations 2 to 7 of Hafner et al. (2025)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from scst_jax.agents.distributions import draw_noise
from scst_jax.agents.interventions import Losses
from scst_jax.agents.replaying import Params, Scalars
from scst_jax.agents.returns import generalized_advantages
from scst_jax.envs.batch import merge_leading, where
from scst_jax.envs.config import Config, Count, Fraction, NonNegative
from scst_jax.envs.spaces import Box, Discrete

from .networks import CODE, Latent, Networks
from .senses import Senses


class Arrival(NamedTuple):
    """An observation, and what came with it."""

    observation: PyTree
    info: dict[str, Array]
    reward: Float[Array, "*batch"]
    first: Bool[Array, "*batch"]
    last: Bool[Array, "*batch"]
    terminal: Bool[Array, "*batch"]


class Slow(NamedTuple):
    critic: PyTree
    """A trailing copy, which the critic is drawn towards."""
    percentiles: Float[Array, " 2"]
    """The running 5th and 95th of imagined returns."""


class Draws(NamedTuple):
    posterior: Float[Array, "time batch variables"]
    prior: Float[Array, "horizon starts variables"]
    actions: Float[Array, "horizon starts actions"]


def as_vector(action: Array, space: Discrete | Box) -> Float[Array, "*batch actions"]:
    return jax.nn.one_hot(action, space.size, dtype=jnp.float32) if isinstance(space, Discrete) else action


def observe(
    network: Networks, params: Params, latent: Latent, action: Array, embedding: Array, uniform: Array
) -> tuple[Latent, Float[Array, "batch variables classes"]]:
    """The state after taking `action` and seeing `embedding`, and the posterior that z was drawn from."""
    h = network.advance(params, latent, action)
    posterior = network.posterior(params, h, embedding)
    return Latent(h, network.sample(posterior, uniform)), posterior


def imagine(network: Networks, params: Params, latent: Latent, action: Array, uniform: Array) -> Latent:
    h = network.advance(params, latent, action)
    return Latent(h, network.sample(network.prior(params, h), uniform))


def _divergence(p: Array, q: Array) -> Float[Array, " batch"]:
    return (p * (jnp.log(p) - jnp.log(q))).sum((1, 2))


class Objective(Config):
    """Each loss has one value for each replayed step, with time and batch merged."""

    horizon: Count = 15
    """Imagined steps from each replayed state."""
    return_lambda: Fraction = 0.95
    free_nats: NonNegative = 1.0
    dynamics_coef: NonNegative = 1.0
    representation_coef: NonNegative = 0.1
    replay_critic_coef: NonNegative = 0.3
    entropy_coef: NonNegative = 3e-4
    percentile_rate: Fraction = 0.01

    def draw(
        self, network: Networks, space: Discrete | Box, key: PRNGKeyArray, shape: tuple[int, ...]
    ) -> Draws:
        keys, imagined = jax.random.split(key, 3), (self.horizon, shape[0] * shape[1])
        return Draws(
            jax.random.uniform(keys[0], (*shape, network.variables), jnp.float32),
            jax.random.uniform(keys[1], (*imagined, network.variables), jnp.float32),
            draw_noise(space, keys[2], imagined),
        )

    def world(
        self,
        network: Networks,
        params: Params,
        discount: float,
        start: Latent,
        actions: Array,
        steps: Arrival,
        draws: Draws,
    ) -> tuple[Losses, Latent]:
        """The world model's losses and posterior states. `actions[t]` led to `steps[t]`."""
        senses = Senses.of(merge_leading(steps.observation))
        embeddings = network.embed(params, senses).reshape(*steps.first.shape, -1)

        def step(latent: Latent, inputs: tuple[Array, ...]) -> tuple[Latent, Any]:
            first, action, embedding, uniform = inputs
            latent, action = where(first, (network.start(), jnp.float32(0)), (latent, action))
            latent, posterior = observe(network, params, latent, action, embedding, uniform)
            return latent, (latent, posterior)

        latents, posterior = merge_leading(
            jax.lax.scan(step, start, (steps.first, actions, embeddings, draws.posterior))[1]
        )
        prior, decoded = network.prior(params, latents.h), network.decode(params, latents, senses)
        errors = jax.tree.map(lambda a, b: ((a - b) ** 2).reshape(len(a), -1).sum(-1), decoded, senses)
        goes_on = jnp.where(steps.terminal.ravel(), 0, jnp.float32(discount))
        dynamics, representation = (
            _divergence(stop_gradient(posterior), prior),
            _divergence(posterior, stop_gradient(prior)),
        )
        return {
            "reconstruction": sum(jax.tree.leaves(errors), jnp.float32(0)),
            "reward": CODE.loss(network.reward(params, latents), steps.reward.ravel()),
            "continuation": optax.sigmoid_binary_cross_entropy(
                network.continuation(params, latents), goes_on
            ),
            "dynamics": self.dynamics_coef * jnp.maximum(dynamics, self.free_nats),
            "representation": self.representation_coef * jnp.maximum(representation, self.free_nats),
        }, latents

    def behaviour(
        self,
        network: Networks,
        params: Params,
        slow: Slow,
        space: Discrete | Box,
        starts: Latent,
        draws: Draws,
    ) -> tuple[Losses, Float[Array, " starts"], Float[Array, " 2"], Scalars]:
        """The actor's and critic's losses in imagination, each start's return, and the new percentiles."""
        held, starts = stop_gradient((params, starts))

        def step(latent: Latent, noise: tuple[Array, Array]) -> tuple[Latent, tuple[Latent, Array]]:
            action = network.policy(held, latent, space).draw(noise[0])
            return imagine(network, held, latent, as_vector(action, space), noise[1]), (latent, action)

        end, visited = jax.lax.scan(step, starts, (draws.actions, draws.prior))
        latents, actions = merge_leading(visited)
        shape = (self.horizon, len(end.h))

        def throughout(head: Any) -> Float[Array, "horizon+1 starts"]:
            return jnp.concatenate([head(latents).reshape(shape), head(end)[None]])

        rewards = throughout(lambda latent: CODE.decode(network.reward(held, latent)))[1:]
        goes_on = throughout(lambda latent: jax.nn.sigmoid(network.continuation(held, latent)))
        logits = network.value(params["critic"], latents)
        values = CODE.decode(stop_gradient(logits)).reshape(shape)
        following = jnp.concatenate([values[1:], CODE.decode(network.value(held["critic"], end))[None]])
        never = jnp.zeros(shape, bool)
        advantages = generalized_advantages(
            rewards, values, following, never, never, goes_on[1:], self.return_lambda
        )
        returns, weights = values + advantages, jnp.cumprod(goes_on[:-1], 0)

        low, high = percentiles = optax.incremental_update(
            jnp.percentile(returns, jnp.float32([5, 95])), slow.percentiles, self.percentile_rate
        )
        policy = network.policy(params, latents, space)
        entropy = policy.entropy()
        gain = (
            policy.log_prob(actions) * advantages.ravel() / jnp.maximum(high - low, 1)
            + self.entropy_coef * entropy
        )
        terms = {"actor": -gain, "critic": self._critic(network, slow, latents, logits, returns.ravel())}
        losses = {name: (weights * term.reshape(shape)).mean(0) for name, term in terms.items()}
        return losses, returns[0], percentiles, {"entropy": entropy.mean(), "value": values.mean()}

    def replayed_values(
        self,
        network: Networks,
        params: Params,
        slow: Slow,
        discount: float,
        latents: Latent,
        imagined: Array,
        steps: Arrival,
    ) -> Float[Array, " starts"]:
        """The critic's loss on replayed rewards, bootstrapped from imagined returns. It reaches the model."""
        length, imagined = len(steps.last), imagined.reshape(steps.last.shape)
        returns = imagined[:-1] + generalized_advantages(
            steps.reward[1:],
            imagined[:-1],
            imagined[1:],
            steps.terminal[1:],
            steps.last[1:],
            discount,
            self.return_lambda,
        )
        targets = jnp.concatenate([returns, imagined[-1:]]).ravel()
        loss = self._critic(network, slow, latents, network.value(params["critic"], latents), targets)
        counts = ~steps.last.at[-1].set(True).ravel()  # A window's last step has no reward to follow it.
        return self.replay_critic_coef * length / (length - 1) * jnp.where(counts, loss, 0)

    def _critic(self, network: Networks, slow: Slow, latents: Latent, logits: Array, returns: Array) -> Array:
        trailing = CODE.decode(network.value(slow.critic, stop_gradient(latents)))
        return CODE.loss(logits, returns) + CODE.loss(logits, trailing)
