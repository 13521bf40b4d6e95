"""Appendix I's optimiser: plain gradient descent on a g12 + b g13 + c g23, for many runs at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .tied_runs import Codes, dot, normalise, overlap_gradient, pair_matrix

Weights = Float[Array, "3 runs"]


class Descent(NamedTuple):
    """The defaults are the paper's."""

    steps: int = 20_000
    rate: float = 0.05
    tolerance: float = 1e-10  # a run stops once no entry of its projected gradient is larger


@jax.jit
def fit_angles(weights: Weights, angles: Float[Array, "2 runs"], descent: Descent) -> Codes:
    """In the plane, from the angles of the first two lines. The third stays at (1, 0)."""
    a, b, c = weights

    def slope(angles: Array) -> Array:
        first, second = angles
        between = a * jnp.sin(2 * (first - second))
        return jnp.stack([-between - b * jnp.sin(2 * first), between - c * jnp.sin(2 * second)])

    angles = _descend(angles, slope, lambda angles: angles, descent)
    angles = jnp.concatenate([angles, jnp.zeros_like(angles[:1])])
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


@jax.jit
def fit_columns(weights: Weights, code: Codes, descent: Descent) -> Codes:
    """In any dimension, with every column moving on its sphere."""
    matrix = pair_matrix(*weights)

    def slope(code: Codes) -> Codes:
        gradient = overlap_gradient(code, matrix)
        return gradient - code * dot(code, gradient)

    return _descend(normalise(code), slope, normalise, descent)


def _descend(
    start: Array, slope: Callable[[Array], Array], project: Callable[[Array], Array], descent: Descent
) -> Array:
    def moving(gradient: Array) -> Bool[Array, " runs"]:
        return (jnp.abs(gradient) > descent.tolerance).reshape(-1, gradient.shape[-1]).any(axis=0)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, point, gradient = state
        point = jnp.where(moving(gradient), project(point - descent.rate * gradient), point)
        return count + 1, point, slope(point)

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return (state[0] < descent.steps) & moving(state[2]).any()

    return jax.lax.while_loop(unfinished, step, (jnp.array(0), start, slope(start)))[1]
