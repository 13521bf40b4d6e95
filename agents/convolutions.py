"""A fast convolution for small images. It works in users' own modules too."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from scst_jax.envs.config import ConfigError

from .layers import orthogonal

Planes = Float[Array, "channels x y batch"]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _patches(planes: Planes, window: int) -> Planes:
    """Each position's window, stacked along the channels."""
    width, height = (side - window + 1 for side in planes.shape[1:3])
    return jnp.concatenate([planes[:, i : i + width, j : j + height] for i, j in np.ndindex(window, window)])


def _shifts(planes: Planes, window: int, axis: int) -> list[Planes]:
    """The `window` overlapping slices along an axis, each joined from pieces that do not overlap."""
    length = planes.shape[axis] - window + 1
    cuts = sorted({*range(window), *range(length, length + window)})
    pieces = lax.split(lax.optimization_barrier(planes), np.diff(cuts).tolist(), axis)
    return [jnp.concatenate(pieces[cuts.index(i) : cuts.index(i + length)], axis) for i in range(window)]


def _patches_tangent(window: int, primals: tuple[Planes], tangents: tuple[Planes]) -> tuple[Planes, Planes]:
    """The same map, written so that its transpose adds pieces and joins them.

    The transpose of a slice is a pad, which XLA's CPU backend runs nine times slower.
    """
    shifted = [both for one in _shifts(*tangents, window, 1) for both in _shifts(one, window, 2)]
    return _patches(*primals, window), jnp.concatenate(shifted)


_patches.defjvp(_patches_tangent)


class Conv(nn.Module):
    """`nn.Conv(features, (window, window), padding="VALID")` as one product, orthogonally initialised.

    It has the same parameters. Unlike `lax.conv`, it stays fast inside a loop on a CPU, and under a `vmap`
    over seeds.
    """

    features: int
    window: int = 2
    activation: Callable[[Array], Array] | None = None
    """An elementwise function."""
    gain: float = 1.0

    @nn.compact
    def __call__(self, images: Float[Array, "batch x y channels"]) -> Float[Array, "batch _ _ features"]:
        if images.ndim != 4 or not 1 <= self.window <= min(images.shape[1:3]):
            raise ConfigError(
                f"Conv got the shape {images.shape}, but needs (batch, x, y, channels), "
                f"with room for a window of {self.window}."
            )
        shape = (self.window, self.window, images.shape[-1], self.features)
        kernel = self.param("kernel", orthogonal(self.gain), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, self.features, jnp.float32)
        # With the batch last, patches are long copies and all three products have a fast layout. XLA
        # cancels the swaps between one layer and the next.
        patches = _patches(images.astype(jnp.float32).swapaxes(0, 3), self.window)
        y = kernel.reshape(-1, self.features).T @ patches.reshape(len(patches), -1) + bias[:, None]
        y = y if self.activation is None else self.activation(y)
        return y.reshape(self.features, *patches.shape[1:]).swapaxes(0, 3)


def flatten_images(images: Float[Array, "batch x y channels"]) -> Float[Array, "batch features"]:
    """One vector for each image, channel by channel. After a `Conv`, this order needs no copy."""
    return images.swapaxes(0, 3).reshape(-1, len(images)).T
