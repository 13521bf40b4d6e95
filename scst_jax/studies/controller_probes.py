"""Controllers on frozen codes: Appendix N and Table 13 of the traps paper."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar

import jax
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots, theory
from scst_jax.agents.controller_probe import CONTROLLERS, ControllerProbe, ProbeTask, measure_controllers
from scst_jax.agents.learner import Stream
from scst_jax.envs.config import ConfigError, Count, Range
from scst_jax.reports import Picture, Table
from scst_jax.runner.workspace import Workspace
from scst_jax.theory.pair_episodes import Episodes

from .base import Preset, Study
from .claims import Claim, above, at_least, at_most, estimate, like_extreme, near

POLICIES = {
    "exact S": 0.1,
    "exact E": 0.9,
    "fitted S": 0.1,
    "fitted E": 0.9,
    "identity S": 0.1,
    "identity E": 0.9,
}
"""Each case's original p(E). Returns are always those of this policy."""
EXPOSURES = ("original", "balanced")
NOISES = (0.1, 0.3)

# Table 13, times 10,000: a row for each case and noise, and in it both exposures of each controller.
GAPS = (
    (-4990, -4990, -3216, -261, -3207, -259, -812, 98, -797, 106),
    (-4992, -4992, -2140, 313, -2134, 312, -960, 519, -950, 520),
    (14996, 14996, 13203, 10259, 13214, 10267, 10834, 9917, 10811, 9905),
    (14999, 14999, 12133, 9690, 12143, 9697, 10976, 9502, 10968, 9493),
    (-4990, -4990, -3218, -263, -3207, -259, -821, 96, -799, 105),
    (-4991, -4991, -2144, 310, -2135, 311, -955, 517, -954, 518),
    (14996, 14996, 13203, 10256, 13215, 10268, 10842, 9919, 10813, 9907),
    (15000, 15000, 12131, 9689, 12144, 9698, 10981, 9508, 10971, 9496),
    (5000, 5000, 5000, 5000, 5000, 5000, 4999, 5000, 5000, 5000),
    (5000, 5000, 5001, 5001, 5001, 5001, 4998, 5001, 5001, 5001),
    (5000, 5000, 5000, 5000, 5000, 5000, 5001, 5000, 5000, 5000),
    (5000, 5000, 5001, 5001, 5001, 5001, 5004, 5001, 5001, 5001),
)
RETURNS = (
    (-699, -699, -593, -1070, -593, -1071, -378, -484, -374, -481),
    (-2300, -2300, -1925, -2326, -1925, -2325, -1834, -2041, -1828, -2033),
    (3300, 3300, 3407, 2926, 3407, 2929, 3621, 3518, 3626, 3520),
    (1700, 1700, 2075, 1673, 2075, 1676, 2166, 1963, 2172, 1968),
    (-699, -699, -593, -1069, -593, -1070, -378, -482, -374, -480),
    (-2300, -2300, -1924, -2324, -1924, -2324, -1834, -2041, -1827, -2034),
    (3300, 3300, 3407, 2924, 3407, 2929, 3621, 3518, 3625, 3520),
    (1700, 1700, 2075, 1672, 2075, 1676, 2166, 1966, 2173, 1968),
    (300, 300, 302, 302, 302, 302, 301, 301, 302, 302),
    (-1300, -1300, -1151, -1151, -1151, -1151, -1157, -1157, -1151, -1151),
    (4300, 4300, 4302, 4302, 4302, 4302, 4301, 4301, 4302, 4302),
    (2700, 2700, 2850, 2850, 2850, 2850, 2844, 2844, 2850, 2850),
)
_AXES = {"case": [*POLICIES], "noise": [*NOISES], "controller": [*CONTROLLERS], "exposure": [*EXPOSURES]}
REPORTED = {
    name: xr.DataArray(np.reshape(table, (6, 2, 5, 2)) / 10_000, _AXES)
    for name, table in (("gap", GAPS), ("return", RETURNS))
}
TOLERANCES = {"gap": 0.01, "return": 0.003}
"""About five standard errors of the difference between two studies of twenty seeds."""
STATED = {
    0.1: {"restored": 0.95, "gap": 0.09096, "return": -0.01053, "OLS": -0.0261},
    0.3: {"restored": 1.0, "gap": 0.14787, "return": -0.02065, "OLS": 0.0313},
}
"""What balanced fitting does on the exact S code, by noise."""


class ControllerProbesStudy(Study):
    seeds: Count = 20
    steps: Annotated[int, Range(2)] = 8_192
    """Minibatches for each MLP."""
    test_samples: Count = 65_536
    """For each branch."""
    encoder_samples: Count = 4_096
    """The size of the dataset to which each fitted code is optimal."""
    delta: float = 0.5
    probe: ControllerProbe = ControllerProbe()

    name = "controller-probes"
    title = "What a controller can recover from a frozen code"
    about = (
        "The code is frozen, and five controllers read it: the tied one, least squares, the best linear one, "
        "an MLP, and the Bayes estimator. On a code made for S, even the best of them finds E worse than S "
        "when it is fitted to the policy's own data. Fitting it to both branches equally puts E ahead."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {"seeds": 1, "steps": 8, "test_samples": 256}
            | {"probe.width": 8, "probe.batch_size": 32, "probe.minibatches": 4, "probe.final_from": 6}
            | {"probe.samples": 256, "probe.validation_samples": 256},
            "10 s, nearly all compilation",
        ),
        "quick": Preset(
            {"seeds": 4, "steps": 4_096, "probe.batch_size": 256, "probe.final_from": 3_072}, "20 s"
        ),
        "paper": Preset({}, "10 min"),
    }
    swept: ClassVar = dict.fromkeys(("probe.task", "probe.noise"), "It runs every case of Table 13")

    def validate(self) -> None:
        super().validate()
        if self.steps % self.probe.minibatches or self.steps < 2 * self.probe.minibatches:
            raise ConfigError(
                f"steps is {self.steps}, but must be two or more times probe.minibatches, "
                f"which is {self.probe.minibatches}."
            )

    def run(self, workspace: Workspace) -> xr.Dataset:
        measure = functools.partial(measure_controllers, samples=self.test_samples)
        blocks = []
        for seed in range(self.seeds):  # Each has fitted codes of its own.
            tasks = {
                f"{case}, {exposure}": ProbeTask(self._code(case, seed), share)
                for case, policy in POLICIES.items()
                for exposure, share in zip(EXPOSURES, (policy, 0.5), strict=True)
            }
            # Balanced fitting ignores the policy, so the two identity cases share that fit.
            fits = {name: name for name in tasks} | {"identity E, balanced": "identity S, balanced"}
            run = workspace.train(
                f"seed-{seed}",
                self.probe,
                [seed],
                steps=self.steps,
                sweep={"task": {name: tasks[name] for name in fits.values()}, "noise": NOISES},
                evaluations=self.steps // self.probe.minibatches,
            )
            index = xr.DataArray(
                np.reshape([*fits.values()], (-1, 2)), {"case": [*POLICIES], "exposure": [*EXPOSURES]}
            )
            block = run.measure(measure).merge(run.metrics[["validation_loss"]])
            blocks.append(block.sel(task=index).drop_vars("task"))
        results = xr.concat(blocks, "seed").rename(error_dim0="controller", error_dim1="branch")
        return results.assign_coords(controller=[*CONTROLLERS], branch=["S", "E"])

    def _code(self, case: str, seed: int) -> tuple[tuple[float, ...], ...]:
        if case.startswith("identity"):
            code = np.eye(3)
        elif case.startswith("exact"):
            code = np.eye(2)[:, [0, int(case == "exact E"), 1]]
        else:
            # Appendix I: the optimum of a noiseless dataset's loss, which Lemma 9 gives exactly.
            key = Stream.STARTS.key(jax.random.key(seed), int(case == "fitted E"))
            weights = Episodes.draw(key, (self.encoder_samples,)).pair_weights(POLICIES[case])
            code = np.asarray(theory.weighted_frame(*weights).code)
        return tuple(map(tuple, code.tolist()))

    def _values(self, results: xr.Dataset) -> xr.Dataset:
        policy = xr.DataArray([*POLICIES.values()], {"case": [*POLICIES]})
        error_s, error_e = (results["error"].sel(branch=branch, drop=True) for branch in "SE")
        gap = self.delta - error_e + error_s
        return xr.Dataset({"gap": gap, "return": policy * gap - error_s}).transpose("seed", *_AXES)

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        values = self._values(results)
        for quantity, reported in REPORTED.items():
            differences = (values[quantity] - reported).stack(cell=["case", "noise", "exposure"])
            for controller in CONTROLLERS:
                cells = differences.sel(controller=controller)
                worst = cells.isel(cell=abs(cells.mean("seed")).fillna(np.inf).values.argmax())
                where = "{}, noise {}, {}".format(*worst["cell"].item())
                yield Claim(
                    f"{quantity}/{controller.replace(' ', '-')}",
                    "Table 13",
                    f"our mean less the paper's, in the furthest of 24 cells ({where})",
                    0.0,
                    estimate(worst),
                    near(0.0, TOLERANCES[quantity]),
                )
        yield from self._stated(values.sel(case="exact S"))

        before, final = (results["validation_loss"].isel(step=step) for step in (-2, -1))
        for name, what, paper, measured in (
            (
                "bayes-excess",
                "validation loss above Bayes's",
                0.001667,
                final - results["bayes_validation_loss"],
            ),
            ("settled", "last change of validation loss", 0.000541, abs(final - before)),
        ):
            largest = float(np.max(measured.values))
            yield Claim(name, "Appendix N", f"largest {what}", paper, largest, like_extreme(paper))

    def _stated(self, exact_s: xr.Dataset) -> Iterator[Claim]:
        """What Appendix N says of the exact S code."""
        for noise, stated in STATED.items():
            mlp = exact_s.sel(noise=noise, controller="MLP")
            original, balanced = (mlp["gap"].sel(exposure=exposure) for exposure in EXPOSURES)
            change = mlp.diff("exposure").squeeze("exposure")
            ols = exact_s["gap"].sel(noise=noise, controller="OLS", exposure="balanced")

            def claim(name: str, what: str, *rest: Any, noise: float = noise) -> Claim:
                return Claim(f"{name}/{noise}", "Appendix N", f"exact S code: {what}", *rest)

            what, share = "seeds whose MLP gap is negative, original", float((original < 0).mean())
            yield claim("reversed", what, 1.0, share, at_least(0.9))
            what, share = "seeds whose MLP gap is positive, balanced", float((balanced > 0).mean())
            yield claim("restored", what, stated["restored"], share, at_least(0.8))
            for name, tolerance in (("gap", 0.005), ("return", 0.002)):
                what, paper = f"MLP {name}, balanced less original", stated[name]
                yield claim(f"{name}-change", what, paper, estimate(change[name]), near(paper, tolerance))
            same_sign = above(0) if stated["OLS"] > 0 else at_most(0)
            yield claim("ols-sign", "OLS gap, balanced", stated["OLS"], estimate(ols), same_sign)
            smaller, larger = estimate(balanced + 0.25 - self.delta), estimate(original + 0.75 - self.delta)
            yield claim("margin-0.25", "MLP gap at delta 0.25, balanced", None, smaller, at_most(0))
            yield claim("margin-0.75", "MLP gap at delta 0.75, original", None, larger, above(0))

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        means = self._values(results).mean("seed", skipna=False)
        rows = []
        for case, noise, controller in itertools.product(POLICIES, NOISES, CONTROLLERS):
            cell = {"case": case, "noise": noise, "controller": controller}
            numbers = [
                f"{ours:.4f} ({paper:.4f})"
                for quantity, reported in REPORTED.items()
                for ours, paper in zip(
                    means[quantity].sel(cell).values, reported.sel(cell).values, strict=True
                )
            ]
            rows.append([case, str(noise), controller, *numbers])
        columns = ["code", "noise", "controller", *(f"{q}, {e}" for q in REPORTED for e in EXPOSURES)]
        yield Table("Means over seeds, with the paper's Table 13 in brackets", columns, rows)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        gaps = self._values(results)["gap"]
        figure = Figure((10, 6), layout="constrained")
        axes = figure.subplots(2, 2, sharex=True, sharey="row")
        places = np.arange(len(CONTROLLERS))
        hollow: Any = {"color": "black", "fillstyle": "none", "markersize": 8, "markeredgewidth": 0.6}
        for ax, (case, noise) in zip(
            axes.flat, itertools.product(("exact S", "exact E"), NOISES), strict=True
        ):
            if case == "exact S":
                ax.axhline(0, color="0.75", linewidth=0.8)
            for exposure, color, offset in zip(EXPOSURES, plots.COLORS, (-0.12, 0.12), strict=False):
                cell = {"case": case, "noise": noise, "exposure": exposure}
                ax.plot(
                    places + offset, gaps.sel(cell).mean("seed"), "o", color=color, label=f"{exposure} data"
                )
                if self.same_protocol:
                    label = "paper" if offset > 0 else None
                    ax.plot(places + offset, REPORTED["gap"].sel(cell), "D", label=label, **hollow)
            ax.set_xticks(places, CONTROLLERS)
            ax.set_title(f"Code made for {case[-1]}, noise {noise}")
        for ax in axes[:, 0]:
            ax.set_ylabel("return of E less that of S")
        axes[0, 0].legend(title="Controller fitted to", loc="lower right")
        caption = f"The mean gap over {self.seeds} seeds, for each controller on the two exact codes."
        yield Picture("gaps", figure, caption)
