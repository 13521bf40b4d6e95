"""Seeds on every core, for the studies that simulate without a learner."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import xarray as xr

from scst_jax.runner.execution import cores, in_callers_precision


def each_seed(run: Callable[[int], xr.Dataset], seeds: int) -> xr.Dataset:
    """A core for each seed. The first goes alone, so that its programs are compiled only once."""
    first, pool = run(0), ThreadPoolExecutor(cores())
    try:
        rest = list(pool.map(in_callers_precision(run), range(1, seeds)))
    finally:
        pool.shutdown(cancel_futures=True)
    return xr.concat([first, *rest], "seed").assign_coords(seed=range(seeds))
