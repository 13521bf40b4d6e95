"""The actor's drift as a function of p, and an exact split of it into monotone pieces.

With entropy the gap can change sign up to seven times, and a grid would miss roots near a fold. Rolle's
theorem misses none: between consecutive zeros of a derivative, a function has at most one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ._inputs import Lanes
from ._roots import bisect, derivative, implicit, in_blocks, newton
from .closed_forms import CentralPhase

Knots = Float[Array, "knots ..."]


def invert_order_parameter(phase: CentralPhase, delta: Lanes) -> Lanes:
    """The fitting frequency at which the order parameter is delta; some finite number if there is none."""

    def excess(w: Array) -> Array:
        return jnp.asarray(phase.value(w) - delta)

    # The curve is convex for w > 0, so Newton's method descends to the root from its tangent at zero.
    target = jnp.clip(delta, -1, 1)
    w = jnp.clip(target / phase.slope(0.0), -1 / 3, 1 / 3)
    for _ in range(4 if w.dtype == jnp.float32 else 5):
        w -= (phase.value(w) - target) / phase.slope(w)
    return phase.frequency(implicit(excess, w))


class PhaseLine(NamedTuple):
    """One setting of the task and its interventions in each lane. Sets of policies lie along axis 0."""

    delta: Lanes
    floor: Lanes
    entropy: Lanes
    phase: CentralPhase
    replay_fraction: Lanes
    replay_reference: Lanes

    @classmethod
    def of(
        cls, delta: Lanes, floor: Lanes, entropy: Lanes, penalty: Lanes, fraction: Lanes, reference: Lanes
    ) -> "PhaseLine":
        # Every knot is clipped to the floor, and so inherits the shape of the lanes from it.
        lanes = jnp.broadcast_arrays(floor, delta, entropy, penalty, fraction, reference)[0]
        return cls(delta, lanes, entropy, CentralPhase.of(penalty), fraction, reference)

    def state(self, p: Lanes) -> Array:
        return jnp.asarray((p - self.floor) / (1 - 2 * self.floor))

    def fitting_frequency(self, p: Lanes) -> Lanes:
        return (1 - self.replay_fraction) * p + self.replay_fraction * self.replay_reference

    def policy_fitted_at(self, frequency: Lanes) -> Array:
        """The feasible policy whose fitting frequency is nearest to `frequency`."""
        own_share = jnp.where(self.replay_fraction < 1, 1 - self.replay_fraction, 1)
        p = (frequency - self.replay_fraction * self.replay_reference) / own_share
        return jnp.where(p <= self.floor, self.floor, jnp.where(p < 1 - self.floor, p, 1 - self.floor))

    def central_policies(self) -> tuple[Array, Array]:
        """The first and last feasible policies at which no pair collides."""
        edge = self.phase.edge()
        return self.policy_fitted_at(self.phase.frequency(edge)), self.policy_fitted_at(
            self.phase.frequency(-edge)
        )

    def return_gap(self, p: Lanes) -> Array:
        return self.delta - self.phase.order_parameter(self.fitting_frequency(p))

    def bonus(self, p: Array) -> Array:
        """The slope of the entropy bonus, held finite within rounding of a pure policy."""
        least = jnp.finfo(p.dtype).eps / 16
        return self.entropy * jnp.log(jnp.maximum(1 - p, least) / jnp.maximum(p, least))

    def gap(self, p: Array) -> Array:
        """f of Proposition 17, with every intervention."""
        return self.return_gap(p) + self.bonus(p)

    def rise(self, p: Array) -> Array:
        """In the central phase, a function with the sign of the gap's slope (compare Equation 28).

        It is a parabola minus a bell curve in w, so its third derivative changes sign only at w = 0.
        """
        w = jnp.clip(self.phase.coordinate(self.fitting_frequency(p)), -0.5, 0.5)
        return self.parabola(p) - self.entropy / self.phase.slope(w)

    def parabola(self, p: Array) -> Array:
        return 2 * (1 - self.replay_fraction) / self.phase.width * p * (1 - p)

    def turning_points(self, exact: bool = False) -> tuple[Knots, Bool[Array, "knots ..."]]:
        """Four sorted policies that include the gap's extrema in the central phase, and which those are."""
        line = jax.lax.stop_gradient(self)
        low, high = line.central_policies()
        points = line.policy_fitted_at(0.5)[None]
        bits = jnp.finfo(low.dtype).nmant + 1
        # An error h in a zero of the gap's k-th derivative can only hide a dip of depth h^(k + 1).
        for function, steps in (
            (derivative(derivative(line.rise)), bits // 4),
            (derivative(line.rise), bits // 3),
            (line.rise, bits if exact else bits // 2),
        ):
            knots = jnp.concatenate([low[None], points, high[None]])
            negative = function(knots) < 0
            points = bisect(function, knots[:-1], knots[1:], negative[:-1], steps)
        found = negative[:-1] != negative[1:]
        return implicit(self.rise, points, found) if exact else points, found

    def knots(self) -> Knots:
        """Eight sorted policies, from one end to the other, between which the gap is monotone."""
        low, high = self.central_policies()
        return jax.lax.stop_gradient(
            jnp.stack([self.floor, low, *self.turning_points()[0], high, 1 - self.floor])
        )

    def signs(self, knots: Knots) -> Knots:
        """The sign of the gap. At a pure policy any entropy bonus is infinite."""
        pure = (self.entropy > 0) & ((knots == 0) | (knots == 1))
        return jnp.sign(jnp.where(pure, 0.5 - knots, self.gap(knots)))

    @staticmethod
    def crossings(signs: Knots) -> tuple[Array, Array]:
        """The pieces in which the gap rises through zero, and those in which it falls."""
        held = [signs[0]]
        for sign in signs[1:-1]:  # touching zero is not yet crossing it
            held.append(jnp.where(sign == 0, held[-1], sign))
        before = jnp.stack(held)
        return (before < 0) & (signs[1:] > 0), (before > 0) & (signs[1:] < 0)

    def root(self, low: Array, high: Array, rising: Array | bool, found: Array) -> Array:
        return implicit(self.gap, newton(jax.lax.stop_gradient(self).gap, low, high, rising, found), found)

    def first_rise(self, knots: Knots, above: Lanes = -1.0) -> tuple[Array, Array, Array]:
        """The first piece beyond `above` in which the gap rises through zero, and whether there is one."""
        rising = self.crossings(self.signs(knots))[0] & (knots[1:] > above)
        low, high = (jnp.min(jnp.where(rising, ends, 1), axis=0) for ends in (knots[:-1], knots[1:]))
        return low, high, rising.any(axis=0)

    def lowest_separator(self) -> tuple[Array, Array]:
        """The lowest policy at which the gap rises through zero, and whether there is one."""
        p, found = in_blocks(PhaseLine._find_lowest_separator, self)
        return implicit(self.gap, p, found), found

    def _find_lowest_separator(self) -> tuple[Array, Array]:
        # Weak entropy leaves the central phase in one rising piece (Proposition 17), and strong entropy in
        # one that falls. Either saves the search for turning points. The parabola in `rise` is least at an
        # end and greatest at 1/2; the bell is greatest at w = 0 and least at the phase's edge.
        ends = jnp.stack(self.central_policies())
        rises = jnp.all(self.parabola(ends) >= self.entropy / self.phase.slope(0.0), axis=0)
        falls = self.parabola(jnp.clip(0.5, *ends)) <= self.entropy / self.phase.slope(self.phase.edge())
        low, high, found = jax.lax.cond(
            jnp.all(rises | falls), lambda: self.first_rise(ends), lambda: self.first_rise(self.knots())
        )
        return newton(self.gap, low, high, True, found), found
