"""Elementwise root finding: a fixed number of steps and no branches, so a million lanes vectorise."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

Elementwise = Callable[[Array], Array]


def derivative(function: Elementwise) -> Elementwise:
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def bisect(function: Elementwise, low: Array, high: Array, rising: Array | bool, steps: int) -> Array:
    """Where a monotone function changes sign in [low, high]. If it does not, some point of the bracket."""

    def halve(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        middle, share = state
        step = share * (high - low)
        return jnp.where((function(middle) < 0) == rising, middle + step, middle - step), share / 2

    start = ((low + high) / 2, jnp.array(0.25, low.dtype))
    return jnp.clip(jax.lax.fori_loop(0, steps, halve, start)[0], low, high)


def implicit(function: Elementwise, root: Array, found: Array | bool = True) -> Array:
    """A known root, with derivatives of every order in what `function` closes over; 0 if not `found`."""

    def divide(linear: Elementwise, value: Array) -> Array:
        slope = linear(jnp.ones_like(value))
        return value / jnp.where(slope == 0, 1, slope)

    root = jax.lax.stop_gradient(root)
    return jax.lax.custom_root(
        lambda x: jnp.where(found, function(x), x - root), root, lambda _, x: x, divide
    )
