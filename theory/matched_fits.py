"""Tied codes fitted to finite datasets that differ only in which features occur together (Appendix L)."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from ._inputs import einsum, matmul
from .losses import Code, tangent, unit_columns
from .observations import Observations


def matched_datasets(
    rng: np.random.Generator, pairs: Sequence[Int[np.ndarray, "*batch 2"]], dim: int, noise: float
) -> Observations:
    """A dataset for each array of active pairs, stacked on a new first axis.

    They share their channel noise. Each feature has one pool of values, which every dataset deals to that
    feature's occurrences in an order of its own.
    """
    counts = [np.bincount(each.ravel()) for each in pairs]
    if not all(np.array_equal(counts[0], other) for other in counts):
        raise ValueError(f"each feature must occur equally often in every dataset; the counts are {counts}")
    pools = [rng.standard_normal(count) for count in counts[0]]
    values = np.empty((len(pairs), pairs[0].size))
    for dealt, each in zip(values, pairs, strict=True):
        dealt[np.argsort(each.ravel(), kind="stable")] = np.concatenate([*map(rng.permutation, pools)])
    channel = noise * rng.standard_normal((*pairs[0].shape[:-1], dim))
    parts = np.stack(pairs), values.reshape(-1, *pairs[0].shape), np.stack([channel] * len(pairs))
    return Observations(*map(jnp.asarray, parts))


class Moments(NamedTuple):
    """All that the loss of a tied code with unit columns depends on in a batch.

    When i and j are active, the error on i is <v_i, v_j> z_j + <v_i, noise>. Each entry sums a term of its
    square over the observations, and is divided by their number.
    """

    power: Float[Array, "features features"]  # z_j^2, where the pair is {i, j}
    cross: Float[Array, "dim features features"]  # noise * z_j, likewise
    noise: Float[Array, "dim dim features"]  # noise noise^T, where i is active

    @classmethod
    def of(cls, batch: Observations, features: int) -> "Moments":
        own, partner = batch.pairs.ravel(), batch.pairs[:, ::-1].ravel()
        value, noise = batch.values[:, ::-1].ravel(), jnp.repeat(batch.noise, 2, axis=0)

        def mean(terms: Array, *index: Array) -> Array:
            sums = jnp.zeros((features,) * len(index) + terms.shape[1:], terms.dtype).at[index].add(terms)
            return jnp.moveaxis(sums, range(len(index)), range(-len(index), 0)) / len(batch.pairs)

        return cls(
            mean(value**2, own, partner),
            mean(noise * value[:, None], own, partner),
            mean(noise[:, None] * noise[:, :, None], own),
        )

    def loss(self, code: Code) -> Float[Array, ""]:
        """The batch's mean squared error on its active features."""
        outer = code[:, None] * code
        cross = einsum("dij,ej->dei", self.cross, code)
        return jnp.sum(outer * (matmul(outer, self.power) + 2 * cross + self.noise))


@functools.partial(jax.jit, static_argnames="adam")
def fit_each(
    starts: Float[ArrayLike, "starts dim features"],
    datasets: Observations,
    orders: Int[ArrayLike, "starts steps"],
    rates: Float[ArrayLike, " steps"],
    adam: bool = False,
) -> Float[Array, "datasets starts dim features"]:
    """Projected SGD or Adam on unit columns, from every start on every dataset.

    `datasets` has the axes (dataset, batch, row). Step t from start k uses the batch `orders[k, t]`.
    """
    starts, orders = jnp.asarray(starts), jnp.asarray(orders)
    optimizer = optax.scale_by_adam() if adam else optax.identity()

    def fit(batches: Moments, start: Code, order: Array) -> Code:
        def step(state: tuple[Code, optax.OptState], now: tuple[Array, Array]) -> tuple[tuple, None]:
            (code, memory), (index, rate) = state, now
            batch = jax.tree.map(lambda each: each[index], batches)
            move, memory = optimizer.update(tangent(code, jax.grad(batch.loss)(code)), memory)
            return (unit_columns(code - rate * move), memory), None

        first = unit_columns(start), optimizer.init(start)
        return jax.lax.scan(step, first, (order, jnp.asarray(rates, start.dtype)))[0][0]

    def fit_dataset(dataset: Observations) -> Array:
        batches = jax.vmap(lambda batch: Moments.of(batch, starts.shape[-1]))(dataset)
        return jax.lax.map(lambda run: fit(batches, *run), (starts, orders))

    return jax.lax.map(fit_dataset, datasets)
