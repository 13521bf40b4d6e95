"""A policy whose choice between two routes is taken over, so that its exposure can be set and then let go."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from scst_jax.envs import Env
from scst_jax.envs.config import Fraction, Natural
from scst_jax.envs.spaces import Space

from .distributions import Categorical
from .policies import Output, Policy

PARAMETER = "fresh_actor"


class FreshActor(Policy):
    """`inner`, with its route head replaced by two free logits: of `preferred` and of `avoided`."""

    inner: Policy
    preferred: Natural = 0
    avoided: Natural = 1
    exposure: Fraction = 0.5
    """The probability of `avoided` while pinned, before any visitation floor."""
    pinned: Fraction = 1.0
    """1 or 0. It is a coefficient, so that pinned and free agents share a program."""

    @property
    def separate_critic(self) -> bool:
        return self.inner.separate_critic

    @property
    def episode_length(self) -> int | None:
        return self.inner.episode_length

    def validate_for(self, env: Env) -> None:
        self.inner.validate_for(env)

    @property
    def recurrent(self) -> bool:
        return self.inner.recurrent

    def initial_carry_in(self, env: Env) -> PyTree:
        return self.inner.initial_carry_in(env)

    def init(self, key: PRNGKeyArray, observation: PyTree, space: Space) -> dict[str, PyTree]:
        variables = self.inner.init(key, observation, space)
        return variables | {"params": with_actor(variables["params"], 0.5)}

    def step(
        self, variables: PyTree, carry: PyTree, observation: PyTree, space: Space
    ) -> tuple[PyTree, Output]:
        carry, output = self.inner.step(variables, carry, observation, space)
        return carry, self._rerouted(variables["params"], output)

    def unroll(
        self,
        variables: PyTree,
        carry: PyTree,
        observations: PyTree,
        first: Bool[Array, "time batch"],
        space: Space,
    ) -> Output:
        return self._rerouted(
            variables["params"], self.inner.unroll(variables, carry, observations, first, space)
        )

    def activations(
        self, variables: PyTree, carry: PyTree, observation: PyTree, space: Space
    ) -> dict[str, Array]:
        return self.inner.activations(variables, carry, observation, space)

    def _rerouted(self, params: PyTree, output: Any) -> Output:
        shape = output.distribution.route.logits.shape
        pinned = jnp.log(jnp.array([1 - self.exposure, self.exposure], jnp.float32))
        two = jnp.where(self.pinned > 0, pinned, params[PARAMETER])
        logits = (
            jnp.full(shape[-1], -jnp.inf, jnp.float32).at[jnp.array([self.preferred, self.avoided])].set(two)
        )
        return Output(
            output.distribution._replace(route=Categorical(jnp.broadcast_to(logits, shape))), output.value
        )


def with_actor(params: dict[str, PyTree], probability: float) -> dict[str, PyTree]:
    """The parameters, with the free actor at this probability of the avoided route."""
    return params | {PARAMETER: jnp.log(jnp.array([1 - probability, probability], jnp.float32))}


def actor_probability(params: dict[str, PyTree]) -> Float[Array, ""]:
    return Categorical(params[PARAMETER]).probs[1]
