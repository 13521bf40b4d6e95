"""How a policy over any number of actions moves, and the interventions that act on it.

The actor's state s is a point of the simplex, and the policy is floor + (1 - actions * floor) s.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ._inputs import (
    NONNEGATIVE,
    PROBABILITY,
    PerAction,
    Range,
    matmul,
    require,
    require_policy,
    require_shape,
)

Actor = Literal["replicator", "logit"]


class Interventions(NamedTuple):
    """Those of `separator`, for any number of actions. `replay_reference` is a policy, uniform by default."""

    floor: Any = 0.0
    entropy: Any = 0.0
    overlap_penalty: Any = 0.0
    replay_fraction: Any = 0.0
    replay_reference: Float[ArrayLike, " actions"] | None = None

    def policy(self, s: PerAction) -> PerAction:
        return self.floor + (1 - len(s) * self.floor) * s

    def fitting_weights(self, s: PerAction) -> PerAction:
        """r(x) of Section 5."""
        reference = 1 / len(s) if self.replay_reference is None else jnp.asarray(self.replay_reference)
        return (1 - self.replay_fraction) * self.policy(s) + self.replay_fraction * reference


def _ranges(actions: int) -> dict[str, Range]:
    floor = Range(f"in [0, 1/{actions})", lambda x: (x >= 0) & (x < 1 / actions))
    return {
        "floor": floor,
        "entropy": NONNEGATIVE,
        "overlap_penalty": NONNEGATIVE,
        "replay_fraction": PROBABILITY,
    }


def check_actor(actor: str, interventions: Interventions, actions: int) -> None:
    if actor not in ("replicator", "logit"):
        raise ValueError(f"actor must be 'replicator' or 'logit', got {actor!r}")
    if not isinstance(interventions, Interventions):
        raise ValueError(
            f"interventions must be Interventions or a function giving them, got {interventions!r}"
        )
    for name, allowed in _ranges(actions).items():
        require_shape(name, getattr(interventions, name), (), "one number (use vmap for a sweep)")
        require(name, getattr(interventions, name), allowed)
    if interventions.replay_reference is not None:
        require_policy("replay_reference", interventions.replay_reference, actions)


def contained(interventions: Interventions, like: PerAction) -> tuple[Interventions, Array]:
    """The interventions in the dtype of `like`, switched off if any is out of range; and whether none is."""
    checks = [allowed.contains(getattr(interventions, name)) for name, allowed in _ranges(len(like)).items()]
    if interventions.replay_reference is not None:
        checks.append(PROBABILITY.contains(jnp.asarray(interventions.replay_reference)).all())
    valid = jnp.all(jnp.asarray(checks))
    return jax.tree.map(lambda value: jnp.where(valid, value, 0).astype(like.dtype), interventions), valid


def logit_velocity(actor: Actor, s: PerAction, returns: PerAction, interventions: Interventions) -> PerAction:
    """The rate of change of the logits of s.

    With two actions, s moves at (1 - 2 floor) m(s) times the gap: m = s (1 - s) for the replicator (Equation
    22, Corollary 14), and its square for the logit gradient (Appendix E).
    """
    policy = interventions.policy(s)
    surprise = -jnp.log(jnp.maximum(policy, jnp.finfo(s.dtype).tiny ** 0.4))
    values = (1 - len(s) * interventions.floor) * (returns + interventions.entropy * surprise)
    advantages = values - matmul(s, values)
    # The paper has one logit for two actions. A softmax has two, which would double the speed.
    return advantages if actor == "replicator" else s * advantages / 2
