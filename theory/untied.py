"""The three-feature task with an independent linear controller (Appendix F)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ._inputs import POSITIVE, PROBABILITY, Lanes, lanewise, matmul, void_unless

Angles = Float[Array, " 2"]

# Swapping the sign of both angles is a reflection, so half of the torus is enough. The offsets avoid the
# collisions, which are stationary at every p.
_STARTS = math.pi * np.array([(i / 4 + 0.06, j / 4 + 0.13) for i in range(2) for j in range(4)])
_NEWTON_STEPS = 40


class UntiedOptimum(NamedTuple):
    """The best code of the three-feature task when its controller is fitted too."""

    loss: Float[Array, "..."]  # the least value of Equation 29
    order_parameter: Float[Array, "..."]  # D_E - D_S
    angles: Float[Array, "... 2"]  # of the first two lines, measured from the third


@lanewise(p=PROBABILITY, noise_variance=POSITIVE)
def untied_optimum(p: Lanes, noise_variance: Lanes) -> UntiedOptimum:
    """The jointly optimal code and controller, by Newton's method from several starts; NaN if it stalls."""
    return UntiedOptimum(*jnp.vectorize(_solve, signature="(),()->(),(),(2)")(p, noise_variance))


def untied_order_parameter(p: Lanes, noise_variance: Lanes) -> Float[Array, "..."]:
    """D_E - D_S at the joint optimum: (1 + noise_variance)^-2 at p = 0 (Lemma 19), and odd about p = 1/2."""
    return untied_optimum(p, noise_variance).order_parameter


def _excess(angles: Angles, p: Array, noise: Array) -> Array:
    """Equation 29 above its value without interference, times (1 + noise)^2.

    The subtraction is done by hand: at large noise the code decides only the last digits of the loss.
    """
    # Entry i is about the pair that lacks feature i; rolling it gives the two pairs that contain i.
    between = jnp.stack([angles[1], angles[0], angles[0] - angles[1]])
    law = jnp.stack([1 - p, jnp.ones_like(p), p]) / 2
    frequency = 1 - law
    sine, cosine = jnp.sin(between) ** 2, jnp.cos(between) ** 2
    along, across = (
        (jnp.roll(law * part, 1) + jnp.roll(law * part, 2)) / frequency for part in (cosine, sine)
    )
    spread = jnp.roll(law, 1) * jnp.roll(law, 2) * sine / frequency**2
    leak = (noise * along + spread) / (noise + across)  # the variance that no controller can cancel
    return jnp.sum(frequency * leak / (1 + leak / (1 + noise)))


def _solve(p: Array, noise: Array) -> tuple[Array, Array, Array]:
    fixed = jax.lax.stop_gradient((p, noise))
    ends = jax.vmap(lambda start: _descend(start, *fixed))(jnp.asarray(_STARTS, p.dtype))
    best = ends[jnp.argmin(jax.vmap(lambda angles: _excess(angles, *fixed))(ends))]
    converged = jnp.abs(jax.grad(_excess)(best, *fixed)).max() < jnp.finfo(p.dtype).eps ** 0.5
    angles = jax.lax.custom_root(
        lambda angles: jax.grad(_excess)(angles, p, noise),
        best,
        lambda _, angles: angles,
        lambda linear, value: matmul(jnp.linalg.pinv(jax.jacfwd(linear)(value), hermitian=True), value),
    )
    # Lemma 21: the slope of the optimal loss in p is D_E - D_S.
    excess, slope = jax.value_and_grad(_excess, argnums=1)(angles, p, noise)
    scale = (1 + noise) ** -2
    return void_unless(converged, (2 * noise / (1 + noise) + scale * excess, scale * slope, angles))


def _descend(start: Angles, p: Array, noise: Array) -> Angles:
    eps = jnp.finfo(start.dtype).eps
    lengths = jnp.asarray([1, 1 / 2, 1 / 4, 1 / 16, 1 / 64, 1 / 1024], start.dtype)

    def step(_: Array, angles: Angles) -> Angles:
        value, gradient = jax.value_and_grad(_excess)(angles, p, noise)
        curvatures, axes = jnp.linalg.eigh(jax.hessian(_excess)(angles, p, noise))
        # Taking the size of each curvature makes saddles repel.
        move = matmul(axes, jnp.clip(matmul(gradient, axes) / (jnp.abs(curvatures) + eps), -0.5, 0.5))
        trials = angles - lengths[:, None] * move
        # Rounding hides the last gains, so a step only has to be no worse than it.
        acceptable = (
            jax.vmap(lambda trial: _excess(trial, p, noise))(trials) <= value * (1 + 16 * eps) + eps**2
        )
        return jnp.where(acceptable.any(), trials[jnp.argmax(acceptable)], angles)

    return jax.lax.fori_loop(0, _NEWTON_STEPS, step, start)
