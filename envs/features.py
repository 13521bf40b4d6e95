"""The control problem that the traps paper's tasks share: report two active features from noisy senses."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .randomness import normal

S, E = 0, 1
ROOT = -1


class Problem(NamedTuple):
    branch: Int[Array, ""]
    """S or E at a control step, and ROOT while a route is being chosen."""
    active: Bool[Array, " features"]
    target: Float[Array, " features"]
    """The values Z of the active features, and zero for the others."""

    def error(self, control: Float[Array, " features"]) -> Float[Array, ""]:
        return jnp.sum(jnp.where(self.active, control - self.target, 0) ** 2)


Posed = tuple[Problem, Float[Array, " senses"]]


class Features(NamedTuple):
    """The senses are one noisy input for each feature, then `nuisance` inputs of pure noise."""

    size: int
    nuisance: int
    noise: float
    pair: Callable[[Int[Array, ""], Float[Array, " draws"]], Bool[Array, " features"]]
    """Which features a branch activates, given `draws` standard normals."""
    draws: int = 1

    def blank(self) -> Posed:
        problem = Problem(jnp.int32(ROOT), jnp.zeros(self.size, bool), jnp.zeros(self.size, jnp.float32))
        return problem, jnp.zeros(self.size + self.nuisance, jnp.float32)

    def pose(
        self, key: PRNGKeyArray, branch: Int[ArrayLike, ""], wanted: Bool[ArrayLike, ""] = True
    ) -> Posed:
        """Draw the problem behind a branch. A batch in which none is `wanted` draws no random numbers."""
        branch, senses = jnp.int32(branch), self.size + self.nuisance
        drawn = normal(key, senses + self.size + self.draws, wanted)
        noise, values, choice = jnp.split(drawn, [senses, senses + self.size])
        active = self.pair(branch, choice)
        target = jnp.where(active, values, 0)
        seen = jnp.concatenate([target + self.noise * noise[: self.size], noise[self.size :]])
        return Problem(branch, active, target), seen

    def given(self, active: Bool[ArrayLike, " features"]) -> "Features":
        """The same senses, with these features active behind either branch."""
        return self._replace(pair=lambda *_: jnp.asarray(active))


def three_features(noise: float) -> Features:
    """S activates features {1, 3} or {2, 3}, and E activates {1, 3} or {1, 2}, each with probability 1/2."""

    def pair(branch: Int[Array, ""], draws: Float[Array, " 1"]) -> Bool[Array, " 3"]:
        silent = jnp.where(draws[0] < 0, 1, jnp.where(branch == E, 2, 0))
        return jnp.arange(3) != silent

    return Features(3, 5, noise, pair)
