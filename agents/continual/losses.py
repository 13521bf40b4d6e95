"""Losses and readouts over the classes seen so far."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from scst_jax.envs.config import ConfigError, NonNegative

from .settings import NEVER, Settings, Step

Logits = Float[Array, "rows classes"]
Classes = Bool[Array, " classes"]


def head_logits(head: Float[Array, "classes features"], features: Float[Array, "rows features"]) -> Logits:
    return jnp.matmul(features, head.T, precision="highest")


def _among(logits: Logits, classes: Classes) -> Logits:
    return jnp.where(classes, logits, -1e30)  # Finite, so that an empty set of classes gives no NaN.


def cross_entropy(logits: Logits, labels: Int[Array, " rows"], classes: Classes) -> Float[Array, " rows"]:
    own = labels[:, None] == jnp.arange(len(classes))
    return -jax.nn.log_softmax(_among(logits, classes)).sum(-1, where=own & classes)


class Distillation(Settings):
    """Learning without Forgetting (Li and Hoiem 2016), from the model as it was at the last task's end."""

    weight: NonNegative = 1.0
    temperature: NonNegative = 2.0
    until: Step = NEVER
    """The first step without it."""

    def validate(self) -> None:
        super().validate()
        if self.temperature == 0:
            raise ConfigError("distillation.temperature is 0, but must be positive.")

    def loss(self, logits: Logits, teachers: Logits, old: Classes) -> Float[Array, " rows"]:
        """weight T^2 KL(teacher || student), over the old classes at the temperature T."""
        student, teacher = (jax.nn.log_softmax(_among(z / self.temperature, old)) for z in (logits, teachers))
        return self.weight * self.temperature**2 * (jnp.exp(teacher) * (teacher - student)).sum(-1)


class Panel(NamedTuple):
    """A split's logits. The rows and columns of classes not yet `seen` mean nothing."""

    logits: Logits
    labels: Int[Array, " rows"]
    seen: Classes
    old: Classes
    """The classes of earlier tasks."""

    def by_label(self) -> dict[str, Array]:
        """Each class's examples, correct predictions (a tie goes to the lowest class) and summed loss."""
        values = {
            "examples": jnp.ones(len(self.labels)),
            "correct": jnp.argmax(_among(self.logits, self.seen), -1) == self.labels,
            "loss": cross_entropy(self.logits, self.labels, self.seen),
        }
        return {
            name: jnp.where(self.seen, jax.ops.segment_sum(jnp.float32(x), self.labels, len(self.seen)), 0)
            for name, x in values.items()
        }

    def summary(self) -> dict[str, Float[Array, ""]]:
        sums = self.by_label()
        correct, examples = sums["correct"], sums["examples"].sum()
        return {
            "correct": correct.sum(),
            "old_correct": correct.sum(where=self.old),
            "current_correct": correct.sum(where=~self.old),
            "accuracy": correct.sum() / examples,
            "cross_entropy": sums["loss"].sum() / examples,
        }
