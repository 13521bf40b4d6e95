"""Cross-products of two recordings as they would be if nothing tied them together."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Literal

import numpy as np
from jaxtyping import Float

from scst_jax.envs.config import ConfigError

from . import kernels, resampling
from .kernels import Products
from .recordings import Activity, Recordings, rows
from .residuals import residuals
from .significance import tail_sums

Null = Literal["episodes", "signs", "shift", "episode-shifts"]
GROUP = 25
"""The most episodes that are permuted among one another. The test stays exact, and its cost linear."""
BLOCKS = 10
"""The blocks of a continuous recording that stand in for episodes."""
SURROGATES = 16
SIGNS = np.array([-1, 1], np.float32)


def default_null(data: Recordings) -> Null:
    """Moving y moves its gaps away from x's, which would shrink the null."""
    if data.has_gaps:
        return "signs"
    return "shift" if len(data.mask) == 1 else "episodes"


def require_applicable(null: Null, data: Recordings) -> None:
    if null in ("episodes", "episode-shifts") and len(data.mask) == 1:
        raise ConfigError(f"null={null!r} needs several episodes. For one recording, use null='shift'.")
    if null in ("episodes", "episode-shifts") and data.has_gaps:
        raise ConfigError(f"null={null!r} needs episodes that all have the same steps. Use null='signs'.")


def fewest_episodes(null: Null, alpha: float) -> int:
    """The fewest episodes with which the true pairing is at most alpha / 2 of the null's draws."""
    if null == "signs":  # Flipping every sign changes nothing.
        return math.ceil(math.log2(2 / alpha)) + 1
    return next(n for n in range(1, 200) if null != "episodes" or math.factorial(n) >= 2 / alpha)


def null_products(
    null: Null,
    x: Activity,
    y: Activity,
    data: Recordings,
    min_shift: int,
    draws: int,
    rng: np.random.Generator,
) -> Products:
    """Draws of X'Y under the null, for residuals x and y."""
    if null == "signs":
        x, y = (_independent_parts(each, data) for each in (x, y))
        return _by_group(kernels.flipped_products, x, y, lambda count: rng.choice(SIGNS, (draws, count)))
    if null == "episodes":

        def orders(count: int) -> np.ndarray:
            return rng.permuted(np.tile(np.arange(count), (draws, 1)), axis=1)

        return _by_group(kernels.permuted_products, x, y, orders)
    episodes = 1 if null == "shift" else len(x)
    x, y = (rows(each, data.mask).reshape(episodes, -1, each.shape[2]) for each in (x, y))
    return kernels.shifted_products(x, y, resampling.offsets(rng, x.shape[1], min_shift, (draws, episodes)))


def shortfall(
    x: Activity, y: Activity, data: Recordings, basis: Activity, time_locked: bool, rng: np.random.Generator
) -> Float[np.ndarray, " dims"]:
    """For each dimension, the variance of X'Y over that of a null made from residuals.

    With gaps or covariates, residuals vary less than the noise did, by an amount that depends on its
    autocorrelation. So it is measured, by a second level of resampling (Beran 1988): a surrogate of y stands
    for noise that is unrelated to x, and goes through what y went through.
    """
    if not (data.has_gaps or basis.shape[2]):
        return np.ones(min(x.shape[2], y.shape[2]))
    parts, true, seen = _independent_parts(x, data), [], []
    for _ in range(SURROGATES):
        if len(y) > 1:
            surrogate = y * rng.choice(SIGNS, (len(y), 1, 1))
        else:  # A shift keeps the correlation between neighbouring blocks, which their signs would cut.
            surrogate = np.zeros_like(y)
            surrogate[data.mask] = y[data.mask][resampling.displacement(data, rng, move_all=True)]
        surrogate = _independent_parts(residuals(surrogate, basis, data.mask, time_locked), data)
        by_part, whole = map(tail_sums, kernels.squared_products(parts, surrogate))
        true.append(whole)
        seen.append(by_part)
    if len(y) > 1:  # The mean over all signs is known.
        true = [tail_sums(kernels.squared_products(x, y)[0])]
    return np.mean(true, axis=0) / np.mean(seen, axis=0).clip(1e-30)


def _independent_parts(values: Activity, data: Recordings) -> Activity:
    return values if len(values) > 1 else resampling.as_episodes(values[data.mask], BLOCKS)


def _by_group(
    kernel: Callable[..., Products], x: Activity, y: Activity, draw: Callable[[int], np.ndarray]
) -> Products:
    count = -(-len(x) // GROUP)
    groups = zip(np.array_split(x, count), np.array_split(y, count), strict=True)
    # Waiting for each group keeps only one group's products in memory.
    return functools.reduce(operator.add, (kernel(a, b, draw(len(a))).block_until_ready() for a, b in groups))
