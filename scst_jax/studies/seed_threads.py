"""Seeds on every core, for the studies that simulate without a learner."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import xarray as xr

from scst_jax.runner.execution import cores


def each_seed(run: Callable[[int], xr.Dataset], seeds: int) -> xr.Dataset:
    """A core for each seed. The first goes alone, so that its programs are compiled only once."""
    x64 = bool(jax.config.read("jax_enable_x64"))  # A context manager's setting does not reach other threads.

    def in_thread(seed: int) -> xr.Dataset:
        with jax.enable_x64(x64):
            return run(seed)

    first, pool = run(0), ThreadPoolExecutor(cores())
    try:
        rest = list(pool.map(in_thread, range(1, seeds)))
    finally:
        pool.shutdown(cancel_futures=True)
    return xr.concat([first, *rest], "seed").assign_coords(seed=range(seeds))
