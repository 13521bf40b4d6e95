"""Several processes joined by `jax.distributed`. They share a folder, and only wait for each other."""

import itertools
from collections.abc import Callable, Sequence

import jax

WEEK_MS = 7 * 24 * 3600 * 1000
_meetings = itertools.count()


def is_first() -> bool:
    return jax.process_index() == 0


def share(lanes: Sequence[int]) -> list[int]:
    """This process's part of the work."""
    return list(lanes[jax.process_index() :: jax.process_count()])


def meet() -> None:
    """Wait for every process. Hosts may finish hours apart, and the coordinator notices one that dies."""
    if jax.process_count() > 1:
        import orbax.checkpoint as ocp

        ocp.multihost.get_barrier_sync_fn()(key=f"scst-{next(_meetings)}", timeout_ms=WEEK_MS)


def once(action: Callable[[], object]) -> None:
    """The first process acts when all have arrived, and all go on when it is done."""
    meet()
    if is_first():
        action()
    meet()
