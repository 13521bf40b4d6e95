"""The four rungs, as checks on per-seed measurements."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from scst_jax import stats
from scst_jax.envs.config import Config, Fraction, NonNegative, validate

INVALID, SUPPORTED = "measurement invalid", "chain supported"
AVOIDING, VISITING, REMEDY = "avoiding", "visiting", "remedy"
EXPOSED, RELEASED, PERTURBED = PHASES = "exposed", "released", "perturbed"
VALIDITY = ("competence", "effect_norm", "additivity", "partner_context")


class Rules(Config):
    """The ladder's tolerances. The paper leaves them to each application: fix them before you look."""

    frequency: NonNegative = 0.05
    """The most that a feature's frequency may differ between exposures, relatively, beyond sampling error."""
    competence: Fraction = 0.5
    """The least share of an idle controller's error that the learner removes on its own data."""
    effect_norm: Fraction = 0.25
    """The least ratio of the weakest feature's effect to the strongest's."""
    additivity: Fraction = 0.6
    """The least share of the response's variance that a sum of the features' effects explains."""
    partner_context: Fraction = 0.8
    """The least mean cosine between a feature's effect and its effect beside one partner."""
    collision: Fraction = 0.1
    """The least change of collision that counts."""


class Check(NamedTuple):
    """One test on a rung of the ladder, from 1 to 4, with its `evidence` in words."""

    rung: int
    name: str
    passed: bool
    evidence: str


class Verdict(NamedTuple):
    """How far up the ladder the evidence reaches. Print it to see each check."""

    outcome: str | None
    """`"measurement invalid"`, the name of the first failed check of rung 3 or 4, or `"chain supported"`."""
    checks: list[Check]
    """In order, up to the first failure. A later effect cannot mend an earlier link."""
    measurements: xr.Dataset

    def __str__(self) -> str:
        lines = (f"  {c.rung} {'ok  ' if c.passed else 'FAIL'} {c.name}: {c.evidence}" for c in self.checks)
        return "\n".join([self.outcome or "undecided", *lines])


def climb(measurements: xr.Dataset, rules: Rules = Rules()) -> Verdict:  # noqa: B008
    """Apply the ladder to a dataset over (phase, arm, seed).

    The arms `avoiding` and `visiting` are `exposed` to the avoided branch rarely and often, and `released`.
    Then `avoiding` is `perturbed`. The matched intervention is the arm `remedy`, or else `visiting`.
    The variables are those of `measure`; `gap`, the avoided branch's forced return less the preferred one's;
    `return`; and the probability of the avoided branch at a phase's `start`, `early` in it, and at its `end`.
    Rungs 1 to 3 read the first phase alone. If they pass and it is the only one, the outcome is `None`.
    """
    validate(rules)
    checks = []
    for check in _checks(measurements, rules):
        checks.append(check)
        if not check.passed:
            return Verdict(INVALID if check.rung <= 2 else check.name, checks, measurements)
    return Verdict(SUPPORTED if RELEASED in measurements["phase"] else None, checks, measurements)


def _checks(data: xr.Dataset, rules: Rules) -> Iterator[Check]:
    def cell(phase: str, arm: str) -> xr.Dataset:
        return data.sel(phase=phase, arm=arm, drop=True)

    exposed = data.sel(phase=EXPOSED, arm=[AVOIDING, VISITING])
    low, high = cell(EXPOSED, AVOIDING), cell(EXPOSED, VISITING)
    yield from _isolation(exposed, rules)
    for name in VALIDITY:
        value, least = float(exposed[name].median("seed").min()), getattr(rules, name)
        evidence = f"median {value:.3g} in the worse arm; at least {least} is needed"
        yield Check(2, name.replace("_", " "), value >= least, evidence)

    yield _exceeds(
        3, "collision", {"avoiding less visiting": low["collision"] - high["collision"]}, rules.collision
    )
    yield _exceeds(3, "injury", {"avoiding less visiting": low["injury"] - high["injury"]})
    yield _exceeds(
        3, "gap", {"against the branch if avoiding": -low["gap"], "for it if visiting": high["gap"]}
    )

    if RELEASED not in data["phase"]:
        return
    low, high, pushed = cell(RELEASED, AVOIDING), cell(RELEASED, VISITING), cell(PERTURBED, AVOIDING)
    moves = {
        "fall if avoiding": low["start"] - low["early"],
        "rise if visiting": high["early"] - high["start"],
    }
    yield _exceeds(4, "early motion", moves)
    for name, each in (("persistence", low), ("restoration", pushed)):
        yield _exceeds(
            4, name, {"fall of the policy": each["start"] - each["end"], "gap against it": -each["gap"]}
        )
    change = (cell(RELEASED, REMEDY) if REMEDY in data["arm"] else high) - low
    yield _exceeds(4, "intervention on collision", {"fall": -change["collision"]}, rules.collision)
    for name, variable in (("gap", "gap"), ("policy", "end"), ("return", "return")):
        yield _exceeds(4, f"intervention on {name}", {"rise": change[variable]})


def _isolation(exposed: xr.Dataset, rules: Rules) -> Iterator[Check]:
    seeds = exposed.sizes["seed"]
    missing = [name for name in (*VALIDITY, "collision", "injury", "gap") if exposed[name].isnull().any()]
    evidence = f"{seeds} seeds (at least 2 are needed); undefined in some: {', '.join(missing) or 'nothing'}"
    yield Check(1, "complete", seeds > 1 and not missing, evidence)

    alike = int((exposed["collision"].diff("arm") == 0).sum())
    yield Check(1, "trained", not alike, f"the exposures gave the very same code in {alike} seeds")

    low, high = np.diagonal(exposed["coactivation"].mean("seed").transpose("arm", ...).values, 0, 1, 2)
    mean = (low + high) / 2
    chance = 3 * np.sqrt(mean * (1 - mean) * float((1 / exposed["steps"].sum("seed")).sum()))
    excess = np.abs(low - high) - chance - rules.frequency * mean
    worst = int(excess.argmax())
    evidence = f"furthest apart is feature {worst}: {low[worst]:.3g} against {high[worst]:.3g}"
    yield Check(1, "matched frequencies", bool(excess[worst] <= 0), evidence)


def _exceeds(rung: int, name: str, values: dict[str, xr.DataArray], least: float = 0.0) -> Check:
    """Passes if no seed is missing, and each 95% interval over seeds lies above `least`."""
    estimates = {what: stats.interval(each, drop_failed=True) for what, each in values.items()}
    passed = all(each.low > least and not each.dropped for each in estimates.values())
    return Check(rung, name, passed, "; ".join(f"{what} {each}" for what, each in estimates.items()))
