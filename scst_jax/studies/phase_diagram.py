"""The exact theory of the three-feature task: Figures 2 and 11 to 14 of the traps paper."""

import math
from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from scst_jax import theory
from scst_jax.envs.config import ConfigError, Count, Range
from scst_jax.reports import Picture
from scst_jax.runner.workspace import Workspace
from scst_jax.theory.closed_forms import GOLDEN_RATIO
from scst_jax.theory.closed_loop import tipping_point

from . import phase_figures
from .base import Preset, Study
from .claims import Claim, at_least, at_most, near

PAIRS = ("12", "13", "23")
EXACT = 1e-9
"""The tolerance of a claim in double precision."""
SEARCHED = 1e-6
"""And of one that rests on a bisection, a descent or an integration."""

INTERVENTIONS = {"overlap_penalty": 1.25, "replay_fraction": None, "entropy": 1.5}
"""How far each is followed, as a multiple of its critical strength. Replay is followed up to one."""
ENDPOINT_NOISES = (0.05, 0.2, 1.0, 5.0, 20.0, 100.0)
"""Those of Appendix H."""

# Figure 14's class of three representations, its base rewards, its policy and its share of uniform replay.
LOSSES, REWARDS, POLICY, REPLAY = ((0, 2), (2, 0), (0.1, 0.1)), (1, 0), (0.02, 0.98), 0.4


class PhaseDiagramStudy(Study):
    delta: float = 0.5
    """E's lead in base reward, between 0 and 1."""
    width_deltas: tuple[float, ...] = (0.3, 0.6)
    """Those of Figure 12."""
    noise_variances: tuple[float, ...] = (0.2, 1.0, 5.0, 20.0)
    """Those of Figure 13."""
    points: Annotated[int, Range(3)] = 51
    """In each grid that is solved numerically."""
    drawn_points: Annotated[int, Range(3)] = 801
    """In each curve that has a closed form."""
    horizon: Count = 60
    """How long each policy is followed."""

    name = "phase-diagram"
    title = "The phase diagram of the three-feature task"
    about = (
        "Three features share a plane. As E's share of the data grows, the best code stops merging E's pair "
        "and ends up merging S's. Both pure policies are then stable, and a separator divides them. An "
        "overlap penalty, replay and entropy each remove the low basin in a way of their own."
    )
    presets: ClassVar = {
        "smoke": Preset({"points": 5, "drawn_points": 21}, "10 s, nearly all compilation"),
        "quick": Preset({}, "11 s"),
        "paper": Preset({}, "11 s"),
    }
    sample_sizes = ("points", "drawn_points")

    def validate(self) -> None:
        if not 0 < self.delta < 1:
            raise ConfigError(f"delta is {self.delta}, but a trap needs it strictly between 0 and 1.")
        for name, high in (("width_deltas", 1), ("noise_variances", math.inf)):
            self.require_choices(name)
            values = getattr(self, name)
            if not all(0 < x < high for x in values):
                raise ConfigError(f"{name} is {values}, but each must lie in (0, {high}).")

    def run(self, workspace: Workspace) -> xr.Dataset:
        with jax.enable_x64(True):
            parts = self._codes(), self._flows(), self._basins(), self._widths(), self._untied(), _replay()
            return xr.merge(parts).as_numpy()

    def _codes(self) -> xr.Dataset:
        """Figure 2a in closed form, and by a descent that knows nothing of it."""
        drawn, solved = (np.linspace(0, 1, count) for count in (self.drawn_points, self.points))
        laws = theory.three_feature_task().laws

        def descended(p: jax.Array) -> jax.Array:
            code = theory.fit_code(theory.fitting_weights(laws, jnp.stack([1 - p, p])), 2).code
            return theory.overlaps(code)[np.triu_indices(3, 1)]

        def exact(p: np.ndarray) -> np.ndarray:
            return np.stack(theory.three_feature_frame(p)[1:], axis=-1)

        def collides(p: jax.Array) -> jax.Array:
            return theory.three_feature_frame(p).g13 == 0

        return xr.Dataset(
            {
                "overlap": (("p", "pair"), exact(drawn)),
                "adapted_return": ("p", theory.adapted_return(drawn, self.delta)),
                "descended_overlap": (("grid", "pair"), jax.lax.map(descended, solved)),
                "overlap_on_grid": (("grid", "pair"), exact(solved)),
                "boundary": ("side", tipping_point(collides, np.array([0.0, 1.0]), 0.5, EXACT)),
            },
            {"p": drawn, "grid": solved, "pair": [*PAIRS], "side": ["low", "high"]},
        )

    def _flows(self) -> xr.Dataset:
        """Figure 2b: policies that learn while the code stays optimal."""
        starts = (np.arange(self.points) + 0.5) / self.points
        times = np.linspace(0, self.horizon, 241)

        def follow(p: jax.Array) -> jax.Array:
            rewards, start = np.array([0, self.delta]), jnp.stack([1 - p, p])
            return theory.exact_flow(theory.three_feature_response, rewards, start, times).policy[:, 1]

        paths = np.clip(jax.lax.map(follow, starts), 0, 1)
        return xr.Dataset(
            {
                "path": (("start", "time"), paths),
                "path_return": (("start", "time"), theory.adapted_return(paths, self.delta)),
                "separator": theory.separator(self.delta),
            },
            {"start": starts, "time": times},
        )

    def _basins(self) -> xr.Dataset:
        """Figure 11: the rest points under each intervention, and where a search finds the trap gone."""
        critical = np.array(
            [
                theory.critical_overlap_penalty(self.delta),
                theory.critical_replay_fraction(self.delta),
                theory.critical_entropy(self.delta),
            ]
        )
        reach = np.array([f * c if f else 1 for f, c in zip(INTERVENTIONS.values(), critical, strict=True)])
        strengths = np.linspace(0, reach, self.drawn_points, axis=-1)

        def one_at_a_time(strengths: jax.Array | np.ndarray) -> dict[str, np.ndarray]:
            """Row k of `strengths` goes to intervention k, and there the other two are off."""
            alone = np.einsum("jk,k...->jk...", np.eye(len(INTERVENTIONS)), strengths)
            return dict(zip(INTERVENTIONS, alone, strict=True))

        def is_trapped(strengths: jax.Array) -> jax.Array:
            return theory.escape_margin(self.delta, **one_at_a_time(strengths)) < 0

        rests = theory.equilibria(self.delta, **one_at_a_time(strengths))
        return xr.Dataset(
            {
                "strength": (("intervention", "level"), strengths),
                "rest_point": (("intervention", "level", "slot"), rests.s),
                "stable": (("intervention", "level", "slot"), rests.stable),
                "critical": ("intervention", tipping_point(is_trapped, 0.0, reach, EXACT)),
            },
            {"intervention": [*INTERVENTIONS]},
        )

    def _widths(self) -> xr.Dataset:
        """Figure 12, for a code that is optimal at every instant."""
        deltas, shares = jnp.array(self.width_deltas), jnp.linspace(0, 1.1, self.drawn_points)
        penalties = jnp.outer(theory.critical_overlap_penalty(deltas), shares)

        def has_basin(penalty: jax.Array) -> jax.Array:
            return theory.separator(deltas, overlap_penalty=penalty) > 0

        widths = np.nan_to_num(theory.separator(deltas[:, None], overlap_penalty=penalties))
        vanishes = tipping_point(has_basin, 0.0, penalties[:, -1], EXACT)
        return xr.Dataset(
            {"width": (("width_delta", "share"), widths), "vanishes": ("width_delta", vanishes)},
            {"width_delta": [*self.width_deltas], "share": shares},
        )

    def _untied(self) -> xr.Dataset:
        """Figure 13, and the checks of Appendix H. They go in one call, which compiles once."""
        curves = np.meshgrid(np.linspace(0, 1, self.points), self.noise_variances)
        checks = np.meshgrid([0, 0.4, 0.6, 1], ENDPOINT_NOISES)
        optimum = theory.untied_optimum(*map(np.append, curves, checks))
        loss, difference = (np.split(np.asarray(x), [curves[0].size]) for x in optimum[:2])
        return xr.Dataset(
            {
                "untied_loss": (("noise", "grid"), loss[0].reshape(curves[0].shape)),
                "untied_difference": (("noise", "grid"), difference[0].reshape(curves[0].shape)),
                "checked_difference": (("checked_noise", "checked_p"), difference[1].reshape(-1, 4)),
            },
            {"noise": curves[1][:, 0], "checked_noise": checks[1][:, 0], "checked_p": checks[0][0]},
        )

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        yield from self._bistability(results)
        yield from self._critical_strengths(results)
        yield from _untied_claims(results)
        yield from _replay_claims(results)

    def _bistability(self, results: xr.Dataset) -> Iterator[Claim]:
        for side, reported in (("low", (3 - math.sqrt(5)) / 2), ("high", (math.sqrt(5) - 1) / 2)):
            what, found = f"p at which the {side} collision ends", float(results["boundary"].sel(side=side))
            yield Claim(f"boundary/{side}", "Figure 2a", what, reported, found, near(reported, SEARCHED))
        error = _largest(results["descended_overlap"] - results["overlap_on_grid"])
        what = "largest difference between a descent's squared overlaps and Proposition 8's"
        yield Claim("overlaps", "Figure 2a", what, 0.0, error, at_most(SEARCHED))

        ends, returns = results["path"].isel(time=-1), results["path_return"]
        sorted_right = float((abs(ends - (results["start"] > results["separator"])) < 0.01).mean())
        what = "share of starts that end at the pure policy on their side of the separator"
        yield Claim("basins", "Theorem 1", what, 1.0, sorted_right, near(1.0, 0))
        what, least = (
            "least change of adapted return along any path",
            float(returns.diff("time").values.min()),
        )
        yield Claim("ascent", "Figure 2b", what, None, least, at_least(-EXACT))
        what, deficit = (
            "final return from the highest start less the lowest",
            returns[-1, -1] - returns[0, -1],
        )
        yield Claim("deficit", "Theorem 1", what, self.delta, float(deficit), near(self.delta, SEARCHED))

    def _critical_strengths(self, results: xr.Dataset) -> Iterator[Claim]:
        def penalty(delta: float) -> float:
            return (3 + math.sqrt(9 + 16 * delta)) / (8 * delta)

        for name, source, reported in (
            ("overlap_penalty", "Proposition 18", penalty(self.delta)),
            ("replay_fraction", "Proposition 16", 2 * float(results["separator"])),
            ("entropy", "Proposition 17", (1 - self.delta) / math.log(GOLDEN_RATIO)),
        ):
            what = f"least {name.replace('_', ' ')} that frees every start, by bisection"
            found = float(results["critical"].sel(intervention=name))
            claim = f"critical/{name.replace('_', '-')}"
            yield Claim(claim, f"Figure 11, {source}", what, reported, found, near(reported, SEARCHED))
        for delta, found in zip(self.width_deltas, results["vanishes"].values.tolist(), strict=True):
            what, reported = "penalty at which the low basin's width reaches 0", penalty(delta)
            yield Claim(f"width/{delta}", "Figure 12", what, reported, found, near(reported, SEARCHED))

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        yield phase_figures.bistability(results)
        yield phase_figures.interventions(results)
        yield phase_figures.basin_width(results)
        yield phase_figures.untied(results)
        yield phase_figures.replay(results)


def _replay() -> xr.Dataset:
    """Figure 14: the returns through the best representation for the data, without and with replay."""
    losses, rewards = np.array(LOSSES, float), np.array(REWARDS, float)
    weights = [
        theory.Interventions(replay_fraction=fraction).fitting_weights(jnp.array(POLICY))
        for fraction in (0, REPLAY)
    ]
    return xr.Dataset(
        {
            "fitting_weight": (("data", "action"), weights),
            "shared_return": (
                ("data", "action"),
                [rewards - theory.best_response(losses, w) for w in weights],
            ),
            "separate_return": ("action", theory.separate_returns(losses, rewards)),
            "replay_margin": theory.replay_margin(losses, rewards, REPLAY / 2),
        },
        {"data": ["on-policy", "replay"], "action": ["a1", "a2"]},
    )


def _untied_claims(results: xr.Dataset) -> Iterator[Claim]:
    """The paper's residuals are those of its own grid search, so each is an upper bound here."""
    loss, difference, checked = (
        results[x] for x in ("untied_loss", "untied_difference", "checked_difference")
    )
    ends = checked.sel(checked_p=[0, 1]) * [1, -1] - (1 + results["checked_noise"]) ** -2
    rises = float((~(difference.diff("grid").values <= EXACT)).sum())
    for name, what, reported, measured in (
        ("monotone", "grid steps at which D_E - D_S rises", 0.0, rises),
        ("symmetric", "largest asymmetry of the loss", 2.0e-10, _largest(loss - loss.values[:, ::-1])),
        ("odd", "largest even part of D_E - D_S", 6.6e-5, _largest(difference + difference.values[:, ::-1])),
        ("endpoints", "largest error against Lemma 19", 5.3e-7, _largest(ends)),
    ):
        yield Claim(f"untied/{name}", "Figure 13, Appendix H", what, reported, measured, at_most(reported))
    least = float((checked.sel(checked_p=[0.4, 0.6]) * [1, -1]).values.min())
    what = "least D_E - D_S at p = 0.4, or its negative at 0.6"
    yield Claim("untied/least", "Appendix H", what, 8.0e-5, least, near(8.0e-5, 5e-7))


def _replay_claims(results: xr.Dataset) -> Iterator[Claim]:
    gaps = results["shared_return"].sel(action="a1") - results["shared_return"].sel(action="a2")
    weight = results["fitting_weight"].sel(data="replay", action="a1")
    for name, what, reported, measured in (
        ("reversed", "return of a1 less a2, fitted on policy", -1.0, gaps.sel(data="on-policy")),
        ("restored", "the same with 40% replay", 1.0, gaps.sel(data="replay")),
        ("weight", "a1's weight with replay", 0.212, weight),
        ("margin", "the gap that Corollary 7 guarantees", 0.5, results["replay_margin"]),
    ):
        yield Claim(f"replay/{name}", "Figure 14", what, reported, float(measured), near(reported, EXACT))


def _largest(errors: xr.DataArray) -> float:
    """NaN if any is: a failed solve must not pass."""
    return float(np.abs(errors.values).max())
