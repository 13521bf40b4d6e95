"""A learner's state as a flat dict of plain arrays, the form in which the runner moves and stores it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from scst_jax.agents.learner import Learner
from scst_jax.agents.parameters import leaves_by_path, signature
from scst_jax.envs.config import ConfigError

Arrays = dict[str, Any]


def _is_key(leaf: Any) -> bool:
    return bool(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def pack(state: PyTree) -> Arrays:
    """Leaves by path, with random keys as their bits."""
    leaves = {path: jnp.asarray(leaf) for path, leaf in leaves_by_path(state).items()}
    return {path: jax.random.key_data(leaf) if _is_key(leaf) else leaf for path, leaf in leaves.items()}


@jax.jit
def initial_state(learner: Learner, seed: Any) -> Any:
    return jax.tree.map(jnp.asarray, learner.init(jax.random.key(seed)))


@dataclasses.dataclass(frozen=True)
class Layout:
    """What it takes to turn packed arrays back into a state."""

    structure: Any
    leaves: tuple[tuple[str, jax.ShapeDtypeStruct], ...]

    @classmethod
    def of(cls, learner: Learner) -> Self:
        return cls.like(initial_state.eval_shape(learner, np.uint32(0)))

    @classmethod
    def like(cls, state: PyTree) -> Self:
        leaves = leaves_by_path(state).items()
        return cls(
            jax.tree.structure(state), tuple((p, jax.ShapeDtypeStruct(x.shape, x.dtype)) for p, x in leaves)
        )

    @property
    def state(self) -> Any:
        """The state's shapes."""
        return jax.tree.unflatten(self.structure, [leaf for _, leaf in self.leaves])

    @property
    def packed(self) -> Arrays:
        """The packed state's shapes."""
        return jax.eval_shape(pack, self.state)

    @property
    def signature(self) -> dict[str, str]:
        return signature(self.state)

    def unpack(self, arrays: Mapping[str, Any]) -> Any:
        """Any leading axes are kept."""
        leaves = [
            jax.random.wrap_key_data(arrays[path], dtype=like.dtype) if _is_key(like) else arrays[path]
            for path, like in self.leaves
        ]
        return jax.tree.unflatten(self.structure, leaves)

    def require(self, found: Mapping[str, str], problem: str) -> None:
        """Raise `ConfigError` naming the leaves in which the signature `found` differs from ours."""
        expected = self.signature
        differences = [
            f"{path} is {found.get(path, 'absent')} but should be {expected.get(path, 'absent')}"
            for path in {**expected, **found}
            if found.get(path) != expected.get(path)
        ]
        if differences:
            more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
            raise ConfigError(f"{problem}: {'; '.join(differences[:3])}{more}.")
