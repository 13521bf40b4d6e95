"""The latest snapshot of every lane: in memory, or in checkpoints from which it loads on demand."""

import collections
import shutil
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterable
from pathlib import Path

import jax

from scst_jax.agents.parameters import signature
from scst_jax.envs.batch import nbytes

from . import hosts
from .checkpoints import PARTIAL, Checkpoint, History, Snapshot
from .directory import StorageError
from .execution import host_budget
from .layout import Arrays

CHECKPOINT_BYTES = 2**27
"""Lanes are saved together up to this size, since a save has a fixed cost and is read back whole."""
KEPT = 2
"""Checkpoints kept for each lane: the latest, and one to fall back on."""


class Store:
    """Without a folder, snapshots stay in memory until they would crowd it, then move to a temporary one."""

    def __init__(self, folder: Path | None = None):
        self.folder = folder
        self._room = CHECKPOINT_BYTES if folder else host_budget() // 4
        self._unsaved: dict[int, Snapshot] = {}
        self._unsaved_bytes = 0
        self._saved: dict[int, list[Checkpoint]] = collections.defaultdict(list)
        self._loaded: tuple[Checkpoint | None, dict[int, Arrays]] = (None, {})
        self._damaged: set[Path] = set()
        self._lock = threading.RLock()
        self.scan()

    def scan(self) -> None:
        """Index the folder's checkpoints, passing over damaged ones."""
        known = {each.path.name: each for saved in self._saved.values() for each in saved}
        self._saved.clear()
        for path in sorted(self.folder.glob("[0-9]*")) if self.folder else ():
            try:
                if path not in self._damaged:
                    self._index(known.get(path.name) or Checkpoint.open(path))
            except StorageError as error:
                if path.exists():  # Otherwise a run in progress has just retired it.
                    self._pass_over(path, error)

    def verify(self, lanes: Iterable[int]) -> None:
        """Check the contents of the checkpoints that these lanes will train from, falling back as needed."""
        lanes = list(lanes)
        sound: set[Checkpoint] = set()
        while doubtful := {self._saved[lane][-1] for lane in lanes if self._saved[lane]} - sound:
            for checkpoint in doubtful:
                try:
                    checkpoint.verify()
                    sound.add(checkpoint)
                except StorageError as error:
                    self._pass_over(checkpoint.path, error)
                    for lane in checkpoint.histories:
                        self._saved[lane].remove(checkpoint)

    def _pass_over(self, path: Path, error: StorageError) -> None:
        self._damaged.add(path)
        warnings.warn(
            f"{error} Its seeds fall back to their last good checkpoint, or to the start.", stacklevel=2
        )

    def _index(self, checkpoint: Checkpoint) -> None:
        for lane in checkpoint.histories:
            self._saved[lane].append(checkpoint)
            self._saved[lane].sort(key=lambda each: each.histories[lane].updates)

    def history(self, lane: int) -> History | None:
        with self._lock:
            if lane in self._unsaved:
                return self._unsaved[lane].history
            return self._saved[lane][-1].histories[lane] if self._saved[lane] else None

    def arrays(self, lane: int) -> Arrays:
        with self._lock:
            if lane in self._unsaved:
                return self._unsaved[lane].arrays
            if self._loaded[0] is not (checkpoint := self._saved[lane][-1]):
                if not checkpoint.path.exists():
                    raise StorageError(
                        f"{checkpoint.path} is gone: the run has moved or trained on. Load it again."
                    )
                self._loaded = checkpoint, checkpoint.read()
            return self._loaded[1][lane]

    def put(self, lane: int, snapshot: Snapshot) -> None:
        with self._lock:
            self._unsaved_bytes += 0 if lane in self._unsaved else nbytes(snapshot.arrays)
            self._unsaved[lane] = snapshot
            if self._unsaved_bytes > self._room:
                if self.folder is None:
                    self.folder, self._room = Path(tempfile.mkdtemp(prefix="scst-")), CHECKPOINT_BYTES
                    weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
                self.flush()

    def flush(self) -> None:
        """Save what is new, and delete the checkpoints that no lane needs any more."""
        if self.folder is None:
            return
        with self._lock:
            alike = collections.defaultdict(list)
            for lane, snapshot in sorted(self._unsaved.items()):
                alike[str(signature(snapshot.arrays))].append(lane)
            for lanes in alike.values():
                size = nbytes(self._unsaved[lanes[0]].arrays)
                count = max(1, CHECKPOINT_BYTES // max(1, size))
                for some in (lanes[first : first + count] for first in range(0, len(lanes), count)):
                    self._index(Checkpoint.save(self.folder, {lane: self._unsaved[lane] for lane in some}))
                    for lane in some:
                        del self._unsaved[lane]
                    self._unsaved_bytes -= size * len(some)
            needed = {each for saved in self._saved.values() for each in saved[-KEPT:]}
            for stale in {each for saved in self._saved.values() for each in saved} - needed:
                self._retire(stale)

    def _retire(self, checkpoint: Checkpoint) -> None:
        for lane in checkpoint.histories:
            self._saved[lane].remove(checkpoint)
        # Hidden first, so that it is never seen half deleted.
        hidden = checkpoint.path.with_name(PARTIAL + checkpoint.path.name)
        try:
            shutil.rmtree(checkpoint.path.rename(hidden))
        except FileNotFoundError:
            return  # Another host got there first.

    def synchronize(self) -> None:
        """Save, and learn what the other processes have saved."""
        self.flush()
        if jax.process_count() > 1:
            hosts.meet()
            self.scan()

    def copy(self) -> "Store":
        """A store without a folder that starts from the same snapshots."""
        other = Store()
        for lane in sorted(self._unsaved.keys() | self._saved.keys()):
            if history := self.history(lane):
                other.put(lane, Snapshot(history, self.arrays(lane)))
        return other

    def sweep(self) -> None:
        """Delete what a crash left half written. Only the holder of the folder's lock may."""
        for path in self.folder.glob(PARTIAL + "*") if self.folder else ():
            shutil.rmtree(path)
