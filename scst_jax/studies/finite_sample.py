"""Codes fitted to finite datasets: Appendix I, Table 4 and Figure 17 of the traps paper."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure

from scst_jax import plots, stats, theory
from scst_jax.envs.config import ConfigError, Count, NonNegative
from scst_jax.reports import Picture, Table
from scst_jax.runner.workspace import Workspace
from scst_jax.theory.frame_fits import Descent, fit_angles, fit_columns
from scst_jax.theory.pair_episodes import Episodes

from .base import Preset, Study
from .claims import Claim, at_least, at_most, near

P_MINUS, P_PLUS = theory.PHASE_BOUNDARIES
FREQUENCIES = np.union1d(np.arange(21) / 20, theory.PHASE_BOUNDARIES)
PROBED = np.isin(FREQUENCIES, (0.2, 0.5, 0.8))
"""These also get a control in three dimensions, and fresh rollouts."""
SCALING_FREQUENCIES = np.array([0.2, 0.35, P_MINUS, 0.5, P_PLUS, 0.65, 0.8])
PAIRS = ["12", "13", "23"]

# Table 4: for each size, the median and the 90th percentile at each of these frequencies.
TABLED = {"p-": P_MINUS, "0.5": 0.5, "p+": P_PLUS}
REPORTED = {
    256: ((0.000, 0.485), (0.177, 0.507), (0.000, 0.356)),
    1024: ((0.002, 0.254), (0.102, 0.236), (0.000, 0.218)),
    4096: ((0.000, 0.106), (0.039, 0.074), (0.011, 0.143)),
    16384: ((0.000, 0.065), (0.020, 0.043), (0.011, 0.077)),
}
TOLERANCES = {50: 2, 90: 4}
"""Over the root of the size: about three standard errors of the difference between two such tables."""


class FiniteSampleStudy(Study):
    seeds: Count = 50
    """Datasets at each frequency."""
    episodes: Count = 4_096
    starts: Count = 8
    steps: Count = 20_000
    rate: NonNegative = 0.05
    tolerance: NonNegative = 1e-10
    delta: float = 0.5
    test_episodes: Count = 65_536
    """For each branch."""
    sizes: tuple[Count, ...] = tuple(REPORTED)
    scaling_seeds: Count = 100
    """Datasets for each of those sizes, at each frequency."""

    name = "finite-sample"
    title = "The optimal code, recovered from a finite dataset"
    about = (
        "Gradient descent fits a tied code to episodes from a fixed policy. In the plane it merges the pair "
        "of features that the policy seldom meets together, as the theory says, and fresh rollouts then rank "
        "the avoided branch lower. In three dimensions nothing is merged. No actor is trained."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {"seeds": 2, "episodes": 64, "starts": 2, "steps": 200, "test_episodes": 64}
            | {"sizes": (64,), "scaling_seeds": 2},
            "5 s, nearly all compilation",
        ),
        "quick": Preset({}, "25 s"),
        "paper": Preset({}, "25 s"),
    }

    def validate(self) -> None:
        if not self.sizes or list(self.sizes) != sorted(set(self.sizes)):
            raise ConfigError(f"sizes is {self.sizes}, but must be one or more rising numbers.")

    def run(self, workspace: Workspace) -> xr.Dataset:
        with jax.enable_x64(True):
            fits, scaling = jax.random.split(jax.random.key(0))
            return xr.merge([self._fits(fits), self._scaling(scaling)])

    def _fits(self, key: PRNGKeyArray) -> xr.Dataset:
        data_key, test_key = jax.random.split(key)
        weights = _sample_weights(data_key, FREQUENCIES, self.seeds, self.episodes)
        rng, descent = np.random.default_rng(0), Descent(self.steps, self.rate, self.tolerance)

        def fit(method: Any, weights: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Each start's loss, and the code with the least."""
            runs = np.repeat(weights.reshape(-1, 3), self.starts, axis=0)
            codes = np.moveaxis(method(runs.T, starts[..., : len(runs)], descent), -1, 0)
            losses = (_overlaps(codes) * runs).sum(-1).reshape(-1, self.starts)
            best = codes[self.starts * np.arange(len(losses)) + losses.argmin(-1)]
            return losses.reshape(*weights.shape[:2], -1), best.reshape(*weights.shape[:2], -1, 3)

        count = len(FREQUENCIES) * self.seeds * self.starts
        losses, codes = fit(fit_angles, weights, rng.uniform(0, np.pi, (2, count)))
        _, controls = fit(fit_columns, weights[PROBED], rng.normal(size=(3, 3, count)))
        probed = np.stack([np.pad(codes[PROBED], [(0, 0), (0, 0), (0, 1), (0, 0)]), controls], axis=2)
        rollouts = _forced_difference(test_key, probed.reshape(-1, 2, 3, 3), self.test_episodes)
        least, optimum = _optimum(weights)
        return xr.Dataset(
            {
                "excess": (("p", "seed", "start"), losses - least[..., None]),
                "overlap": (("p", "seed", "pair"), _overlaps(codes)),
                "optimum": (("p", "seed", "pair"), optimum),
                "probed_overlap": (("probed", "seed", "dim", "pair"), _overlaps(probed)),
                "rollout": (("probed", "seed", "dim"), np.reshape(rollouts, probed.shape[:3])),
            },
            {"p": FREQUENCIES, "probed": FREQUENCIES[PROBED], "pair": PAIRS, "dim": [2, 3]},
        )

    def _scaling(self, key: PRNGKeyArray) -> xr.Dataset:
        errors, population = [], _population(SCALING_FREQUENCIES)[:, None]
        for size in self.sizes:
            weights = _sample_weights(
                jax.random.fold_in(key, size), SCALING_FREQUENCIES, self.scaling_seeds, size
            )
            errors.append(np.abs(_optimum(weights)[1] - population).max(-1))
        coords = {"size": [*self.sizes], "frequency": SCALING_FREQUENCIES}
        return xr.Dataset({"sampling_error": (("size", "frequency", "dataset"), np.stack(errors))}, coords)

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        yield from self._recovery(results)
        for size, name, percent, reported, measured in _table_4(results):
            what = f"{percent}th percentile of the empirical optimum's largest overlap error"
            accepts = near(reported, TOLERANCES[percent] / size**0.5)
            yield Claim(f"sampling/{size}/{name}/{percent}", "Table 4", what, reported, measured, accepts)

    def _recovery(self, results: xr.Dataset) -> Iterator[Claim]:
        def share(name: str, what: str, holds: xr.DataArray, reported: float = 1, least: float = 1) -> Claim:
            source = "Table 5" if name == "optimal/best" else "Appendix I"
            return Claim(name, source, f"share of {what}", reported, float(holds.mean()), at_least(least))

        optimal = results["excess"] < 1e-8
        yield share(
            "optimal/best", "best fits within 1e-8 of the optimum", optimal.any("start"), 0.9983, 0.99
        )
        yield share("optimal/each", "single starts within 1e-8 of it", optimal, 0.9975, 0.99)
        error = float(abs(results["overlap"] - results["optimum"]).max("pair").median())
        what = "median of a fit's largest overlap error"
        yield Claim("optimal/overlaps", "Appendix I", what, 3.3e-20, error, at_most(1e-8))

        for p, pair in ((0.2, "12"), (0.8, "23")):
            merged = (abs(results["overlap"].sel(p=p) - (results["pair"] == pair)) < 0.01).all("pair")
            yield share(f"collision/{p}", f"fits that merge pair {pair} and no other", merged)
        gap, controls = self.delta - results["rollout"], results["probed_overlap"].sel(dim=3)
        yield share("reversal", "fits at p = 0.2 that rank E below S", gap.sel(probed=0.2, dim=2) < 0)
        yield share("control/orthogonal", "controls with no overlap above 0.01", controls.max("pair") < 0.01)
        yield share("control/gap", "controls that rank E above S", gap.sel(dim=3) > 0)

        errors = abs(results["rollout"] - _difference(results["probed_overlap"]))
        for percent, reported, tolerance, control in (
            (50, 3.9e-3, 2e-3, 1.5e-22),
            (90, 9.3e-3, 4e-3, 5.9e-22),
        ):
            what = f"{percent}th percentile of the distance from rollouts' D_E - D_S to g12 - g23"
            statistic = functools.partial(np.percentile, q=percent)
            planar = stats.interval(errors.sel(dim=2).values.ravel(), statistic=statistic)
            source = "Table 5" if percent == 50 else "Appendix I"
            yield Claim(f"rollout/{percent}", source, what, reported, planar, near(reported, tolerance))
            spare = float(statistic(errors.sel(dim=3)))
            yield Claim(f"rollout/control/{percent}", "Appendix I", what, control, spare, at_most(1e-15))

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        errors = results["sampling_error"].quantile([0.5, 0.9], "dataset").transpose("size", "frequency", ...)
        rows = [
            [str(size), *(f"{median:.3f} / {tail:.3f}" for median, tail in row)]
            for size, row in zip(self.sizes, errors.values, strict=True)
        ]
        note = "The median and 90th percentile of the largest difference from the population's overlaps."
        yield Table(
            "The empirical optimum", ["N", *(f"p = {p:.3g}" for p in SCALING_FREQUENCIES)], rows, note
        )

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        figure = Figure((10, 7), layout="constrained")
        geometry, gap, rollout, scaling = figure.subplots(2, 2).flat
        fine = np.linspace(0, 1, 401)
        exact = _population(fine)

        for pair, curve, color in zip(PAIRS, exact.T, plots.COLORS, strict=False):
            geometry.plot(fine, curve, color=color, linewidth=0.8)
            _spread(geometry, results["overlap"].sel(pair=pair), color, f"g{pair}")
        geometry.set(title="The collision changes pair", xlabel="p(E) in the data", ylabel="squared overlap")

        gap.plot(fine, self.delta - exact[:, 0] + exact[:, 2], color=plots.COLORS[0], linewidth=0.8)
        gap.axhline(0, color="0.75", linewidth=0.8, zorder=0)
        _spread(gap, self.delta - _difference(results["overlap"]), plots.COLORS[0], "two dimensions")
        _spread(gap, self.delta - results["rollout"].sel(dim=3), plots.COLORS[1], "three dimensions")
        gap.set(title=f"The gap at delta = {self.delta}", xlabel="p(E) in the data", ylabel="E less S")

        for p, color in zip(results["probed"].values, plots.COLORS, strict=False):
            fits = results.sel(probed=p, dim=2)
            predicted, measured = (
                self.delta - _difference(fits["probed_overlap"]),
                self.delta - fits["rollout"],
            )
            rollout.scatter(predicted, measured, s=10, color=color, alpha=0.6, label=f"p = {p}")
        rollout.axline((0, 0), slope=1, color="0.75", linewidth=0.8, zorder=0)
        rollout.set(title="Overlaps predict fresh rollouts", xlabel="predicted gap", ylabel="measured gap")

        for (name, p), color in zip(TABLED.items(), plots.COLORS, strict=False):
            tail = results["sampling_error"].sel(frequency=p).quantile(0.9, "dataset")
            scaling.plot(self.sizes, tail, "o-", color=color, markersize=3, linewidth=0.8, label=f"at {name}")
        scaling.set(title="Sampling error of the optimum", xlabel="episodes", ylabel="90th percentile")
        scaling.set_xscale("log")
        scaling.set_xticks(self.sizes, map(str, self.sizes))
        scaling.minorticks_off()
        for ax in figure.axes:
            ax.legend()
        caption = "Top: the population optimum (lines), and the fits' medians with their 10-90% ranges."
        yield Picture("recovery", figure, caption)


def _sample_weights(key: PRNGKeyArray, frequencies: np.ndarray, datasets: int, size: int) -> np.ndarray:
    """The pair weights of independent datasets, with shape (frequencies, datasets, 3)."""
    each = np.repeat(frequencies, datasets)
    weights = jax.lax.map(
        lambda lane: Episodes.draw(lane[0], (size,)).pair_weights(lane[1]),
        (jax.random.split(key, len(each)), each),
    )
    return np.asarray(weights).reshape(-1, datasets, 3)


def _forced_difference(key: PRNGKeyArray, codes: np.ndarray, size: int) -> Float[Array, "datasets 2"]:
    """D_E - D_S from fresh episodes on each branch. A dataset's two codes share them."""

    def measure(lane: tuple[PRNGKeyArray, Array]) -> Array:
        on_s, on_e = (Episodes.draw(key, (size,)) for key in jax.random.split(lane[0]))
        return jnp.stack([on_e.rollout_loss(code, 1.0) - on_s.rollout_loss(code, 0.0) for code in lane[1]])

    return jax.lax.map(measure, (jax.random.split(key, len(codes)), codes))


def _overlaps(codes: np.ndarray) -> np.ndarray:
    return np.asarray((codes.mT @ codes)[..., [0, 0, 1], [1, 2, 2]] ** 2)


def _optimum(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    loss, *overlaps = theory.weighted_frame(*np.moveaxis(weights, -1, 0))
    return np.asarray(loss), np.stack(overlaps, axis=-1)


def _population(p: np.ndarray) -> np.ndarray:
    return np.stack(theory.three_feature_frame(p)[1:], axis=-1)


def _difference(overlap: xr.DataArray) -> xr.DataArray:
    return overlap.sel(pair="12", drop=True) - overlap.sel(pair="23", drop=True)


def _table_4(results: xr.Dataset) -> Iterator[tuple[int, str, int, float, float]]:
    for size in sorted(set(REPORTED) & set(results["size"].values.tolist())):
        for (name, p), entry in zip(TABLED.items(), REPORTED[size], strict=True):
            errors = results["sampling_error"].sel(size=size, frequency=p)
            for percent, reported in zip(TOLERANCES, entry, strict=True):
                yield size, name, percent, reported, float(np.percentile(errors, percent))


def _spread(ax: Any, values: xr.DataArray, color: str, label: str) -> None:
    low, median, high = values.quantile([0.1, 0.5, 0.9], "seed")
    p = median[median.dims[0]]
    ax.vlines(p, low, high, color=color)
    ax.plot(p, median, "o", color=color, markerfacecolor="white", markersize=4, label=label)
