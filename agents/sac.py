"""Soft actor-critic (Haarnoja et al. 2018), step for step as Stable-Baselines3 computes it."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs.batch import merge_leading
from scst_jax.envs.config import ConfigError, Count, Fraction, NonNegative

from .distributions import Gaussian, draw_noise
from .interventions import Losses
from .layers import MLP, Dense, flatten, layer_outputs, torch_uniform
from .learner import Actions
from .off_policy import OffPolicy, OffPolicyState
from .parameters import bundled, unbundled
from .replaying import Lesson, Model, Params, Scalars

LOG_STD_LIMITS = (-20, 2)
CRITICS = ("critic_0", "critic_1")
PARTS = {"temperature": ("log_temperature",), "critic": CRITICS, "actor": ("actor",)}
"""The parameters that each optimiser moves."""


class Actor(nn.Module):
    """Its layers are `features` (if any), `encoder` and `head`."""

    hidden: tuple[int, ...]
    size: int
    features: nn.Module | None

    @nn.compact
    def __call__(self, observation: PyTree) -> Gaussian:
        x = flatten(observation if self.features is None else self.features(observation))
        x = MLP(self.hidden, nn.relu, initializers=torch_uniform, name="encoder")(x)
        mean, log_std = jnp.split(
            Dense(2 * self.size, initializers=torch_uniform, name="head")(x), 2, axis=-1
        )
        return Gaussian(mean, jnp.clip(log_std, *LOG_STD_LIMITS))


class Critic(nn.Module):
    hidden: tuple[int, ...]
    features: nn.Module | None

    @nn.compact
    def __call__(self, observation: PyTree, action: Float[Array, "batch actions"]) -> Float[Array, " batch"]:
        x = flatten(observation if self.features is None else self.features(observation))
        x = MLP(self.hidden, nn.relu, initializers=torch_uniform, name="trunk")(x, action)
        return Dense(1, initializers=torch_uniform, name="head")(x)[:, 0]


def squashed(
    gaussian: Gaussian, noise: Float[Array, "batch actions"]
) -> tuple[Float[Array, "batch actions"], Float[Array, " batch"]]:
    """tanh of a draw, and its log-density."""
    action = jnp.tanh(gaussian.draw(noise))
    return action, gaussian.log_prob_of_draw(noise) - jnp.log(1 - action**2 + 1e-6).sum(-1)


class SAC(OffPolicy):
    """SAC with two critics and a tuned temperature. Every default is Stable-Baselines3's."""

    hidden: tuple[Count, ...] = (256, 256)
    target_rate: Fraction = 0.005
    """How far the target critics move towards the critics at each gradient step."""
    target_entropy: float | None = None
    """What the temperature is tuned to reach. The default is minus the number of action coordinates."""
    entropy_coef: NonNegative | None = None
    """A fixed temperature, in place of the tuned one. 0 turns the entropy terms off."""

    def validate(self) -> None:
        super().validate()
        if not self.hidden:
            raise ConfigError("hidden is empty, but the critics need a layer that sees the action.")
        if self.entropy_coef is not None and self.target_entropy is not None:
            raise ConfigError(
                "target_entropy would do nothing, since entropy_coef fixes the temperature. Set one to None."
            )

    def init_model(self, key: PRNGKeyArray, observation: PyTree) -> Model:
        actor_key, *critic_keys = jax.random.split(key, 1 + len(CRITICS))
        action = jnp.zeros((1, self.action_size), jnp.float32)
        critics = {
            name: bundled(self._critic.init(key, observation, action))
            for name, key in zip(CRITICS, critic_keys, strict=True)
        }
        params = critics | {
            "actor": bundled(self._actor.init(actor_key, observation)),
            "log_temperature": jnp.float32(0),
        }
        moments = {
            name: self._optimizer.init({part: params[part] for part in parts})
            for name, parts in PARTS.items()
        }
        return Model(params, critics, moments)

    def adopt(self, state: OffPolicyState, iteration: Int[Array, ""], parent: Self) -> OffPolicyState:
        """Tuning that a fork turns on begins afresh, at a temperature of 1."""
        if parent.entropy_coef is not None and self.entropy_coef is None:
            model, fresh = state.model, {"log_temperature": jnp.float32(0)}
            moments = model.optimizers | {"temperature": self._optimizer.init(fresh)}
            state = state._replace(model=Model(model.params | fresh, model.slow, moments))
        return super().adopt(state, iteration, parent)

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape actions"]:
        return draw_noise(self.env.action_space, key, shape)

    def choose(
        self, model: Model, carry: PyTree, observation: PyTree, noise: PyTree, actions: Actions
    ) -> tuple[PyTree, Float[Array, "batch actions"]]:
        return carry, jnp.tanh(self.policy(model.params, observation).draw(noise, actions))

    def policy(self, params: Params, observation: PyTree) -> Gaussian:
        """The distribution of the action before tanh."""
        return self._actor.apply(unbundled(params["actor"]), observation)  # type: ignore[return-value]

    def values(
        self, params: Params, observation: PyTree, action: Float[Array, "batch actions"]
    ) -> Float[Array, "critics batch"]:
        """Each critic's value of actions in [-1, 1]."""
        return jnp.array(
            [self._critic.apply(unbundled(params[name]), observation, action) for name in CRITICS]
        )

    def layers(self, params: Params, observation: PyTree) -> dict[str, Array]:
        batch = len(jax.tree.leaves(observation)[0])
        return layer_outputs(self._actor, unbundled(params["actor"]), (observation,), batch)

    def learn(self, model: Model, lesson: Lesson, key: PRNGKeyArray) -> tuple[Model, Scalars]:
        """Critics, actor, temperature, targets. Both losses use the temperature from before its step."""
        t = merge_leading(lesson.steps)
        noise, next_noise = self.noise(key, (2, len(t.reward)))
        temperature = (
            jnp.exp(model.params["log_temperature"]) if self.entropy_coef is None else self.entropy_coef
        )

        action, log_prob = squashed(self.policy(model.params, t.next_observation), next_noise)
        later = self.values(model.slow, t.next_observation, action).min(0) - temperature * log_prob
        target = t.reward + self.discount * jnp.where(t.terminated, 0, later)

        def critic_losses(params: Params) -> tuple[Losses, Array]:
            values = self.values(params, t.observation, t.action)
            return {"critic": 0.5 * ((values - target) ** 2).sum(0)}, values.mean()

        def actor_losses(params: Params) -> tuple[Losses, Array]:
            action, log_prob = squashed(self.policy(params, t.observation), noise)
            value = self.values(params, t.observation, action).min(0)
            return {"actor": temperature * log_prob - value}, -log_prob.mean()

        def temperature_losses(params: Params) -> tuple[Losses, None]:
            wanted = -self.action_size if self.target_entropy is None else self.target_entropy
            return {"temperature": params["log_temperature"] * (entropy - wanted)}, None

        model, fitted, value = lesson.descend(model, "critic", self._optimizer, CRITICS, critic_losses)
        model, improved, entropy = lesson.descend(
            model, "actor", self._optimizer, PARTS["actor"], actor_losses
        )
        if self.entropy_coef is None:
            model, *_ = lesson.descend(
                model, "temperature", self._optimizer, PARTS["temperature"], temperature_losses
            )
        critics = {name: model.params[name] for name in CRITICS}
        model = model._replace(slow=optax.incremental_update(critics, model.slow, self.target_rate))
        return model, fitted | improved | {
            "value": value,
            "entropy": entropy,
            "temperature": jnp.float32(temperature),
        }

    @property
    def _actor(self) -> Actor:
        return Actor(self.hidden, self.action_size, self.features)

    @property
    def _critic(self) -> Critic:
        return Critic(self.hidden, self.features)

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return optax.adam(self.learning_rate)
