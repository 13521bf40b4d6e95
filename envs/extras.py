"""Optional packages, imported when they are first used."""

import contextlib
import importlib
import importlib.util
import io
import sys
from pathlib import Path
from types import ModuleType

from .config import ConfigError


def locate(package: str) -> Path:
    """The folder of a package that is installed without its dependencies, found without importing it."""
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise _missing(package, f"--no-deps {package.replace('_', '-')}")
    return Path(spec.submodule_search_locations[0])


def need(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an extra."""
    if sys.modules.get(module) is not None:
        return importlib.import_module(module)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # MJX prints each backend that it lacks.
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(error.name or module, f"'.[{extra}]'") from error


def _missing(package: str, install: str) -> ConfigError:
    return ConfigError(
        f"This needs {package}, which is not installed. In a clone of scst-jax, run: pip install {install}"
    )
