"""Tell the author of an environment what is wrong with it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from .base import Env, Step
from .batch import AutoReset
from .config import ConfigError, validate
from .registry import as_env
from .spaces import Box, Discrete, RouteAction, RouteControl, Space


def check(env: Any, *, steps: int = 256) -> None:
    """Raise `ConfigError` naming what breaks the contract: in the shapes, or in `steps` of random play."""
    env = as_env(env)
    validate(env)
    check_shapes(env)
    name = type(env).__name__
    # Two separate traces: hidden state or NumPy randomness is baked into each one differently.
    first, second = (jax.jit(lambda key: _play(env, key, steps))(jax.random.key(0)) for _ in range(2))
    for (path, a), b in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True):
        part = jax.tree_util.keystr(path, simple=True, separator=".")
        finite = np.isfinite(a).reshape(steps, -1).all(axis=1)
        if not finite.all():
            raise ConfigError(f"{name}'s {part} is not finite at step {finite.argmin()} of random play.")
        if not np.array_equal(a, b):
            raise ConfigError(
                f"{name} gave two different values of {part} from one key. "
                "Draw all randomness from `key` with jax.random, and keep all that changes in the state."
            )


def check_shapes(env: Env) -> None:
    """The part of `check` that compiles nothing. Learners run it before they train."""
    name = type(env).__name__
    try:
        space = env.action_space
        if not isinstance(space, Space):
            raise ConfigError(
                f"{name}.action_space is {space!r}, but must be envs.Discrete, envs.Box or envs.RouteControl."
            )
        key = jax.eval_shape(jax.random.key, 0)
        state, observation = _unpack(
            f"{name}.reset", jax.eval_shape(type(env).reset, env, key), Step._fields[:2]
        )
        result = jax.eval_shape(
            lambda env, key, state: env.step(key, state, space.example()), env, key, state
        )
        step = Step(*_unpack(f"{name}.step", result, Step._fields))
    except NotImplementedError as error:
        raise ConfigError(str(error)) from None
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ConfigError(
            f"{name} needs the concrete value of an array, so it cannot be compiled. Use jnp.where for `if`, "
            f"jax.numpy for numpy, and int fields for sizes. JAX said: {error}"
        ) from error
    _require_alike(name, "state", state, step.state)
    _require_alike(name, "observation", observation, step.observation)
    for field in ("reward", "terminated", "truncated"):
        value = getattr(step, field)
        if getattr(value, "shape", None) != ():
            raise ConfigError(f"{name}.step returns {field} as {value}, but it must be a scalar.")
        if field != "reward" and value.dtype != bool:
            raise ConfigError(f"{name}.step returns {field} as {value.dtype}, but it must be a boolean.")
    if isinstance(space, RouteControl) and not (isinstance(observation, dict) and "routing" in observation):
        raise ConfigError(f"{name} has RouteControl actions, so its observation needs a boolean 'routing'.")


def _unpack(method: str, result: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != len(names):
        count = len(result) if isinstance(result, tuple) else 1
        raise ConfigError(f"{method} returns {count} value(s), but must return ({', '.join(names)}).")
    return result


def _require_alike(name: str, part: str, reset: PyTree, stepped: PyTree) -> None:
    structures: list[Any] = [jax.tree.structure(reset), jax.tree.structure(stepped)]
    if structures[0] != structures[1]:
        raise ConfigError(
            f"{name}'s {part} is {structures[0]} from reset but {structures[1]} from step. "
            "Both return the state first, then the observation."
        )
    for (path, a), b in zip(jax.tree.leaves_with_path(reset), jax.tree.leaves(stepped), strict=True):
        # A stepped state is cast to the dtype that reset gave it, which must not lose its kind.
        if a.shape != b.shape or (a.dtype != b.dtype and not np.can_cast(b.dtype, a.dtype, "same_kind")):
            raise ConfigError(
                f"{name}'s {part}{jax.tree_util.keystr(path)} is {a.dtype}{list(a.shape)} from reset "
                f"but {b.dtype}{list(b.shape)} from step."
            )


def random_actions(space: Space, key: PRNGKeyArray, shape: tuple[int, ...]) -> PyTree:
    """Uniform actions; standard normal along a coordinate that lacks a bound."""
    if isinstance(space, Discrete):
        return jax.random.randint(key, shape, 0, space.size, jnp.int32)
    first, second = jax.random.split(key)
    if isinstance(space, RouteControl):
        route = random_actions(Discrete(space.routes), first, shape)
        return RouteAction(route, random_actions(Box(space.controls), second, shape))
    low, high = np.array([space.low, space.high], np.float32)
    uniform = jax.random.uniform(first, (*shape, space.size), jnp.float32, low, high)
    normal = jax.random.normal(second, (*shape, space.size), jnp.float32)
    return jnp.where(np.isfinite(high - low), uniform, space.clip(normal))


def _play(env: Env, key: PRNGKeyArray, steps: int) -> dict[str, PyTree]:
    envs = AutoReset(env, 8)
    start_key, draw_key, action_key = jax.random.split(key, 3)

    def advance(episodes: Any, inputs: Any) -> tuple[Any, dict[str, PyTree]]:
        episodes, _, step = envs.step(episodes, *inputs)
        info = jax.vmap(env.info)(step.state)
        return episodes, {"observation": step.observation, "reward": step.reward, "info": info}

    actions = random_actions(env.action_space, action_key, (steps, envs.size))
    return jax.lax.scan(advance, envs.reset(start_key), (actions, envs.draw(draw_key, steps)))[1]
