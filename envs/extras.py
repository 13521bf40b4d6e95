"""Optional packages, imported when they are first used."""

import contextlib
import importlib
import importlib.util
import io
import sys
from pathlib import Path
from types import ModuleType

from .config import ConfigError

WITHOUT_DEPENDENCIES = {"control": "dm-control", "crafter": "'craftax>=1.6.1'"}
"""What an extra also needs, but cannot require: each has a dependency with no wheel for Python 3.14."""


def locate(package: str, extra: str) -> Path:
    """The folder of a package that is installed without its dependencies, found without importing it."""
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise _missing(package, extra)
    return Path(spec.submodule_search_locations[0])


def need(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an extra."""
    if sys.modules.get(module) is not None:
        return importlib.import_module(module)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # MJX prints each backend that it lacks.
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(error.name or module, extra) from error


def _missing(package: str, extra: str) -> ConfigError:
    command = f"pip install '.[{extra}]'"
    if extra in WITHOUT_DEPENDENCIES:
        command += f" && pip install --no-deps {WITHOUT_DEPENDENCIES[extra]}"
    return ConfigError(
        f"This needs {package}, which is not installed. In a clone of scst-jax, run: {command}"
    )
