"""The study contract, and the workspace in which a study trains."""

import operator
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import xarray as xr

from scst_jax.agents.learner import Learner
from scst_jax.envs.config import Config, ConfigError, fields, override, unknown
from scst_jax.reports import Picture, Table
from scst_jax.runner import directory, hosts
from scst_jax.runner.descriptions import describe
from scst_jax.runner.forks import fork
from scst_jax.runner.run import Run
from scst_jax.runner.training import resume, train

from .claims import Claim


class Preset(NamedTuple):
    changes: dict[str, Any]
    """Against the study's defaults, which are the source's protocol."""
    cost: str
    """Roughly, on two CPU cores."""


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


class Study(Config):
    """A protocol as a config whose defaults are the source's. It has no training loop of its own."""

    name: ClassVar[str]
    title: ClassVar[str]
    about: ClassVar[str]
    """What it shows, in a few sentences, for the top of its report."""
    presets: ClassVar[dict[str, Preset]]
    """`smoke` takes seconds, `quick` takes minutes, and `paper` is the full protocol."""
    sample_sizes: ClassVar[tuple[str, ...]] = ("seeds",)
    """Fields that change only how many seeds or conditions are run, and leave the results comparable."""
    swept: ClassVar[dict[str, str]] = {}
    """Paths that the study sets itself, each with what to do instead of changing it."""

    def validate(self) -> None:
        for path, advice in self.swept.items():
            value, default = map(operator.attrgetter(path), (self, type(self)()))
            if value != default:
                raise ConfigError(f"{path} is {value}, but the study sets it. {advice}.")

    def require_choices(self, *names: str) -> None:
        """Raise `ConfigError` unless each of these fields holds one or more values, all different."""
        for name in names:
            chosen = getattr(self, name)
            if not chosen or len(set(chosen)) < len(chosen):
                raise ConfigError(f"{name} is {chosen}, but must hold one or more different values.")

    @classmethod
    def preset(cls, name: str) -> Self:
        if name not in cls.presets:
            raise unknown("preset", name, cls.presets)
        return override(cls(), cls.presets[name].changes)

    @property
    def same_protocol(self) -> bool:
        source = fields(type(self)())
        changed = {name for name, value in fields(self).items() if describe(value) != describe(source[name])}
        return changed <= set(self.sample_sizes)

    def run(self, workspace: Workspace) -> xr.Dataset:
        """Compute all that the claims and figures need. It is stored as `results.nc`."""
        raise NotImplementedError

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        raise NotImplementedError

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        raise NotImplementedError

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        """Any tables besides the claims."""
        return ()
