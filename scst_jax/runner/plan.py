"""What a run will do: its learners, seeds and evaluation steps, all checked before anything compiles."""

import collections
import dataclasses
import functools
import itertools
import math
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from scst_jax.agents.learner import Learner
from scst_jax.agents.parameters import signature
from scst_jax.envs.config import Config, ConfigError, Count, override, require, validate

from .layout import Layout
from .loop import DIMENSIONS, STATUS, Measure, Measures, metric_names, traced_update

MAX_SEED = MAX_UPDATES = 2**31 - 1
MAX_LANES = 1_000_000
MAX_EVALUATIONS = 100_000

Label = str | int | float


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """One point of the grid of sweeps and arms."""

    learner: Learner
    first_update: int = 0
    """Where it takes over from its parent."""

    @functools.cached_property
    def strong(self) -> Learner:
        return strengthen(self.learner)

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout.of(self.strong)

    @functools.cached_property
    def structure(self) -> Any:
        """Equal for variants that can share a program."""
        leaves, definition = jax.tree.flatten(self.strong)
        return definition, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


@dataclasses.dataclass(frozen=True)
class Grid:
    """A run's labels. A lane is one seed of one variant; lanes are numbered along `shape`."""

    axes: dict[str, list[Label]]
    seeds: list[int]
    steps: list[int]
    """The step at each evaluation, a parent's steps included."""
    first_step: int = 0

    @property
    def coords(self) -> dict[str, list[Any]]:
        return self.axes | {"seed": self.seeds}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords.values()))

    @property
    def lanes(self) -> range:
        return range(math.prod(self.shape))

    def labels(self, lane: int) -> dict[str, Label]:
        indices = np.unravel_index(lane, self.shape)
        return {
            name: values[index] for (name, values), index in zip(self.coords.items(), indices, strict=True)
        }


@dataclasses.dataclass(frozen=True)
class Plan:
    grid: Grid
    variants: tuple[Variant, ...]
    measures: Measures = ()

    def variant(self, lane: int) -> Variant:
        return self.variants[lane // len(self.grid.seeds)]

    def seed(self, lane: int) -> int:
        return self.grid.seeds[lane % len(self.grid.seeds)]

    def marks(self, lane: int) -> np.ndarray:
        """The count of updates at each evaluation."""
        variant = self.variant(lane)
        taken = np.array(self.grid.steps, np.int64) - self.grid.first_step
        return variant.first_update + taken // variant.learner.steps_per_update

    def step(self, lane: int, updates: int) -> int:
        variant = self.variant(lane)
        return self.grid.first_step + (updates - variant.first_update) * variant.learner.steps_per_update

    def check(self) -> None:
        """Trace each structure once, so that every error in it surfaces before compilation."""
        if len(self.grid.lanes) > MAX_LANES:
            raise ConfigError(
                f"The run has {len(self.grid.lanes):,} seeds in all; the limit is {MAX_LANES:,}."
            )
        if max(self.marks(lane)[-1] for lane in self.grid.lanes[:: len(self.grid.seeds)]) > MAX_UPDATES:
            raise ConfigError(
                f"steps is {self.grid.steps[-1]:,}, which is past the limit of {MAX_UPDATES:,} updates."
            )
        for variant in {variant.structure: variant for variant in self.variants}.values():
            layout = variant.layout
            after = traced_update.eval_shape(
                variant.strong, layout.state, jax.ShapeDtypeStruct((), np.int32)
            )[0]
            layout.require(signature(after), "update must return a state like the one from init")
            taken = self.grid.axes.keys() & set(
                itertools.chain(*metric_names(variant.strong, layout.state, self.measures))
            )
            if taken:
                raise ConfigError(f"{taken.pop()!r} names both a metric and a swept field.")


def strengthen[C: Config](config: C) -> C:
    """Give coefficients one dtype, so that `0.1`, `np.float64(0.1)` and `jnp.array(0.1)` share a program."""

    def cast(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            return leaf
        leaf = np.asarray(leaf)
        scalar_float = leaf.ndim == 0 and leaf.dtype.kind == "f"
        return leaf.astype(
            np.float32 if scalar_float else jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False
        )

    return jax.tree.map(cast, config)


def checked(learner: Any) -> Learner:
    if not isinstance(learner, Learner):
        raise ConfigError(f"The learner is {learner!r}, but must be a learner such as agents.PPO(env).")
    validate(learner)
    return learner


def read_seeds(seeds: int | Iterable[int]) -> list[int]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        require("seeds", seeds, Count)
        if int(seeds) > MAX_LANES:
            raise ConfigError(f"seeds is {seeds:,}, but a run holds at most {MAX_LANES:,}.")
        return list(range(int(seeds)))
    listed = [_plain(seed) for seed in itertools.islice(seeds, MAX_LANES + 1)]
    if not listed:
        raise ConfigError("seeds is empty, but must be a count of at least 1 or a list of seed numbers.")
    for seed in listed:
        if type(seed) is not int or not 0 <= seed <= MAX_SEED:
            raise ConfigError(f"seeds holds {seed!r}, but each must be a whole number from 0 to {MAX_SEED}.")
    _require_distinct("seeds", listed)
    return listed


def read_steps(steps: Any) -> int:
    """A budget, which may be written as 1e6."""
    require("steps", int(steps) if isinstance(steps, float) and steps.is_integer() else steps, Count)
    return int(steps)


def read_measures(metrics: Mapping[str, Measure] | None) -> Measures:
    if metrics is not None and not (isinstance(metrics, Mapping) and all(map(callable, metrics.values()))):
        raise ConfigError(
            f"metrics is {metrics!r}, but must map names to functions of (learner, state, key)."
        )
    return tuple((metrics or {}).items())


def read_sweep(
    learner: Learner, sweep: Mapping[str, Any] | None
) -> tuple[dict[str, list[Label]], list[Learner]]:
    """The labels along each swept field, and the learner at each point of their product."""
    if sweep is not None and not isinstance(sweep, Mapping):
        raise ConfigError(f"sweep is {sweep!r}, but must map field names to lists of values.")
    axes: dict[str, list[Label]] = {}
    values = {}
    for field, given in (sweep or {}).items():
        if field in DIMENSIONS + STATUS or not str(field).isascii():
            raise ConfigError(f"A field named {field!r} cannot become a dimension of a run. Rename it.")
        if isinstance(given, Mapping):
            axes[field], values[field] = [str(name) for name in given], list(given.values())
        elif isinstance(given, Iterable) and not isinstance(given, str):
            values[field] = [_plain(value) for value in given]
            axes[field] = _labels(field, values[field])
        if not values.get(field):
            raise ConfigError(f"sweep[{field!r}] is {given!r}, but must be a list of at least one value.")
        _require_distinct(f"sweep[{field!r}]", axes[field])
    if math.prod(map(len, values.values())) > MAX_LANES:
        raise ConfigError(f"The sweep has more than {MAX_LANES:,} points.")
    points = (dict(zip(values, point, strict=True)) for point in itertools.product(*values.values()))
    return axes, [checked(override(learner, point)) for point in points]


def evaluation_steps(learners: Sequence[Learner], steps: int, evaluations: int, first: int = 0) -> list[int]:
    """Evenly spaced steps after `first`, each a whole number of updates for every learner."""
    steps = read_steps(steps)
    require("evaluations", evaluations, Count)
    if evaluations > MAX_EVALUATIONS:
        raise ConfigError(f"evaluations is {evaluations:,}, but must be at most {MAX_EVALUATIONS:,}.")
    sizes = sorted({learner.steps_per_update for learner in learners})
    unit = math.lcm(*sizes)
    units = -(-steps // unit)
    if units * unit // sizes[0] > MAX_UPDATES:
        raise ConfigError(f"steps is {steps:,}, which is past the limit of {MAX_UPDATES:,} updates.")
    if units * unit - steps > max(sizes[-1], steps // 10):
        raise ConfigError(
            f"steps is {steps:,}, but the learners take {sizes} steps per update. To stop them together, "
            f"it must be near a multiple of {unit:,}."
        )
    if units * unit != steps:
        warnings.warn(
            f"{steps:,} steps rounded up to {units * unit:,}, a whole number of updates of {unit:,} steps.",
            stacklevel=3,
        )
    count = min(evaluations, units)
    return [first + unit * (units * index // count) for index in range(1, count + 1)]


def _plain(value: Any) -> Any:
    """NumPy and JAX scalars as Python's."""
    return (
        value.item() if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0 else value
    )


def _labels(field: str, values: list[Any]) -> list[Label]:
    if all(isinstance(value, numbers.Real) for value in values):
        return values
    labels = [str(getattr(value, "__name__", value)) for value in values]
    if any(" at 0x" in label for label in labels):
        raise ConfigError(
            f"The values of sweep[{field!r}] have no names. Pass a dict of them: {{'name': value}}."
        )
    return [*labels]


def _require_distinct(name: str, labels: Sequence[Label]) -> None:
    label, count = collections.Counter(labels).most_common(1)[0]
    if count > 1:
        raise ConfigError(f"{name} holds {label!r} {count} times, but each entry must be different.")
