"""One replay buffer for transitions and for sequences."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree

from .minibatches import take


class Replay(NamedTuple):
    """A ring of rows, each of which holds one step of every environment.

    It keeps no cursor: callers pass how many rows have been `written`. That number is the same for all
    seeds, so under `vmap` a write stays a small copy in place. A position is `row * envs + env`.
    """

    rows: PyTree
    """Leaves of shape (capacity, envs, ...)."""
    lost: Int[ArrayLike, ""] = 0
    """Rows that had been overwritten before the ring was last enlarged."""

    @classmethod
    def empty(cls, row: PyTree, capacity: int) -> Self:
        """`row` gives the shapes, (envs, ...)."""
        return cls(jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), row), jnp.int32(0))

    @property
    def shape(self) -> tuple[int, int]:
        """The capacity in rows, and the number of environments."""
        return jax.tree.leaves(self.rows)[0].shape[:2]

    def kept(self, written: Int[Array, ""]) -> Int[Array, ""]:
        """How many of the latest rows are stored."""
        return jnp.minimum(written - self.lost, self.shape[0])

    def resized(self, capacity: int, written: Int[Array, ""]) -> Self:
        """The latest rows that fit, each where a ring of this capacity would have put it."""
        if capacity == self.shape[0]:
            return self
        steps = written - 1 - (written - 1 - jnp.arange(capacity, dtype=jnp.int32)) % capacity
        rows = jax.tree.map(lambda x: take(x, steps % len(x), 0), self.rows)
        return type(self)(rows, written - self.kept(written))

    def add(self, row: PyTree, written: Int[Array, ""]) -> Self:
        """Store the row that follows the first `written`, over the oldest once the ring is full."""

        def store(rows: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(rows, new, written % len(rows), 0)

        return self._replace(rows=jax.tree.map(store, self.rows, row))

    def draw(
        self, key: PRNGKeyArray, count: int, written: Int[Array, ""], length: int = 1
    ) -> Int[Array, " count"]:
        """Uniform starts of `length` steps in a row, none of which joins the newest row to the oldest."""
        capacity, envs = self.shape
        kept = self.kept(written)
        offsets = jax.random.randint(key, (count,), 0, (kept - length + 1) * envs, jnp.int32)
        return (offsets + (written - kept) % capacity * envs) % (capacity * envs)

    def read(self, starts: Int[Array, "*batch"], length: int = 1) -> PyTree:
        """The steps from each start on, with leaves of shape (length, *batch, ...)."""
        positions = self._positions(starts, length)
        return jax.tree.map(lambda x: take(x.reshape(-1, *x.shape[2:]), positions, 0), self.rows)

    def write(self, starts: Int[Array, "*batch"], steps: PyTree) -> Self:
        """Replace what `read` would give."""

        def store(rows: Array, new: Array) -> Array:
            places = jnp.divmod(self._positions(starts, len(new)), self.shape[1])
            return rows.at[places].set(new, mode="promise_in_bounds")

        return self._replace(rows=jax.tree.map(store, self.rows, steps))

    def _positions(self, starts: Int[Array, "*batch"], length: int) -> Int[Array, "length *batch"]:
        capacity, envs = self.shape
        steps = jnp.arange(length, dtype=jnp.int32).reshape(-1, *[1] * starts.ndim)
        return (starts + steps * envs) % (capacity * envs)
