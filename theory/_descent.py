"""Local descent on the interference of a tied code."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ._inputs import matmul
from .losses import Code, Weights, tangent, unit_columns


@jax.jit
def greedy_code(weights: Weights, noise: Code) -> Code:
    """A start near the code that gives each feature in turn, commonest first, the axis that costs it least.

    Random starts let a large group of rare features spread over several axes, a local minimum.
    """

    def place(code: Code, feature: Array) -> tuple[Code, None]:
        return code.at[jnp.argmin(matmul(code, weights[feature])), feature].set(1), None

    code = jax.lax.scan(place, jnp.zeros_like(noise), jnp.argsort(-weights.sum(axis=0)))[0]
    return code + 0.03 * unit_columns(noise)


class _Descent(NamedTuple):
    step: Array
    code: Code
    ahead: Code  # where the next gradient is taken
    previous: Code  # where the last one was
    move: Code  # that gradient, scaled to a step that is always safe
    gain: Array  # how many safe steps are taken at once
    run: Array  # steps since momentum was last dropped


@jax.jit
def descend(weights: Weights, start: Code, steps: int) -> tuple[Code, Bool[Array, ""]]:
    """A local minimum and whether it was reached, by Nesterov's method on the spheres, with restarts.

    It never compares losses, so unlike a line search it resolves the code to rounding and not to its
    square root. Each column's step is scaled by its total weight: rare features converge as fast as
    common ones.
    """
    precision = jnp.finfo(weights.dtype)
    tolerance = 16 * precision.eps**0.9
    total = jnp.sum(jnp.abs(weights), axis=0)
    total = jnp.where(total > 0, total, 1)

    def iterate(state: _Descent) -> _Descent:
        pull = matmul(state.ahead, weights * matmul(state.ahead.T, state.ahead))
        slope = tangent(state.ahead, pull)
        move = slope / (2 * total)
        # In many dimensions the curvature is far below its bound, so follow a secant estimate of it.
        curvature = jnp.linalg.norm(move - state.move) + precision.tiny
        reach = jnp.linalg.norm(state.ahead - state.previous) / (2 * curvature)
        gain = jnp.clip(jnp.minimum(1.1 * state.gain, reach), 1, 2 * len(start))
        code = unit_columns(state.ahead - gain * move)
        run = jnp.where(jnp.sum(slope * (code - state.code)) > 0, 0, state.run + 1)
        ahead = unit_columns(code + run / (run + 3) * (code - state.code))
        return _Descent(state.step + 1, code, ahead, state.ahead, move, gain, run)

    code, one = unit_columns(start), jnp.ones((), start.dtype)
    end = jax.lax.while_loop(
        lambda state: (state.step < steps) & (jnp.abs(state.move).max() > tolerance),
        iterate,
        _Descent(jnp.array(0), code, code, code, jnp.ones_like(code), one, 0 * one),
    )
    # Beside a phase boundary the last digits come slowly, and the loss no longer depends on them.
    return end.code, jnp.abs(end.move).max() <= jnp.maximum(tolerance, 1e-8)
