"""Control losses of a linear code, and the part of them that is interference (Appendix C.1).

A code has one column per feature, h = V o + noise. The controller has the same shape and outputs
W^T h; without one the readout is tied, W = V. `frequencies[a, i]` is the probability that feature i is
active after action a. It defaults to the row sums of the laws, which is right only for one active pair.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ._inputs import NONNEGATIVE, POSITIVE, concrete, einsum, floats, matmul, require, require_shape
from .laws import check_laws, check_weights

Code = Float[Array, "dim features"]
Weights = Float[Array, "features features"]


class Decomposition(NamedTuple):
    """D_a = baseline_a + interference_a."""

    baseline: Float[Array, " actions"]  # B: self-response and noise
    pairs: Float[Array, "actions features features"]  # Equation 4 for each single pair; symmetric

    @property
    def interference(self) -> Float[Array, " actions"]:
        return self.pairs.sum(axis=(-2, -1)) / 2

    @property
    def total(self) -> Float[Array, " actions"]:
        return self.baseline + self.interference


def unit_columns(code: Code) -> Code:
    """The code with each feature's column scaled to length one. Leading axes are a batch."""
    return code * jax.lax.rsqrt(jnp.sum(code**2, axis=-2, keepdims=True))


def tangent(code: Code, gradient: Code) -> Code:
    """The part of `gradient` that does not change the lengths of unit columns."""
    return gradient - code * jnp.sum(code * gradient, axis=-2, keepdims=True)


def overlaps(code: Code) -> Weights:
    """The squared inner products g_ij, with a zero diagonal."""
    return jnp.where(jnp.eye(code.shape[-1], dtype=bool), 0, matmul(code.mT, code) ** 2)


def interference(code: Code, weights: Float[Array, "*actions features features"]) -> Float[Array, "*actions"]:
    """Equation 16 without its noise term: the loss of a tied code with unit columns."""
    return jnp.sum(weights * overlaps(code), axis=(-2, -1))


def decompose(
    code: Float[ArrayLike, "dim features"],
    laws: Float[ArrayLike, "actions features features"],
    noise_variance: ArrayLike = 0.0,
    controller: Float[ArrayLike, "dim features"] | None = None,
    frequencies: Float[ArrayLike, "actions features"] | None = None,
) -> Decomposition:
    """Split each action's expected squared error. Columns may have any length."""
    check_laws(laws)
    require("noise_variance", noise_variance, NONNEGATIVE)
    check_frequencies(laws, frequencies)
    code, laws, noise, controller = floats(
        code, laws, noise_variance, code if controller is None else controller
    )
    require_shape("code", code, (*code.shape[:1], laws.shape[-1]), "one column per feature")
    require_shape("controller", controller, code.shape, "that of the code")
    return _decompose(code, controller, laws, frequencies_of(laws, frequencies), noise)


@jax.jit
def _decompose(code: Code, controller: Code, laws: Array, frequencies: Array, noise: Array) -> Decomposition:
    response = matmul(controller.T, code)
    alone = (jnp.diag(response) - 1) ** 2 + noise * jnp.sum(controller**2, axis=0)
    return Decomposition(matmul(frequencies, alone), laws * (response**2 + response.T**2))


def action_losses(
    code: Float[ArrayLike, "dim features"],
    laws: Float[ArrayLike, "actions features features"],
    noise_variance: ArrayLike = 0.0,
    controller: Float[ArrayLike, "dim features"] | None = None,
    frequencies: Float[ArrayLike, "actions features"] | None = None,
) -> Float[Array, " actions"]:
    """D_a: the expected squared error on the active features after each action."""
    return decompose(code, laws, noise_variance, controller, frequencies).total


def check_frequencies(laws: ArrayLike, frequencies: ArrayLike | None) -> None:
    if frequencies is not None:
        require_shape("frequencies", frequencies, np.shape(laws)[:-1], "one for each row of the law")
        require("frequencies", frequencies, NONNEGATIVE)
    elif (values := concrete(laws)) is not None and (total := values.sum(axis=(-2, -1)).max() / 2) > 1.001:
        raise ValueError(
            f"a law's pair probabilities sum to {total:g}, so more than two features can be active and the "
            "law does not say how often each is: pass frequencies, such as those of estimate_frequencies"
        )


def frequencies_of(laws: Array, frequencies: ArrayLike | None) -> Array:
    return laws.sum(axis=-1) if frequencies is None else jnp.asarray(frequencies, laws.dtype)


def optimal_controller(
    code: Float[ArrayLike, "dim features"],
    weights: Float[ArrayLike, "features features"],
    noise_variance: ArrayLike,
    frequencies: Float[ArrayLike, " features"] | None = None,
) -> Code:
    """Equation 29: the best linear controller under the law `weights`, w_i = M_i^-1 v_i."""
    check_weights(weights)
    require("noise_variance", noise_variance, POSITIVE)
    check_frequencies(weights, frequencies)
    code, weights, noise = floats(code, weights, noise_variance)
    require_shape("code", code, (*code.shape[:1], len(weights)), "one column per feature")
    return _optimal_controller(code, weights, frequencies_of(weights, frequencies), noise)


@jax.jit
def _optimal_controller(code: Code, weights: Weights, frequencies: Array, noise: Array) -> Code:
    # A feature that never occurs is read out as if it occurred alone.
    companions = weights / jnp.where(frequencies > 0, frequencies, 1)[:, None]
    present = companions + jnp.eye(len(weights), dtype=code.dtype)
    moments = einsum("ij,dj,ej->ide", present, code, code) + noise * jnp.eye(len(code), dtype=code.dtype)
    return jnp.linalg.solve(moments, code.T[..., None])[..., 0].T


def bayes_control(
    code: Float[ArrayLike, "dim features"],
    weights: Float[ArrayLike, "features features"],
    noise_variance: ArrayLike,
    hidden: Float[ArrayLike, "*batch dim"],
) -> Float[Array, "*batch features"]:
    """Equation 41: the best output of any controller, for one Gaussian active pair drawn from `weights`."""
    check_weights(weights)
    require("noise_variance", noise_variance, POSITIVE)
    code, weights, noise, hidden = floats(code, weights, noise_variance, hidden)
    require_shape("code", code, (hidden.shape[-1], len(weights)), "(size of hidden, features)")
    return _bayes_control(code, weights, noise, hidden)


@jax.jit
def _bayes_control(code: Code, weights: Weights, noise: Array, hidden: Array) -> Array:
    outer = einsum("di,ei->ide", code, code)
    covariance = outer[:, None] + outer + noise * jnp.eye(len(code), dtype=code.dtype)
    whitened = einsum("ijde,...e->...ijd", jnp.linalg.inv(covariance), hidden)
    energy = einsum("...ijd,...d->...ij", whitened, hidden) + jnp.linalg.slogdet(covariance)[1]
    possible = weights > 0
    posterior = jax.nn.softmax(jnp.log(jnp.where(possible, weights, 1)) - energy / 2, where=possible)
    return einsum("...ij,di,...ijd->...i", posterior, code, whitened)
