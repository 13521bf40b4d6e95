"""From a differentiable loss to the table that the finite-action results take."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ._inputs import (
    FINITE,
    PROBABILITY,
    PerAction,
    as_pytree,
    floats,
    matmul,
    require,
    require_shape,
    void_unless,
)

Losses = Callable[[Array], PerAction]

_FADING = (1e-1, 1e-2, 1e-3, 1e-4)
_STEPS = 300


def tabulate(
    losses: Losses,
    starts: Float[ArrayLike, "starts ..."],
    policies: Float[ArrayLike, "policies actions"] | None = None,
) -> Float[Array, "candidates actions"]:
    """Evaluate `losses(params)` at the parameters that the finite-action results depend on.

    From each start, BFGS seeks the optimum for each of `policies` and for each action alone, the latter once
    for every rival with ties broken in its favour, and the least worst-action excess. Like any search it can
    miss the global optimum; if a fit converges from no start, the table is NaN. Gradients hold the
    parameters fixed, which is exact for optimal losses and returns (the envelope theorem).
    """
    require("starts", starts, FINITE)
    (starts,) = floats(starts)
    if starts.ndim == 0 or len(starts) == 0:
        raise ValueError(f"starts must stack at least one set of parameters, got shape {starts.shape}")
    shape = jax.eval_shape(as_pytree(losses), starts[0]).shape
    if len(shape) != 1 or shape[0] < 2:
        raise ValueError(f"losses must return one loss for each of at least two actions, got shape {shape}")
    policies = np.zeros((0, *shape)) if policies is None else policies
    require("policies", policies, PROBABILITY)
    policies = jnp.asarray(policies, starts.dtype)
    require_shape("policies", policies, (*policies.shape[:1], *shape), "(policies, actions)")
    return _tabulate(as_pytree(losses), starts, policies)


@jax.jit
@jax.default_matmul_precision("highest")
def _tabulate(losses: Losses, starts: Array, policies: Array) -> Array:
    pure = jnp.eye(policies.shape[1], dtype=starts.dtype)
    own, rival = np.array(list(itertools.permutations(range(len(pure)), 2))).T
    weights = jnp.concatenate([pure[own], policies])
    tilts = jnp.concatenate([pure[rival], jnp.zeros_like(policies)])
    # The search sees neither the function's arrays nor its closure as differentiable.
    function, constants = jax.closure_convert(losses, starts[0])
    constants, starts, weights = jax.lax.stop_gradient((constants, starts, weights))

    def unscaled(params: Array) -> PerAction:
        return function(params, *constants)

    # The steps, tolerances and temperatures below would stop at once on losses that are far below one.
    size = jnp.nanmax(jnp.abs(jax.vmap(unscaled)(starts)))
    scale = jnp.where((size > 0) & (size < 1), size, 1)

    def fixed(params: Array) -> PerAction:
        return unscaled(params) / scale

    def fit(weight: Array, tilt: Array, start: Array) -> tuple[Array, Array]:
        params = _follow(
            lambda params, fade: matmul(weight + fade * tilt, fixed(params)), start, (*_FADING, 0)
        )
        steepness = jnp.abs(jax.grad(lambda params: matmul(weight, fixed(params)))(params)).max()
        return params, steepness <= jnp.finfo(start.dtype).eps ** (1 / 3) * (1 + jnp.abs(fixed(params)).max())

    fits, converged = jax.vmap(jax.vmap(fit, (None, None, 0)), (0, 0, None))(weights, tilts, starts)
    fits = fits.reshape(-1, *starts.shape[1:])
    least = jnp.nanmin(jax.vmap(fixed)(fits), axis=0)

    def soft_worst_excess(params: Array, temperature: Array) -> Array:
        return temperature * jax.nn.logsumexp((fixed(params) - least) / temperature)

    compromises = jax.vmap(lambda start: _follow(soft_worst_excess, start, (1, *_FADING, 1e-5)))(starts)
    candidates = jnp.concatenate([fits, compromises])
    usable = jnp.isfinite(jax.vmap(fixed)(candidates)).all(axis=1)
    candidates = candidates[jnp.where(usable, jnp.arange(len(usable)), jnp.argmax(usable))]
    return void_unless(converged.any(axis=1).all(), jax.vmap(losses)(candidates))


def _follow(objective: Callable[[Array, Array], Array], start: Array, settings: tuple[float, ...]) -> Array:
    """Minimise `objective(params, setting)` for each setting in turn, starting where the last one ended."""
    import optimistix  # slow to import, and only needed here

    tolerance = float(jnp.finfo(start.dtype).eps) ** 0.75
    solver: optimistix.BFGS = optimistix.BFGS(rtol=tolerance, atol=tolerance)

    def stage(params: Array, setting: Array) -> tuple[Array, None]:
        end = optimistix.minimise(objective, solver, params, setting, max_steps=_STEPS, throw=False).value
        return jnp.where(objective(end, setting) <= objective(params, setting), end, params), None

    return jax.lax.scan(stage, start, jnp.asarray(settings, start.dtype))[0]
