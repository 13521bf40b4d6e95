"""Measurements of interference between features, for any policy."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def cross_talk(
    controller: Callable[[Float[Array, "batch features"]], Float[Array, "batch features"]],
    inputs: Float[Array, "batch features"],
) -> Float[Array, "features features"]:
    """Jacobian cross-talk (Appendix J): the mean of (|d out_i / d in_j| + |d out_j / d in_i|) / 2.

    `controller` maps each row of a batch, on its own, to one output for each feature.
    """

    def response(direction: Float[Array, " features"]) -> Float[Array, " features"]:
        _, change = jax.jvp(controller, (inputs,), (jnp.broadcast_to(direction, inputs.shape),))
        return jnp.abs(change).mean(0)

    with jax.default_matmul_precision("highest"):
        responses = jax.lax.map(response, jnp.eye(inputs.shape[-1], dtype=inputs.dtype))
    return (responses + responses.T) / 2
