"""Users' arrays, checked and brought to one form: (episodes, time, units), with a mask of used steps."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from scst_jax.envs.config import ConfigError

Activity = Float[np.ndarray, "episodes time units"]
Mask = Bool[np.ndarray, "episodes time"]


class Usage(NamedTuple):
    """What an analysis used, and what it left out. A continuous recording is one episode."""

    episodes: int
    steps: int
    left_out_episodes: tuple[int, ...]
    left_out_steps: int
    """Masked or missing, those of left-out episodes included."""
    left_out_units: dict[str, tuple[int, ...]]
    """By array: the units that are always missing, or do not vary."""


class Recordings(NamedTuple):
    """Simultaneous arrays, zero wherever data is left out. Episodes with no step in use are gone."""

    arrays: dict[str, Activity]
    covariates: Float[np.ndarray, "episodes time covariates"]
    mask: Mask
    given: Mask
    """The mask with every episode that was given."""
    lengths: Int[np.ndarray, " given_episodes"]
    continuous: bool

    @property
    def has_gaps(self) -> bool:
        """Whether the episodes differ in the steps that they have, or a continuous recording lacks some."""
        return not (self.mask if self.continuous else self.mask == self.mask[0]).all()

    def time_locked(self, asked: bool) -> bool:
        """Whether to remove time-locked means, which one recording does not have."""
        if asked and len(self.mask) == 1 < len(self.given):
            raise ConfigError(f"Too few episodes: only one of {len(self.given)} is left.")
        return asked and len(self.mask) > 1

    def per_step(self, name: str, values: Any) -> Shaped[np.ndarray, "episodes time"]:
        """Values given for each episode or step, laid out as the mask is."""
        return _per_step(name, values, self.lengths, self.continuous)[self.given.any(axis=1)]

    def as_given(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """Results for each step in use, laid out as the input was, with `fill` at the other steps."""
        if self.given.all():
            whole = values.reshape(self.given.shape + values.shape[1:])
        else:
            whole = np.full(self.given.shape + values.shape[1:], fill, values.dtype)
            whole[self.given] = values
        return whole[0] if self.continuous else whole

    def usage(self, **varying: Bool[np.ndarray, " units"]) -> Usage:
        steps, absent = int(self.mask.sum()), np.flatnonzero(~self.given.any(axis=1))
        units = {name: tuple(np.flatnonzero(~kept).tolist()) for name, kept in varying.items()}
        return Usage(len(self.mask), steps, tuple(absent.tolist()), int(self.lengths.sum()) - steps, units)


def rows(values: np.ndarray, mask: Mask) -> np.ndarray:
    """The steps in use, in order, along one axis."""
    return values.reshape(mask.size, *values.shape[2:]) if mask.all() else values[mask]


def read(
    arrays: Mapping[str, Any], mask: Any = None, covariates: Any = None, drop_missing: bool = False
) -> Recordings:
    """Check simultaneous arrays, named as the caller's arguments are."""
    values, lengths, continuous = _aligned(arrays)
    shape = next(iter(values.values())).shape[:2]
    used = np.arange(shape[1]) < lengths[:, None]
    if mask is not None:
        chosen = _per_step("mask", mask, lengths, continuous)
        if chosen.dtype.kind not in "biuf" or not np.isin(chosen, (0, 1)).all():
            raise ConfigError("mask must hold only True (keep) and False (leave out), or 1 and 0.")
        used = used & chosen.astype(bool)
    values["covariates"] = np.zeros((*shape, 0))
    if covariates is not None:
        columns = _per_step("covariates", covariates, lengths, continuous, columns=True)
        values["covariates"] = _numbers("covariates", columns)

    asked = used
    for name, array in values.items():
        if (finite := np.isfinite(array)).all():
            continue
        values[name], missing = np.where(finite, array, 0), ~finite & asked[..., None]
        if missing.any() and not drop_missing:
            episode, step, unit = np.unravel_index(missing.argmax(), missing.shape)
            raise ConfigError(
                f"{name} has {missing.sum():,} NaN or infinite values, the first at "
                f"{'' if continuous else f'episode {episode}, '}step {step}, column {unit}. "
                "Mask them, or set drop_missing to leave them out."
            )
        # A unit that is never there would take every step with it. As zeros, it is left out as constant.
        used = used & ~missing[..., finite[asked].any(axis=0)].any(axis=2)
    if not used.any():
        raise ConfigError("No step is left: every one is masked or has a missing value.")

    if not used.all():
        present = used.any(axis=1)
        values = {name: array[present] * used[present, :, None] for name, array in values.items()}
    confounds = values.pop("covariates")
    return Recordings(values, confounds, used[used.any(axis=1)], used, lengths, continuous)


def _aligned(arrays: Mapping[str, Any]) -> tuple[dict[str, Activity], np.ndarray, bool]:
    """The arrays with three axes, the episodes' lengths, and whether there was no episode axis."""
    values, lengths, layouts = {}, {}, {}
    for name, given in arrays.items():
        array, ragged = padded(name, given)
        array = _numbers(name, array)
        if array.ndim not in (2, 3) or not array.size:
            raise ConfigError(
                f"{name} has shape {array.shape}, but must be (episodes, time, units) or (time, units), "
                "and not empty."
            )
        values[name], layouts[name] = array if array.ndim == 3 else array[None], array.shape
        lengths[name] = np.full(len(values[name]), array.shape[-2]) if ragged is None else ragged
    first, *others = arrays
    for name in others:
        if layouts[name][:-1] != layouts[first][:-1]:
            raise ConfigError(
                f"{first} has shape {layouts[first]} and {name} has shape {layouts[name]}. Only the last "
                "axis, the units, may differ: both must cover the same episodes and steps."
            )
        for episode in np.flatnonzero(lengths[name] != lengths[first]):
            raise ConfigError(
                f"Episode {episode} has {lengths[first][episode]} steps in {first} and "
                f"{lengths[name][episode]} in {name}. Both must cover the same steps."
            )
    return values, lengths[first], len(layouts[first]) == 2


def padded(name: str, given: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """An array. Episodes of unequal lengths are padded at their ends, and come with those lengths."""
    if np.ma.isMaskedArray(given):
        return _numbers(name, given).filled(np.nan), None  # type: ignore[attr-defined]
    if not isinstance(given, list | tuple):
        return np.asarray(given), None
    episodes = [padded(name, each)[0] for each in given]
    if len({each.shape for each in episodes}) <= 1:
        return np.asarray(episodes), None
    if len({(each.ndim, each.shape[1:]) for each in episodes}) > 1:
        raise ConfigError(f"The episodes of {name} may differ in length only, not in their other axes.")
    lengths = np.array([len(each) for each in episodes])
    steps = np.concatenate(episodes)
    whole = np.zeros((len(episodes), lengths.max(), *steps.shape[1:]), steps.dtype)
    whole[np.arange(lengths.max()) < lengths[:, None]] = steps
    return whole, lengths


def unpadded(values: np.ndarray, lengths: np.ndarray | None) -> Any:
    """The inverse of `padded`: a list of episodes if they came with lengths."""
    return values if lengths is None else [each[:n] for each, n in zip(values, lengths, strict=True)]


def _numbers(name: str, array: np.ndarray) -> np.ndarray:
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise ConfigError(f"{name} must hold real numbers, but its type is {array.dtype}.")
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)


def _per_step(
    name: str, given: Any, lengths: np.ndarray, continuous: bool, columns: bool = False
) -> np.ndarray:
    """Values for each episode or step, as (episodes, time), and then any columns."""
    original, ragged = padded(name, given)
    array, shape = original, (len(lengths), int(lengths.max()))
    if ragged is not None and not np.array_equal(ragged, lengths):
        raise ConfigError(f"The episodes of {name} must be as long as those of the activity.")
    if continuous:
        array = array[None]
    elif array.shape[:2] != shape and array.shape[:1] == shape[:1] and array.ndim <= 1 + columns:
        array = np.repeat(array[:, None], shape[1], axis=1)
    if columns and array.ndim == 2:
        array = array[..., None]
    if array.shape[:2] != shape or array.ndim != 2 + columns:
        allowed = f"({shape[1]},)" if continuous else f"({shape[0]},) or {shape}"
        raise ConfigError(
            f"{name} has shape {original.shape}, but must be {allowed}"
            f"{', with an optional last axis' * columns}."
        )
    return array
