"""Starting a run, and taking it to its end."""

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
from .descriptions import describe, holds_external
from .directory import PathLike
from .engine import execute
from .execution import Execution
from .loop import Measure, advance, empty_tally, metric_names
from .plan import (
    Grid,
    Plan,
    Variant,
    checked,
    evaluation_steps,
    read_measures,
    read_seeds,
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
        learner = ", learner" * holds_external(run.config["variants"])
        how = f"scst.resume({str(run.path)!r}{learner})" if run.path else "scst.resume(sys.last_value.run)"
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
        return complete(plan, store, config, path, options)


def complete(plan: Plan, store: Store, config: dict[str, Any], path: Path | None, options: Execution) -> Run:
    """Train what is left of a plan, and write its results."""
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
        from scst_jax.run_reports import report_run

        hosts.once(lambda: report_run(run))
    return run
