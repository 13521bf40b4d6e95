"""The recurrent state-space model and the heads on its state, with the sizes that the authors define."""

from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from scst_jax.agents.distributions import Categorical, Gaussian
from scst_jax.agents.replaying import Params
from scst_jax.agents.two_hot import RawTwoHot
from scst_jax.envs.config import Config, ConfigError, Count, Fraction
from scst_jax.envs.spaces import Box, Discrete

from .layers import Activate, BlockLinear, Stack, from_blocks, to_blocks
from .senses import CHANNELS, LAYERS, Decoder, Encoder, Senses

CODE = RawTwoHot(255, 20.0)
STD_LIMITS = (0.1, 1.0)

Probabilities = Float[Array, "batch variables classes"]


class Latent(NamedTuple):
    h: Float[Array, "*batch deterministic"]
    z: Float[Array, "*batch stochastic"]
    """One-hot for each variable, side by side."""


class BlockGRU(nn.Module):
    width: int
    blocks: int

    @nn.compact
    def __call__(
        self, latent: Latent, action: Float[Array, "batch actions"]
    ) -> Float[Array, "batch deterministic"]:
        inputs = {"h": latent.h, "z": latent.z, "action": action}
        shared = jnp.concatenate([Stack(self.width, name=name)(x) for name, x in inputs.items()], -1)
        h = to_blocks(latent.h, self.blocks)
        x = jnp.concatenate([h, jnp.repeat(shared[None], self.blocks, 0)], -1)
        x = Activate(name="norm")(from_blocks(BlockLinear(h.shape[-1], name="hidden")(x)))
        gates = BlockLinear(3 * h.shape[-1], name="gates")(to_blocks(x, self.blocks))
        reset, candidate, update = jnp.split(gates, 3, -1)
        gate = nn.sigmoid(update - 1)
        return from_blocks(gate * jnp.tanh(nn.sigmoid(reset) * candidate) + (1 - gate) * h)


class Networks(Config):
    """The sizes of the networks, and how each is applied. The defaults are size12m."""

    deterministic: Count = 2048
    variables: Count = 32
    classes: Count = 16
    width: Count = 256
    depth: Count = 16
    """Convolutions have 2 to 4 times this many channels."""
    blocks: Count = 8
    uniform_mix: Fraction = 0.01
    """The share of each stochastic variable's distribution that is uniform."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """What the layers compute in. The default is bfloat16 on an accelerator, and float32 on a CPU."""

    def validate(self) -> None:
        if self.deterministic % self.blocks or CHANNELS[-1] * self.depth % self.blocks:
            raise ConfigError(
                f"blocks is {self.blocks}, but must divide deterministic, {self.deterministic}, "
                f"and {CHANNELS[-1]} times depth, {CHANNELS[-1] * self.depth}."
            )
        if self.classes > 256:
            raise ConfigError(f"classes is {self.classes}, but replay stores a class as one byte.")

    def start(self) -> Latent:
        return Latent(
            *(jnp.zeros(size, jnp.float32) for size in (self.deterministic, self.variables * self.classes))
        )

    def init(self, key: PRNGKeyArray, senses: Senses, space: Discrete | Box) -> Params:
        """From a batch of one observation."""
        latent = jax.tree.map(lambda x: x[None], self.start())
        encoder_key, *keys = jax.random.split(key, 9)
        embedding, encoder = self.encoder.init_with_output(encoder_key, senses)
        parts: dict[str, tuple[nn.Module, Any]] = {
            "core": (self._core, (latent, jnp.zeros((1, space.size), jnp.float32))),
            "prior": (self._prior, (latent.h,)),
            "posterior": (self._posterior, (jnp.concatenate([latent.h, embedding], -1),)),
            "decoder": (self._decoder(senses), latent),
            "reward": (self._reward, latent),
            "continuation": (self._continuation, latent),
            "actor": (self._actor(space), latent),
            "critic": (self._critic, latent),
        }
        pairs = zip(parts.items(), keys, strict=True)
        return {"encoder": encoder["params"]} | {
            name: module.init(key, *x)["params"] for (name, (module, x)), key in pairs
        }

    def embed(self, params: Params, senses: Senses) -> Float[Array, "batch features"]:
        return self._apply(self.encoder, params["encoder"], senses)

    def advance(self, params: Params, latent: Latent, action: Float[Array, "batch actions"]) -> Array:
        """The next h. A discrete action is one-hot."""
        return self._apply(self._core, params["core"], latent, jnp.clip(action, -1, 1))

    def prior(self, params: Params, h: Array) -> Probabilities:
        return self._mixed(self._apply(self._prior, params["prior"], h))

    def posterior(self, params: Params, h: Array, embedding: Array) -> Probabilities:
        return self._mixed(
            self._apply(self._posterior, params["posterior"], jnp.concatenate([h, embedding], -1))
        )

    def sample(self, probabilities: Probabilities, uniform: Float[Array, "batch variables"]) -> Array:
        """z, by inverting each distribution function, with the gradient of the probabilities."""
        below = np.triu(np.ones((self.classes, self.classes - 1), np.float32))
        chosen = (jnp.matmul(probabilities, below, precision="highest") <= uniform[..., None]).sum(-1)
        through = probabilities - jax.lax.stop_gradient(probabilities)
        return (jax.nn.one_hot(chosen, self.classes, dtype=jnp.float32) + through).reshape(len(chosen), -1)

    def decode(self, params: Params, latent: Latent, like: Senses) -> Senses:
        return self._apply(self._decoder(like), params["decoder"], *latent)

    def reward(self, params: Params, latent: Latent) -> Float[Array, "batch bins"]:
        return self._apply(self._reward, params["reward"], *latent)

    def continuation(self, params: Params, latent: Latent) -> Float[Array, " batch"]:
        """The logit of the discount times the probability that the episode goes on."""
        return self._apply(self._continuation, params["continuation"], *latent)[:, 0]

    def value(self, critic: PyTree, latent: Latent) -> Float[Array, "batch bins"]:
        return self._apply(self._critic, critic, *latent)

    def policy(self, params: Params, latent: Latent, space: Discrete | Box) -> Categorical | Gaussian:
        outputs = self._apply(self._actor(space), params["actor"], *latent)
        if isinstance(space, Discrete):
            return Categorical(outputs)
        (mean, spread), (low, high) = jnp.split(outputs, 2, -1), STD_LIMITS
        return Gaussian(jnp.tanh(mean), jnp.log(low + (high - low) * nn.sigmoid(spread + 2)))

    def _mixed(self, logits: Array) -> Probabilities:
        probabilities = nn.softmax(logits.reshape(-1, self.variables, self.classes))
        return (1 - self.uniform_mix) * probabilities + self.uniform_mix / self.classes

    def _apply(self, module: nn.Module, params: PyTree, *inputs: Any) -> Any:
        """Parameters, norms and distributions stay in float32, whatever the layers compute in."""
        dtype = self.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
        params, inputs = jax.tree.map_with_path(
            lambda path, x: jnp.asarray(
                x, "float32" if path[-1] == jax.tree_util.DictKey("scale") else dtype
            ),
            (params, inputs),
        )
        return jax.tree.map(lambda x: x.astype(jnp.float32), module.apply({"params": params}, *inputs))

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.width, self.depth)

    def _decoder(self, like: Senses) -> Decoder:
        image = None if like.image is None else like.image.shape[1:]
        return Decoder(
            self.width, self.depth, self.blocks, image, None if like.vector is None else like.vector.shape[1]
        )

    @property
    def _core(self) -> BlockGRU:
        return BlockGRU(self.width, self.blocks)

    @property
    def _prior(self) -> Stack:
        return Stack(self.width, 2, self.variables * self.classes)

    @property
    def _posterior(self) -> Stack:
        return Stack(self.width, 1, self.variables * self.classes)

    @property
    def _reward(self) -> Stack:
        return Stack(self.width, 1, CODE.bins, output_scale=0.0)

    @property
    def _continuation(self) -> Stack:
        return Stack(self.width, 1, 1)

    @property
    def _critic(self) -> Stack:
        return Stack(self.width, LAYERS, CODE.bins, output_scale=0.0)

    def _actor(self, space: Discrete | Box) -> Stack:
        return Stack(self.width, LAYERS, space.size * (1 + isinstance(space, Box)), output_scale=0.01)


SIZES = {
    "tiny": Networks(deterministic=128, variables=8, classes=8, width=64, depth=2, blocks=2),
    "size1m": Networks(deterministic=512, classes=4, width=64, depth=4),
    "size12m": Networks(),
}
"""The authors' two smallest, and ours for a CPU."""
