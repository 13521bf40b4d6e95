"""`summary.json`, figures and a self-contained `report.html`."""

import base64
import io
import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
import xarray as xr
from matplotlib.figure import Figure
from PIL import Image

from scst_jax import plots, stats
from scst_jax.runner import directory
from scst_jax.runner.run import Run

SUMMARY, REPORT, FIGURES = "summary.json", "report.html", "figures"
MOST_CURVES = 24
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("scst_jax", ""), autoescape=True, undefined=jinja2.StrictUndefined
)


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def _repr_html_(self) -> str:
        return TEMPLATES.get_template("table.html").render(table=self)


class Picture(NamedTuple):
    name: str
    """Its file's name, without the suffix."""
    figure: Figure
    caption: str
    animation: tuple[Callable[[int], None], int] | None = None
    """A function that draws a frame on the figure, and the number of frames. The file is then a GIF."""

    def image(self) -> tuple[str, bytes]:
        """Its format and contents."""
        file = io.BytesIO()
        if self.animation is None:
            self.figure.savefig(file, format="png", dpi=130)
            return "png", file.getvalue()
        (draw, count), frames = self.animation, []
        for frame in range(count):
            draw(frame)
            self.figure.savefig(png := io.BytesIO(), format="png", dpi=80)
            self.figure.set_layout_engine("none")  # Later frames keep the first one's layout.
            frames.append(Image.open(png).convert("RGB"))
        frames[0].save(file, "gif", save_all=True, append_images=frames[1:], duration=150, loop=0)
        return "gif", file.getvalue()


def number(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.4g}"


def span(low: float | None, high: float | None) -> str:
    return f"[{number(low)}, {number(high)}]" if number(low) and number(high) else ""


def write_report(
    folder: Path,
    title: str,
    lead: Sequence[str],
    summary: dict[str, Any],
    tables: Sequence[Table],
    pictures: Callable[[], Iterable[Picture]],
    config: dict[str, Any],
) -> None:
    """Write the three outputs. All text is escaped, and `pictures` is called in the house style."""
    # JSON has no NaN or infinity, so they are written as null.
    directory.write_json(folder / SUMMARY, json.loads(json.dumps(summary), parse_constant=lambda _: None))
    images = []
    with matplotlib.rc_context(plots.STYLE):
        for picture in pictures():
            kind, data = picture.image()
            directory.write(folder / FIGURES / f"{picture.name}.{kind}", data)
            images.append((kind, base64.b64encode(data).decode(), picture.caption))
    text = TEMPLATES.get_template(REPORT).render(
        title=title, lead=lead, tables=tables, images=images, config=json.dumps(config, indent=1)
    )
    directory.write(folder / REPORT, text)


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
