"""The result of training: labelled metrics, and states that load on demand."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import xarray as xr
from flax import traverse_util

from scst_jax.agents.learner import Learner, Stream
from scst_jax.agents.parameters import leaves_by_path, signature
from scst_jax.envs.config import ConfigError, unknown

from .blocks import Block, Group, Task, make_groups, map_blocks
from .checkpoints import History
from .descriptions import Missing
from .directory import StorageError
from .engine import start
from .execution import Execution
from .layout import Arrays, Layout
from .loop import Measure
from .plan import Grid, Plan
from .store import Store

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(eq=False, repr=False)
class Run:
    """Every seed of a call to `train`, `fork`, `resume` or `load`."""

    metrics: xr.Dataset
    """Dimensions (any arm and swept fields, seed, step). Training metrics average the steps since the
    evaluation before. A seed's entries are NaN once it has failed, and where it has not yet trained."""
    status: xr.Dataset
    """For each seed, `steps_done`, and `failed_step`: the step at which it went non-finite, or 0."""
    config: dict[str, Any]
    """What `config.json` holds."""
    path: Path | None
    seconds: dict[str, float]
    """How long the call that made this object took to `compile` and to `train`."""
    _lanes: xr.DataArray
    _store: Store
    _plan: Plan | Missing
    """Or the reason why the learner could not be rebuilt."""

    @property
    def plan(self) -> Plan:
        if isinstance(self._plan, Missing):
            raise self._plan
        return self._plan

    @property
    def lanes(self) -> list[int]:
        return [int(lane) for lane in self._lanes.values.ravel()]

    @property
    def coords(self) -> dict[str, list[Any]]:
        """The labels along each leading axis."""
        return {str(name): self._lanes[name].values.tolist() for name in self._lanes.dims}

    @property
    def finished(self) -> bool:
        """Whether every seed has reached the last step."""
        return bool((self.status["steps_done"] >= self.config["grid"]["steps"][-1]).all())

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The labels and step of each seed that went non-finite."""
        grid, steps = Grid(**self.config["grid"]), self.status["failed_step"].values.ravel()
        return [
            grid.labels(lane) | {"step": int(step)}
            for lane, step in zip(self.lanes, steps, strict=True)
            if step
        ]

    @property
    def learner(self) -> Learner:
        """The learner, once any sweep or arm has been selected."""
        variants = set(map(self.plan.variant, self.lanes))
        if len(variants) > 1:
            raise ConfigError(f"This run has {len(variants)} learners. Select one with run.sel(...).")
        return variants.pop().learner

    def sel(self, labels: Mapping[str, Any] | None = None, **named: Any) -> "Run":
        """Some seeds, arms or swept values, as in xarray: `run.sel(seed=[0, 1], arm="control")`."""
        labels, coords = {**(labels or {}), **named}, self.coords
        for name, wanted in labels.items():
            if name not in coords:
                raise unknown("dimension", name, coords)
            if isinstance(wanted, slice):
                continue
            if isinstance(coords[name][0], str):  # Values that are not all numbers are labelled as text.
                labels[name] = wanted = (
                    [*map(str, wanted)] if isinstance(wanted, list | np.ndarray) else str(wanted)
                )
            for label in np.ravel(wanted).tolist():
                if label not in coords[name]:
                    raise unknown(name, label, map(str, coords[name][:20]))
        chosen = {"metrics": self.metrics.sel(labels), "status": self.status.sel(labels)}
        return dataclasses.replace(self, **chosen, _lanes=self._lanes.sel(labels))  # type: ignore[arg-type]

    @functools.cached_property
    def state(self) -> Any:
        """The learner's state, with the leading axes of `metrics`. Use `sel` first to load only a part.

        If the learner could not be rebuilt, this is the same arrays in nested dicts.
        """
        arrays = list(map(self.arrays(), self.lanes))
        if any(signature(each) != signature(arrays[0]) for each in arrays):
            raise ConfigError("This run's states differ in structure. Select alike ones with run.sel(...).")
        stacked = jax.tree.map(lambda *xs: np.stack(xs).reshape(self._lanes.shape + xs[0].shape), *arrays)
        if isinstance(self._plan, Missing):
            return traverse_util.unflatten_dict(stacked, sep="/")
        return self._plan.variant(self.lanes[0]).layout.unpack(stacked)

    def arrays(self) -> Callable[[int], Arrays]:
        """A reader of each lane's packed state. A seed that has not begun has its initial state."""
        grid, absent = Grid(**self.config["grid"]), []
        for lane, done in zip(self.lanes, self.status["steps_done"].values.ravel(), strict=True):
            history = self._store.history(lane)
            if (history.step if history else 0) < done:
                raise StorageError(
                    f"{self.path} has no sound checkpoint of {grid.labels(lane)} at step {done:,}. "
                    "If it has earlier ones, scst.resume trains on from there."
                )
            absent += [lane] * (history is None)
        initial = {}
        if absent:
            groups, tasks = make_groups(self.plan, absent), {"start": Task(start)}
            initial = map_blocks(
                groups, lambda _: tasks, lambda block: block.unstack(block("start")), Execution()
            )
        return lambda lane: initial[lane] if lane in initial else self._store.arrays(lane)

    def measure(self, function: Measure, **execution: Any) -> xr.Dataset:
        """Apply `function(learner, state, key)` to each seed's latest state, compiled and in parallel.

        It returns an array or a dict of arrays. One seed gets the same key in every arm and sweep.
        """
        read = self.arrays()

        def tasks(group: Group) -> dict[str, Task]:
            layout = group.variant.layout
            return {"measure": Task(_measure, (layout, function), layout.packed)}

        def job(block: Block) -> list[Arrays]:
            return block.unstack(block("measure", block.stack(list(map(read, block.lanes)))))

        results = map_blocks(make_groups(self.plan, self.lanes), tasks, job, Execution.of(execution))
        return (
            self.labelled(results).where(self.status["failed_step"] == 0)
            if self.failures
            else self.labelled(results)
        )

    def labelled(self, results: Mapping[int, Arrays], inner: tuple[str, ...] = ()) -> xr.Dataset:
        """Each lane's arrays under this run's labels, padded to one shape. `inner` names the first axes."""
        variables = {}
        for name in dict.fromkeys(name for lane in self.lanes for name in results[lane]):
            found = {
                index: results[lane][name] for index, lane in enumerate(self.lanes) if name in results[lane]
            }
            shape = tuple(map(max, zip(*(array.shape for array in found.values()), strict=True)))
            dtype = np.result_type(*{array.dtype for array in found.values()})
            joined = np.full((self._lanes.size, *shape), np.nan if dtype.kind == "f" else 0, dtype)
            for index, array in found.items():
                joined[index, ...][tuple(map(slice, array.shape))] = array
            extra = [f"{name}_dim{axis}" for axis in range(len(shape) - len(inner))]
            dims = (*self._lanes.dims, *inner[: len(shape)], *extra)
            variables[name] = dims, joined.reshape(self._lanes.shape + shape)
        return xr.Dataset(variables, self._lanes.coords)

    def plot(self, metric: str = "eval_return", **options: Any) -> "Axes":
        """A metric's curves with their intervals. The options are those of `plots.curves`."""
        from scst_jax import plots

        if not isinstance(metric, str) or metric not in self.metrics:
            raise unknown("metric", metric, map(str, self.metrics))
        return plots.curves(self.metrics[metric], **options)

    def _repr_html_(self) -> str:
        from scst_jax.run_reports import overview

        table = overview(self)
        return table._replace(note=f"{table.note} {repr(self).strip('<>')}.".strip())._repr_html_()

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}: {size}" for name, size in self.metrics.sizes.items())
        notes = ["unfinished"] * (not self.finished) + [f"{len(self.failures)} failed"] * bool(self.failures)
        return f"<Run ({'; '.join([sizes, *notes])}) with metrics {', '.join(map(str, self.metrics))}>"


def _measure(
    learner: Learner, seed: Any, arrays: Arrays, _: Any, layout: Layout, function: Measure
) -> Arrays:
    result = function(learner, layout.unpack(arrays), Stream.MEASUREMENT.key(jax.random.key(seed)))
    return {path.replace("/", "_") or "value": leaf for path, leaf in leaves_by_path(result).items()}


def lane_numbers(grid: Grid) -> xr.DataArray:
    return xr.DataArray(np.array(grid.lanes).reshape(grid.shape), grid.coords, list(grid.coords))


def tabulate(grid: Grid, store: Store) -> tuple[xr.Dataset, xr.Dataset]:
    """A run's metrics and status, from its lanes' histories."""
    histories = [store.history(lane) or History(0, grid.first_step, 0) for lane in grid.lanes]
    names = sorted({name for history in histories for name in history.names})
    table = np.full((len(names), len(histories), len(grid.steps)), np.nan, np.float32)
    for lane, history in enumerate(histories):
        table[[names.index(name) for name in history.names], lane, : len(history.rows)] = history.rows.T
    dims = list(grid.coords)
    metrics = {
        name: ([*dims, "step"], values.reshape(*grid.shape, -1))
        for name, values in zip(names, table, strict=True)
    }
    status = {
        "steps_done": (dims, np.reshape([history.step for history in histories], grid.shape)),
        "failed_step": (dims, np.reshape([history.failed_step for history in histories], grid.shape)),
    }
    return xr.Dataset(metrics, grid.coords | {"step": grid.steps}), xr.Dataset(status, grid.coords)
