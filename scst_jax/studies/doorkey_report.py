"""The DoorKey study's tables and figures."""

from collections.abc import Iterator

import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots
from scst_jax.reports import Picture, Table

from .doorkey_claims import cells


def tables(results: xr.Dataset) -> Iterator[Table]:
    rows = [[*key, f"{float(cell['success'].mean()):.3f}"] for key, cell in cells(results).items()]
    yield Table("Endpoints", ["condition", "arm", "success"], rows)


def figures(results: xr.Dataset) -> Iterator[Picture]:
    figure = Figure((6, 3.4), layout="constrained")
    plots.curves(results["curve"], figure.subplots(), each_seed=True)
    yield Picture("learning", figure, "Each seed's return from native starts.")
