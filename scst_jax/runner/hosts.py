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
    """The first process acts when all have arrived. All go on when it is done, or all fail."""
    if jax.process_count() == 1:
        action()
        return
    import orbax.checkpoint as ocp

    meet()
    client, key, report = ocp.multihost.get_jax_distributed_client(), f"scst-{next(_meetings)}", ""
    if is_first():
        try:
            action()
        except BaseException as error:
            report = f"{type(error).__name__}: {error}"
            raise
        finally:
            client.key_value_set(key, report)
    elif report := client.blocking_key_value_get(key, WEEK_MS):
        raise OSError(f"The first process failed: {report}")
