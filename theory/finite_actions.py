"""The results of Sections 4 and 5 that need no geometry, for any losses.

`losses[k, a]` is the loss of candidate representation k on action a. The results are exact for that finite
class; `tabulate` builds a table from a differentiable loss.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ._inputs import (
    FINITE,
    NONNEGATIVE,
    PROBABILITY,
    PerAction,
    floats,
    matmul,
    require,
    require_policy,
    require_shape,
    void_unless,
)

Table = Float[Array, "candidates actions"]
Scalar = Float[Array, ""]


def check_table(losses: ArrayLike) -> None:
    shape = jnp.asarray(losses).shape
    if len(shape) != 2 or shape[0] < 1 or shape[1] < 2:
        raise ValueError(f"losses must have shape (candidates, actions), with actions >= 2; got {shape}")
    require("losses", losses, FINITE)


_RANGES = {"losses": FINITE, "base_rewards": FINITE, "direction": FINITE, "policy": PROBABILITY}
_RANGES |= {"protected_weight": PROBABILITY, "fitting_error": NONNEGATIVE, "value_error": NONNEGATIVE}


def _on_table[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Check the arguments by their names, and compile. A traced argument out of range voids the result."""
    signature = inspect.signature(function)

    @jax.jit
    def compiled(*arguments: Array) -> Result:
        ranges = [_RANGES[name] for name in signature.parameters]
        valid = jnp.all(
            jnp.stack([r.contains(value).all() for r, value in zip(ranges, arguments, strict=True)])
        )
        return void_unless(valid, function(*(jnp.where(valid, value, 1) for value in arguments)))

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Result:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        check_table(bound.args[0])
        actions = jnp.asarray(bound.args[0]).shape[1]
        for name, value in bound.arguments.items():
            require(name, value, _RANGES[name])
            if name == "policy":
                require_policy(name, value, actions)
            elif name in ("base_rewards", "direction"):
                require_shape(name, value, (actions,), "one per action")
        return compiled(*floats(*bound.args))

    return checked


def _excess(losses: Table) -> Table:
    """psi of Theorem 5."""
    return losses - losses.min(axis=0)


def _optimal(losses: Table, fitting_losses: Array, fitting_error: Array | float) -> Array:
    """Membership of M_epsilon along axis 0. Ties are judged up to rounding."""
    # A hopeless candidate must not set the scale, so it is capped by those that are best for some action.
    scale = jnp.minimum(jnp.abs(fitting_losses).max(axis=0), jnp.abs(losses[losses.argmin(axis=0)]).max())
    rounding = 8 * jnp.finfo(losses.dtype).eps * scale
    return fitting_losses <= fitting_losses.min(axis=0) + fitting_error + rounding


@_on_table
def best_response(losses: Table, policy: PerAction) -> PerAction:
    """The losses of the first candidate that fits `policy` best."""
    return losses[jnp.argmin(matmul(losses, policy))]


@_on_table
def separate_returns(losses: Table, base_rewards: PerAction) -> PerAction:
    """q-bar of Theorem 5: each action's return under the candidate that is best for it."""
    return base_rewards - losses.min(axis=0)


@_on_table
def joint_deficit(losses: Table, policy: PerAction) -> Scalar:
    """Psi of Theorem 5: the least that one shared candidate loses against separate ones, under `policy`."""
    return matmul(_excess(losses), policy).min()


@_on_table
def joint_radius(losses: Table) -> Scalar:
    """epsilon_J of Theorem 5: the least worst-action excess of a candidate. It bounds every joint deficit."""
    return _excess(losses).max(axis=1).min()


@_on_table
def ranking_error_bound(
    losses: Table, policy: PerAction, fitting_error: Scalar | float = 0.0
) -> Float[Array, "actions actions"]:
    """Equation 37: how far fitting can move each return gap. It is inf for an action that is never taken."""
    rarer = jnp.minimum(policy[:, None], policy)
    bound = (joint_deficit(losses, policy) + fitting_error) / jnp.where(rarer > 0, rarer, 1)
    return jnp.where(rarer > 0, bound, jnp.inf)


@_on_table
def reversal_cost(
    losses: Table, base_rewards: PerAction, policy: PerAction, value_error: Scalar | float = 0.0
) -> Float[Array, "actions actions"]:
    """Equation 38: for j to overtake a better i, joint deficit plus fitting error must reach entry [i, j]."""
    separate = separate_returns(losses, base_rewards)
    return policy[:, None] * jax.nn.relu(separate[:, None] - separate - value_error)


@_on_table
def invasion_margins(
    losses: Table, base_rewards: PerAction, fitting_error: Scalar | float = 0.0
) -> PerAction:
    """gamma of Theorem 6: each action's least lead over any other, among the candidates fitted to it.

    A pure policy is exponentially stable under any relative value error below its margin.
    """
    returns = base_rewards - losses
    leads = jnp.where(jnp.eye(len(base_rewards), dtype=bool), jnp.inf, returns[:, :, None] - returns[:, None])
    return jnp.where(_optimal(losses, losses, fitting_error), leads.min(axis=2), jnp.inf).min(axis=0)


@_on_table
def endpoint_slopes(losses: Table) -> Float[Array, " 2"]:
    """Corollary 23: two actions are bistable for delta above the second slope and below the first."""
    require_shape("losses", losses, (len(losses), 2), "for two actions")
    return invasion_margins(losses, jnp.zeros(2, losses.dtype)) * jnp.array([1, -1])


@_on_table
def replay_margin(
    losses: Table,
    base_rewards: PerAction,
    protected_weight: Scalar,
    fitting_error: Scalar | float = 0.0,
    value_error: Scalar | float = 0.0,
) -> Scalar:
    """m of Corollary 7, when the best action always has `protected_weight` (beta) in the fitting data.

    If it is positive, the odds of every other action decay at that rate or faster.
    """
    weight = jnp.where(protected_weight > 0, protected_weight, 1)
    margin = _lead(losses, base_rewards) - value_error - (joint_radius(losses) + fitting_error) / weight
    return jnp.where(protected_weight > 0, margin, -jnp.inf)


@_on_table
def sufficient_replay_fraction(
    losses: Table,
    base_rewards: PerAction,
    fitting_error: Scalar | float = 0.0,
    value_error: Scalar | float = 0.0,
) -> Scalar:
    """Any more uniform replay than this satisfies Corollary 7. NaN if no fraction up to one does."""
    needed = len(base_rewards) * (joint_radius(losses) + fitting_error)
    lead = _lead(losses, base_rewards) - value_error
    return void_unless(needed < lead, needed / jnp.where(needed < lead, lead, 1))


def _lead(losses: Table, base_rewards: PerAction) -> Scalar:
    best, second = jax.lax.top_k(separate_returns(losses, base_rewards), 2)[0]
    return best - second


@_on_table
def envelope_return(losses: Table, base_rewards: PerAction, policy: PerAction) -> Scalar:
    """J*: the return of `policy` under the candidate that fits it best. It is convex (Theorem 22)."""
    return matmul(base_rewards - losses, policy).max()


@_on_table
def envelope_slope(losses: Table, base_rewards: PerAction, policy: PerAction, direction: PerAction) -> Scalar:
    """Equation 35 and Lemma 21: the one-sided derivative of J* along `direction`, exact also at ties."""
    slopes = matmul(base_rewards - losses, direction)
    return jnp.where(_optimal(losses, matmul(losses, policy), 0), slopes, -jnp.inf).max()


@_on_table
def ascent_rate(losses: Table, base_rewards: PerAction, policy: PerAction) -> Scalar:
    """Equation 33: J* rises along the replicator flow at the variance of the returns under `policy`."""
    returns = base_rewards - best_response(losses, policy)
    return matmul(policy, (returns - matmul(policy, returns)) ** 2)
