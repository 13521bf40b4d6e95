"""The coupling study's claims. The source claims that interactions occur, and not that their signs repeat."""

from collections.abc import Iterator

import xarray as xr

from scst_jax import coupling, stats
from scst_jax.theory.fiber import Outcome

from .claims import Claim, above, at_most, estimate, near

NONZERO = {
    "replay": ("Sections 5.1 and 5.3", None),
    "distillation": ("Section 5.4", 1.0),
    "second-backbone": ("Section 5.5", 1.0),
    "sgdw": ("Section 5.6", None),
    "sgdw-matched": ("Section 5.7", None),
}
HEADLINE = {"value_off": 5, "value_on": 0, "interaction": -5, "gain_after_identity": 83}


def part(results: xr.Dataset, prefix: str) -> xr.Dataset:
    """The variables with this prefix, without it."""
    names = {
        name: str(name).removeprefix(f"{prefix}_") for name in results if str(name).startswith(f"{prefix}_")
    }
    return results[list(names)].rename(names)


def sites(results: xr.Dataset, beginning: str) -> list[str]:
    return [
        site
        for site in results.coords.get("site", xr.DataArray([])).values.tolist()
        if site.startswith(beginning)
    ]


def distinct(results: xr.Dataset, beginning: str) -> xr.Dataset:
    """The scores at these sites. Where two rules chose the same step in a root, only the first counts."""
    chosen = results.sel(site=sites(results, beginning))
    first = [(chosen["step"][:index] != step).all("site") for index, step in enumerate(chosen["step"])]
    return coupling.scores(chosen).where(xr.concat(first, "site") & chosen["step"].notnull())


def over_roots(values: xr.DataArray) -> stats.Estimate:
    """The mean over the activated roots of each root's own mean."""
    return stats.interval(values.mean([dim for dim in values.dims if dim != "seed"]).dropna("seed"))


def whole_gain(results: xr.Dataset, condition: str) -> xr.Dataset:
    whole = coupling.scores(part(results, "whole").sel(condition=condition, drop=True))
    return whole.sel(policy="fiber", drop=True) - whole.sel(policy="no-fiber", drop=True)


def whole_conditions(results: xr.Dataset) -> list[str]:
    ran = results["condition"].values.tolist() if "whole_correct" in results else []
    return [name for name in ran if name in ("replay", "distillation")]


def claims(results: xr.Dataset) -> Iterator[Claim]:
    yield from _contrast_claims(results)
    yield from _policy_claims(results)
    if "sgdw_mismatch" in results:
        matched = part(results, "sgdw").sel(calibrated="sgdw-matched")
        for name, reported in (("encoder", 1.435821), ("head", 1.198306)):
            ratio = float(matched[f"{name}_ratio"])
            what = f"The factor between matched SGDW's and AdamW's {name} update norms"
            yield Claim(f"scale-{name}", "Appendix C.4", what, reported, max(ratio, 1 / ratio), at_most(2))


def _contrast_claims(results: xr.Dataset) -> Iterator[Claim]:
    """That something occurs at all is observed exactly, so those shares have no interval."""
    for site in sites(results, "replay: step")[:1]:
        found = coupling.contrasts(coupling.scores(results)["correct"].sel(site=site).isel(horizon=0))
        for name, reported in HEADLINE.items():
            what = f"{name.replace('_', ' ').capitalize()} in correct count, at {site} and the first horizon"
            accepts = above(0) if name == "gain_after_identity" else None
            yield Claim(
                name.replace("_", "-"), "Section 5.1", what, reported, over_roots(found[name]), accepts
            )
    for condition, (source, share) in NONZERO.items():
        if sites(results, f"{condition}:"):
            found = coupling.contrasts(distinct(results, f"{condition}:")["correct"])
            nonzero = (found["interaction"] != 0).where(found["interaction"].notnull())
            what = (
                f"The share of activated contrasts with a nonzero interaction in correct count: {condition}"
            )
            yield Claim(f"nonzero-{condition}", source, what, share, float(nonzero.mean()), above(0))
    for optimizer, beginning in (("adamw", "replay: task"), ("sgdw", "sgdw:")):
        if sites(results, beginning):
            found = coupling.contrasts(distinct(results, beginning)["negative_cross_entropy"])
            negative = (found["interaction"] < 0).where(found["interaction"].notnull())
            what = f"The share of negative interactions in minus cross-entropy at native anchors: {optimizer}"
            yield Claim(f"negative-{optimizer}", "Section 5.6", what, 1.0, over_roots(negative), above(0.5))
    if matched := sites(results, "sgdw-matched:"):
        activated = float(results["step"].sel(site=matched).notnull().mean())
        what = "The share of fixed anchors that activate under scale-matched SGDW"
        yield Claim("activation-sgdw-matched", "Section 5.7", what, 4 / 6, activated, above(0))


def _policy_claims(results: xr.Dataset) -> Iterator[Claim]:
    for name in whole_conditions(results):
        source, commits, correct = (
            ("Section 5.1", 3, 0) if name == "replay" else ("Appendices D.5, D.6", 15, 19)
        )
        count = (results["outcome"].sel(condition=name) == Outcome.COMMITTED).sum("consultation")
        gain = whole_gain(results, name)
        yield Claim(
            f"commits-{name}", source, f"Commits under {name}", commits, estimate(count), near(commits, 3)
        )
        what = f"What all the writes add to the final correct count under {name}"
        accepts = above(0) if correct else near(0, 10)
        yield Claim(f"whole-{name}", source, what, correct, estimate(gain["correct"]), accepts)
        if name == "distillation":
            what = "By how much they lower the final cross-entropy under distillation"
            fall = estimate(gain["negative_cross_entropy"])
            yield Claim("whole-distillation-loss", source, what, 0.2663619, fall, above(0))
    if "nested_correct" in results:
        correct_counts = coupling.scores(part(results, "nested"))["correct"]
        total = estimate(correct_counts.isel(commits=-1) - correct_counts.isel(commits=0))
        yield Claim(
            "telescoped", "Appendix D.1", "The sum of the nested policies' differences", -7, total, None
        )
