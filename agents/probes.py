"""Measurements of interference between features, for any policy."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray


def cross_talk(
    controller: Callable[[Float[Array, "batch features"]], Float[Array, "batch features"]],
    inputs: Float[Array, "batch features"],
) -> Float[Array, "features features"]:
    """Jacobian cross-talk (Appendix J): the mean of (|d out_i / d in_j| + |d out_j / d in_i|) / 2.

    `controller` maps each row of a batch, on its own, to one output for each feature. Input i carries
    feature i, and any further inputs are nuisance.
    """

    def response(direction: Float[Array, " features"]) -> Float[Array, " features"]:
        _, change = jax.jvp(controller, (inputs,), (jnp.broadcast_to(direction, inputs.shape),))
        return jnp.abs(change).mean(0)

    with jax.default_matmul_precision("highest"):
        features = jax.eval_shape(controller, inputs).shape[-1]
        responses = jax.lax.map(response, jnp.eye(features, inputs.shape[-1], dtype=inputs.dtype))
    return (responses + responses.T) / 2


class Interference(NamedTuple):
    """How the output for an active feature moves when some inputs are drawn again."""

    partner_harm: Float[Array, ""]
    """Half its squared change when the other active features are redrawn, summed over them (Appendix M.3)."""
    joint_harm: Float[Array, ""]
    """The same when every other input is redrawn. If those inputs say nothing about its target, this is the
    error that depending on them adds (Equation 40)."""
    partner_response: Float[Array, ""]
    """Its squared change over that of its partners: a linear map's squared cross coefficient (Appendix O)."""
    own_gain: Float[Array, ""]
    """Its slope on its own input. A controller that drops a feature has no cross-response, and no gain."""


def interference(
    controller: Callable[[Float[Array, "batch inputs"]], Float[Array, "batch features"]],
    sampler: Callable[[PRNGKeyArray, Bool[Array, " features"]], Float[Array, " inputs"]],
    active: Bool[Array, "batch features"],
    key: PRNGKeyArray,
) -> Interference:
    """Resampling probes of any controller, averaged over a batch of masks.

    `sampler(key, mask)` draws one input with those features active. Input i carries feature i, and any
    further inputs are nuisance.
    """
    keys = jax.random.split(key, (2, len(active)))
    first, second = jax.vmap(jax.vmap(sampler), (0, None))(keys, active)
    shift, size = second - first, first.shape[-1]
    padded = jnp.pad(active, ((0, 0), (0, size - active.shape[-1])))

    def sums(feature: Array) -> Float[Array, " 5"]:
        own = jnp.arange(size) == feature
        partners = padded & ~own
        by_partners, by_others, by_own = (
            controller(jnp.where(redrawn, second, first))[:, feature] - before[:, feature]
            for redrawn in (partners, ~own, own)
        )
        own_shift, partner_shift = shift[:, feature], jnp.where(partners, shift**2, 0).sum(-1)
        terms = [by_partners**2, by_others**2, partner_shift, by_own * own_shift, own_shift**2]
        return jnp.where(active[:, feature], jnp.stack(terms), 0).mean(-1)

    with jax.default_matmul_precision("highest"):
        before = controller(first)
        partner, joint, partner_shift, own, own_shift = jax.lax.map(sums, jnp.arange(active.shape[-1])).sum(0)
    return Interference(partner / 2, joint / 2, partner / partner_shift, own / own_shift)
