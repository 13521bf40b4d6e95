"""The solved-class loop E2 (Appendix J): a code and an actor that both learn, from exact gradients."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from ._inputs import NONNEGATIVE, POSITIVE, PROBABILITY, floats, require, require_count
from .closed_forms import branch_losses
from .separators import RANGES
from .tied_runs import (
    Codes,
    Numbers,
    Outcome,
    PerRun,
    as_runs,
    floored_policy,
    gram,
    normalise,
    overlap_gradient,
    pair_matrix,
)

LOGIT_LIMIT = 60.0


class Setting(NamedTuple):
    """The arguments of `separator`, and the first s. They broadcast, with one run for each entry."""

    delta: Numbers
    start: Numbers
    floor: Numbers = 0.0
    entropy: Numbers = 0.0  # of s, which is the policy's unless there is a floor
    overlap_penalty: Numbers = 0.0
    replay_fraction: Numbers = 0.0
    replay_reference: Numbers = 0.5


class Schedule(NamedTuple):
    """The defaults are those of the paper's basin grid. Changing them compiles nothing."""

    steps: int = 8_000
    code_steps: int = 20  # kappa: for each step of the actor
    code_rate: float = 0.05
    actor_rate: float = 0.05


def closed_loop(code: Float[ArrayLike, "dim 3"], setting: Setting, schedule: Schedule) -> Outcome:
    """Every run of `setting`, from one first code. Final codes are given up to a rotation."""
    code = jnp.asarray(code)
    if code.ndim != 2 or code.shape[1] != 3:
        raise ValueError(f"code must have shape (dim, 3), one column per feature; got {code.shape}")
    require("the length of code's column", jnp.linalg.norm(code, axis=0), POSITIVE)
    for name in ("steps", "code_steps"):
        require_count(name, getattr(schedule, name), 0)
    for name in ("code_rate", "actor_rate"):
        require(name, getattr(schedule, name), NONNEGATIVE)
    runs, shape = as_runs(setting, RANGES | {"start": PROBABILITY}, code)
    return _simulate(code, runs, schedule).reshape(shape)


@jax.jit
def _simulate(first_code: Array, runs: Setting, schedule: Schedule) -> Outcome:
    delta, start, floor, entropy, penalty, replay, reference = map(jnp.asarray, runs)

    def step(_: Array, state: tuple[Codes, PerRun]) -> tuple[Codes, PerRun]:
        code, logit = state
        frequency = (1 - replay) * floored_policy(logit, floor) + replay * reference
        weights = pair_matrix(frequency + penalty, 1 + penalty, 1 - frequency + penalty)
        code = jax.lax.fori_loop(
            0,
            schedule.code_steps,
            lambda _, code: normalise(code - schedule.code_rate * overlap_gradient(code, weights)),
            code,
        )
        loss_s, loss_e = _branch_losses(code)
        logit += schedule.actor_rate * (delta - (loss_e - loss_s) - entropy * logit)
        return _upright(code), jnp.clip(logit, -LOGIT_LIMIT, LOGIT_LIMIT)

    code = normalise(first_code[..., None] * jnp.ones_like(start))
    logit = jnp.clip(jax.scipy.special.logit(start), -LOGIT_LIMIT, LOGIT_LIMIT)
    code, logit = jax.lax.fori_loop(0, schedule.steps, step, (code, logit))
    return Outcome.of(floored_policy(logit, floor), code, *_branch_losses(code))


def _upright(code: Codes) -> Codes:
    """A code in the plane, turned so that its third column is (1, 0). No overlap changes.

    What keeps features 1 and 2 from colliding exactly is then a small number, and not a small difference of
    large ones. Rounding would erase that, and the run could not leave the collision when it turns unstable.
    """
    if len(code) != 2:
        return code
    x, y = code[:, 2:]
    return jnp.stack([x * code[0] + y * code[1], x * code[1] - y * code[0]])


def _branch_losses(code: Codes) -> tuple[PerRun, PerRun]:
    g = gram(code) ** 2
    return branch_losses(g[0, 1], g[0, 2], g[1, 2])


def tipping_point(
    is_trapped: Callable[[Array], Bool[Array, "..."]],
    trapped: Numbers,
    free: Numbers,
    tolerance: float = 1e-3,
) -> Float[Array, "..."]:
    """Bisect for the value of some parameter at which runs stop being trapped, to within `tolerance` / 2.

    `trapped` and `free` are values on its two sides, in either order. They are not tried: if every run ends
    the same way, the result is the end of the interval beyond which the change would lie.
    """
    require("tolerance", tolerance, POSITIVE)
    trapped, free = floats(trapped, free)
    for _ in range(math.ceil(math.log2(max(float(jnp.abs(free - trapped).max()) / tolerance, 1)))):
        middle = (trapped + free) / 2
        stays = is_trapped(middle)
        trapped, free = jnp.where(stays, middle, trapped), jnp.where(stays, free, middle)
    return (trapped + free) / 2
