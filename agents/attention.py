"""Causal self-attention over an episode so far: one masked pass to train, and a cache to act."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .sequence_layers import Linear, glorot

NORM_EPSILON = 1e-5


class Cache(NamedTuple):
    """One block's keys and values at each position of the episodes in progress."""

    keys: Float[Array, "*batch heads capacity depth"]
    values: Float[Array, "*batch heads capacity depth"]


class Layout(NamedTuple):
    """Where a window's steps lie in their episodes."""

    positions: Int[Array, "time #batch"]
    cached: Int[Array, " batch"] | None
    """How many positions the cache held when the window began. None without a cache."""

    def visible(self, capacity: int) -> Bool[Array, "#batch time sources"]:
        """Which of the cache's positions, and then of the window's steps, each step attends to."""
        positions, time = self.positions.T[..., None], jnp.arange(len(self.positions))
        lag = time[:, None] - time
        within = (lag >= 0) & (lag <= positions)
        if self.cached is None:
            return within
        cached = self.cached[:, None, None]
        unbroken = positions == cached + time[:, None]
        return jnp.concatenate([unbroken & (jnp.arange(capacity) < cached), within], -1)


def attend(
    queries: Float[Array, "batch heads time depth"],
    sources: Cache,
    visible: Bool[Array, "#batch time sources"],
) -> Float[Array, "batch heads time depth"]:
    scores = jnp.einsum("bhtd,bhsd->bhts", queries / math.sqrt(queries.shape[-1]), sources.keys)
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
    return jnp.einsum("bhts,bhsd->bhtd", weights, sources.values)


def layer_norm(name: str) -> nn.Module:
    return nn.LayerNorm(NORM_EPSILON, name=name)


class Block(nn.Module):
    """A pre-norm Transformer block. It advances its cache only for a window of one step."""

    heads: int

    @nn.compact
    def __call__(
        self, cache: Cache | None, z: Float[Array, "rows width"], layout: Layout
    ) -> tuple[Cache | None, Float[Array, "rows width"]]:
        time, width = len(layout.positions), z.shape[-1]
        normed = layer_norm("attention_norm")(z)

        def project(name: str) -> Float[Array, "batch heads time depth"]:
            # The gain makes the three start as one Glorot matrix of 3 * width columns would.
            x = Linear(width, glorot(math.sqrt(0.5)), name=name)(normed)
            return x.reshape(time, -1, self.heads, width // self.heads).transpose(1, 2, 0, 3)

        queries, *new = map(project, ("query", "key", "value"))
        if cache is None:
            sources, visible = Cache(*new), layout.visible(0)
        elif time == 1:
            (position,) = layout.positions
            write = jax.vmap(lambda old, new, at: jax.lax.dynamic_update_slice_in_dim(old, new, at, 1))
            sources = cache = Cache(*(write(*pair, position) for pair in zip(cache, new, strict=True)))
            visible = jnp.arange(cache.keys.shape[2]) <= position[:, None, None]
        else:
            sources = Cache(*(jnp.concatenate(pair, 2) for pair in zip(cache, new, strict=True)))
            visible = layout.visible(cache.keys.shape[2])
        mixed = attend(queries, sources, visible).transpose(2, 0, 1, 3).reshape(z.shape)
        z += Linear(width, glorot(0.25), name="output")(mixed)
        hidden = nn.relu(Linear(2 * width, glorot(1), name="expand")(layer_norm("feedforward_norm")(z)))
        return cache, z + Linear(width, glorot(0.25), name="contract")(hidden)
