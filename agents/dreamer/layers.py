"""DreamerV3's layers. Each computes in the dtype of its input and parameters, and normalises in float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from scst_jax.agents.layers import Dense

WINDOW = 5
FEW_CHANNELS = 8

Images = Float[Array, "batch height width channels"]


def _initializer(scale: float = 1.0) -> nn.initializers.Initializer:
    return nn.initializers.variance_scaling(scale**2, "fan_in", "truncated_normal")


def linear(features: int, name: str, scale: float = 1.0) -> Dense:
    return Dense(features, initializers=lambda _: (_initializer(scale), nn.initializers.zeros), name=name)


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


class BlockLinear(nn.Module):
    """A separate linear map for each block."""

    features: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch blocks inputs"]) -> Float[Array, "batch blocks features"]:
        kernel = self.param("kernel", _initializer(), (*x.shape[1:], self.features), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (x.shape[1], self.features), jnp.float32)
        return jnp.einsum("bgi,gio->bgo", x, kernel) + bias


def _convolve(images: Images, kernel: Array) -> Images:
    return jax.lax.conv_general_dilated(
        images, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _by_squares(kernel: Float[Array, "5 5 inputs outputs"]) -> Float[Array, "3 3 4 inputs 4*outputs"]:
    """The same convolution, between images in which each 2 x 2 square is one pixel with four phases."""
    taps = np.zeros((2, WINDOW, 3, 2), kernel.dtype)
    for phase, tap in np.ndindex(2, WINDOW):
        taps[phase, tap, *divmod(phase + tap, 2)] = 1
    squared = jnp.einsum("pidq,sjer,ijco->deqrcpso", taps, taps, kernel, precision="highest")
    return squared.reshape(3, 3, 4, kernel.shape[2], -1)


class Resample(nn.Module):
    """A 5 x 5 convolution and then 2 x 2 max-pooling, or with `up`, nearest upsampling and then one."""

    features: int
    up: bool = False

    @nn.compact
    def __call__(self, x: Images) -> Float[Array, "batch _ _ features"]:
        batch, height, width, channels = x.shape
        kernel = self.param("kernel", _initializer(), (WINDOW, WINDOW, channels, self.features), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, self.features, jnp.float32)
        if self.up:  # A square's four pixels are equal, so 9 taps do the work of 25.
            phases = _convolve(x, _by_squares(kernel).sum(2)).reshape(batch, height, width, 2, 2, -1)
            return phases.swapaxes(2, 3).reshape(batch, 2 * height, 2 * width, -1) + bias
        coarse = batch, height // 2, width // 2
        if channels < FEW_CHANNELS:  # Three colours alone would leave the vector units idle.
            squares = x.reshape(batch, height // 2, 2, width // 2, 2, -1).swapaxes(2, 3).reshape(*coarse, -1)
            phases = _convolve(squares, _by_squares(kernel).reshape(3, 3, 4 * channels, -1))
            parts = jnp.split(phases, 4, axis=-1)
        else:
            rows = jnp.unstack(_convolve(x, kernel).reshape(batch, height // 2, 2, width // 2, -1), axis=2)
            parts = [part for row in rows for part in jnp.split(row, 2, axis=-1)]
        return jnp.maximum(jnp.maximum(*parts[:2]), jnp.maximum(*parts[2:])) + bias
