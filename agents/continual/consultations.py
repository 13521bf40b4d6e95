"""Fiber on a schedule: which rows make a frame, and the record of what each consultation did."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from scst_jax.envs.config import Count, NonNegative
from scst_jax.theory import fiber

from .losses import head_logits
from .replay import Reservoir, Salt, Signal
from .settings import NEVER, Settings, Step, Switch
from .tasks import Rows, Tasks

NOT_CONSULTED = -1
Head = Float[Array, "classes features"]


class Consultation(NamedTuple):
    outcome: Int[Array, "*log"]
    """A `theory.fiber.Outcome`, or `NOT_CONSULTED`. A shadow write counts as committed."""
    reason: Int[Array, "*log"]
    norm: Float[Array, "*log"]
    least_margin: Float[Array, "*log"]
    frame_rows: Int[Array, "*log"]
    """Each consultation encodes these rows once, and has no backward pass."""


class Writes(NamedTuple):
    """All that consultations change, besides the head."""

    signal: Signal
    log: Consultation
    """An entry for each of the learner's `consultations`."""

    @property
    def commits(self) -> Int[Array, ""]:
        return (self.log.outcome == fiber.Outcome.COMMITTED).sum(-1)

    @classmethod
    def empty(cls, classes: int, consultations: int) -> "Writes":
        nothing = jnp.zeros(classes, bool)
        counts, sizes = jnp.zeros(consultations, jnp.int32), jnp.zeros(consultations, jnp.float32)
        log = Consultation(counts + NOT_CONSULTED, counts, sizes, sizes, counts)
        return cls(Signal(jnp.int32(-1), nothing, nothing, jnp.uint32(0)), log)


class Fiber(Settings):
    """After the first task, every `period` steps, repair old classes' margins but keep the batch's logits."""

    margin: NonNegative = 1.0
    cap: NonNegative = 1.0
    period: Count = 32
    until: Step = NEVER
    """The first step without consultations."""
    shadow: Switch = False
    """Certify a write and publish its signal, but discard it."""

    def steps(self, ends: list[int]) -> range:
        """When it is consulted, counting from 0: the last step of each period after the first task."""
        return range(ends[0] + (-ends[0] - 1) % self.period, ends[-1], self.period)

    def consult(
        self,
        head: Head,
        writes: Writes,
        features: Float[Array, "rows features"],
        live: Bool[Array, " rows"],
        seen: Bool[Array, " classes"],
        when: tuple[Array, Array],
        salt: Salt,
    ) -> tuple[Head, Writes]:
        """The frame's rows are the batch, then one for each class. `when` is the step and its log entry."""
        (step, entry), classes = when, len(head)
        labels, represented = jnp.arange(classes, dtype=jnp.int32), live[-classes:]
        masks = {"protected_mask": live[:-classes], "history_mask": represented, "class_mask": seen}
        protected, history = features[:-classes], features[-classes:]
        write = fiber.write(head, protected, history, labels, self.margin, self.cap, **masks)
        before, after = head_logits(head, features), head_logits(write.head, features)
        write = fiber.confirm(write, head, fiber.check_native(before, after, labels, self.margin, **masks))

        committed = write.outcome == fiber.Outcome.COMMITTED
        signal = Signal(step, represented, represented & (write.certificate.lifts > 0), salt)
        signal = jax.tree.map(lambda new, old: jnp.where(committed, new, old), signal, writes.signal)
        record = Consultation(write.outcome, write.reason, write.norm, write.margins.min(), live.sum())
        log = jax.tree.map(lambda all_, x: all_.at[entry].set(x.astype(all_.dtype)), writes.log, record)
        return jnp.where(self.shadow, head, write.head), Writes(signal, log)


def representatives(reservoir: Reservoir, tasks: Tasks, old: Bool[Array, " classes"]) -> Rows:
    """Each old class's resident with the smallest number. The choice never looks at a loss or a margin."""
    ids, filled = reservoir.residents
    smallest = jax.ops.segment_min(jnp.where(filled, ids, NEVER), tasks.train.take(ids)[1], tasks.classes)
    present = old & (smallest < NEVER)
    return Rows(jnp.where(present, smallest, 0), present)
