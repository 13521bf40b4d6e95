"""What one Fiber write is worth under different continuations: section 5 and appendices C and D."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, get_args

import jax
import jax.numpy as jnp
import xarray as xr

from scst_jax import coupling
from scst_jax.agents.continual import (
    Continual,
    ContinualState,
    Distillation,
    first_order_value,
    gradient_change,
)
from scst_jax.agents.continual.settings import NEVER
from scst_jax.coupling import Anchor, Trajectory
from scst_jax.envs.config import ConfigError, Count, Fraction, Natural, NonNegative, override
from scst_jax.reports import Picture, Table
from scst_jax.runner.workspace import Workspace

from . import fiber_coupling_claims, fiber_coupling_report
from .base import Preset
from .claims import Claim
from .fiber_protocol import SMALL_BERT, SMOKE, FiberStudy

Condition = Literal["replay", "distillation", "second-backbone", "sgdw", "sgdw-matched", "retention"]
CONDITIONS: tuple[Condition, ...] = get_args(Condition)
CALIBRATION_SEED = 1_000_000


class FiberCouplingStudy(FiberStudy):
    seeds: Count = 3
    conditions: tuple[Condition, ...] = CONDITIONS
    second_backbone: str = "FacebookAI/roberta-base"
    horizons: tuple[Count, ...] = (32, 128)
    anchor_tasks: tuple[Natural, ...] = (2, 3)
    """Counted from 0. Fixed anchors are their first consultations, and native ones their first commits."""
    distillation_anchors: Count = 3
    """How many of the first commits under distillation are anchors."""
    whole_policies: bool = True
    """Whether replay and distillation also run to the end, for their commit profiles and final scores."""
    sensitivity: bool = True
    """Whether to differentiate through the shortest horizon at the anchors of `replay`."""
    retention: Fraction = 0.75
    """The share of replay events that the telescoped policy keeps."""
    encoder_rates: tuple[NonNegative, ...] = (0.003, 0.01, 0.03, 0.1)
    head_rates: tuple[NonNegative, ...] = (0.005, 0.02, 0.08)
    """With `encoder_rates`, the grid from which a separate root chooses SGDW's."""
    accuracy_floor: Fraction = 0.95
    """Of AdamW's accuracy on the first task, what a pair of SGDW rates must reach."""

    name = "fiber-coupling"
    title = "The value of a Fiber write under different continuations"
    about = (
        "A text classifier learns tasks of new intents, one after another. At an anchor, a certified write "
        "to its head repairs old margins and leaves the current batch's logits alone. Four branches, with "
        "and without the write and with and without replay or distillation, show whether what follows a "
        "write changes its worth."
    )
    presets: ClassVar = {
        "smoke": Preset(
            SMOKE | {"conditions": ("replay",), "horizons": (2,), "anchor_tasks": (1,), "sensitivity": False},
            "15 s, nearly all compilation",
        ),
        "quick": Preset(
            SMALL_BERT | {"seeds": 2, "conditions": ("replay", "distillation")}, "3 min, with an 18 MB BERT"
        ),
        "paper": Preset({}, "about 10 h, by estimate"),
    }
    sample_sizes = ("seeds", "conditions", "whole_policies", "sensitivity")
    swept: ClassVar = dict.fromkeys(("fiber.until", "replay.until"), "Its cells switch these off")

    def validate(self) -> None:
        super().validate()
        self.require_choices("conditions", "horizons", "anchor_tasks", "encoder_rates", "head_rates")

    def anchors(self, condition: str, learner: Continual) -> dict[str, Anchor]:
        steps, ends = learner.consultations, [0, *learner.schedule.ends]
        if condition == "distillation":
            counts = range(1, self.distillation_anchors + 1)
            return {f"commit {nth}": Anchor(steps[0], steps[-1], nth) for nth in counts}
        if condition == "second-backbone":
            return {"commit 1": Anchor(steps[0], max(steps[0], learner.steps - 1 - max(self.horizons)))}
        fixed, native = {}, {}
        for task in self.anchor_tasks:
            within = [step for step in steps if task + 1 < len(ends) and ends[task] <= step < ends[task + 1]]
            if not within:
                raise ConfigError(
                    f"anchor_tasks holds {task}, but no consultation falls in that task. Counted from 0, the "
                    f"tasks end after {ends[1:]} updates, and the first consultation is at step {steps[0]}."
                )
            fixed[f"step {within[0]}"] = Anchor(within[0], within[0])
            native[f"task {task}"] = Anchor(within[0], within[-1])
        return {"replay": fixed | native, "sgdw": native, "sgdw-matched": fixed}[condition]

    def run(self, workspace: Workspace) -> xr.Dataset:
        base, parts = self.learner(self.backbone), []
        changes: dict[str, dict[str, Any]] = {
            "distillation": {"distillation": Distillation(), "replay.batch_size": 0},
            "retention": {"replay.retention": self.retention},
        }
        anchors = {name: self.anchors(name, base) for name in self.conditions if name != "retention"}
        if {"sgdw", "sgdw-matched"} & {*self.conditions}:
            grid = self.encoder_rates, self.head_rates
            table = coupling.calibrate(base, CALIBRATION_SEED, *grid, workspace=workspace)
            for name, by in (("sgdw", "cross_entropy"), ("sgdw-matched", "mismatch")):
                rates = coupling.matched_rates(table, self.accuracy_floor, by)
                changes[name] = {"optimizer": "sgdw", **rates}
                chosen = table.sel(rates).reset_coords().expand_dims(calibrated=[name])
                parts.append(_prefixed("sgdw", chosen))

        for name in self.conditions:
            learner = self.learner(self.second_backbone) if name == "second-backbone" else base
            path = Trajectory(
                override(learner, changes.get(name, {})), self.seeds, name=name, workspace=workspace
            )
            if name == "retention":
                parts.append(_prefixed("nested", coupling.telescope(path)))
            else:
                parts.append(self._contrasts(path, anchors[name]))
            if self.whole_policies and name in ("replay", "distillation"):
                parts.append(self._whole_policy(path))
            profile = coupling.consultations(path.at(path.updates))
            parts.append(profile.expand_dims(condition=[name]))
        results = xr.merge(parts, join="outer", compat="no_conflicts")
        sites = [f"{name}: {anchor}" for name in anchors for anchor in anchors[name]]
        order = {"site": sites, "condition": list(self.conditions), "label": list(base.tasks.names)}
        return results.reindex({dim: labels for dim, labels in order.items() if dim in results.dims})

    def _contrasts(self, path: Trajectory, anchors: dict[str, Anchor]) -> xr.Dataset:
        probe = _probe(self.horizons[0] * self.sensitivity) if path.name == "replay" else None
        cells = coupling.four_cells(path, anchors, self.horizons, probe)
        return cells.rename(anchor="site").assign_coords(site=[f"{path.name}: {name}" for name in anchors])

    def _whole_policy(self, path: Trajectory) -> xr.Dataset:
        without = override(path.learner, {"fiber.until": 0})
        budget: dict[str, Any] = {"steps": without.steps, "evaluations": 1}
        runs = (
            path.workspace.train(f"{path.name}-no-fiber", without, self.seeds, **budget),
            path.at(without.steps),
        )
        finals = xr.concat(map(coupling.by_label, runs), xr.DataArray(["no-fiber", "fiber"], dims="policy"))
        tasks = xr.DataArray(
            [index // self.classes_per_task for index in range(finals.sizes["label"])], dims="label"
        )
        return _prefixed("whole", finals).expand_dims(condition=[path.name]).assign(task=tasks)

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        return fiber_coupling_claims.claims(results)

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        return fiber_coupling_report.tables(results)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        return fiber_coupling_report.figures(results)


def _prefixed(prefix: str, part: xr.Dataset) -> xr.Dataset:
    return part.rename({name: f"{prefix}_{name}" for name in part})


@functools.cache
def _probe(horizon: int) -> Any:
    def probe(learner: Continual, state: ContinualState, _: Any) -> dict[str, Any]:
        found = gradient_change(learner, state)
        if horizon:
            found["first_order_off"], found["first_order_on"] = jax.lax.map(
                lambda until: first_order_value(override(learner, {"replay.until": until}), state, horizon),
                jnp.array([0, NEVER]),
            )
        return found

    return probe
