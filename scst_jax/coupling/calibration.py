"""Choosing SGDW's rates so that its updates are about as long as AdamW's (section 5.7)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from scst_jax.agents.continual import Continual
from scst_jax.envs.config import ConfigError
from scst_jax.runner.workspace import Workspace


def calibrate(
    learner: Continual,
    seed: int,
    encoder_rates: Sequence[float],
    head_rates: Sequence[float],
    *,
    workspace: Workspace | None = None,
    **execution: Any,
) -> xr.Dataset:
    """SGDW on the first task at each pair of rates, beside `learner` itself. Use a seed that no result does.

    The `encoder_ratio` and `head_ratio` are of mean update norms, SGDW's over the learner's. `mismatch` is
    the larger of their absolute logarithms, and `relative_accuracy` is over the learner's too.
    """
    workspace = workspace or Workspace(None, execution)
    budget: dict[str, Any] = {"steps": learner.schedule.ends[0], "evaluations": 1}
    sweep = {"encoder_rate": encoder_rates, "head_rate": head_rates}
    runs = (
        workspace.train("calibration-reference", learner, [seed], **budget),
        workspace.train("calibration", learner.replace(optimizer="sgdw"), [seed], sweep=sweep, **budget),
    )
    reference, sgdw = (run.metrics.isel(seed=0, step=0, drop=True) for run in runs)
    relative = sgdw / reference
    ratios = {f"{part}_ratio": relative[f"{part}_update_norm"] for part in ("encoder", "head")}
    # An encoder without parameters has no ratio, and `fmax` passes over it.
    mismatch = np.fmax(*(abs(np.log(ratio)) for ratio in ratios.values()))
    return (
        sgdw[["cross_entropy"]]
        .assign(ratios)
        .assign(mismatch=mismatch, relative_accuracy=relative["accuracy"])
    )


def matched_rates(table: xr.Dataset, floor: float = 0.95, by: str = "mismatch") -> dict[str, float]:
    """The rates with the least `by` in `calibrate`'s table, of those with relative accuracy >= `floor`."""
    eligible = table[by].where(table["relative_accuracy"] >= floor)
    if eligible.isnull().all():
        raise ConfigError(
            f"No pair of SGDW rates reaches {floor} of the reference's accuracy on the first task; the best "
            f"reaches {float(table['relative_accuracy'].max()):.3g}. Widen the grid, or lower the floor."
        )
    best = eligible.isel(eligible.argmin(...))
    return {name: float(best[name]) for name in ("encoder_rate", "head_rate")}
