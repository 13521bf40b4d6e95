"""An Orbax checkpointer with which each process saves its own arrays, without waiting for the others."""

import asyncio
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts


class _OwnArrays(ocp.type_handlers.NumpyHandler):
    """Orbax takes NumPy arrays for replicas, and writes them on process 0 alone. This writes the same
    layout on any process."""

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        async def write(value: np.ndarray, info: Any) -> None:
            base = {"driver": "file", "path": f"{info.parent_dir}/ocdbt.process_{jax.process_index()}/"}
            spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": info.name}}
            stored = await ts.open(
                spec, create=True, dtype=value.dtype, shape=value.shape, context=info.ts_context
            )
            await stored.write(value)

        # Every write must have ended before a failed save is cleared away.
        for outcome in await asyncio.gather(*map(write, values, infos), return_exceptions=True):
            if outcome is not None:
                raise outcome
        return []


def checkpointer() -> ocp.Checkpointer:
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=str(me)
    )
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _OwnArrays()), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=handlers)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
