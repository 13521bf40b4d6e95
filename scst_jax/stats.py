"""Intervals and contrasts over seeds, which are the unit of replication.

Functions take a labelled array with a `seed` dimension, or a plain array with seeds on its first axis, and
keep every other dimension. A seed with a missing value is an error; `drop_failed` drops and counts it.
"""

from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

import numpy as np
import scipy  # Its modules load on first use.
import xarray as xr
from numpy.typing import ArrayLike

from scst_jax.envs.config import ConfigError, Count, require, unknown

Values = xr.DataArray | ArrayLike
BATCH_ELEMENTS = 2**22


class Estimate(NamedTuple):
    """A value and its interval: floats, or labelled arrays if dimensions remain. One seed has no bounds."""

    value: Any
    low: Any
    high: Any
    seeds: int
    dropped: int = 0

    def __str__(self) -> str:
        if np.ndim(self.value):
            return f"{self.to_dataset().to_dataframe()}\n({self._count})"
        return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}] ({self._count})"

    @property
    def _count(self) -> str:
        return f"{self.seeds} seeds" + f", {self.dropped} left out" * bool(self.dropped)

    def _repr_html_(self) -> str:
        if np.ndim(self.value):
            return f"{self.to_dataset().to_dataframe().to_html()}<p>{self._count}</p>"
        return f"<p>{self}</p>"

    def to_dataset(self) -> xr.Dataset:
        return xr.Dataset({"value": self.value, "low": self.low, "high": self.high})


class Bootstrap(TypedDict, total=False):
    """The options of `interval`, which every contrast accepts too."""

    statistic: Callable[..., Any]
    confidence: float
    resamples: int
    method: Literal["expanded", "percentile"]
    drop_failed: bool
    rng: int


def interquartile_mean(values: Values, axis: int = 0) -> Any:
    """The mean of the middle half (Agarwal et al. 2021). It can serve as the `statistic` of an interval."""
    if isinstance(values, xr.DataArray):
        return _plain(_by_seed(values).reduce(interquartile_mean, "seed"))
    return scipy.stats.trim_mean(values, 0.25, axis=axis)


def interval(values: Values, **options: Unpack[Bootstrap]) -> Estimate:
    """A statistic over seeds, with its bootstrap interval.

    Args:
        values: One value for each seed.
        **options: `statistic`, a function of an array and `axis` (the mean); `confidence` (0.95); `resamples`
            (10,000); `rng`, the resampling's seed (0); `drop_failed` (False); and `method`. The plain
            `"percentile"` interval is too narrow with few seeds, so the default, `"expanded"`, widens it to
            cover the t interval on the bootstrap's standard error. The two agree as seeds grow.
    """
    return _bootstrap([values], **options)


def unpaired(first: Values, second: Values, **options: Unpack[Bootstrap]) -> Estimate:
    """`first - second` for two independent sets of seeds, each resampled on its own."""
    return _bootstrap([first, second], **options)


def paired(
    values: xr.DataArray,
    treatment: Hashable,
    control: Hashable,
    dim: str = "arm",
    **options: Unpack[Bootstrap],
) -> Estimate:
    """`treatment - control` within each seed, for two labels along `dim`."""
    return interval(_cell(values, dim, treatment) - _cell(values, dim, control), **options)


def differences(values: xr.DataArray, control: Hashable, dim: str = "arm") -> xr.DataArray:
    """Every other label along `dim` less `control`, within each seed. Their `interval` is a paired one."""
    baseline = _cell(values, dim, control)
    if values.sizes[dim] == 1:
        raise ConfigError(f"{control!r} is the only {dim}, so there is nothing to set against it.")
    name = f"{values.name or 'value'} less {control if dim == 'arm' else f'{dim}={control}'}"
    return (values.drop_sel({dim: control}) - baseline).rename(name)


def interaction(
    values: xr.DataArray,
    both: Hashable,
    first: Hashable,
    second: Hashable,
    neither: Hashable,
    dim: str = "arm",
    **options: Unpack[Bootstrap],
) -> Estimate:
    """The four-cell contrast `(both - first) - (second - neither)` within each seed.

    It is how much one change alters the other's effect, and zero if their effects add.
    """
    a, b, c, d = (_cell(values, dim, label) for label in (both, first, second, neither))
    return interval((a - b) - (c - d), **options)


def binomial(
    successes: Values, trials: int | None = None, *, confidence: float = 0.95, drop_failed: bool = False
) -> Estimate:
    """A proportion with its exact Clopper-Pearson interval, from a count and `trials`, or seeds' flags."""
    _require_confidence(confidence)
    dropped = 0
    if trials is None:
        given = _by_seed(successes)
        flags = _complete(given, drop_failed)
        dropped = given.sizes["seed"] - flags.sizes["seed"]
        if not np.isin(flags, (0, 1)).all():
            raise ConfigError("Without `trials`, successes must be True or False for each seed.")
        count, trials = flags.sum("seed"), flags.sizes["seed"]
    else:
        require("trials", trials, Count)
        count = xr.DataArray(successes)
        if not ((count >= 0) & (count <= trials) & (count % 1 == 0)).all():
            raise ConfigError(f"successes is {successes!r}, but must be a whole number from 0 to {trials}.")
    tail = (1 - confidence) / 2
    low = np.where(count == 0, 0, scipy.stats.beta.ppf(tail, count, trials - count + 1))
    high = np.where(count == trials, 1, scipy.stats.beta.isf(tail, count + 1, trials - count))
    share = count / trials if trials else count * np.nan
    value, low, high = (_plain(share.copy(data=x)) for x in (share, low, high))
    return Estimate(value, low, high, trials, dropped)


def _bootstrap(
    groups: list[Values],
    statistic: Callable[..., Any] = np.mean,
    confidence: float = 0.95,
    resamples: int = 10_000,
    method: str = "expanded",
    drop_failed: bool = False,
    rng: int = 0,
) -> Estimate:
    _require_confidence(confidence)
    require("resamples", resamples, Count)
    require("method", method, Literal["expanded", "percentile"])
    given = xr.broadcast(*xr.align(*map(_by_seed, groups), join="exact", exclude=["seed"]), exclude=["seed"])
    kept = [_complete(each, drop_failed).transpose(..., "seed") for each in given]
    samples = [each.values.astype(np.float64) for each in kept]
    sizes = [sample.shape[-1] for sample in samples]

    def contrast(first: np.ndarray, *second: np.ndarray, axis: int) -> Any:
        return statistic(first, axis=axis) - sum(statistic(each, axis=axis) for each in second)

    blank = kept[0].sum("seed").astype(np.float64) * np.nan
    value = contrast(*samples, axis=-1) if min(sizes) else blank.values
    low = high = blank.values
    if (count := min(sizes)) > 1:
        resampled = scipy.stats.bootstrap(
            samples,
            contrast,
            n_resamples=resamples,
            batch=max(1, BATCH_ELEMENTS // max(1, samples[0].size)),
            vectorized=True,
            axis=-1,
            confidence_level=confidence,
            method="percentile",
            rng=np.random.default_rng(rng),
        )
        low, high = resampled.confidence_interval
        if method == "expanded":
            factor = np.sqrt(count / (count - 1)) * scipy.stats.t.isf((1 - confidence) / 2, count - 1)
            reach = factor * resampled.standard_error
            low, high = np.minimum(low, value - reach), np.maximum(high, value + reach)
    value, low, high = (_plain(blank.copy(data=np.reshape(x, blank.shape))) for x in (value, low, high))
    return Estimate(value, low, high, sum(sizes), sum(each.sizes["seed"] for each in given) - sum(sizes))


def _require_confidence(confidence: float) -> None:
    if not 0 < confidence < 1:
        raise ConfigError(f"confidence is {confidence!r}, but must lie between 0 and 1.")


def _by_seed(values: Values) -> xr.DataArray:
    if isinstance(values, xr.Dataset):
        raise ConfigError(f"Choose one variable of the dataset: {', '.join(map(str, values))}.")
    if hasattr(values, "metrics"):
        raise ConfigError("Pass one metric of the run, such as run.metrics['eval_return'].")
    if not isinstance(values, xr.DataArray):
        values = xr.DataArray(np.atleast_1d(values)).rename(dim_0="seed")
    if "seed" not in values.dims:
        raise ConfigError(f"The values need a 'seed' dimension, but have {values.dims}.")
    return values


def _complete(values: xr.DataArray, drop_failed: bool) -> xr.DataArray:
    """The seeds that have every value."""
    whole = xr.apply_ufunc(np.isfinite, values).all([dim for dim in values.dims if dim != "seed"])
    if not (drop_failed or whole.all()):
        seeds = values["seed"].values[~whole.values].tolist()
        more = f" and {len(seeds) - 10} more" * (len(seeds) > 10)
        raise ConfigError(
            f"Seeds {seeds[:10]}{more} have values that are not finite: "
            "they failed, or have not trained that far. Pass drop_failed=True to drop and count them."
        )
    return values.isel(seed=whole.values)


def _cell(values: xr.DataArray, dim: str, label: Hashable) -> xr.DataArray:
    if dim not in _by_seed(values).dims:
        raise ConfigError(f"The values have no dimension {dim!r}. Name one of {values.dims} as `dim=`.")
    if label not in values[dim].values.tolist():
        raise unknown(dim, label, map(str, values[dim].values))
    return values.sel({dim: label}, drop=True)


def _plain(values: xr.DataArray) -> Any:
    return float(values) if values.ndim == 0 else values
