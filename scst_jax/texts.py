"""Labelled text, from CLINC150 or a user's CSV or JSON Lines, as tasks for a continual learner."""

import collections
import hashlib
import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scst_jax import pretrained
from scst_jax.agents.continual import BertEncoder, Tasks
from scst_jax.csv_files import Names, Row, read_text, records
from scst_jax.envs.config import ConfigError, Count, require
from scst_jax.envs.extras import need
from scst_jax.runner.directory import PathLike, as_path

CLINC_URL = (
    "https://raw.githubusercontent.com/clinc/oos-eval/"
    "828f8093932c8fe6ca7936c3d2e52903b1c523de/data/data_full.json"
)
CLINC_SHA256 = "36923c3705a59e08fe9c3883d8bc2dd966ef93e22cb78ac41171782a698d56e0"
MOST_BYTES, MOST_LABELS = 2**28, 10_000
SPLITS = ("train", "validation", "test")
_SPELLINGS = {"training": "train", "val": "validation", "valid": "validation", "dev": "validation"}


class Text(NamedTuple):
    """One labelled example, whose `split` is one of `SPLITS`."""

    text: str
    label: str
    split: str


def clinc150(path: PathLike | None = None) -> list[Text]:
    """The 150 intents of Larson et al. 2019 (CC BY 3.0), downloaded once or read from `data_full.json`."""
    file = _download() if path is None else as_path(path)
    try:
        content = file.read_bytes()
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}.") from None
    if (found := hashlib.sha256(content).hexdigest()) != CLINC_SHA256:
        raise ConfigError(
            f"{file} is not CLINC150's data_full.json: its SHA-256 checksum is {found}, not {CLINC_SHA256}. "
            "Give your own data as .csv or .jsonl."
        )
    data, keys = json.loads(content), ("train", "val", "test")
    return [
        Text(text, label, split) for key, split in zip(keys, SPLITS, strict=True) for text, label in data[key]
    ]


def _download() -> Path:
    pooch = need("pooch", "text")
    advice = "Get data_full.json another way, and give its path as `--data PATH` or `clinc150(path)`."
    try:
        return Path(pooch.retrieve(CLINC_URL, CLINC_SHA256, "clinc150.json", pooch.os_cache("scst-jax")))
    except OSError as error:
        raise ConfigError(
            f"CLINC150 could not be downloaded from {CLINC_URL} ({type(error).__name__}). {advice}"
        ) from error
    except ValueError as error:
        raise ConfigError(f"The download from {CLINC_URL} has the wrong checksum. {advice}") from error


def is_clinc(path: PathLike | None) -> bool:
    """Whether `read` takes this path for CLINC150."""
    return path is None or Path(path).suffix.lower() == ".json"


def read(path: PathLike | None = None, text: str = "text", label: str = "label") -> list[Text]:
    """CSV or JSON Lines with a text, a label and optionally a `split`. No path, or a .json, means CLINC150.

    Without splits, a fifth of each class is held out for validation and a fifth for the test. With splits
    but no validation, a fifth of each class's training texts is held out for it.
    """
    if path is None or is_clinc(path):
        return clinc150(path)
    try:
        content = read_text(as_path(path), MOST_BYTES)
        as_json = Path(path).suffix.lower() in (".jsonl", ".ndjson")
        return _assemble((_json_records if as_json else records)(content, (text, label), ("split",)))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _json_records(content: str, required: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
    for line, source in enumerate(content.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if not (source := source.strip("\ufeff \t")):
            continue
        try:
            record = json.loads(source, parse_int=str, parse_float=str)
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"line {line} is not JSON ({error.msg}). Each line must be one object."
            ) from None
        if not isinstance(record, dict):
            raise ConfigError(f"line {line} is not a JSON object.")
        cells = []
        for name in (*required, *(name for name in optional if name in record)):
            value = record.get(name)
            if not isinstance(value, str | bool) or not str(value).strip():
                raise ConfigError(f"line {line} has no {name}: it must be one text or number, not {value!r}.")
            cells.append(str(value).strip())
        yield line, cells


def _assemble(rows: Iterable[Row]) -> list[Text]:
    labels = Names("label", MOST_LABELS)
    texts: list[Text] = []
    for line, (text, label, *given) in rows:
        split = _SPELLINGS.get(given[0].casefold(), given[0].casefold()) if given else ""
        if given and split not in SPLITS:
            raise ConfigError(f"line {line} has the split {given[0]!r}, not one of {', '.join(SPLITS)}.")
        if texts and bool(split) != bool(texts[0].split):
            raise ConfigError(f"line {line}: either every line has a split, or none has.")
        text = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.
        texts.append(
            Text(" ".join(unicodedata.normalize("NFC", text).split()), labels.add(label, line), split)
        )
    if not texts:
        raise ConfigError("there are no examples.")
    if not texts[0].split:
        return _hold_out(texts, "", ("test", "validation"))
    if all(each.split != "validation" for each in texts):
        return _hold_out(texts, "train", ("validation",))
    return texts


def _hold_out(texts: list[Text], source: str, held: Sequence[str]) -> list[Text]:
    """Of each class in `source`, a fifth goes to each split in `held` and the rest to training.

    By a hash of the text, so that the file's order does not matter and copies share a split.
    """
    distinct = collections.defaultdict(set)
    for each in texts:
        if each.split == source:
            distinct[each.label].add(each.text)
    splits = {}
    for label, found in distinct.items():
        if len(found) <= len(held):
            raise ConfigError(
                f"the class {label!r} has too few examples: {len(found)} different ones to share between "
                f"{', '.join(held)} and training, which need one each."
            )
        fifth = max(1, len(found) // 5)
        for rank, text in enumerate(sorted(found, key=_digest)):
            splits[Text(text, label, source)] = held[rank // fifth] if rank < len(held) * fifth else "train"
    return [each._replace(split=splits.get(each, each.split)) for each in texts]


def _digest(text: str) -> bytes:
    return hashlib.sha256(f"scst-jax:{text}".encode(errors="backslashreplace")).digest()


def prepare(
    texts: Sequence[Text],
    model: PathLike,
    *,
    classes: int | None = None,
    classes_per_task: int = 10,
    length: int = 32,
) -> tuple[Tasks, BertEncoder]:
    """The first two arguments of `Continual`, for a model that `pretrained.load` accepts.

    Classes arrive in the order of their names' salted SHA-256, and `classes` keeps only the first so many.
    """
    require("classes", classes, Count | None)
    names = sorted({each.label for each in texts}, key=_digest)
    if classes is not None and classes > len(names):
        raise ConfigError(f"classes is {classes}, but the data has only {len(names)}.")
    numbers = {name: number for number, name in enumerate(names[:classes])}
    kept = [each for each in texts if each.label in numbers]
    loaded = pretrained.load(model)
    encoder, tokens = loaded.encoder_for(loaded.tokenize([each.text for each in kept], length))
    labels, splits = np.array([numbers[each.label] for each in kept]), np.array([each.split for each in kept])
    train, validation, test = ((tokens[splits == name], labels[splits == name]) for name in SPLITS)
    tasks = Tasks.of(
        train,
        validation,
        test if len(test[1]) else None,
        classes_per_task=classes_per_task,
        names=tuple(numbers),
    )
    return tasks, encoder
