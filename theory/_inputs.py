"""What every solver does with its arguments: check them, give them one dtype, and contain bad lanes."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

Lanes = Float[Array, "..."] | float
PerAction = Float[Array, " actions"]

matmul = functools.partial(jnp.matmul, precision="highest")
einsum = functools.partial(jnp.einsum, precision="highest")


class Range(NamedTuple):
    """The values that an argument may take, and a harmless one to compute with in a lane that has none."""

    description: str
    contains: Callable[[Any], Any]
    stand_in: float = 0.25


FINITE = Range("finite", lambda x: abs(x) < math.inf)
NONNEGATIVE = Range("finite and at least 0", lambda x: (x >= 0) & (x < math.inf))
POSITIVE = Range("finite and above 0", lambda x: (x > 0) & (x < math.inf))
PROBABILITY = Range("in [0, 1]", lambda x: (x >= 0) & (x <= 1))
BELOW_HALF = Range("in [0, 0.5)", lambda x: (x >= 0) & (x < 0.5))


def concrete(value: Any) -> np.ndarray | None:
    """`value` on the host, or None while it is being traced."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return None
    return np.asarray(value)


def require(name: str, value: Any, allowed: Range, *, allow_nan: bool = False) -> None:
    """Raise a ValueError that names the first entry of a concrete `value` outside `allowed`."""
    values = concrete(value)
    if values is None:
        return
    if values.dtype.kind in "OUSc":
        raise ValueError(f"{name} must be a real number or an array of them, got {value!r}")
    good = allowed.contains(values)
    if not good.all() and allow_nan:
        good = good | np.isnan(values)
    if not good.all():
        index = [int(i) for i in np.argwhere(~good)[0]]
        raise ValueError(f"{name}{index or ''} must be {allowed.description}, got {values[tuple(index)]}")


def require_count(name: str, value: Any, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def require_shape(name: str, value: Any, shape: tuple[int, ...], meaning: str) -> None:
    if (actual := jnp.asarray(value).shape) != shape:
        raise ValueError(f"{name} must have shape {shape}, {meaning}; got {actual}")


def require_policy(name: str, policy: Any, actions: int) -> None:
    require_shape(name, policy, (actions,), "one probability per action")
    require(name, policy, PROBABILITY)
    if (values := concrete(policy)) is not None and abs(values.sum() - 1) > 1e-5:
        raise ValueError(f"{name} must sum to 1, got {values.sum()}")


def floats(*values: Any) -> list[Array]:
    """The arguments as arrays of one floating dtype, float32 at least. Python numbers follow the arrays."""
    arrays = [leaf for leaf in jax.tree.leaves(values) if hasattr(leaf, "dtype")]
    dtype = jnp.promote_types(jnp.result_type(*arrays, float), jnp.float32)
    return [jnp.asarray(value).astype(dtype) for value in values]


def void_unless[Result](valid: Any, result: Result) -> Result:
    """`result`, with NaN (or False) and a zero gradient in the lanes that are not `valid`."""

    def void(leaf: Array) -> Array:
        lanes = jnp.reshape(valid, jnp.shape(valid) + (1,) * (leaf.ndim - jnp.ndim(valid)))
        return jnp.where(lanes, leaf, jnp.nan if jnp.issubdtype(leaf.dtype, jnp.inexact) else False)

    return jax.tree.map(void, result)


def as_pytree(function: Any) -> Any:
    """Let a function cross `jit`, which then compiles once for each distinct function."""
    return Partial(function) if callable(function) and not isinstance(function, Partial) else function


def _one_leaf(value: Any) -> Any:
    """`jit` would take a list apart, and compile 0 and 0.0 separately."""
    if isinstance(value, list | tuple):
        return jnp.asarray(value)
    return float(value) if isinstance(value, int) else value


def _require_broadcastable(arguments: dict[str, Any]) -> None:
    shapes = {name: np.shape(value) for name, value in arguments.items() if np.ndim(value)}
    try:
        np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(f"the arguments must broadcast together, but their shapes are {shapes}") from None


def lanewise[Result](**ranges: Range) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Compile a function of broadcastable numbers, whose arguments must lie in `ranges`.

    A concrete argument out of range raises. A traced one cannot, so its lane is computed from a
    stand-in and then voided: a NaN that entered the arithmetic would reach the gradient of every
    argument that the lanes share. NaN is always such a lane, so that solvers can be chained.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        signature = inspect.signature(function)
        allowed = [ranges[name] for name in signature.parameters]

        @jax.jit
        def compiled(*arguments: Any) -> Result:
            valid, safe = jnp.array(True), []
            for limits, value in zip(allowed, floats(*arguments), strict=True):
                valid &= limits.contains(value)
                safe.append(jnp.where(limits.contains(value), value, limits.stand_in))
            return void_unless(valid, function(*safe))

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Result:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            for name, value in bound.arguments.items():
                require(name, value, ranges[name], allow_nan=True)
            arguments = {name: _one_leaf(value) for name, value in bound.arguments.items()}
            _require_broadcastable(arguments)
            return compiled(*arguments.values())

        return checked

    return decorate
