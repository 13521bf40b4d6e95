"""The chaser study's claims, and the cross-architecture report's figures that they are set beside."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from scst_jax.stats import Estimate

from .claims import Claim, above, at_least, at_most, estimate, near

LOW_VISION = 0.4
REQUIRED_RATIO = 2
"""Of social to non-social collisions. It applies to the point value."""
ORDER = ("rnn", "mlp", "ssm", "transformer")
REPORTED = {
    key: dict(zip(ORDER, values, strict=False))
    for key, values in {
        ("chaser_collisions", "social"): (8.98, 26.93, 35.92, 41.31),
        ("chaser_collisions", "non-social"): (3.45,),
        ("chaser_vision", "social"): (0.61, 0.93, 0.94, 0.96),
        ("explorer_collisions", "social"): (0.57, 0.92, 0.45, 0.28),
        ("decode_collision_report", "social"): (0.983, 0.914, 0.850, 0.847),
        ("decode_escape_report", "social"): (0.888, 0.780, 0.768, 0.761),
        ("decode_approach_report", "social"): (0.886, 0.778, 0.733, 0.759),
        ("sharing_report", "social"): (0.688, 0.679, 0.642, 0.438),
        ("sharing_report", "non-social"): (0.067, 0.103, 0.315, 0.356),
        ("sharing_raw", "social"): (0.743,),
        ("together_collisions", "social"): (4.57, 21.23, 17.21, 10.67),
        ("report_shared_collisions", "social"): (2.44, 2.04, 4.16, 2.05),
        ("report_control_collisions", "social"): (1.55, 1.58, 1.36, 1.70),
        ("partner_report", "social"): (0.04,),
        ("partner_report", "non-social"): (0.0001,),
    }.items()
} | {("sharing_raw", "non-social"): {"rnn": 0.067, "transformer": 0.957}}
"""By measure and task, then by architecture. C4 and C5 come from the later notes of the report's author."""
COLLISION_SD = dict(zip(ORDER, (5.70, 4.00, 3.56, 3.29), strict=True))
CKA = dict(
    zip(map(frozenset, itertools.combinations(ORDER, 2)), (0.68, 0.64, 0.67, 0.71, 0.78, 0.76), strict=True)
)
BY_VISION = {
    "rnn": ("0.652 (n=7)", "0.947 (n=1)"),
    "mlp": ("", "0.679 (n=10)"),
    "ssm": ("", "0.642 (n=9)"),
    "transformer": ("", "0.438 (n=10)"),
}
COMPARED = [
    ("chaser_vision", "social", "section 1", "Partner in vision, against the random explorer", 0.1),
    ("explorer_collisions", "social", "section 1", "Collisions suffered from the random chaser", 0.3),
    ("decode_collision_report", "social", "section 2", "Balanced accuracy for collisions", 0.05),
    ("decode_escape_report", "social", "section 2", "Balanced accuracy for the partner's escapes", 0.05),
    ("decode_approach_report", "social", "section 2", "Balanced accuracy for the partner's approaches", 0.05),
    ("sharing_report", "social", "section 3", "Residual top correlation, in sample", 0.1),
    ("sharing_report", "non-social", "section 3", "Residual top correlation, in sample", 0.1),
    ("sharing_raw", "non-social", "section 3", "Raw top correlation, in sample", 0.1),
]
"""Measures that agree if they are within the last number of the report's."""


class Contrast(NamedTuple):
    measure: str
    control: str
    about: str
    net: bool = False
    """Whether to subtract the same contrast in the non-social task."""


CONTRASTS = {
    "beyond-yoked": Contrast(
        "sharing_held_out", "yoked", "Held-out sharing minus that of untrained networks with the same inputs"
    ),
    # Out of sight, training raises sharing above the yoked networks' even where there is no interaction.
    "unseen-beyond-non-social": Contrast(
        "sharing_unseen", "yoked", "The same on steps out of sight, social minus non-social", net=True
    ),
    "beyond-untrained": Contrast(
        "sharing_held_out", "untrained", "Held-out sharing minus that of untrained networks"
    ),
    "other-rule-beyond-untrained": Contrast(
        "sharing_other_rule", "untrained", "The same, with the rule on degenerate episodes reversed"
    ),
    "needs-memory": Contrast("sharing_held_out", "no memory", "Held-out sharing minus that with no memory"),
}
"""Of trained social pairs against a control, within seeds. Each agrees if it is above zero."""


def cell(results: xr.Dataset, measure: str, task: str = "social", networks: str = "trained") -> xr.DataArray:
    return results[measure].sel(task=task, networks=networks, drop=True)


def collision_ratio(own: xr.Dataset) -> Estimate:
    """Social over non-social: the geometric mean over seeds."""
    social, control = (cell(own, "chaser_collisions", task) for task in ("social", "non-social"))
    with np.errstate(divide="ignore", invalid="ignore"):
        found = estimate(xr.apply_ufunc(np.log, social / control))
    return Estimate(*np.exp(found[:3]).tolist(), *found[3:])  # type: ignore[call-arg]


def contrast(own: xr.Dataset, name: str) -> Estimate:
    measure, control, _, net = CONTRASTS[name]

    def gap(task: str) -> xr.DataArray:
        return cell(own, measure, task) - cell(own, measure, task, control)

    return estimate(gap("social") - gap("non-social") if net else gap("social"))


def by_architecture(results: xr.Dataset) -> dict[str, xr.Dataset]:
    return {
        name: results.sel(architecture=name, drop=True) for name in results["architecture"].values.tolist()
    }


def claims(results: xr.Dataset) -> Iterator[Claim]:
    found = by_architecture(results)
    for name, own in found.items():
        yield from (claim._replace(id=f"{name}-{claim.id}") for claim in _own_claims(name, own))
    for first, second in itertools.combinations(found, 2):
        measured = estimate(
            found[first]["cka"].sel(variant="plain, non-social probe", other=second, drop=True)
        )
        reported = CKA[frozenset((first, second))]
        about = "Plain CKA between social chasers"
        yield Claim(f"cka-{first}-{second}", "section 4", about, reported, measured, near(reported, 0.1))
    if "ssm" in found and len(found) > 1:
        valid = results["valid_episodes"].sel(networks="trained", drop=True).mean("task", skipna=False)
        others = valid.drop_sel(architecture="ssm").mean("architecture", skipna=False)
        gap = estimate(others - valid.sel(architecture="ssm", drop=True))
        about = "Valid episodes of the other architectures minus the SSM's"
        yield Claim("ssm-degenerates-more", "section 5", about, None, gap, above(0))


def _own_claims(name: str, own: xr.Dataset) -> Iterator[Claim]:
    about = "Social over non-social chasers' collisions with the random explorer"
    ratio = collision_ratio(own)
    yield Claim("collides-more", "section 1", about, None, ratio, above(1))
    about = "The point value of that ratio"
    yield Claim("collision-ratio", "section 1", about, None, ratio.value, at_least(REQUIRED_RATIO))
    reported, measured = (
        REPORTED["chaser_collisions", "social"][name],
        estimate(cell(own, "chaser_collisions")),
    )
    about = "Collisions with the random explorer, to within the report's SD"
    yield Claim("collisions", "section 1", about, reported, measured, near(reported, COLLISION_SD[name]))
    for measure, task, source, about, tolerance in COMPARED:
        if (value := REPORTED[measure, task].get(name)) is not None:
            label, measured = f"{task}-{measure}".replace("_", "-"), estimate(cell(own, measure, task))
            yield Claim(label, source, about, value, measured, near(value, tolerance))

    side = (at_most if name == "rnn" else at_least)(LOW_VISION)
    about = "Vision in social self-play, which is low for the RNN alone"
    yield Claim("self-play-vision", "section 3", about, None, estimate(cell(own, "vision")), side)
    for label, (_, _, about, _) in CONTRASTS.items():
        # The report holds that the RNN alone shares more than common input explains.
        accepts = above(0) if name == "rnn" else None
        yield Claim(label, "section 3", about, None, contrast(own, label), accepts)

    late = cell(own, "partner")
    for label, about, gap in (
        (
            "partner-social",
            "Partner representation, social minus non-social",
            late - cell(own, "partner", "non-social"),
        ),
        (
            "partner-grows",
            "Partner representation, late minus early",
            late - cell(own, "partner", networks="early"),
        ),
        (
            "removal-is-specific",
            "Collisions without the matched control minus those without the shared dimensions",
            cell(own, "control_collisions") - cell(own, "shared_collisions"),
        ),
    ):
        yield Claim(label, "Zhang et al. (2025)", about, None, estimate(gap), above(0))
