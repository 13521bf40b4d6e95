"""The chaser study's tables: the report's five, each with its controls, then degeneracy, C4 and C5."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from scst_jax.reports import Table
from scst_jax.stats import Estimate

from .chaser_claims import (
    BY_VISION,
    CKA,
    CONTRASTS,
    LOW_VISION,
    REPORTED,
    by_architecture,
    cell,
    collision_ratio,
    contrast,
)
from .chaser_measures import FEWEST_EPISODES, REMOVALS, TARGETS, TASKS

CONTROLS = ("trained", "untrained", "yoked", "no memory")
KEY = (
    "Cells are means ± sample SDs over seeds, with n where a measure is undefined for some seeds. Untrained "
    "networks play their own episodes; yoked ones are untrained but watch the trained pair's; 'no memory' is "
    "the trained pair with its memory cleared before every step."
)


class Row(NamedTuple):
    label: str
    measure: str
    task: str = "social"


def summary(values: xr.DataArray) -> str:
    known = values.values[np.isfinite(values.values)]
    if not known.size:
        return ""
    spread = f" ± {known.std(ddof=1).round(12):.2g}" if known.size > 1 else ""
    return f"{known.mean():.3g}{spread}" + f" (n={known.size})" * (known.size < values.size)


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


def _answer(found: Estimate, bound: float) -> str:
    if math.isnan(found.value):
        return "undefined"
    word = "yes" if found.low > bound else "no" if found.high < bound else "not shown"
    interval = "" if math.isnan(found.low) else f" [{found.low:.2f}, {found.high:.2f}]"
    return f"{word}: {found.value:.2f}{interval}" + f" (n={found.seeds})" * bool(found.dropped)


def _answers(results: xr.Dataset) -> Table:
    rows = [
        [
            name,
            f"{int(own['width'])}; {int(own['parameters']):,}",
            _answer(collision_ratio(own), 1),
            *(_answer(contrast(own, label), 0) for label in CONTRASTS),
        ]
        for name, own in by_architecture(results).items()
    ]
    columns = ["architecture", "width; parameters", "social chasers collide more (ratio)"]
    columns += [
        "sharing exceeds untrained",
        "with degenerate episodes kept",
        "exceeds yoked",
        "exceeds yoked, out of sight",
        "exceeds no memory",
    ]
    note = (
        "Sharing is the held-out top correlation of social pairs, given as differences within seeds. "
        "The answer is 'yes' if the 95% interval lies above no difference, 'no' if it lies below, and "
        f"otherwise 'not shown'. In the tables below: {KEY}"
    )
    return Table("Answers", columns, rows, note)


def tables(results: xr.Dataset, episodes: int) -> Iterator[Table]:
    yield _answers(results)
    playing = ("trained", "untrained", "no memory")
    behavior = [
        *(Row("chaser's collisions", "chaser_collisions", task) for task in TASKS),
        Row("chaser's vision", "chaser_vision"),
        Row("explorer's collisions", "explorer_collisions"),
    ]
    note = "Per episode of 100 steps."
    if "rnn" in results["architecture"]:
        norms = (
            summary(cell(results, "recurrent_norm", networks=each).sel(architecture="rnn"))
            for each in playing[:2]
        )
        note += (
            " The norm of a social RNN chaser's recurrent weights is {} trained, and {} untrained.".format(
                *norms
            )
        )
    yield _controlled(results, "1. Behaviour against the random opponent (C1)", behavior, note, playing)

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
        "sharing_first_steps": "held out, steps 0 to 99",
        "sharing_every_episode": "held out, degenerate episodes kept",
    }
    if results["dimensions"].notnull().any():
        variants |= {"dimensions_report": "dimensions, raw, by rank", "dimensions": "dimensions, step-down"}
    shared = [Row(label, measure, task) for task in TASKS for measure, label in variants.items()]
    note = (
        "Top correlations. All but the raw ones are without time-locked means. Keeping only the steps out of "
        "sight ties the agents' places together, so compare those rows with the yoked column, not with zero."
    )
    yield _controlled(results, "3. Shared dimensions (C3)", shared, note)
    yield _by_vision(results)
    yield _geometry(results)
    yield _degeneracy(results, episodes)
    yield _action_space(results)

    names = ("shared, as reported", "control, as reported", "shared", "matched control", "control of 25")
    removed = [Row(f"intact: {score}", f"together_{score}") for score in ("collisions", "vision")]
    for measure, name in zip(REMOVALS, names, strict=True):
        removed += [
            Row(f"{name}: {score}", f"{measure}_{score}") for score in ("collisions", "vision", "variance")
        ]
    note = (
        "Self-play with a subspace kept from the chaser's action head; variance is its share. As "
        "reported, the control overlaps the shared dimensions. The others are orthogonal to them."
    )
    yield _controlled(results, "Removing shared dimensions (C5)", removed, note, playing)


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


def _degeneracy(results: xr.Dataset, episodes: int) -> Table:
    rows = []
    for (name, own), task in itertools.product(by_architecture(results).items(), TASKS):
        valid = cell(own, "valid_episodes", task)
        by_seed = ", ".join("failed" if math.isnan(count) else f"{count:.0f}" for count in valid.values)
        controls = (summary(cell(own, "valid_episodes", task, each)) for each in ("untrained", "no memory"))
        rows.append([name, task, by_seed, str(int((valid < FEWEST_EPISODES).sum())), *controls])
    columns = ["architecture", "task", "valid episodes by seed", "pairs left out", "untrained", "no memory"]
    note = (
        f"Of {episodes}. Analyses leave out degenerate episodes, and pairs with fewer than "
        f"{FEWEST_EPISODES} valid ones (4 to hold any out). The report left out 3 of its 20 SSM pairs."
    )
    return Table("Degenerate episodes", columns, rows, note)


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
        if pairs[0].count() > 2:
            note += f" Over social {name} seeds, its correlation with collisions is {xr.corr(*pairs):.2f}."
    return _controlled(results, "Partner representation (C4)", rows, note, ("early", *CONTROLS))
