"""scst-jax: how a learner's own data shapes its representation, and what an intervention on it is worth.

Names load on first use, so that `scst --help` and `import scst_jax.theory` stay quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import agents, analysis, coupling, envs, ladder, plots, pretrained, stats, studies, texts, theory
    from .envs.config import Config, ConfigError
    from .ladder import diagnose_agent
    from .runner.directory import StorageError
    from .runner.execution import Execution
    from .runner.forks import fork
    from .runner.reopening import load, resume
    from .runner.rollouts import rollout
    from .runner.run import Run
    from .runner.training import Interrupted, train, train_fn

__all__ = [
    "Config",
    "ConfigError",
    "Execution",
    "Interrupted",
    "Run",
    "StorageError",
    "agents",
    "analysis",
    "coupling",
    "diagnose_agent",
    "envs",
    "fork",
    "ladder",
    "load",
    "plots",
    "pretrained",
    "resume",
    "rollout",
    "stats",
    "studies",
    "texts",
    "theory",
    "train",
    "train_fn",
]

_HOMES = {
    "envs.config": ("Config", "ConfigError"),
    "ladder": ("diagnose_agent",),
    "runner.directory": ("StorageError",),
    "runner.execution": ("Execution",),
    "runner.forks": ("fork",),
    "runner.reopening": ("load", "resume"),
    "runner.rollouts": ("rollout",),
    "runner.run": ("Run",),
    "runner.training": ("Interrupted", "train", "train_fn"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    if name in __all__:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
