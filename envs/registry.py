"""Environments by name."""

import functools
from collections.abc import Callable
from typing import Any

from .base import Env
from .brax_adapter import BRAX_NAMES, make_brax
from .chaser import Chaser
from .config import ConfigError, override, unknown, validate
from .craftax_adapter import Craftax
from .dmc import DMC_TASKS
from .doorkey import DoorKey
from .gymnax_adapter import from_gymnax, gymnax_names, make_gymnax
from .sequential import Sequential
from .two_step import Matching, TwoStep

NATIVE: dict[str, type[Env]] = {
    "two-step": TwoStep,
    "matching": Matching,
    "sequential": Sequential,
    "doorkey": DoorKey,
    "chaser": Chaser,
}
EXTRAS: dict[str, Callable[[], Env]] = {
    **DMC_TASKS,
    "craftax/classic-pixels": Craftax,
    "craftax/classic-symbolic": functools.partial(Craftax, "symbolic"),
}
"""These are validated as they are made, so that a missing extra shows at once."""


def make(name: str, **settings: Any) -> Env:
    """An environment by name: `make("two-step", delta=0.3)` or `make("gymnax/CartPole-v1", gravity=5.0)`."""
    if name in NATIVE:
        return override(NATIVE[name](), settings)
    if name in EXTRAS:
        env = override(EXTRAS[name](), settings)
        validate(env)
        return env
    if name in BRAX_NAMES:
        return make_brax(name.removeprefix("brax/"), **settings)
    if name in gymnax_names():
        return make_gymnax(name.removeprefix("gymnax/"), **settings)
    raise unknown("environment", name, [*NATIVE, *EXTRAS, *BRAX_NAMES, *gymnax_names()])


def as_env(env: Any) -> Env:
    """Accept one of our environments, a name, a gymnax instance, or the pair that `gymnax.make` returns."""
    if isinstance(env, Env):
        return env
    if isinstance(env, str):
        return make(env)
    arguments = env if isinstance(env, tuple) else (env,)
    if hasattr(arguments[0], "default_params") and not isinstance(arguments[0], type):
        return from_gymnax(*arguments)
    raise ConfigError(
        f"env is {env!r}, but must be an instance of an envs.Env subclass, a gymnax environment or a name."
    )
