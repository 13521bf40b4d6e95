"""Pair laws from a CSV with the columns action, feature_i, feature_j and probability."""

import csv
import io
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scst_jax.envs.config import ConfigError
from scst_jax.runner.directory import PathLike
from scst_jax.theory.laws import Laws

COLUMNS = ("action", "feature_i", "feature_j", "probability")
MOST_ACTIONS, MOST_FEATURES, MOST_BYTES = 16, 512, 2**26
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # rows: titles and notes may come first
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"

Row = tuple[int, list[str]]
"""A line number and its cells."""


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
        return _assemble(_records(_text(Path(path))), most_actions, most_features)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def clean_name(text: str) -> str:
    """A name without what saving may change: spacing, how accents are encoded, and the ".0" of an index."""
    name = " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", text)).split())
    return re.sub(r"^(\d+)[.,]00?$", r"\1", name)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"the file cannot be read: {error.strerror}.") from None
    if len(content) > MOST_BYTES:
        raise ConfigError(f"the file is larger than the limit of {MOST_BYTES // 2**20} MB.")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ConfigError('this is a workbook or an archive. Save the sheet as "CSV UTF-8".')
    encoding: str = json.detect_encoding(content)  # UTF-8, 16 or 32, with or without a mark
    # Excel's plain "CSV" on Windows has no mark. If any of it reads as UTF-8, it is damaged UTF-8 instead.
    if encoding == "utf-8" and content.decode(errors="ignore").isascii():
        encoding = "cp1252"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f'line {line} is not UTF-8 text. Save the file as "CSV UTF-8".') from None


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"line {line} is not CSV ({error}). Is a quotation mark left open?") from None


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).casefold()


_HEADINGS = [_heading(column) for column in COLUMNS]


def _find_header(text: str) -> tuple[list[str], Iterator[Row]]:
    """The header's cells and the rows below it. The delimiter is the one that reveals the columns."""
    nearest: list[str] = []
    for delimiter in _DELIMITERS:
        rows = _rows(text, delimiter)
        for line, cells in itertools.islice(rows, _HEADER_WITHIN):
            headings = [_heading(cell) for cell in cells]
            found = [name for name, heading in zip(COLUMNS, _HEADINGS, strict=True) if heading in headings]
            if len(found) == len(COLUMNS):
                for name, heading in zip(COLUMNS, _HEADINGS, strict=True):
                    if headings.count(heading) > 1:
                        raise ConfigError(f"line {line} has two columns called {name}.")
                return headings, rows
            nearest = max(nearest, found, key=len)
    missing = ", ".join(name for name in COLUMNS if name not in nearest)
    problem = f"the header lacks {missing}" if nearest else "no header was found"
    raise ConfigError(f"{problem}. One row must name the columns {', '.join(COLUMNS)}.")


def _records(text: str) -> Iterator[Row]:
    """The four cells of each row of data, in the order of `COLUMNS`."""
    headings, rows = _find_header(text)
    positions = [headings.index(heading) for heading in _HEADINGS]
    for line, cells in rows:
        if any(map(str.strip, cells[len(headings) :])):
            raise ConfigError(
                f"line {line} has {len(cells)} cells, but the header has {len(headings)}. "
                "Put quotation marks round a name or number that contains the delimiter."
            )
        record = [cells[position].strip() if position < len(cells) else "" for position in positions]
        if not all(record):
            raise ConfigError(
                f"line {line} has no {COLUMNS[record.index('')]}. "
                "Fill in every cell of a pair's row, and remove totals and notes below the header."
            )
        if _heading(record[-1]) != _HEADINGS[-1]:  # tables pasted together repeat the header
            yield line, record


def _probability(cell: str) -> float:
    """NaN if it is no number. A probability has no thousands, so a comma can only be a decimal mark."""
    text = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if not (parts := re.fullmatch(rf"({_NUMBER})\s*(?:(%)|/\s*({_NUMBER}))?", text)):
        return math.nan
    divisor = 100 if parts[2] else float(parts[3] or 1)
    return float(parts[1]) / divisor if divisor else math.nan


def _likeness(name: str) -> str:
    """What "key" shares with "Key.", and "1" with "01": such a slip would change the verdict unseen."""
    folded = re.sub(r"\b\.$", "", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", folded)


class _Names:
    """The actions or the features seen so far."""

    def __init__(self, kind: str, limit: int) -> None:
        self.kind, self.limit = kind, limit
        self.by_cell: dict[str, str] = {}
        self.by_likeness: dict[str, str] = {}

    def add(self, cell: str, line: int) -> str:
        if cell not in self.by_cell:
            self.by_cell[cell] = self._admit(clean_name(cell), line)
        return self.by_cell[cell]

    def _admit(self, name: str, line: int) -> str:
        if not name or any(unicodedata.category(character) == "Cc" for character in name):
            raise ConfigError(f"line {line}: the {self.kind} {name!r} is not a printable name.")
        if (known := self.by_likeness.setdefault(_likeness(name), name)) != name:
            raise ConfigError(
                f"line {line}: is the {self.kind} {name!r} the same as {known!r}? "
                "Spell them alike if so, and rename one if not."
            )
        if len(self.by_likeness) > self.limit:
            raise ConfigError(f"line {line}: there are more {self.kind}s than the limit of {self.limit}.")
        return name


def _assemble(records: Iterator[Row], most_actions: int, most_features: int) -> NamedLaws:
    actions, features = _Names("action", most_actions), _Names("feature", most_features)
    listed: dict[tuple[str, str, str], tuple[int, float]] = {}
    for line, (action, first, second, cell) in records:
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
