"""Features that are blocks of coordinates, observed through a nuisance subspace (Proposition 10)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ._inputs import NONNEGATIVE, concrete, floats, matmul, require, require_count, require_shape, void_unless
from .laws import check_laws
from .losses import Code, check_frequencies, decompose, frequencies_of


def block_losses(
    code: Float[ArrayLike, "dim coordinates"],
    sizes: Sequence[int],
    laws: Float[ArrayLike, "actions blocks blocks"],
    noise_variance: ArrayLike = 0.0,
    frequencies: Float[ArrayLike, "actions blocks"] | None = None,
) -> Float[Array, " actions"]:
    """Each action's loss when block i owns the next `sizes[i]` columns of a tied code.

    This is Equation 15 when the columns within each block are orthonormal, and exact for any others.
    """
    check_laws(laws)
    require("noise_variance", noise_variance, NONNEGATIVE)
    check_frequencies(laws, frequencies)
    code, laws = floats(code, laws)
    require_shape("sizes", sizes, laws.shape[-1:], "one size per block")
    for index, size in enumerate(sizes):
        require_count(f"sizes[{index}]", size, 1)
    # Coordinates are scalar features, and two of one block are active whenever the block is.
    block = np.repeat(np.arange(len(sizes)), sizes)
    active = frequencies_of(laws, frequencies)[:, block]
    siblings = (block[:, None] == block) & ~np.eye(len(block), dtype=bool)
    lifted = jnp.where(siblings, jnp.minimum(active, 1)[:, None], laws[:, block][:, :, block])
    return decompose(code, lifted, noise_variance, frequencies=active).total


def block_encoder(
    code: Float[ArrayLike, "dim coordinates"],
    embedding: Float[ArrayLike, "observed coordinates"],
    nuisance: Float[ArrayLike, "observed directions"],
) -> Float[Array, "dim observed"]:
    """An encoder of observations that maps `embedding` (Phi) to `code` and the span of `nuisance` to zero.

    One exists for every code exactly when Equation 14 holds. If not, this raises, or is NaN when traced.
    """
    code, embedding, nuisance = floats(code, embedding, nuisance)
    require_shape("embedding", embedding, (len(nuisance), code.shape[-1]), "(observed, coordinates)")
    encoder = _block_encoder(code, embedding, nuisance)
    if (values := concrete(encoder)) is not None and np.isnan(values).any():
        raise ValueError("embedding is not injective modulo the nuisance subspace (Equation 14)")
    return encoder


@jax.jit
def _block_encoder(code: Code, embedding: Array, nuisance: Array) -> Array:
    joint = jnp.concatenate([embedding, nuisance], axis=1)
    injective = jnp.linalg.matrix_rank(joint) == embedding.shape[1] + jnp.linalg.matrix_rank(nuisance)
    return void_unless(injective, matmul(code, jnp.linalg.pinv(joint)[: embedding.shape[1]]))
