"""A tied code and a two-action policy that both learn from fresh samples (Appendix L).

Each action draws uniformly from its `supports`, which lists its pairs. Runs that go in one call share their
random numbers, so a batch is drawn once for both branches, and each run's policy picks its rows from it.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ._inputs import matmul
from .laws import Laws
from .losses import tangent, unit_columns
from .matched_fits import Moments
from .observations import Observations, observe
from .tied_runs import PerRun, floored_policy

Supports = Int[ArrayLike, "2 pairs 2"]
Codes = Float[Array, "runs dim features"]
Choices = Int[Array, "2 rows"]
"""For each branch and row, a position in that branch's support."""
Routes = Float[Array, " rows"]
"""Uniform numbers: a policy takes E in the rows where this is below its p."""
Seen = Bool[Array, "runs 2 rows"]


class Design(NamedTuple):
    """How a batch is sampled."""

    draws: int
    stratified: bool = False  # a draw yields one observation of each of its branch's pairs, not a random one
    forced: bool = False  # each branch gets all the draws, whatever the policy

    def choices(self, key: PRNGKeyArray, pairs: int) -> Choices:
        if self.stratified:
            return jnp.tile(jnp.arange(pairs), (2, self.draws))
        # `randint` would spend two random words on each; this is uniform to within pairs / 2^32.
        words = jax.random.bits(key, (1 + self.forced, self.draws), jnp.uint32)
        return jnp.broadcast_to((words % pairs).astype(int), (2, self.draws))

    def routes(self, key: PRNGKeyArray, pairs: int) -> Routes:
        return jnp.repeat(jax.random.uniform(key, (self.draws,)), pairs if self.stratified else 1)

    def seen(self, routes: Routes, policy: PerRun) -> Seen:
        if self.forced:
            return jnp.ones((len(policy), 2, len(routes)), bool)
        return (routes < policy[:, None])[:, None] == np.array([[False], [True]])


class Schedule(NamedTuple):
    training: Design
    rewards: Design
    steps: int
    record_every: int
    code_rate: float
    actor_rate: float
    averaging: float  # of each branch's measured loss, which starts at its first measurement
    logit_limit: float
    floor: float


class Path(NamedTuple):
    """The runs at the start, and after every `record_every` steps."""

    policy: Float[Array, "records runs"]  # the probability of E
    code: Float[Array, "records runs dim features"]


def supports_of(laws: Laws) -> Int[np.ndarray, "2 pairs 2"]:
    """The pairs of two uniform laws, such as those of `partition_task`."""
    if len(laws) != 2 or not np.allclose(laws[laws > 0], laws.max()):
        raise ValueError("laws must be two laws in which all pairs that occur have the same probability")
    return np.stack([np.argwhere(np.triu(law) > 0) for law in laws])


def _chosen(table: Array, choices: Choices) -> Array:
    return table[np.arange(2)[:, None], choices]


@functools.partial(jax.jit, static_argnames="design")
def forced_losses(
    key: PRNGKeyArray, codes: Codes, supports: Supports, noise: ArrayLike, design: Design
) -> Float[Array, "runs 2"]:
    """D_S and D_E of codes with unit columns, as means over one fresh batch of each branch."""
    (pair_key, value_key), (_, dim, features) = jax.random.split(key), codes.shape
    supports = jnp.asarray(supports)
    pairs = _chosen(supports, design._replace(forced=True).choices(pair_key, supports.shape[1]))
    moments = jax.vmap(lambda batch: Moments.of(batch, features))(observe(value_key, pairs, dim, noise))
    return jax.vmap(lambda code: jax.vmap(Moments.loss, (0, None))(moments, code))(codes)


def batch_gradient(codes: Codes, batch: Observations, seen: Seen) -> Codes:
    """The gradient of each run's mean loss on the rows that it sees, up to a multiple of each column.

    `batch` has the axes (branch, row). Looking columns up, and adding to them, are both done by a product
    with one-hot vectors, which is several times faster than a gather and a scatter.
    """
    (runs, dim, features), rows = codes.shape, seen.shape[-1]
    pairs, values, noise = (
        jnp.broadcast_to(part, (2, rows, part.shape[-1])).reshape(2 * rows, -1).T for part in batch
    )
    seen, table = seen.reshape(runs, -1), codes.swapaxes(0, 1).reshape(-1, features)

    def look_up(index: Array) -> Array:
        hot = jax.nn.one_hot(index, features, dtype=codes.dtype, axis=0)
        return matmul(table, hot).reshape(dim, runs, -1)

    def add_up(index: Array, terms: Array) -> Array:
        hot = jax.nn.one_hot(index, features, dtype=codes.dtype)
        return matmul(terms.reshape(dim * runs, -1), hot).reshape(dim, runs, features)

    first, second, noise = look_up(pairs[0]), look_up(pairs[1]), noise[:, None]
    # As reductions, these are computed once. Written out, they would be again for each dimension below.
    overlap = jnp.sum(first * second, axis=0)
    on_first = jnp.where(seen, overlap * values[1] + jnp.sum(first * noise, axis=0), 0)
    on_second = jnp.where(seen, overlap * values[0] + jnp.sum(second * noise, axis=0), 0)
    shared = on_first * values[1] + on_second * values[0]
    total = add_up(pairs[0], shared * second + on_first * noise)
    total += add_up(pairs[1], shared * first + on_second * noise)
    return 2 / rows * total.swapaxes(0, 1)


def sampled_losses(
    codes: Codes, supports: Array, choices: Choices, normals: Float[Array, "2 2 rows"], noise: ArrayLike
) -> Float[Array, "runs 2 rows"]:
    """The loss of a fresh observation of each chosen pair, with its exact distribution.

    If the pair's columns have inner product c, its two errors are Gaussian with variance c^2 + noise^2 and
    covariance c noise^2. So two standard normals are enough, whatever the dimension.
    """
    first, second = jnp.moveaxis(_chosen(supports, choices), -1, 0)
    overlap = matmul(codes.mT, codes)[:, first, second]
    along, across = normals**2
    return (overlap**2 + noise**2) * (along + across) + overlap * noise**2 * (along - across)


class _Runs(NamedTuple):
    codes: Codes
    logit: PerRun
    estimates: Float[Array, "runs 2"]  # NaN until the branch has been seen


class _Draws(NamedTuple):
    """One step's random numbers."""

    batch: Observations
    routes: Routes
    reward_choices: Choices
    reward_routes: Routes
    reward_normals: Float[Array, "2 2 rows"]


@functools.partial(jax.jit, static_argnames="schedule")
def continue_learning(
    key: PRNGKeyArray,
    codes: Codes,
    starts: Float[ArrayLike, " runs"],
    supports: Supports,
    delta: ArrayLike,
    noise: ArrayLike,
    schedule: Schedule,
) -> Path:
    """From codes with unit columns and the policies `starts`, alternate steps of the code and the actor."""
    if schedule.steps % schedule.record_every:
        raise ValueError(f"record_every is {schedule.record_every}, but must divide steps, {schedule.steps}")
    if schedule.training.forced:
        raise ValueError("schedule.training is forced, but the code must learn from the policy's own draws")
    pairs, training, rewards = jnp.asarray(supports), schedule.training, schedule.rewards

    def draw(key: PRNGKeyArray) -> _Draws:
        keys, count = jax.random.split(key, 6), pairs.shape[1]
        active, choices = _chosen(pairs, training.choices(keys[0], count)), rewards.choices(keys[1], count)
        # A run sees each row on one branch only, so the branches can share their values.
        batch = observe(keys[2], active[:1], codes.shape[1], noise)._replace(pairs=active)
        normals = jax.random.normal(keys[3], (2, *choices.shape), codes.dtype)
        return _Draws(
            batch, training.routes(keys[4], count), choices, rewards.routes(keys[5], count), normals
        )

    def step(runs: _Runs, now: _Draws) -> tuple[_Runs, None]:
        policy = floored_policy(runs.logit, schedule.floor)
        gradient = batch_gradient(runs.codes, now.batch, training.seen(now.routes, policy))
        moved = unit_columns(runs.codes - schedule.code_rate * tangent(runs.codes, gradient))

        losses = sampled_losses(moved, pairs, now.reward_choices, now.reward_normals, noise)
        seen = rewards.seen(now.reward_routes, policy)
        counts = seen.sum(axis=-1)
        measured = jnp.sum(losses, axis=-1, where=seen) / jnp.maximum(counts, 1)
        averaged = schedule.averaging * runs.estimates + (1 - schedule.averaging) * measured
        estimates = jnp.where(counts > 0, jnp.where(jnp.isnan(averaged), measured, averaged), runs.estimates)
        logit = runs.logit + schedule.actor_rate * jnp.nan_to_num(delta - estimates[:, 1] + estimates[:, 0])
        return _Runs(moved, jnp.clip(logit, -schedule.logit_limit, schedule.logit_limit), estimates), None

    def stretch(runs: _Runs, keys: PRNGKeyArray) -> tuple[_Runs, _Runs]:
        # Drawn inside the step, a normal would be computed again for each run and dimension that uses it.
        return jax.lax.scan(step, runs, jax.vmap(draw)(keys))[0], runs

    above_floor = (jnp.asarray(starts, codes.dtype) - schedule.floor) / (1 - 2 * schedule.floor)
    unseen = jnp.full((len(codes), 2), jnp.nan, codes.dtype)
    first = _Runs(codes, jax.scipy.special.logit(above_floor), unseen)
    keys = jax.random.split(key, schedule.steps).reshape(-1, schedule.record_every)
    last, earlier = jax.lax.scan(stretch, first, keys)
    path = jax.tree.map(lambda before, end: jnp.concatenate([before, end[None]]), earlier, last)
    return Path(floored_policy(path.logit, schedule.floor), path.codes)
