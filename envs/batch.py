"""Many copies of an environment side by side, and the one place where episodes restart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .base import Env, Step
from .config import Config, Count

# Starts up to this size are drawn for a whole rollout at once, which keeps random number generation out
# of the step loop. Larger ones are drawn only at steps where an episode ends.
SMALL_START_BYTES = 256

Start = tuple[PyTree, PyTree]
"""A state and its observation."""


def where(mask: Bool[Array, "*batch"], chosen: PyTree, other: PyTree) -> PyTree:
    """`jnp.where` over the leading axes of two pytrees."""
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(mask, range(mask.ndim, jnp.ndim(b))), a, b), chosen, other
    )


def merge_leading(tree: PyTree) -> PyTree:
    """Turn (time, batch, ...) into (time * batch, ...)."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


def repeat(tree: PyTree, size: int) -> PyTree:
    """A batch of `size` copies."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *jnp.shape(x))), tree)


def nbytes(tree: PyTree) -> int:
    """The size of a pytree of arrays or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@custom_vmap
def anywhere(flags: Bool[Array, "*batch"]) -> Bool[Array, ""]:
    """`any`, over every vmapped seed too. A `cond` on one seed's own flag would run both branches."""
    return flags.any()


anywhere.def_vmap(lambda _, __, flags: (anywhere(flags), False))


def _strong(value: Any, dtype: Any = None) -> Array:
    """Drop the weak type, which would make a stepped state compile again."""
    value = jnp.asarray(value)
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value
    return jax.lax.convert_element_type(value, dtype or value.dtype)


def _observed(observation: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x: _strong(x, np.float32 if jnp.result_type(x) == np.float64 else None), observation
    )


def reset_all(reset: Callable[[PRNGKeyArray], Start], keys: PRNGKeyArray) -> Start:
    """One start for each key."""
    state, observation = jax.vmap(reset)(keys)
    return jax.tree.map(_strong, state), _observed(observation)


def step_all(env: Env, keys: PRNGKeyArray, state: PyTree, action: PyTree) -> Step:
    """Step a batch without restarting it. Actions are clipped to the space for the environment alone."""
    step = Step(*jax.vmap(env.step)(keys, state, env.action_space.clip(action)))
    return Step(
        jax.tree.map(lambda new, old: _strong(new, old.dtype), step.state, state),
        _observed(step.observation),
        _strong(step.reward, np.float32),
        _strong(step.terminated, bool),
        _strong(step.truncated, bool),
    )


class Episodes(NamedTuple):
    """The episodes in progress."""

    state: PyTree
    observation: PyTree
    total_reward: Float[Array, " envs"]
    length: Int[Array, " envs"]


class Draws(NamedTuple):
    """The randomness of one step of every copy."""

    step_keys: PRNGKeyArray
    reset_keys: PRNGKeyArray
    starts: Start | None


class AutoReset(Config):
    """`size` copies of `env`, each of which begins a fresh episode as soon as one ends."""

    env: Env
    size: Count
    starts: Callable[[PRNGKeyArray], Start] | None = None
    """Replaces the environment's own starts. It maps one key for each copy to their starts."""

    def _starts(self, keys: PRNGKeyArray) -> Start:
        return reset_all(self.env.reset, keys) if self.starts is None else self.starts(keys)

    def reset(self, key: PRNGKeyArray) -> Episodes:
        state, observation = self._starts(jax.random.split(key, self.size))
        return Episodes(
            state, observation, jnp.zeros(self.size, jnp.float32), jnp.zeros(self.size, jnp.int32)
        )

    def draw(self, key: PRNGKeyArray, steps: int) -> Draws:
        """Randomness for `steps` steps, stacked on a leading axis to be scanned over."""
        step_keys, reset_keys = (jax.random.split(k, (steps, self.size)) for k in jax.random.split(key))
        small = nbytes(jax.eval_shape(self.env.reset, key)) <= SMALL_START_BYTES
        starts = jax.vmap(self._starts)(reset_keys) if small else None
        return Draws(step_keys, reset_keys, starts)

    def step(self, episodes: Episodes, action: PyTree, draws: Draws) -> tuple[Episodes, Episodes, Step]:
        """Returns the episodes to go on from, the episodes before any restart, and the true step."""
        step = step_all(self.env, draws.step_keys, episodes.state, action)
        done = step.terminated | step.truncated
        stepped = Episodes(
            step.state, step.observation, episodes.total_reward + step.reward, episodes.length + 1
        )

        def restart() -> Episodes:
            state, observation = draws.starts or self._starts(draws.reset_keys)
            fresh = Episodes(state, observation, jnp.float32(0), jnp.int32(0))
            return where(done, fresh, stepped)

        return (
            restart() if draws.starts else jax.lax.cond(anywhere(done), restart, lambda: stepped),
            stepped,
            step,
        )
