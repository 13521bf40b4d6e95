"""Config fields as command-line flags."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any

from scst_jax.envs.config import Config, ConfigError, parts

WORDS = {"true": True, "false": False, "none": None, "nan": float("nan"), "inf": float("inf")}


def leaves(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every settable value of a config, by dotted path."""
    for name, value in parts(node).items():
        nested = isinstance(value, Config | dict) or any(
            isinstance(item, Config) for item in parts(value).values()
        )
        yield from leaves(value, f"{prefix}{name}.") if nested and parts(value) else [(prefix + name, value)]


def read_value(text: str) -> Any:
    """A Python literal, or else the text itself."""
    try:
        value = WORDS[text.lower()] if text.lower() in WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_changes(config: Config, words: Sequence[str]) -> dict[str, Any]:
    """`--a.b-c 1 --d=2 --e 3 4` as `{"a.b_c": 1, "d": 2, "e": (3, 4)}`. A bare switch means True."""
    given: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            name, *value = word[2:].split("=", 1)
            given.append((name.replace("-", "_"), value))
        elif given:
            given[-1][1].append(word)
        else:
            raise ConfigError(f"Unexpected argument {word!r}. Fields are set as --name VALUE.")
    current, changes = dict(leaves(config)), {}
    for path, texts in given:
        values = tuple(map(read_value, texts))
        if not values and path in current and not isinstance(current[path], bool):
            raise ConfigError(f"--{path} needs a value.")
        many = isinstance(current.get(path), tuple) and not isinstance(values[0], tuple | list)
        changes[path] = values if many or len(values) > 1 else values[0] if values else True
    return changes


def read_sweep(texts: Sequence[str]) -> dict[str, list[Any]]:
    sweep = {}
    for text in texts:
        name, equals, values = text.partition("=")
        if not equals:
            raise ConfigError(f"--sweep is {text!r}, but must look like learning_rate=1e-4,3e-4.")
        between = re.split(r",(?![^(\[]*[)\]])", values)  # Commas outside brackets.
        sweep[name.replace("-", "_")] = [read_value(value.strip()) for value in between]
    return sweep
