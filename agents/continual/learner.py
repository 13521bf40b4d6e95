"""The class-incremental learner: an encoder and a growing head, with replay, distillation and Fiber."""

import enum
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from scst_jax.agents.hashing import hashed
from scst_jax.agents.learner import Learner, Metrics, Stream
from scst_jax.envs.config import ConfigError, Count, NonNegative, unknown

from .consultations import Fiber, Head, Writes, representatives
from .encoders import Encoder, Inputs, Salts
from .losses import Distillation, Panel, cross_entropy, head_logits
from .replay import Replay, Reservoir
from .tasks import Rows, Schedule, Tasks

Params = dict[str, PyTree]
"""The `encoder`'s, and the `head`, whose last column is the bias."""


class Purpose(enum.IntEnum):
    """Every draw is a hash of (root, step, purpose, slot), so none depends on whether another is used."""

    SHUFFLE = 0
    DROPOUT = 1
    ADMISSION = 2
    REPLAY = 3
    RETENTION = 4
    SWAP = 5
    SIGNAL = 6


class Workload(NamedTuple):
    replay_events: Int[Array, ""]
    replay_examples: Int[Array, ""]
    swaps: Int[Array, ""]


class ContinualState(NamedTuple):
    """All that a `Continual` learner keeps. Its `writes` log each consultation of Fiber."""

    key: PRNGKeyArray
    updates: Int[Array, ""]
    params: Params
    constants: PyTree
    """The encoder's variables that are not trained."""
    optimizer: optax.OptState
    teacher: Params | None
    order: Int[Array, " largest_task"]
    batch: Rows
    replayed: Rows
    """Like `batch`, that of the latest update."""
    reservoir: Reservoir
    workload: Workload
    writes: Writes
    unwritten: tuple[Head, Writes]
    """As they were before the latest update's consultation, if it had one."""


def undo_write(state: ContinualState) -> ContinualState:
    """The state as if its latest update had not consulted Fiber. It can be a fork's `"state"`."""
    head, writes = state.unwritten
    return state._replace(params=state.params | {"head": head}, writes=writes)


class Continual(Learner):
    """Learns tasks of new classes one after another, and is judged on all classes seen so far.

    The head has a row for every class from the start. Until its task begins, a row is left out of the loss,
    the weight decay, predictions and writes. A step is one update, and `steps` covers all the tasks.
    """

    tasks: Tasks
    encoder: Encoder = Encoder()
    batch_size: Count = 32
    epochs: Count = 5
    """For each task."""
    optimizer: Literal["adamw", "sgdw"] = "adamw"
    encoder_rate: NonNegative = 2e-5
    head_rate: NonNegative = 1e-3
    weight_decay: NonNegative = 0.01
    max_grad_norm: NonNegative = 1.0
    replay: Replay = Replay()
    distillation: Distillation | None = None
    fiber: Fiber | None = Fiber()

    steps_per_update = 1

    def validate(self) -> None:
        if self.tasks.classes < 2:
            raise ConfigError(f"The tasks have {self.tasks.classes} class, but need at least 2.")
        for split in self.tasks.splits.values():
            self.encoder.require_fit(np.asarray(split.inputs))

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.tasks, self.batch_size, self.epochs)

    @property
    def steps(self) -> int:
        return self.schedule.ends[-1]

    @property
    def consultations(self) -> range:
        """The steps, counted from 0, that end with a consultation."""
        return self.fiber.steps(self.schedule.ends) if self.fiber else range(0)

    def init(self, key: PRNGKeyArray) -> ContinualState:
        def nothing(count: int) -> Rows:
            return Rows(jnp.zeros(count, jnp.int32), jnp.zeros(count, bool))

        inputs, zero = self.tasks.train.take(nothing(1).ids)[0], jnp.int32(0)
        constants = self.encoder.init(Stream.NETWORK.key(key), inputs)
        width = jax.eval_shape(self.encoder.features, constants, inputs, nothing(1).live, None).shape[1]
        weights = 0.02 * jax.random.normal(
            Stream.NETWORK.key(key, 1), (self.tasks.classes, width), jnp.float32
        )
        params = {"encoder": constants.pop("params", {}), "head": jnp.pad(weights, ((0, 0), (0, 1)))}
        writes = Writes.empty(self.tasks.classes, len(self.consultations))
        return ContinualState(
            key=key,
            updates=zero,
            params=params,
            constants=constants,
            optimizer=self._directions().init(params),
            teacher=params if self.distillation else None,
            order=nothing(max(self.tasks.sizes)).ids,
            batch=nothing(self.batch_size),
            replayed=nothing(self.replay.batch_size),
            reservoir=Reservoir(nothing(self.replay.capacity).ids, zero),
            workload=Workload(zero, zero, zero),
            writes=writes,
            unwritten=(params["head"], writes),
        )

    def update(self, state: ContinualState, iteration: Int[Array, ""]) -> tuple[ContinualState, Metrics]:
        salts = self.salts(state, iteration)
        state, metrics = self.practise(state, iteration, salts)
        return self._consult(state, iteration, salts[Purpose.SIGNAL]), metrics

    def salts(self, state: ContinualState, step: Array) -> UInt32[Array, " purposes"]:
        return jax.random.bits(Stream.MINIBATCHES.key(state.key, step), (len(Purpose),), jnp.uint32)

    def practise(self, state: ContinualState, step: Array, salts: Array) -> tuple[ContinualState, Metrics]:
        """An update without its consultation: draw, allocate, learn and admit."""
        schedule, signal = self.schedule, state.writes.signal
        order = jax.lax.cond(
            schedule.within_epoch(step) == 0,
            lambda: schedule.shuffle(step, hashed(salts[Purpose.SHUFFLE], jnp.arange(len(state.order)))),
            lambda: state.order,
        )
        batch = schedule.batch(step, order)

        drawn = state.reservoir.draw(self.replay.batch_size, salts[Purpose.REPLAY])
        after_commit = (signal.step >= 0) & (schedule.task(signal.step) == schedule.task(step))
        drawn = drawn._replace(
            live=drawn.live & self.replay.happens(step, after_commit, salts[Purpose.RETENTION])
        )
        replayed, swapped = self.replay.allocate(
            drawn, state.reservoir, signal, self.tasks, step, salts[Purpose.SWAP]
        )

        if self.distillation:
            begins = schedule.within_task(step) == 0
            teacher = jax.tree.map(lambda x, y: jnp.where(begins, x, y), state.params, state.teacher)
            state = state._replace(teacher=teacher)
        state, metrics = self.learn(state, _joined(batch, replayed), step, salts[Purpose.DROPOUT])

        work = replayed.live.any(), replayed.live.sum(dtype=jnp.int32), swapped
        return state._replace(
            updates=state.updates + 1,
            order=order,
            batch=batch,
            replayed=replayed,
            reservoir=state.reservoir.admit(batch, salts[Purpose.ADMISSION]),
            workload=Workload(*map(jnp.add, state.workload, work)),
            unwritten=(state.params["head"], state.writes),
        ), metrics

    def learn(
        self, state: ContinualState, rows: Rows, step: Array, salt: UInt32[Array, ""]
    ) -> tuple[ContinualState, Metrics]:
        """One optimiser step on these training examples, the current batch first."""
        (inputs, labels), slots = self.tasks.train.take(rows.ids), jnp.arange(len(rows.ids))
        seen, old, salts = self.schedule.seen(step), self.schedule.old(step), hashed(salt, slots)
        if self.distillation:
            assert state.teacher is not None
            taught = rows.live & (slots < self.batch_size) & old.any() & (step < self.distillation.until)
            teacher = state._replace(params=state.teacher)
            targets = head_logits(teacher.params["head"], self.features(teacher, inputs, taught))

        def loss(params: Params, group: Array, live: Array) -> Array:
            features = self._encode(params, state.constants, inputs[group], live, salts[group])
            logits = head_logits(params["head"], features)
            losses = cross_entropy(logits, labels[group], seen) / rows.live.sum()
            if self.distillation:
                extra = self.distillation.loss(logits, targets[group], old)
                losses += jnp.where(taught[group], extra / jnp.maximum(taught.sum(), 1), 0)
            return losses.sum(where=live)

        def add(total: tuple[Array, Params], group: Array, live: Array) -> tuple[Array, Params]:
            return optax.tree.add(total, jax.value_and_grad(loss)(state.params, group, live))

        nothing = jnp.float32(0), optax.tree.zeros_like(state.params)
        value, gradients = self.encoder.fold(add, nothing, inputs, rows.live)
        directions, optimizer = self._directions().update(gradients, state.optimizer, state.params)
        changes = {
            "encoder": optax.tree.scale(-self.encoder_rate, directions["encoder"]),
            "head": jnp.where(seen[:, None], -self.head_rate * directions["head"], 0),
        }
        metrics: Metrics = {f"{part}_update_norm": optax.tree.norm(each) for part, each in changes.items()}
        params = optax.tree.add(state.params, changes)
        return state._replace(params=params, optimizer=optimizer), {"loss": value} | metrics

    def _directions(self) -> optax.GradientTransformation:
        # The tiny eps_root keeps derivatives through Adam finite where a gradient has always been zero.
        moments = optax.scale_by_adam(eps_root=1e-30) if self.optimizer == "adamw" else optax.trace(0.9)
        clip = optax.clip_by_global_norm(self.max_grad_norm)
        return optax.chain(clip, moments, optax.add_decayed_weights(self.weight_decay))

    def _consult(self, state: ContinualState, step: Array, salt: Array) -> ContinualState:
        fiber, steps = self.fiber, self.consultations
        if fiber is None or not steps:
            return state

        def consult() -> tuple[Head, Writes]:
            rows = _joined(state.batch, representatives(state.reservoir, self.tasks, self.schedule.old(step)))
            features = self.features(state, self.tasks.train.take(rows.ids)[0], rows.live)
            when = step, (step - steps.start) // steps.step
            new = fiber.consult(*state.unwritten, features, rows.live, self.schedule.seen(step), when, salt)
            # `until` may differ within a vmapped block, so it must not be part of the branch's condition.
            return jax.tree.map(lambda x, y: jnp.where(step < fiber.until, x, y), new, state.unwritten)

        due = (step >= steps.start) & (step < steps.stop) & ((step - steps.start) % steps.step == 0)
        head, writes = jax.lax.cond(due, consult, lambda: state.unwritten)
        return state._replace(params=state.params | {"head": head}, writes=writes)

    def _encode(self, params: Params, constants: PyTree, inputs: Inputs, live: Array, salts: Salts) -> Array:
        features = self.encoder.features(constants | {"params": params["encoder"]}, inputs, live, salts)
        return jnp.pad(features, ((0, 0), (0, 1)), constant_values=1)

    def features(
        self, state: ContinualState, inputs: Inputs, live: Bool[Array, " rows"] | None = None
    ) -> Float[Array, "rows features"]:
        """What the head reads, without dropout and with a 1 appended. Rows that are not live are zero."""
        inputs, count = jnp.asarray(inputs), len(inputs)

        def fill(features: Array, group: Array, live: Array) -> Array:
            encoded = self._encode(state.params, state.constants, inputs[group], live, None)
            return features.at[jnp.where(live, group, count)].set(encoded, mode="drop")

        empty = jnp.zeros((count, state.params["head"].shape[1]), jnp.float32)
        return self.encoder.fold(fill, empty, inputs, jnp.ones(count, bool) if live is None else live)

    def panel(self, state: ContinualState, split: str = "validation") -> Panel:
        """The logits of a split's examples of the classes seen so far."""
        if split not in self.tasks.splits:
            raise unknown("split", split, self.tasks.splits)
        examples, step = self.tasks.splits[split], state.updates - 1
        seen, labels = self.schedule.seen(step), jnp.asarray(examples.labels)
        features = self.features(state, jnp.asarray(examples.inputs), seen[labels])
        return Panel(head_logits(state.params["head"], features), labels, seen, self.schedule.old(step))

    def evaluate(self, state: ContinualState, key: PRNGKeyArray) -> dict[str, Any]:
        return self.panel(state).summary() | {"commits": state.writes.commits}


def _joined(*parts: Rows) -> Rows:
    return jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
