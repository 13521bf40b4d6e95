"""Frozen, typed configs that are pytrees: coefficients are leaves, sizes and choices are static."""

import dataclasses
import difflib
import functools
import math
import numbers
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, dataclass_transform

import jax
import jaxtyping
import numpy as np


class ConfigError(ValueError):
    """Bad input, found on the host before anything compiles."""


class Range(NamedTuple):
    """The closed interval that a numeric field must lie in."""

    low: float = -math.inf
    high: float = math.inf


Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Config:
    """Base of environments, policies, learners and interventions.

    Subclasses are frozen dataclasses. A field annotated as a float or an array is a coefficient: a pytree
    leaf that can be swept, vmapped and differentiated without compiling again. A field that holds configs
    is a subtree. Everything else, a callable in a coefficient's place included, is static.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        jax.tree_util.register_pytree_with_keys(cls, _flatten, functools.partial(_unflatten, cls))

    def __post_init__(self) -> None:
        for name, value in fields(self).items():
            if isinstance(value, list):
                object.__setattr__(self, name, tuple(value))
            elif _is_integer(value) or (isinstance(value, float) and value.is_integer()):
                options = _options(_hints(type(self))[name])
                if float in options or int in options:
                    object.__setattr__(self, name, float(value) if float in options else int(value))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. See `override` for nested ones."""
        return override(self, changes)

    def validate(self) -> None:
        """Raise `ConfigError` if the fields do not fit together. Runs on the host, after the type checks."""


def fields(config: Any) -> dict[str, Any]:
    """A config's field values by name."""
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


def unknown(what: str, name: object, known: Iterable[str]) -> ConfigError:
    """The error for a misspelt name, with the nearest match and the choices."""
    known = list(known)
    folded = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).lower(), folded, n=1)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    return ConfigError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(known) or 'nothing'}.")


def parts(node: Any) -> dict[str, Any]:
    """What a dotted path can reach next: a config's fields, a mapping's keys or a tuple's positions."""
    if isinstance(node, Config):
        return fields(node)
    if isinstance(node, Mapping):
        return dict(node)
    if type(node) is tuple:
        return {str(index): item for index, item in enumerate(node)}
    return {}


def override[C: Config](config: C, changes: Mapping[str, Any]) -> C:
    """A copy with the fields at dotted paths replaced: `{"env.delta": 0.3, "interventions.0.floor": 0.1}`."""
    for path in sorted(changes, key=lambda path: str(path).count(".")):  # A whole part, then its fields.
        config = _assign(config, str(path).split("."), changes[path], type(config).__name__)
    return config


def _assign(node: Any, path: list[str], value: Any, where: str) -> Any:
    if not path:
        return value
    name, items = path[0], parts(node)
    if name not in items and not (isinstance(node, Mapping) and len(path) == 1):
        if isinstance(node, Config) and hasattr(node, name):
            raise ConfigError(
                f"{where}.{name} is not a field. To make it one, annotate it, as in `{name}: float`."
            )
        nested = (f"{key}.{name}" for key, part in items.items() if name in parts(part))
        raise unknown(f"{where} field", name, list(nested) or items)
    items[name] = _assign(items.get(name), path[1:], value, f"{where}.{name}")
    if isinstance(node, Config):
        return type(node)(**items)
    return items if isinstance(node, Mapping) else tuple(items.values())


def validate(config: Config, prefix: str = "") -> None:
    """Check every field against its annotation, then run each config's own `validate`."""
    for name, value in fields(config).items():
        require(prefix + name, value, _hints(type(config))[name])
        if not _is_dynamic(config, name, value):
            try:
                hash(value)
            except TypeError:
                raise ConfigError(
                    f"{prefix}{name} holds an unhashable {type(value).__name__}. Use tuples for any lists in "
                    "it. If it is a coefficient, annotate the field as a float or an array."
                ) from None
    for path, child in _children(config):
        validate(child, f"{prefix}{path}.")
    config.validate()


def require(name: str, value: Any, hint: Any) -> None:
    """Raise `ConfigError` unless `value` is one that the annotation `hint` allows."""
    if not isinstance(value, jax.core.Tracer) and not _allows(hint, value):
        raise ConfigError(f"{name} is {value!r}, but must be {_describe(hint)}.")


def _children(config: Config) -> Iterator[tuple[str, Config]]:
    for name, value in fields(config).items():
        if isinstance(value, Config):
            yield name, value
        elif type(value) is tuple:
            yield from ((f"{name}.{i}", item) for i, item in enumerate(value) if isinstance(item, Config))


# Annotations


_hints: Callable[[type], dict[str, Any]] = functools.cache(
    functools.partial(typing.get_type_hints, include_extras=True)
)


def _is_union(hint: Any) -> bool:
    return typing.get_origin(hint) in (typing.Union, types.UnionType)


def _options(hint: Any) -> list[Any]:
    """The members of a union, without their ranges."""
    if _is_union(hint):
        return [option for member in typing.get_args(hint) for option in _options(member)]
    return [typing.get_args(hint)[0] if typing.get_origin(hint) is Annotated else hint]


def _holds_coefficients(hint: Any) -> bool:
    for option in _options(hint):
        if typing.get_origin(option) in (tuple, dict, Mapping):
            if any(_holds_coefficients(item) for item in typing.get_args(option)):
                return True
        elif option is float or (
            isinstance(option, type) and issubclass(option, jax.Array | np.ndarray | jaxtyping.AbstractArray)
        ):
            return True
    return False


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_finite_number(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray):
        return value.ndim == 0 and bool(np.isfinite(np.asarray(value)))
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _allows(hint: Any, value: Any) -> bool:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(value, jax.core.Tracer):
        return True
    if _is_union(hint):
        return any(_allows(member, value) for member in args)
    if origin is Annotated:
        limits = [limit for limit in args[1:] if isinstance(limit, Range)]
        return _allows(args[0], value) and all(low <= value <= high for low, high in limits)
    if origin is Literal:
        return value in args
    if origin is tuple and args[-1] is ...:
        return isinstance(value, tuple) and all(_allows(args[0], item) for item in value)
    if origin in (dict, Mapping):
        return isinstance(value, Mapping) and all(_allows(args[1], item) for item in value.values())
    if hint is int:
        return _is_integer(value)
    if hint is float:
        return _is_finite_number(value)
    if hint is not Any and isinstance(origin or hint, type) and not _holds_coefficients(hint):
        return isinstance(value, origin or hint)
    return True


def _describe(hint: Any) -> str:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if _is_union(hint):
        return " or ".join(map(_describe, args))
    if origin is Annotated and isinstance(args[1], Range):
        low, high = args[1]
        return f"{_describe(args[0])} " + (
            f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        )
    if origin is Literal:
        return "one of " + ", ".join(map(repr, args))
    if origin is tuple:
        return f"a list in which each item is {_describe(args[0])}"
    if origin in (dict, Mapping):
        return f"a dict in which each value is {_describe(args[1])}"
    words = {int: "a whole number", float: "a finite number", bool: "True or False", type(None): "None"}
    return words.get(hint) or f"of type {getattr(origin or hint, '__name__', hint)}"


# Pytree registration


_is_coefficient: Callable[[type, str], bool] = functools.cache(
    lambda cls, name: _holds_coefficients(_hints(cls)[name])
)


def _is_dynamic(config: Config, name: str, value: Any) -> bool:
    if isinstance(value, Config) or (type(value) is tuple and value and isinstance(value[0], Config)):
        return True
    return _is_coefficient(type(config), name) and not (callable(value) or isinstance(value, str))


def _flatten(config: Config) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    values = fields(config)
    dynamic = tuple(name for name, value in values.items() if _is_dynamic(config, name, value))
    children = [(jax.tree_util.GetAttrKey(name), values.pop(name)) for name in dynamic]
    return children, (dynamic, tuple(values.items()))


def _unflatten[C: Config](cls: type[C], layout: tuple[Any, ...], children: Iterable[Any]) -> C:
    # JAX rebuilds configs around tracers and placeholders, so the constructor must not run.
    dynamic, static = layout
    config = object.__new__(cls)
    config.__dict__.update(static)
    config.__dict__.update(zip(dynamic, children, strict=True))
    return config
