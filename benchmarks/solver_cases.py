"""The theory solvers' cases."""

import math

from .harness import Case, Contender


def _separators(about: str, *, short: bool = False, **interventions: float) -> Case:
    """Both sides solve in float64, and differentiate in delta and in each intervention given."""
    return Case(
        about,
        {"count": 1_000_000, "delta": [0.05, 0.6], "interventions": interventions},
        (
            Contender("scst-jax", "separators.py", one_core=True),
            Contender("SciPy brentq, 50,000", "scipy_separators.py", {"count": 50_000}, one_core=True),
        ),
        lambda settings: settings["count"],
        unit="separators",
        outcome="separator",
        short=short,
    )


def _diagnose(laws: str, about: str) -> Case:
    return Case(
        f"diagnose with both remedies, 256 features in 32 dimensions, {about}",
        {"laws": laws, "features": 256, "dim": 32},
        (Contender("scst-jax", "diagnose.py"),),
        lambda settings: 2 * math.comb(settings["features"], 2),
        unit="pairs",
        outcome="feedback margin",
    )


CASES = {
    "separators": _separators("a million separators with gradients", short=True),
    "separators-combined": _separators(
        "the same under four interventions, entropy among them",
        floor=0.05,
        entropy=0.1,
        overlap_penalty=0.3,
        replay_fraction=0.2,
    ),
    "separators-strong": Case(
        "a million separators with gradients, under an entropy that folds the gap and one that levels it",
        {"count": 1_000_000, "delta": [-0.01, 0.01], "all_exist": False},
        tuple(
            Contender(f"entropy {entropy}", "separators.py", {"interventions": {"entropy": entropy}}, True)
            for entropy in (2.0, 3.0)
        ),
        lambda settings: settings["count"],
        unit="separators",
        outcome="separator",
        compared=False,
    ),
    "diagnose-partition": _diagnose("partition", "the equal-frequency construction"),
    "diagnose-dense": _diagnose("dense", "random weights on all pairs"),
    "diagnose-sparse": _diagnose("sparse", "random weights on 5% of pairs"),
}
