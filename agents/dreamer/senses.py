"""The encoder and decoder. Bytes of at least 16 x 16 x 1 are an image, and all else is one vector."""

from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from scst_jax.agents.layers import flatten
from scst_jax.agents.two_hot import symlog
from scst_jax.envs.config import ConfigError

from .layers import Activate, BlockLinear, Stack, from_blocks, linear, to_blocks
from .resampling import Images, Resample, in_cache

CHANNELS = (2, 3, 4, 4)
"""At each halving of an image, in multiples of `depth`."""
SHRINK = 2 ** len(CHANNELS)
LAYERS = 3


class Senses(NamedTuple):
    """A batch of observations as the model sees and predicts them. Either part may be absent."""

    image: Float[Array, "batch height width channels"] | None
    """In [0, 1]."""
    vector: Float[Array, "batch features"] | None
    """After symlog."""

    @classmethod
    def of(cls, observation: PyTree) -> Self:
        def is_image(leaf: Array) -> bool:
            return leaf.dtype == jnp.uint8 and leaf.ndim == 4 and min(leaf.shape[1:3]) >= SHRINK

        images = list(filter(is_image, jax.tree.leaves(observation)))
        rest = jax.tree.map(lambda leaf: None if is_image(leaf) else leaf, observation)
        sizes = sorted({image.shape[1:3] for image in images})
        if len(sizes) > 1 or any(side % SHRINK for size in sizes for side in size):
            raise ConfigError(
                f"The images have the sizes {sizes}, but need one, with sides that {SHRINK} divides. "
                "Pad them, or cast one to another type to use it as a vector."
            )
        return cls(
            jnp.concatenate(images, -1).astype(jnp.float32) / 255 if images else None,
            symlog(flatten(rest)) if jax.tree.leaves(rest) else None,
        )


class Encoder(nn.Module):
    width: int
    depth: int

    @nn.compact
    def __call__(self, senses: Senses) -> Float[Array, "batch features"]:
        parts = []
        if senses.vector is not None:
            parts.append(Stack(self.width, LAYERS, name="vector")(senses.vector))
        if senses.image is not None:
            parts.append(in_cache(self, Encoder._shrink, senses.image).reshape(len(senses.image), -1))
        return jnp.concatenate(parts, -1)

    def _shrink(self, images: Images) -> Images:
        x = images - 0.5
        for index, multiple in enumerate(CHANNELS):
            x = Activate(name=f"norm_{index}")(Resample(multiple * self.depth, name=f"conv_{index}")(x))
        return x


class Decoder(nn.Module):
    width: int
    depth: int
    blocks: int
    image: tuple[int, ...] | None
    vector: int | None

    @nn.compact
    def __call__(self, h: Float[Array, "batch deterministic"], z: Float[Array, "batch stochastic"]) -> Senses:
        vector = None if self.vector is None else Stack(self.width, LAYERS, self.vector, name="vector")(h, z)
        if self.image is None:
            return Senses(None, vector)
        height, width, colours = self.image
        grid, channels = (len(h), height // SHRINK, width // SHRINK), CHANNELS[-1] * self.depth
        cells = grid[1] * grid[2]
        by_block = BlockLinear(cells * channels // self.blocks, name="from_h")(to_blocks(h, self.blocks))
        from_h = from_blocks(by_block.reshape(self.blocks, len(h) * cells, -1)).reshape(*grid, channels)
        from_z = linear(cells * channels, "from_z")(Stack(2 * self.width, name="hidden")(z))
        x = Activate(name="norm")(from_h + from_z.reshape(from_h.shape))
        return Senses(in_cache(self, lambda decoder, few: decoder._grow(few, colours), x), vector)

    def _grow(self, x: Images, colours: int) -> Images:
        for index, multiple in enumerate(CHANNELS[-2::-1]):
            x = Activate(name=f"norm_{index}")(
                Resample(multiple * self.depth, up=True, name=f"conv_{index}")(x)
            )
        return nn.sigmoid(Resample(colours, up=True, name="output")(x).astype(jnp.float32))
