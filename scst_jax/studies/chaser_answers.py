"""The chaser study's first table, which answers its questions in words."""

import math

import xarray as xr

from scst_jax.reports import Table
from scst_jax.stats import Estimate

from .chaser_claims import CONTRASTS, REQUIRED_RATIO, by_architecture, collision_ratio, contrast
from .chaser_measures import FEWEST_HELD_OUT, FEWEST_UNSEEN_STEPS

NOTE = (
    "Sharing is the held-out top correlation of social pairs, given as differences within seeds. The answer "
    "is 'yes' if the 95% interval lies above no difference, 'no' if it lies below, and otherwise 'not "
    f"shown'. Whether the ratio reaches {REQUIRED_RATIO}, as the RNN's must, is judged by its point value. "
    "Read the yoked contrast first, since its inputs are the same on both sides. Untrained networks share "
    "more the wider they are, so exceeding them at a small width says little about the source's 256 units. "
    "Out of sight, trained networks can exceed yoked ones with no interaction, so the non-social task's gap "
    "is subtracted. A seed is left out of an answer if any side of it failed or is undefined, as it is with "
    f"fewer than {FEWEST_HELD_OUT} episodes or, out of sight, {FEWEST_UNSEEN_STEPS} steps."
)
KEY = (
    "Cells are means ± sample SDs over seeds, with n where a measure is undefined for some seeds. Untrained "
    "networks play their own episodes; yoked ones are untrained but watch the trained pair's; 'no memory' is "
    "the trained pair with its memory cleared before every step."
)


def rule(keep_degenerate: bool) -> str:
    return f"degenerate episodes {'kept' if keep_degenerate else 'left out'}"


def _answer(found: Estimate, bound: float) -> str:
    if math.isnan(found.value):
        return "undefined"
    word = "yes" if found.low > bound else "no" if found.high < bound else "not shown"
    interval = "" if math.isnan(found.low) else f" [{found.low:.2f}, {found.high:.2f}]"
    seeds = f" (n={found.seeds} of {found.seeds + found.dropped})" * bool(found.dropped)
    return f"{word}: {found.value:.2f}{interval}{seeds}"


def answers(results: xr.Dataset, keep_degenerate: bool) -> Table:
    rows = []
    for name, own in by_architecture(results).items():
        ratio = collision_ratio(own)
        reaches = "undefined" if math.isnan(ratio.value) else "yes" if ratio.value >= REQUIRED_RATIO else "no"
        size = f"{int(own['width'])}; {int(own['parameters']):,}"
        sharing = (_answer(contrast(own, label), 0) for label in CONTRASTS)
        rows.append([name, size, _answer(ratio, 1), reaches, *sharing])
    columns = [
        "architecture",
        "width; parameters",
        "social chasers collide more (ratio)",
        f"ratio reaches {REQUIRED_RATIO}",
        "sharing exceeds yoked",
        "out of sight, by more than non-social",
        "exceeds untrained",
        f"exceeds untrained, {rule(not keep_degenerate)}",
        "exceeds no memory",
    ]
    departure = "Unlike the source, all analyses keep degenerate episodes unless marked. " * keep_degenerate
    title = "Answers" + f" ({rule(True)})" * keep_degenerate
    return Table(title, columns, rows, f"{departure}{NOTE} In the tables below: {KEY}")
