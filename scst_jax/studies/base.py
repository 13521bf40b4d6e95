"""The study contract."""

import operator
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Self

import xarray as xr

from scst_jax.envs.config import Config, ConfigError, fields, override, unknown
from scst_jax.reports import Picture, Table
from scst_jax.runner.descriptions import describe
from scst_jax.runner.workspace import Workspace

from .claims import Claim


class Preset(NamedTuple):
    """One size of a study."""

    changes: dict[str, Any]
    """Against the study's defaults, which are the source's protocol."""
    cost: str
    """Roughly, on two cores of an AMD Zen 5."""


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
