"""The one training loop: pure, and for one seed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from scst_jax.agents.learner import Average, Learner, Stream
from scst_jax.envs.config import ConfigError

Measure = Callable[[Any, Any, PRNGKeyArray], Any]
"""A user's metric: `function(learner, state, key)` gives a number, or a dict of numbers."""
Measures = tuple[tuple[str, Measure], ...]

DIMENSIONS, STATUS = ["arm", "seed", "step"], ["steps_done", "failed_step"]
"""Names that a run's dataset already uses."""


class Tally(NamedTuple):
    """Training metrics summed since the last evaluation."""

    totals: Float[Array, " metrics"]
    weights: Float[Array, " metrics"]
    failed_at: Int[Array, ""]
    """The number of updates after which a metric was first not finite, or 0."""


# Both are jitted so that finding the metrics' names and building the loop share one trace.


@jax.jit
def traced_update(learner: Learner, state: Any, iteration: Int[Array, ""]) -> tuple[Any, dict[str, Average]]:
    state, metrics = learner.update(state, iteration)
    return state, {name: x if isinstance(x, Average) else Average(x, 1) for name, x in metrics.items()}


@jax.jit(static_argnums=3)
def traced_evaluate(learner: Learner, state: Any, key: PRNGKeyArray, measures: Measures) -> tuple[dict, dict]:
    extra: dict[str, Any] = {}
    for name, function in measures:
        value = function(learner, state, Stream.MEASUREMENT.key(key))
        extra |= (
            {f"{name}_{part}": x for part, x in value.items()} if isinstance(value, dict) else {name: value}
        )
    return learner.evaluate(state, key), extra


def metric_names(learner: Learner, state: Any, measures: Measures) -> tuple[list[str], list[str]]:
    """The training metrics and the evaluation metrics, in the order of `advance`'s columns."""
    trained = traced_update.eval_shape(learner, state, jax.ShapeDtypeStruct((), jnp.int32))[1]
    own, extra = traced_evaluate.eval_shape(learner, state, jax.eval_shape(jax.random.key, 0), measures)
    seen = {*DIMENSIONS, *STATUS}
    for name, value in [
        *((name, mean.total) for name, mean in trained.items()),
        *own.items(),
        *extra.items(),
    ]:
        if name in seen or not (str(name).isidentifier() and name.isascii()):
            raise ConfigError(
                f"A metric is named {name!r}, but each needs an ASCII identifier that is not in use."
            )
        if getattr(value, "shape", None) != ():
            raise ConfigError(f"The metric {name!r} is {value}, but must be a scalar or a dict of scalars.")
        seen.add(name)
    return [*trained], [*own, *extra]


def empty_tally(metrics: int) -> Tally:
    return Tally(jnp.zeros(metrics, jnp.float32), jnp.zeros(metrics, jnp.float32), jnp.int32(0))


def advance(
    learner: Learner,
    key: PRNGKeyArray,
    state: Any,
    tally: Tally,
    start: Int[ArrayLike, ""],
    stop: Int[ArrayLike, ""],
    marks: Int[Array, " rows"],
    measures: Measures,
) -> tuple[Any, Tally, Float[Array, "rows metrics"]]:
    """Run updates `start` to `stop`, writing a row of metrics whenever the count of updates reaches a mark.

    The bounds and marks are data, so one compilation serves every budget and every way to cut it in chunks.
    """

    def vector(values: Any) -> Array:
        return jnp.array([jnp.float32(value) for value in values], jnp.float32)

    def failure(failed_at: Array, values: Array, count: Array) -> Array:
        return jnp.where((failed_at == 0) & ~jnp.isfinite(values).all(), count, failed_at)

    def iterate(iteration: Array, now: tuple[Any, Tally, Array, Array]) -> tuple[Any, Tally, Array, Array]:
        state, tally, rows, row = now
        iteration = jax.lax.convert_element_type(iteration, jnp.int32)
        state, metrics = traced_update(learner, state, iteration)
        totals, weights = (vector(mean[part] for mean in metrics.values()) for part in range(2))
        count = iteration + 1
        tally = Tally(tally.totals + totals, tally.weights + weights, failure(tally.failed_at, totals, count))

        def record() -> tuple[Tally, Array, Array]:
            evaluation = traced_evaluate(learner, state, Stream.EVALUATION.key(key, count), measures)
            own, extra = (vector(part.values()) for part in evaluation)
            failed_at = failure(tally.failed_at, own, count)
            values = jnp.concatenate([tally.totals / tally.weights, own, extra])
            # A policy of NaNs still picks actions, so its returns would look like results.
            values = jnp.where(failed_at == 0, values, jnp.nan)
            return empty_tally(len(totals))._replace(failed_at=failed_at), rows.at[row].set(values), row + 1

        return state, *jax.lax.cond(count == marks[row], record, lambda: (tally, rows, row))

    columns = sum(map(len, metric_names(learner, state, measures)))
    rows = jnp.zeros((len(marks), columns), jnp.float32)
    return jax.lax.fori_loop(start, stop, iterate, (state, tally, rows, jnp.int32(0)))[:3]
