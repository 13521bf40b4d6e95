"""Co-activation alone decides the code and the policy: Appendix L.1 and Table 9 of the traps paper."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import ClassVar

import jax
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots, stats, theory
from scst_jax.envs.config import ConfigError, Count, Fraction, NonNegative
from scst_jax.reports import Picture, Table
from scst_jax.runner.workspace import Workspace
from scst_jax.theory.continuations import Design, Schedule, supports_of
from scst_jax.theory.matched_fits import fit_each, matched_datasets

from .base import Preset, Study
from .claims import Claim, estimate, like_extreme, near
from .matched_runs import CODE, Task, require_whole_records
from .seed_threads import each_seed

FEATURES, DIM = 4, 2
LAWS = theory.matching_complement(DIM).laws
BUILT = xr.DataArray(
    [np.eye(FEATURES)[:, axes] for axes in ([0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 2, 3])],
    {"built": ["S", "E", "orthogonal"]},
    ("built", *CODE),
)
"""The paper's C_S and C_E, padded with axes that they do not use, and a code with room for every feature."""

COLUMNS = {
    "sampled_gap": "gap on fresh samples",
    "exact_gap": "exact gap",
    "final_policy": "final p(E)",
    "final_return": "final return",
    "overlap_error": "largest overlap error",
}
TABLE_9 = {
    0.4: (
        (-0.492603, -0.499766, 0.05, -0.205030, 0.000787),
        (-0.487099, -0.498816, 0.05, -0.205024, 0.002418),
        (-0.501893, -0.499512, 0.05, -0.205016, 0.000907),
        (-0.501618, -0.498992, 0.05, -0.205044, 0.001384),
    ),
    0.6: (
        (1.487152, 1.499311, 0.95, 0.244970, 0.001044),
        (1.492229, 1.498647, 0.95, 0.244970, 0.001726),
        (1.497788, 1.498831, 0.95, 0.244974, 0.001812),
        (1.506790, 1.499331, 0.95, 0.244949, 0.001521),
    ),
}
TOLERANCES = {"sampled_gap": 0.03, "exact_gap": 0.002, "final_policy": 0.001, "final_return": 0.0001}
"""Three or more standard deviations of the paper's seeds, wherever they differ."""


class MatchingStudy(Study):
    seeds: Count = 4
    """Each has its own datasets and training streams."""
    initializations: Count = 4
    exposures: tuple[Fraction, ...] = (0.4, 0.6)
    """The share of E in each dataset."""
    delta: float = 0.5
    noise: NonNegative = 0.3
    draws: Count = 100
    """Of a branch, for each batch. A draw gives one observation of each of the branch's four pairs."""
    batches: Count = 10
    """In each dataset."""
    fitting_steps: Count = 2_000
    test_draws: Count = 10_000
    steps: Count = 2_000
    """Of the continuation, in which the code and the policy both learn."""
    record_every: Count = 20
    code_rate: NonNegative = 0.03
    actor_rate: NonNegative = 0.02

    name = "matching"
    title = "Co-activation alone decides the code, and then the policy"
    about = (
        "Four features share two dimensions. Two datasets have the same features, as often and with the same "
        "values, and differ only in which features occur together. Their codes fit equally well but merge "
        "different pairs. From an even policy, one code leads to S and the other to E, which pays more."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {"seeds": 2, "initializations": 1, "fitting_steps": 20, "test_draws": 100, "steps": 40},
            "6 s, nearly all compilation",
        ),
        "quick": Preset({}, "7 s"),
        "paper": Preset({}, "7 s"),
    }

    def validate(self) -> None:
        require_whole_records(self.steps, self.record_every)
        self.require_choices("exposures")
        if 0.5 in self.exposures:
            raise ConfigError("exposures holds 0.5, where the optimal code is not unique.")
        for exposure in self.exposures:
            if not math.isclose(exposure * self.draws, round(exposure * self.draws)):
                raise ConfigError(
                    f"exposures holds {exposure}, which is not a whole number of the {self.draws} draws."
                )

    def run(self, workspace: Workspace) -> xr.Dataset:
        return each_seed(self._seed, self.seeds)

    def _seed(self, seed: int) -> xr.Dataset:
        task, test = Task(LAWS, self.delta, self.noise), Design(self.test_draws, stratified=True)
        test_key, built_key, learning_key = jax.random.split(jax.random.key(seed), 3)
        codes = self._fit(np.random.default_rng(seed))
        batch = Design(self.draws, stratified=True)
        schedule = Schedule(
            training=batch,
            rewards=batch,
            steps=self.steps,
            record_every=self.record_every,
            code_rate=self.code_rate,
            actor_rate=self.actor_rate,
            averaging=0.9,
            logit_limit=40.0,
            floor=0.05,
        )
        built_losses = task.sampled_losses(built_key, BUILT, test)
        return task.learn_on(learning_key, codes, xr.DataArray(0.5), schedule).assign(
            code=codes,
            losses=task.exact_losses(codes),
            sampled_gap=task.gap(task.sampled_losses(test_key, codes, test)),
            built_gap=task.gap(built_losses),
            built_loss=built_losses.mean("branch"),
        )

    def _fit(self, rng: np.random.Generator) -> xr.DataArray:
        def pairs(exposure: float) -> np.ndarray:
            on_e = round(exposure * self.draws)
            batch = np.repeat(supports_of(LAWS), [self.draws - on_e, on_e], axis=0).reshape(-1, 2)
            return np.stack([batch] * self.batches)

        datasets = matched_datasets(rng, [*map(pairs, self.exposures)], DIM, self.noise)
        starts = rng.standard_normal((self.initializations, DIM, FEATURES))
        order = rng.integers(self.batches, size=(self.initializations, self.fitting_steps))
        codes = fit_each(starts, datasets, order, np.full(self.fitting_steps, self.code_rate))
        return xr.DataArray(np.asarray(codes), {"exposure": [*self.exposures]}, ("exposure", "init", *CODE))

    def _by_seed(self, results: xr.Dataset) -> xr.Dataset:
        """The columns of Table 9."""
        optimal = BUILT.sel(built=xr.where(results["exposure"] > 0.5, "E", "S")).drop_vars("built")
        means = xr.Dataset(
            {
                "sampled_gap": results["sampled_gap"],
                "exact_gap": results["gap"].isel(step=0, drop=True),
                "final_policy": results["policy"].isel(step=-1, drop=True),
                "final_return": results["return"].isel(step=-1, drop=True),
            }
        ).mean("init", skipna=False)
        error = abs(_overlaps(results["code"]) - _overlaps(optimal))
        return means.assign(overlap_error=error.max(["init", "i", "j"], skipna=False))

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        seeds = self._by_seed(results)
        for (column, (name, tolerance)), exposure in itertools.product(
            enumerate(TOLERANCES.items()), self.exposures
        ):
            reported = round(np.mean(TABLE_9[exposure], 0)[column], 6) if exposure in TABLE_9 else None
            measured = estimate(seeds[name].sel(exposure=exposure))
            claim = f"{name.replace('_', '-')}/{exposure}"
            yield Claim(claim, "Table 9", COLUMNS[name], reported, measured, near(reported, tolerance))

        share, losses = results["exposure"], results["losses"]
        optimum = share.copy(data=np.asarray(theory.matching_loss(share.values, DIM, self.noise**2)))
        excess = (1 - share) * losses.sel(branch="S") + share * losses.sel(branch="E") - optimum
        for name, source, what, largest, values in (
            ("overlap-error", "Table 9", "error of a squared overlap", 0.002418, seeds["overlap_error"]),
            ("fitting-excess", "Appendix L.1", "loss above the population optimum", 4.444e-4, excess),
        ):
            accepts = like_extreme(largest)
            yield Claim(name, source, f"largest {what}", largest, float(np.max(values.values)), accepts)

        floor = xr.where(share > 0.5, 0.95, 0.05)
        settled = float((abs(results["policy"].isel(step=-1) - floor) < 0.01).mean())
        what = "share of runs that end within 0.01 of the floor on their dataset's side"
        yield Claim("settled", "Appendix L.1", what, 1.0, settled, near(1.0, 0))
        yield from _built_claims(results)

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        seeds, rows = self._by_seed(results), []
        for exposure in self.exposures:
            ours = np.stack([seeds[name].sel(exposure=exposure) for name in COLUMNS], axis=-1)
            for source, table in (("ours", ours), ("paper", TABLE_9.get(exposure, ()))):
                rows += [
                    [str(exposure), f"{source}, {seed}", *(f"{value:.6f}" for value in row)]
                    for seed, row in enumerate(table)
                ]
        note = "Each row is over one seed's initializations. Our seeds are other draws than the paper's."
        yield Table("Seeds, beside the paper's Table 9", ["exposure", "seed", *COLUMNS.values()], rows, note)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        figure = Figure((12, 3.4), layout="constrained")
        bars, *axes = figure.subplots(1, 4)
        pairs = np.triu_indices(FEATURES, 1)
        overlaps = _overlaps(results["code"]).mean(["seed", "init"], skipna=False)
        width, places = 0.8 / len(self.exposures), np.arange(len(pairs[0]))
        for index, (exposure, color) in enumerate(zip(self.exposures, itertools.cycle(plots.COLORS))):
            heights = overlaps.sel(exposure=exposure).values[pairs]
            bars.bar(places - 0.4 + (index + 0.5) * width, heights, width, color=color)
        bars.set_xticks(places, [f"{i + 1}{j + 1}" for i, j in zip(*pairs, strict=True)])
        bars.set(title="Squared overlap after fitting", xlabel="pair of features")
        runs = results.rename(seed="dataset").stack(seed=["dataset", "init"], create_index=False)
        titles = {"policy": "p(E)", "gap": "Return of E less that of S", "return": "The policy's return"}
        for ax, (name, title) in zip(axes, titles.items(), strict=True):
            plots.curves(runs[name], ax, each_seed=True, legend=name == "policy").set(title=title, ylabel="")
        caption = (
            "Left, as in the paper's Figure 3a: the pairs that each dataset's codes merge. The others: every "
            "continuation from p(E) = 0.5. An exposure is the share of E in the dataset."
        )
        yield Picture("matching", figure, caption)


def _overlaps(codes: xr.DataArray) -> xr.DataArray:
    return xr.apply_ufunc(
        lambda each: np.asarray(theory.overlaps(each)),
        codes,
        input_core_dims=[CODE],
        output_core_dims=[("i", "j")],
    )


def _built_claims(results: xr.Dataset) -> Iterator[Claim]:
    """At exposure 0.5 the two built codes are equally good, and rank the actions oppositely."""
    for quantity, what, reported in (
        ("loss", "balanced loss", {"S": 0.679465, "E": 0.679633}),
        ("gap", "gap", {"S": -0.499199, "E": 1.497135, "orthogonal": 0.497293}),
    ):
        for name, value in reported.items():
            yield Claim(
                f"built-{quantity}/{name}",
                "Appendix L.1",
                f"{what} of the constructed {name} code, on fresh samples",
                value,
                stats.interval(results[f"built_{quantity}"].sel(built=name)),
                near(value, TOLERANCES["sampled_gap"]),
            )
