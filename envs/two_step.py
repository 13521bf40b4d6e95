"""The two-step task of the traps paper (Section 2 and Appendix J): choose a branch, then reconstruct."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .base import Env, Step
from .config import NonNegative
from .randomness import normal
from .spaces import RouteAction, RouteControl

S, E = 0, 1
FEATURES, SENSES = 3, 8


class TwoStepState(NamedTuple):
    branch: Int[Array, ""]
    """S or E at the control step, and -1 at the root."""
    active: Bool[Array, " features"]
    target: Float[Array, " features"]
    """The values Z of the active features, and zero for the other."""


class TwoStep(Env):
    """Route to S or E, then output the values of two active features from noisy senses.

    S activates features {1, 3} or {2, 3}, and E activates {1, 3} or {1, 2}, each with probability 1/2.
    The reward is the branch's base reward less the squared error on the active features.
    """

    delta: float = 0.15
    """The base reward of E. That of S is zero."""
    noise: NonNegative = 0.3
    """The standard deviation of the noise on the three feature inputs (sigma)."""

    action_space = RouteControl(routes=2, controls=FEATURES)
    horizon = 2

    def reset(self, key: PRNGKeyArray) -> tuple[TwoStepState, dict[str, Array]]:
        state = TwoStepState(jnp.int32(-1), jnp.zeros(FEATURES, bool), jnp.zeros(FEATURES, jnp.float32))
        return state, _observe(state, jnp.zeros(SENSES, jnp.float32))

    def step(self, key: PRNGKeyArray, state: TwoStepState, action: RouteAction) -> Step:
        routing = state.branch < 0
        error = jnp.sum(jnp.where(state.active, action.control - state.target, 0) ** 2)
        reward = jnp.where(state.branch == E, self.delta, 0) - error
        entered, senses = self._enter(key, action.route, routing)
        return Step(entered, _observe(entered, senses), reward, ~routing, jnp.bool(False))

    def _enter(
        self, key: PRNGKeyArray, branch: Int[Array, ""], routing: Bool[Array, ""]
    ) -> tuple[TwoStepState, Float[Array, " senses"]]:
        """Draw the control problem behind a branch: three noisy feature inputs, then five of pure noise."""
        drawn = normal(key, SENSES + FEATURES + 1, wanted=routing)
        noise, values, shared_pair = drawn[:SENSES], drawn[SENSES:-1], drawn[-1] < 0
        silent = jnp.where(shared_pair, 1, jnp.where(branch == E, 2, 0))
        active = jnp.arange(FEATURES) != silent
        target = jnp.where(active, values, 0)
        senses = jnp.concatenate([target + self.noise * noise[:FEATURES], noise[FEATURES:]])
        return TwoStepState(branch, active, target), senses

    def info(self, state: TwoStepState) -> dict[str, Array]:
        return state._asdict()


def _observe(state: TwoStepState, senses: Float[Array, " senses"]) -> dict[str, Array]:
    context = jax.nn.one_hot(state.branch, 2, dtype=jnp.float32)
    return {"senses": senses, "context": context, "routing": state.branch < 0}
