"""What the `matching` and `dimensions` studies share: measuring codes, and letting them learn on."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, PRNGKeyArray

from scst_jax import theory
from scst_jax.envs.config import ConfigError
from scst_jax.theory.continuations import Design, Schedule, continue_learning, forced_losses, supports_of
from scst_jax.theory.laws import Laws

CODE = ("axis", "feature")
"""The last two dimensions of a labelled array of codes."""


class Task(NamedTuple):
    """Two actions that each draw a pair uniformly. Its methods keep the labels of their codes."""

    laws: Laws
    delta: float
    noise: float

    def exact_losses(self, codes: xr.DataArray) -> xr.DataArray:
        return _by_branch(codes, lambda flat: _interference(flat, self.laws) + 2 * self.noise**2)

    def sampled_losses(self, key: PRNGKeyArray, codes: xr.DataArray, design: Design) -> xr.DataArray:
        supports = supports_of(self.laws)
        return _by_branch(codes, lambda flat: forced_losses(key, flat, supports, self.noise, design))

    def gap(self, losses: xr.DataArray) -> xr.DataArray:
        """q_E - q_S."""
        return self.delta - losses.sel(branch="E", drop=True) + losses.sel(branch="S", drop=True)

    def learn_on(
        self, key: PRNGKeyArray, codes: xr.DataArray, starts: xr.DataArray, schedule: Schedule
    ) -> xr.Dataset:
        """Each code from each start: `policy` and the exact `gap` and `return` by step, and `final_code`."""
        codes, starts = xr.broadcast(codes, starts, exclude=CODE)
        flat, supports = _flat(codes), supports_of(self.laws)
        path = continue_learning(key, flat, starts.values.ravel(), supports, self.delta, self.noise, schedule)
        policies, learned = map(np.asarray, path)
        runs = starts.expand_dims(step=np.arange(0, schedule.steps + 1, schedule.record_every))
        policy = runs.copy(data=policies.reshape(runs.shape))
        codes = xr.DataArray(learned.reshape(runs.shape + flat.shape[1:]), runs.coords, (*runs.dims, *CODE))
        losses = self.exact_losses(codes)
        gap = self.gap(losses)
        return xr.Dataset(
            {
                "policy": policy,
                "gap": gap,
                "return": policy * gap - losses.sel(branch="S", drop=True),
                "final_code": codes.isel(step=-1, drop=True),
            }
        )


def require_whole_records(steps: int, record_every: int) -> None:
    if steps % record_every:
        raise ConfigError(f"steps is {steps}, but must be a multiple of record_every, {record_every}.")


_interference = jax.jit(jax.vmap(theory.interference, (0, None)))


def _flat(codes: xr.DataArray) -> Float[np.ndarray, "runs dim features"]:
    values = codes.transpose(..., *CODE).values
    return values.reshape(-1, *values.shape[-2:])


def _by_branch(codes: xr.DataArray, losses: Callable[[np.ndarray], Float[Array, "runs 2"]]) -> xr.DataArray:
    labels = codes.isel(dict.fromkeys(CODE, 0), drop=True).expand_dims(branch=["S", "E"], axis=-1)
    return labels.copy(data=np.asarray(losses(_flat(codes))).reshape(labels.shape))
