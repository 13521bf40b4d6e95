"""The rule that leaves out episodes in which an agent is stuck."""

from typing import Any

import numpy as np
from jaxtyping import Bool

from scst_jax.envs.config import ConfigError, Fraction, require

from .recordings import padded, unpadded


def stuck_steps(positions: Any, blocked: Any) -> Any:
    """The steps on which an agent stayed in place although its partner did not block it.

    `blocked` is (episodes, time) or (episodes, time, agents). `positions` has one more step, as it includes
    the start, and a last axis of coordinates. The result is laid out as `blocked` is, so episodes of unequal
    lengths give a list.
    """
    (positions, states), (blocked, steps) = padded("positions", positions), padded("blocked", blocked)
    if blocked.ndim < 2 or positions.shape[:-1] != (len(blocked), blocked.shape[1] + 1, *blocked.shape[2:]):
        raise ConfigError(
            f"positions has shape {positions.shape} and blocked has {blocked.shape}, but they must be "
            "(episodes, time + 1, ..., coordinates) and (episodes, time, ...)."
        )
    if np.any(_lengths(positions, states) != _lengths(blocked, steps) + 1):
        raise ConfigError("Each episode of positions must be one step longer than that of blocked.")
    return unpadded((positions[:, 1:] == positions[:, :-1]).all(axis=-1) & ~blocked.astype(bool), steps)


def degenerate_episodes(stuck: Any, *, fraction: float = 0.01) -> Bool[np.ndarray, " episodes"]:
    """The episodes in which any one agent is stuck, without a break, for more than `fraction` of the steps.

    `stuck` is (episodes, time), (episodes, time, agents), or a list of episodes, each judged by its own
    length. The default suits 500 steps, where it means a run of 6. At 100 steps it means a run of 2, which
    nearly every episode of random play has.
    """
    require("fraction", fraction, Fraction)
    stuck, steps = padded("stuck", stuck)
    if stuck.ndim not in (2, 3) or stuck.dtype != bool or not stuck.size:
        raise ConfigError(
            "stuck must be booleans of shape (episodes, time) or (episodes, time, agents), "
            f"but is {stuck.dtype} of shape {stuck.shape}."
        )
    stuck = np.atleast_3d(stuck)
    time = np.arange(1, stuck.shape[1] + 1)[:, None]
    runs = time - np.maximum.accumulate(np.where(stuck, 0, time), axis=1)
    return runs.max(axis=(1, 2)) / np.maximum(_lengths(stuck, steps), 1) > fraction


def _lengths(episodes: np.ndarray, unequal: np.ndarray | None) -> np.ndarray | int:
    return episodes.shape[1] if unequal is None else unequal
