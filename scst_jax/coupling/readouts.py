"""Labelled tables of a continual learner's results."""

import functools
from collections.abc import Iterable
from typing import Any

import xarray as xr

from scst_jax.agents.continual import Continual, ContinualState, undo_write
from scst_jax.runner.loop import Measure
from scst_jax.runner.run import Run


def measured(run: Run, function: Measure) -> xr.Dataset:
    """`run.measure`, where the arms of a fork that has since been continued are still called `arm`."""
    found = run.measure(function).reset_coords(drop=True)
    return found.rename({dim: "arm" for dim in found.dims if str(dim).endswith("parent_arm")})


def _along(vectors: xr.Dataset, dim: str, labels: Iterable[Any]) -> xr.Dataset:
    renamed = {name: array.rename({f"{name}_dim0": dim}) for name, array in vectors.items()}
    return xr.Dataset(renamed, {dim: list(labels)})


def _any_learner(run: Run) -> Continual:
    learner = run.plan.variant(run.lanes[0]).learner
    assert isinstance(learner, Continual)
    return learner


def by_label(run: Run, split: str = "validation", *, undone: bool = False) -> xr.Dataset:
    """For each `label`: its `examples`, `correct` predictions, summed `loss`, and whether it is `old`.

    A class that has not been seen has no examples. With `undone`, the latest update's write is left out.
    """
    return _along(measured(run, _label_reader(split, undone)), "label", _any_learner(run).tasks.names)


@functools.cache  # The same function finds its program compiled.
def _label_reader(split: str, undone: bool) -> Measure:
    def read(learner: Continual, state: ContinualState, _: Any) -> Any:
        panel = learner.panel(undo_write(state) if undone else state, split)
        return panel.by_label() | {"old": panel.old.astype("float32")}

    return read


def scores(labels: xr.Dataset) -> xr.Dataset:
    """Correct counts and minus the mean cross-entropy, from a table like `by_label`'s. Higher is better."""

    def total(values: xr.DataArray) -> xr.DataArray:
        return values.sum("label", skipna=False)

    correct, old = total(labels["correct"]), total(labels["correct"] * labels["old"])
    return xr.Dataset(
        {
            "correct": correct,
            "old_correct": old,
            "current_correct": correct - old,
            "negative_cross_entropy": -total(labels["loss"]) / total(labels["examples"]),
        }
    )


def consultations(run: Run) -> xr.Dataset:
    """The `outcome`, `reason`, `norm`, `least_margin` and `frame_rows` of each `consultation`, by step."""
    return _along(measured(run, _log), "consultation", _any_learner(run).consultations)


def _log(_: Continual, state: ContinualState, __: Any) -> Any:
    return state.writes.log._asdict()
