"""What PPO keeps, collects and learns from."""

from typing import NamedTuple

import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs.batch import Episodes

from .normalizer import Normalizer


class PPOState(NamedTuple):
    """All that one seed of PPO keeps between updates."""

    params: PyTree
    constants: dict[str, PyTree]
    """The network's other flax collections, such as a projector's basis."""
    optimizer: optax.OptState
    normalizer: Normalizer | None
    episodes: Episodes
    carry: PyTree
    slots: tuple[PyTree, ...]
    """One for each intervention."""
    key: PRNGKeyArray
    """The seed's key. It never changes: each stream is derived from it and the iteration."""
    iteration: Int[Array, ""]
    """The latest update, which tells evaluation what interventions are on."""

    def variables(self, params: PyTree) -> dict[str, PyTree]:
        return {"params": params, **self.constants}

    def normalized(self, observation: PyTree) -> PyTree:
        return observation if self.normalizer is None else self.normalizer(observation)


class Trajectory(NamedTuple):
    observation: PyTree
    """As the network saw it, after any normalisation."""
    info: dict[str, Array]
    first: Bool[Array, "time envs"]
    action: PyTree
    log_prob: Float[Array, "time envs"]
    value: Float[Array, "time envs"]
    reward: Float[Array, "time envs"]
    terminated: Bool[Array, "time envs"]
    truncated: Bool[Array, "time envs"]
    next_value: Float[Array, "time envs"]
    """The value of the true next observation, wherever the step did not terminate."""
    carry: PyTree
    """The policy's memory at the start of each window."""


class Minibatch(NamedTuple):
    trajectory: Trajectory
    advantage: Float[Array, "time windows"]
    target: Float[Array, "time windows"]
    key: PRNGKeyArray
