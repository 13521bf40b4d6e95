"""Pair laws from a CSV with the columns action, feature_i, feature_j and probability."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from scst_jax.csv_files import Names, Row, read_text, records
from scst_jax.envs.config import ConfigError
from scst_jax.runner.directory import PathLike, as_path
from scst_jax.theory.laws import Laws

COLUMNS = ("action", "feature_i", "feature_j", "probability")
MOST_ACTIONS, MOST_FEATURES, MOST_BYTES = 16, 512, 2**26
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"


class NamedLaws(NamedTuple):
    laws: Laws
    actions: tuple[str, ...]
    """In the order in which the file first mentions them."""
    features: tuple[str, ...]
    """Sorted, with numbers by value, so that the order of the rows does not matter."""


def read_laws(
    path: PathLike, *, most_actions: int = MOST_ACTIONS, most_features: int = MOST_FEATURES
) -> NamedLaws:
    """Read the laws that `theory.diagnose` takes, or raise a `ConfigError` that names the line at fault.

    A row gives the probability that two features are both active after an action. A pair may be listed in
    either order or in both, and a pair that is left out has probability zero.
    """
    try:
        return _assemble(records(read_text(as_path(path), MOST_BYTES), COLUMNS), most_actions, most_features)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _probability(cell: str) -> float:
    """NaN if it is no number. A probability has no thousands, so a comma can only be a decimal mark."""
    text = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if not (parts := re.fullmatch(rf"({_NUMBER})\s*(?:(%)|/\s*({_NUMBER}))?", text)):
        return math.nan
    divisor = 100 if parts[2] else float(parts[3] or 1)
    return float(parts[1]) / divisor if divisor else math.nan


def _assemble(entries: Iterator[Row], most_actions: int, most_features: int) -> NamedLaws:
    actions, features = Names("action", most_actions), Names("feature", most_features)
    listed: dict[tuple[str, str, str], tuple[int, float]] = {}
    for line, (action, first, second, cell) in entries:
        action, first, second = (
            actions.add(action, line),
            features.add(first, line),
            features.add(second, line),
        )
        value = _probability(cell)
        fault = _fault(
            value, first == second, listed.get((action, first, second)), listed.get((action, second, first))
        )
        if fault:
            entry = f"action {action!r}, pair ({first!r}, {second!r})"
            raise ConfigError(f"line {line}: the probability {cell!r} ({entry}) {fault}.")
        listed[action, first, second] = line, value
    if not listed:
        raise ConfigError("there are no rows below the header.")

    rows = {name: index for index, name in enumerate(actions.by_likeness.values())}
    columns = {name: index for index, name in enumerate(sorted(features.by_likeness.values(), key=_natural))}
    laws = np.zeros((len(rows), len(columns), len(columns)))
    for (action, first, second), (_, value) in listed.items():
        a, i, j = rows[action], columns[first], columns[second]
        laws[a, i, j] = laws[a, j, i] = value
    for action, law in zip(rows, laws, strict=True):
        if not law.any():
            raise ConfigError(f"the action {action!r} has no pairs: all its probabilities are zero.")
    return NamedLaws(laws, tuple(rows), tuple(columns))


def _fault(
    value: float, is_self_pair: bool, same: tuple[int, float] | None, reverse: tuple[int, float] | None
) -> str | None:
    """What is wrong with an entry, given the line and value of any earlier one for its pair."""
    if math.isnan(value):
        return "is not a number: write it as 0.25, 25% or 1/4"
    if value < 0:
        return "is negative"
    if value > 1:
        return "is out of range: a probability is at most 1, or 100%"
    if is_self_pair and value:
        return "is a self-pair: a pair needs two different features"
    if same:
        return f"repeats the pair of line {same[0]}"
    if reverse and not math.isclose(value, reverse[1], rel_tol=1e-6):
        return f"is asymmetric: line {reverse[0]} gives the reversed pair {reverse[1]:g}"
    return None


def _natural(name: str) -> list[tuple[int, str]]:
    """A key that puts f2 before f10."""
    parts = re.split(r"(\d+)", name.casefold())
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(parts)]
