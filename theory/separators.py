"""Basins of the three-feature task under exact adaptation, with any mix of interventions (Appendix E).

The actor's state is s in [0, 1] and it takes E with probability p = floor + (1 - 2 floor) s. The code is
fitted at (1 - replay_fraction) p + replay_fraction * replay_reference, with `overlap_penalty` on the sum
of overlaps. s rises where the return gap, entropy bonus included, is positive. Arguments broadcast.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ._inputs import BELOW_HALF, FINITE, NONNEGATIVE, PROBABILITY, Lanes, lanewise, void_unless
from ._phase_line import PhaseLine, invert_order_parameter
from .closed_forms import GOLDEN_RATIO, CentralPhase

RANGES = {
    "delta": FINITE,
    "floor": BELOW_HALF,
    "entropy": NONNEGATIVE,
    "overlap_penalty": NONNEGATIVE,
    "replay_fraction": PROBABILITY,
    "replay_reference": PROBABILITY,
}
_with_interventions = lanewise(**RANGES)


class Equilibria(NamedTuple):
    """Rest points in increasing order, from s = 0 to s = 1, then NaN. The last axis has nine slots."""

    s: Float[Array, "... 9"]
    stable: Bool[Array, "... 9"]  # asymptotically, relative to [0, 1] (Definition 2)


def separator(
    delta: Lanes,
    floor: Lanes = 0,
    entropy: Lanes = 0,
    overlap_penalty: Lanes = 0,
    replay_fraction: Lanes = 0,
    replay_reference: Lanes = 0.5,
) -> Float[Array, "..."]:
    """The lowest unstable interior s, or NaN (with a zero gradient) if there is none.

    Theorem 1, Corollary 14 and Propositions 16 to 18. Derivatives in every argument are implicit. Leaving
    `entropy` at the number 0 selects a much faster solver.
    """
    solve = _monotone_separator if isinstance(entropy, int | float) and entropy == 0 else _lowest_separator
    return solve(delta, floor, entropy, overlap_penalty, replay_fraction, replay_reference)


@_with_interventions
def _monotone_separator(
    delta: Lanes,
    floor: Lanes,
    entropy: Lanes,
    overlap_penalty: Lanes,
    replay_fraction: Lanes,
    replay_reference: Lanes,
) -> Array:
    """Without entropy the gap never falls, so it crosses zero once at most."""
    line = PhaseLine(
        delta, floor, entropy, CentralPhase.of(overlap_penalty), replay_fraction, replay_reference
    )
    crosses = (line.return_gap(floor) < 0) & (line.return_gap(1 - floor) > 0)
    frequency = invert_order_parameter(line.phase, delta)
    return void_unless(crosses, line.state(line.policy_fitted_at(frequency)))


@_with_interventions
def _lowest_separator(
    delta: Lanes,
    floor: Lanes,
    entropy: Lanes,
    overlap_penalty: Lanes,
    replay_fraction: Lanes,
    replay_reference: Lanes,
) -> Array:
    line = PhaseLine.of(delta, floor, entropy, overlap_penalty, replay_fraction, replay_reference)
    p, found = line.lowest_separator()
    return void_unless(found, line.state(p))


@_with_interventions
def equilibria(
    delta: Lanes,
    floor: Lanes = 0,
    entropy: Lanes = 0,
    overlap_penalty: Lanes = 0,
    replay_fraction: Lanes = 0,
    replay_reference: Lanes = 0.5,
) -> Equilibria:
    """Both endpoints and every point where the gap changes sign, with their stability.

    Where the gap is zero on a whole interval (|delta| = 1), the neutral points inside it are not listed.
    """
    line = PhaseLine.of(delta, floor, entropy, overlap_penalty, replay_fraction, replay_reference)
    knots = line.knots()
    signs = line.signs(knots)
    rising, falling = line.crossings(signs)
    found = rising | falling
    interior = void_unless(found, line.state(line.root(knots[:-1], knots[1:], rising, found)))
    end = jnp.ones_like(interior[:1])
    s = jnp.concatenate([0 * end, interior, end])
    stable = jnp.concatenate([signs[:1] < 0, falling, signs[-1:] > 0])
    order = jnp.argsort(jnp.isnan(s), axis=0, stable=True)
    return Equilibria(*(jnp.moveaxis(jnp.take_along_axis(x, order, axis=0), 0, -1) for x in (s, stable)))


@_with_interventions
def trapped_fraction(
    delta: Lanes,
    floor: Lanes = 0,
    entropy: Lanes = 0,
    overlap_penalty: Lanes = 0,
    replay_fraction: Lanes = 0,
    replay_reference: Lanes = 0.5,
) -> Float[Array, "..."]:
    """The share of starts s that settle on a policy which favours S (p < 1/2). Always finite.

    It is the separator while there are two basins. Entropy ends the low basin at a fold, where this jumps
    to 0: to optimise across that point, use `escape_margin`.
    """
    line = PhaseLine.of(delta, floor, entropy, overlap_penalty, replay_fraction, replay_reference)
    knots = line.knots()
    lower_half = jnp.minimum(knots, 0.5)
    last_sinking = jnp.max(jnp.where(line.signs(lower_half) < 0, lower_half, -1), axis=0)
    low, high, found = line.first_rise(knots, above=last_sinking)
    p = line.root(low, high, True, found)
    return jnp.where(last_sinking < 0, 0, jnp.where(found, line.state(p), 1))


@_with_interventions
def escape_margin(
    delta: Lanes,
    floor: Lanes = 0,
    entropy: Lanes = 0,
    overlap_penalty: Lanes = 0,
    replay_fraction: Lanes = 0,
    replay_reference: Lanes = 0.5,
) -> Float[Array, "..."]:
    """The least gap over the policies that favour S: negative exactly when some starts are trapped.

    It is continuous through every critical value. While the worst policy lies on the collision plateau,
    small changes of floor, replay or penalty leave the code as it is, and their true gradient is zero.
    """
    line = PhaseLine.of(delta, floor, entropy, overlap_penalty, replay_fraction, replay_reference)
    # Across the plateau only the entropy bonus changes, so the gap is least where the plateau ends.
    plateau_end = line.central_policies()[0]
    on_plateau = line.return_gap(line.floor) + line.bonus(jnp.where(plateau_end < 0.5, plateau_end, 0.5))
    turns, found = line.turning_points(exact=True)
    at_turns = jnp.where(found & (turns < 0.5), line.gap(turns), jnp.inf)
    candidates = jnp.stack([on_plateau, line.gap(jnp.full_like(on_plateau, 0.5)), *at_turns])
    # Unlike `min`, this does not average the derivatives of tied candidates.
    return jnp.take_along_axis(candidates, jnp.argmin(jax.lax.stop_gradient(candidates), axis=0)[None], 0)[0]


@lanewise(delta=FINITE)
def critical_overlap_penalty(delta: Lanes) -> Float[Array, "..."]:
    """Proposition 18: the least penalty that removes the low basin. 0 for delta >= 1; NaN for delta <= 0."""
    safe = jnp.where(delta > 0, delta, 1)
    return void_unless(delta > 0, jnp.where(delta < 1, (3 + jnp.sqrt(9 + 16 * safe)) / (8 * safe), 0))


@lanewise(delta=FINITE)
def critical_entropy(delta: Lanes) -> Float[Array, "..."]:
    """The least temperature that leaves no sink below p = 1/2. 0 for delta >= 1; NaN for delta < 0.

    The order parameter is convex in the logit up to p_-, so the last point where the gap is negative is p_-,
    and the bound of Proposition 17 is sharp. For small delta, two sinks above 1/2 can outlast it.
    """
    return void_unless(delta >= 0, jnp.where(delta < 1, (1 - delta) / math.log(GOLDEN_RATIO), 0))


@lanewise(delta=FINITE, replay_reference=PROBABILITY)
def critical_replay_fraction(delta: Lanes, replay_reference: Lanes = 0.5) -> Float[Array, "..."]:
    """Proposition 16: the least replay that removes the low basin. 0 for delta >= 1; NaN if none does."""
    needed = jnp.where(delta < 1, invert_order_parameter(CentralPhase.of(0.0), delta), 0)
    enough = (delta > -1) & (needed <= replay_reference)
    return void_unless(enough, needed / jnp.where(replay_reference > 0, replay_reference, 1))
