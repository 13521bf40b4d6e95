"""What is left of activity without its means and covariates."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.linalg
from jaxtyping import Bool, Float

from scst_jax.envs.config import ConfigError

from .recordings import Activity, Mask, Recordings, read, rows

ROUNDING = 1e-6
"""Variation below this share of a unit's size is float32's rounding error. Float64's is its square."""


def time_locked_residuals(x: Any, *, mask: Any = None, drop_missing: bool = False) -> Activity:
    """Each episode minus the mean over episodes at the same step and unit. Left-out steps are NaN."""
    data = read({"x": x}, mask, None, drop_missing)
    if len(data.mask) < 2:
        raise ConfigError("Time-locked means need at least 2 episodes, in an (episodes, time, units) array.")
    return data.as_given(rows(centered(data.arrays["x"], data.mask, True), data.mask), np.nan)


def centered(values: Activity, mask: Mask, time_locked: bool) -> Activity:
    """Without each unit's mean, at each step or overall. Masked steps are zero, before and after."""
    axes = (0,) if time_locked else (0, 1)
    total = values.sum(axes, np.float64)
    result = values - (total / np.maximum(mask.sum(axes), 1)[..., None]).astype(values.dtype)
    result[~mask] = 0
    return result


def covariate_basis(covariates: Activity, mask: Mask, time_locked: bool) -> Activity:
    """Orthonormal columns that span the centred covariates. Constant and redundant ones add none."""
    if not covariates.shape[2]:
        return covariates
    columns = centered(covariates.astype(np.float64), mask, time_locked).reshape(mask.size, -1)
    sizes = np.linalg.norm(columns, axis=0)
    varying = sizes > 1e-12 * np.sqrt(squares(covariates))
    return scipy.linalg.orth(columns[:, varying] / sizes[varying], ROUNDING).reshape(*mask.shape, -1)


def residuals(values: Activity, basis: Activity, mask: Mask, time_locked: bool) -> Activity:
    """Least-squares residuals from the means and the covariates' basis together."""
    result = centered(values, mask, time_locked)
    if basis.shape[2]:
        basis = basis.astype(values.dtype)
        result -= basis @ np.tensordot(basis, result, ((0, 1), (0, 1)))
    return result


def squares(values: Activity) -> Float[np.ndarray, " units"]:
    """Each unit's sum of squares."""
    sums = np.einsum("etu,etu->eu", values, values).sum(axis=0, dtype=np.float64)
    extreme = ~((sums > 1e-20) & (sums < 1e30))  # Squares that float32 may not hold.
    sums[extreme] = np.sum(values[..., extreme].astype(np.float64) ** 2, axis=(0, 1))
    return sums


def varying_residuals(
    data: Recordings, name: str, basis: Activity, time_locked: bool
) -> tuple[Activity, Bool[np.ndarray, " units"]]:
    """The residuals of the units that still vary, and which units those are."""
    values = data.arrays[name]
    result = residuals(values, basis, data.mask, time_locked)
    varying = squares(result) > (ROUNDING if values.dtype == np.float32 else ROUNDING**2) ** 2 * squares(
        values
    )
    if not varying.any():
        removed = ["time-locked means"] * time_locked + ["covariates"] * bool(basis.shape[2])
        after = f" once the {' and '.join(removed)} are removed" if removed else ""
        raise ConfigError(f"Every unit of {name} is constant{after}, so the result is undefined.")
    return result if varying.all() else result[..., varying], varying


def own_residuals(
    arrays: Iterable[Activity], covariates: Activity, chosen: Mask, time_locked: bool
) -> list[Activity]:
    """The chosen steps, without means and covariates fitted on them alone.

    Residuals from a common fit sum to zero, so each part of the data would mirror the rest.
    """
    part = chosen.any(axis=1) if len(chosen) > 1 else np.s_[:, chosen[0]]
    basis = covariate_basis(covariates[part], chosen[part], time_locked)
    return [residuals(each[part], basis, chosen[part], time_locked) for each in arrays]
