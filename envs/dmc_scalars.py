"""Rewrite a function of small arrays as arithmetic on scalars, leaving out all that its constants decide.

MJX is written for any model in three dimensions. Given one planar model, most of its array operations
rearrange entries, multiply by 0 or 1, or depend on the model alone, and none of those survives here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

Ids = np.ndarray
"""An array whose entries are positions in `_Program.scalars`."""

# XLA copies a cheap expression into each of its consumers, which made hopper's program twelve times
# longer. It never copies a division, so an expression that outgrows this is divided by a hidden 1.
LARGEST_COPIED_EXPRESSION = 16

# For each primitive, the function for constants and the function for tracers.
_ELEMENTWISE: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "abs": (np.abs, lax.abs),
    "add": (np.add, lax.add),
    "and": (np.bitwise_and, lax.bitwise_and),
    "convert_element_type": (lambda x, dtype: x.astype(dtype), lax.convert_element_type),
    "cos": (np.cos, lax.cos),
    "div": (lambda x, y: (x / y).astype(x.dtype), lax.div),
    "eq": (np.equal, lax.eq),
    "ge": (np.greater_equal, lax.ge),
    "gt": (np.greater, lax.gt),
    "integer_pow": (np.power, lax.integer_pow),
    "le": (np.less_equal, lax.le),
    "lt": (np.less, lax.lt),
    "max": (np.maximum, lax.max),
    "min": (np.minimum, lax.min),
    "mul": (np.multiply, lax.mul),
    "ne": (np.not_equal, lax.ne),
    "neg": (np.negative, lax.neg),
    "not": (np.invert, lax.bitwise_not),
    "or": (np.bitwise_or, lax.bitwise_or),
    "pow": (lambda x, y: (x**y).astype(x.dtype), lax.pow),
    "rem": (np.fmod, lax.rem),
    "select_n": (lambda which, *cases: cases[int(which)], lax.select_n),
    "sin": (np.sin, lax.sin),
    "sqrt": (np.sqrt, lax.sqrt),
    "square": (np.square, lax.square),
    "sub": (np.subtract, lax.sub),
}

_REARRANGING: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda x, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(x, [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]), shape
    ),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "copy": lambda x: x,
    "reshape": lambda x, new_sizes, dimensions, **_: np.reshape(
        x if dimensions is None else x.transpose(dimensions), new_sizes
    ),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}

_REDUCING = {"reduce_sum": "add", "reduce_and": "and", "reduce_or": "or"}
_SCATTERING = {"scatter": None, "scatter-add": "add", "scatter-mul": "mul"}
_COMMUTATIVE = ("add", "mul", "and", "or")
_NEUTRAL = {"add": 0, "mul": 1, "and": True, "or": False}
_ABSORBING = {"mul": 0, "and": False, "or": True}


def scalarized(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function up to rounding, except that `0 * x`, `0 / x` and `x - x` are 0 for every `x`.

    An operation that has no rule here, such as a loop, is kept as it is.
    """

    @functools.wraps(function)
    def rewritten(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        program = _Program()
        with np.errstate(all="ignore"):
            results = program.run(jaxpr, [program.unpack(x) for x in jax.tree.leaves(args)])
        return jax.tree.unflatten(jax.tree.structure(shapes), map(program.pack, results, jaxpr.out_avals))

    return jax.jit(rewritten)


def _is_constant(scalar: Any) -> bool:
    return isinstance(scalar, np.generic)


class _Program:
    """The distinct scalars computed so far, each a NumPy constant or a tracer."""

    def __init__(self) -> None:
        self.scalars: list[Any] = []
        self._positions: dict[Any, int] = {}
        self._results: dict[Any, int] = {}
        self._expression_sizes: list[int] = []
        self._hidden_one = functools.cache(lambda dtype: lax.optimization_barrier(dtype.type(1)))

    def _intern(self, scalar: Any, expression_size: int = 0) -> int:
        key = (scalar.dtype, scalar.tobytes()) if _is_constant(scalar) else id(scalar)
        if key not in self._positions:
            self._positions[key] = len(self.scalars)
            self.scalars.append(scalar)
            self._expression_sizes.append(expression_size)
        return self._positions[key]

    def unpack(self, array: Any) -> Ids:
        if isinstance(array, jax.core.Tracer):
            flat = array.ravel()
            entries = [lax.index_in_dim(flat, i, keepdims=False) for i in range(flat.size)]
        else:
            entries = list(np.asarray(array).flat)
        return np.array([self._intern(entry) for entry in entries], int).reshape(np.shape(array))

    def pack(self, ids: Ids, like: Any) -> Any:
        entries = [self.scalars[i] for i in ids.flat]
        if all(map(_is_constant, entries)):
            return np.array(entries, like.dtype).reshape(ids.shape)
        return lax.concatenate([lax.broadcast(entry, (1,)) for entry in entries], 0).reshape(ids.shape)

    def run(self, closed: ClosedJaxpr, arguments: Sequence[Ids]) -> list[Ids]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.constvars, map(self.unpack, closed.consts), strict=True))
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(var: Any) -> Ids:
            aval: Any = var.aval
            if isinstance(var, Literal):
                return self.unpack(np.asarray(var.val, aval.dtype))
            return values[var]

        for eqn in jaxpr.eqns:
            result = self._equation(eqn, [read(var) for var in eqn.invars])
            results = result if eqn.primitive.multiple_results else [result]
            values.update(zip(eqn.outvars, map(np.asarray, results), strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _equation(self, eqn: Any, inputs: list[Ids]) -> Any:
        name, params = eqn.primitive.name, eqn.params
        if name in ("jit", "custom_jvp_call"):
            return self.run(params["jaxpr" if name == "jit" else "call_jaxpr"], inputs)
        if name in _REARRANGING:
            return _REARRANGING[name](*inputs, **params)
        if name in _ELEMENTWISE:
            return self._map(name, inputs, *(params[key] for key in ("new_dtype", "y") if key in params))
        if name == "reduce_sum" or (name in _REDUCING and eqn.outvars[0].aval.dtype == bool):
            return self._reduce(_REDUCING[name], inputs[0], params["axes"], eqn.outvars[0].aval.dtype)
        if name == "iota":
            return self.unpack(np.indices(params["shape"], params["dtype"])[params["dimension"]])
        if name == "dot_general":
            return self._dot(inputs, params["dimension_numbers"], eqn.outvars[0].aval.dtype)
        if name in ("gather", *_SCATTERING) and all(_is_constant(self.scalars[i]) for i in inputs[1].flat):
            places = _places(eqn, self.pack(inputs[1], eqn.invars[1].aval))
            if places is not None and name == "gather":
                return inputs[0][places]
            if places is not None:
                return self._scatter(_SCATTERING[name], inputs[0], places, inputs[2])
        arrays = [self.pack(ids, var.aval) for ids, var in zip(inputs, eqn.invars, strict=True)]
        with jax.ensure_compile_time_eval():
            kept = eqn.primitive.bind(*arrays, **params)
        return list(map(self.unpack, kept)) if eqn.primitive.multiple_results else self.unpack(kept)

    def _map(self, name: str, inputs: Sequence[Ids], *settings: Any) -> Ids:
        entries, results = np.broadcast(*inputs), []
        for ids in entries:
            key = (name, frozenset(ids) if name in _COMMUTATIVE else ids, settings)
            if key not in self._results:
                self._results[key] = self._apply(name, ids, settings)
            results.append(self._results[key])
        return np.array(results, int).reshape(entries.shape)

    def _apply(self, name: str, ids: Sequence[int], settings: tuple[Any, ...]) -> int:
        operands = [self.scalars[i] for i in ids]
        if (scalar := _simplified(name, operands, settings)) is not None:
            return self._intern(scalar)
        scalar = _ELEMENTWISE[name][1](*operands, *settings)
        size = 1 + sum(self._expression_sizes[i] for i in set(ids))
        if size > LARGEST_COPIED_EXPRESSION and scalar.dtype.kind == "f":
            scalar, size = lax.div(scalar, self._hidden_one(scalar.dtype)), 0
        return self._intern(scalar, size)

    def _reduce(self, name: str, terms: Ids, axes: Sequence[int], dtype: np.dtype) -> Ids:
        terms = np.moveaxis(terms, axes, range(len(axes)))
        total = self.unpack(np.full(terms.shape[len(axes) :], _NEUTRAL[name], dtype))
        for index in np.ndindex(terms.shape[: len(axes)]):
            total = self._map(name, [total, terms[index]])
        return total

    def _dot(self, inputs: list[Ids], dimensions: Any, dtype: np.dtype) -> Ids:
        summed, batch = dimensions
        shared = len(summed[0]) + len(batch[0])
        left, right = (
            np.moveaxis(self._map("convert_element_type", [ids], dtype), (*first, *second), range(shared))
            for ids, first, second in zip(inputs, summed, batch, strict=True)
        )
        right = np.expand_dims(right, tuple(range(shared, left.ndim)))
        left = np.expand_dims(left, tuple(range(left.ndim, right.ndim)))
        return self._reduce("add", self._map("mul", [left, right]), range(len(summed[0])), dtype)

    def _scatter(self, name: str | None, operand: Ids, places: tuple[np.ndarray, ...], updates: Ids) -> Ids:
        result = operand.copy()
        for update, *place in np.broadcast(updates, *places):
            result[*place] = self._map(name, [result[*place], update]) if name else update
        return result


def _simplified(name: str, operands: list[Any], settings: tuple[Any, ...]) -> Any:
    """The result of one scalar operation if its constant operands settle it, and otherwise None."""
    first, last = operands[0], operands[-1]

    def equals(scalar: Any, value: Any) -> bool:
        return _is_constant(scalar) and scalar == value

    if all(map(_is_constant, operands)) or (name == "select_n" and _is_constant(first)):
        return _ELEMENTWISE[name][0](*operands, *settings)
    if name == "select_n" and all(case is last for case in operands[1:]):
        return last
    if name in ("add", "mul") or (name in ("and", "or") and first.dtype == bool):
        for one, other in ((first, last), (last, first)):
            if equals(one, _NEUTRAL[name]):
                return other
            if equals(one, _ABSORBING.get(name)):
                return one
    if (name == "sub" and equals(last, 0)) or (name == "div" and (equals(first, 0) or equals(last, 1))):
        return first
    if name == "sub" and first is last:
        return first.dtype.type(0)
    if name == "pow" and equals(last, 2):
        return lax.mul(first, first)
    if name == "convert_element_type" and first.dtype == settings[0]:
        return first
    return None


def _places(eqn: JaxprEqn, indices: np.ndarray) -> tuple[np.ndarray, ...] | None:
    """Where in the operand each entry of a gather or a scatter lies, or None if one is out of bounds."""
    window, collapsed, indexed, batched, index_batched = eqn.params["dimension_numbers"]
    operand: Any = eqn.invars[0].aval
    moved: Any = (eqn.outvars[0] if eqn.primitive.name == "gather" else eqn.invars[2]).aval
    grid = np.indices(moved.shape)
    outer = [grid[axis] for axis in range(moved.ndim) if axis not in window]
    places = np.zeros((operand.ndim, *moved.shape), int)
    places[[axis for axis in range(operand.ndim) if axis not in (*collapsed, *batched)]] = grid[list(window)]
    for position, axis in enumerate(indexed):
        places[axis] += indices[*outer, position]
    for axis, source in zip(batched, index_batched, strict=True):
        places[axis] = outer[source]
    inside = np.array_equal(places.T, np.clip(places.T, 0, np.array(operand.shape, int) - 1))
    return tuple(places) if inside else None
