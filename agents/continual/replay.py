"""A reservoir of past examples, draws from it, and the policies that redirect a draw after a Fiber write."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from scst_jax.agents.hashing import hashed
from scst_jax.envs.config import ConfigError, Count, Fraction, Natural

from .settings import NEVER, Settings, Step, Switch
from .tasks import Rows, Tasks

Salt = UInt32[Array, ""]


class Reservoir(NamedTuple):
    """A uniform sample of all presentations so far (Vitter's Algorithm R). An example may be in it twice."""

    ids: Int[Array, " capacity"]
    offered: Int[Array, ""]

    @property
    def residents(self) -> Rows:
        return Rows(self.ids, jnp.arange(len(self.ids)) < self.offered)

    def admit(self, batch: Rows, salt: Salt) -> "Reservoir":
        capacity, rows = len(self.ids), jnp.arange(len(batch.ids), dtype=jnp.int32)
        before = self.offered + jnp.cumsum(batch.live, dtype=jnp.int32) - 1
        drawn = (hashed(salt, rows) % (before + 1).astype(jnp.uint32)).astype(jnp.int32)
        slots = jnp.where(batch.live, jnp.where(before < capacity, before, drawn), capacity)
        last = jnp.full(capacity, -1, jnp.int32).at[slots].max(rows, mode="drop")  # A later row displaces.
        ids = jnp.where(last >= 0, batch.ids[last], self.ids)
        return Reservoir(ids, self.offered + batch.live.sum(dtype=jnp.int32))

    def draw(self, count: int, salt: Salt) -> Rows:
        """The residents of distinct slots, uniformly."""
        ids, filled = self.residents
        slots = jax.lax.top_k(_scores(salt, filled), count)[1]
        return Rows(ids[slots], filled[slots])


def _scores(salt: Salt, eligible: Bool[Array, " choices"]) -> Int[Array, " choices"]:
    """A random order in which the eligible come first."""
    return jnp.where(eligible, (hashed(salt, jnp.arange(len(eligible))) >> 1).astype(jnp.int32), -1)


class Signal(NamedTuple):
    """What the latest commit published."""

    step: Int[Array, ""]
    """-1 before the first."""
    represented: Bool[Array, " classes"]
    flagged: Bool[Array, " classes"]
    """Whose representative's margin was deficient before the write."""
    salt: Salt


class Replay(Settings):
    """Examples from the reservoir join each batch, under one mean loss. `ALLOCATIONS` names the policies."""

    capacity: Count = 128
    batch_size: Natural = 16
    until: Step = NEVER
    """The first step without replay. The reservoir goes on admitting."""
    retention: Fraction = 1.0
    """The chance that a step replays at all."""
    retention_after_commit: Fraction = 1.0
    """A factor on that chance, from a commit to the end of its task."""
    swap: Switch = False
    """While a signal is live, swap one row of an unflagged class for one of a flagged class of its task."""
    window: Step = 32
    """How many steps a signal stays live."""
    reverse: Switch = False
    """Let flagged and unflagged classes change roles."""
    permute: Switch = False
    """Shift the flags cyclically among each task's represented classes."""
    random_content: Switch = False
    """Swap at the same step and position, but for a resident of any class of that task."""

    def validate(self) -> None:
        super().validate()
        if self.batch_size > self.capacity:
            raise ConfigError(
                f"replay.batch_size is {self.batch_size}, above the capacity of {self.capacity}."
            )

    def happens(self, step: Array, after_commit: Bool[Array, ""], salt: Salt) -> Bool[Array, ""]:
        chance = self.retention * jnp.where(after_commit, self.retention_after_commit, 1)
        return (step < self.until) & ((salt >> 8) < chance * 2**24)

    def allocate(
        self, drawn: Rows, reservoir: Reservoir, signal: Signal, tasks: Tasks, step: Array, salt: Salt
    ) -> tuple[Rows, Bool[Array, ""]]:
        """The draw with at most one row swapped, and whether one was."""
        if not self.batch_size:
            return drawn, jnp.bool(False)
        flags = jnp.where(self.permute, shifted_flags(signal, tasks.classes_per_task), signal.flagged)
        receives = signal.represented & (flags != self.reverse)
        gives = signal.represented & ~receives

        ids, filled = reservoir.residents
        labels, resident_labels = tasks.train.take(drawn.ids)[1], tasks.train.take(ids)[1]
        unused = filled & ~(drawn.live & (ids[:, None] == drawn.ids)).any(-1)
        same_task = labels[:, None] // tasks.classes_per_task == resident_labels // tasks.classes_per_task
        recipients = same_task & unused & receives[resident_labels]
        donors = drawn.live & gives[labels] & recipients.any(-1)

        donor = jnp.argmax(_scores(hashed(salt, 0), donors))
        choices = jnp.where(self.random_content, same_task[donor] & unused, recipients[donor])
        recipient = ids[jnp.argmax(_scores(hashed(salt, 1), choices))]
        swapped = self.swap & (signal.step >= 0) & (step - signal.step <= self.window) & donors.any()
        return Rows(jnp.where(swapped, drawn.ids.at[donor].set(recipient), drawn.ids), drawn.live), swapped


def shifted_flags(signal: Signal, classes_per_task: int) -> Bool[Array, " classes"]:
    """The flags after a random cyclic shift among each task's represented classes, nonzero if it can be."""
    classes = len(signal.flagged)
    represented, flagged = (
        jnp.pad(each, (0, -classes % classes_per_task)).reshape(-1, classes_per_task)
        for each in (signal.represented, signal.flagged)
    )
    count, rank = represented.sum(-1, keepdims=True), jnp.cumsum(represented, -1) - 1
    bits = (hashed(signal.salt, jnp.arange(len(count))[:, None]) >> 1).astype(jnp.int32)
    source = (rank + 1 + bits % jnp.maximum(count - 1, 1)) % jnp.maximum(count, 1)
    shifted = ((source[..., None] == rank[:, None]) & (represented & flagged)[:, None]).any(-1)
    return (represented & shifted).ravel()[:classes]


ALLOCATIONS: dict[str, dict[str, bool | float]] = {
    "no-fiber": {"fiber.until": 0},
    "standard": {},
    "guided": {"replay.swap": True},
    "deprioritized": {"replay.swap": True, "replay.reverse": True},
    "withdrawn": {"replay.retention_after_commit": 0.0},
    "random": {"replay.swap": True, "replay.random_content": True},
    "permuted": {"replay.swap": True, "replay.permute": True},
    "shadow": {"replay.swap": True, "fiber.shadow": True},
}
"""The allocation policies and their controls, as changes to a learner or as a fork's arms."""
