"""Recognising a user's object when it is built again, in another process, without storing or running it."""

import enum
import functools
import hashlib
import inspect
import itertools
import numbers
import sysconfig
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import jax
import numpy as np

DEPTH, MOST_PARTS = 10, 100_000
INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))


def fingerprint(value: Any) -> str:
    """A digest of the values that an object holds: its attributes, or a function's closure and defaults.

    For the user's own functions it also covers the constants and globals that they mention. A library's code
    is left out, and so is all bytecode, so that an upgrade seldom changes it.
    """
    text = "\0".join(itertools.islice(_parts(value, DEPTH), MOST_PARTS))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _parts(value: Any, depth: int) -> Iterator[str]:
    if value is None or isinstance(value, numbers.Number | str | bytes | enum.Enum):
        yield str(value)
    elif isinstance(value, np.ndarray | jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        yield f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
    else:
        yield str(getattr(value, "__name__", type(value).__name__))
        for item in _contents(value) if depth else ():
            yield from _parts(item, depth - 1)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [*value.items()]
    if isinstance(value, tuple | list):
        return [*value]
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        seen = inspect.getclosurevars(value)
        held = [*seen.nonlocals.values(), value.__defaults__, value.__kwdefaults__]
        if value.__code__.co_filename.startswith(INSTALLED):
            return held
        mentioned = [item for item in _mentioned(value.__code__) if item != value.__doc__]
        return [*held, *mentioned, *(value.__globals__.get(name) for name in mentioned)]
    if inspect.isclass(value) or inspect.ismodule(value):
        return []
    return [value.__wrapped__] if hasattr(value, "__wrapped__") else [*getattr(value, "__dict__", {}).items()]


def _mentioned(code: CodeType) -> Iterator[Any]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _mentioned(constant) if isinstance(constant, CodeType) else [constant]
