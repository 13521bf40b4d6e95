"""The same feedback with more features and dimensions: Appendix L.2 and Table 10 of the traps paper."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import ClassVar

import jax
import numpy as np
import optax
import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots, stats, theory
from scst_jax.envs.config import ConfigError, Count, NonNegative
from scst_jax.reports import Picture, Table
from scst_jax.runner.workspace import Workspace
from scst_jax.theory.continuations import Design, Schedule, supports_of
from scst_jax.theory.matched_fits import fit_each, matched_datasets

from .base import Preset, Study
from .claims import Claim, at_most, estimate, like_extreme, near
from .matched_runs import CODE, Task, require_whole_records
from .seed_threads import each_seed

STARTS = xr.DataArray([[0.5, 0.5], [0.05, 0.95]], {"start": ["common", "local"], "fitted": ["S", "E"]})
"""The first p(E) of each code's two continuations."""

COLUMNS = {
    "excess": "largest loss above the optimum",
    "gap-S": "first gap, fitted to S",
    "gap-E": "first gap, fitted to E",
    "advantage": "final return, fitted to E less to S",
}
TABLE_10 = {
    "16-in-2": (9.25e-5, -0.21873, 0.65623, 0.21875),
    "16-in-4": (2.30e-4, -0.06246, 0.18746, 0.06250),
    "32-in-2": (7.50e-5, -0.11718, 0.35155, 0.11719),
    "32-in-4": (1.98e-4, -0.03643, 0.10935, 0.03646),
}
TOLERANCE = 2e-4
"""For the table's means: the size of its largest fitting errors."""


class DimensionsStudy(Study):
    seeds: Count = 20
    """Each has its own datasets and training streams."""
    initializations: Count = 2
    features: tuple[Count, ...] = (16, 32)
    dims: tuple[Count, ...] = (2, 4)
    """Each is tried with each number of features, which it must divide."""
    noise: NonNegative = 0.3
    occurrences: Count = 4_096
    """The least number of times that each feature is active in a dataset."""
    fitting_steps: Count = 5_000
    fitting_rate: NonNegative = 0.03
    """Adam's first step size. It falls to a twentieth along a cosine."""
    test_samples: Count = 65_536
    """For each branch."""
    steps: Count = 4_096
    """Of each continuation, in which the code and the policy both learn."""
    record_every: Count = 32
    batch_size: Count = 512
    reward_samples: Count = 1_024
    """For each branch and step."""
    code_rate: NonNegative = 0.03
    actor_rate: NonNegative = 0.2

    name = "dimensions"
    title = "The trap with more features and dimensions"
    about = (
        "Each branch draws pairs from different groups of features, and the two groupings differ by one "
        "exchange. Codes are fitted to matched data from S or from E, and then learn on together with the "
        "policy. Each keeps the policy on the branch that it was fitted to, although E pays more."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {"seeds": 2, "initializations": 1, "features": (4,), "dims": (2,), "occurrences": 64}
            | {"fitting_steps": 20, "test_samples": 256, "steps": 64, "batch_size": 32, "reward_samples": 32},
            "6 s, nearly all compilation",
        ),
        "quick": Preset({"seeds": 4}, "30 s"),
        "paper": Preset({}, "1 min"),
    }

    def validate(self) -> None:
        require_whole_records(self.steps, self.record_every)
        self.require_choices("features", "dims")
        if 1 in self.dims:
            raise ConfigError(f"dims is {self.dims}, but each must be above 1.")
        for features, dim in self._settings().values():
            if features % dim or features == dim:
                raise ConfigError(
                    f"features holds {features} and dims holds {dim}, but the features must split into "
                    f"{dim} equal groups of two or more."
                )

    def _settings(self) -> dict[str, tuple[int, int]]:
        return {f"{features}-in-{dim}": (features, dim) for features in self.features for dim in self.dims}

    def run(self, workspace: Workspace) -> xr.Dataset:
        settings = self._settings()
        parts = [each_seed(functools.partial(self._seed, *sizes), self.seeds) for sizes in settings.values()]
        return xr.concat(parts, "setting").assign_coords(setting=[*settings])

    def _seed(self, features: int, dim: int, seed: int) -> xr.Dataset:
        construction = theory.equal_frequency_partition(features, dim)
        task = Task(construction.laws, construction.window / 2, self.noise)
        rng = np.random.default_rng([features, dim, seed])
        test_key, learning_key = jax.random.split(jax.random.key(rng.integers(2**31)))
        codes = self._fit(rng, construction)
        schedule = Schedule(
            training=Design(self.batch_size),
            rewards=Design(self.reward_samples, forced=True),
            steps=self.steps,
            record_every=self.record_every,
            code_rate=self.code_rate,
            actor_rate=self.actor_rate,
            averaging=0.95,
            logit_limit=12.0,
            floor=0.0,
        )
        runs = task.learn_on(learning_key, codes, STARTS, schedule)
        ends = xr.concat([codes, runs["final_code"]], "end").assign_coords(end=["first", "last"])
        return runs.drop_vars("final_code").assign(
            excess=task.exact_losses(codes).sel(branch=codes["fitted"], drop=True) - 2 * self.noise**2,
            sampled_gap=task.gap(task.sampled_losses(test_key, ends, Design(self.test_samples))),
        )

    def _fit(self, rng: np.random.Generator, task: theory.Construction) -> xr.DataArray:
        supports, features = supports_of(task.laws), task.laws.shape[-1]
        repeats = math.ceil(self.occurrences * features / supports[0].size)
        datasets = matched_datasets(rng, [*np.tile(supports[:, None], (repeats, 1))], task.dim, self.noise)
        starts = rng.standard_normal((self.initializations, task.dim, features))
        whole_dataset = np.zeros((self.initializations, self.fitting_steps), int)
        decay = optax.cosine_decay_schedule(self.fitting_rate, self.fitting_steps, alpha=1 / 20)
        codes = fit_each(starts, datasets, whole_dataset, decay(np.arange(self.fitting_steps)), adam=True)
        return xr.DataArray(np.asarray(codes), {"fitted": ["S", "E"]}, ("fitted", "init", *CODE))

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        for setting in self._settings():
            row = _row(results.sel(setting=setting))
            for name, reported in zip(COLUMNS, TABLE_10.get(setting, (None,) * 4), strict=True):
                accepts = near(reported, TOLERANCE)
                if name == "excess" and reported:
                    accepts = like_extreme(reported)
                yield Claim(f"{name}/{setting}", "Table 10", COLUMNS[name], reported, row[name], accepts)
        yield from _stated(results)

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        rows = []
        for setting in self._settings():
            excess, *means = _row(results.sel(setting=setting)).values()
            ours = [excess, *(mean.value for mean in means if isinstance(mean, stats.Estimate))]
            for source, values in (("ours", ours), ("paper", TABLE_10.get(setting))):
                if values:
                    rows.append([setting, source, f"{values[0]:.2e}", *(f"{x:.5f}" for x in values[1:])])
        yield Table("Beside the paper's Table 10", ["features in dimensions", "", *COLUMNS.values()], rows)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        settings = self._settings()
        common = results.sel(start="common", drop=True).mean("init", skipna=False)
        figure = Figure((1 + 2.7 * len(settings), 5.4), layout="constrained")
        axes = figure.subplots(2, len(settings), sharex=True, squeeze=False)
        for (top, bottom), (setting, (features, dim)) in zip(axes.T, settings.items(), strict=True):
            runs = common.sel(setting=setting, drop=True)
            plots.curves(runs["policy"], top, legend=top is axes[0, 0])
            top.set(title=f"{features} features in {dim} dimensions", xlabel="", ylabel="")
            plots.curves(runs["gap"], bottom, legend=False).set(ylabel="")
            bottom.axhline(0, color="0.75", linewidth=0.8)
            # The policies part early and then stay put, and this scale shows both.
            bottom.set_xscale("symlog", linthresh=self.record_every, linscale=0.7)
            bottom.set_xlim(0, self.steps)
            bottom.xaxis.set_major_formatter("{x:.0f}")
        axes[0, 0].set_ylabel("p(E)")
        axes[1, 0].set_ylabel("return of E less that of S")
        caption = (
            "As in the paper's Figures 3b and 22: continuations from p(E) = 0.5, by the branch to which the "
            f"code was first fitted. Means over {self.seeds} seeds, with 95% seed-bootstrap bands."
        )
        yield Picture("continuations", figure, caption)


def _row(results: xr.Dataset) -> dict[str, float | stats.Estimate]:
    """One setting's entries of Table 10."""
    common = results.sel(start="common").mean("init", skipna=False)
    gaps, returns = common["gap"].isel(step=0), common["return"].isel(step=-1)
    return {
        "excess": float(np.max(results["excess"].values)),
        "gap-S": estimate(gaps.sel(fitted="S")),
        "gap-E": estimate(gaps.sel(fitted="E")),
        "advantage": stats.paired(returns, "E", "S", "fitted", drop_failed=True),
    }


def _stated(results: xr.Dataset) -> Iterator[Claim]:
    for_e = results["fitted"] == "E"
    own_side = xr.where(for_e, results["gap"], -results["gap"]) > 0
    for name, what, flags in (
        ("favours-own", "fitted codes that favour their own branch", own_side.isel(step=0)),
        ("keeps-sign", "continuations whose gap favours that branch at every record", own_side.all("step")),
        (
            "pure",
            "continuations that end within 0.01 of that branch's pure policy",
            abs(results["policy"].isel(step=-1) - for_e) < 0.01,
        ),
    ):
        yield Claim(name, "Appendix L.2", f"share of {what}", 1.0, float(flags.mean()), near(1.0, 0))

    exact = results["gap"].isel(step=[0, -1]).rename(step="end").assign_coords(end=results["end"])
    bias = (results["sampled_gap"] - exact).mean(["seed", "init"], skipna=False)
    what = "largest difference between a group's mean gap on fresh samples and its exact one"
    yield Claim("sampled-gaps", "Appendix L.2", what, None, float(np.max(abs(bias.values))), at_most(0.01))
