"""Representations for the flows: what each action loses, and how the code answers the data.

An exact response maps (fitting weights over actions, overlap penalty) to each action's loss at the
optimum. A `Model` gives the losses of any parameters, for a code that learns at a finite rate. Those
built here carry their arrays as pytree leaves, so new laws compile nothing and can be differentiated.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ._inputs import NONNEGATIVE, PerAction, floats, void_unless
from .closed_forms import branch_losses, three_feature_frame
from .codes import STEPS, Starts, best_code, check_search, fitting_weights, random_codes
from .finite_actions import best_response, check_table
from .laws import check_laws
from .losses import Code, interference, overlaps, unit_columns

Response = Callable[[PerAction, Float[Array, ""]], PerAction]


class Model(NamedTuple):
    """Functions of one array of parameters."""

    losses: Callable[[Array], PerAction]
    overlap: Callable[[Array], Float[Array, ""]] | None = None  # what the overlap penalty multiplies
    preconditioner: Callable[[PerAction, Array], Array] | None = None  # P(policy, params) of Proposition 25


def three_feature_response(weights: PerAction, overlap_penalty: Float[Array, ""]) -> PerAction:
    """Equation 5 at the closed-form optimum, without noise."""
    # Rounding in a softmax can put a weight just above one.
    frame = three_feature_frame(jnp.where(weights[1] <= 1, weights[1], 1), overlap_penalty)
    return jnp.stack(branch_losses(frame.g12, frame.g13, frame.g23))


def code_response(
    laws: Float[ArrayLike, "actions features features"],
    dim: int,
    *,
    starts: int = 8,
    steps: int = STEPS,
    key: PRNGKeyArray | None = None,
) -> Response:
    """Refit a tied code to any laws at every instant, as `fit_code` does."""
    check_laws(laws)
    check_search(dim, starts, steps)
    (laws,) = floats(laws)
    return Partial(_refit, laws, random_codes(key, starts, dim, laws.shape[-1]), steps)


def _refit(laws: Array, starts: Starts, steps: int, weights: PerAction, overlap_penalty: Array) -> PerAction:
    valid = jnp.all(NONNEGATIVE.contains(laws))
    laws = jnp.where(valid, laws, 0)
    code, converged = best_code(fitting_weights(laws, weights, overlap_penalty), starts, steps)
    return void_unless(valid & converged, interference(code, laws))


def table_response(losses: Float[ArrayLike, "candidates actions"]) -> Response:
    """Choose the best row of a finite class. It has no geometry, so an overlap penalty does not affect it."""
    check_table(losses)
    return Partial(_choose, *floats(losses))


def _choose(losses: Array, weights: PerAction, overlap_penalty: Array) -> PerAction:
    return best_response(losses, weights)


def tied_model(laws: Float[ArrayLike, "actions features features"]) -> Model:
    """The parameters are a tied code. The flow keeps the lengths of its columns: start them at one."""
    check_laws(laws)
    return Model(Partial(_tied_losses, *floats(laws)), _total_overlap)


def _tied_losses(laws: Array, code: Code) -> PerAction:
    if code.ndim != 2 or code.shape[1] != laws.shape[-1]:
        raise ValueError(f"params must be a code of shape (dim, {laws.shape[-1]}), got {code.shape}")
    return interference(unit_columns(code), laws)


def _total_overlap(code: Code) -> Array:
    return overlaps(unit_columns(code)).sum() / 2


def angle_model() -> Model:
    """Equation 26: the three-feature task, in the angles of the first two lines from the third."""
    return Model(_angle_losses, _angle_overlap)


def _angle_overlaps(angles: Float[Array, " 2"]) -> Float[Array, " 3"]:
    if angles.shape != (2,):
        raise ValueError(f"params must be two angles, got shape {angles.shape}")
    return jnp.cos(jnp.stack([angles[0] - angles[1], angles[0], angles[1]])) ** 2


def _angle_losses(angles: Float[Array, " 2"]) -> PerAction:
    return jnp.stack(branch_losses(*_angle_overlaps(angles)))


def _angle_overlap(angles: Float[Array, " 2"]) -> Array:
    return _angle_overlaps(angles).sum()
