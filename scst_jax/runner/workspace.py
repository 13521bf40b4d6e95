"""Several runs under one folder, by name."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from scst_jax.agents.learner import Learner

from . import directory, hosts
from .forks import fork
from .reopening import resume
from .run import Run
from .training import train


class Workspace:
    """A study's named runs. Asking again for one that exists resumes it, so a study skips finished work.

    Without a folder, nothing is stored.
    """

    def __init__(self, folder: Path | None, execution: dict[str, Any]):
        self._folder, self._execution = folder, execution

    def train(self, name: str, learner: Learner, seeds: int | Iterable[int], **arguments: Any) -> Run:
        return self._run(
            name,
            lambda **options: train(learner, seeds, **arguments, **options),
            arguments,
            (learner, arguments),
        )

    def fork(self, name: str, parent: Run, arms: dict[str, Any], **arguments: Any) -> Run:
        arguments = {"metrics": dict(parent.plan.measures)} | arguments
        return self._run(
            name,
            lambda **options: fork(parent, arms, **arguments, **options),
            arguments,
            (arms, [each.learner for each in parent.plan.variants]),
        )

    def _run(self, name: str, begin: Callable[..., Run], arguments: dict[str, Any], external: Any) -> Run:
        options: dict[str, Any] = {"progress": name, "report": False} | self._execution
        if self._folder is None:
            return begin(**options)
        path = self._folder / "runs" / name
        if (path / directory.CONFIG).exists():
            return resume(path, metrics=arguments.get("metrics"), external=external, **options)
        hosts.once(lambda: shutil.rmtree(path, ignore_errors=True))  # It stopped before it had a config.
        return begin(out=path, **options)
