"""The least-norm solver. Nothing here is trusted: a mistake can only cause a rejection."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._inputs import matmul
from .frames import Frame, Proposal, replace_head, widen
from .targets import Target, prescribe


def factor(frame: Frame) -> tuple[Float[Array, "d rows"], Float[Array, "rows rows"]]:
    """A^T = Q T. Each masked row gets an axis of its own, so that it costs no rank and constrains nothing."""
    rows = frame.rows
    padded = jnp.concatenate([rows, jnp.diag(~frame.row_mask).astype(jnp.float32)], axis=1)
    basis, triangle = jnp.linalg.qr(padded.T)
    return basis[: rows.shape[1]], triangle


def solve(frame: Frame, target: Target) -> Proposal:
    """Section 3.3: X = A^+ B, with no ridge and no rescaling to the cap."""
    basis, triangle = factor(frame)
    identity = jnp.eye(len(triangle), dtype=jnp.float32)
    inverse = matmul(lax.linalg.triangular_solve(triangle, identity, left_side=False), basis.T)
    inverse = jnp.where(frame.row_mask[:, None], inverse, 0)
    m = len(frame.protected)
    moved = (widen(frame.head) + matmul(target.changes.middle[m:].T, inverse[m:])).astype(frame.head.dtype)
    return Proposal(
        replace_head(jnp.any(target.lifts > 0) & frame.class_mask[:, None], moved, frame.head), inverse
    )


@jax.jit
def propose(frame: Frame) -> Proposal:
    """The least-norm write, unchecked. With dependent rows it may hold anything, NaN included."""
    return solve(frame, prescribe(frame))
