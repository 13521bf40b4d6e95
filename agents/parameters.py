"""Naming parts of a parameter tree."""

from collections.abc import Callable, Iterable, Mapping

import jax
from jaxtyping import Array, PyTree

from scst_jax.envs.config import unknown


def leaves_by_path(tree: PyTree) -> dict[str, Array]:
    """A pytree's leaves under names like `encoder/hidden_0/kernel`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def map_named(function: Callable[[Array], Array], tree: PyTree, names: Iterable[str]) -> PyTree:
    """Apply `function` to the leaves whose path contains one of `names` as whole components."""
    leaves = leaves_by_path(tree)
    chosen = set()
    for name in names:
        matches = {path for path in leaves if f"/{name}/" in f"/{path}/"}
        if not matches:
            raise unknown("layer", name, dict.fromkeys(path.rpartition("/")[0] or path for path in leaves))
        chosen |= matches
    mapped = [function(leaf) if path in chosen else leaf for path, leaf in leaves.items()]
    return jax.tree.unflatten(jax.tree.structure(tree), mapped)


def signature(tree: PyTree) -> dict[str, str]:
    """Each leaf's dtype and shape."""
    return {path: f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves_by_path(tree).items()}


def graft(fresh: PyTree, inherited: PyTree) -> PyTree:
    """`fresh`, with each leaf taken from `inherited` where that has one of the same path, shape and dtype."""
    old, old_types, new_types = leaves_by_path(inherited), signature(inherited), signature(fresh)
    leaves = [
        old[path] if old_types.get(path) == new_types[path] else leaf
        for path, leaf in leaves_by_path(fresh).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves)


def bundled(variables: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """A flax module's parameters, with any other collections among them as `constants`."""
    others = {name: collection for name, collection in variables.items() if name != "params"}
    return dict(variables["params"]) | ({"constants": others} if others else {})


def unbundled(bundle: dict[str, PyTree]) -> dict[str, PyTree]:
    """The module's variables again. The constants get no gradient, so Adam leaves them alone."""
    return {"params": bundle, **jax.lax.stop_gradient(bundle.get("constants", {}))}
