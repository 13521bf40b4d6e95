"""The traps paper's two-step tasks (Section 2, Appendices J and O): choose a branch, then reconstruct."""

from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .base import Env, Step
from .config import ConfigError, NonNegative, Range
from .features import ROOT, E, Features, Problem, three_features
from .spaces import RouteAction, RouteControl


class BranchTask(Env):
    """Route to S or E, then output the values of the active features.

    The reward is the branch's base reward less the squared error on the active features.
    """

    horizon = 2

    @property
    def senses(self) -> Features:
        raise NotImplementedError

    @property
    def bonus(self) -> float:
        """The base reward of E. That of S is zero."""
        raise NotImplementedError

    @property
    def action_space(self) -> RouteControl:
        return RouteControl(routes=2, controls=self.senses.size)

    def reset(self, key: PRNGKeyArray) -> tuple[Problem, dict[str, Array]]:
        state, senses = self.senses.blank()
        return state, self.observe(state, senses)

    def step(self, key: PRNGKeyArray, state: Problem, action: RouteAction) -> Step:
        routing = state.branch == ROOT
        reward = jnp.where(state.branch == E, self.bonus, 0) - state.error(action.control)
        entered, senses = self.senses.pose(key, action.route, wanted=routing)
        return Step(entered, self.observe(entered, senses), reward, ~routing, jnp.bool(False))

    def observe(self, state: Problem, senses: Float[Array, " senses"]) -> dict[str, Array]:
        context = jax.nn.one_hot(state.branch, 2, dtype=jnp.float32)
        return {"senses": senses, "context": context, "routing": state.branch == ROOT}

    def info(self, state: Problem) -> dict[str, Array]:
        return state._asdict()


class TwoStep(BranchTask):
    """Three features. S activates {1, 3} or {2, 3}, and E activates {1, 3} or {1, 2}."""

    delta: float = 0.15
    """The base reward of E."""
    noise: NonNegative = 0.3
    """The standard deviation of the noise on the feature inputs (sigma)."""

    @property
    def senses(self) -> Features:
        return three_features(self.noise)

    @property
    def bonus(self) -> float:
        return self.delta


class Matching(BranchTask):
    """Features on a cycle. S activates any pair but {1, 2}, {3, 4}, ..., and E any but {2, 3}, ..., {n, 1}.

    Every feature is equally frequent on both branches, so the branches differ only in co-activation.
    """

    features: Annotated[int, Range(4, 4_096)] = 16
    delta: float | None = None
    """The base reward of E. The default is 1 / (features - 2)."""
    noise: NonNegative = 0.3

    def validate(self) -> None:
        if self.features % 2:
            raise ConfigError(f"env.features is {self.features}, but a perfect matching needs an even count.")

    @property
    def senses(self) -> Features:
        return Features(self.features, self.features // 2, self.noise, self._pair, draws=2)

    @property
    def bonus(self) -> float:
        return 1 / (self.features - 2) if self.delta is None else self.delta

    def _pair(self, branch: Int[Array, ""], draws: Float[Array, " 2"]) -> Bool[Array, " features"]:
        count = self.features
        choices = jnp.array([count, count - 2], jnp.int32)
        first, skip = jnp.minimum((jax.scipy.special.ndtr(draws) * choices).astype(jnp.int32), choices - 1)
        second = first // 2 * 2 + 2 + skip  # Any feature past the first one's own couple.
        places = jnp.arange(count)  # E's couples are S's, turned by one place.
        return (places == (first + branch) % count) | (places == (second + branch) % count)
