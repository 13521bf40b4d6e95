"""Episodes of a chaser and an explorer, with both networks' activity, as NumPy arrays."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from scst_jax import analysis
from scst_jax.agents import PairPPO, PPOState
from scst_jax.agents.pair import MATCHES, Turn, seated
from scst_jax.envs.batch import where
from scst_jax.envs.chaser import ROLES

EVALUATION_SEED = 2**31 - 1
"""Far from any training seed."""


class Players(NamedTuple):
    pair: PairPPO
    state: PPOState
    forgetful: bool = False
    """Whether memory is cleared before every step. For the RNN, that is W_rec = 0."""
    seed: int = 0

    @property
    def key(self) -> PRNGKeyArray:
        """A seed's conditions meet the same starts and action noise, and other seeds meet others."""
        return jax.random.fold_in(jax.random.key(EVALUATION_SEED), self.seed)


class Recording(NamedTuple):
    """Activity at step t belongs to the state before it, and is paired with the events about to happen."""

    observation: PyTree
    features: Float[np.ndarray, "episodes time agents units"]
    action: Int[np.ndarray, "episodes time agents"]
    before: dict[str, np.ndarray]
    """The arena's `info` before each step."""
    after: dict[str, np.ndarray]
    keep_degenerate: bool = False

    @property
    def valid(self) -> Bool[np.ndarray, " episodes"]:
        return ~analysis.degenerate_episodes(np.stack([self.after[f"{role}_stuck"] for role in ROLES], -1))

    @property
    def kept(self) -> Bool[np.ndarray, " episodes"]:
        """The episodes that the analyses use."""
        return self.valid | self.keep_degenerate

    @property
    def vision(self) -> float:
        """The share of all states, first and last included, with the agents within each other's field."""
        return float(np.column_stack([self.before["in_vision"][:, 0], self.after["in_vision"]]).mean())


def record(players: Players, episodes: int, steps: int, keep_degenerate: bool = False) -> Recording:
    pair = players.pair.replace(**{"env.length": steps})
    arrays = jax.device_get(_record(pair, players.state, players.forgetful, players.key, episodes))
    return Recording(*arrays)._replace(keep_degenerate=keep_degenerate)


@jax.jit(static_argnums=4)
def _record(pair: PairPPO, state: PPOState, forgetful: Array, key: PRNGKeyArray, episodes: int) -> PyTree:
    def keep(turn: Turn) -> PyTree:
        own = turn.observation, pair.layers(state, turn.carry, turn.observation)["features"], turn.action
        return *_swap(own), *map(jax.vmap(pair.env.info), (turn.before, turn.after))

    return _swap(pair.play(state, key, episodes, keep, forgetful=forgetful))


def replay(players: Players, observation: PyTree) -> Float[np.ndarray, "episodes time agents units"]:
    """The activity of networks that watch recorded observations, and do not act."""
    pair, state, forgetful, _ = players
    steps = jax.tree.leaves(observation)[0].shape[1]
    return np.asarray(_replay(pair.replace(**{"env.length": steps}), state, forgetful, observation))


@jax.jit
def _replay(pair: PairPPO, state: PPOState, forgetful: Array, observation: PyTree) -> Array:
    blank = pair.blank(len(jax.tree.leaves(observation)[0]))

    def advance(carry: PyTree, seen: PyTree) -> tuple[PyTree, Array]:
        features = pair.layers(state, carry, _swap(seen))["features"]
        carry, _ = jax.vmap(pair.policy)(state, _swap(seen), carry)
        return where(forgetful, blank, carry), _swap(features)

    return _swap(jax.lax.scan(advance, blank, _swap(observation))[1])


def _swap(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def behavior(players: Players, match: str) -> dict[str, float]:
    """`PairPPO.behavior` in one of `MATCHES`."""
    pair, state, forgetful, _ = players
    return jax.tree.map(float, _behavior(pair, state, forgetful, players.key, np.array(MATCHES[match])))


@jax.jit
def _behavior(
    pair: PairPPO, state: PPOState, forgetful: Array, key: PRNGKeyArray, random: Array
) -> dict[str, Array]:
    return pair.behavior(state, key, random, forgetful)


def action_weights(players: Players) -> Float[np.ndarray, "units actions"]:
    """Of the chaser."""
    return np.asarray(seated(players.state, "chaser").params["heads"]["logits"]["kernel"])


def without(players: Players, subspace: analysis.Subspace) -> Players:
    """The same pair, but the chaser's action head reads activity with the subspace removed.

    Removal is affine, so it is folded into the head. The memory and the explorer are untouched.
    """
    params = jax.tree.map(np.array, players.state.params)
    head, units = params["heads"]["logits"], len(subspace.mean)
    images = np.asarray(analysis.remove_subspace(jnp.eye(units + 1, units), _square(subspace)))
    head["bias"][0] += images[-1] @ head["kernel"][0]
    head["kernel"][0] = (images[:-1] - images[-1]) @ head["kernel"][0]
    return players._replace(state=players.state._replace(params=params))


def _square(subspace: analysis.Subspace) -> analysis.Subspace:
    """Padded, so that every subspace compiles as one."""
    units, dims = subspace.basis.shape
    return subspace._replace(basis=np.pad(subspace.basis, ((0, 0), (0, units - dims))))
