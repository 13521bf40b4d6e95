"""Removing shared dimensions from activity, and a control that removes as much variance elsewhere."""

import warnings
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, PRNGKeyArray

from scst_jax.envs.config import ConfigError, Count, require

from . import resampling
from .recordings import Recordings, read, rows
from .residuals import varying_residuals
from .shared_dimensions import SharedDimensions

Method = Literal["matched", "report"]
Side = Literal["x", "y"]
REPORT_CONTROL_DIMS = 25
MISMATCH = 0.2
"""A control warns if its variance is further than this share from the target."""


class Subspace(NamedTuple):
    """Orthonormal directions in the coordinates (activity - mean) / scale. It is a pytree of arrays.

    Columns of zeros remove nothing, so bases may be padded to one width, and then stacked or jitted once.
    """

    basis: Float[np.ndarray, "units dims"]
    mean: Float[np.ndarray, " units"]
    scale: Float[np.ndarray, " units"]


def remove_subspace(
    activity: Float[Array, "*steps units"], subspace: Subspace
) -> Float[Array, "*steps units"]:
    """Activity, in its own units, held at its mean within the subspace. This works under `jit` and `vmap`."""
    basis, mean, scale = subspace
    within = jnp.matmul((activity - mean) / scale, basis, precision="highest")
    return activity - scale * jnp.matmul(within, basis.T, precision="highest")


def shared_subspace(
    activity: Any,
    shared: SharedDimensions,
    *,
    dims: int = 10,
    side: Side = "x",
    mask: Any = None,
    drop_missing: bool = False,
    method: Method = "matched",
) -> Subspace:
    """The leading `dims` of a `plsc` result, for the `activity` that was its x or its y.

    "matched" removes them in the standardised coordinates in which they were found. "report" applies the
    same loadings to raw activity.
    """
    require("dims", dims, Count)
    require("side", side, Side)
    require("method", method, Method)
    loadings, scale = (
        (shared.x_loadings, shared.x_scale) if side == "x" else (shared.y_loadings, shared.y_scale)
    )
    if dims > loadings.shape[1]:
        raise ConfigError(f"dims is {dims}, but there are only {loadings.shape[1]} dimensions.")
    data = _read(activity, mask, drop_missing, len(loadings))
    if method == "report":
        return Subspace(loadings[:, :dims], np.zeros_like(scale), np.ones_like(scale))
    return Subspace(loadings[:, :dims], _steps(data).mean(axis=0), scale)


def variance_removed(
    activity: Any, subspace: Subspace, *, mask: Any = None, drop_missing: bool = False
) -> float:
    """The share of the activity's variance, in the subspace's coordinates, that lies within it."""
    data = _read(activity, mask, drop_missing, len(subspace.basis))
    covariance = _covariance(_steps(data) / subspace.scale)
    return float(_shares(covariance, subspace.basis).sum())


def control_subspace(
    activity: Any,
    shared: Subspace,
    *,
    key: PRNGKeyArray,
    dims: int | None = None,
    mask: Any = None,
    drop_missing: bool = False,
    method: Method = "matched",
) -> Subspace:
    """Directions to remove in place of `shared`, as a control.

    "matched" shifts each unit in time by its own offset, and takes principal components of the result that
    are orthogonal to `shared`: `dims` of them, or as many as best match the variance that `shared` removes
    from the real activity. It warns if none come close. "report" takes the top 25 principal components of
    the standardised activity, which overlap `shared`.
    """
    require("dims", dims, Count | None)
    require("method", method, Method)
    rng, data = resampling.generator(key), _read(activity, mask, drop_missing, len(shared.basis))
    centered, varying = varying_residuals(data, "activity", data.covariates, time_locked=False)
    values = rows(centered, data.mask).astype(np.float64)
    if method == "report":
        axes = _principal_axes(_covariance(values / values.std(axis=0)))
        count = dims or min(REPORT_CONTROL_DIMS, len(axes))
    else:
        values /= shared.scale[varying]
        others = scipy.linalg.null_space(shared.basis[varying].T)
        if not others.size:
            raise ConfigError("The shared subspace spans every unit that varies, which leaves no control.")
        episodes = np.split(values, np.cumsum(data.mask.sum(axis=1))[:-1])
        scrambled = np.concatenate([_shift_units(episode, rng) for episode in episodes])
        axes = others @ _principal_axes(others.T @ _covariance(scrambled) @ others)
        count = dims or _matching_count(_covariance(values), axes, shared.basis[varying])
    if count > axes.shape[1]:
        raise ConfigError(f"dims is {count}, but there are only {axes.shape[1]} directions to choose from.")
    basis = np.zeros((len(varying), count))
    basis[varying] = axes[:, :count]
    return shared._replace(basis=basis)


def _matching_count(covariance: np.ndarray, axes: np.ndarray, target_basis: np.ndarray) -> int:
    target, removed = _shares(covariance, target_basis).sum(), np.cumsum(_shares(covariance, axes))
    best = int(np.abs(removed - target).argmin())
    if abs(removed[best] - target) > MISMATCH * target:
        warnings.warn(
            f"The closest control removes {removed[best]:.1%} of the variance, but the shared subspace "
            f"removes {target:.1%}.",
            stacklevel=3,
        )
    return best + 1


def _read(activity: Any, mask: Any, drop_missing: bool, units: int) -> Recordings:
    data = read({"activity": activity}, mask, None, drop_missing)
    if (given := data.arrays["activity"].shape[2]) != units:
        raise ConfigError(f"activity has {given} units, but the subspace was found in {units}.")
    return data


def _steps(data: Recordings) -> Float[np.ndarray, "steps units"]:
    return rows(data.arrays["activity"], data.mask).astype(np.float64)


def _shift_units(episode: Float[np.ndarray, "time units"], rng: np.random.Generator) -> np.ndarray:
    time, units = episode.shape
    return np.take_along_axis(episode, (np.arange(time)[:, None] + rng.integers(time, size=units)) % time, 0)


def _covariance(values: Float[np.ndarray, "steps units"]) -> Float[np.ndarray, "units units"]:
    return np.atleast_2d(np.cov(values, rowvar=False))


def _principal_axes(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.eigh(covariance)[1][:, ::-1]


def _shares(covariance: np.ndarray, basis: np.ndarray) -> Float[np.ndarray, " dims"]:
    return np.sum(basis * (covariance @ basis), axis=0) / np.trace(covariance)
