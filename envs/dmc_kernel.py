"""Compile a function of many small operations as one CPU kernel."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.flatten_util import ravel_pytree
from jaxtyping import Array


def one_kernel[F: Callable[..., Any]](function: F) -> F:
    """Jit `function`. On a CPU it becomes one native function, called once for each member of a batch.

    XLA would otherwise compile and dispatch each of its small operations separately. The function may not
    sort, scatter or call a library.
    """

    @jax.jit
    @functools.wraps(function)
    def dispatch(*args: Any) -> Any:
        if jax.default_backend() != "cpu":
            return function(*args)
        # XLA aborts on a kernel that ignores an argument, so all of them travel in one array.
        flat, unravel = ravel_pytree(jax.tree.map(_key_to_bytes, args))
        call = jax.jit(lambda flat: function(*jax.tree.map(_key_from_bytes, unravel(flat), args)))
        return jax.custom_batching.sequential_vmap(
            lambda flat: set_xla_metadata(call(flat), xla_cpu_small_call="true", inlineable="false")
        )(flat)

    return cast(F, dispatch)


def _key_to_bytes(leaf: Array) -> Array:
    """Bytes, unlike a key, can share an array with floats."""
    if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    return jax.lax.bitcast_convert_type(jax.random.key_data(leaf), jnp.uint8)


def _key_from_bytes(leaf: Array, original: Array) -> Array:
    if not jnp.issubdtype(original.dtype, jax.dtypes.prng_key):
        return leaf
    words = jax.lax.bitcast_convert_type(leaf, jnp.uint32)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(original))
