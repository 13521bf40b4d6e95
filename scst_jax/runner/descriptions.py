"""Configs as JSON and back. Only our own classes are rebuilt: a stored run never imports or runs anything.

Anything else is recorded as `external`, by name and fingerprint, and must be supplied again to train.
"""

import enum
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from scst_jax import envs
from scst_jax.envs.config import Config, ConfigError, fields, parts

from .fingerprints import fingerprint

LARGEST_INLINE_ARRAY = 256
_SPACES = (envs.Discrete, envs.Box, envs.RouteControl)
_FLAX_PLUMBING = ("parent", "name")


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("scst_jax.")


def _our_classes(base: type[Config] = Config) -> dict[str, type]:
    found: dict[str, type] = {space.__name__: space for space in _SPACES}
    for cls in filter(_is_ours, base.__subclasses__()):
        found |= {cls.__name__: cls} | _our_classes(cls)
    return found


def describe(value: Any) -> Any:
    """Plain JSON data that identifies `value`."""
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        array = np.asarray(value)
        if array.ndim == 0:
            return array.item()
        if array.size <= LARGEST_INLINE_ARRAY:
            return {"array": array.tolist(), "dtype": array.dtype.name}
        return {"external": f"{array.dtype}{list(array.shape)}", "fingerprint": fingerprint(array)}
    if (value is None or isinstance(value, str | numbers.Real)) and not isinstance(value, enum.Enum):
        return value
    if isinstance(value, (Config, *_SPACES)):
        kind = "type" if _is_ours(type(value)) else "external"
        return {
            kind: type(value).__name__,
            "fields": {name: describe(x) for name, x in fields(value).items()},
        }
    if type(value) in (tuple, list):
        return [describe(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: describe(item) for key, item in value.items()}}
    name = getattr(value, "__name__", type(value).__name__)
    if isinstance(value, nn.Module):
        settings = {key: describe(item) for key, item in fields(value).items() if key not in _FLAX_PLUMBING}
        return {"external": name, "settings": settings}
    return {"external": name, "fingerprint": fingerprint(value)}


def holds_external(description: Any) -> bool:
    """Whether it has a part of the user's own, which must be supplied again."""
    if isinstance(description, dict):
        return "external" in description or holds_external(list(description.values()))
    return isinstance(description, list) and any(map(holds_external, description))


class Missing(ConfigError):
    """A description holds an external object that was not supplied."""


def rebuild(description: Any, twin: Any = None, spares: Any = (), path: str = "learner") -> Any:
    """The described value. An external part comes from the same place in `twin`, or else from `spares`."""
    if isinstance(description, list):
        items = parts(twin)
        return tuple(rebuild(x, items.get(str(i)), spares, f"{path}.{i}") for i, x in enumerate(description))
    if not isinstance(description, dict):
        return description
    if "array" in description:
        return np.array(description["array"], description["dtype"])
    if "external" in description:
        twin = twin if _matches(description, twin) else _find(description, spares, path)
        if "fields" not in description:
            return twin
    elif twin is None and "type" in description:
        # A guess at where its parts are. Searching for each would hash every array of a model many times.
        twin = next((each for each in _reachable(spares) if type(each).__name__ == description["type"]), None)
    items = {
        name: rebuild(item, parts(twin).get(name), spares, f"{path}.{name}")
        for name, item in description["fields" if "fields" in description else "dict"].items()
    }
    if "dict" in description:
        return items
    cls = type(twin) if "external" in description else _our_classes().get(description["type"])
    if cls is None:
        raise Missing(f"{path} is a {description['type']}, which this version of scst-jax does not have.")
    return cls(**items)


def _matches(description: dict[str, Any], value: Any) -> bool:
    if "fields" in description:
        return isinstance(value, Config) and type(value).__name__ == description["external"]
    return bool(describe(value) == description)


def _reachable(value: Any) -> Iterator[Any]:
    yield value
    for item in value if isinstance(value, list) else parts(value).values():
        yield from _reachable(item)


def _find(description: dict[str, Any], spares: Any, path: str) -> Any:
    matches = [value for value in _reachable(spares) if _matches(description, value)]
    if len(set(map(type, matches))) == 1:
        return matches[0]
    raise Missing(
        f"{path} is your own {description['external']}, which a stored run holds by name alone. "
        "From Python, pass the run's learner again as `learner=`, and what only its sweep or arms hold in "
        "`external=`."
        + (" Several of the objects given have that name; give them names of their own." if matches else "")
    )


def differences(stored: Any, given: Any, path: str) -> Iterator[str]:
    """Where two descriptions disagree. A field that the stored one lacks is newer than the run."""
    if isinstance(stored, dict) and isinstance(given, dict) and "fields" in stored and "fields" in given:
        if stored.get("type", stored.get("external")) == given.get("type", given.get("external")):
            for name, item in stored["fields"].items():
                yield from differences(item, given["fields"].get(name), f"{path}.{name}")
            return
    elif isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given):
        for index, pair in enumerate(zip(stored, given, strict=True)):
            yield from differences(*pair, f"{path}.{index}")
        return
    if stored != given:
        yield f"{path} was {stored!r} but is now {given!r}"
