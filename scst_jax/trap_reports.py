"""`scst diagnose`: the trap check on a file of pair laws, with its report."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure

from scst_jax import plots, reports, theory
from scst_jax.csv_files import clean_name
from scst_jax.envs.config import ConfigError, unknown
from scst_jax.law_files import NamedLaws, read_laws
from scst_jax.reports import Picture, Table, number
from scst_jax.runner import directory

MOST_ACTIONS_TIMES_FEATURES = 1024  # each action's codes are probed against every other action
MOST_PAIRS_SHOWN = 10
_LONGEST_LABEL = 32

Finding = dict[str, Any]
"""One action's entry in `summary.json`."""


def diagnose_file(file: Path, rewards: list[str], dim: int, out: Path) -> list[Table]:
    """Check the task in `file`, write the report in the new folder `out`, and return its tables.

    `rewards` are numbers in the file's order of actions, or each is ACTION=VALUE.
    """
    if dim < 1:
        raise ConfigError(f"--dim must be at least 1, got {dim}.")
    directory.require_unused(out)
    task = read_laws(file)
    if len(task.actions) < 2:
        raise ConfigError(f"{file}: a trap needs two actions, but there is only {task.actions[0]!r}.")
    if len(task.actions) * len(task.features) > MOST_ACTIONS_TIMES_FEATURES:
        raise ConfigError(
            f"{file}: {len(task.actions)} actions with {len(task.features)} features are past the limit of "
            f"{MOST_ACTIONS_TIMES_FEATURES} for their product. From Python, theory.diagnose has none."
        )
    base_rewards = read_rewards(rewards, task.actions)
    with directory.locked(out, new=True):
        # With one dimension a feature nothing interferes, and more would only cost memory.
        diagnosis = theory.diagnose(task.laws, base_rewards, min(dim, len(task.features)))
        findings = [_finding(task, base_rewards, diagnosis, action) for action in range(len(task.actions))]
        tables = _tables(findings)
        size = f"{len(task.actions)} actions and {len(task.features)} features, in a code of dimension {dim}."
        reports.write_report(
            out,
            f"Trap check: {file.name}",
            [size, *map(_verdict, findings)],
            {"file": file.name, "dim": dim, "features": task.features, "actions": findings},
            tables,
            lambda: _pictures(findings),
            {
                "file": str(file),
                "rewards": dict(zip(task.actions, base_rewards, strict=True)),
                "dim": dim,
                "environment": directory.environment(jax.devices()[0]) | {"x64": True},
            },
        )
    return tables


def read_rewards(words: Sequence[str], actions: Sequence[str]) -> list[float]:
    """One base reward for each action. A single word may hold them all, between commas."""
    words = words[0].split(",") if len(words) == 1 else words
    names, signs, values = zip(*(word.rpartition("=") for word in words), strict=True) if words else [()] * 3
    if any(signs) and not all(signs):
        raise ConfigError("--rewards mixes numbers with ACTION=VALUE. Name every action, or none.")
    if not any(signs) and len(words) != len(actions):
        listing = ", ".join(map(repr, actions))
        raise ConfigError(f"--rewards needs one value for each action ({listing}), got {len(words)}.")
    rewards: dict[str, float] = {}
    for action, value in zip(map(clean_name, names) if any(signs) else actions, values, strict=True):
        if action not in actions:
            raise ConfigError(
                f"--rewards names an action with no pairs. {unknown('action', action, actions)}"
            )
        if action in rewards:
            raise ConfigError(f"--rewards names the action {action!r} twice.")
        rewards[action] = _reward(value, action)
    if missing := [action for action in actions if action not in rewards]:
        raise ConfigError(f"--rewards has no value for {', '.join(map(repr, missing))}.")
    return [rewards[action] for action in actions]


def _reward(text: str, action: str) -> float:
    try:
        value = float(text.rstrip(", "))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ConfigError(f"The reward of {action!r} must be a finite number such as 0.5, got {text!r}.")
    return value


def _finding(task: NamedLaws, rewards: Sequence[float], diagnosis: theory.Diagnosis, action: int) -> Finding:
    rival, code = diagnosis.rival[action], diagnosis.codes[action]
    overlaps = (code.T @ code) ** 2
    witness = [
        {
            "pair": [task.features[i], task.features[j]],
            "probability": task.laws[action, i, j],
            "rival_probability": task.laws[rival, i, j],
            "overlap": overlaps[i, j],
            "cost": 2 * (task.laws[rival, i, j] - task.laws[action, i, j]) * overlaps[i, j],
        }
        for i, j in diagnosis.witness[action]
    ]
    return {
        "action": task.actions[action],
        "trapped": bool(diagnosis.trapped[action]),
        "proved": bool(diagnosis.proved[action]),
        "converged": bool(diagnosis.converged[action]),
        "base_reward": rewards[action],
        "adapted_return": diagnosis.adapted_returns[action],
        "optimality_gap": diagnosis.optimality_gap[action],
        "rival": task.actions[rival],
        "margins": {name: values[action] for name, values in diagnosis.margins._asdict().items()},
        "replay_fraction": diagnosis.replay_fraction[action],
        "overlap_penalty": diagnosis.overlap_penalty[action],
        "witness": witness if diagnosis.trapped[action] else [],
    }


def _basis(finding: Finding) -> str:
    return "proved" if finding["proved"] else "numerical" + ", not converged" * (not finding["converged"])


def _verdict(finding: Finding) -> str:
    action, rival = (f"\u201c{finding[key]}\u201d" for key in ("action", "rival"))
    if not finding["trapped"]:
        return f"{action} is not a trap ({_basis(finding)})."
    lead, gain = (number(finding["margins"][name]) for name in ("reversal", "suboptimality"))
    return (
        f"{action} is a trap ({_basis(finding)}): under its code it leads {rival} by {lead}, "
        f"yet switching and refitting would gain {gain}."
    )


def _cell(value: float) -> str:
    """Without the digits that are only rounding."""
    return "none does" if math.isinf(value) else number(round(value, 12) + 0.0)


def _tables(findings: Sequence[Finding]) -> list[Table]:
    verdicts = Table(
        "Verdicts",
        [
            "action",
            "trapped",
            "verdict",
            "base reward",
            "adapted return",
            "replay fraction",
            "overlap penalty",
        ],
        [
            [each["action"], "yes" if each["trapped"] else "no", _basis(each)]
            + [_cell(each[key]) for key in ("base_reward", "adapted_return")]
            + [_cell(each[key]) if each["trapped"] else "" for key in ("replay_fraction", "overlap_penalty")]
            for each in findings
        ],
        "The last two columns give the least uniform replay, or penalty, that removes the trap. "
        "A numerical verdict rests on the codes that the search found.",
    )
    margins = Table(
        "Margins",
        ["action", "rival", *theory.Margins._fields],
        [[each["action"], each["rival"], *map(_cell, each["margins"].values())] for each in findings],
        "Each is the worst over the action's optimal codes. In a trap all are positive.",
    )
    return [verdicts, margins, *(_witness_table(each) for each in findings if each["trapped"])]


def _witness_table(finding: Finding) -> Table:
    pairs = finding["witness"]
    rows = [
        [
            *each["pair"],
            *(_cell(each[key]) for key in ("probability", "rival_probability", "overlap", "cost")),
        ]
        for each in pairs[:MOST_PAIRS_SHOWN]
    ]
    columns = ["feature", "feature", "probability", "rival's probability", "overlap", "cost to the rival"]
    note = f"The costliest {len(rows)} of {len(pairs)}; summary.json has all." * (len(rows) < len(pairs))
    return Table(f"Witness pairs of {finding['action']}", columns, rows, note)


def _pictures(findings: Sequence[Finding]) -> Iterator[Picture]:
    yield Picture(
        "returns",
        _returns_figure(findings),
        "In a trap the rival is worse under the action's code, but better under its own.",
    )
    for index, each in enumerate(findings, 1):
        if each["trapped"]:
            caption = f"Pairs that {each['rival']} needs, and the code of {each['action']} does not separate."
            yield Picture(f"witness-{index}", _witness_figure(each), caption)


def _returns_figure(findings: Sequence[Finding]) -> Figure:
    figure = Figure((7.5, 1.3 + 0.45 * len(findings)), layout="constrained")
    ax, rows = figure.add_subplot(), np.arange(len(findings))
    own = np.array([each["adapted_return"] for each in findings])
    deployed = own - [each["margins"]["reversal"] for each in findings]
    refitted = own + [each["margins"]["suboptimality"] for each in findings]
    ax.hlines(rows, np.minimum(deployed, own), np.maximum(refitted, own), color="0.8", zorder=1)
    ax.plot(own, rows, "o", color="black", markersize=5, label="the action, under its code", zorder=4)
    ax.plot(deployed, rows, "X", color=plots.COLORS[0], markersize=9, label="its rival, under that code")
    hollow: Any = {"markersize": 11, "markerfacecolor": "none", "markeredgewidth": 1.5}
    ax.plot(refitted, rows, "o", color=plots.COLORS[1], label="its rival, refitted", **hollow)
    labels = [
        _label(each["action"], f"action {row + 1}") + " (trapped)" * each["trapped"]
        for row, each in enumerate(findings)
    ]
    ax.set_yticks(rows, labels)
    ax.set(xlabel="return", ylim=(len(findings) - 0.5, -0.5))
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def _witness_figure(finding: Finding) -> Figure:
    pairs = finding["witness"][:MOST_PAIRS_SHOWN]
    figure = Figure((7.5, 1.1 + 0.3 * len(pairs)), layout="constrained")
    ax, rows = figure.add_subplot(), np.arange(len(pairs))
    ax.barh(rows, [each["cost"] for each in pairs], 0.6, color=plots.COLORS[0])
    ax.set_yticks(
        rows, [_label(" + ".join(each["pair"]), f"pair {row + 1}") for row, each in enumerate(pairs)]
    )
    ax.set(xlabel="return that the pair costs the rival", ylim=(len(pairs) - 0.4, -0.6))
    ax.set_title(f"Witness pairs of {_label(finding['action'], 'the trapped action')}")
    return figure


def _label(name: str, place: str) -> str:
    """A name that fits a figure, or its place in the table if the font would draw it as boxes."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    if not all(font.get_char_index(ord(character)) for character in name):
        return place
    half = _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[:half]}\u2026{name[-half:]}"
