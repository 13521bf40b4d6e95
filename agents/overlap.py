"""The local overlap penalty of the traps paper (Appendix Q)."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from scst_jax.envs.config import ConfigError, Count, NonNegative

from .interventions import Batch, Intervention, Losses
from .layers import flatten
from .normalizer import is_float

STEP = 0.02
"""Half the width of a central difference, in standard deviations."""
SMALLEST_SCALE = 0.01
SILENT = 1e-6
"""A response with a smaller norm has no direction."""
MOST_COORDINATES = 4_096

Responses = Float[Array, "states coordinates features"]


class Reference(NamedTuple):
    """The learner as it was when the penalty was attached."""

    params: PyTree
    scales: Float[Array, " coordinates"]


class OverlapPenalty(Intervention):
    """Push apart a layer's responses to an observation's float coordinates. Reported as `overlap_loss`.

    A response may not hide by shrinking: it is penalised below `norm_floor` times its size at attachment.
    """

    coefficient: NonNegative = 0.003
    layer: str = "encoder"
    states: Count = 8
    """Sampled from each minibatch."""
    norm_floor: NonNegative = 0.8
    norm_weight: NonNegative = 10.0

    def init(self, sample: Callable[[], Batch]) -> Reference:
        batch = sample()
        floats = list(filter(is_float, jax.tree.leaves(batch.observation)))
        count = sum(math.prod(leaf.shape[1:]) for leaf in floats)
        if not 2 <= count <= MOST_COORDINATES:
            raise ConfigError(
                f"OverlapPenalty needs from 2 to {MOST_COORDINATES:,} float coordinates in an observation, "
                f"but there are {count:,}."
            )
        return Reference(batch.params, jnp.maximum(flatten(floats).std(0), SMALLEST_SCALE))

    def losses(self, losses: Losses, batch: Batch, slot: Reference) -> Losses:
        chosen = jax.random.randint(batch.key, (self.states,), 0, len(jax.tree.leaves(batch.observation)[0]))
        states = jax.tree.map(lambda x: x[chosen], batch.observation)
        now, before = (
            local_responses(functools.partial(batch.layer, self.layer, params), states, slot.scales)
            for params in (batch.params, slot.params)
        )
        overlap, shortfall = response_overlap(now, before, self.norm_floor)
        penalty = self.coefficient * (overlap + self.norm_weight * shortfall)
        return losses | {"overlap": losses.get("overlap", 0) + penalty}


@jax.default_matmul_precision("highest")  # The differences are as small as the rounding of TF32.
def local_responses(
    layer: Callable[[PyTree], Array], states: PyTree, scales: Float[Array, " coordinates"]
) -> Responses:
    """u_j = (f(o + 0.02 s_j e_j) - f(o - 0.02 s_j e_j)) / 0.04, for each float coordinate j of each state."""
    leaves, structure = jax.tree.flatten(states)
    shifts = STEP * jnp.concatenate([jnp.diag(scales), -jnp.diag(scales)])
    sizes = [math.prod(leaf.shape[1:]) * is_float(leaf) for leaf in leaves]
    moved = []
    for leaf, shift in zip(leaves, jnp.split(shifts, np.cumsum(sizes)[:-1], axis=1), strict=True):
        copies = jnp.repeat(leaf[:, None], len(shifts), axis=1)
        copies += shift.reshape(copies.shape[1:]) if shift.size else False
        moved.append(copies.reshape(-1, *leaf.shape[1:]))
    outputs = layer(jax.tree.unflatten(structure, moved)).reshape(len(leaves[0]), 2, len(scales), -1)
    return (outputs[:, 0] - outputs[:, 1]) / (2 * STEP)


def response_overlap(
    responses: Responses, reference: Responses, norm_floor: float
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The mean squared cosine between two responses, and the mean squared shortfall of their relative norms.

    Both count only the responses that are not silent in `reference`.
    """
    norms, before = (jnp.sqrt(jnp.maximum((x**2).sum(-1), SILENT**2 / 4)) for x in (responses, reference))
    heard = before > SILENT
    directions = responses / norms[..., None]
    pairs = heard[:, :, None] & heard[:, None, :] & ~jnp.eye(heard.shape[1], dtype=bool)
    cosines = jnp.einsum("sif,sjf->sij", directions, directions)
    shortfall = jax.nn.relu(norm_floor - norms / before)
    return _masked_mean(cosines**2, pairs), _masked_mean(shortfall**2, heard)


def _masked_mean(values: Array, mask: Array) -> Array:
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(dtype=values.dtype), 1)
