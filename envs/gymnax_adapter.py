"""gymnax environments under our contract."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from .base import Env, Step
from .config import ConfigError, fields, unknown
from .spaces import Box, Discrete, Space


class Gymnax(Env):
    """A gymnax environment. Its parameters are coefficients, reached as `"env.params.gravity"`."""

    source: Any
    """A registered name, or an instance."""
    params: dict[str, Array]
    options: tuple[tuple[str, Any], ...] = ()
    """Arguments of a registered environment's constructor."""
    action_space: Space = Discrete(1)
    horizon: int = 10_000

    @property
    def _env(self) -> Any:
        return _registered(self.source, self.options) if isinstance(self.source, str) else self.source

    @property
    def _params(self) -> Any:
        return dataclasses.replace(self._env.default_params, **self.params)

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        observation, state = self._env.reset(key, self._params)
        return state, observation

    def step(self, key: PRNGKeyArray, state: PyTree, action: Array) -> Step:
        from gymnax.environments.environment import Environment

        env, params = self._env, self._params
        action = action.reshape(getattr(env.action_space(env.default_params), "shape", ()))
        if type(env).step is Environment.step:
            observation, state, reward, terminated, _ = env.step_env(key, state, action, params)
            truncated = env.is_truncated(state, params)
        else:
            # A wrapper's logic lives in `step`, which also draws a start that we have no use for.
            _, state, reward, terminated, truncated, info = env.step(key, state, action, params)
            observation = info["final_observation"]
        return Step(state, observation, *(jnp.reshape(x, ()) for x in (reward, terminated, truncated)))

    def __post_init__(self) -> None:
        """The action bounds and the time limit follow the parameters, whenever those are known."""
        super().__post_init__()
        known = fields(self._env.default_params)
        for name, value in self.params.items():
            if name not in known:
                raise unknown("env.params field", name, known)
            if isinstance(value, str) or (isinstance(value, float) and np.isnan(value)):
                raise ConfigError(f"env.params.{name} is {value!r}, but must be a number.")
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self.params)):
            object.__setattr__(self, "action_space", _space(self._env, self._params))
            object.__setattr__(self, "horizon", max(self.horizon, int(self.params["max_steps_in_episode"])))


def _space(env: Any, params: Any) -> Space:
    from gymnax.environments import spaces

    with jax.ensure_compile_time_eval():
        theirs = env.action_space(params)
    if isinstance(theirs, spaces.Discrete):
        return Discrete(int(theirs.n))
    if isinstance(theirs, spaces.Box):
        low, high = (np.broadcast_to(bound, theirs.shape).ravel() for bound in (theirs.low, theirs.high))
        return Box(low.size, tuple(low), tuple(high))
    raise ConfigError(f"{env.name} has a {type(theirs).__name__} action space; use Discrete or Box.")


def gymnax_names() -> list[str]:
    import gymnax

    return [f"gymnax/{name}" for name in gymnax.registered_envs]


@functools.cache
def _registered(name: str, options: tuple[tuple[str, Any], ...]) -> Any:
    import gymnax

    try:
        return gymnax.make(name, **dict(options))[0]
    except TypeError:
        known = fields(gymnax.make(name)[1])
        raise unknown(f"option of gymnax/{name}", ", ".join(dict(options)), known) from None


def from_gymnax(env: Any, params: Any = None) -> Gymnax:
    """Adapt a gymnax instance, wrapped or not, with its default parameters unless others are given."""
    return Gymnax(env, fields(env.default_params if params is None else params))


def make_gymnax(name: str, **settings: Any) -> Gymnax:
    """A registered environment. Each setting is one of its parameters or an argument of its constructor."""
    known = fields(_registered(name, ()).default_params)
    options = tuple(sorted((key, value) for key, value in settings.items() if key not in known))
    params = fields(_registered(name, options).default_params)
    return Gymnax(name, params | {key: settings[key] for key in settings.keys() & known}, options)
