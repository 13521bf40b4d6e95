"""Cross-products of two recordings as they would be if nothing tied them together."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Literal

import numpy as np

from scst_jax.envs.config import ConfigError

from . import kernels, resampling
from .kernels import Products
from .recordings import Activity, Recordings, rows
from .residuals import recursive_residuals

Null = Literal["episodes", "signs", "shift", "episode-shifts"]
GROUP = 25
"""The most episodes that are permuted among one another. The test stays exact, and its cost linear."""
BLOCKS = 20
"""The blocks of a continuous recording that stand in for episodes."""


def default_null(data: Recordings) -> Null:
    """Moving y moves its gaps and its covariates' traces away from x's, which would shrink the null."""
    if data.has_gaps or data.covariates.shape[2]:
        return "signs"
    return "shift" if len(data.mask) == 1 else "episodes"


def require_applicable(null: Null, data: Recordings) -> None:
    if null in ("episodes", "episode-shifts") and len(data.mask) == 1:
        raise ConfigError(f"null={null!r} needs several episodes. For one recording, use null='shift'.")
    if null in ("episodes", "episode-shifts") and data.has_gaps:
        raise ConfigError(f"null={null!r} needs episodes that all have the same steps. Use null='signs'.")


def fewest_episodes(null: Null, alpha: float, time_locked: bool) -> int:
    """The fewest episodes with which the true pairing is at most alpha / 2 of the null's draws."""
    if null == "signs":  # Flipping every sign changes nothing, and the time-locked means use up an episode.
        return math.ceil(math.log2(2 / alpha)) + 1 + time_locked
    return next(n for n in range(1, 200) if null != "episodes" or math.factorial(n) >= 2 / alpha)


def null_products(
    null: Null,
    x: Activity,
    y: Activity,
    data: Recordings,
    basis: Activity,
    *,
    time_locked: bool,
    min_shift: int,
    draws: int,
    rng: np.random.Generator,
) -> Products:
    """Draws of X'Y under the null, for residuals x and y."""
    if null == "signs":
        mask = data.mask
        if len(mask) == 1:
            x, y, basis, mask = (resampling.as_episodes(each[mask], BLOCKS) for each in (x, y, basis, mask))
        x, y = (recursive_residuals(each, basis, mask, time_locked) for each in (x, y))
        signs = np.array([-1, 1], np.float32)
        return _by_group(kernels.flipped_products, x, y, lambda count: rng.choice(signs, (draws, count)))
    if null == "episodes":

        def orders(count: int) -> np.ndarray:
            return rng.permuted(np.tile(np.arange(count, dtype=np.int32), (draws, 1)), axis=1)

        return _by_group(kernels.permuted_products, x, y, orders)
    episodes = 1 if null == "shift" else len(x)
    x, y = (rows(each, data.mask).reshape(episodes, -1, each.shape[2]) for each in (x, y))
    return kernels.shifted_products(x, y, resampling.offsets(rng, x.shape[1], min_shift, (draws, episodes)))


def _by_group(
    kernel: Callable[..., Products], x: Activity, y: Activity, draw: Callable[[int], np.ndarray]
) -> Products:
    count = -(-len(x) // GROUP)
    groups = zip(np.array_split(x, count), np.array_split(y, count), strict=True)
    # Waiting for each group keeps only one group's products in memory.
    return functools.reduce(operator.add, (kernel(a, b, draw(len(a))).block_until_ready() for a, b in groups))
