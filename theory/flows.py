"""Policy and code learning together, as ODEs that can be differentiated in reverse mode.

`start` is the actor's state s at `times[0]`. `interventions` may be a function of time; list the times at
which it jumps in `jumps`, so that the solver cannot step over them. A failed solve is NaN throughout.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ._inputs import (
    FINITE,
    NONNEGATIVE,
    PROBABILITY,
    PerAction,
    Range,
    as_pytree,
    concrete,
    floats,
    matmul,
    require,
    require_count,
    require_policy,
    require_shape,
    void_unless,
)
from .actors import Actor, Interventions, check_actor, contained, logit_velocity
from .models import Model, Response

Schedule = Interventions | Callable[[Array], Interventions]
# (params, s, interventions) -> each action's loss, and the velocity of params
Learner = Callable[[Array, PerAction, Interventions], tuple[PerAction, Array]]

_NONE = Interventions()
_NO_PENALTY = Range("0 unless the Model has an overlap to penalise", lambda penalty: penalty == 0)


class Trajectory(NamedTuple):
    """A flow at each of its `times`. Unless it was `solved`, every number is NaN."""

    policy: Float[Array, "times actions"]  # floor included
    returns: Float[Array, "times actions"]  # q, without any bonus or penalty
    params: Float[Array, "times ..."]  # empty under exact adaptation
    solved: Bool[Array, ""]


class Linearisation(NamedTuple):
    """A sink has only stable directions. Each symmetry of the parameters adds a neutral one."""

    eigenvalues: Array  # complex, by increasing real part
    stable: Int[Array, ""]
    unstable: Int[Array, ""]
    neutral: Int[Array, ""]
    at_rest: Bool[Array, ""]  # the counts classify the point only if it is an equilibrium


def exact_flow(
    response: Response,
    base_rewards: Float[ArrayLike, " actions"],
    start: Float[ArrayLike, " actions"],
    times: Float[ArrayLike, " times"],
    interventions: Schedule = _NONE,
    *,
    actor: Actor = "replicator",
    jumps: Float[ArrayLike, " jumps"] | None = None,
    max_steps: int = 4096,
) -> Trajectory:
    """The policy's path when the code is optimal at every instant (Equation 22, Theorem 22)."""
    learner = jax.tree_util.Partial(_respond, as_pytree(response))
    no_params = np.zeros(0, int)  # an integer array has no say in the precision
    return _flow(learner, base_rewards, no_params, start, times, interventions, actor, jumps, max_steps)


def finite_rate_flow(
    model: Model,
    base_rewards: Float[ArrayLike, " actions"],
    params: Float[ArrayLike, "..."],
    start: Float[ArrayLike, " actions"],
    times: Float[ArrayLike, " times"],
    interventions: Schedule = _NONE,
    *,
    rate: ArrayLike = 1.0,
    actor: Actor = "replicator",
    jumps: Float[ArrayLike, " jumps"] | None = None,
    max_steps: int = 4096,
) -> Trajectory:
    """The joint path when `params` descend the fitting loss at `rate` (kappa of Equation 25)."""
    learner = _gradient_learner(model, rate, interventions)
    return _flow(learner, base_rewards, params, start, times, interventions, actor, jumps, max_steps)


def linearise(
    model: Model,
    base_rewards: Float[ArrayLike, " actions"],
    params: Float[ArrayLike, "..."],
    s: Float[ArrayLike, " actions"],
    interventions: Interventions = _NONE,
    *,
    rate: ArrayLike = 1.0,
    actor: Actor = "replicator",
) -> Linearisation:
    """Classify a point of `finite_rate_flow` by its Jacobian (Propositions 15 and 25)."""
    _check_point(base_rewards, params, "s", s, actor, interventions)
    learner = _gradient_learner(model, rate, interventions)
    return _linearise(learner, *floats(base_rewards, params, s), interventions, actor)


def _respond(response: Response, params: Array, s: PerAction, now: Interventions) -> tuple[PerAction, Array]:
    return response(now.fitting_weights(s), now.overlap_penalty), params


def _gradient_learner(model: Model, rate: ArrayLike, schedule: Schedule) -> Learner:
    if not isinstance(model, Model):
        raise ValueError(f"model must be a Model, such as Model(losses) or tied_model(laws); got {model!r}")
    require("rate", rate, NONNEGATIVE)
    if model.overlap is None and isinstance(schedule, Interventions):
        require("overlap_penalty", schedule.overlap_penalty, _NO_PENALTY)
    return jax.tree_util.Partial(_descend, Model(*map(as_pytree, model)), rate)


def _descend(
    model: Model, rate: Array, params: Array, s: PerAction, now: Interventions
) -> tuple[PerAction, Array]:
    def fitting_loss(params: Array) -> tuple[Array, PerAction]:
        losses = model.losses(params)
        _check_losses(losses, s)
        overlap = 0 if model.overlap is None else model.overlap(params)
        return matmul(now.fitting_weights(s), losses) + now.overlap_penalty * overlap, losses

    gradient, losses = jax.grad(fitting_loss, has_aux=True)(params)
    if model.preconditioner is not None:
        gradient = matmul(model.preconditioner(now.policy(s), params), gradient.ravel()).reshape(params.shape)
    valid = (rate >= 0) & (model.overlap is not None or _NO_PENALTY.contains(now.overlap_penalty))
    return losses, jnp.where(valid, -rate * gradient, jnp.nan)


def _check_losses(losses: Array, s: PerAction) -> None:
    require_shape("the model's losses", losses, s.shape, "one per base reward")


def _check_point(base_rewards: Any, params: Any, name: str, s: Any, actor: str, now: Interventions) -> None:
    actions = jnp.asarray(base_rewards).size
    require_count("the number of base rewards", actions, 2)
    require_shape("base_rewards", base_rewards, (actions,), "one per action")
    require("base_rewards", base_rewards, FINITE)
    require("params", params, FINITE)
    require_policy(name, s, actions)
    check_actor(actor, now, actions)


def _flow(
    learner: Learner,
    base_rewards: ArrayLike,
    params: ArrayLike,
    start: ArrayLike,
    times: ArrayLike,
    schedule: Schedule,
    actor: Actor,
    jumps: ArrayLike | None,
    max_steps: int,
) -> Trajectory:
    rewards, params, s = floats(base_rewards, params, start)
    require("times", times, FINITE)
    known = concrete(times)
    if (
        jnp.asarray(times).ndim != 1
        or jnp.asarray(times).size < 2
        or (known is not None and (np.diff(known) <= 0).any())
    ):
        raise ValueError(f"times must be at least two increasing numbers, got {times}")
    times = jnp.asarray(times, s.dtype)
    _check_point(base_rewards, params, "start", start, actor, _at(schedule, times[0]))
    require_count("max_steps", max_steps, 1)
    jumps = None if jumps is None else jnp.asarray(jumps, s.dtype).ravel()
    return _solve(learner, rewards, params, s, times, as_pytree(schedule), jumps, actor, max_steps)


def _at(schedule: Schedule, time: Array) -> Interventions:
    return schedule(time) if callable(schedule) else schedule


@functools.partial(jax.jit, static_argnames=("actor", "max_steps"))
@jax.default_matmul_precision("highest")
def _solve(
    learner: Learner,
    rewards: PerAction,
    params: Array,
    start: PerAction,
    times: Array,
    schedule: Schedule,
    jumps: Array | None,
    actor: Actor,
    max_steps: int,
) -> Trajectory:
    import diffrax  # slow to import, and only needed here

    valid = PROBABILITY.contains(start).all() & (jnp.abs(start.sum() - 1) < 1e-5)
    valid &= FINITE.contains(rewards).all() & FINITE.contains(params).all()
    start, rewards, params = (jnp.where(valid, value, 1) for value in (start, rewards, params))
    # Integrating the logits keeps s on the simplex, and an action that starts at zero stays there.
    present = start > 0
    logits = jnp.log(jnp.where(present, start, 1))

    def observe(time: Array, state: tuple[Array, Array]) -> tuple[Trajectory, tuple[Array, Array]]:
        s = jax.nn.softmax(state[0], where=present)
        now, allowed = contained(_at(schedule, time), s)
        losses, drift = learner(state[1], s, now)
        _check_losses(losses, s)
        finite = jnp.isfinite(losses).all() & jnp.isfinite(drift).all()
        losses, drift = (jnp.where(finite, value, 0).astype(s.dtype) for value in (losses, drift))
        velocity = logit_velocity(actor, s, rewards - losses, now)
        return Trajectory(now.policy(s), rewards - losses, state[1], allowed & finite), (velocity, drift)

    def field(time: Any, state: tuple[Array, Array, Array], _: None) -> tuple[Array, Array, Array]:
        # A fault is counted in the state. As a NaN it would reach the gradients of other lanes.
        point, velocity = observe(time, state[:2])
        return *velocity, 1 - point.solved.astype(start.dtype)

    tolerance = 1e-6 if start.dtype == jnp.float32 else 1e-10
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        times[0],
        times[-1],
        1e-2,  # a first try; asking diffrax for one would compile the field twice more
        (logits, params, jnp.zeros((), start.dtype)),
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.ClipStepSizeController(
            diffrax.PIDController(rtol=tolerance, atol=tolerance), jump_ts=jumps
        ),
        max_steps=max_steps,
        throw=False,
    )
    valid &= solution.result == diffrax.RESULTS.successful
    valid &= solution.ys[2][-1] == 0
    states = jnp.where(valid, solution.ys[0], logits), jnp.where(valid, solution.ys[1], params)
    path = jax.vmap(observe)(times, states)[0]
    valid &= path.solved.all()
    return void_unless(valid, path._replace(solved=valid))


@functools.partial(jax.jit, static_argnames="actor")
@jax.default_matmul_precision("highest")
def _linearise(
    learner: Learner, rewards: PerAction, params: Array, s: PerAction, now: Interventions, actor: Actor
) -> Linearisation:
    now, valid = contained(now, s)

    def field(point: Array) -> Array:
        # The last probability is fixed by the others.
        s = jnp.append(point[params.size :], 1 - point[params.size :].sum())
        losses, drift = learner(point[: params.size].reshape(params.shape), s, now)
        velocity = logit_velocity(actor, s, rewards - losses, now)
        return jnp.concatenate([drift.ravel(), (s * (velocity - matmul(s, velocity)))[:-1]])

    point = jnp.concatenate([params.ravel(), s[:-1]])
    eigenvalues = void_unless(valid, jnp.sort(jnp.linalg.eigvals(jax.jacfwd(field)(point))))
    small = jnp.finfo(s.dtype).eps ** 0.7 * jnp.maximum(jnp.abs(eigenvalues).max(), 1)
    real = eigenvalues.real
    at_rest = jnp.abs(field(point)).max() <= small
    return Linearisation(
        eigenvalues, jnp.sum(real < -small), jnp.sum(real > small), jnp.sum(abs(real) <= small), at_rest
    )
