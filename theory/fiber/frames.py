"""A frame: everything that one write is about, checked and put into static shapes."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt

from .._inputs import NONNEGATIVE, POSITIVE, Range, concrete, require
from .enclosures import MAX_WIDTH

TOLERANCE = 2.0**-12
CAP = Range("at least 0", lambda x: (x >= 0) & (x <= math.inf))
Mask = ArrayLike | None


class Frame(NamedTuple):
    """Build one with `make_frame`. The paper calls the head W, the protected rows C and the history H."""

    head: Float[Array, "classes d"]
    protected: Float[Array, "m d"]
    history: Float[Array, "p d"]
    labels: Int[Array, " p"]
    margin: Float[Array, ""]
    cap: Float[Array, ""]
    tolerance: Float[Array, ""]
    protected_mask: Bool[Array, " m"]
    history_mask: Bool[Array, " p"]
    class_mask: Bool[Array, " classes"]

    @property
    def row_mask(self) -> Bool[Array, " rows"]:
        return jnp.concatenate([self.protected_mask, self.history_mask])

    @property
    def rows(self) -> Float[Array, "rows d"]:
        """A = [C; H] in float32, with zeros in the masked rows."""
        return jnp.where(
            self.row_mask[:, None], jnp.concatenate([widen(self.protected), widen(self.history)]), 0
        )

    def active(self, head: Float[Array, "classes d"]) -> Float[Array, "classes d"]:
        """`head` in float32, with zeros in the masked classes."""
        return jnp.where(self.class_mask[:, None], widen(head), 0)


class Proposal(NamedTuple):
    """What a solver hands to the verifier."""

    head: Float[Array, "classes d"]
    """The new head, as it would be stored."""
    inverse: Float[Array, "rows d"]
    """R^T, with A R close to the identity: the witness that the frame's rows are independent."""


def bits(values: Float[Array, "..."]) -> UInt[Array, "..."]:
    return lax.bitcast_convert_type(values, jnp.dtype(f"uint{8 * values.dtype.itemsize}"))


def widen(values: Float[Array, "..."]) -> Float[Array, "..."]:
    """The stored values in float32. Without the barrier, XLA may skip a rounding to 16 bits before it."""
    if values.dtype == jnp.float32:
        return values
    return lax.bitcast_convert_type(lax.optimization_barrier(bits(values)), values.dtype).astype(jnp.float32)


@jax.custom_jvp
def replace_head(
    replace: Bool[Array, "..."], new: Float[Array, "classes d"], old: Float[Array, "classes d"]
) -> Float[Array, "classes d"]:
    """`new` where `replace`, else `old` bit for bit. To a derivative, the change is a constant."""
    return lax.bitcast_convert_type(jnp.where(replace, bits(new), bits(old)), old.dtype)


replace_head.defjvp(lambda primals, tangents: (replace_head(*primals), tangents[2]))


def _array(name: str, value: Any) -> Any:
    """Host data stays on the host, since `jit` moves it faster than `jnp.asarray` does."""
    if isinstance(value, jax.Array):
        return value
    try:
        array = concrete(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    return jnp.asarray(value) if array is None else array


def matrix(name: str, value: Any, meaning: str) -> Any:
    """`value` as a matrix of floats of at most 32 bits. Float64 and integers are rounded to float32."""
    array = _array(name, value)
    if array.ndim != 2:
        raise ValueError(f"{name} must have shape {meaning}; got {array.shape}")
    if array.dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
        return array
    if array.dtype.kind not in "biuf" or jax.dtypes.canonicalize_dtype(array.dtype) == jnp.float64:
        raise ValueError(
            f"{name} must be float32, bfloat16 or float16, since proofs are about the stored numbers; "
            f"got {array.dtype}"
        )
    return array.astype(np.float32)


def mask(name: str, value: Mask, length: int) -> Any:
    array = np.ones(length, bool) if value is None else _array(name, value)
    if array.shape != (length,) or array.dtype != bool:
        raise ValueError(f"{name} must be {length} booleans; got {array.dtype} of shape {array.shape}")
    return array


def class_labels(value: Any, row_mask: Any, class_mask: Any) -> Any:
    """One label a row. Concrete labels must name active classes, unless their rows are masked."""
    labels = _array("labels", value)
    if labels.shape != row_mask.shape:
        raise ValueError(f"labels must have shape {row_mask.shape}, one class per row; got {labels.shape}")
    if labels.size and labels.dtype.kind not in "iu":
        raise ValueError(f"labels must be integers, got {labels.dtype}")
    values, real, active = concrete(labels), concrete(row_mask), concrete(class_mask)
    if values is not None and real is not None:
        for row, label in enumerate(values.tolist()):
            if real[row] and not 0 <= label < len(class_mask):
                raise ValueError(
                    f"labels[{row}] must be a class from 0 to {len(class_mask) - 1}, got {label}"
                )
            if real[row] and active is not None and not active[label]:
                raise ValueError(f"labels[{row}] is {label}, a class that class_mask leaves out")
    return labels if labels.dtype == np.int32 else labels.astype(np.int32)


def setting(name: str, value: Any, allowed: Range) -> Any:
    array = _array(name, value)
    if array.shape:
        raise ValueError(f"{name} must be one number, got shape {array.shape}; use jax.vmap for several")
    require(name, array, allowed)
    return array.astype(np.float32)


def make_frame(
    head: ArrayLike,
    protected: ArrayLike,
    history: ArrayLike,
    labels: ArrayLike,
    margin: ArrayLike = 1.0,
    cap: ArrayLike = 1.0,
    *,
    tolerance: ArrayLike = TOLERANCE,
    protected_mask: Mask = None,
    history_mask: Mask = None,
    class_mask: Mask = None,
) -> Frame:
    """The arguments of `write` as a `Frame`, for `propose`, `verify`, `audit` and `repair_set`."""
    weights = matrix("head", head, "(classes, d)")
    classes, d = weights.shape
    if classes < 2 or not 1 <= d <= MAX_WIDTH:
        raise ValueError(
            f"head must have at least 2 classes and 1 to {MAX_WIDTH:,} features; got shape {weights.shape}"
        )
    current, old = matrix("protected", protected, "(rows, d)"), matrix("history", history, "(rows, d)")
    for name, rows in (("protected", current), ("history", old)):
        if rows.shape[1] != d:
            hint = {classes: " Is the head transposed?", d - 1: " For a bias, append a 1 to each row."}
            raise ValueError(
                f"{name} must have rows of length {d}, as head has shape (classes, d) = {weights.shape}; "
                f"got shape {rows.shape}.{hint.get(rows.shape[1], '')}"
            )
    if not len(current) + len(old):
        raise ValueError("protected and history are both empty; a frame needs at least one row")
    real, active = mask("history_mask", history_mask, len(old)), mask("class_mask", class_mask, classes)
    return Frame(
        weights,
        current,
        old,
        class_labels(labels, real, active),
        setting("margin", margin, NONNEGATIVE),
        setting("cap", cap, CAP),
        setting("tolerance", tolerance, POSITIVE),
        mask("protected_mask", protected_mask, len(current)),
        real,
        active,
    )
