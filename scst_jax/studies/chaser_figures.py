"""The chaser study's figures, and its animation of an episode."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from scst_jax import plots
from scst_jax.envs.chaser import ROLES, SIDE, VISION
from scst_jax.reports import Picture

from .chaser_claims import LOW_VISION, by_architecture, cell
from .chaser_tables import CONTROLS

TRAIL = 8


def _panels(titles: list[str], rows: int = 1, height: float = 2.9) -> tuple[Figure, np.ndarray]:
    figure = Figure((max(4.5, 2.9 * len(titles)), height * rows), layout="constrained")
    axes = figure.subplots(rows, len(titles), squeeze=False, sharey="row")
    for ax, title in zip(axes[0], titles, strict=True):
        ax.set_title(title)
    return figure, axes


def _dots(cells: dict[str, xr.DataArray], ax: Axes, label: str) -> None:
    values = xr.concat(list(cells.values()), xr.DataArray(list(cells), dims="arm"))
    plots.dots(values, ax).set(xticklabels=[name.replace(" ", "\n") for name in cells], ylabel=label)
    if not ax.get_subplotspec().is_first_col():  # type: ignore[union-attr]
        ax.set_ylabel("")


def figures(results: xr.Dataset) -> Iterator[Picture]:
    found = by_architecture(results)
    figure, (axes,) = _panels([*found])
    for ax, own in zip(axes, found.values(), strict=True):
        plots.curves(own["curve"].rename(task="arm"), ax, each_seed=True, legend=ax is axes[0])
        ax.set_ylabel("collisions" * (ax is axes[0]))
    yield Picture("learning", figure, "Each seed's chaser against the random explorer, through training.")

    figure, grid = _panels([*found], rows=2)
    for column, own in zip(grid.T, found.values(), strict=True):
        for ax, measure, label in zip(
            column, ("held_out", "unseen"), ("all steps", "out of sight"), strict=True
        ):
            cells = {each: cell(own, f"sharing_{measure}", networks=each) for each in CONTROLS}
            _dots(
                cells | {"non- social": cell(own, f"sharing_{measure}", "non-social")},
                ax,
                f"top correlation, {label}",
            )
            ax.set_ylim(-0.15, 1.02)
    caption = (
        "Held-out sharing of social pairs beside its controls: each seed, and the mean with its 95% interval."
    )
    yield Picture("sharing", figure, caption)

    figure, (axes,) = _panels([*found])
    for ax, own in zip(axes, found.values(), strict=True):
        for networks, color, marker in zip(CONTROLS, plots.COLORS, "os^D", strict=False):
            vision, sharing = (
                cell(own, measure, networks=networks) for measure in ("vision", "sharing_report")
            )
            ax.scatter(vision, sharing, marker=marker, facecolors="none", edgecolors=color, label=networks)
        ax.axvline(LOW_VISION, color="gray", linestyle=":")
        ax.set(xlabel="vision in self-play", xlim=(0, 1), ylim=(0, 1.02))
    axes[0].set_ylabel("residual top correlation")
    axes[0].legend()
    caption = (
        "The report's headline statistic by social pair. Left of the line, it takes sharing for internal."
    )
    yield Picture("vision", figure, caption)

    if len(found) > 1:
        yield _geometry(results["cka"])

    figure, grid = _panels([*found], rows=2)
    for (top, bottom), own in zip(grid.T, found.values(), strict=True):
        cells = {
            each: cell(own, "partner", networks=each) for each in ("trained", "untrained", "yoked", "early")
        }
        _dots(cells | {"non- social": cell(own, "partner", "non-social")}, top, "partner representation")
        removed = {"intact": "together", "shared removed": "shared", "control removed": "control"}
        _dots(
            {label: cell(own, f"{name}_collisions") for label, name in removed.items()}, bottom, "collisions"
        )
    caption = (
        "Above, the partner's share of the chaser's action space (C4). Below, self-play after removal (C5)."
    )
    yield Picture("action", figure, caption)
    yield _episode(results["places"])


def _geometry(cka: xr.DataArray) -> Picture:
    variants, names = ["plain", "debiased", "out of sight", "untrained", "no memory"], cka["other"].values
    figure, (axes,) = _panels(variants)
    for ax, variant in zip(axes, variants, strict=True):
        matrix = cka.sel(variant=variant).mean("seed").values
        ax.imshow(matrix, vmin=0, vmax=1, cmap="Blues")
        for (row, column), value in np.ma.ndenumerate(np.ma.masked_invalid(matrix)):
            ax.text(
                column,
                row,
                f"{value:.2f}",
                ha="center",
                va="center",
                color="white" if value > 0.6 else "black",
            )
        ax.set_xticks(range(len(names)), names)
        ax.set_yticks(range(len(names)), names)
    return Picture(
        "cka", figure, "CKA between social chasers of different seeds that watch the same episodes."
    )


def _episode(places: xr.DataArray) -> Picture:
    figure, (axes,) = _panels(places["architecture"].values.tolist(), height=3.1)
    paths, artists = places.values[..., ::-1], []  # Columns run along x.
    for ax in axes:
        ax.set(xlim=(-0.5, SIDE - 0.5), ylim=(SIDE - 0.5, -0.5), aspect="equal", xticks=[], yticks=[])
        ax.spines[:].set_visible(True)
        field = ax.add_patch(
            Rectangle((0, 0), *[2 * VISION + 1] * 2, color=plots.COLORS[0], alpha=0.1, linewidth=0)
        )
        trails = [
            ax.plot([], [], "o-", color=color, markersize=11, markevery=[-1], linewidth=1, label=role)[0]
            for role, color in zip(ROLES, plots.COLORS, strict=False)
        ]
        artists.append((field, trails))
    figure.legend(handles=artists[0][1], loc="outside lower center", ncols=2)

    def draw(time: int) -> None:
        for path, (field, trails) in zip(paths, artists, strict=True):
            field.set_xy(path[time, 0] - VISION - 0.5)
            for seat, trail in enumerate(trails):
                trail.set_data(*path[max(0, time - TRAIL) : time + 1, seat].T)

    caption = "The first episode of each architecture's first social pair, with the chaser's field of vision."
    return Picture("episode", figure, caption, (draw, places.sizes["time"]))
