"""Checkpoints on disk. Each is an immutable folder that holds some lanes at some point of their training.

    manifest.json   the lanes, the arrays' paths, and each other file's size and checksum
    history.npz     each lane's metrics so far
    state/          an Orbax checkpoint of the states, stacked on a leading lane axis

A folder gets its final name only when it is complete, so a crash leaves at most a hidden one to sweep away.
"""

import dataclasses
import io
import json
import shutil
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from .directory import StorageError, write, write_json
from .layout import Arrays

MANIFEST, HISTORY, STATE = "manifest.json", "history.npz", "state"
PARTIAL = ".partial-"


class History(NamedTuple):
    """What a lane has done."""

    updates: int
    step: int
    failed_step: int
    """The step at which it went non-finite, or 0."""
    names: tuple[str, ...] = ()
    rows: np.ndarray = np.zeros((0, 0), np.float32)
    """The named metrics at each evaluation so far."""
    tally: tuple[np.ndarray, ...] = ()


class Snapshot(NamedTuple):
    history: History
    arrays: Arrays


def _checkpointer() -> Any:
    from .orbax_arrays import checkpointer  # Orbax is slow to import, and most calls never need it.

    return checkpointer()


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 24):
            total = zlib.crc32(piece, total)
    return total


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]
    histories: dict[int, History]

    @classmethod
    def save(cls, folder: Path, snapshots: Mapping[int, Snapshot]) -> "Checkpoint":
        """Write snapshots whose arrays have the same shapes."""
        name = f"{time.time_ns()}-{jax.process_index()}"
        partial = folder.absolute() / f"{PARTIAL}{name}"
        histories = {lane: snapshot.history for lane, snapshot in snapshots.items()}
        stacked = jax.tree.map(
            lambda *xs: np.stack(xs), *(snapshot.arrays for snapshot in snapshots.values())
        )
        saved = {
            f"{lane}.{index}": array
            for lane, history in histories.items()
            for index, array in enumerate((history.rows, *history.tally))
        }
        np.savez(packed := io.BytesIO(), allow_pickle=False, **saved)
        try:
            partial.mkdir(parents=True)
            write(partial / HISTORY, packed.getvalue())
            # Orbax refuses empty arrays, which the manifest's shapes are enough to restore.
            _checkpointer().save(partial / STATE, {_key(path): x for path, x in stacked.items() if x.size})
            files = [file for file in sorted(partial.rglob("*")) if file.is_file()]
            manifest = {
                "lanes": [[lane, *history[:4], len(history.tally)] for lane, history in histories.items()],
                "arrays": {path: [x.dtype.name, x.shape] for path, x in stacked.items()},
                "files": {
                    str(file.relative_to(partial)): [file.stat().st_size, _checksum(file)] for file in files
                },
            }
            write_json(partial / MANIFEST, manifest)
            return cls(partial.rename(partial.with_name(name)), manifest, histories)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            free = shutil.disk_usage(folder.parent).free
            shutil.rmtree(partial, ignore_errors=True)
            raise StorageError(
                f"Could not write a checkpoint in {folder}, which has {free:,} bytes free: {error}\n"
                "The earlier checkpoints are intact. Make room, then resume."
            ) from error

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Read the histories, and check every file's size. The states are read on demand."""
        try:
            checkpoint = cls(path, json.loads((path / MANIFEST).read_text("utf-8")), {})
            checkpoint.verify(states=False)
            with np.load(path / HISTORY) as saved:
                for lane, updates, step, failed_step, names, tallies in checkpoint.manifest["lanes"]:
                    rows, *tally = (saved[f"{lane}.{index}"] for index in range(1 + tallies))
                    checkpoint.histories[lane] = History(
                        updates, step, failed_step, tuple(names), rows, tuple(tally)
                    )
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise StorageError(
                f"The checkpoint {path} is damaged: its manifest is unreadable ({error})."
            ) from error
        return checkpoint

    def verify(self, states: bool = True) -> None:
        for name, (size, checksum) in self.manifest["files"].items():
            file = self.path / name
            whole = file.is_file() and file.stat().st_size == size
            if not whole or ((states or name == HISTORY) and _checksum(file) != checksum):
                raise StorageError(f"The checkpoint {self.path} is damaged: {name} is not as it was written.")

    def read(self) -> dict[int, Arrays]:
        """Each lane's state, as NumPy arrays that belong to no device."""
        self.verify()
        saved = _checkpointer().restore((self.path / STATE).absolute())
        stacked = {
            path: saved[_key(path)] if all(shape) else np.zeros(shape, dtype)
            for path, (dtype, shape) in self.manifest["arrays"].items()
        }
        return {
            lane: {path: x[index] for path, x in stacked.items()} for index, lane in enumerate(self.histories)
        }


def _key(path: str) -> str:
    return "state." + path.replace("/", ".")
