"""The chaser study's tables: the report's five, each with its controls, then degeneracy, C4 and C5."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from scst_jax.analysis.subspaces import MISMATCH, REPORT_CONTROL_DIMS
from scst_jax.reports import Table

from .chaser_answers import answers, rule
from .chaser_claims import BY_VISION, CKA, LOW_VISION, REPORTED, by_architecture, cell
from .chaser_measures import (
    COUNTS,
    FEWEST_EPISODES,
    FEWEST_HELD_OUT,
    FEWEST_UNSEEN_STEPS,
    REMOVALS,
    TARGETS,
    TASKS,
)

CONTROLS = ("trained", "untrained", "yoked", "no memory")
PLAYING = ("trained", "untrained", "no memory")
FEWEST_CORRELATED_SEEDS = 8
COUNTED = [
    ("sharing, in sample", "sharing_report", TASKS, ("trained",)),
    ("sharing, held out", "sharing_held_out", ("social",), CONTROLS),
    ("sharing, out of sight", "sharing_unseen", TASKS, ("trained", "yoked")),
    ("decoding collisions", "decode_collision", ("social",), ("trained",)),
    ("decoding escapes", "decode_escape", ("social",), ("trained",)),
    ("decoding approaches", "decode_approach", ("social",), ("trained",)),
    ("partner, held out", "partner", TASKS, ("trained",)),
    ("partner, out of sight", "partner_unseen", ("social",), ("trained",)),
]
"""The analyses whose usage is shown, with their tasks and networks."""


class Row(NamedTuple):
    label: str
    measure: str
    task: str = "social"


def _rounded(value: float, digits: int) -> str:
    return f"{value:,.0f}" if value >= 10**digits - 0.5 else f"{value:.{digits}g}"


def summary(values: xr.DataArray) -> str:
    known = values.values[np.isfinite(values.values)]
    if not known.size:
        return ""
    spread = f" ± {_rounded(known.std(ddof=1).round(12), 2)}" if known.size > 1 else ""
    return f"{_rounded(known.mean(), 3)}{spread}" + f" (n={known.size})" * (known.size < values.size)


def _controlled(
    results: xr.Dataset, title: str, rows: Iterable[Row], note: str, networks: tuple[str, ...] = CONTROLS
) -> Table:
    """One line for each architecture and measure, with the controls and the report's figure beside it."""
    lines = [
        [
            name,
            task,
            label,
            *(summary(cell(own, measure, task, each)) for each in networks),
            str(REPORTED.get((measure, task), {}).get(name, "")),
        ]
        for (name, own), (label, measure, task) in itertools.product(by_architecture(results).items(), rows)
    ]
    return Table(title, ["architecture", "task", "measure", *networks, "report"], lines, note)


def tables(results: xr.Dataset, episodes: int, keep_degenerate: bool) -> Iterator[Table]:
    yield answers(results, keep_degenerate)
    behavior = [
        *(Row("chaser's collisions", "chaser_collisions", task) for task in TASKS),
        Row("chaser's vision", "chaser_vision"),
        Row("explorer's collisions", "explorer_collisions"),
    ]
    note = "Per episode of 100 steps."
    if "rnn" in results["architecture"]:
        norms = (
            summary(cell(results, "recurrent_norm", networks=each).sel(architecture="rnn"))
            for each in PLAYING[:2]
        )
        note += (
            " The norm of a social RNN chaser's recurrent weights is {} trained, and {} untrained.".format(
                *norms
            )
        )
    yield _controlled(results, "1. Behaviour against the random opponent (C1)", behavior, note, PLAYING)

    ways = {
        "_report": "shuffled steps",
        "_shuffled": "shuffled labels",
        "": "whole episodes",
        "_unseen": "out of sight",
    }
    decoded = [
        Row(f"{target.replace('_', ' ')}: {way}", f"decode_{target}{suffix}")
        for (target, (_, label)), (suffix, way) in itertools.product(TARGETS.items(), ways.items())
        if (label, suffix) != ("collision", "_unseen")
    ]
    decoded.append(Row("collision: whole episodes", "decode_collision", "non-social"))
    note = (
        "Balanced accuracy, by how the folds are made. Escape and approach use steps in sight, unless marked."
    )
    yield _controlled(results, "2. Decoding (C2)", decoded, note)

    variants = {
        "sharing_raw": "raw, in sample",
        "sharing_report": "residual, in sample",
        "sharing_held_out": "held out",
        "sharing_unseen": "held out, out of sight",
        "unseen_steps": "steps out of sight",
        "sharing_first_steps": "held out, steps 0 to 99",
        "sharing_other_rule": f"held out, {rule(not keep_degenerate)}",
    }
    if results["dimensions"].notnull().any():
        variants |= {"dimensions_report": "dimensions, raw, by rank", "dimensions": "dimensions, step-down"}
    shared = [Row(label, measure, task) for task in TASKS for measure, label in variants.items()]
    note = (
        "Top correlations. All but the raw ones are without time-locked means. Keeping only the steps out of "
        "sight ties the agents' places together, so compare those rows' gap to the yoked column between "
        "the two tasks."
    )
    yield _controlled(results, "3. Shared dimensions (C3)", shared, note)
    yield _by_vision(results)
    yield _geometry(results)
    yield _degeneracy(results, episodes, keep_degenerate)
    yield _usage(results)
    yield _action_space(results)
    yield _removal(results)


def _removal(results: xr.Dataset) -> Table:
    names = ("shared, as reported", "control, as reported", "shared", "matched control", "control of 25")
    removed = [Row(f"intact: {score}", f"together_{score}") for score in ("collisions", "vision")]
    for measure, name in zip(REMOVALS, names, strict=True):
        removed += [
            Row(f"{name}: {score}", f"{measure}_{score}") for score in ("collisions", "vision", "variance")
        ]
    sizes = ", ".join(
        f"{min(REPORT_CONTROL_DIMS, int(own['width']))} of the {name}'s {int(own['width'])}"
        for name, own in by_architecture(results).items()
    )
    note = (
        "Self-play with a subspace kept from the chaser's action head; variance is its share. As reported, "
        f"the control overlaps the shared dimensions, and removes up to {sizes} dimensions. The others are "
        f"orthogonal to them. A matched control whose variance is more than {MISMATCH:.0%} from the shared "
        "dimensions' is left out of its collisions, its vision and the claim, but not of its variance."
    )
    table = _controlled(results, "Removing shared dimensions (C5)", removed, note, PLAYING)
    rows = [*table.rows]
    for name, own in by_architecture(results).items():
        flags = (cell(own, "control_unmatched", networks=each) for each in PLAYING)
        unmatched = (f"{int(each.sum())} of {int(each.count())}" for each in flags)
        rows.append([name, "social", "matched control: pairs left out", *unmatched, ""])
    return table._replace(rows=rows)


def _by_vision(results: xr.Dataset) -> Table:
    rows = []
    for (name, own), networks in itertools.product(by_architecture(results).items(), CONTROLS):
        vision, sharing = (cell(own, measure, networks=networks) for measure in ("vision", "sharing_report"))
        sides = [sharing[side].dropna("seed") for side in (vision < LOW_VISION, vision >= LOW_VISION)]
        cells = [f"{summary(side)} (n={side.size})" if side.size else "" for side in sides]
        reported = BY_VISION[name] if networks == "trained" else ("", "")
        rows.append([name, networks, summary(vision), *cells, *reported])
    columns = [
        "architecture",
        "networks",
        "vision",
        "below 40%",
        "40% or more",
        "report: below",
        "report: more",
    ]
    note = "The residual, in-sample top correlation of social pairs, split by their vision in self-play."
    return Table("4. Sharing against vision", columns, rows, note)


def _geometry(results: xr.Dataset) -> Table:
    cka, names = results["cka"], results["architecture"].values.tolist()
    rows = [
        [
            f"{first}, {second}",
            *map(summary, cka.sel(architecture=first, other=second).transpose("variant", ...)),
            str(CKA.get(frozenset((first, second)), "")),
        ]
        for first, second in itertools.combinations_with_replacement(names, 2)
    ]
    note = (
        "Each seed is compared with the next, so one architecture's own row is the baseline. The report "
        "compared one seed, most likely on a non-social probe. The controls are debiased."
    )
    return Table(
        "5. CKA between social chasers", ["pair", *cka["variant"].values.tolist(), "report"], rows, note
    )


def _degeneracy(results: xr.Dataset, episodes: int, keep_degenerate: bool) -> Table:
    rows = []
    for (name, own), task in itertools.product(by_architecture(results).items(), TASKS):
        valid = cell(own, "valid_episodes", task)
        by_seed = ", ".join("failed" if math.isnan(count) else f"{count:.0f}" for count in valid.values)
        controls = (summary(cell(own, "valid_episodes", task, each)) for each in ("untrained", "no memory"))
        rows.append([name, task, by_seed, *controls])
    columns = ["architecture", "task", "valid episodes by seed", "untrained", "no memory"]
    note = (
        f"Of {episodes}. The analyses are made with {rule(keep_degenerate)}. The report left them out, and "
        "with them 3 of its 20 SSM pairs."
    )
    return Table("Degenerate episodes", columns, rows, note)


def _usage(results: xr.Dataset) -> Table:
    rows = []
    for (name, own), (label, measure, tasks, shown) in itertools.product(
        by_architecture(results).items(), COUNTED
    ):
        for task, networks in itertools.product(tasks, shown):
            values, usage = cell(own, measure, task, networks), cell(own, "usage", task, networks)
            left_out = f"{int(values.isnull().sum())} of {values.size}"
            counts = usage.sel(analysis=measure).dropna("seed").transpose("quantity", ...)
            rows.append([name, label, task, networks, left_out, *map(summary, counts)])
    note = (
        f"A pair is left out if it failed or its measure is undefined. Any measure needs {FEWEST_EPISODES} "
        f"episodes, held-out sharing and partner representation need {FEWEST_HELD_OUT}, and a measure out of "
        f"sight needs {FEWEST_UNSEEN_STEPS} steps over {FEWEST_HELD_OUT}. An answer leaves out a seed if any "
        "of its sides does. The counts are for each remaining pair. Units are left out if they never vary, "
        "and sharing counts both agents'. The variable 'usage' of results.nc has the other variants too."
    )
    columns = ["architecture", "analysis", "task", "networks", "pairs left out", *COUNTS]
    return Table("Data used and left out", columns, rows, note)


def _action_space(results: xr.Dataset) -> Table:
    variants = {
        "partner_report": "in sample",
        "partner": "held out",
        "partner_unseen": "held out, out of sight",
    }
    rows = [Row(label, measure, task) for task in TASKS for measure, label in variants.items()]
    note = "The share of the chaser's action space that only the explorer's behaviour explains."
    for name, own in by_architecture(results).items():
        pairs = cell(own, "partner_report"), cell(own, "together_collisions")
        if (seeds := int((pairs[0] + pairs[1]).count())) >= FEWEST_CORRELATED_SEEDS:
            found = float(xr.corr(*pairs))
            note += f" Over {seeds} social {name} seeds, its correlation with collisions is {found:.2f}."
    return _controlled(results, "Partner representation (C4)", rows, note, ("early", *CONTROLS))
