"""What Appendix P reports, and the ranges in which the DoorKey study bears it out."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from .claims import Claim, above, at_most, estimate, near

PARENT = "parent"
"""The arm that holds a condition's results before any fork."""
FORKED = ("rank16-entropy", "rank128-entropy")
EXPOSURES = ("native", "stage", "factor")

# Tables 15 to 18: each seed's success in percent, and the mean return.
ENDPOINTS: dict[tuple[str, str], tuple[Sequence[float], float]] = {
    ("5x5-rank16", PARENT): ((100, 100, 100), 0.937),
    ("5x5-rank128", PARENT): ((99.5, 100, 49.5), 0.742),
    ("rank4", PARENT): ((0, 0, 0), 0.0),
    ("rank4-entropy", PARENT): ((0, 3, 0.5), 0.004),
    ("rank16", PARENT): ((0.5, 0, 0.5), 0.002),
    ("rank16-entropy", PARENT): ((39, 26, 12), 0.161),
    ("rank64", PARENT): ((0, 0, 0), 0.0),
    ("rank64-entropy", PARENT): ((16.5, 0, 27.5), 0.091),
    ("rank128", PARENT): ((0, 1, 0.5), 0.001),
    ("rank128-entropy", PARENT): ((23.5, 6, 3.5), 0.064),
    ("rank16-pfo", PARENT): ((0.5, 0, 32.5), 0.074),
    ("rank16-entropy", "trainable-native"): ((43, 7, 17.5), 0.1357),
    ("rank16-entropy", "trainable-stage"): ((51.5, 20.5, 19.5), 0.2034),
    ("rank16-entropy", "trainable-factor"): ((18, 14.5, 37), 0.1464),
    ("rank16-entropy", "frozen-native"): ((54.5, 28.5, 23), 0.2444),
    ("rank16-entropy", "frozen-stage"): ((52.5, 43.5, 26), 0.2789),
    ("rank16-entropy", "frozen-factor"): ((34, 33, 17), 0.1748),
    ("rank128-entropy", "trainable-native"): ((20.5, 9.5, 7.5), 0.0780),
    ("rank128-entropy", "trainable-stage"): ((31, 12.5, 19), 0.1294),
    ("rank128-entropy", "trainable-factor"): ((27.5, 10.5, 23.5), 0.1259),
    ("rank128-entropy", "frozen-native"): ((31, 18, 11.5), 0.1356),
    ("rank128-entropy", "frozen-stage"): ((35, 26.5, 15), 0.1690),
    ("rank128-entropy", "frozen-factor"): ((20, 17.5, 21), 0.1170),
}
MILESTONES = {
    "rank16": {"pickup": 0.323, "opening": 0.02},
    "rank16-entropy": {"pickup": 0.722, "opening": 0.352},
    "rank128": {"pickup": 0.327, "opening": 0.038},
    "rank128-entropy": {"pickup": 0.51, "opening": 0.17},
}
# Table 19: the native and the factor arm's value of each probe. Then P.3's parallel patch in the factor arm.
PROBES = ("optimal_probability", "excess_steps", "key_sensitivity")
PANEL = {
    ("rank16-entropy", "trainable"): (((0.220, 0.403), (1.119, 0.839), (0.085, 0.199)), -0.00196),
    ("rank16-entropy", "frozen"): (((0.290, 0.395), (1.012, 0.782), (0.116, 0.096)), -0.00377),
    ("rank128-entropy", "trainable"): (((0.293, 0.392), (0.994, 0.819), (0.094, 0.102)), 0.00168),
    ("rank128-entropy", "frozen"): (((0.270, 0.354), (0.993, 0.859), (0.051, 0.119)), 0.00017),
}
# P.4: the least and the greatest share among each exposure's twelve runs.
DELIVERED = {
    "resets that are added starts": {"stage": (0.474, 0.504), "factor": (0.480, 0.503)},
    "steps after added starts": {"stage": (0.231, 0.353), "factor": (0.226, 0.359)},
    "steps after unlocking": {"native": (0.038, 0.080), "stage": (0.167, 0.204), "factor": (0.303, 0.366)},
}
# Table 20, in episodes of 2,400.
ENDINGS = ("no pickup", "no opening", "no goal", "success")
FAILURES = {"native": (907, 818, 132, 543), "stage": (893, 706, 96, 705), "factor": (1019, 722, 112, 547)}

SEED_MARGIN = 0.1
"""Three seeds say little of a mean, so a success rate may lie this far outside the span of the paper's."""
EXPOSURE_MARGIN = 0.03


def reported_success(condition: str, arm: str = PARENT) -> np.ndarray:
    return np.array(ENDPOINTS[condition, arm][0]) / 100


def cells(results: xr.Dataset) -> dict[tuple[str, str], xr.Dataset]:
    """The conditions and arms that were run, in the paper's order."""
    labels = set(itertools.product(results["condition"].values, results["arm"].values))
    return {key: results.sel(condition=key[0], arm=key[1], drop=True) for key in ENDPOINTS if key in labels}


def by_exposure(results: xr.Dataset) -> dict[str, xr.Dataset]:
    """Each exposure's forks, along the dimension `run`."""
    groups = {
        exposure: [cell for (_, arm), cell in cells(results).items() if arm.endswith(exposure)]
        for exposure in EXPOSURES
    }
    return {exposure: xr.concat(group, "run") for exposure, group in groups.items() if group}


def delivered(runs: xr.Dataset) -> dict[str, xr.DataArray]:
    shares = runs["train_added_first"] / runs["train_first"], runs["train_added"], runs["train_unlocked"]
    return dict(zip(DELIVERED, shares, strict=True))


def endings(runs: xr.Dataset) -> dict[str, xr.DataArray]:
    """The share of evaluation episodes that end at each stage."""
    passed: list[Any] = [1, runs["pickup"], runs["opening"], runs["success"], 0]
    return {name: a - b for name, (a, b) in zip(ENDINGS, itertools.pairwise(passed), strict=True)}


def claims(results: xr.Dataset) -> Iterator[Claim]:
    found = cells(results)
    yield from _endpoints(found)
    yield from _contrasts(found)
    yield from _panel(found)
    yield from _exposure(by_exposure(results))


def _widened(values: Sequence[float] | np.ndarray, margin: float) -> tuple[float, float]:
    return round(float(min(values)) - margin, 6), round(float(max(values)) + margin, 6)


def _endpoints(found: dict[tuple[str, str], xr.Dataset]) -> Iterator[Claim]:
    for (condition, arm), cell in found.items():
        small, success, reward = (
            "5x5" in condition,
            reported_success(condition, arm),
            ENDPOINTS[condition, arm][1],
        )
        name, source = (
            (condition, f"Table {15 + small}") if arm == PARENT else (f"{condition}/{arm}", "Table 17")
        )
        for quantity, reported in (("success", round(success.mean(), 4)), ("return", reward)):
            # The paper gives no seed's return, so its returns are taken to spread as its success rates do.
            accepts = _widened(success - success.mean() + reported, SEED_MARGIN)
            what = f"{quantity} from native starts"
            yield Claim(f"{quantity}/{name}", source, what, reported, estimate(cell[quantity]), accepts)
        if arm != PARENT:
            continue
        for event, rate in MILESTONES.get(condition, {}).items():
            what = f"share of episodes with the {event}"
            yield Claim(
                f"{event}/{name}", "P.1", what, rate, estimate(cell[event]), near(rate, 2 * SEED_MARGIN)
            )
        count, measured = 112_232 if small else 456_296, float(cell["parameters"].max())
        yield Claim(f"parameters/{name}", "P.1", "trainable parameters", count, measured, near(count, 0))


def _contrasts(found: dict[tuple[str, str], xr.Dataset]) -> Iterator[Claim]:
    """Differences in success within seeds. Where the paper claims a gain, the claim is its sign."""

    def contrast(name: str, first: tuple[str, str], second: tuple[str, str], gain: bool) -> Iterator[Claim]:
        if first in found and second in found:
            reported = reported_success(*first) - reported_success(*second)
            source, part = ("Table 15", 0) if first[1] == PARENT else ("Table 18", 1)
            what = f"success of {first[part]} less {second[part]}"
            measured = estimate(found[first]["success"] - found[second]["success"])
            accepts = above(0) if gain else _widened(reported, SEED_MARGIN)
            yield Claim(name, source, what, round(reported.mean(), 4), measured, accepts)

    for rank in ("rank4", "rank16", "rank64", "rank128"):
        entropic = f"{rank}-entropy", PARENT
        yield from contrast(f"entropy-gain/{rank}", entropic, (rank, PARENT), gain=True)
        if rank != "rank16":
            yield from contrast(f"rank16-lead/{rank}", ("rank16-entropy", PARENT), entropic, gain=True)
    for condition, encoder in PANEL:
        native, stage, factor = ((condition, f"{encoder}-{exposure}") for exposure in EXPOSURES)
        yield from contrast(f"stage-gain/{condition}/{encoder}", stage, native, gain=True)
        yield from contrast(f"factor-gain/{condition}/{encoder}", factor, native, gain=False)
        yield from contrast(f"stage-lead/{condition}/{encoder}", stage, factor, gain=False)


def _panel(found: dict[tuple[str, str], xr.Dataset]) -> Iterator[Claim]:
    """The paper does not give its panel's layouts or key places, so the claims are signs and not levels."""
    for (condition, encoder), (levels, patch) in PANEL.items():
        name = f"{condition}/{encoder}"
        native, factor = (found.get((condition, f"{encoder}-{each}")) for each in ("native", "factor"))
        if native is None or factor is None:
            continue
        for probe, (before, after), accepts in zip(PROBES, levels, (above(0), at_most(0)), strict=False):
            what, change = f"{probe.replace('_', ' ')}, factor less native", factor[probe] - native[probe]
            yield Claim(
                f"{probe}/{name}", "Table 19", what, round(after - before, 3), estimate(change), accepts
            )
        what = "change in optimal probability without the parallel key displacement"
        yield Claim(f"patch/{name}", "P.3", what, patch, estimate(factor["patch_parallel"]), near(0, 0.02))
        if encoder == "frozen":
            drift = float(abs(factor - found[condition, PARENT])["code_alignment"].max())
            yield Claim(f"alignment/{name}", "P.3", "change in the code's alignment", 0, drift, at_most(1e-5))


def _exposure(forks: dict[str, xr.Dataset]) -> Iterator[Claim]:
    for exposure, runs in forks.items():
        for what, share in delivered(runs).items():
            if span := DELIVERED[what].get(exposure):
                name, measured = what.replace(" ", "-"), estimate(share.mean("run", skipna=False))
                what = f"share of {what} (the paper's runs have {span[0]} to {span[1]})"
                yield Claim(
                    f"{name}/{exposure}", "P.4", what, None, measured, _widened(span, EXPOSURE_MARGIN)
                )
        # Table 20 pools both ranks and both encoders, so it says nothing of a part of them.
        whole = runs.sizes["run"] == len(PANEL)
        for (ending, share), count in zip(endings(runs).items(), FAILURES[exposure], strict=True):
            reported, measured = round(count / 2400, 4), estimate(share.mean("run", skipna=False))
            name, what = f"{ending.replace(' ', '-')}/{exposure}", f"share of episodes that end with {ending}"
            yield Claim(
                name, "Table 20", what, reported, measured, near(reported, SEED_MARGIN) if whole else None
            )
