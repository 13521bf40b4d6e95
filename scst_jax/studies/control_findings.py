"""The control study's claims, tables and figures, beside Tables 1, 21 and 22 of the traps paper."""

import math
from collections.abc import Iterator

import scipy.special
import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots, stats
from scst_jax.reports import Picture, Table, span

from .claims import Claim, above, at_most, estimate, near

BASELINE = "baseline"
TASKS = ("dmc/finger-turn-hard", "dmc/hopper-hop")

# For each arm and task, a mean and deviation over three training seeds (Table 21), then the same over five
# evaluations of the best seed (Tables 1 and 22).
REPORTED = {
    ("tdmpc2", BASELINE): ((694.9, 15.2, 749.3, 35.7), (97.2, 85.5, 177.1, 2.9)),
    ("tdmpc2", "phase-replay"): ((780.6, 41.6, 863.3, 60.3), (133.2, 74.2, 206.0, 2.3)),
    ("tdmpc2", "overlap-0.003"): ((759.0, 62.6, 825.6, 70.4), (108.5, 78.0, 184.3, 3.9)),
    ("tdmpc2", "overlap-0.03"): ((814.8, 43.9, 782.6, 37.5), (60.2, 47.4, 103.0, 4.4)),
    ("tdmpc2", "more-entropy"): ((738.4, 64.3, 734.8, 25.9), (114.7, 57.6, 172.6, 4.1)),
    ("tdmpc2", "most-entropy"): ((799.9, 75.5, 797.8, 45.4), (105.3, 105.2, 217.2, 4.1)),
    ("sac", BASELINE): ((211.3, 47.9, 257.7, 33.4), (22.3, 23.9, 39.9, 1.8)),
    ("sac", "phase-replay"): ((193.5, 78.3, 269.2, 77.8), (13.2, 16.4, 28.8, 2.8)),
    ("sac", "overlap-0.003"): ((189.7, 98.5, 247.6, 45.6), (18.1, 16.0, 51.4, 1.5)),
    ("sac", "overlap-0.03"): ((197.2, 103.3, 265.5, 45.9), (21.3, 17.5, 32.6, 1.6)),
    ("sac", "more-entropy"): ((216.0, 107.1, 271.5, 41.5), (12.8, 21.3, 32.9, 1.6)),
    ("sac", "most-entropy"): ((216.5, 107.1, 227.5, 55.7), (7.2, 11.4, 19.4, 1.4)),
    ("sac-no-entropy", BASELINE): ((211.9, 97.8, 244.5, 41.1), (24.7, 23.6, 49.8, 1.3)),
    ("sac-no-entropy", "entropy-restored"): ((169.6, 60.7, 171.0, 51.3), (10.6, 16.4, 29.5, 1.5)),
}
DIRECTIONS = {
    ("tdmpc2", "phase-replay"): above(0),
    ("tdmpc2", "overlap-0.003"): above(0),
    ("sac-no-entropy", "entropy-restored"): at_most(0),
}
"""The effects whose sign the paper states for both tasks."""
MARGIN = float(scipy.special.stdtrit(2, 0.975)) / math.sqrt(3)
"""Deviations to the half-width of the paper's own 95% interval."""


def _reported(learner: str, task: str, arm: str) -> tuple[float, ...] | None:
    return REPORTED[learner, arm][TASKS.index(task)] if task in TASKS else None


def _families(results: xr.Dataset) -> Iterator[tuple[str, str, xr.Dataset]]:
    """Each learner and task, with its own arms in the paper's order."""
    for learner in results["learner"].values.tolist():
        arms = [arm for family, arm in REPORTED if family == learner and arm in results["arm"]]
        for task in results["task"].values.tolist():
            yield learner, task, results.sel(learner=learner, task=task, arm=arms, drop=True)


def claims(results: xr.Dataset) -> Iterator[Claim]:
    """A return is borne out within the paper's own 95% interval. So is a gain of no stated sign, within the
    width of the baseline's."""
    for learner, task, found in _families(results):
        base = _reported(learner, task, BASELINE)
        for arm in found["arm"].values.tolist():
            name, about = f"{learner}-{task.rpartition('/')[2]}-{arm}", f"{learner} on {task}, {arm}"
            reported = _reported(learner, task, arm)
            level = estimate(found["return"].sel(arm=arm))
            mean, accepts = (
                (reported[0], near(reported[0], MARGIN * reported[1])) if reported else (None, None)
            )
            yield Claim(f"{name}-return", "Table 21", f"{about}: return", mean, level, accepts)
            if arm != BASELINE:
                gain = None
                if reported and base:
                    gain = round(reported[0] - base[0], 1)
                    accepts = DIRECTIONS.get((learner, arm)) or near(gain, MARGIN * base[1])
                paired = stats.paired(found["return"], arm, BASELINE, drop_failed=True)
                yield Claim(
                    f"{name}-gain", "Table 21", f"{about}: gain over the baseline", gain, paired, accepts
                )


def _spread(values: xr.DataArray) -> str:
    mean = f"{float(values.mean(skipna=False)):.1f}"
    return mean if values.size < 2 else f"{mean} ± {float(values.std(ddof=1, skipna=False)):.1f}"


def tables(results: xr.Dataset) -> Iterator[Table]:
    every, best = [], []
    for learner, task, found in _families(results):
        for arm in found["arm"].values.tolist():
            cell, reported = found.sel(arm=arm), _reported(learner, task, arm)
            papers = ["{} ± {}".format(*reported[i : i + 2]) if reported else "" for i in (0, 2)]
            gain = stats.paired(found["return"], arm, BASELINE, drop_failed=True)
            gained = "" if arm == BASELINE else f"{gain.value:+.1f} {span(gain.low, gain.high)}"
            seeds = ", ".join(f"{value:.0f}" for value in cell["return"].values)
            every.append([learner, task, arm, seeds, _spread(cell["return"]), papers[0], gained])
            best.append(
                [learner, task, arm, str(int(cell["best_seed"])), _spread(cell["best_return"]), papers[1]]
            )
    labels = ["learner", "task", "arm"]
    yield Table(
        "All seeds, beside the paper's Table 21",
        [*labels, "by seed", "mean ± SD", "paper", "paired gain, 95% interval"],
        every,
        "more-entropy and most-entropy are target entropies of -d/2 and 0 for SAC, and 2 and 5 times the "
        "entropy coefficient for TD-MPC2.",
    )
    yield Table(
        "Best checkpoint only, beside the paper's Tables 1 and 22",
        [*labels, "chosen seed", "mean ± SD", "paper"],
        best,
        "Each row is one selected seed on fresh episodes. Its deviation is between evaluations, not between "
        "training runs, so differences between rows are not the effects of interventions.",
    )


def figures(results: xr.Dataset) -> Iterator[Picture]:
    families = list(_families(results))
    figure = Figure((11, 3.2 * len(families)), layout="constrained")
    grid = figure.subplots(len(families), 2, squeeze=False, width_ratios=(2, 3))
    for (left, right), (learner, task, found) in zip(grid, families, strict=True):
        plots.curves(found["curve"], left, each_seed=True, legend=False)
        left.set(title=f"{learner} on {task}: parents", ylabel="return")
        arms = found["arm"].values.tolist()
        reported = {arm: each[0] for arm in arms if (each := _reported(learner, task, arm))}
        plots.dots(found["return"], right, reported=reported).legend()
        right.set(
            title="after each continuation", ylabel="", xticklabels=[arm.replace("-", "\n") for arm in arms]
        )
    caption = (
        "Each parent's return through training. Then each arm's seeds, and their mean with its 95% interval."
    )
    yield Picture("returns", figure, caption)
