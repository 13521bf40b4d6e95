"""A chaser and an explorer that learn independently, by PPO, from the episodes they play together."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs.batch import repeat, where
from scst_jax.envs.chaser import ROLES, Chaser, ChaserState
from scst_jax.envs.config import ConfigError

from .distributions import Categorical
from .learner import Actions, Metrics, Stream
from .ppo import PPO
from .ppo_data import PPOState, Trajectory

MATCHES = {"together": (False, False), "chaser": (False, True), "explorer": (True, False)}
"""Which seats act at random: neither, or the opponent of the agent that is tested."""


class Turn(NamedTuple):
    """One step. All but the arena's states, before and after, have the axes (agents, episodes)."""

    before: PyTree
    observation: PyTree
    carry: PyTree
    action: Int[Array, "agents episodes"]
    log_prob: Float[Array, "agents episodes"]
    value: Float[Array, "agents episodes"]
    reward: Float[Array, "agents episodes"]
    after: PyTree


class PairPPO(PPO):
    """Two agents with these settings and no shared parameters. One step moves both.

    The state is a `PPOState` whose arrays have a leading axis of two: the chaser's, then the explorer's.
    Each update plays `num_envs` fresh episodes. `scst.rollout` shows the agent of `env.role` against the
    random opponent, and `play` shows both.
    """

    env: Chaser

    def validate(self) -> None:
        if self.rollout_steps != self.env.length:
            raise ConfigError(
                f"rollout_steps is {self.rollout_steps}, but a pair learns from whole episodes, and "
                f"env.length is {self.env.length}."
            )
        if self.normalize_observations:
            raise ConfigError("normalize_observations is True, but a pair's observations are one-hot.")
        super().validate()

    def init(self, key: PRNGKeyArray) -> PPOState:
        keys = jax.vmap(functools.partial(Stream.NETWORK.key, key))(jnp.arange(len(ROLES)))
        return _between_episodes(jax.vmap(super().init)(keys))

    def adopt(self, state: PPOState, iteration: Int[Array, ""], parent: Self) -> PPOState:
        return _between_episodes(jax.vmap(super().adopt, (0, None, None))(state, iteration, parent))

    def update(self, state: PPOState, iteration: Int[Array, ""]) -> tuple[PPOState, Metrics]:
        state = state._replace(iteration=jnp.full(len(ROLES), iteration, jnp.int32))
        trajectories = self.collect_together(state, iteration)
        # One agent after the other, so that each has the cache to itself, and `learn` compiles once.
        state, learned = jax.lax.map(lambda own: self.learn(own[0], own[1], iteration), (state, trajectories))
        both: dict[str, Any] = {**learned, "train_return": trajectories.reward.sum(1).mean(-1)}
        metrics = {f"{role}_{name}": x[seat] for name, x in both.items() for seat, role in enumerate(ROLES)}
        return state, metrics | self._logged(trajectories)

    def evaluate(self, state: PPOState, key: PRNGKeyArray) -> dict[str, Float[Array, ""]]:
        """The behaviour in each of `MATCHES`, named like `chaser_collisions`."""
        scores = jax.lax.map(
            lambda random: self.behavior(state, key, random), jnp.array(list(MATCHES.values()))
        )
        return {f"{match}_{name}": x[i] for name, x in scores.items() for i, match in enumerate(MATCHES)}

    def behavior(
        self,
        state: PPOState,
        key: PRNGKeyArray,
        random: Bool[Array, " agents"],
        forgetful: Bool[ArrayLike, ""] = False,
    ) -> dict[str, Array]:
        """Means over `eval_episodes` episodes. Vision and distance are those after each step."""

        def keep(turn: Turn) -> dict[str, Array]:
            info = jax.vmap(self.env.info)(turn.after)
            kept = {"collisions": info["collision"]}
            kept |= {
                "vision": info["in_vision"] / self.env.length,
                "distance": info["distance"] / self.env.length,
            }
            for seat, role in enumerate(ROLES):
                kept |= {f"{role}_return": turn.reward[seat], f"{role}_new_fields": info[f"{role}_new_field"]}
            return kept

        steps = self.play(
            state,
            key,
            self.eval_episodes,
            keep,
            random=random,
            forgetful=forgetful,
            actions=self.eval_actions,
        )
        return {name: x.sum(0, dtype=jnp.float32).mean() for name, x in steps.items()}

    def act(
        self, state: PPOState, carry: PyTree, observation: PyTree, noise: PyTree, actions: Actions = "sample"
    ) -> tuple[PyTree, PyTree]:
        return super().act(seated(state, self.env.role), carry, observation, noise, actions)

    def activations(self, state: PPOState, carry: PyTree, observation: PyTree) -> dict[str, Array]:
        return super().activations(seated(state, self.env.role), carry, observation)

    def layers(self, state: PPOState, carry: PyTree, observation: PyTree) -> dict[str, Array]:
        """Both agents' activations, for a `Turn`'s carry and observation."""
        return jax.vmap(super().activations)(state, carry, observation)

    def play(
        self,
        state: PPOState,
        key: PRNGKeyArray,
        episodes: int,
        keep: Callable[[Turn], PyTree],
        *,
        random: Sequence[bool] | Array = (False, False),
        forgetful: Bool[ArrayLike, ""] = False,
        actions: Actions = "sample",
    ) -> PyTree:
        """Play whole episodes, stacking over time what `keep` takes from each turn.

        The seats in `random` act uniformly at random. If `forgetful`, memory is cleared before every step.
        """
        state = jax.device_put(state)  # A run's states are NumPy's, which a `vmap` in a `scan` cannot hold.
        start_key, noise_key = jax.random.split(key)
        arenas, _ = jax.vmap(self.env.reset)(jax.random.split(start_key, episodes))
        noise = self.noise(noise_key, (self.env.length, len(ROLES), episodes))

        def advance(now: tuple[ChaserState, PyTree], noise: Array) -> tuple[Any, PyTree]:
            turn, carry = self._turn(state, *now, noise, jnp.asarray(random), actions)
            return (turn.after, where(jnp.asarray(forgetful), blank, carry)), keep(turn)

        blank = self.blank(episodes)
        return jax.lax.scan(advance, (arenas, blank), noise)[1]

    def collect_together(self, state: PPOState, iteration: Int[Array, ""]) -> Trajectory:
        """One rollout as each agent's trajectory, along a leading axis of agents."""
        key, shape = state.key[0], (len(ROLES), self.rollout_steps, self.num_envs)
        start_keys = jax.random.split(Stream.ENVIRONMENT.key(key, iteration), self.num_envs)
        arenas, _ = self._schedule(iteration).starts(self.env, start_keys)
        noise = self.noise(Stream.ACTIONS.key(key, iteration), (shape[1], shape[0], shape[2]))

        def advance(now: tuple[ChaserState, PyTree], noise: Array) -> tuple[Any, Any]:
            turn, carry = self._turn(state, *now, noise)
            info = repeat(jax.vmap(self.env.info)(turn.before), len(ROLES))
            return (turn.after, carry), (turn._replace(before=(), carry=(), after=()), info)

        _, steps, carries = self._scan(advance, (arenas, self.blank(self.num_envs)), noise)
        carries = None if self.sequence_length == self.rollout_steps else carries
        (turns, info), carries = jax.tree.map(lambda x: x.swapaxes(0, 1), (steps, carries))
        time = jnp.broadcast_to(jnp.arange(self.rollout_steps)[:, None], shape)
        return Trajectory(
            observation=turns.observation,
            info=info,
            first=time == 0,
            action=turns.action,
            log_prob=turns.log_prob,
            value=turns.value,
            reward=turns.reward,
            terminated=time == self.rollout_steps - 1,
            truncated=jnp.zeros(shape, bool),
            next_value=jnp.roll(turns.value, -1, axis=1),  # The last step terminates, so its is not read.
            carry=carries,
        )

    def blank(self, episodes: int) -> PyTree:
        """Both agents' memories at the start of these episodes."""
        return repeat(repeat(self.initial_carry(), episodes), len(ROLES))

    def _turn(
        self,
        state: PPOState,
        arenas: ChaserState,
        carry: PyTree,
        noise: Float[Array, "agents episodes actions"],
        random: Bool[Array, " agents"] | None = None,
        actions: Actions = "sample",
    ) -> tuple[Turn, PyTree]:
        observation = jax.vmap(self.env.observe, out_axes=1)(arenas)
        following, (distribution, value) = jax.vmap(self.policy)(state, observation, carry)
        assert isinstance(distribution, Categorical)
        action = distribution.draw(noise, actions)
        if random is not None:
            action = jnp.where(random[:, None], Categorical(jnp.zeros_like(noise)).draw(noise), action)
        after, reward = jax.vmap(self.env.move, (0, 1), (0, 1))(arenas, action)
        turn = Turn(arenas, observation, carry, action, distribution.log_prob(action), value, reward, after)
        return turn, following


def seated(state: PPOState, role: str) -> PPOState:
    """One agent's part of a pair's state."""
    return jax.tree.map(lambda x: x[ROLES.index(role)], state)


def _between_episodes(state: PPOState) -> PPOState:
    """No episode outlasts an update, so none is stored."""
    return state._replace(episodes=(), carry=())  # type: ignore[arg-type]
