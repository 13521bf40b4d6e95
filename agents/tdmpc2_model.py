"""TD-MPC2's networks (Hansen et al. 2024, Appendix H)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree, UInt32

from scst_jax.envs.config import Config, ConfigError, Count, Fraction, NonNegative

from .distributions import Gaussian
from .hashing import drop, hashed
from .layers import Dense, Initializers, flatten
from .two_hot import TwoHot

LOG_STD_LIMITS = (-10, 2)

Latent = Float[Array, "batch latent"]
Action = Float[Array, "batch actions"]


@jax.custom_jvp
def mish(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """x tanh(softplus(x)), with one exponential."""
    e = jnp.exp(jnp.minimum(x, 20))
    n = e * (e + 2)
    return x * n / (n + 2)


@mish.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    e = jnp.exp(jnp.minimum(x, 20))
    n = e * (e + 2)
    r = 1 / (n + 2)
    return mish(x), tangent * r * (n + 4 * x * e * (e + 1) * r)


def simnorm(x: Float[Array, "*batch width"], size: int) -> Float[Array, "*batch width"]:
    """A softmax within each group of `size` units.

    A group's units lie width / size apart, not side by side, so that all groups are computed as one vector.
    That only renumbers the units of a dense layer.
    """
    return jax.nn.softmax(x.reshape(*x.shape[:-1], size, -1), axis=-2).reshape(x.shape)


def _normal(std: float) -> Initializers:
    return lambda _: (nn.initializers.normal(std), nn.initializers.zeros)


class Dropout(NamedTuple):
    rate: Float[ArrayLike, ""]
    salt: UInt32[Array, ""]

    def __call__(self, x: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        bits = hashed(self.salt, jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape))
        return drop(x, self.rate, bits)


class Normed(nn.Module):
    """Linear, dropout, LayerNorm, activation."""

    features: int
    activation: Callable[[Array], Array] = mish

    @nn.compact
    def __call__(self, x: Array, context: Array | None = None, dropout: Dropout | None = None) -> Array:
        x = Dense(self.features, initializers=_normal(0.02), name="linear")(x, context)
        scale = self.param("scale", nn.initializers.ones, self.features, jnp.float32)
        shift = self.param("shift", nn.initializers.zeros, self.features, jnp.float32)

        @jax.checkpoint  # Computing these again is faster than keeping them for the gradient.
        def finish(x: Array, scale: Array, shift: Array) -> Array:
            x = x if dropout is None else dropout(x)
            return self.activation(nn.standardize(x, epsilon=1e-5) * scale + shift)

        return finish(x, scale, shift)


class Network(nn.Module):
    """Normed layers, and then a latent state or, without `simplex`, a plain linear output."""

    widths: tuple[int, ...]
    outputs: int
    simplex: int | None = None
    output_std: float = 0.02
    features: nn.Module | None = None

    @nn.compact
    def __call__(self, x: PyTree, context: Array | None = None, dropout: Dropout | None = None) -> Array:
        x = flatten(x if self.features is None else self.features(x))
        for index, width in enumerate(self.widths):
            x, context, dropout = Normed(width, name=f"hidden_{index}")(x, context, dropout), None, None
        if (size := self.simplex) is not None:
            return Normed(self.outputs, lambda x: simnorm(x, size), name="output")(x)
        return Dense(self.outputs, initializers=_normal(self.output_std), name="output")(x)


class LatentModel(Config):
    """The sizes of the networks, and how each is applied. The defaults are the 5M model."""

    latent: Count = 512
    simplex: Count = 8
    """The units in each of the latent state's softmax groups."""
    encoder_width: Count = 256
    width: Count = 512
    critics: Count = 5
    dropout: Fraction = 0.01
    """In each critic's first layer."""
    bins: Count = 101
    value_limit: NonNegative = 10.0
    """Rewards and values are clipped to this symlog."""

    def validate(self) -> None:
        if self.latent % self.simplex:
            raise ConfigError(f"simplex is {self.simplex}, but must divide latent, {self.latent}.")
        if self.dropout == 1 or self.value_limit == 0:
            raise ConfigError("dropout must be below 1, and value_limit above 0.")
        for name in ("critics", "bins"):
            if getattr(self, name) < 2:
                raise ConfigError(f"{name} is {getattr(self, name)}, but must be at least 2.")

    @property
    def code(self) -> TwoHot:
        return TwoHot(self.bins, self.value_limit)

    def encoder(self, features: nn.Module | None) -> Network:
        return Network((self.encoder_width,), self.latent, self.simplex, features=features)

    def _head(self, outputs: int, **options: Any) -> Network:
        return Network((self.width, self.width), outputs, **options)

    def init(self, key: PRNGKeyArray, size: int, terminates: bool) -> dict[str, PyTree]:
        """Every network but the encoder, for `size` action coordinates. The critics are stacked."""
        z, action = jnp.zeros((1, self.latent), jnp.float32), jnp.zeros((1, size), jnp.float32)
        keys, scalar = jax.random.split(key, 5), self._head(self.bins, output_std=0.0)
        variables = {
            "dynamics": self._head(self.latent, simplex=self.simplex).init(keys[0], z, action),
            "reward": scalar.init(keys[1], z, action),
            "critics": jax.vmap(lambda key: scalar.init(key, z, action))(
                jax.random.split(keys[2], self.critics)
            ),
            "policy": self._head(2 * size).init(keys[3], z),
        }
        if terminates:
            variables["termination"] = self._head(1).init(keys[4], z)
        return {name: each["params"] for name, each in variables.items()}

    def next(self, params: PyTree, z: Latent, action: Action) -> Latent:
        return _apply(self._head(self.latent, simplex=self.simplex), params["dynamics"], z, action)

    def reward(self, params: PyTree, z: Latent, action: Action) -> Float[Array, "batch bins"]:
        return _apply(self._head(self.bins), params["reward"], z, action)

    def termination(self, params: PyTree, z: Latent) -> Float[Array, " batch"]:
        """The logit that the episode has terminated on reaching z."""
        return _apply(self._head(1), params["termination"], z)[:, 0]

    def policy(self, params: PyTree, z: Latent) -> Gaussian:
        """The distribution of the action before tanh."""
        outputs = params["policy"]["output"]["bias"].size
        mean, spread = jnp.split(_apply(self._head(outputs), params["policy"], z), 2, axis=-1)
        low, high = LOG_STD_LIMITS
        return Gaussian(mean, low + (high - low) * (jnp.tanh(spread) + 1) / 2)

    def values(
        self, critics: PyTree, z: Latent, action: Action, dropout_key: PRNGKeyArray | None = None
    ) -> Float[Array, "critics batch bins"]:
        """The logits of each of some stacked critics."""
        count, salts = len(critics["output"]["bias"]), None
        if dropout_key is not None:
            salts = jax.random.bits(dropout_key, (count,), jnp.uint32)

        def one(inputs: tuple[PyTree, Array | None]) -> Array:
            params, salt = inputs
            dropout = None if salt is None else Dropout(self.dropout, salt)
            return _apply(self._head(self.bins), params, z, action, dropout)

        return ensemble(one, (critics, salts))

    def pair(self, critics: PyTree, key: PRNGKeyArray) -> PyTree:
        """Two different critics at random. Only these are then evaluated."""
        if self.critics == 2:
            return critics
        chosen = jax.random.choice(key, self.critics, (2,), replace=False)
        return jax.tree.map(lambda x: x[chosen], critics)


def _apply(network: Network, params: PyTree, *inputs: Any) -> Any:
    return network.apply({"params": params}, *inputs)


def ensemble(function: Callable[[PyTree], PyTree], inputs: PyTree) -> PyTree:
    """`vmap`, except on a CPU, where one member at a time stays in cache."""
    return jax.lax.map(function, inputs) if jax.default_backend() == "cpu" else jax.vmap(function)(inputs)
