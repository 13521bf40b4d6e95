"""The optimal tied code for any pair weights and dimension, by descent from many starts."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from ._descent import descend, greedy_code
from ._inputs import (
    FINITE,
    NONNEGATIVE,
    einsum,
    floats,
    matmul,
    require,
    require_count,
    require_policy,
    require_shape,
    void_unless,
)
from .bounds import bound_towards, default_steps
from .laws import check_laws, check_weights
from .losses import Code, Weights, interference, overlaps, unit_columns

Starts = Float[Array, "starts dim features"]
STEPS = 5000
_OVERTIME = 100  # times `steps`: laws whose pairs differ by orders of magnitude converge slowly


class Fit(NamedTuple):
    """The best code found. If its descent did not converge, `code` and `loss` are NaN."""

    code: Code  # differentiable implicitly, in whatever does not depend on its rotation
    loss: Float[Array, ""]  # its gradient in the weights is the overlaps (the envelope theorem)
    lower_bound: Float[Array, ""]  # on the loss of every code
    converged: Bool[Array, ""]
    certified: Bool[Array, ""]  # the loss meets the bound, so the optimum is global


def fitting_weights(
    laws: Float[ArrayLike, "actions features features"],
    policy: Float[ArrayLike, " actions"],
    overlap_penalty: ArrayLike = 0.0,
) -> Weights:
    """The pair weights of the loss sum_a policy_a D_a + overlap_penalty * sum_{i<j} g_ij."""
    check_laws(laws)
    require("overlap_penalty", overlap_penalty, NONNEGATIVE)
    require_policy("policy", policy, jnp.asarray(laws).shape[0])
    laws, policy, penalty = floats(laws, policy, overlap_penalty)
    return einsum("a,aij->ij", policy, laws) + jnp.where(jnp.eye(laws.shape[-1], dtype=bool), 0, penalty / 2)


def fit_code(
    weights: Float[ArrayLike, "features features"],
    dim: int,
    *,
    starts: int = 16,
    steps: int = STEPS,
    key: PRNGKeyArray | None = None,
) -> Fit:
    """Minimise the interference sum_ij weights_ij g_ij over unit vectors in `dim` dimensions.

    `weights` is one action's law, or a mixture from `fitting_weights`. Noise only adds a constant. Each
    start gets `steps`, and the best of them up to a hundred times more if it has not converged by then.
    """
    check_weights(weights)
    check_search(dim, starts, steps)
    (weights,) = floats(weights)
    return _fit_code(weights, random_codes(key, starts, dim, len(weights)), steps)


def optimal_return(
    laws: Float[ArrayLike, "actions features features"],
    base_rewards: Float[ArrayLike, " actions"],
    policy: Float[ArrayLike, " actions"],
    dim: int,
) -> Float[Array, ""]:
    """J*: the noiseless return of `policy` in any task, once a code in `dim` dimensions is fitted to it."""
    loss = fit_code(fitting_weights(laws, policy), dim).loss
    require_shape("base_rewards", base_rewards, jnp.asarray(policy).shape, "one per action")
    require("base_rewards", base_rewards, FINITE)
    return matmul(*floats(policy, base_rewards)) - loss


def check_search(dim: int, starts: int, steps: int) -> None:
    for name, count in (("dim", dim), ("starts", starts), ("steps", steps)):
        require_count(name, count, 1)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def random_codes(key: PRNGKeyArray | None, count: int, dim: int, features: int) -> Starts:
    """Starting points, in float32 so that they are the same at either precision and promote to both."""
    return jax.random.normal(jax.random.key(0) if key is None else key, (count, dim, features), jnp.float32)


@jax.jit
def _fit_code(weights: Weights, starts: Starts, steps: int) -> Fit:
    valid = jnp.all(NONNEGATIVE.contains(weights))
    weights = jnp.where(valid, weights, 0)
    code, converged = best_code(weights, starts, steps)
    loss = _envelope(weights, code)
    slack = loss_tolerance(weights)
    bound = bound_towards(weights, starts.shape[1], loss - slack, default_steps(len(weights)))
    code, loss = void_unless(valid & converged, (code, loss))
    return Fit(code, loss, void_unless(valid, bound), valid & converged, loss - bound <= slack)


def loss_tolerance(weights: Weights) -> Array:
    """Losses closer than this count as equal."""
    return jnp.sum(weights) * jnp.finfo(weights.dtype).eps ** (2 / 3)


def best_code(weights: Weights, starts: Starts, steps: int) -> tuple[Code, Array]:
    """The best of the descents from `starts`, with implicit derivatives, and whether it converged."""
    fixed = jax.lax.stop_gradient(weights)
    starts = jnp.concatenate([greedy_code(fixed, starts[0].astype(fixed.dtype))[None], starts[1:]])
    # Small problems share one loop. Large ones go singly, to stay in cache and stop when each is done.
    batch = min(len(starts), max(1, 2**14 // fixed.size))
    codes, converged = jax.lax.map(lambda start: descend(fixed, start, steps), starts, batch_size=batch)
    losses = jax.vmap(interference, (0, None))(codes, fixed)
    best = jnp.argmin(losses + jnp.where(converged, 0, loss_tolerance(fixed)))
    code, finished = descend(fixed, codes[best], jnp.where(converged[best], 0, _OVERTIME * steps))
    finished |= converged[best]
    # Conjugate gradients may diverge away from a minimum, and a failed lane must not spread NaN.
    return _track_optimum(jnp.where(finished, weights, 0), code), finished


def _track_optimum(weights: Weights, optimum: Code) -> Code:
    """`optimum`, with the derivatives that the implicit function theorem gives it in the weights."""
    eps = jnp.finfo(optimum.dtype).eps
    scale = jax.lax.stop_gradient(jnp.where(jnp.any(weights > 0), jnp.mean(weights.sum(axis=0)), 1))

    def anchored(code: Code) -> Array:
        # Lengths and rotations leave the loss unchanged; the last two terms make its Hessian invertible.
        lengths = jnp.sum((jnp.sum(code**2, axis=0) - 1) ** 2)
        return (
            interference(unit_columns(code), weights) / scale
            + lengths
            + eps ** (2 / 3) * jnp.sum((code - optimum) ** 2)
        )

    def iterate(linear: Callable[[Code], Code], value: Code) -> Code:
        return jax.scipy.sparse.linalg.cg(linear, value, tol=float(eps) ** (2 / 3), maxiter=4 * value.size)[0]

    # On its own, `cg` cannot be transposed inside `custom_root`.
    solve = functools.partial(jax.lax.custom_linear_solve, solve=iterate, symmetric=True)
    return jax.lax.custom_root(jax.grad(anchored), optimum, lambda _, code: code, solve)


@jax.custom_jvp
def _envelope(weights: Weights, optimum: Code) -> Array:
    return interference(optimum, weights)


@_envelope.defjvp
def _envelope_jvp(primals: tuple[Weights, Code], tangents: tuple[Weights, Code]) -> tuple[Array, Array]:
    # The code is stationary, so its motion matters only from the second derivative on.
    return _envelope(*primals), jnp.sum(overlaps(primals[1]) * tangents[0])
