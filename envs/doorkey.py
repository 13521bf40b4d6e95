"""MiniGrid's DoorKey, fully observed, with the added starts of the traps paper (Appendix P.2)."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt8

from .base import Env, Step
from .doorkey_planner import best_action, steps_to_goal
from .doorkey_rules import CLOSED, EAST, LOCKED, OPEN, Action, Board, is_goal, move, picture
from .spaces import Discrete

FACTOR_CLOCK = 100


class DoorKeyState(NamedTuple):
    board: Board
    time: Int[Array, ""]
    skipped: Int[Array, ""]
    """The time at which the agent took over: zero after a native start."""
    picked_up: Bool[Array, ""]
    """Whether the key has ever been in its hand."""


Start = tuple[DoorKeyState, UInt8[Array, "x y 3"]]


class DoorKey(Env):
    """Pick up the key, unlock the door, and walk to the far corner.

    It equals `MiniGrid-DoorKey-{size}x{size}-v0` under `FullyObsWrapper` and `ImgObsWrapper`. The only reward
    is `1 - 0.9 * time / horizon` at the goal.
    """

    size: Literal[5, 6, 8] = 8

    action_space = Discrete(len(Action))

    @property
    def horizon(self) -> int:
        return 10 * self.size**2

    def reset(self, key: PRNGKeyArray) -> Start:
        return self.start(self._layout(key))

    def start(self, board: Board, time: Int[Array, ""] | int = 0) -> Start:
        """Begin an episode from this board."""
        board, time = jax.tree.map(jnp.int32, (board, time))
        state = DoorKeyState(board, time, time, board.carrying | (board.door != LOCKED))
        return state, picture(self.size, board)

    def _layout(self, key: PRNGKeyArray) -> Board:
        """The agent and the key are on different cells of the western room."""
        door_key, rest_key = jax.random.split(key)
        door_x, door_y = jax.random.randint(door_key, (2,), jnp.array([2, 1]), self.size - 2, jnp.int32)
        height = self.size - 2
        cells = (door_x - 1) * height
        agent, other, direction = jax.random.randint(
            rest_key, (3,), 0, jnp.array([cells, cells - 1, 4]), jnp.int32
        )
        (x, y), (key_x, key_y) = (divmod(cell, height) for cell in (agent, other + (other >= agent)))
        return Board(door_x, door_y, jnp.int32(LOCKED), key_x + 1, key_y + 1, x + 1, y + 1, direction)

    def step(self, key: PRNGKeyArray, state: DoorKeyState, action: Int[Array, ""]) -> Step:
        board, time = move(self.size, state.board, action), state.time + 1
        arrived = is_goal(self.size, board.x, board.y)
        state = DoorKeyState(board, time, state.skipped, state.picked_up | board.carrying)
        reward = jnp.where(arrived, self._reward(time), 0)
        return Step(state, picture(self.size, board), reward, arrived, time >= self.horizon)

    def _reward(self, time: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        return 1 - 0.9 * time / self.horizon

    def info(self, state: DoorKeyState) -> dict[str, Array]:
        board, first = state.board, state.time == state.skipped
        factors = self.factor_boards(board.door_x, board.door_y)
        return {
            "picked_up": state.picked_up,
            "unlocked": board.door != LOCKED,
            "arrived": is_goal(self.size, board.x, board.y),
            "first": first,
            "added": state.skipped > 0,
            "added_first": first & (state.skipped > 0),
            "on_factor_board": jnp.array([a == b for a, b in zip(board, factors, strict=True)]).all(0).any(),
        }

    # The oracle

    def best_action(self, state: DoorKeyState) -> Int[Array, ""]:
        """The next action on a shortest path to the goal."""
        return best_action(self.size, state.board)

    def action_values(self, state: DoorKeyState) -> Float[Array, " actions"]:
        """Q*: the undiscounted return of each action, if all later ones are optimal."""
        finish = state.time + steps_to_goal(self.size, state.board)
        return jnp.where(finish <= self.horizon, self._reward(finish), 0)

    # Starts for `agents.StartMixture`

    def reset_stage(self, key: PRNGKeyArray) -> Start:
        """Follow a shortest path from the native start until just after one of three events, chosen
        uniformly: picking up the key, unlocking the door, or leaving the doorway. The clock keeps running."""
        stage = jax.random.randint(_own(key), (), 0, 3)

        def short_of_it(now: tuple[Board, Array]) -> Array:
            board, time = now
            reached = jnp.array([board.carrying, board.door != LOCKED, board.x > board.door_x])
            return ~reached[stage] & (time < self.horizon)

        def advance(now: tuple[Board, Array]) -> tuple[Board, Array]:
            board, time = now
            return move(self.size, board, best_action(self.size, board)), time + 1

        return self.start(*jax.lax.while_loop(short_of_it, advance, (self._layout(key), jnp.int32(0))))

    def reset_factor(self, key: PRNGKeyArray) -> Start:
        """One of the native layout's four `factor_boards`, chosen uniformly, at time 100."""
        layout, choice = self._layout(key), jax.random.randint(_own(key), (), 0, 4)
        boards = self.factor_boards(layout.door_x, layout.door_y)
        return self.start(jax.tree.map(lambda field: field.ravel()[choice], boards), FACTOR_CLOCK)

    def factor_boards(self, door_x: Int[Array, ""], door_y: Int[Array, ""]) -> Board:
        """Boards of shape (2, 2): the door open or closed, and the used key in one of two places.

        The agent faces the door from the west. The places are the two cells of that room farthest from it,
        so neither is in its way.
        """
        xs, ys = 1 + jnp.indices((self.size - 2,) * 2, jnp.int32).reshape(2, -1)
        distance = jnp.where(xs < door_x, door_x - xs + jnp.abs(door_y - ys), 0)
        farthest = distance.argmax()
        places = jnp.array([farthest, jnp.where(jnp.arange(len(xs)) == farthest, 0, distance).argmax()])
        door = jnp.array([[OPEN], [CLOSED]])
        fields = door_x, door_y, door, xs[places], ys[places], door_x - 1, door_y, EAST
        return Board(*(jnp.broadcast_to(jnp.int32(field), (2, 2)) for field in fields))


def _own(key: PRNGKeyArray) -> PRNGKeyArray:
    """A key apart from the two that draw the layout."""
    return jax.random.fold_in(key, 2)
