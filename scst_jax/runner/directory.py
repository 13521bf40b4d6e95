"""The folder of a run or a study: its lock, its config, and atomic writes."""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from scst_jax.envs.config import ConfigError

from . import hosts

FORMAT_VERSION = 1
CONFIG, LOCK = "config.json", "lock"
PACKAGES = ("scst-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "gymnax", "numpy")

PathLike = str | os.PathLike[str]


class StorageError(OSError):
    """A run directory cannot be read or written. What it held before is intact."""


def as_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def require_unused(path: Path) -> None:
    if path.exists() and not (path.is_dir() and all(entry.name == LOCK for entry in path.iterdir())):
        advice = f", or continue it with `scst resume {path}`" if (path / CONFIG).exists() else ""
        raise ConfigError(f"The output folder {path} already exists. Choose a new or empty one{advice}.")


@contextlib.contextmanager
def locked(path: Path, *, new: bool) -> Iterator[None]:
    """Be the only writer of a folder. The system releases the lock however the process ends."""
    with contextlib.ExitStack() as stack:

        def take() -> None:
            path.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((path / LOCK).open("a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(
                    f"Another process is writing to {path}. Wait for it, or stop it."
                ) from None
            if new:
                require_unused(path)

        hosts.once(take)
        yield


def write(path: Path, content: bytes | str) -> None:
    """Replace a file whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise StorageError(f"Could not write {path}: {error.strerror}.") from error


def write_json(path: Path, content: Any) -> None:
    write(path, json.dumps(content, indent=1) + "\n")


def _fingerprint(config: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(config).encode()).hexdigest()


def write_config(path: Path, config: dict[str, Any]) -> None:
    content = {"format_version": FORMAT_VERSION, **config}
    write_json(path / CONFIG, content | {"fingerprint": _fingerprint(content)})


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads((path / CONFIG).read_text("utf-8"))
        version, fingerprint = int(config["format_version"]), config.pop("fingerprint")
    except (FileNotFoundError, NotADirectoryError):
        raise StorageError(f"{path} holds no run: it has no {CONFIG}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise StorageError(
            f"{path / CONFIG} is damaged, or is not the config of a run: {error!r}."
        ) from error
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{path} has format version {version}, but this scst-jax reads up to {FORMAT_VERSION}. "
            "Upgrade it."
        )
    if fingerprint != _fingerprint(config):
        raise StorageError(
            f"{path / CONFIG} has been changed since the run wrote it. Undo the edit. To go on with other "
            "settings use scst.fork, and to train for longer pass `steps` to resume."
        )
    del config["format_version"]
    return dict(config)


def environment(device: Any) -> dict[str, Any]:
    """What a result depends on besides its config."""
    installed = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in PACKAGES}
    return {
        "python": platform.python_version(),
        "packages": {name: found.version for name, found in installed.items() if found},
        "device": device.device_kind,
        "machine": platform.machine(),
        "processes": jax.process_count(),
        "x64": bool(jax.config.read("jax_enable_x64")),
        "matmul_precision": getattr(jax.config, "jax_default_matmul_precision", None) or "default",
    }


def write_dataset(path: Path, dataset: xr.Dataset) -> None:
    """As netCDF 3, which needs only SciPy. It has no 64-bit integers, so they are stored as doubles."""
    wide = [str(name) for name, variable in dataset.variables.items() if variable.dtype == np.int64]
    stored = dataset.assign({name: dataset[name].variable.astype(np.float64) for name in wide})
    write(path, bytes(stored.assign_attrs(integer_variables=json.dumps(wide)).to_netcdf(engine="scipy")))


def read_dataset(path: Path) -> xr.Dataset:
    try:
        dataset = xr.load_dataset(path, engine="scipy")
        wide = json.loads(dataset.attrs.pop("integer_variables"))
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise StorageError(f"{path} is damaged: {error}") from error
    return dataset.assign({name: dataset[name].variable.astype(np.int64) for name in wide})
