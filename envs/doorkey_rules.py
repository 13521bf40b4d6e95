"""The states, moves and picture of MiniGrid's DoorKey (Chevalier-Boisvert et al. 2023)."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt8

Whole = Int[Array, "*batch"]


class Action(enum.IntEnum):
    LEFT = 0
    RIGHT = 1
    FORWARD = 2
    PICKUP = 3
    DROP = 4
    TOGGLE = 5
    DONE = 6


OPEN, CLOSED, LOCKED = range(3)
EAST, SOUTH, WEST, NORTH = range(4)
CARRIED = 0
"""Both coordinates of a key in the agent's hand: the grid's corner, which the agent can never face."""

# MiniGrid's numbers for an object and its colour.
EMPTY, WALL, DOOR, KEY, GOAL, AGENT = (1, 0), (2, 5), (4, 4), (5, 4), (8, 1), (10, 0)


class Board(NamedTuple):
    """Everything on the grid. x grows to the east and y to the south, and the outer cells are walls."""

    door_x: Whole
    """The column of the wall between the two rooms."""
    door_y: Whole
    door: Whole
    """`OPEN`, `CLOSED` or `LOCKED`."""
    key_x: Whole
    key_y: Whole
    x: Whole
    y: Whole
    direction: Whole

    @property
    def carrying(self) -> Bool[Array, "*batch"]:
        return self.key_x == CARRIED


def _is_wall(size: int, board: Board, x: Whole, y: Whole) -> Bool[Array, "*batch"]:
    outer = (x == 0) | (y == 0) | (x == size - 1) | (y == size - 1)
    return outer | ((x == board.door_x) & (y != board.door_y))


def is_goal(size: int, x: Whole, y: Whole) -> Bool[Array, "*batch"]:
    return (x == size - 2) & (y == size - 2)


def move(size: int, board: Board, action: Whole) -> Board:
    """The board after one action. Both may be batches that broadcast together."""
    x = board.x + (board.direction == EAST) - (board.direction == WEST)
    y = board.y + (board.direction == SOUTH) - (board.direction == NORTH)
    faces_door = (x == board.door_x) & (y == board.door_y)
    faces_key = (x == board.key_x) & (y == board.key_y)
    blocked = _is_wall(size, board, x, y) | faces_key | (faces_door & (board.door != OPEN))

    walks = (action == Action.FORWARD) & ~blocked
    takes = (action == Action.PICKUP) & faces_key
    drops = (action == Action.DROP) & board.carrying & ~(blocked | faces_door | is_goal(size, x, y))
    toggles = (action == Action.TOGGLE) & faces_door & (board.carrying | (board.door != LOCKED))
    return board._replace(
        door=jnp.where(toggles, jnp.where(board.door == OPEN, CLOSED, OPEN), board.door),
        key_x=jnp.where(takes, CARRIED, jnp.where(drops, x, board.key_x)),
        key_y=jnp.where(takes, CARRIED, jnp.where(drops, y, board.key_y)),
        x=jnp.where(walks, x, board.x),
        y=jnp.where(walks, y, board.y),
        direction=(board.direction + (action == Action.RIGHT) - (action == Action.LEFT)) % 4,
    )


def picture(size: int, board: Board) -> UInt8[Array, "x y 3"]:
    """Each cell's object, colour and state, as MiniGrid's `FullyObsWrapper` gives them."""
    x, y = jnp.indices((size, size, 1), sparse=True)[:2]
    image = jnp.array([*EMPTY, 0], jnp.uint8)
    for cells, thing, status in (
        ((x == board.key_x) & (y == board.key_y), KEY, 0),
        (_is_wall(size, board, x, y), WALL, 0),  # This hides a carried key.
        (is_goal(size, x, y), GOAL, 0),
        ((x == board.door_x) & (y == board.door_y), DOOR, board.door),
        ((x == board.x) & (y == board.y), AGENT, board.direction),
    ):
        image = jnp.where(cells, jnp.array([*thing, status], jnp.uint8), image)
    return image
