"""TD-MPC2 (Hansen, Su and Wang 2024): plan in a latent model that is learned without reconstruction."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from scst_jax.envs.batch import merge_leading
from scst_jax.envs.config import Count, Fraction, Natural, NonNegative

from .interventions import Losses
from .layers import layer_outputs, nested
from .learner import Actions
from .mppi import MPPI, Plan, Plans
from .off_policy import OffPolicy, Transition
from .parameters import bundled, unbundled
from .replaying import Lesson, Model, Params, Scalars
from .tdmpc2_model import Action, Latent, LatentModel, ensemble


class Slow(NamedTuple):
    critics: PyTree
    """The target critics."""
    scale: Float[Array, ""]
    """The running spread of values, by which the policy's objective is divided."""


class TDMPC2(OffPolicy):
    """The defaults are the authors' 5M model, for episodes of 500 decisions. See also `small`."""

    network: LatentModel = LatentModel()
    planner: MPPI = MPPI()
    horizon: Count = 3
    """The steps that the model is rolled forward, in planning and in learning."""
    warmup_steps: Natural = 2_500
    """When they end, the model takes all the gradient steps that they would have had."""
    step_decay: Fraction = 0.5
    """rho: step t of a sequence has the weight rho^t."""
    consistency_coef: NonNegative = 20.0
    reward_coef: NonNegative = 0.1
    value_coef: NonNegative = 0.1
    termination_coef: NonNegative = 1.0
    entropy_coef: NonNegative = 1e-4
    """Of the policy prior. It does not set the entropy of the planner's actions."""
    encoder_rate_scale: NonNegative = 0.3
    max_grad_norm: NonNegative = 20.0
    target_rate: Fraction = 0.01
    """How far the target critics and the value scale move at each gradient step."""

    @classmethod
    def small(cls, env: Any, **fields: Any) -> Self:
        """A thirtieth of the parameters and a smaller search, for simple tasks on a CPU."""
        sizes: dict[str, Any] = {
            "network": LatentModel(latent=64, encoder_width=128, width=128, critics=2),
            "planner": MPPI(iterations=4, candidates=128, elites=16, from_policy=8),
            "batch_size": 128,
        }
        return cls(env, **sizes | fields)

    @property
    def sequence_length(self) -> int:
        return self.horizon

    @property
    def first_gradient_steps(self) -> int:
        return self.gradient_steps * max(1, self.warmup_steps // self.num_envs)

    def init_model(self, key: PRNGKeyArray, observation: PyTree) -> Model:
        encoder_key, key = jax.random.split(key)
        params = self.network.init(key, self.action_size, self.env.can_terminate)
        params["encoder"] = bundled(self.network.encoder(self.features).init(encoder_key, observation))
        moments = {
            name: optimizer.init({part: params[part] for part in parts})
            for name, (optimizer, parts) in self._optimizers.items()
        }
        return Model(params, Slow(params["critics"], jnp.float32(1)), moments)

    def encode(self, params: Params, observation: PyTree) -> Latent:
        return self.network.encoder(self.features).apply(unbundled(params["encoder"]), observation)  # type: ignore[return-value]

    def layers(self, params: Params, observation: PyTree) -> dict[str, Array]:
        z, encoder = self.encode(params, observation), self.network.encoder(self.features)
        inner = layer_outputs(encoder, unbundled(params["encoder"]), (observation,), len(z))
        return nested("encoder", z, inner)

    # Planning

    def initial_carry(self) -> Plan:
        """The mean of the latest plan."""
        return jnp.zeros((self.horizon, self.action_size), jnp.float32)

    def choose(
        self, model: Model, carry: PyTree, observation: PyTree, noise: PyTree, actions: Actions
    ) -> tuple[PyTree, Action]:
        """Only "sample" adds exploration noise to the planned action. The search itself is always random."""

        def decide(inputs: tuple[Array, Plan, PRNGKeyArray]) -> tuple[Plan, Array]:
            z, previous, key = inputs
            rollout_key, search_key, noise_key = jax.random.split(key, 3)
            mean, std, plan = self.planner.search(
                lambda plans, key: self.plan_values(model.params, z[None], plans, key),
                jnp.concatenate([previous[1:], jnp.zeros_like(previous[:1])]),
                self._policy_rollouts(model.params, z, rollout_key),
                search_key,
            )
            explored = plan[0] + std[0] * jax.random.normal(noise_key, plan[0].shape, jnp.float32)
            return mean, jnp.clip(explored, -1, 1) if actions == "sample" else plan[0]

        return ensemble(decide, (self.encode(model.params, observation), carry, noise))

    def plan_values(
        self, params: Params, z: Latent, plans: Plans, key: PRNGKeyArray
    ) -> Float[Array, " plans"]:
        """The discounted rewards along each plan from the one state z, and then the policy's value."""
        network, value, weight = self.network, jnp.float32(0), jnp.float32(1)
        for action in plans:
            value += weight * network.code.decode(network.reward(params, z, action))
            z, weight = network.next(params, z, action), weight * self.discount
            if self.env.can_terminate:
                weight = jnp.where(network.termination(params, z) > 0, 0, weight)
        action_key, pair_key = jax.random.split(key)
        final = self._values(params["critics"], z, self._sample(params, z, action_key)[0], pair_key)
        return value + weight * final.mean(0)

    def _policy_rollouts(self, params: Params, z: Float[Array, " latent"], key: PRNGKeyArray) -> Plans:
        def advance(z: Latent, key: PRNGKeyArray) -> tuple[Latent, Action]:
            action, _ = self._sample(params, z, key)
            return self.network.next(params, z, action), action

        if not self.planner.from_policy:
            return jnp.zeros((self.horizon, 0, self.action_size), jnp.float32)
        return jax.lax.scan(
            advance, jnp.tile(z, (self.planner.from_policy, 1)), jax.random.split(key, self.horizon)
        )[1]

    def _sample(self, params: Params, z: Latent, key: PRNGKeyArray) -> tuple[Action, Float[Array, " batch"]]:
        """The policy's action, and its entropy term: minus the log-density before tanh, times the size."""
        gaussian = self.network.policy(params, z)
        noise = jax.random.normal(key, gaussian.mean.shape, jnp.float32)
        return jnp.tanh(gaussian.draw(noise)), -self.action_size * gaussian.log_prob_of_draw(noise)

    def _values(
        self,
        critics: PyTree,
        z: Latent,
        action: Action,
        key: PRNGKeyArray,
        dropout_key: PRNGKeyArray | None = None,
    ) -> Float[Array, "2 batch"]:
        pair = self.network.pair(critics, key)
        return self.network.code.decode(self.network.values(pair, z, action, dropout_key))

    # Learning

    def learn(self, model: Model, lesson: Lesson, key: PRNGKeyArray) -> tuple[Model, Scalars]:
        """The world model, then the policy on the states that it predicted, then the targets."""
        model_key, policy_key = jax.random.split(key)
        model, fitted, latents = lesson.descend(
            model,
            "model",
            *self._optimizers["model"],
            lambda params: self.model_losses(params, model.slow.critics, lesson.steps, model_key),
        )
        model, improved, scale = lesson.descend(
            model,
            "policy",
            *self._optimizers["policy"],
            lambda params: self.policy_losses(params, model.slow.scale, latents, lesson.steps, policy_key),
        )
        critics = optax.incremental_update(model.params["critics"], model.slow.critics, self.target_rate)
        return model._replace(slow=Slow(critics, scale)), improved | fitted | {"value_scale": scale}

    def model_losses(
        self, params: Params, target_critics: PyTree, t: Transition, key: PRNGKeyArray
    ) -> tuple[Losses, Float[Array, "horizon+1 batch latent"]]:
        """Equation 3 for each sequence, and the latent states that the model predicts along it."""
        network, shape = self.network, t.reward.shape
        action_key, pair_key, dropout_key = jax.random.split(key, 3)
        held = jax.lax.stop_gradient(params)
        encoded = self.encode(held, merge_leading(t.next_observation))
        later = self._values(
            target_critics, encoded, self._sample(held, encoded, action_key)[0], pair_key
        ).min(0)
        reward, terminated, action = merge_leading((t.reward, t.terminated, t.action))
        target = reward + self.discount * jnp.where(terminated, 0, later)

        latents = [self.encode(params, jax.tree.map(lambda x: x[0], t.observation))]
        for step in t.action:
            latents.append(network.next(params, latents[-1], step))
        before, after = jnp.concatenate(latents[:-1]), jnp.concatenate(latents[1:])
        values = network.values(params["critics"], before, action, dropout_key)
        per_step = {
            "consistency": self.consistency_coef * ((after - encoded) ** 2).mean(-1),
            "reward": self.reward_coef * network.code.loss(network.reward(params, before, action), reward),
            "value": self.value_coef * network.code.loss(values, target).mean(0),
        }
        losses = {
            name: self._over_time(term.reshape(shape), t, self.step_decay) for name, term in per_step.items()
        }
        if self.env.can_terminate:
            ending = optax.sigmoid_binary_cross_entropy(network.termination(params, after), terminated)
            losses["termination"] = self.termination_coef * self._over_time(ending.reshape(shape), t, 1.0)
        return losses, jnp.stack(latents)

    def policy_losses(
        self,
        params: Params,
        scale: Float[Array, ""],
        latents: Float[Array, "horizon+1 batch latent"],
        t: Transition,
        key: PRNGKeyArray,
    ) -> tuple[Losses, Float[Array, ""]]:
        """Equation 4 for each sequence, and the updated scale that it used."""
        action_key, pair_key, dropout_key = jax.random.split(key, 3)
        z, shape = merge_leading(latents), latents.shape[:2]
        action, entropy = self._sample(params, z, action_key)
        value = self._values(params["critics"], z, action, pair_key, dropout_key).mean(0).reshape(shape)
        low, high = jnp.percentile(jax.lax.stop_gradient(value[0]), jnp.float32([5, 95]))
        scale += self.target_rate * (jnp.maximum(high - low, 1) - scale)
        gain = value / scale + self.entropy_coef * entropy.reshape(shape)
        return {"policy": -self._over_time(gain, t, self.step_decay)}, scale

    def _over_time(
        self, terms: Float[Array, "steps batch"], t: Transition, decay: float
    ) -> Float[Array, " batch"]:
        """The weighted mean along each sequence. Where an episode is too short for one, the rest counts 0."""
        ended = jnp.cumsum(t.last, 0) > 0
        live = jnp.concatenate([jnp.ones_like(ended[:1]), ~ended])[: len(terms)]
        weights = decay ** jnp.arange(len(terms), dtype=jnp.float32)[:, None]
        return jnp.where(live, weights * terms, 0).mean(0)

    @property
    def _optimizers(self) -> dict[str, tuple[optax.GradientTransformation, tuple[str, ...]]]:
        """Each optimiser, with the parameters that it moves."""
        parts = ("encoder", "dynamics", "reward", "critics") + ("termination",) * self.env.can_terminate
        clip = optax.clip_by_global_norm(self.max_grad_norm)
        slower = optax.masked(
            optax.scale(self.encoder_rate_scale), {part: part == "encoder" for part in parts}
        )
        return {
            "model": (optax.chain(clip, optax.adam(self.learning_rate), slower), parts),
            "policy": (optax.chain(clip, optax.adam(self.learning_rate, eps=1e-5)), ("policy",)),
        }
