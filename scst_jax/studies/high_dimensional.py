"""Capacity against controller flexibility, with many features: Appendix O of the traps paper."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from scst_jax import plots
from scst_jax.agents import PPO, matching_ppo, measure_matching, route_probability
from scst_jax.agents.routing import Floored, before_floor
from scst_jax.envs.config import Count, override, validate
from scst_jax.reports import Picture, Table
from scst_jax.runner.workspace import Workspace

from .base import Preset, Study
from .claims import Claim, above, at_most, estimate, near

RANKS = {16: (8, 16), 32: (8, 16, 32), 64: (32, 64)}
CONTROLLERS = ("linear", "mlp")
TOLERANCES = {
    "route_probability": 0.15,
    "error_s": 0.03,
    "error_e": 0.03,
    "gap": 0.5,  # Of E's base reward, which shrinks as the features grow.
    "sampled_return": 0.03,
}

# Table 14, in the order of TOLERANCES, by features, rank, controller and first probability of E.
REPORTED = {
    (16, 8, "linear", 0.1): (0.363, 0.345, 0.414, 0.0028, -0.3579),
    (16, 8, "linear", 0.9): (0.949, 0.416, 0.321, 0.1666, -0.2723),
    (16, 8, "mlp", 0.1): (0.500, 0.363, 0.422, 0.0124, -0.3675),
    (16, 8, "mlp", 0.9): (0.949, 0.424, 0.347, 0.1484, -0.3008),
    (16, 16, "linear", 0.1): (0.883, 0.175, 0.174, 0.0726, -0.1206),
    (16, 16, "linear", 0.9): (0.949, 0.176, 0.174, 0.0734, -0.1158),
    (16, 16, "mlp", 0.1): (0.872, 0.198, 0.196, 0.0728, -0.1477),
    (16, 16, "mlp", 0.9): (0.949, 0.194, 0.191, 0.0745, -0.1370),
    (32, 8, "linear", 0.1): (0.371, 0.656, 0.661, 0.0286, -0.6912),
    (32, 8, "linear", 0.9): (0.942, 0.666, 0.657, 0.0429, -0.6731),
    (32, 8, "mlp", 0.1): (0.373, 0.674, 0.678, 0.0299, -0.7099),
    (32, 8, "mlp", 0.9): (0.941, 0.683, 0.677, 0.0396, -0.6922),
    (32, 16, "linear", 0.1): (0.637, 0.380, 0.383, 0.0303, -0.3894),
    (32, 16, "linear", 0.9): (0.946, 0.388, 0.378, 0.0432, -0.3748),
    (32, 16, "mlp", 0.1): (0.600, 0.407, 0.409, 0.0314, -0.4212),
    (32, 16, "mlp", 0.9): (0.945, 0.410, 0.405, 0.0392, -0.4055),
    (32, 32, "linear", 0.1): (0.813, 0.196, 0.195, 0.0343, -0.1831),
    (32, 32, "linear", 0.9): (0.948, 0.197, 0.195, 0.0361, -0.1781),
    (32, 32, "mlp", 0.1): (0.719, 0.255, 0.255, 0.0329, -0.2590),
    (32, 32, "mlp", 0.9): (0.946, 0.252, 0.249, 0.0362, -0.2446),
    (64, 32, "linear", 0.1): (0.227, 0.412, 0.414, 0.0141, -0.4687),
    (64, 32, "linear", 0.9): (0.936, 0.418, 0.413, 0.0208, -0.4565),
    (64, 32, "mlp", 0.1): (0.167, 0.492, 0.495, 0.0137, -0.5758),
    (64, 32, "mlp", 0.9): (0.935, 0.501, 0.497, 0.0202, -0.5682),
    (64, 64, "linear", 0.1): (0.363, 0.254, 0.255, 0.0153, -0.2861),
    (64, 64, "linear", 0.9): (0.941, 0.257, 0.254, 0.0193, -0.2770),
    (64, 64, "mlp", 0.1): (0.177, 0.383, 0.387, 0.0120, -0.4556),
    (64, 64, "mlp", 0.9): (0.937, 0.388, 0.383, 0.0216, -0.4418),
}


class HighDimensionalStudy(Study):
    seeds: Count = 5
    features: tuple[Count, ...] = (16, 32, 64)
    ranks: tuple[Count, ...] = ()
    """The default is the paper's ranks for each feature count, or else half the count and the whole."""
    starts: tuple[Floored, ...] = (0.1, 0.9)
    """The first probabilities of E, floor included."""
    steps: Count = 16_384_000
    episodes: Count = 32_768
    """For each final evaluation."""
    probes: Count = 8_192
    ppo: PPO = matching_ppo()

    name = "high-dimensional"
    title = "Capacity and controllers with many features"
    about = (
        "Both branches activate every feature equally often, and differ only in which pairs never occur. "
        "PPO learns an encoder, a linear or MLP controller and a route from reward alone. The study asks "
        "whether a higher rank or a more flexible controller helps more, and where E's advantage reverses."
    )
    presets: ClassVar = {
        "smoke": Preset(
            {"seeds": 2, "features": (4,), "ranks": (2,), "steps": 256, "episodes": 64, "probes": 64}
            | {"ppo.num_envs": 64, "ppo.eval_episodes": 16},
            "20 s, nearly all compilation",
        ),
        "quick": Preset({"seeds": 2, "features": (16,)}, "5 min"),
        "paper": Preset({}, "1 h"),
    }
    sample_sizes = ("seeds", "features", "ranks", "starts")
    swept: ClassVar = {
        "ppo.env.features": "Use features",
        "ppo.network.rank": "Use ranks",
        "ppo.network.initial_route": "Use starts",
        "ppo.network.controller": "It runs both",
    }

    def validate(self) -> None:
        super().validate()
        self.require_choices("features", "starts")
        for count in self.features:
            for rank in self._ranks(count):
                validate(override(self.ppo, {"env.features": count, "network.rank": rank}))

    def _ranks(self, features: int) -> tuple[int, ...]:
        return tuple(sorted(self.ranks)) or RANKS.get(features, (features // 2, features))

    def run(self, workspace: Workspace) -> xr.Dataset:
        measure = functools.partial(measure_matching, episodes=self.episodes, probes=self.probes)
        names = {"network.rank": "rank", "network.controller": "controller", "network.initial_route": "start"}
        parts = []
        for count in self.features:
            values = self._ranks(count), CONTROLLERS, list(map(before_floor, self.starts))
            run = workspace.train(
                f"features-{count}",
                override(self.ppo, {"env.features": count}),
                self.seeds,
                steps=self.steps,
                sweep=dict(zip(names, values, strict=True)),
                evaluations=20,
                metrics={"route_curve": route_probability},
            )
            part = run.measure(measure).merge(run.metrics[["route_curve", "eval_return"]]).rename(names)
            parts.append(part.assign_coords(start=list(self.starts)).expand_dims(features=[count]))
        return xr.concat(parts, "features", join="outer")

    def _conditions(self, results: xr.Dataset) -> Iterator[tuple[tuple[Any, ...], xr.Dataset]]:
        for count in self.features:
            for labels in itertools.product([count], self._ranks(count), CONTROLLERS, self.starts):
                chosen = dict(zip(("features", "rank", "controller", "start"), labels, strict=True))
                yield labels, results.sel(chosen, drop=True)

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        for labels, condition in self._conditions(results):
            reported = REPORTED.get(labels, [None] * len(TOLERANCES))
            for (quantity, tolerance), value in zip(TOLERANCES.items(), reported, strict=True):
                name = "{}/n{}-k{}-{}-p{}".format(quantity, *labels)
                measured = estimate(condition[quantity])
                tolerance /= labels[0] - 2 if quantity == "gap" else 1
                yield Claim(
                    name, "Table 14", quantity.replace("_", " "), value, measured, near(value, tolerance)
                )

        gaps = [each["gap"] for labels, each in self._conditions(results) if not _reverses(*labels)]
        if gaps:
            what = "runs with a negative gap, other than from the low start at 16 features and rank 8"
            negative = float(np.sum(np.array(gaps) < 0))
            yield Claim("no-other-reversal", "Appendix O", what, 0.0, negative, at_most(0))

        # Comparisons within a seed are not independent, so these are shares without an interval.
        returns = results["sampled_return"]
        by_rank = [returns.sel(features=n, rank=list(self._ranks(n))).diff("rank") for n in self.features]
        by_controller = returns.sel(controller="linear") - returns.sel(controller="mlp")
        for name, what, value, differences in (
            ("rank-helps", "paired seeds whose return rises with the next rank", 1.0, by_rank),
            ("linear-wins", "paired seeds in which linear beats MLP", 69 / 70, [by_controller]),
        ):
            pairs = np.concatenate([each.values[each.notnull().values] for each in differences])
            if pairs.size:
                yield Claim(name, "Appendix O", what, value, float(np.mean(pairs > 0)), above(0.8))

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        rows = []
        for labels, condition in self._conditions(results):
            probes = [
                (condition[f"{name}_s"] + condition[f"{name}_e"]) / 2
                for name in ("partner_response", "own_gain")
            ]
            means = [f"{float(values.mean()):.4f}" for values in [condition[q] for q in TOLERANCES] + probes]
            for index, value in enumerate(REPORTED.get(labels, ())):
                means[index] += f" ({value})"
            rows.append([*map(str, labels), *means, str(int((condition["gap"] < 0).sum()))])
        columns = ["n", "rank", "controller", "p0", "p(E)", "D_S", "D_E", "gap", "return"]
        columns += ["partner response", "own gain", "negative gaps"]
        yield Table("Means over seeds, with the paper's Table 14 in brackets", columns, rows)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        figure = Figure((11, 3.4 * len(self.features)), layout="constrained")
        rows = figure.subplots(len(self.features), 2, squeeze=False, width_ratios=(3, 2))
        for count, (left, right) in zip(self.features, rows, strict=True):
            part = results.sel(features=count, rank=list(self._ranks(count)), drop=True)
            names = [name for name, _ in plots.conditions(part["gap"])]
            labels = [labels for labels, _ in self._conditions(results) if labels[0] == count]
            known = {
                name: REPORTED[key][-1] for name, key in zip(names, labels, strict=True) if key in REPORTED
            }
            plots.dots(part["sampled_return"], left, reported=known if self.same_protocol else None)
            left.set(title=f"Return with {count} features", ylabel="")
            left.set_xticklabels(["k = {}\n{}\np0 = {}".format(*key[1:]) for key in labels])
            left.legend()
            plots.curves(part["route_curve"], right, each_seed=True, legend=False)
            right.set(title="Each seed's p(E), in the same colours", ylabel="", ylim=(0, 1), xmargin=0)
        caption = (
            "Left, as in the paper's Figure 8: each seed's final return, and the mean with its 95% interval."
        )
        yield Picture("capacity", figure, caption)


def _reverses(features: int, rank: int, _: str, start: float) -> bool:
    """Whether the paper saw any negative gap in this condition."""
    return (features, rank, start) == (16, 8, 0.1)
