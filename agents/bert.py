"""The BERT encoder (Devlin et al. 2019), which is RoBERTa's and MiniLM's too.

Token rows are padded on the right with `PAD`. Two things make it cheaper than the textbook form without
changing its values: several rows can be packed into one line, where each attends to itself alone, and
when only the first token is read, the last layer computes only that token.
"""

import math
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, UInt32

from scst_jax.envs.config import Config, ConfigError, Count, Fraction, NonNegative

from .hashing import drop, hashed
from .layers import matmul

PAD = -1
_NORMAL = nn.initializers.normal(0.02)


class Architecture(Config):
    """The defaults are BERT-base-cased's."""

    vocabulary: Count = 28_996
    positions: Count = 512
    width: Count = 768
    layers: Count = 12
    heads: Count = 12
    inner_width: Count = 3072
    pooling: Literal["first", "mean"] = "first"
    """A row's features are those of its first token, [CLS], or the mean over its tokens."""
    norm_epsilon: NonNegative = 1e-12
    dropout: Fraction = 0.1
    attention_dropout: Fraction = 0.1

    def validate(self) -> None:
        if self.width % self.heads:
            raise ConfigError(f"width is {self.width}, but must be a multiple of heads, {self.heads}.")
        if max(self.dropout, self.attention_dropout) == 1:
            raise ConfigError("A dropout rate is 1, but must be below 1.")


class Places(NamedTuple):
    """Whose token lies in each slot of each line."""

    rows: Int[Array, "lines slots"]
    """-1 in padding."""
    positions: Int[Array, "lines slots"]
    salts: UInt32[Array, "lines slots"] | None
    """A hash of the row's salt and the position, or None without dropout."""

    @classmethod
    def of(cls, rows: Array, positions: Array, salts: UInt32[Array, " rows"] | None) -> "Places":
        return cls(rows, positions, None if salts is None else hashed(salts[rows], positions))


def _drop_features(x: Array, rate: Float[ArrayLike, ""], places: Places, site: int) -> Array:
    """From a hash, which unlike a generator's stream does not depend on where a token was packed."""
    if places.salts is None:
        return x
    return drop(x, rate, hashed(hashed(places.salts, site)[..., None], jnp.arange(x.shape[-1])))


def _dense(features: int, name: str) -> nn.Dense:
    return nn.Dense(features, kernel_init=_NORMAL, dot_general=lambda x, w, *_, **__: matmul(x, w), name=name)


def _apart(x: Array) -> Array:
    """XLA's CPU backend takes ten times as long over a sum if it may fuse the product before it."""
    return jax.lax.optimization_barrier(x) if jax.default_backend() == "cpu" else x


@jax.custom_jvp
def _softmax(x: Array) -> Array:
    return nn.softmax(x)


@_softmax.defjvps
def _(tangent: Array, y: Array, _: Array) -> Array:
    mean = _apart(y * tangent).sum(-1, keepdims=True)
    return y * (tangent - _apart(jnp.broadcast_to(mean, y.shape)))


class LayerNorm(nn.Module):
    """`nn.LayerNorm`, with every sum of its gradient kept `_apart`."""

    epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def spread(value: Array) -> Array:
            return _apart(jnp.broadcast_to(value, x.shape))

        scale = self.param("scale", nn.initializers.ones, x.shape[-1:], jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:], jnp.float32)
        x = _apart(x)
        x -= spread(x.mean(-1, keepdims=True))
        x *= spread(jax.lax.rsqrt(_apart(x * x).mean(-1, keepdims=True) + self.epsilon))
        return x * spread(scale) + bias


class Layer(nn.Module):
    """The tokens `x` attend to the tokens `context`, of which they are all or some."""

    architecture: Architecture
    index: int

    @nn.compact
    def __call__(self, x: Array, places: Places, context: Array, around: Places) -> Array:
        sizes, site = self.architecture, 3 * self.index + 1

        def by_head(x: Array, name: str) -> Float[Array, "lines heads slots size"]:
            return _dense(sizes.width, name)(x).reshape(*x.shape[:2], sizes.heads, -1).swapaxes(1, 2)

        query, key, value = by_head(x, "query"), by_head(context, "key"), by_head(context, "value")
        scores = query @ key.mT / math.sqrt(query.shape[-1])
        same_row = places.rows[:, None, :, None] == around.rows[:, None, None, :]
        weights = _softmax(jnp.where(same_row, scores, -1e30))
        if places.salts is not None:
            salts = hashed(hashed(places.salts, site)[:, None], jnp.arange(sizes.heads)[:, None])
            bits = hashed(salts[..., None], around.positions[:, None, None])
            weights = drop(weights, sizes.attention_dropout, bits)
        attended = _dense(sizes.width, "attended")((weights @ value).swapaxes(1, 2).reshape(x.shape))
        x += _drop_features(attended, sizes.dropout, places, site + 1)
        x = LayerNorm(sizes.norm_epsilon, name="attention_norm")(x)
        inner = gelu(_dense(sizes.inner_width, "inner")(x))
        output = _dense(sizes.width, "output")(inner)
        x += _drop_features(output, sizes.dropout, places, site + 2)
        return LayerNorm(sizes.norm_epsilon, name="output_norm")(x)


def gelu(x: Array) -> Array:
    """The exact form. JAX's own goes through erfc, which costs a CPU several times as much as erf."""
    return x * (0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5)))


class Bert(nn.Module):
    """With `salts`, one random number for each row, dropout is on."""

    architecture: Architecture

    def setup(self) -> None:
        sizes = self.architecture
        self.words = self.param("words", _NORMAL, (sizes.vocabulary, sizes.width), jnp.float32)
        self.positions = self.param("positions", _NORMAL, (sizes.positions, sizes.width), jnp.float32)
        self.segment = self.param("segment", _NORMAL, (sizes.width,), jnp.float32)
        self.embedding_norm = LayerNorm(sizes.norm_epsilon)
        self.layer = [Layer(sizes, index) for index in range(sizes.layers)]

    def __call__(
        self, tokens: Int[Array, "rows length"], salts: UInt32[Array, " rows"] | None = None
    ) -> Float[Array, "rows length width"]:
        """The last layer's output for every token."""
        return self._encode(tokens, _unpacked(tokens, salts), self.layer)

    def features(
        self,
        tokens: Int[Array, "rows length"],
        salts: UInt32[Array, " rows"] | None = None,
        slots: int | None = None,
    ) -> Float[Array, "rows width"]:
        """One vector for each row. With `slots`, all the tokens share one line, and must fit in it."""
        rows, lengths = jnp.arange(len(tokens)), (tokens != PAD).sum(-1)
        if slots is None:
            places, owners, firsts = _unpacked(tokens, salts), rows[:, None], jnp.zeros_like(rows)[:, None]
        else:
            ends, slot = jnp.cumsum(lengths), jnp.arange(slots)[None]
            row = jnp.where(slot < ends[-1], (slot[..., None] >= ends).sum(-1), -1)
            position = jnp.where(row < 0, 0, slot - (ends - lengths)[row])
            places, tokens = Places.of(row, position, salts), jnp.asarray(tokens)[row, position]
            owners, firsts = rows[None], jnp.minimum(ends - lengths, slots - 1)[None]

        if self.architecture.pooling == "mean":
            x = self._encode(tokens, places, self.layer)
            sums = (owners[..., None] == places.rows[:, None]).astype(x.dtype) @ x
            return sums.reshape(len(rows), -1) / jnp.maximum(lengths, 1)[:, None]
        x = self._encode(tokens, places, self.layer[:-1])
        first = jnp.take_along_axis(x, firsts[..., None], 1, mode="promise_in_bounds")
        x = self.layer[-1](first, Places.of(owners, jnp.zeros_like(owners), salts), x, places)
        return x.reshape(len(rows), -1)

    def _encode(self, tokens: Array, places: Places, layers: list[Layer]) -> Array:
        x = jnp.asarray(self.words)[tokens] + jnp.asarray(self.positions)[places.positions] + self.segment
        x = _drop_features(self.embedding_norm(x), self.architecture.dropout, places, 0)
        for layer in layers:
            x = layer(x, places, x, places)
        return x


def _unpacked(tokens: Int[Array, "rows length"], salts: UInt32[Array, " rows"] | None) -> Places:
    rows, positions = jnp.indices(tokens.shape)
    return Places.of(jnp.where(tokens == PAD, -1, rows), positions, salts)
