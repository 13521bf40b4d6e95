"""A whole policy's gain over no writes, as a sum over its commits (section 2.5)."""

import numpy as np
import xarray as xr

from scst_jax.agents.continual import undo_write

from .readouts import by_label
from .trajectories import Trajectory


def telescope(trajectory: Trajectory) -> xr.Dataset:
    """The final `by_label` table of each policy that makes the learner's first k `commits` and no more.

    Differences along `commits` add up to the whole gain, though each depends on this nesting. `step` is that
    of the k-th commit. Entries past a seed's own number of commits repeat its whole policy, with no step.
    """
    learner = trajectory.learner
    prefixes: dict[int, list[xr.Dataset]] = {seed: [] for seed in trajectory.seeds}
    steps: dict[int, list[float]] = {seed: [np.nan] for seed in trajectory.seeds}
    for step in learner.consultations:
        seeds = [seed for seed, commits in trajectory.commits(step).items() if step in commits]
        if not seeds:
            continue
        if left := learner.steps - trajectory.updates:
            arms = {"stopped": {"state": undo_write, "fiber.until": step}}
            stopped = by_label(trajectory.branch(seeds, arms, left).sel(arm="stopped"))
        else:
            stopped = by_label(trajectory.at(learner.steps), undone=True)
        for seed in seeds:
            prefixes[seed].append(stopped.sel(seed=seed))
            steps[seed].append(step)

    whole, count = by_label(trajectory.at(learner.steps)), max(map(len, steps.values()))
    tables = [
        xr.concat([*each, *[whole.sel(seed=seed)] * (count - len(each))], "commits").assign(
            step=("commits", steps[seed] + [np.nan] * (count - len(steps[seed])))
        )
        for seed, each in prefixes.items()
    ]
    return xr.concat(tables, "seed").assign_coords(commits=range(count))
