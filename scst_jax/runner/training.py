"""Starting, reopening and continuing runs."""

import contextlib
import dataclasses
import signal
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from scst_jax.agents.learner import Learner
from scst_jax.envs.batch import nbytes
from scst_jax.envs.config import ConfigError

from . import directory, hosts
from .blocks import lanes_that_fit
from .descriptions import Missing, describe, differences, rebuild
from .directory import PathLike, StorageError
from .engine import execute, unfinished
from .execution import Execution
from .loop import STATUS, Measure, advance, empty_tally, metric_names
from .plan import (
    Grid,
    Plan,
    Variant,
    checked,
    evaluation_steps,
    read_measures,
    read_seeds,
    read_steps,
    read_sweep,
    strengthen,
)
from .run import Run, lane_numbers, tabulate
from .store import Store

METRICS, CHECKPOINTS = "metrics.nc", "checkpoints"
EVALUATIONS = 16


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped training. `run` holds all that was done, and can be resumed."""

    def __init__(self, run: Run, number: int):
        self.run, self.signal = run, number
        how = f"scst.resume({str(run.path)!r})" if run.path else "scst.resume(sys.last_value.run)"
        super().__init__(f"Stopped by {signal.Signals(number).name}. Continue with {how}.")


def train(
    learner: Learner,
    seeds: int | Iterable[int] = 1,
    *,
    steps: int,
    sweep: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    evaluations: int = EVALUATIONS,
    metrics: Mapping[str, Measure] | None = None,
    **execution: Any,
) -> Run:
    """Train many seeds in one call, on every core or accelerator.

    Args:
        learner: What to train, such as `agents.PPO(env)`.
        seeds: A count, meaning seeds 0 to n - 1, or a list of seed numbers.
        steps: Agent decisions for each seed, rounded up to a whole number of updates.
        sweep: Values for fields of the learner, by dotted path. Each field becomes a dimension.
        out: A new folder for the config, metrics, checkpoints and report.
        evaluations: How many evenly spaced times to evaluate and record metrics.
        metrics: Your own `function(learner, state, key)` by name, called at each evaluation.
        **execution: The fields of `Execution`, such as `callback` and `progress`.
    """
    options, seeds = Execution.of(execution), read_seeds(seeds)
    axes, learners = read_sweep(checked(learner), sweep)
    grid = Grid(axes, seeds, evaluation_steps(learners, steps, evaluations))
    return launch(
        Plan(grid, tuple(map(Variant, learners)), read_measures(metrics)), describe(learner), out, options
    )


def train_fn(
    learner: Learner,
    steps: int,
    *,
    evaluations: int = EVALUATIONS,
    metrics: Mapping[str, Measure] | None = None,
) -> Callable[[PRNGKeyArray], tuple[Any, dict[str, Array]]]:
    """Training as a pure function from a key to the final state and metrics, for your own transforms.

    It is the loop that `train` runs, where seed n has the key `jax.random.key(n)`.
    """
    learner, measures = strengthen(checked(learner)), read_measures(metrics)
    at = np.array(evaluation_steps([learner], steps, evaluations))
    marks = (at // learner.steps_per_update).astype(np.int32)

    def run(key: PRNGKeyArray) -> tuple[Any, dict[str, Array]]:
        if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.wrap_key_data(key)
        state = learner.init(key)
        trained, evaluated = metric_names(learner, state, measures)
        tally = empty_tally(len(trained))
        state, _, rows = advance(
            learner, key, state, tally, 0, int(marks[-1]), jax.numpy.array(marks), measures
        )
        step = jax.numpy.array(at.astype(np.int32 if at[-1] < 2**31 else np.float32))
        return state, dict(zip([*trained, *evaluated], rows.T, strict=True)) | {"step": step}

    return run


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
    return _complete(plan, store, config, run.path, options)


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


def launch(
    plan: Plan,
    base: Any,
    out: PathLike | None,
    options: Execution,
    parent: dict[str, Any] | None = None,
    inherit: Callable[[Store], None] | None = None,
) -> Run:
    """Begin a checked plan. `inherit` puts the lanes' starting states in the store, if they have a parent."""
    path = None if out is None else directory.as_path(out)
    if path is not None:
        directory.require_unused(path)
    if jax.process_count() > 1 and (path is None or options.checkpoint_every is None):
        raise ConfigError(
            "Several processes need `out`, a folder that all of them can reach, and checkpoints."
        )
    for variant in plan.variants:
        lanes_that_fit(nbytes(variant.layout.packed), options)
    plan.check()
    config = {
        "learner": base,
        "grid": dataclasses.asdict(plan.grid),
        "variants": [
            {
                "learner": describe(each.learner),
                "first_update": each.first_update,
                "state": each.layout.signature,
            }
            for each in plan.variants
        ],
        "metrics": [name for name, _ in plan.measures],
        "parent": parent,
        "environment": directory.environment(options.chosen_devices[0]),
    }
    with contextlib.nullcontext() if path is None else directory.locked(path, new=True):
        store = Store(path / CHECKPOINTS if path and options.checkpoint_every is not None else None)
        if inherit is not None:
            inherit(store)
            store.synchronize()
        if path is not None:  # Last, so that a folder with a config can always be resumed.
            hosts.once(lambda: directory.write_config(path, config))
        return _complete(plan, store, config, path, options)


def _complete(plan: Plan, store: Store, config: dict[str, Any], path: Path | None, options: Execution) -> Run:
    outcome = execute(plan, store, options)
    if outcome.block_size:  # Rounding depends on it, and it is known only once the programs are compiled.
        config = config | {"environment": config["environment"] | {"block_size": outcome.block_size}}
    seconds = {"compile": outcome.compile_seconds, "train": outcome.train_seconds}
    run = Run(*tabulate(plan.grid, store), config, path, seconds, lane_numbers(plan.grid), store, plan)
    if failures := run.failures:
        named = "; ".join(
            ", ".join(f"{key} {value}" for key, value in each.items()) for each in failures[:10]
        )
        warnings.warn(
            f"{len(failures)} of {len(run.lanes)} seeds went non-finite, and have NaN metrics from then on: "
            f"{named}. See run.failures.",
            RuntimeWarning,
            stacklevel=4,
        )
    if path is not None and hosts.is_first():
        directory.write_config(path, config)
        directory.write_dataset(path / METRICS, run.metrics.merge(run.status))
    if outcome.stopped_by is not None:
        raise Interrupted(run, outcome.stopped_by)
    if path is not None and options.report:
        from scst_jax.reports import report_run

        hosts.once(lambda: report_run(run))
    return run
