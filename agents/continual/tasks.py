"""Labelled arrays, cut into tasks of new classes, and the order in which a learner meets them."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

from scst_jax.envs.config import Config, ConfigError, Count, require


class Examples(Config):
    inputs: Shaped[Array | np.ndarray, "examples ..."]
    labels: Int[Array | np.ndarray, " examples"]

    def take(self, ids: Int[Array, " rows"]) -> tuple[Shaped[Array, "rows ..."], Int[Array, " rows"]]:
        return jnp.asarray(self.inputs)[ids], jnp.asarray(self.labels)[ids]


class Rows(NamedTuple):
    """Training examples by number, padded to a static count."""

    ids: Int[Array, " rows"]
    live: Bool[Array, " rows"]


class Tasks(Config):
    """Classes 0, 1, 2 and so on arrive `classes_per_task` at a time. Build it with `Tasks.of`."""

    train: Examples
    """Sorted by task."""
    validation: Examples
    test: Examples | None
    classes_per_task: Count
    sizes: tuple[Count, ...]
    """Each task's number of training examples."""
    names: tuple[str, ...]

    @classmethod
    def of(
        cls,
        train: tuple[ArrayLike, ArrayLike],
        validation: tuple[ArrayLike, ArrayLike],
        test: tuple[ArrayLike, ArrayLike] | None = None,
        *,
        classes_per_task: int,
        names: tuple[str, ...] | None = None,
    ) -> Self:
        """From pairs of inputs and labels. Without `names`, the training labels give the classes."""
        require("classes_per_task", classes_per_task, Count)
        given = {"train": train, "validation": validation} | ({} if test is None else {"test": test})
        splits = {name: _examples(name, pair) for name, pair in given.items()}
        inputs, labels = splits["train"].inputs, splits["train"].labels
        names = tuple(map(str, range(len(np.unique(labels))) if names is None else names))
        for name, split in splits.items():
            _require_fit(name, split, inputs.shape[1:], names)
        order = np.argsort(labels // classes_per_task, kind="stable")
        sizes = tuple(np.bincount(labels // classes_per_task).tolist())
        ordered = Examples(inputs[order], labels[order])
        return cls(ordered, splits["validation"], splits.get("test"), classes_per_task, sizes, names)

    @property
    def classes(self) -> int:
        return len(self.names)

    @property
    def splits(self) -> dict[str, Examples]:
        return {"train": self.train, "validation": self.validation} | (
            {"test": self.test} if self.test else {}
        )

    def validate(self) -> None:
        found = np.asarray(self.train.labels) // self.classes_per_task
        if not np.array_equal(found, np.repeat(np.arange(len(self.sizes)), self.sizes)):
            raise ConfigError("The training examples do not fit the tasks' sizes. Build them with Tasks.of.")


def _examples(name: str, pair: tuple[ArrayLike, ArrayLike]) -> Examples:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ConfigError(f"{name} is a {type(pair).__name__}, but must be a pair of inputs and labels.")
    inputs, labels = map(np.asarray, pair)
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise ConfigError(
            f"The {name} labels are {labels.dtype}{list(labels.shape)}, not a list of integers."
        )
    if inputs.ndim < 2 or len(inputs) != len(labels):
        raise ConfigError(
            f"The {name} inputs have shape {inputs.shape}, but need a row for each of {len(labels)} labels."
        )
    if inputs.dtype.kind not in "biuf" or not np.isfinite(inputs).all():
        raise ConfigError(f"The {name} inputs must all be finite numbers.")
    return Examples(inputs, labels.clip(max=np.iinfo(np.int32).max).astype(np.int32))


def _require_fit(name: str, split: Examples, shape: tuple[int, ...], names: tuple[str, ...]) -> None:
    if split.inputs.shape[1:] != shape:
        raise ConfigError(
            f"A {name} input has shape {split.inputs.shape[1:]}, but a train input has {shape}."
        )
    if (wrong := split.labels[(split.labels < 0) | (split.labels >= len(names))]).size:
        raise ConfigError(
            f"The {name} labels hold {wrong[0]}, but {len(names)} classes are numbered 0 to {len(names) - 1}."
        )
    if (absent := np.setdiff1d(np.arange(len(names)), split.labels)).size:
        raise ConfigError(
            f"The class {names[absent[0]]!r} has too few examples: none is in the {name} split."
        )


class Schedule:
    """Each task is shuffled anew for every epoch, whose last batch may be short. The last task never ends."""

    def __init__(self, tasks: Tasks, batch_size: int, epochs: int):
        self._tasks, self._batch_size = tasks, batch_size
        self._sizes = np.array(tasks.sizes, np.int32)
        self._batches = -(-self._sizes // batch_size)
        self.ends: list[int] = np.cumsum(epochs * self._batches).tolist()
        """The number of updates at each task's end."""

    def task(self, step: Int[ArrayLike, ""]) -> Int[Array, ""]:
        return (step >= jnp.array(self.ends[:-1], jnp.int32)).sum(dtype=jnp.int32)

    def seen(self, step: Int[ArrayLike, ""]) -> Bool[Array, " classes"]:
        return jnp.arange(self._tasks.classes) // self._tasks.classes_per_task <= self.task(step)

    def old(self, step: Int[ArrayLike, ""]) -> Bool[Array, " classes"]:
        return jnp.arange(self._tasks.classes) // self._tasks.classes_per_task < self.task(step)

    def within_task(self, step: Int[ArrayLike, ""]) -> Int[Array, ""]:
        return jnp.subtract(step, jnp.array([0, *self.ends], jnp.int32)[self.task(step)])

    def within_epoch(self, step: Int[ArrayLike, ""]) -> Int[Array, ""]:
        return self.within_task(step) % jnp.asarray(self._batches)[self.task(step)]

    def shuffle(self, step: Int[ArrayLike, ""], bits: Array) -> Int[Array, " largest_task"]:
        """The task's examples in the order of `bits`, before any padding."""
        task = self.task(step)
        padding = jnp.arange(len(bits)) >= jnp.asarray(self._sizes)[task]
        first = jnp.asarray(np.cumsum(self._sizes) - self._sizes)[task]
        return (first + jnp.lexsort((bits, padding))).astype(jnp.int32)

    def batch(self, step: Int[ArrayLike, ""], order: Int[Array, " largest_task"]) -> Rows:
        places = self.within_epoch(step) * self._batch_size + jnp.arange(self._batch_size)
        live = places < jnp.asarray(self._sizes)[self.task(step)]
        return Rows(order[jnp.where(live, places, 0)], live)
