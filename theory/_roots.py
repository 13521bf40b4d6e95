"""Elementwise root finding. All lanes take the same steps, so a million of them vectorise."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

Elementwise = Callable[[Array], Array]

_CACHED_LANES = 2048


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


class _Bracketed(NamedTuple):
    x: Array
    low: Array
    high: Array
    step: Array  # the length of the last one; 0 once it is down to rounding


def newton(function: Elementwise, low: Array, high: Array, rising: Array | bool, found: Array) -> Array:
    """The sign change, to rounding, in each bracket of probabilities in which one was `found`.

    A step that would leave the bracket, or that is over half the last one, gives way to bisection.
    """

    def improve(state: _Bracketed) -> _Bracketed:
        x = state.x
        value, slope = jax.jvp(function, (x,), (jnp.ones_like(x),))
        below = (value < 0) == rising
        low, high = jnp.where(below, x, state.low), jnp.where(below, state.high, x)
        ahead = x - value / slope
        trusted = (low <= ahead) & (ahead <= high) & (jnp.abs(ahead - x) <= state.step / 2)
        ahead = jnp.where(state.step > 0, jnp.where(trusted, ahead, (low + high) / 2), x)
        # Beside 0 and 1 a logarithm makes every step short, however far away the root is.
        rounding = jnp.finfo(x.dtype).eps * (32 * x * (1 - x) + 1 / 16)
        return _Bracketed(ahead, low, high, jnp.where(jnp.abs(ahead - x) > rounding, jnp.abs(ahead - x), 0))

    start = _Bracketed((low + high) / 2, low, high, jnp.where(found, high - low, 0))
    return jax.lax.while_loop(lambda state: jnp.any(state.step > 0), improve, start).x


def in_blocks[Result](search: Callable[..., Result], lanes: Any) -> Result:
    """`search(lanes)` without a gradient, for an elementwise search on a pytree of broadcastable arrays.

    `vmap` only adds lanes here, so the search may branch on all of them at once. On a CPU they go in blocks
    that stay in cache, and a hard lane delays only its own block.
    """

    @jax.custom_batching.custom_vmap
    def run(*leaves: Array) -> Result:
        shape, count = leaves[0].shape, leaves[0].size
        size = max(1, min(count, _CACHED_LANES) if jax.default_backend() == "cpu" else count)
        blocks = [jnp.pad(leaf.ravel(), (0, -count % size), "edge").reshape(-1, size) for leaf in leaves]
        results = jax.lax.map(search, jax.tree.unflatten(structure, blocks))
        return jax.tree.map(lambda result: result.ravel()[:count].reshape(shape), results)

    @run.def_vmap
    def add_lanes(_: int, __: list[bool], *leaves: Array) -> tuple[Result, Any]:
        results = run(*jnp.broadcast_arrays(*leaves))
        return results, jax.tree.map(lambda _: True, results)

    leaves, structure = jax.tree.flatten(jax.lax.stop_gradient(lanes))
    return jax.lax.stop_gradient(run(*jnp.broadcast_arrays(*leaves)))


def implicit(function: Elementwise, root: Array, found: Array | bool = True) -> Array:
    """A known root, with derivatives of every order in what `function` closes over; 0 if not `found`."""

    def divide(linear: Elementwise, value: Array) -> Array:
        slope = linear(jnp.ones_like(value))
        return value / jnp.where(slope == 0, 1, slope)

    root = jax.lax.stop_gradient(root)
    return jax.lax.custom_root(
        lambda x: jnp.where(found, function(x), x - root), root, lambda _, x: x, divide
    )
