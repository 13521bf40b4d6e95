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
from matplotlib.figure import Figure
from PIL import Image

from scst_jax import plots
from scst_jax.runner import directory

SUMMARY, REPORT, FIGURES = "summary.json", "report.html", "figures"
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
