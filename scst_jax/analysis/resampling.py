"""Folds and displacements that respect the dependence between nearby steps."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from scst_jax.envs.config import ConfigError

from .recordings import Mask, Recordings

GUARD = 0.1
"""The share of a block's length that separates it from other data."""
SHORTEST_BLOCK = 4


def generator(key: PRNGKeyArray | None) -> np.random.Generator:
    """NumPy's generator, seeded by a JAX key: its permutations compile nothing."""
    try:
        return np.random.default_rng(0 if key is None else np.asarray(jax.random.key_data(key)))
    except TypeError:
        raise ConfigError(f"key must be a JAX key, such as jax.random.key(0), but is {key!r}.") from None


def blocks(steps: int, count: int) -> Int[np.ndarray, " steps"]:
    """For each of the steps, which of `count` equal, unbroken blocks it is in."""
    if steps < SHORTEST_BLOCK * count:
        raise ConfigError(
            f"{count} blocks of time need at least {SHORTEST_BLOCK * count} steps, got {steps}."
        )
    return np.arange(steps) * count // steps


def as_episodes(values: np.ndarray, count: int) -> np.ndarray:
    """The rows of one recording, cut into blocks that are padded with zeros to one length."""
    lengths = np.bincount(blocks(len(values), count))
    result = np.zeros((count, lengths.max(), *values.shape[1:]), values.dtype)
    result[np.arange(lengths.max()) < lengths[:, None]] = values
    return result


def fold_numbers(data: Recordings, folds: int, fewest: int = 1) -> Int[np.ndarray, "episodes time"]:
    """Each step's fold, or -1: runs of at least `fewest` whole episodes, or blocks of one recording."""
    numbers = np.full(data.mask.shape, -1)
    if (episodes := len(data.mask)) == 1:
        numbers[data.mask] = blocks(int(data.mask.sum()), folds)
        return numbers
    return np.where(
        data.mask, (np.arange(episodes) * min(folds, episodes // fewest) // episodes)[:, None], numbers
    )


def splits(numbers: Int[np.ndarray, "episodes time"], guarded: bool) -> Iterator[tuple[Mask, Mask]]:
    """Each fold's training and test steps. If `guarded`, training keeps its distance from the test block."""
    for fold in range(numbers.max() + 1):
        test = numbers == fold
        train = (numbers >= 0) & ~test
        if guarded:
            steps = np.flatnonzero(test)
            guard = int(GUARD * len(steps))
            train[0, max(steps[0] - guard, 0) : steps[-1] + guard + 1] = False
        yield train, test


def displacement(
    data: Recordings, rng: np.random.Generator, move_all: bool = False
) -> Int[np.ndarray, " steps"]:
    """An order of the steps in use that breaks their pairing with other data, but not their own dynamics.

    Episodes are permuted if they all have the same steps. Otherwise the steps shift in a circle. A test
    needs every order to be possible. A baseline needs `move_all`, which leaves nothing in or near its place.
    """
    order = np.arange(data.mask.sum())
    if len(data.mask) == 1 or data.has_gaps:
        return np.roll(order, offsets(rng, len(order), int(GUARD * len(order)) * move_all, ()))
    episodes = rng.permutation(len(data.mask))
    if move_all:
        episodes = np.roll(episodes, 1)[np.argsort(episodes)]  # One cycle through all of them.
    return order.reshape(len(episodes), -1)[episodes].ravel()


def offsets(
    rng: np.random.Generator, length: int, min_shift: int, shape: tuple[int, ...]
) -> Int[np.ndarray, "..."]:
    """Circular shifts that are at least `min_shift` steps from none, either way."""
    if length <= 2 * min_shift:
        raise ConfigError(f"min_shift={min_shift} needs more than {2 * min_shift} steps, got {length}.")
    return rng.integers(min_shift, length - min_shift, shape)
