"""Observations that are mostly zeros, kept as the places of their ones."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

ABSENT = -1


class OneHot(struct.PyTreeNode):
    """A vector of `size` zeros with a one at each index that is not `ABSENT`.

    `agents.layers.flatten` writes it out. The sequence policies instead look up rows of their first layer.
    """

    indices: Int[Array, "*batch ones"]
    size: int = struct.field(pytree_node=False)

    def dense(self) -> Float[Array, "*batch size"]:
        return (self.indices[..., None] == jnp.arange(self.size)).sum(-2, dtype=jnp.float32)
