"""Access to training states that the agent would rarely reach by itself."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from scst_jax.envs import Env
from scst_jax.envs.batch import Start, reset_all, where
from scst_jax.envs.config import ConfigError, Fraction, unknown

from .interventions import Intervention

PREFIX = "reset_"
COIN = 0x5EED_C014
"""Folded into a start's key. An environment that splits that key gets only the first few numbers."""


class StartMixture(Intervention):
    """Begin a share of the training episodes elsewhere. Evaluation keeps the native starts."""

    source: str | Callable[[Env, PRNGKeyArray], Start]
    """`"NAME"` for the environment's method `reset_NAME(key)`, or your own `function(env, key)`.
    It gets the key that `reset` would have."""
    share: Fraction = 0.5
    per: Literal["episode", "environment"] = "episode"
    """Toss a coin for each episode, or set aside this share of the parallel environments."""

    def validate_for(self, env: Env) -> None:
        known = [name.removeprefix(PREFIX) for name in dir(env) if name.startswith(PREFIX)]
        if isinstance(self.source, str) and self.source not in known:
            raise unknown(f"start of {type(env).__name__}", self.source, known)

    def starts(self, starts: Start, env: Env, keys: PRNGKeyArray) -> Start:
        source = self.source
        reset = getattr(env, PREFIX + source) if isinstance(source, str) else functools.partial(source, env)
        if self.per == "episode":
            coins = jax.vmap(
                lambda key: jax.random.uniform(jax.random.fold_in(key, COIN), dtype=jnp.float32)
            )(keys)
        elif len(keys) == 1:
            raise ConfigError('StartMixture with per="environment" needs num_envs of 2 or more to share out.')
        else:
            coins = (jnp.arange(len(keys)) + 0.5) / len(keys)
        others = jax.tree.map(lambda x, like: x.astype(like.dtype), reset_all(reset, keys), starts)
        return where(coins < self.share, others, starts)
