"""Keeping XLA's CPU backend from merging operations that must stay apart."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata


def unfused(function: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU, keep `function` apart from what computes its arguments. A barrier does not stop fusion."""
    if jax.default_backend() != "cpu":
        return function
    return lambda *arguments: set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")


def settled[T](values: T) -> T:
    """The arrays of a pytree as stored numbers, so that each has one value wherever it is used.

    Behind a barrier alone, a CPU may compute a product again inside a multiply-add, and skip its rounding.
    """
    stored: T = unfused(jax.lax.optimization_barrier)(values)
    return stored
