"""What is shown of a run: its final values, and its curves."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots, stats
from scst_jax.reports import Picture, Table, number, span, write_report
from scst_jax.runner.run import Run

MOST_CURVES = 24


def final_metrics(metrics: xr.Dataset) -> list[dict[str, Any]]:
    """Each metric's mean and interval at the last step, for each condition."""
    finals = []
    for condition, last in plots.conditions(metrics.isel(step=-1)):
        for name, values in last.items():
            if values.notnull().any() or name == "eval_return":
                value, low, high, seeds, dropped = stats.interval(values, resamples=2000, drop_failed=True)
                estimate = {"mean": value, "interval": [low, high], "seeds": seeds, "left_out": dropped}
                finals.append({"condition": condition, "metric": name, **estimate})
    return finals


def final_table(finals: Sequence[dict[str, Any]]) -> Table:
    rows = [
        [each["condition"], each["metric"], number(each["mean"]), span(*each["interval"]), _seeds(each)]
        for each in finals
    ]
    skip = 0 if any(row[0] for row in rows) else 1
    columns = ["condition", "metric", "mean", "95% interval", "seeds"]
    return Table("At the last step", columns[skip:], [row[skip:] for row in rows])


def overview(run: Run) -> Table:
    """The final returns, or every metric of a learner that has none."""
    returns = [name for name in run.metrics if str(name).endswith("return")]
    metrics = run.metrics[returns] if returns else run.metrics
    table = final_table(final_metrics(metrics if "seed" in metrics.dims else metrics.expand_dims("seed")))
    return table if run.finished else table._replace(note="This run has not finished.")


def _seeds(counts: dict[str, Any]) -> str:
    return f"{counts['seeds']}" + (f" ({counts['left_out']} left out)" if counts["left_out"] else "")


def report_run(run: Run) -> None:
    """Write the report of a stored run in its folder."""
    assert run.path is not None
    finals, grid, learner = final_metrics(run.metrics), run.config["grid"], run.config["learner"]
    device = run.config["environment"]["device"]
    lead = [f"{len(grid['seeds'])} seeds, {grid['steps'][-1]:,} steps each, on {device}."]
    lead += ["This run has not finished."] * (not run.finished)
    lead += [f"Went non-finite: {json.dumps(failure)}." for failure in run.failures[:20]]

    def pictures() -> Iterable[Picture]:
        names = sorted(map(str, run.metrics), key=lambda name: not name.endswith("return"))
        if not names or len(run.lanes) // len(grid["seeds"]) > MOST_CURVES:
            return
        rows = -(-len(names) // 3)
        figure = Figure((11, 2.4 * rows))
        figure.subplots_adjust(
            0.07, 0.5 / (2.4 * rows), 0.98, 1 - 0.2 / (2.4 * rows), wspace=0.3, hspace=0.35
        )
        for index, name in enumerate(names):
            plots.curves(run.metrics[name], figure.add_subplot(rows, 3, index + 1), legend=index == 0)
        yield Picture("curves", figure, "Means over seeds, with 95% seed-bootstrap bands.")

    summary = {"finished": run.finished, "failures": run.failures, "final": finals}
    title = f"{learner.get('type') or learner['external']}: {run.path.absolute().name}"
    shown = {key: value for key, value in run.config.items() if key != "variants"}
    write_report(run.path, title, lead, summary, [final_table(finals)], pictures, shown)
