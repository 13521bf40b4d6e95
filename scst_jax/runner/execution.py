"""Where and how a run executes. None of it changes what is computed."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from scst_jax.envs.config import Config, Count, NonNegative, override, validate

USABLE_MEMORY = 0.8


class Execution(Config):
    """The keyword options that `train`, `fork` and `resume` share."""

    callback: Callable[[dict[str, Any]], Any] | None = None
    """Called in the calling thread at each evaluation of each seed, with its labels, step and metrics."""
    progress: bool | str = True
    """Whether to show the progress bar, or its title."""
    checkpoint_every: NonNegative | None = 60.0
    """Seconds between checkpoints when there is an output folder. A block waits at least 40 s for each GB
    of its state. With None, only metrics are saved."""
    report: bool = True
    """Whether to write `summary.json`, the curves and `report.html` when there is an output folder."""
    block_size: Count | None = None
    """Seeds vmapped together. The default is one on a CPU, and as many as fit on an accelerator."""
    devices: tuple[Any, ...] = ()
    """The default is every local accelerator, or the CPU."""
    memory: NonNegative | None = None
    """Bytes that each device may use. The default is 80% of what is free."""

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Execution":
        execution = override(cls(), options)
        validate(execution)
        return execution

    @property
    def on_cpu(self) -> bool:
        return bool((self.devices or jax.local_devices())[0].platform == "cpu")

    @property
    def chosen_devices(self) -> tuple[Any, ...]:
        # One CPU device can use every core, and each further one would compile again.
        return self.devices or tuple(jax.local_devices()[: 1 if self.on_cpu else None])

    @property
    def workers(self) -> int:
        """A thread for each core on a CPU, or for each accelerator."""
        return max(len(self.chosen_devices), cores() if self.on_cpu else 1)

    @property
    def budget(self) -> int:
        if self.memory is not None:
            return int(self.memory)
        stats = self.chosen_devices[0].memory_stats()
        return int(USABLE_MEMORY * (stats["bytes_limit"] - stats["bytes_in_use"])) if stats else host_budget()


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_callers_precision[T](function: Callable[..., T]) -> Callable[..., T]:
    """`function`, for another thread, which the setting of `jax.enable_x64` does not reach."""
    x64 = bool(jax.config.read("jax_enable_x64"))

    def run(*arguments: Any) -> T:
        with jax.enable_x64(x64):
            return function(*arguments)

    return run


def host_budget() -> int:
    """SLURM and containers set limits through control groups, which the system's own count ignores."""
    free, used = psutil.virtual_memory().available, psutil.Process().memory_info().rss
    return int(USABLE_MEMORY * min([free, *(limit - used for limit in _group_limits())]))


def _group_limits() -> Iterator[int]:
    memberships = Path("/proc/self/cgroup")
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controller, group = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        for folder in (Path(group), *Path(group).parents) if name else ():
            file = Path(f"/sys/fs/cgroup/{controller}{folder}/{name}")
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                yield int(limit)
