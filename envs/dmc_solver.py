"""MuJoCo's constraint problem ("Computation" in its manual), solved by Newton's method.

The problem is strictly convex, so this finds the solution that MuJoCo does. MJX's own solver runs all 50
iterations of each line search under `vmap`, and calls LAPACK, which keeps it out of a single CPU kernel.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

MOST_ITERATIONS = 30
TOLERANCE_IN_ULPS = 500
"""How nearly the forces on each joint must balance before the last Newton step."""

Joints = Float[Array, " joints"]
Rows = Float[Array, " rows"]
Scalar = Float[Array, ""]


class Problem(NamedTuple):
    """Find the acceleration a with `mass @ a == smooth_force + jacobian @ forces(residual(a))`.

    Plain rows come first: dry friction, joint limits and edges of friction pyramids. Each elliptic cone
    then has three rows, its normal and two tangents.
    """

    mass: Float[Array, "joints joints"]
    smooth_force: Joints
    jacobian: Float[Array, "joints rows"]
    reference: Rows
    """The acceleration that each constraint asks for: MuJoCo's `efc_aref`."""
    weight: Rows
    """MuJoCo's `efc_D`."""
    friction_loss: Float[Array, " plain_rows"]
    """The limit of a dry friction's force. A row with 0 here only pushes, without limit."""
    cone_friction: Float[Array, "cones 2"]

    def along_rows(self, acceleration: Joints) -> Rows:
        return functools.reduce(jnp.add, map(jnp.multiply, acceleration, self.jacobian))

    def residual(self, acceleration: Joints) -> Rows:
        return self.along_rows(acceleration) - self.reference

    def forces(self, residual: Rows) -> Rows:
        """A spring's force on each row, projected onto what the constraint can exert."""
        plain = len(self.friction_loss)
        spring = -self.weight[:plain] * residual[:plain]
        low, high = -self.friction_loss, jnp.where(self.friction_loss > 0, self.friction_loss, jnp.inf)
        clipped = jnp.where(spring <= low, low, jnp.where(spring >= high, high, spring))
        if not len(self.cone_friction):
            return clipped
        residual, weight = residual[plain:].reshape(-1, 3), self.weight[plain:].reshape(-1, 3)
        return jnp.concatenate([clipped, jax.vmap(_cone)(residual, weight, self.cone_friction).ravel()])


def _cone(
    residual: Float[Array, " 3"], weight: Float[Array, " 3"], friction: Float[Array, " 2"]
) -> Float[Array, " 3"]:
    """The force of an elliptic contact that is parting, sticking or sliding, at an `impratio` of 1."""
    mu = friction[0]
    normal, tangent = mu * residual[0], friction * residual[1:]
    slip = jnp.sqrt(jnp.sum(tangent**2))
    push = weight[0] * (mu * slip - normal) / (mu * (1 + mu**2))
    sliding = jnp.append(push, -push * friction * tangent / slip)
    return jnp.where(normal >= mu * slip, 0, jnp.where(mu * normal + slip <= 0, -weight * residual, sliding))


def solve(problem: Problem, start: Joints) -> Joints:
    """The constrained acceleration."""
    tolerance = TOLERANCE_IN_ULPS * jnp.finfo(start.dtype).eps

    def iterate(carry: tuple[Joints, Array, Array]) -> tuple[Joints, Array, Array]:
        acceleration, _, count = carry
        residual = problem.residual(acceleration)
        forces, change = jax.linearize(problem.forces, residual)
        inertial = problem.mass * acceleration
        gradient = inertial.sum(1) - problem.smooth_force - _inner(problem.jacobian, forces)
        scale = 1 + jnp.abs(inertial).sum(1) + _inner(jnp.abs(problem.jacobian), jnp.abs(forces))
        unsolved = (jnp.abs(gradient) > tolerance * scale).any()
        hessian = problem.mass - _inner(problem.jacobian[:, None], jax.vmap(change)(problem.jacobian))
        direction = -_solve_definite(hessian, gradient)
        length = _line_search(problem, residual, forces, direction, (direction * gradient).sum(), unsolved)
        return acceleration + length * direction, unsolved & (count < MOST_ITERATIONS), count + 1

    return jax.lax.while_loop(lambda carry: carry[1], iterate, (start, jnp.bool(True), jnp.int32(1)))[0]


class _Search(NamedTuple):
    length: Scalar
    proposal: Scalar
    low: Scalar
    high: Scalar
    open: Bool[Array, ""]
    attempts: Int[Array, ""]


def _line_search(
    problem: Problem, residual: Rows, forces: Rows, direction: Joints, slope: Scalar, needed: Bool[Array, ""]
) -> Scalar:
    """The step length at which the cost's slope is within 1% of 0, by Newton's method inside a bracket."""
    rate = problem.along_rows(direction)
    inertia = (direction[:, None] * problem.mass * direction).sum()

    def refine(search: _Search) -> _Search:
        length = search.proposal
        moved, change = jax.jvp(problem.forces, (residual + length * rate,), (rate,))
        here = slope + length * inertia - _inner(rate, moved - forces)
        low, high = jnp.where(here < 0, length, search.low), jnp.where(here < 0, search.high, length)
        newton = length - here / (inertia - _inner(rate, change))
        proposal = jnp.where((low <= newton) & (newton < high), newton, (low + high) / 2)
        is_open = (jnp.abs(here) > -0.01 * slope) & (search.attempts < MOST_ITERATIONS)
        return _Search(length, proposal, low, high, is_open, search.attempts + 1)

    one = jnp.ones_like(slope)
    first = _Search(one, one, 0 * one, jnp.inf * one, needed, jnp.int32(1))
    return jax.lax.while_loop(lambda search: search.open, refine, first).length


def _inner(a: Float[Array, "... rows"], b: Float[Array, "... rows"]) -> Float[Array, "..."]:
    """Inner products, summed in SIMD-wide pieces.

    XLA runs a plain sum one entry at a time, or hands it to a library that a single kernel cannot call.
    """
    rows = a.shape[-1]
    width = math.gcd(rows, 8)
    pieces = (a[..., i : i + width] * b[..., i : i + width] for i in range(0, rows, width))
    return functools.reduce(jnp.add, pieces).sum(-1)


def _solve_definite(matrix: Float[Array, "n n"], vector: Float[Array, " n"]) -> Float[Array, " n"]:
    """Gauss-Jordan elimination, for which a positive definite matrix needs no pivoting."""
    rows = jnp.column_stack([matrix, vector])
    for i in range(len(vector)):
        pivot = rows[i] / rows[i, i]
        rows = jnp.where((jnp.arange(len(vector)) == i)[:, None], pivot, rows - rows[:, i, None] * pivot)
    return rows[:, -1]
