"""Quick compilation, for tests of programs that run only briefly."""

import contextlib
from unittest import mock

import jax

from scst_jax.runner import blocks

OPTIONS = {"xla_backend_optimization_level": 0}


@contextlib.contextmanager
def unoptimized():
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        with mock.patch.dict(blocks.CPU_COMPILER_OPTIONS, OPTIONS):
            blocks._jitted.cache_clear()
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", False)
        blocks._jitted.cache_clear()
