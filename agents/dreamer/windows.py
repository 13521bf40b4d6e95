"""Which windows of replay make up a batch: fresh ones from the online queue first, then uniform ones."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from scst_jax.agents.replay import Replay


class Windows(NamedTuple):
    """One batch's sampler. The first of a window's `length` rows is context, and the others bear losses."""

    replay: Replay
    written: Int[Array, ""]
    length: int
    size: int
    first: Int[Array, ""]
    """The batch's first window in the online queue."""
    online: Int[Array, ""]
    """How many it takes from there."""

    @classmethod
    def following(cls, replay: Replay, written: Array, served: Array, length: int, size: int) -> Self:
        """Each environment's rows join the queue in windows that do not overlap. `served` have left it."""
        envs, oldest = replay.shape[1], written - replay.kept(written)
        first = jnp.maximum(served, -(-oldest // length) * envs)  # Earlier ones are overwritten.
        return cls(replay, written, length, size, first, jnp.clip(written // length * envs - first, 0, size))

    @property
    def served(self) -> Int[Array, ""]:
        return self.first + self.online

    def _queued(self) -> tuple[Int[Array, " size"], Array]:
        capacity, envs = self.replay.shape
        places = jnp.arange(self.size, dtype=jnp.int32)
        window, env = jnp.divmod(self.first + places, envs)
        return window * self.length % capacity * envs + env, places < self.online

    def draw(self, key: PRNGKeyArray) -> Int[Array, " size"]:
        queued, fresh = self._queued()
        return jnp.where(fresh, queued, self.replay.draw(key, self.size, self.written, self.length))

    def shares(self, labels: Int[Array, " positions"], groups: int) -> Float[Array, " groups"]:
        """The exact probability of each label, for a loss-bearing step of the batch that `draw` gives."""
        capacity, envs = self.replay.shape
        kept = self.replay.kept(self.written)
        age = (jnp.arange(capacity, dtype=jnp.int32) - (self.written - kept)) % capacity
        covering = jnp.maximum(
            jnp.minimum(age - 1, kept - self.length) - jnp.maximum(age - self.length + 1, 0) + 1, 0
        )
        uniform = jnp.bincount(labels, jnp.repeat(covering, envs), length=groups).astype(jnp.float32)

        queued, fresh = self._queued()
        seen = Replay(labels.reshape(capacity, envs)).read(queued, self.length)[1:]
        online = jnp.bincount(
            seen.ravel(), jnp.broadcast_to(fresh, seen.shape).ravel().astype(jnp.int32), length=groups
        )
        rest = jnp.float32(self.size - self.online)
        return (jnp.float32(online) / (self.length - 1) + rest * uniform / uniform.sum()) / self.size
