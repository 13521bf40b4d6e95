"""Gradient accumulation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree


def averaged(function: Callable[..., PyTree], slices: int, *arrays: Array) -> PyTree:
    """The mean of `function` over equal slices of the arrays' last axis, one slice at a time."""
    if slices == 1:
        return function(*arrays)
    parts = [jnp.moveaxis(x.reshape(*x.shape[:-1], slices, -1), -2, 0) for x in arrays]
    traced = jax.jit(function)  # So that finding the shapes and building the loop share one trace.
    zeros = optax.tree.zeros_like(traced.eval_shape(*(x[0] for x in parts)))
    total, _ = jax.lax.scan(lambda total, part: (optax.tree.add(total, traced(*part)), None), zeros, parts)
    return optax.tree.scale(1 / slices, total)
