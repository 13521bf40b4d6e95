"""The chaser-explorer arena of Zhang et al. (2025), as the cross-architecture report uses it."""

from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .base import Env, Step
from .config import ConfigError, Count, NonNegative, Range
from .one_hot import ABSENT, OneHot
from .spaces import Discrete

SIDE, VISION = 10, 3
CELLS = SIDE * SIDE
ROLES = ("chaser", "explorer")
"""The order of every axis of two agents."""
MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)], np.int32)
"""Up, right, down and left, as changes of row and column."""


class Events(NamedTuple):
    """What happened in one step. Approach and escape compare with the partner's place before it."""

    blocked: Bool[Array, " agents"]
    new_field: Bool[Array, " agents"]
    stuck: Bool[Array, " agents"]
    """The agent walked into a wall."""
    approach: Bool[Array, ""]
    escape: Bool[Array, ""]
    escape_distance: Int[Array, ""]
    """Squared, from the explorer's new place to the chaser's old one."""


class ChaserState(NamedTuple):
    places: Int[Array, "agents 2"]
    """Row and column."""
    visited: Bool[Array, "agents cells"]
    time: Int[Array, ""]
    events: Events
    """Of the step that led here."""


def _cells(places: Int[Array, "agents 2"]) -> Int[Array, " agents"]:
    return SIDE * places[:, 0] + places[:, 1]


def _occupied(places: Int[Array, "agents 2"]) -> Bool[Array, "agents cells"]:
    return _cells(places)[:, None] == jnp.arange(CELLS)


def _squared_distance(a: Int[Array, " 2"], b: Int[Array, " 2"]) -> Int[Array, ""]:
    return ((a - b) ** 2).sum(dtype=jnp.int32)


def _within(places: Int[Array, "agents 2"], reach: float) -> Bool[Array, ""]:
    return (jnp.abs(places[0] - places[1]) <= reach).all()


class Chaser(Env):
    """A chaser and an explorer on a 10 x 10 grid. The defaults are the social task.

    `move` and `observe` serve both agents at once. As an `Env`, it seats one learner in `role`, against an
    opponent who acts uniformly at random. Each reward is a pair: the chaser's, then the explorer's.
    """

    role: Literal["chaser", "explorer"] = "chaser"
    collision_rewards: tuple[float, ...] = (1.0, -1.0)
    new_field_rewards: tuple[float, ...] = (0.1, 1.0)
    """For a cell that the agent has not visited, on a step without a collision."""
    other_rewards: tuple[float, ...] = (-0.1, -0.5)
    sight: NonNegative = 3.0
    """The partner is shown within this many rows and columns: never at 0, and always at 9."""
    start_side: Annotated[int, Range(2, SIDE)] = SIDE
    """Starts lie in the first so many rows and columns. The report has 10, and the paper's own code 9."""
    length: Count = 100
    sparse: bool = False
    """Give the 200 observed numbers as a `OneHot`, which is faster."""

    action_space = Discrete(len(MOVES))

    def validate(self) -> None:
        for name in ("collision_rewards", "new_field_rewards", "other_rewards"):
            if len(rewards := getattr(self, name)) != len(ROLES):
                raise ConfigError(f"{name} is {rewards}, but must be the chaser's and the explorer's.")

    def non_social(self) -> "Chaser":
        """The control task: the partner is never shown, and a collision is worth what any other step is."""
        return self.replace(collision_rewards=self.other_rewards, sight=0.0)

    @property
    def horizon(self) -> int:
        return self.length

    def start(self, places: Int[Array, "agents 2"]) -> ChaserState:
        neither, no = jnp.zeros(2, bool), jnp.array(False)
        events = Events(neither, neither, neither, no, no, jnp.int32(0))
        return ChaserState(places, _occupied(places), jnp.int32(0), events)

    def move(self, state: ChaserState, actions: Int[Array, " agents"]) -> tuple[ChaserState, Array]:
        """The next state and both rewards. The chaser moves first, and neither enters the other's cell."""
        chaser, explorer = state.places
        targets = jnp.clip(state.places + jnp.asarray(MOVES)[actions], 0, SIDE - 1)
        chaser_blocked = (targets[0] == explorer).all()
        explorer_blocked = (targets[1] == jnp.where(chaser_blocked, chaser, targets[0])).all()
        blocked = jnp.stack([chaser_blocked, explorer_blocked])
        places = jnp.where(blocked[:, None], state.places, targets)

        occupied = _occupied(places)
        new_field = (occupied & ~state.visited).any(-1)
        plain, apart = ~blocked & ~new_field, _squared_distance(chaser, explorer)
        escape_distance = _squared_distance(places[1], chaser)
        events = Events(
            blocked,
            new_field,
            stuck=(targets == state.places).all(-1),
            approach=plain[0] & (_squared_distance(places[0], explorer) < apart),
            escape=plain[1] & (escape_distance > apart),
            escape_distance=escape_distance,
        )
        alone = jnp.where(new_field, jnp.float32(self.new_field_rewards), jnp.float32(self.other_rewards))
        rewards = jnp.where(blocked.any(), jnp.float32(self.collision_rewards), alone)
        return ChaserState(places, state.visited | occupied, state.time + 1, events), rewards

    def observe(self, state: ChaserState) -> Float[Array, "agents 200"] | OneHot:
        """For each agent, a one-hot of its own cell, then one of its partner's if that is shown."""
        cells = _cells(state.places)
        partner = jnp.where(_within(state.places, self.sight), CELLS + cells[::-1], ABSENT)
        seen = OneHot(jnp.stack([cells, partner], -1), 2 * CELLS)
        return seen if self.sparse else seen.dense()

    def reset(self, key: PRNGKeyArray) -> tuple[ChaserState, Array | OneHot]:
        count = self.start_side**2
        first, offset = divmod(jax.random.randint(key, (), 0, count * (count - 1), jnp.int32), count - 1)
        cells = jnp.stack([first, (first + 1 + offset) % count])
        state = self.start(jnp.stack(divmod(cells, self.start_side), -1))
        return state, self._own(self.observe(state))

    def step(self, key: PRNGKeyArray, state: ChaserState, action: Int[Array, ""]) -> Step:
        opponent = jax.random.randint(key, (), 0, len(MOVES), jnp.int32)
        state, rewards = self.move(state, jnp.where(np.array(ROLES) == self.role, action, opponent))
        observation, reward = self._own((self.observe(state), rewards))
        return Step(state, observation, reward, state.time >= self.length, jnp.array(False))

    def _own(self, both: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[ROLES.index(self.role)], both)

    def info(self, state: ChaserState) -> dict[str, Array]:
        """Where the agents are, and the events of the step that brought them there."""
        events, places = state.events, state.places
        reach = events.escape_distance
        return {
            "places": places,
            "distance": jnp.sqrt(jnp.float32(_squared_distance(*places))),
            "in_vision": _within(places, VISION),
            "partner_shown": _within(places, self.sight),
            "collision": events.blocked.any(),
            "approach": events.approach,
            "escape": events.escape,
            "escape_close": events.escape & (reach < 3**2),
            "escape_near": events.escape & (reach >= 3**2) & (reach < 5**2),
            "escape_far": events.escape & (reach >= 5**2),
        } | {
            f"{role}_{name}": getattr(events, name)[seat]
            for seat, role in enumerate(ROLES)
            for name in ("blocked", "new_field", "stuck")
        }
