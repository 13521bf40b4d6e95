"""The learner contract, and the random streams that every learner draws from."""

import enum
from typing import Any, Literal, NamedTuple, Self

import jax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs import Env
from scst_jax.envs.config import Config


class Average(NamedTuple):
    """A metric averaged over events, such as finished episodes, of which an update may have none."""

    total: Float[ArrayLike, ""]
    weight: Float[ArrayLike, ""]


Metrics = dict[str, Float[ArrayLike, ""] | Average]
Actions = Literal["sample", "mean", "greedy"]
"""Sample every action; sample discrete ones but take the mean of continuous ones; or take the mode."""


class Stream(enum.IntEnum):
    """One random stream per purpose, so that using one more or less shifts no other. Stored runs rely on
    these numbers."""

    NETWORK = 0
    STARTS = 1
    ENVIRONMENT = 2
    ACTIONS = 3
    MINIBATCHES = 4
    INTERVENTIONS = 5
    EVALUATION = 6
    MEASUREMENT = 7
    ROLLOUT = 8
    LEARNING = 9

    def key(self, seed_key: PRNGKeyArray, counter: Int[ArrayLike, ""] = 0) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(seed_key, int(self)), counter)


class Learner(Config):
    """One seed of a learning process, as pure functions over one pytree that holds all that changes."""

    @property
    def steps_per_update(self) -> int:
        """How many agent decisions one `update` takes."""
        raise NotImplementedError

    def init(self, key: PRNGKeyArray) -> Any:
        """The first state, from the seed's key."""
        raise NotImplementedError

    def update(self, state: Any, iteration: Int[Array, ""]) -> tuple[Any, Metrics]:
        """One update. A metric that is not finite marks the seed as failed.

        `iteration` counts updates and is the same for all seeds of a batch, so a `cond` on it stays a
        real branch under `vmap`.
        """
        raise NotImplementedError

    def evaluate(self, state: Any, key: PRNGKeyArray) -> dict[str, Float[Array, ""]]:
        """Named scores, which join the run's metrics. It cannot change the state."""
        raise NotImplementedError

    def adopt(self, state: Any, iteration: Int[Array, ""], parent: Self) -> Any:
        """Take over the state of `parent`, whose config may differ, at the start of a fork."""
        return state


class Agent(Learner):
    """A learner that acts in an environment, so that it can be evaluated and recorded."""

    env: Env

    def initial_carry(self) -> PyTree:
        """The policy's memory at the start of one episode."""
        return ()

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> PyTree:
        """The randomness of a batch of decisions, drawn ahead of the step loop."""
        return jax.random.split(key, shape)

    def act(
        self, state: Any, carry: PyTree, observation: PyTree, noise: PyTree, actions: Actions = "sample"
    ) -> tuple[PyTree, PyTree]:
        """The next carry and the action, for a batch of raw observations."""
        raise NotImplementedError

    def activations(self, state: Any, carry: PyTree, observation: PyTree) -> dict[str, Array]:
        """The output of every named layer, for a batch of raw observations."""
        raise NotImplementedError
