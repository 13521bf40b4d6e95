"""Normal noise for environments, at a fraction of what `vmap(jax.random.normal)` costs on a CPU."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray


def normal(key: PRNGKeyArray, size: int, wanted: Bool[ArrayLike, ""] = True) -> Float[Array, " size"]:
    """The values of `jax.random.normal(key, size)`, or zeros unless `wanted`.

    Under `vmap`, a batch that wants none draws none. And it is transformed as one long vector, since XLA's
    CPU backend does not vectorise over a short last axis.
    """

    @custom_vmap
    def draw(keys: PRNGKeyArray, wanted: Bool[Array, "*batch"]) -> Float[Array, "*batch size"]:
        def compute() -> Array:
            low = np.nextafter(np.float32(-1), np.float32(0))
            uniform = jax.vmap(lambda k: jax.random.uniform(k, (size,), jnp.float32, low, 1))(keys.ravel())
            return np.float32(math.sqrt(2)) * jax.lax.erf_inv(uniform.ravel())

        flat = jax.lax.cond(wanted.any(), compute, lambda: jnp.zeros(keys.size * size, jnp.float32))
        return jnp.where(wanted[..., None], flat.reshape(*keys.shape, size), 0)

    @draw.def_vmap
    def _(count: int, batched: list[bool], *arguments: Array) -> tuple[Array, bool]:
        pairs = zip(arguments, batched, strict=True)
        return draw(*(x if has else jnp.broadcast_to(x, (count, *x.shape)) for x, has in pairs)), True

    return draw(key, jnp.asarray(wanted))
