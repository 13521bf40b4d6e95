"""Lower bounds on the interference of every code, which tell a global optimum from a local one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ._inputs import floats, matmul, require_count
from .laws import check_weights
from .losses import Weights


def lower_bound(
    weights: Float[ArrayLike, "features features"], dim: int, steps: int | None = None
) -> Float[Array, ""]:
    """A number that the interference of no tied code in `dim` dimensions goes below. It has no gradient.

    More `steps` can only tighten it. It is attained in each of the paper's constructions, but not always.
    """
    check_weights(weights)
    require_count("dim", dim, 1)
    (weights,) = floats(weights)
    return bound_towards(weights, dim, jnp.inf, default_steps(len(weights)) if steps is None else steps)


def default_steps(features: int) -> int:
    """Each step is an eigendecomposition, so large problems get fewer."""
    return max(100, min(2000, 4_000_000 // features**2))


@jax.jit
def bound_towards(weights: Weights, dim: int, target: ArrayLike, steps: int) -> Float[Array, ""]:
    """The best of three bounds, given up early once it reaches `target`. Weights may have either sign."""
    weights, target = jax.lax.stop_gradient((weights, target))
    largest = jnp.max(jnp.abs(weights))
    scale = jnp.where(largest > 0, largest, 1)
    weights = weights / scale
    termwise = jnp.sum(jnp.minimum(weights, 0))
    known = jnp.maximum(termwise, jnp.where(len(weights) > dim, _dependence_bound(weights), termwise))
    return scale * _semidefinite_bound(weights, dim, known, target / scale, steps)


def _dependence_bound(weights: Weights) -> Array:
    """Use that more vectors than dimensions are linearly dependent. It is often exact with one too many.

    A unit null vector z of the Gram matrix has sum_{i != j} z_i z_j <v_i, v_j> = -1. By Cauchy-Schwarz the
    loss is then at least 1 / x^T A x, where A = 1 / weights and x = z^2 sums to one. If A has only one
    positive eigenvalue, that form is concave on such x and the bound is 1^T A^-1 1.
    """
    diagonal = jnp.eye(len(weights), dtype=bool)
    usable = weights > jnp.finfo(weights.dtype).eps ** 0.25  # keeps A well conditioned
    values, vectors = jnp.linalg.eigh(jnp.where(usable & ~diagonal, 1 / weights, 0))
    concave = jnp.all(usable | diagonal) & (values[-2] < -1e-3)
    return jnp.where(concave, jnp.sum(vectors.sum(axis=0) ** 2 / values), -jnp.inf)


class _Splitting(NamedTuple):
    step: Array
    bound: Array
    overlaps: Weights
    multiplier: Weights
    stiffness: Array
    moved: Array


def _semidefinite_bound(weights: Weights, dim: int, known: Array, target: ArrayLike, steps: int) -> Array:
    """Generalise the Welch bound to any weights.

    The matrix g of squared inner products is nonnegative with a unit diagonal, and g - 1/dim is the Gram
    matrix of the projectors' traceless parts, so it is positive semidefinite. ADMM minimises over all such
    g. Each iterate has a positive semidefinite multiplier Z, so that
    <weights, g> >= <weights - Z, g> + sum(Z) / dim, and the right side is bounded entry by entry. The
    result is therefore valid whether or not ADMM has converged.
    """
    diagonal = jnp.eye(len(weights), dtype=bool)
    eps = jnp.finfo(weights.dtype).eps

    def unfinished(state: _Splitting) -> Array:
        return (state.step < steps) & (state.bound < target) & (state.moved > 16 * eps)

    def iterate(state: _Splitting) -> _Splitting:
        shifted = state.overlaps - 1 / dim - state.multiplier / state.stiffness
        values, vectors = jnp.linalg.eigh(shifted)
        multiplier = state.stiffness * matmul(vectors * jnp.maximum(-values, 0), vectors.T)
        projected = shifted + multiplier / state.stiffness + 1 / dim
        overlaps = jnp.where(
            diagonal, 1, jnp.clip(projected + (multiplier - weights) / state.stiffness, 0, 1)
        )
        rest = weights - multiplier
        bound = jnp.sum(jnp.where(diagonal, rest, jnp.minimum(rest, 0)) + multiplier / dim)
        # Keep the two residuals alike in size.
        primal = jnp.max(jnp.abs(projected - overlaps))
        dual = state.stiffness * jnp.max(jnp.abs(overlaps - state.overlaps))
        factor = jnp.where(primal > 5 * dual, 2, jnp.where(dual > 5 * primal, 0.5, 1))
        stiffness = state.stiffness * jnp.where(state.step % 20 == 19, factor, 1)
        return _Splitting(
            state.step + 1, jnp.maximum(state.bound, bound), overlaps, multiplier, stiffness, primal + dual
        )

    one = jnp.ones((), weights.dtype)
    start = _Splitting(jnp.array(0), known, diagonal.astype(weights.dtype), jnp.zeros_like(weights), one, one)
    return jax.lax.while_loop(unfinished, iterate, start).bound
