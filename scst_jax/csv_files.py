"""Tables as people and spreadsheets save them. Errors name the line, and callers add the file."""

import codecs
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from scst_jax.envs.config import ConfigError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # rows: titles and notes may come first
_END = "\uffff"  # not a character
_MARKS = {  # UTF-32 comes first, since its little-endian mark starts with UTF-16's.
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}

Row = tuple[int, list[str]]
"""A line number and its cells."""


def clean_name(text: str) -> str:
    """A name without what saving may change: spacing, how accents are encoded, and the ".0" of an index."""
    name = " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", text)).split())
    return re.sub(r"^(\d+)[.,]00?$", r"\1", name)


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise ConfigError(f"the file cannot be read: {error.strerror}.") from None
    if len(content) > most_bytes:
        raise ConfigError(f"the file is larger than the limit of {most_bytes // 2**20} MB.")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ConfigError('this is a workbook or an archive. Save the sheet as "CSV UTF-8".')
    # Nothing is guessed: a wrong code page would decode without an error, into the wrong letters.
    encoding = next((name for name, marks in _MARKS.items() if content.startswith(marks)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise _not_text(error.object[: error.start].decode(encoding, "replace")) from None
    if "\0" in text:  # UTF-16 without its mark can be valid UTF-8.
        raise _not_text(text.partition("\0")[0])
    return text


def _not_text(before: str) -> ConfigError:
    line = len(re.findall(r"\r\n?|\n", before)) + 1
    return ConfigError(
        f'line {line} is not UTF-8 text. Save the file as "CSV UTF-8", or as UTF-8 in an editor.'
    )


def _require_closed(lines: Sequence[str], delimiter: str) -> None:
    """Raise `csv.Error` unless each quoted cell ends at its closing quotation mark, or at spaces after it."""
    trimmed = (re.sub(rf'" +(?=[{delimiter}\r\n])', '"', line) for line in lines)
    list(csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True))


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    # A quotation mark left open would swallow rows unseen: up to the next mark, or this last line.
    lines, again = itertools.tee(io.StringIO(f"{text}\n{_END}", newline=""))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells == [_END]:
                return
            if cells and cells[-1].endswith(_END):
                raise csv.Error("it never ends")
            if len(source := list(itertools.islice(again, reader.line_num + 1 - line))) > 1:
                _require_closed(source, delimiter)
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"line {line} is not CSV ({error}). Is a quotation mark left open?") from None


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).casefold()


def _until_error(rows: Iterator[Row], errors: list[ConfigError]) -> Iterator[Row]:
    """A sound file may fail to parse with a delimiter that is not its own."""
    try:
        yield from rows
    except ConfigError as error:
        errors.append(error)


def _find_header(text: str, columns: Sequence[str]) -> tuple[list[str], Iterator[Row]]:
    """The header's cells and the rows below it. The delimiter is the one that reveals the columns."""
    nearest: list[str] = []
    errors: list[ConfigError] = []
    for delimiter in _DELIMITERS:
        rows = _rows(text, delimiter)
        for line, cells in _until_error(itertools.islice(rows, _HEADER_WITHIN), errors):
            headings = [_heading(cell) for cell in cells]
            found = [name for name in columns if _heading(name) in headings]
            if len(found) == len(columns):
                for name in columns:
                    if headings.count(_heading(name)) > 1:
                        raise ConfigError(f"line {line} has two columns called {name}.")
                return headings, rows
            nearest = max(nearest, found, key=len)
    if errors and not nearest:
        raise errors[0]
    missing = ", ".join(name for name in columns if name not in nearest)
    problem = f"the header lacks {missing}" if nearest else "no header was found"
    raise ConfigError(f"{problem}. One row must name the columns {', '.join(columns)}.")


def records(text: str, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """Each row's cells in these columns, in this order. An optional column that is absent is left out."""
    headings, rows = _find_header(text, required)
    columns = [*required, *(name for name in optional if _heading(name) in headings)]
    positions = [headings.index(_heading(name)) for name in columns]
    for line, cells in rows:
        if any(map(str.strip, cells[len(headings) :])):
            raise ConfigError(
                f"line {line} has {len(cells)} cells, but the header has {len(headings)}. "
                "Put quotation marks round a cell that contains the delimiter."
            )
        record = [cells[position].strip() if position < len(cells) else "" for position in positions]
        if not all(record):
            raise ConfigError(
                f"line {line} has no {columns[record.index('')]}. "
                "Fill in every cell of a row, and remove totals and notes below the header."
            )
        # Tables pasted together repeat the header.
        if any(_heading(cell) != headings[at] for cell, at in zip(record, positions, strict=True)):
            yield line, record


def _likeness(name: str) -> str:
    """What "key" shares with "Key.", and "1" with "01": such a slip would change the result unseen."""
    folded = re.sub(r"\b\.$", "", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", folded)


class Names:
    """The names of one kind seen so far."""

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
