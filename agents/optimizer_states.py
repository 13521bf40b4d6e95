"""What forks and frozen layers do to any optax optimiser's state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree
from optax import OptState

from .parameters import graft


def inherit(fresh: OptState, parents_fresh: OptState, parents: OptState, new_schedule: bool) -> OptState:
    """The parent's state wherever it fits, except for what the fork changes.

    Some optimisers keep their settings in their state. Those are the parts that two fresh states differ in.
    """
    state = jax.tree.map(
        lambda new, old, kept: jnp.where((new == old).all(), kept, new),
        fresh,
        graft(fresh, parents_fresh),
        graft(fresh, parents),
    )

    def is_schedule(part: Any) -> bool:
        return type(part).__name__.endswith("ScheduleState")

    return jax.tree.map(
        lambda new, kept: new if new_schedule and is_schedule(new) else kept,
        fresh,
        state,
        is_leaf=is_schedule,
    )


def hold(new: OptState, old: OptState, params: PyTree, mask: Callable[[PyTree], PyTree]) -> OptState:
    """Keep the old moments of the parameters that `mask` stops.

    Fed with zeros, Adam's second moments would decay, and the first steps after a thaw would be too long.
    """
    ones = jax.tree.map(jnp.ones_like, params)
    moving = mask(ones)

    def choose(one: Any, moves: Any, after: Any, before: Any) -> Any:
        return after if moves is one or after.shape != one.shape else jnp.where(moves == 0, before, after)

    def is_moment(part: Any) -> bool:
        return len({jax.tree.structure(part), jax.tree.structure(params)}) == 1

    return jax.tree.map(
        lambda after, before: (
            jax.tree.map(choose, ones, moving, after, before) if is_moment(after) else after
        ),
        new,
        old,
        is_leaf=is_moment,
    )
