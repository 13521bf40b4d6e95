"""Time one part of a learner alone."""

import time
from collections.abc import Callable
from typing import Any

import jax

from scst_jax.runner.blocks import compiler_options


def time_scan(step: Callable[..., Any], init: Callable[[jax.Array], Any], count: int) -> dict[str, Any]:
    """`step(state, key)`, which gives a state and an outcome, in a loop compiled like the runner's."""
    options = compiler_options(jax.default_backend())
    inputs = jax.block_until_ready(
        (jax.jit(init)(jax.random.key(0)), jax.random.split(jax.random.key(1), count))
    )
    start = time.perf_counter()
    program = jax.jit(lambda *x: jax.lax.scan(step, *x), compiler_options=options).lower(*inputs).compile()
    ready = time.perf_counter()
    outcomes = program(*inputs)[1].tolist()
    return {
        "compile_seconds": ready - start,
        "run_seconds": time.perf_counter() - ready,
        "outcomes": outcomes,
    }
