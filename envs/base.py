"""The environment contract."""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from .config import Config
from .spaces import Space


class Step(NamedTuple):
    """What `Env.step` returns. A plain tuple in this order is as good, and so are Python scalars."""

    state: PyTree
    observation: PyTree
    """The true next observation, even when the episode has just ended."""
    reward: Float[Array, ""]
    terminated: Bool[Array, ""]
    """The episode reached a state with no future value."""
    truncated: Bool[Array, ""]
    """The episode was cut short, so learners bootstrap from `observation`."""


class Env(Config):
    """One pure, unbatched environment. It never resets itself: `AutoReset` does that."""

    @property
    def action_space(self) -> Space:
        """A `Discrete`, `Box` or `RouteControl`. A class attribute will do."""
        raise NotImplementedError(f"{type(self).__name__} must define action_space.")

    @property
    def horizon(self) -> int:
        """The step at which evaluation gives up on an episode that has not ended."""
        return 10_000

    @property
    def can_terminate(self) -> bool:
        """False if only a time limit ends episodes, which spares a world model from predicting their end."""
        return True

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        """Start an episode: returns the state and its observation, each any pytree of arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define reset(key).")

    def step(self, key: PRNGKeyArray, state: Any, action: Any) -> Step:
        """Returns the next state, its observation, the reward, `terminated` and `truncated`."""
        raise NotImplementedError(f"{type(self).__name__} must define step(key, state, action).")

    def info(self, state: Any) -> dict[str, Array]:
        """Labels of a state for analyses and interventions. They never reach the agent's network."""
        return {}
