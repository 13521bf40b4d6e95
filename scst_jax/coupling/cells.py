"""Four-cell contrasts (section 2.4): one write or none, crossed with a continuation off or on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from scst_jax.agents.continual import Continual, undo_write
from scst_jax.envs.config import Config, ConfigError, Count, Natural, require, validate
from scst_jax.runner.loop import Measure

from .readouts import by_label, measured
from .trajectories import Trajectory, carry_on

WRITES, CONTINUATIONS = ["identity", "execute"], ["off", "on"]


class Anchor(Config):
    """The `nth` commit from step `first` through `last`. `Anchor(351, 351)` is a fixed step.

    The rule looks at nothing after the write. If no commit meets it, the seed is not activated.
    """

    first: Natural
    last: Natural
    nth: Count = 1


def cell_changes(learner: Continual, step: int, write: str, continuation: str) -> dict[str, int]:
    """What makes `learner`, from its root, follow its own path through `step` and then one cell."""
    changes = {"fiber.until": step + (write == "execute")}
    if continuation == "off":
        changes["distillation.until" if learner.distillation else "replay.until"] = step + 1
    return changes


def four_cells(
    trajectory: Trajectory,
    anchors: Mapping[str, Anchor],
    horizons: Sequence[int] = (32, 128),
    probe: Measure | None = None,
) -> xr.Dataset:
    """Branch each seed at each anchor, with later writes disabled, and read the validation split.

    The continuation that is switched off is the learner's distillation if it has one, and else its replay.

    Args:
        trajectory: One that has not passed the first anchor. It is left at the last consultation needed.
        anchors: Rules by name. Those that choose the same step share their cells.
        horizons: The numbers of further updates after which to read.
        probe: A `function(learner, state, key)` of each activated parent, just after its write.

    Returns:
        `by_label`'s variables over (anchor, seed, horizon, write, continuation, label); and over (anchor,
        seed) the `step`, the probe's numbers, and whether the parent or one of its cells `failed`.
        Without a step everything is NaN: nonactivation is never a contrast of zero.
    """
    learner = trajectory.learner
    _check(learner, anchors, horizons)
    steps = xr.DataArray(
        np.nan, {"anchor": list(anchors), "seed": trajectory.seeds}, ("anchor", "seed")
    ).copy()
    failed, parts = xr.zeros_like(steps), []
    for step in learner.consultations:
        waiting = [
            (name, seed)
            for name, rule in anchors.items()
            for seed in trajectory.seeds
            if rule.first <= step <= rule.last and np.isnan(steps.loc[name, seed])
        ]
        if not waiting:
            continue
        commits, status = trajectory.commits(step), trajectory.at(step + 1).status
        for name, seed in waiting:
            counted = [each for each in commits[seed] if each >= anchors[name].first]
            steps.loc[name, seed] = step if counted[anchors[name].nth - 1 :] == [step] else np.nan
            failed.loc[name, seed] = int(status["failed_step"].sel(seed=seed) > 0)
        chosen = steps == step
        if seeds := steps["seed"][chosen.any("anchor")].values.tolist():
            parts.append(_cells(trajectory, seeds, horizons, probe).where(chosen))

    found = _blank(learner, horizons).broadcast_like(steps)
    for part in parts:
        found = found.combine_first(part).reindex_like(found)
    diverged = steps.notnull() & ~(abs(found["loss"]) < np.inf).all(list(_coords(learner, horizons)))
    failed = failed.where(~diverged, 1)
    return found.assign(step=steps, failed=failed).transpose("anchor", "seed", *_coords(learner, horizons))


def _check(learner: Continual, anchors: Mapping[str, Anchor], horizons: Sequence[int]) -> None:
    require("horizons", tuple(horizons), tuple[Count, ...])
    require("anchors", anchors, Mapping[str, Anchor])
    if not anchors or not horizons or list(horizons) != sorted(set(horizons)):
        raise ConfigError(f"There must be an anchor, and horizons must increase; they are {tuple(horizons)}.")
    for name, rule in anchors.items():
        validate(rule, f"{name}.")
        if sum(rule.first <= step <= rule.last for step in learner.consultations) < rule.nth:
            steps = learner.consultations
            raise ConfigError(
                f"The anchor {name!r} needs {rule.nth} of the consultations from step {rule.first} through "
                f"{rule.last}, but they are every {steps.step} steps from {steps[0]} through {steps[-1]}."
            )


def _coords(learner: Continual, horizons: Sequence[int]) -> dict[str, list[Any]]:
    labels = list(learner.tasks.names)
    return {"horizon": list(horizons), "write": WRITES, "continuation": CONTINUATIONS, "label": labels}


def _blank(learner: Continual, horizons: Sequence[int]) -> xr.Dataset:
    coords = _coords(learner, horizons)
    nothing = xr.DataArray(np.nan, coords, list(coords))
    return xr.Dataset(dict.fromkeys(("examples", "correct", "loss", "old"), nothing))


def _cells(
    trajectory: Trajectory, seeds: list[int], horizons: Sequence[int], probe: Measure | None
) -> xr.Dataset:
    """A trajectory's state has already been written to, so the identity cells take the write back."""
    start = trajectory.updates
    arms = {
        f"{write}-{continuation}": cell_changes(trajectory.learner, start - 1, write, continuation)
        | ({"state": undo_write} if write == "identity" else {})
        for write in WRITES
        for continuation in CONTINUATIONS
    }
    names = xr.DataArray(np.reshape(list(arms), (2, 2)), [("write", WRITES), ("continuation", CONTINUATIONS)])
    run, tables = trajectory.branch(seeds, arms, horizons[0]), []
    for horizon in horizons:
        run = carry_on(trajectory.workspace, f"{trajectory.name}-{start}-branch", run, start + horizon)
        tables.append(by_label(run).sel(arm=names).drop_vars("arm").expand_dims(horizon=[horizon]))
    cells = xr.concat(tables, "horizon")
    return cells.merge(measured(trajectory.at(start).sel(seed=seeds), probe)) if probe else cells


def contrasts(cells: xr.DataArray) -> xr.Dataset:
    """From one readout over `write` and `continuation`: the write's value under each, and their difference.

    The `interaction` is also `gain_after_execute - gain_after_identity`, the continuation's two values.
    """

    def effect(dim: str, levels: list[str]) -> xr.DataArray:
        return cells.sel({dim: levels[1]}, drop=True) - cells.sel({dim: levels[0]}, drop=True)

    value, gain = effect("write", WRITES), effect("continuation", CONTINUATIONS)
    found = {f"value_{each}": value.sel(continuation=each, drop=True) for each in CONTINUATIONS}
    found |= {f"gain_after_{each}": gain.sel(write=each, drop=True) for each in WRITES}
    return xr.Dataset(found | {"interaction": found["value_on"] - found["value_off"]})
