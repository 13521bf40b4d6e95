"""CKA between social chasers that watch the same episodes."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from jaxtyping import Bool, PyTree

from scst_jax import analysis

from .chaser_measures import out_of_sight, where_defined
from .chaser_recordings import Players, Recording, replay

PROBE_SEEDS, EPISODES_FROM_EACH = 3, 8
PLAIN: dict[str, Any] = {"remove_time_locked": False, "debias": "none"}


class Variant(NamedTuple):
    task: str
    """In which the probe was recorded."""
    networks: str
    plain: bool = False
    """Whether to use the report's estimator in place of the debiased one."""
    unseen: bool = False


VARIANTS = {
    # The report most likely took its probe from non-social runs, by a slip in a file pattern.
    "plain, non-social probe": Variant("non-social", "trained", plain=True),
    "plain": Variant("social", "trained", plain=True),
    "debiased": Variant("social", "trained"),
    "out of sight": Variant("social", "trained", unseen=True),
    "untrained": Variant("social", "untrained"),
    "no memory": Variant("social", "no memory"),
}


class Probe(NamedTuple):
    observation: PyTree
    used: Bool[np.ndarray, "episodes time"]
    in_vision: Bool[np.ndarray, "episodes time"]

    @classmethod
    def of(cls, recordings: Sequence[Recording]) -> "Probe":
        """The first kept episodes of each recording, padded to the size of one to share its program."""
        chosen = np.concatenate(
            [each.kept & (each.kept.cumsum() <= EPISODES_FROM_EACH) for each in recordings]
        )
        order = np.argsort(~chosen, kind="stable")[: len(recordings[0].kept)]
        parts = [(each.observation, each.before["in_vision"]) for each in recordings]
        observation, in_vision = jax.tree.map(lambda *xs: np.concatenate(xs)[order], *parts)
        return cls(observation, np.broadcast_to(chosen[order, None], in_vision.shape), in_vision)


def similarities(
    chasers: Mapping[tuple[str, int], Mapping[str, Players]],
    probes: Mapping[str, Probe],
    architectures: Sequence[str],
    seeds: Sequence[int],
) -> xr.DataArray:
    """Each seed against the next, so that the diagonal shows how alike two seeds of one architecture are."""

    @functools.lru_cache(2 * len(architectures))
    def activity(architecture: str, seed: int, task: str, networks: str) -> np.ndarray:
        return replay(chasers[architecture, seed][networks], probes[task].observation)[:, :, 0]

    coords = {
        "variant": [*VARIANTS],
        "seed": [*seeds],
        "architecture": [*architectures],
        "other": [*architectures],
    }
    values = xr.DataArray(np.nan, coords, list(coords))
    for (seed, following), (name, (task, networks, plain, unseen)) in itertools.product(
        zip(seeds, [*seeds[1:], seeds[0]], strict=True), VARIANTS.items()
    ):
        for first, second in itertools.combinations_with_replacement(architectures, 2):
            units = (first, seed), (second, following)
            if task in probes and units[0] != units[1] and all(unit in chasers for unit in units):
                _, used, in_vision = probes[task]
                mask = out_of_sight(used, in_vision) if unseen else used
                with where_defined():
                    both = (activity(*unit, task, networks) for unit in units)
                    found = analysis.cka(*both, mask=mask, **(PLAIN if plain else {}))
                    values.loc[name, seed, first, second] = values.loc[name, seed, second, first] = found
    return values
