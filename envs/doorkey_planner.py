"""Exact shortest paths in DoorKey, from every board at once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt8

from .doorkey_rules import Action, Board, Whole, is_goal, move

NEVER = 200
"""The distance of a board from which the goal cannot be reached."""


def _ranges(size: int) -> tuple[int, ...]:
    """A bound on each field of a `Board`."""
    return (size - 2, size - 2, 3, size - 1, size - 1, size - 1, size - 1, 4)


def _index(size: int, board: Board) -> Whole:
    return jnp.ravel_multi_index(board, _ranges(size), mode="clip")


def _successors(size: int, board: Board) -> Int[Array, "actions *batch"]:
    return jax.vmap(lambda action: _index(size, move(size, board, action)))(jnp.arange(len(Action)))


@functools.cache
def _distances(size: int) -> UInt8[np.ndarray, " boards"]:
    """Search backwards from the goal, breadth first."""
    boards = Board(*np.indices(_ranges(size), np.int32).reshape(len(Board._fields), -1))
    with jax.ensure_compile_time_eval():  # The first call may come from inside a trace.
        successors = np.asarray(jax.jit(_successors, static_argnums=0)(size, boards))
    distances = np.where(is_goal(size, boards.x, boards.y), 0, NEVER).astype(np.uint8)
    waiting = np.flatnonzero(distances)
    for steps in range(NEVER):
        found = (distances[successors[:, waiting]] == steps).any(0)
        if not found.any():
            break
        distances[waiting[found]], waiting = steps + 1, waiting[~found]
    return distances


def steps_to_goal(size: int, board: Board) -> Int[Array, " actions"]:
    """The fewest steps that reach the goal after beginning with each action, that action included."""
    return 1 + jnp.asarray(_distances(size))[_successors(size, board)].astype(jnp.int32)


def best_action(size: int, board: Board) -> Int[Array, ""]:
    """The first action of a shortest path. Ties go to the lowest action number."""
    return steps_to_goal(size, board).argmin(0).astype(jnp.int32)
