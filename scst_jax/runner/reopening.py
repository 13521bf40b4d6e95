"""Opening a stored run, and continuing one."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scst_jax.agents.learner import Learner
from scst_jax.envs.config import ConfigError

from . import directory, hosts
from .descriptions import Missing, describe, differences, rebuild
from .directory import PathLike, StorageError
from .engine import unfinished
from .execution import Execution
from .loop import STATUS, Measure
from .plan import (
    Grid,
    Plan,
    Variant,
    checked,
    evaluation_steps,
    read_measures,
    read_steps,
)
from .run import Run, lane_numbers, tabulate
from .store import Store
from .training import CHECKPOINTS, METRICS, complete


def load(
    path: PathLike,
    learner: Learner | None = None,
    *,
    metrics: Mapping[str, Measure] | None = None,
    external: Any = (),
) -> Run:
    """Open a stored run. Its metrics are read at once, and its states when they are used.

    Metrics and arrays always open. A run that holds your own environment, network or functions can act or
    train again once you pass its `learner`, with anything that only its sweep or arms hold in `external`.
    """
    path = directory.as_path(path)
    config = directory.read_config(path)
    if "study" in config:
        runs = ", ".join(sorted(str(run.parent) for run in path.glob(f"runs/*/{directory.CONFIG}")))
        raise ConfigError(f"{path} holds the study {config['study']!r}. Load one of its runs: {runs}.")
    if learner is not None and (
        changed := list(differences(config["learner"], describe(checked(learner)), "learner"))
    ):
        raise ConfigError(
            f"This is not the learner that made {path}: {'; '.join(changed[:3])}. "
            "To go on with other settings, use scst.fork."
        )
    grid, store = Grid(**config["grid"]), Store(path / CHECKPOINTS)
    plan: Plan | Missing
    try:
        variants = tuple(
            Variant(rebuild(each["learner"], learner, (learner, external)), each["first_update"])
            for each in config["variants"]
        )
        for variant, each in zip(variants, config["variants"], strict=True):
            variant.layout.require(
                each["state"], f"The states in {path} do not fit this learner, or JAX's settings"
            )
        plan = Plan(grid, variants, read_measures(metrics))
    except Missing as missing:
        if learner is not None:
            raise
        plan = missing
    run = Run(*tabulate(grid, store), config, path, {}, lane_numbers(grid), store, plan)
    if not run.finished and (path / METRICS).exists():  # It may know more than the checkpoints that are left.
        stored = directory.read_dataset(path / METRICS).assign_coords(grid.coords).reindex(step=grid.steps)
        behind = run.status["steps_done"] < stored["steps_done"]
        run.status = stored[STATUS].where(behind, run.status)
        run.metrics = (
            stored.drop_vars(STATUS).where(behind, run.metrics) if run.metrics else stored.drop_vars(STATUS)
        )
    return run


def resume(
    run: PathLike | Run,
    learner: Learner | None = None,
    *,
    steps: int | None = None,
    metrics: Mapping[str, Measure] | None = None,
    external: Any = (),
    **execution: Any,
) -> Any:
    """Continue a run, or a whole study, exactly where it stopped. Finished work is skipped.

    Args:
        run: A folder, or a `Run`.
        learner: As for `load`.
        steps: A larger total budget, to extend the run. For a fork it counts from the fork.
        metrics: Your own metrics again, if a stored run had any.
        external: As for `load`.
        **execution: The fields of `Execution`.
    """
    options = Execution.of(execution)
    if not isinstance(run, Run):
        path, plan = directory.as_path(run), None
    elif len(run.lanes) != len(Grid(**run.config["grid"]).lanes):
        raise ConfigError("Only a whole run can be resumed. To continue a selection, use scst.fork.")
    elif run.path is None:
        return _continue(
            run, steps, options, run._store.copy()
        )  # The run that we were given stays as it was.
    else:
        path, plan = run.path, run._plan if learner is None and metrics is None else None
    if "study" in directory.read_config(path):
        from scst_jax.studies import resume_study

        if steps is not None:
            raise ConfigError(f"{path} holds a study, whose protocol fixes its steps. Fork one of its runs.")
        return resume_study(path, external, **execution)

    with directory.locked(path, new=False):
        stored = load(path, learner, metrics=metrics, external=external)
        if isinstance(plan, Plan):
            stored._plan = dataclasses.replace(plan, grid=Grid(**stored.config["grid"]))
        hosts.once(stored._store.sweep)
        in_memory = (
            isinstance(run, Run) and not (path / CHECKPOINTS).exists() and run.status.equals(stored.status)
        )
        return _continue(stored, steps, options, run._store.copy() if in_memory else stored._store)  # type: ignore[union-attr]


def _continue(run: Run, steps: int | None, options: Execution, store: Store) -> Run:
    plan, config = run.plan, run.config
    if [name for name, _ in plan.measures] != config["metrics"]:
        raise ConfigError(
            f"The run has the metrics {config['metrics']} of your own. Pass the same as `metrics=`."
        )
    if steps is not None:
        plan = dataclasses.replace(plan, grid=_extended(plan, steps))
        config = config | {"grid": dataclasses.asdict(plan.grid)}
    kept = any(map(store.history, plan.grid.lanes)) or (store.folder and store.folder.exists())
    if not kept and run.status["steps_done"].max() > plan.grid.first_step:
        raise StorageError(f"{run.path} has no checkpoints to continue from.")
    plan.check()
    store.verify(plan.grid.lanes)
    if config["parent"] and not all(map(store.history, plan.grid.lanes)):
        raise StorageError(
            f"{run.path} has no sound checkpoint of some seeds. Fork them again from the parent."
        )
    now, then = directory.environment(options.chosen_devices[0]), config["environment"]
    if (changed := {key: value for key, value in now.items() if value != then[key]}) and unfinished(
        plan, store
    ):
        warnings.warn(
            f"The run began with other {', '.join(changed)}, so its rounding may differ.", stacklevel=3
        )
        config = config | {"resumed_with": [*config.get("resumed_with", ()), changed]}
    if run.path and config != run.config:
        hosts.once(lambda: directory.write_config(Path(str(run.path)), config))
    return complete(plan, store, config, run.path, options)


def _extended(plan: Plan, steps: int) -> Grid:
    """The grid with more evaluations, as far apart as before."""
    grid, steps = plan.grid, read_steps(steps)
    planned = grid.steps[-1] - grid.first_step
    if steps <= planned - max(variant.learner.steps_per_update for variant in plan.variants):
        raise ConfigError(f"steps is {steps:,}, but it is the run's total, which is already {planned:,}.")
    if steps <= planned:
        return grid
    evaluations = min(max(1, round(len(grid.steps) * (steps - planned) / planned)), 1000)
    learners = [variant.learner for variant in plan.variants]
    more = evaluation_steps(learners, steps - planned, evaluations, grid.steps[-1])
    return dataclasses.replace(grid, steps=grid.steps + more)
