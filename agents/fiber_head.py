"""A Fiber write on the last linear layer of any flax linen classifier, checked by its own forward pass."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from scst_jax.envs.config import ConfigError
from scst_jax.theory import fiber

Variables = Mapping[str, Any]
Forward = Callable[[Any, Any], Any]
Path = tuple[str, ...]


class HeadWrite(NamedTuple):
    """What `write_head` returns: the variables to go on with, and the evidence for them."""

    variables: Variables
    """As they were given, bit for bit, unless the outcome is COMMITTED."""
    result: fiber.Write
    """Its head has shape (classes, d), and the bias as a last column if the layer has one."""
    frame: fiber.Frame
    """The features that the head saw, for `fiber.audit` and `fiber.repair_set`."""
    native: fiber.NativeCheck


class _Pass(NamedTuple):
    path: Path
    features: Float[Array, "rows d"]
    logits: Float[Array, "rows classes"]


def _forward(model: nn.Module | Forward) -> Forward:
    def forward(variables: Variables, inputs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            if not isinstance(model, nn.Module):
                return model(variables, inputs)
            collections = variables if "params" in variables else {"params": variables}
            return model.apply(collections, *(inputs if isinstance(inputs, tuple) else (inputs,)))

    return forward


def _observe(forward: Forward, variables: Variables, inputs: Any, layer: str | None) -> _Pass:
    """One forward pass, noting what goes into the head."""
    calls: list[tuple[Path, Any, Any]] = []

    def note(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output, module = method(*args, **kwargs), context.module
        if context.method_name == "__call__" and module.has_variable("params", "kernel"):
            calls.append((module.path, [*args, *kwargs.values(), None][0], output))
        return output

    with nn.intercept_methods(note):
        logits = forward(variables, inputs)
    names = ["/".join(path) for path, *_ in calls]
    if not calls:
        raise ConfigError("The model called no flax linen layer with a kernel. Pass it without jax.jit.")
    if layer is not None and layer not in names:
        raise ConfigError(f"layer must be one of {sorted(set(names))}, got {layer!r}.")
    name = names[-1] if layer is None else layer
    path, features, output = dict(zip(names, calls, strict=True))[name]
    if not hasattr(logits, "shape"):
        raise ConfigError(
            f"The model must return logits, got a {type(logits).__name__}. Pass a function of the variables "
            "and the inputs that picks them out."
        )
    taken, given = (getattr(value, "shape", ()) for value in (features, output))
    if not (len(taken) == len(given) == 2 and given == logits.shape):
        raise ConfigError(
            f"The head must turn features (rows, d) into the model's logits, {logits.shape}, but layer "
            f"{name!r} turns {taken} into {given}. Name the head with `layer`."
        )
    try:
        return _Pass(path, jnp.copy(features), logits)
    except jax.errors.UnexpectedTracerError:
        raise ConfigError(
            f"Layer {name!r} runs inside jit, remat, vmap or scan, which hides its features. Pass the "
            "model without that; `write_head` itself can be jitted."
        ) from None


def _leaves_under(variables: Variables, path: Path) -> dict[str, int]:
    """Where the layer's parameters are among the leaves, whatever FrozenDicts or boxes hold them."""
    found = {}
    for index, (keys, _) in enumerate(jax.tree.leaves_with_path(variables)):
        *parents, name = (key.key for key in keys if isinstance(key, jax.tree_util.DictKey))
        if tuple(parents) in (path, ("params", *path)):
            found[name] = index
    return found


def write_head(
    model: nn.Module | Forward,
    variables: Variables,
    protected: Any,
    history: Any,
    labels: ArrayLike,
    margin: ArrayLike = 1.0,
    cap: ArrayLike = 1.0,
    *,
    layer: str | None = None,
    **options: Any,
) -> HeadWrite:
    """Repair a classifier's margins on `history`, leaving its logits on `protected` alone. Works under `jit`.

    Args:
        model: a module that returns logits, or a function of (variables, inputs) that applies one in
            inference mode, such as `lambda variables, x: model.apply(variables, x, train=False)`.
        variables: the model's variables, or its bare parameters.
        protected, history: a batch of inputs each. A module gets a tuple as separate arguments.
        layer: the head's path, such as "classifier/out". By default, the last layer with a kernel to run.
        options: the tolerance and masks of `fiber.write`.
    """
    if not isinstance(variables, Mapping):
        raise ConfigError(
            f"variables must be a flax linen model's dictionary, got a {type(variables).__name__}."
        )
    forward = _forward(model)
    seen = [_observe(forward, variables, inputs, layer) for inputs in (protected, history)]
    leaves, structure = jax.tree.flatten(variables)
    places = _leaves_under(variables, seen[0].path)
    d, classes = seen[0].features.shape[1], seen[0].logits.shape[1]
    shapes = {name: leaves[index].shape for name, index in places.items()}
    dtypes = {str(leaves[index].dtype) for index in places.values()}
    if (
        shapes not in ({"kernel": (d, classes)}, {"kernel": (d, classes), "bias": (classes,)})
        or len(dtypes) > 1
    ):
        raise ConfigError(
            f"The head {'/'.join(seen[0].path)!r} must have a kernel {(d, classes)} in the variables, and "
            f"at most a bias of the same dtype; found {shapes} of {sorted(dtypes)}."
        )

    head, rows = jnp.asarray(leaves[places["kernel"]]).T, [each.features for each in seen]
    if "bias" in places:
        head = jnp.column_stack([head, leaves[places["bias"]]])
        rows = [jnp.pad(features, ((0, 0), (0, 1)), constant_values=1) for features in rows]

    def with_head(head: Float[Array, "classes columns"]) -> Variables:
        parts = {"kernel": head[:, :d].T, "bias": head[:, -1]}
        replaced = {index: parts[name] for name, index in places.items()}
        return jax.tree.unflatten(structure, [replaced.get(index, leaf) for index, leaf in enumerate(leaves)])

    frame = fiber.make_frame(head, rows[0], rows[1], labels, margin, cap, **options)
    result = fiber.transact(frame)
    before = jnp.concatenate([each.logits for each in seen])
    after = jnp.concatenate([forward(with_head(result.head), inputs) for inputs in (protected, history)])
    native = fiber.check_native(before, after, labels, margin, **options)
    result = fiber.confirm(result, head, native)
    return HeadWrite(with_head(result.head), result, frame, native)
