"""The convolutions that halve and double an image, arranged to be fast inside a loop on a CPU."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .layers import initializer

WINDOW = 5
FEW_CHANNELS = 16
CACHED_IMAGES = 8

Images = Float[Array, "batch height width channels"]


def in_cache(module: nn.Module, layers: Callable[[Any, Images], Images], images: Images) -> Images:
    """`layers(module, images)`. A CPU takes a few images at a time, so that they stay in its cache."""
    size = math.gcd(len(images), CACHED_IMAGES)
    watched = module.is_initializing() or module.is_mutable_collection("intermediates")
    if jax.default_backend() != "cpu" or size == len(images) or watched:
        return layers(module, images)
    each = nn.scan(
        lambda module, _, few: (None, layers(module, few)),
        variable_broadcast="params",
        check_constancy_invariants=False,
    )
    outputs = each(module, None, images.reshape(-1, size, *images.shape[1:]))[1]
    return outputs.reshape(len(images), *outputs.shape[2:])


def _slide(images: Images, kernel: Array, margin: int) -> Images:
    return lax.conv_general_dilated(
        images, kernel, (1, 1), [(margin, margin)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


@jax.custom_vjp
def _cpu_convolve(images: Images, kernel: Array) -> Images:
    return _slide(images, kernel, len(kernel) // 2)


def _gradients(inputs: tuple[Images, Array], outer: Images) -> tuple[Images, Array]:
    """Both as convolutions with the forward pass's layout, which barriers stop XLA from changing.

    Inside a loop, its CPU backend runs any other layout without a library, a hundred times slower.
    """
    (images, kernel), held = inputs, lax.optimization_barrier
    margin = len(kernel) // 2
    by_channel = _slide(held(images.swapaxes(0, 3)), held(outer.transpose(1, 2, 0, 3)), margin)
    return (
        _slide(outer, held(kernel[::-1, ::-1].swapaxes(2, 3)), margin),
        held(by_channel).transpose(1, 2, 0, 3),
    )


_cpu_convolve.defvjp(lambda *inputs: (_cpu_convolve(*inputs), inputs), _gradients)


def _convolve(images: Images, kernel: Array) -> Images:
    if jax.default_backend() == "cpu":  # Its library has no fast convolution in bfloat16.
        return _cpu_convolve(images.astype(jnp.float32), kernel.astype(jnp.float32)).astype(images.dtype)
    return _slide(images, kernel, len(kernel) // 2)


@jax.custom_jvp
def _largest(parts: list[Images]) -> Images:
    return jnp.maximum(jnp.maximum(*parts[:2]), jnp.maximum(*parts[2:]))


@_largest.defjvp
def _follow_largest(primals: tuple[list[Images]], tangents: tuple[list[Images]]) -> tuple[Images, Images]:
    """The tangent of the first among the largest, so that the gradient keeps one byte and not four floats."""
    (a, b, c, _), largest = *primals, _largest(*primals)
    place = jnp.where(a == largest, 0, jnp.where(b == largest, 1, jnp.where(c == largest, 2, jnp.int8(3))))

    @jax.checkpoint
    def choose(place: Array, parts: list[Images]) -> Images:
        a, b, c, d = (jnp.where(place == index, part, 0) for index, part in enumerate(parts))
        return a + b + c + d

    return largest, choose(place, *tangents)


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
        kernel = self.param("kernel", initializer(), (WINDOW, WINDOW, channels, self.features), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, self.features, jnp.float32)
        if self.up:  # A square's four pixels are equal, so 9 taps do the work of 25.
            phases = _convolve(x, _by_squares(kernel).sum(2)).reshape(batch, height, width, 2, 2, -1)
            return phases.swapaxes(2, 3).reshape(batch, 2 * height, 2 * width, -1) + bias
        coarse = batch, height // 2, width // 2
        if channels < FEW_CHANNELS:  # So few would leave the vector units idle.
            squares = x.reshape(batch, height // 2, 2, width // 2, 2, -1).swapaxes(2, 3).reshape(*coarse, -1)
            phases = _convolve(squares, _by_squares(kernel).reshape(3, 3, 4 * channels, -1))
            parts = jnp.split(phases, 4, axis=-1)
        else:
            rows = jnp.unstack(_convolve(x, kernel).reshape(batch, height // 2, 2, width // 2, -1), axis=2)
            parts = [part for row in rows for part in jnp.split(row, 2, axis=-1)]
        return _largest(parts) + bias
