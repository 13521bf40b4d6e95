"""DreamerV3's loop: act, store, and learn from replayed windows at a fixed ratio."""

import fractions
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt8, UInt16

from scst_jax.agents.distributions import draw_noise
from scst_jax.agents.episodes import finished
from scst_jax.agents.interventions import Losses, refuse
from scst_jax.agents.layers import layer_outputs, named, nested
from scst_jax.agents.learner import Actions, Average, Metrics, Stream
from scst_jax.agents.replay import Replay
from scst_jax.agents.replaying import Lesson, Model, Params, ReplayAgent, Scalars, repeated, sound_reward
from scst_jax.envs.batch import Episodes, merge_leading, repeat, where
from scst_jax.envs.config import ConfigError, Count, Fraction, Natural, NonNegative, Range, unknown
from scst_jax.envs.spaces import Box, Discrete

from .losses import Arrival, Objective, Slow, as_vector, imagine, observe
from .networks import SIZES, Latent, Networks
from .senses import Senses
from .windows import Windows


class Stored(NamedTuple):
    """A latent state as replay keeps it."""

    h: UInt16[Array, "*batch deterministic"]
    """The bits of a bfloat16. A CPU would widen the whole replay to write one row of that type."""
    z: UInt8[Array, "*batch variables"]

    @classmethod
    def of(cls, latent: Latent, network: Networks) -> Self:
        z = latent.z.reshape(*latent.z.shape[:-1], network.variables, -1)
        return cls(latent.h.astype(jnp.bfloat16).view(jnp.uint16), z.argmax(-1).astype(jnp.uint8))

    def restored(self, network: Networks) -> Latent:
        z = jax.nn.one_hot(self.z, network.classes, dtype=jnp.float32)
        return Latent(self.h.view(jnp.bfloat16).astype(jnp.float32), z.reshape(*z.shape[:-2], -1))


class Row(NamedTuple):
    arrival: Arrival
    action: Array
    """The one that was then chosen."""
    latent: Stored


class Memory(NamedTuple):
    latent: Latent
    action: Float[Array, "*batch actions"]


class DreamerState(NamedTuple):
    model: Model
    replay: Replay
    served: Int[Array, ""]
    """Windows that have left the online queue."""
    episodes: Episodes
    arrival: Arrival
    """What the agent sees next. After an episode's last step, `episodes` is a step ahead of it."""
    carry: Memory
    slots: tuple[PyTree, ...]
    key: PRNGKeyArray

    @property
    def params(self) -> Params:
        return self.model.params


class DreamerV3(ReplayAgent):
    """For discrete or bounded continuous actions, from images of bytes, vectors, or a pytree of both.

    An episode's last observation counts as a step, as it does in the authors' code.
    """

    network: Networks = Networks()
    """Or the name of one of `SIZES`."""
    objective: Objective = Objective()
    batch_size: Count = 16
    batch_length: Annotated[int, Range(2)] = 64
    train_ratio: Count = 512
    """Steps replayed for each step taken."""
    learning_rate: NonNegative | Callable[..., Any] = 4e-5  # type: ignore[assignment]
    """A number, or an optax schedule over gradient steps, which a fork goes on counting."""
    warmup_updates: Natural = 1_000
    """The learning rate rises from 0 over this many."""
    gradient_clip: NonNegative = 0.3
    """Each tensor's gradient is limited to this share of its own norm. 0 sets no limit."""
    discount: Fraction = 1 - 1 / 333
    slow_rate: Fraction = 0.02
    logged_outcomes: tuple[str, ...] = ()
    """Labels from the environment's `info` whose means at the ends of training episodes join the metrics."""
    eval_actions: Actions = "sample"

    fixed_in_forks = ("num_envs", "batch_length")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.network, str):
            if self.network not in SIZES:
                raise unknown("size", self.network, SIZES)
            object.__setattr__(self, "network", SIZES[self.network])

    def validate(self) -> None:
        super().validate()
        if not (isinstance(self.space, Discrete) or (isinstance(self.space, Box) and self.space.bounded)):
            raise ConfigError(f"DreamerV3 needs discrete or bounded actions, but these are {self.space}.")
        refuse(self, self.interventions, "samples", "it replays uniformly. ProtectedFitting reweights groups")

    @property
    def space(self) -> Any:
        return self.env.action_space

    @property
    def sequence_length(self) -> int:
        return self.batch_length + 1

    # The learner contract

    def init(self, key: PRNGKeyArray) -> DreamerState:
        episodes = self._envs(jnp.int32(0)).reset(Stream.STARTS.key(key))
        senses = Senses.of(jax.tree.map(lambda x: x[:1], episodes.observation))
        params = self.network.init(Stream.NETWORK.key(key), senses, self.space)
        model = Model(
            params, Slow(params["critic"], jnp.zeros(2, jnp.float32)), {"all": self._optimizer.init(params)}
        )
        arrival, carry = self._opening(episodes), repeat(self.initial_carry(), self.num_envs)
        row = Row(arrival, repeat(self.space.example(), self.num_envs), Stored.of(carry.latent, self.network))
        state = DreamerState(model, self._empty_replay(row), jnp.int32(0), episodes, arrival, carry, (), key)
        return self._with_slots(state, None)

    def update(self, state: DreamerState, iteration: Int[Array, ""]) -> tuple[DreamerState, Metrics]:
        state, row, played = self._collect(state, iteration)
        state = state._replace(replay=state.replay.add(row, iteration))

        def with_learned(model: Model, latents: Stored, served: Array) -> DreamerState:
            return state._replace(
                model=model,
                replay=state.replay._replace(rows=state.replay.rows._replace(latent=latents)),
                served=served,
            )

        learned, metrics = repeated(
            lambda index, now: self.learn(with_learned(*now), state.params, iteration, index),
            (state.model, state.replay.rows.latent, state.served),
            self.gradient_steps(iteration),
        )
        return with_learned(*learned), played | metrics

    def gradient_steps(self, iteration: Int[Array, ""]) -> Int[Array, ""]:
        """How many follow this step. They begin once replay has as many windows as a batch has steps."""
        steps = self.batch_size * self.batch_length
        since = iteration - (self.batch_length - 1 - (-steps // self.num_envs))
        above, below = fractions.Fraction(self.train_ratio * self.num_envs, steps).as_integer_ratio()
        place = since % below
        return jnp.where(since < 0, 0, (-place * above) // below - (-(place + 1) * above) // below)

    # Acting

    def initial_carry(self) -> Memory:
        return Memory(self.network.start(), jnp.zeros(self.space.size, jnp.float32))

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> tuple[Array, Array]:
        latent_key, action_key = jax.random.split(key)
        uniform = jax.random.uniform(latent_key, (*shape, self.network.variables), jnp.float32)
        return uniform, draw_noise(self.space, action_key, shape)

    def act(
        self,
        state: DreamerState,
        carry: Memory,
        observation: PyTree,
        noise: PyTree,
        actions: Actions = "sample",
    ) -> tuple[Memory, Array]:
        carry, action = self._choose(state.params, carry, observation, noise, actions)
        return carry, self._scaled(action)

    def _choose(
        self, params: Params, carry: Memory, observation: PyTree, noise: PyTree, actions: Actions
    ) -> tuple[Memory, Array]:
        embedding = self.network.embed(params, Senses.of(observation))
        latent, _ = observe(self.network, params, *carry, embedding, noise[0])
        action = self.network.policy(params, latent, self.space).draw(noise[1], actions)
        return Memory(latent, as_vector(action, self.space)), action

    def _scaled(self, action: Array) -> Array:
        return self.space.from_unit(action) if isinstance(self.space, Box) else action

    def layers(self, params: Params, observation: PyTree) -> dict[str, Array]:
        senses = Senses.of(observation)
        embedding = self.network.embed(params, senses)
        inner = layer_outputs(self.network.encoder, {"params": params["encoder"]}, (senses,), len(embedding))
        return nested("encoder", embedding, inner)

    def activations(self, state: DreamerState, carry: Memory, observation: PyTree) -> dict[str, Array]:
        """The encoder's layers, and as `core` the recurrent state h."""
        return self.layers(state.params, observation) | {"core": self.network.advance(state.params, *carry)}

    def forecast(self, params: Params, observations: PyTree, actions: Any, key: PRNGKeyArray) -> Senses:
        """Watch the start of some episodes, then predict what the remaining `actions` will show.

        Leaves are (time, batch, ...), and `actions[t]` follows `observations[t]`. The first forecast is of
        the step after the last observation, and the last is of the step after the last action.
        """
        seen, batch = jax.tree.leaves(observations)[0].shape[:2]
        if len(actions) < seen:
            raise ConfigError(f"There are {len(actions)} actions, but each of {seen} observations needs one.")
        senses, start = Senses.of(merge_leading(observations)), repeat(self.initial_carry(), batch)
        actions = (
            self.space.to_unit(actions) if isinstance(self.space, Box) else as_vector(actions, self.space)
        )
        actions = jnp.concatenate([start.action[None], actions])
        uniform = self.noise(key, actions.shape[:2])[0]

        def watch(latent: Latent, inputs: tuple[Array, ...]) -> tuple[Latent, None]:
            return observe(self.network, params, latent, *inputs)[0], None

        def predict(latent: Latent, inputs: tuple[Array, ...]) -> tuple[Latent, Latent]:
            latent = imagine(self.network, params, latent, *inputs)
            return latent, latent

        embeddings = self.network.embed(params, senses).reshape(seen, batch, -1)
        latent, _ = jax.lax.scan(watch, start.latent, (actions[:seen], embeddings, uniform[:seen]))
        _, latents = jax.lax.scan(predict, latent, (actions[seen:], uniform[seen:]))
        decoded: Senses = self.network.decode(params, merge_leading(latents), senses)
        return jax.tree.map(lambda x: x.reshape(-1, batch, *x.shape[1:]), decoded)

    # Collecting

    def _opening(self, episodes: Episodes) -> Arrival:
        no = jnp.zeros(self.num_envs, bool)
        return Arrival(
            episodes.observation, jax.vmap(self.env.info)(episodes.state), jnp.float32(no), ~no, no, no
        )

    def _collect(self, state: DreamerState, iteration: Int[Array, ""]) -> tuple[DreamerState, Row, Metrics]:
        now, noise = state.arrival, self.noise(Stream.ACTIONS.key(state.key, iteration), (self.num_envs,))
        carry, action = self._choose(state.params, state.carry, now.observation, noise, "sample")
        following, ended, step = self._step_envs(state.episodes, self._scaled(action), state.key, iteration)
        info, last = jax.vmap(self.env.info)(step.state), (step.terminated | step.truncated) & ~now.last
        arrived = Arrival(step.observation, info, step.reward, jnp.zeros_like(last), last, step.terminated)
        waiting = state.episodes, self._opening(state.episodes), repeat(self.initial_carry(), self.num_envs)
        episodes, arrival, kept = where(now.last, waiting, (following, arrived, carry))

        metrics = finished(ended, last) | {
            "train_episodes": last.mean(dtype=jnp.float32),
            "train_reward": sound_reward(arrival.observation, arrival.reward),
        }
        for name in self.logged_outcomes:
            metrics[f"final_{name}"] = Average(
                jnp.where(last, named(info, name, "info label"), 0).sum(), last.sum()
            )
        state = state._replace(episodes=episodes, arrival=arrival, carry=kept)
        return state, Row(now, action, Stored.of(carry.latent, self.network)), metrics

    def _explore(self, state: DreamerState, iteration: Int[Array, ""]) -> tuple[DreamerState, Row]:
        return self._collect(state, iteration)[:2]

    def _shown(self, rows: Row) -> tuple[PyTree, dict[str, Array]]:
        return rows.arrival.observation, rows.arrival.info

    # Learning

    def learn(
        self, state: DreamerState, old_params: Params, iteration: Int[Array, ""], index: Int[Array, ""]
    ) -> tuple[tuple[Model, Stored, Int[Array, ""]], Scalars]:
        """One gradient step. Its posterior states replace those stored for the rows that it learned from."""
        draw_key, key, own_key = (
            jax.random.fold_in(stream.key(state.key, iteration), index)
            for stream in (Stream.MINIBATCHES, Stream.LEARNING, Stream.INTERVENTIONS)
        )
        windows = Windows.following(
            state.replay, iteration + 1, state.served, self.sequence_length, self.batch_size
        )
        starts = windows.draw(draw_key)
        rows = state.replay.read(starts, self.sequence_length)

        def shares(label: Any, groups: int) -> Float[Array, " groups"]:
            return windows.shares(
                label(self._batch(state, merge_leading(state.replay.rows), own_key)), groups
            )

        batch = self._batch(state, merge_leading(jax.tree.map(lambda x: x[1:], rows)), own_key)
        lesson = Lesson(
            rows, self._schedule(iteration), batch._replace(old_params=old_params, shares=shares), state.slots
        )
        model, means, (latents, percentiles, metrics) = lesson.descend(
            state.model,
            "all",
            self._optimizer,
            tuple(state.params),
            lambda params: self.losses(params, state.model.slow, rows, key),
        )
        slow = Slow(
            optax.incremental_update(model.params["critic"], model.slow.critic, self.slow_rate), percentiles
        )
        fresh = jax.tree.map(
            lambda x: x.reshape(self.batch_length, self.batch_size, -1), Stored.of(latents, self.network)
        )
        stored = Replay(state.replay.rows.latent).write(starts + self.num_envs, fresh).rows
        return (model._replace(slow=slow), stored, windows.served), means | metrics

    def losses(
        self, params: Params, slow: Slow, rows: Row, key: PRNGKeyArray
    ) -> tuple[Losses, tuple[Latent, Float[Array, " 2"], Scalars]]:
        """Every loss on windows of rows, whose first gives only a state to start from and an action."""
        network, objective = self.network, self.objective
        steps = jax.tree.map(lambda x: x[1:], rows.arrival)
        start = jax.tree.map(lambda x: x[0], rows.latent).restored(network)
        draws = objective.draw(network, self.space, key, steps.first.shape)
        actions = as_vector(rows.action[:-1], self.space)
        world, latents = objective.world(network, params, self.discount, start, actions, steps, draws)
        behaviour, returns, percentiles, metrics = objective.behaviour(
            network, params, slow, self.space, latents, draws
        )
        replayed = objective.replayed_values(network, params, slow, self.discount, latents, returns, steps)
        return world | behaviour | {"replay_critic": replayed}, (latents, percentiles, metrics)

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        """LaProp after adaptive clipping: Adam with its normalisation and momentum in the other order."""

        def clip(gradient: Array, param: Any) -> Array:
            limit = self.gradient_clip * jnp.maximum(jnp.linalg.vector_norm(param), 1e-3)
            norm = jnp.linalg.vector_norm(gradient)
            return gradient * jnp.where((limit > 0) & (norm > limit), limit / norm, 1)

        def rate(count: Any) -> Any:
            full = self.learning_rate(count) if callable(self.learning_rate) else self.learning_rate
            return full * (jnp.minimum(count / self.warmup_updates, 1) if self.warmup_updates else 1)

        return optax.chain(
            optax.stateless_with_tree_map(clip),
            optax.scale_by_rms(0.999, eps=1e-20, eps_in_sqrt=False, bias_correction=True),
            optax.ema(0.9),
            optax.scale_by_learning_rate(rate),
        )
