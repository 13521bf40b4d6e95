"""DreamerV3's layers. Each computes in the dtype of its input and parameters, and normalises in float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from scst_jax.agents.layers import Dense, matmul


def initializer(scale: float = 1.0) -> nn.initializers.Initializer:
    return nn.initializers.variance_scaling(scale**2, "fan_in", "truncated_normal")


def linear(features: int, name: str, scale: float = 1.0) -> Dense:
    return Dense(features, initializers=lambda _: (initializer(scale), nn.initializers.zeros), name=name)


class Activate(nn.Module):
    """RMSNorm over the last axis, then SiLU."""

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        @jax.checkpoint  # Computing these again is faster than keeping them for the gradient.
        def activate(x: Array, scale: Array) -> Array:
            wide = x.astype(jnp.float32)
            normed = wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-4) * scale
            return nn.silu(normed.astype(x.dtype))

        return activate(x, self.param("scale", nn.initializers.ones, x.shape[-1], jnp.float32))


class Stack(nn.Module):
    """`depth` linear layers that are each normalised and activated, then any linear output."""

    width: int
    depth: int = 1
    outputs: int | None = None
    output_scale: float = 1.0

    @nn.compact
    def __call__(self, x: Array, context: Array | None = None) -> Array:
        for index in range(self.depth):
            x, context = (
                Activate(name=f"norm_{index}")(linear(self.width, f"linear_{index}")(x, context)),
                None,
            )
        return x if self.outputs is None else linear(self.outputs, "output", self.output_scale)(x)


def to_blocks(x: Float[Array, "batch blocks*width"], blocks: int) -> Float[Array, "blocks batch width"]:
    # Without the barrier, XLA folds the swap into the next product, which a CPU then runs slowly.
    return jax.lax.optimization_barrier(x.reshape(len(x), blocks, -1).swapaxes(0, 1))


def from_blocks(x: Float[Array, "blocks batch width"]) -> Float[Array, "batch blocks*width"]:
    return jnp.concatenate(jnp.unstack(x), -1)  # A reshape would stop the arithmetic before it vectorising.


class BlockLinear(nn.Module):
    """A separate linear map for each block."""

    features: int

    @nn.compact
    def __call__(self, x: Float[Array, "blocks batch inputs"]) -> Float[Array, "blocks batch features"]:
        kernel = self.param("kernel", initializer(), (len(x), x.shape[-1], self.features), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (len(x), self.features), jnp.float32)
        return jax.vmap(matmul)(x, kernel) + bias[:, None]
