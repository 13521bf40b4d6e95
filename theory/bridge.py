"""The sampled bridge (Appendix J.1): a tied code learns by SGD on its own policy's episodes.

An episode's loss is quadratic in its two feature values and its noise, so a batch acts only through their
second moments on each pair. All runs of a seed share their episodes, and differ in which of them take E. One
matrix product therefore gives every run its moments, and no run passes an episode through its code.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ._inputs import (
    BELOW_HALF,
    FINITE,
    NONNEGATIVE,
    PROBABILITY,
    Lanes,
    Range,
    lanewise,
    matmul,
    require,
    require_count,
    void_unless,
)
from ._roots import bisect
from .closed_forms import branch_losses
from .pair_episodes import Episodes
from .tied_runs import Codes, Numbers, Outcome, PerRun, as_runs, dot, floored_policy, normalise

Moments = Float[Array, "15 3 runs"]
"""For each of `_PRODUCTS` and each pair, its sum over that pair's episodes, divided by the batch's size."""
_PRODUCTS = tuple(itertools.combinations_with_replacement(range(5), 2))  # of two values and three noises
_ROWS, _COLUMNS = np.transpose(_PRODUCTS)
_EXCLUSIVE, _SHARED, _COUNT = slice(15), slice(15, 30), 30


class Setting(NamedTuple):
    """They broadcast, with one run for each entry."""

    delta: Numbers
    start: Numbers  # the first s, before the floor
    floor: Numbers = 0.0
    dim: Numbers = 2  # rows of the code in use; the others stay zero
    unit_columns: Numbers = True


class Schedule(NamedTuple):
    """The defaults are the paper's."""

    steps: int = 3_000
    warmup: int = 200  # further steps before those, with the actor frozen
    code_steps: int = 2
    batch_size: int = 256
    code_rate: float = 0.02
    actor_rate: float = 0.02
    averaging: float = 0.98  # of each branch's measured error
    noise: float = 0.1  # the channel's standard deviation


_RANGES = {
    "delta": FINITE,
    "start": PROBABILITY,
    "floor": BELOW_HALF,
    "dim": Range("1, 2 or 3", lambda dim: (dim == 1) | (dim == 2) | (dim == 3)),
    "unit_columns": Range("True or False", lambda flag: (flag == 0) | (flag == 1)),
}


def sampled_loop(key: PRNGKeyArray, setting: Setting, schedule: Schedule) -> Outcome:
    """Every run of `setting` for one seed. A run's result does not depend on which others accompany it."""
    for name, least in (("steps", 0), ("warmup", 0), ("code_steps", 0), ("batch_size", 1)):
        require_count(name, getattr(schedule, name), least)
    for name in ("code_rate", "actor_rate", "noise"):
        require(name, getattr(schedule, name), NONNEGATIVE)
    require("averaging", schedule.averaging, PROBABILITY)
    runs, shape = as_runs(setting, _RANGES)
    return _simulate(key, runs, schedule, schedule.code_steps, schedule.batch_size).reshape(shape)


def first_code(key: PRNGKeyArray) -> Float[Array, "3 3"]:
    """A seed's code before any rows are dropped or columns scaled."""
    return 0.5 * jax.random.normal(jax.random.fold_in(key, 0), (3, 3))


def step_episodes(key: PRNGKeyArray, step: Array | int, code_steps: int, batch_size: int) -> Episodes:
    """A seed's batches at one step: one for each SGD step, then one that measures the branches' errors."""
    return Episodes.draw(jax.random.fold_in(key, step + 1), (code_steps + 1, batch_size), channels=3)


@functools.partial(jax.jit, static_argnames=("code_steps", "size"))
def _simulate(key: PRNGKeyArray, runs: Setting, schedule: Schedule, code_steps: int, size: int) -> Outcome:
    delta, start, floor, dim, unit = map(jnp.asarray, runs)
    in_use = jnp.arange(3)[:, None, None] < dim

    def project(code: Codes) -> Codes:
        code = jnp.where(in_use, code, 0)
        return jnp.where(unit, normalise(code), code)

    def step(index: Array, state: tuple[Codes, PerRun, Array]) -> tuple[Codes, PerRun, Array]:
        code, logit, errors = state
        p, episodes = floored_policy(logit, floor), step_episodes(key, index, code_steps, size)
        terms = _terms(episodes, schedule.noise).astype(p.dtype)

        def descend(batch: Array, code: Codes) -> Codes:
            moments = _batch_moments(terms[:, batch], episodes.route[batch], p)
            return project(code - schedule.code_rate * _gradient(code, moments))

        code = jax.lax.fori_loop(0, code_steps, descend, code)
        measured, seen = _branch_errors(code, terms[:, -1], episodes.route[-1], p)
        errors = jnp.where(seen, schedule.averaging * errors + (1 - schedule.averaging) * measured, errors)
        rate = jnp.where(index < schedule.warmup, 0, schedule.actor_rate)
        return code, logit + rate * (delta - (errors[1] - errors[0])), errors

    code = project(first_code(key).astype(start.dtype)[..., None])
    state = (code, jax.scipy.special.logit(start), jnp.zeros((2, len(start)), start.dtype))
    code, logit, _ = jax.lax.fori_loop(0, schedule.warmup + schedule.steps, step, state)
    return Outcome.of(floored_policy(logit, floor), code, *_branch_losses(code, schedule.noise**2))


def _terms(episodes: Episodes, noise: float) -> Float[Array, "31 batches size"]:
    """Each episode's products, under `_EXCLUSIVE` or `_SHARED` by its pair, and a one to count it."""
    draws = jnp.concatenate([episodes.values, noise * episodes.noise])
    products = draws[_ROWS] * draws[_COLUMNS]
    return jnp.concatenate(
        [products * episodes.exclusive, products * ~episodes.exclusive, jnp.ones_like(draws[:1])]
    )


def _by_branch(terms: Float[Array, "terms size"], route: Array, p: PerRun) -> tuple[Array, Array]:
    """Each run's sums of `terms` over its episodes on S, and over those on E."""
    on_e = matmul(terms, (route[:, None] < p).astype(terms.dtype))
    return terms.sum(axis=1, keepdims=True) - on_e, on_e


def _batch_moments(terms: Float[Array, "31 size"], route: Array, p: PerRun) -> Moments:
    on_s, on_e = _by_branch(terms[_EXCLUSIVE], route, p)
    shared = terms[_SHARED].sum(axis=1, keepdims=True)
    return jnp.stack(jnp.broadcast_arrays(on_e, on_s, shared), axis=1) / len(route)


def _branch_errors(
    code: Codes, terms: Float[Array, "31 size"], route: Array, p: PerRun
) -> tuple[Array, Array]:
    """The batch's mean loss on S and on E, and whether each branch occurred."""
    sums, form = jnp.stack(_by_branch(terms, route, p), axis=1), _quadratic_form(code)
    totals = dot(form[:, 1::-1], sums[_EXCLUSIVE]) + dot(form[:, 2:], sums[_SHARED])
    return totals / jnp.maximum(sums[_COUNT], 1), sums[_COUNT] > 0


def _residuals(code: Codes) -> tuple[list[Array], list[Array]]:
    """For each pair, the errors of its two features, as coefficients of the two values and the noise."""
    partner = jnp.roll(code, -1, axis=1)
    cross = dot(code, partner)
    return [dot(code, code) - 1, cross, *code], [cross, dot(partner, partner) - 1, *partner]


def _quadratic_form(code: Codes) -> Moments:
    """The coefficient of each moment in the loss."""
    first, second = _residuals(code)
    return jnp.stack([(first[a] * first[b] + second[a] * second[b]) * (1 + (a != b)) for a, b in _PRODUCTS])


def _gradient(code: Codes, moments: Moments) -> Codes:
    def times_moments(residual: list[Array]) -> list[Array]:
        rows = ([moments[_PRODUCTS.index((min(a, b), max(a, b)))] for b in range(5)] for a in range(5))
        return [jnp.asarray(sum(m * r for m, r in zip(row, residual, strict=True))) for row in rows]

    first, second = map(times_moments, _residuals(code))
    partner, cross = jnp.roll(code, -1, axis=1), first[1] + second[0]
    as_first = 2 * first[0] * code + cross * partner + jnp.stack(first[2:])
    as_second = 2 * second[1] * partner + cross * code + jnp.stack(second[2:])
    return 2 * (as_first + jnp.roll(as_second, 1, axis=1))


def _branch_losses(code: Codes, noise_variance: Lanes) -> tuple[PerRun, PerRun]:
    """D_S and D_E, for columns of any length (Appendix C.1)."""
    partner, lengths = jnp.roll(code, -1, axis=1), dot(code, code)
    alone = (lengths - 1) ** 2 + noise_variance * lengths
    pairs = (alone + jnp.roll(alone, -1, axis=0)) / 2 + dot(code, partner) ** 2
    return branch_losses(pairs[0], pairs[2], pairs[1])


@lanewise(p=PROBABILITY, noise_variance=NONNEGATIVE)
def free_order_parameter(p: Lanes, noise_variance: Lanes) -> Float[Array, "..."]:
    """D_E - D_S at the best tied code in the plane whose columns have any length.

    It is the best end of eight descents, with no certificate or derivative; NaN if that has not settled.
    """
    p, variance = (x[None] for x in jnp.broadcast_arrays(*jax.lax.stop_gradient((p, noise_variance))))

    def loss(code: Array) -> Array:
        loss_s, loss_e = _branch_losses(code, variance)
        return (1 - p) * loss_s + p * loss_e

    slope = jax.grad(lambda code: loss(code).sum())
    starts = normalise(jax.random.normal(jax.random.key(0), (2, 3, 8) + (1,) * (p.ndim - 1), p.dtype))
    code = jax.lax.fori_loop(0, 3_000, lambda _, code: code - 0.1 * slope(code), starts * jnp.ones_like(p))
    best = jnp.take_along_axis(code, jnp.argmin(loss(code), axis=0)[None, None, None], axis=2)
    loss_s, loss_e = _branch_losses(best, variance)
    return void_unless(jnp.abs(slope(best)).max(axis=(0, 1, 2)) < 1e-4, (loss_e - loss_s)[0])


@lanewise(delta=FINITE, floor=BELOW_HALF, noise_variance=NONNEGATIVE)
def free_separator(delta: Lanes, floor: Lanes, noise_variance: Lanes) -> Float[Array, "..."]:
    """Like `separator`, for that class of codes and to 2e-5: where the gap changes sign, or NaN."""

    def gap(s: Array) -> Array:
        return delta - free_order_parameter(floor + (1 - 2 * floor) * s, noise_variance)

    zero = jnp.zeros_like(delta + floor + noise_variance)
    root = bisect(gap, zero, zero + 1, True, 15)
    around = gap(jnp.clip(jnp.stack([root - 1e-3, root + 1e-3]), 0, 1))
    return void_unless((around[0] < 0) & (around[1] > 0), jax.lax.stop_gradient(root))
