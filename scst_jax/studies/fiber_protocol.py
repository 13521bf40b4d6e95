"""The data, backbone and learner that the two Fiber studies share."""

from typing import Any

import numpy as np

from scst_jax import texts
from scst_jax.agents.continual import Continual, Encoder, Fiber, Replay, Tasks
from scst_jax.envs.config import ConfigError, Count, NonNegative, validate

from .base import Study

TOY, CLASSES = "toy", 50
SMOKE: dict[str, Any] = {
    "seeds": 1,
    "backbone": TOY,
    "classes": 6,
    "classes_per_task": 2,
    "batch_size": 6,
    "epochs": 2,
    "head_rate": 0.02,
    "replay.capacity": 16,
    "replay.batch_size": 4,
    "fiber.period": 3,
}
SMALL_BERT: dict[str, Any] = {"backbone": "google/bert_uncased_L-2_H-128_A-2", "encoder_rate": 1e-4}


class FiberStudy(Study):
    seeds: Count = 5
    """The roots."""
    data: str | None = None
    """CLINC150's data_full.json, which is otherwise downloaded, or your own .csv or .jsonl."""
    text_column: str = "text"
    label_column: str = "label"
    """These two name the columns of your own file."""
    backbone: str = "google-bert/bert-base-cased"
    """A name on the hub, or a folder. "toy" fits a head alone to Gaussian clusters, and reads no data."""
    classes: Count | None = None
    """The default is 50 of CLINC150's, or all of your own."""
    classes_per_task: Count = 10
    length: Count = 32
    """In tokens."""
    batch_size: Count = 32
    epochs: Count = 5
    encoder_rate: NonNegative = 2e-5
    head_rate: NonNegative = 1e-3
    replay: Replay = Replay()
    fiber: Fiber = Fiber()

    def validate(self) -> None:
        super().validate()
        if texts.is_clinc(self.data) and (self.text_column, self.label_column) != ("text", "label"):
            raise ConfigError("text_column and label_column need your own .csv or .jsonl file as `data`.")

    @property
    def same_protocol(self) -> bool:
        """A copy of CLINC150 is checked to be the original."""
        if self.data is not None and texts.is_clinc(self.data):
            return self.replace(data=None).same_protocol
        return super().same_protocol

    def learner(self, backbone: str) -> Continual:
        tasks, encoder = self._data(backbone)
        shared = ("batch_size", "epochs", "encoder_rate", "head_rate", "replay", "fiber")
        learner = Continual(tasks, encoder, **{name: getattr(self, name) for name in shared})
        validate(learner)
        if not learner.consultations:
            raise ConfigError(
                f"Fiber is never consulted: the tasks end after {learner.schedule.ends} updates, and "
                f"fiber.period is {self.fiber.period}. Lower classes_per_task or the period."
            )
        return learner

    def _data(self, backbone: str) -> tuple[Tasks, Encoder]:
        if backbone == TOY:
            return clusters(self.classes or CLASSES, self.classes_per_task, 8), Encoder()
        classes = self.classes or (CLASSES if texts.is_clinc(self.data) else None)
        sizes: dict[str, Any] = {"classes": classes, "classes_per_task": self.classes_per_task}
        examples = texts.read(self.data, self.text_column, self.label_column)
        return texts.prepare(examples, backbone, length=self.length, **sizes)


def clusters(classes: int, classes_per_task: int, examples: int, width: int = 24) -> Tasks:
    """Overlapping Gaussian clusters, with so many examples of each class in each split."""
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(classes), examples)
    centres = rng.normal(0, 0.4, (classes, width))
    splits = [(rng.normal(centres[labels], 0.8).astype(np.float32), labels) for _ in range(3)]
    return Tasks.of(*splits, classes_per_task=classes_per_task)
