"""Whether a write's signal is worth spending replay on: sections 6 and 7, and appendices D and E."""

import itertools
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from scst_jax import coupling
from scst_jax.agents.continual import ALLOCATIONS, Continual, ContinualState
from scst_jax.coupling.readouts import measured
from scst_jax.coupling.trajectories import carry_on
from scst_jax.envs.config import ConfigError, Natural, unknown
from scst_jax.reports import Picture, Table
from scst_jax.runner.workspace import Workspace
from scst_jax.theory import fiber

from . import fiber_allocation_report
from .base import Preset
from .claims import Claim
from .fiber_protocol import SMALL_BERT, SMOKE, FiberStudy

CONTROLS = ("random", "permuted", "shadow")
"""The arms between which head distances and output segments are measured."""


class FiberAllocationStudy(FiberStudy):
    arms: tuple[str, ...] = tuple(ALLOCATIONS)
    suffix: Natural = 96
    """Results are read at each later task's end, and this many updates before the last."""

    name = "fiber-allocation"
    title = "Redirecting replay after a Fiber write"
    about = (
        "A committed write reveals which old classes had thin margins. The guided policy then swaps one "
        "replayed example a step in their favour, at the same workload. Controls reverse, shuffle or ignore "
        "that signal, discard the write, or withdraw replay. All arms of a root share every random draw."
    )
    presets: ClassVar = {
        "smoke": Preset(
            SMOKE | {"arms": ("standard", "guided", "random", "permuted"), "suffix": 0},
            "15 s, nearly all compilation",
        ),
        "quick": Preset(SMALL_BERT | {"seeds": 2}, "2 min, with an 18 MB BERT"),
        "paper": Preset({}, "about 9 h, by estimate"),
    }
    sample_sizes = ("seeds", "arms")
    swept: ClassVar = {path: "Choose among `arms`" for changes in ALLOCATIONS.values() for path in changes}

    def validate(self) -> None:
        super().validate()
        self.require_choices("arms")
        for name in self.arms:
            if name not in ALLOCATIONS:
                raise unknown("arm", name, ALLOCATIONS)
        if "standard" not in self.arms:
            raise ConfigError(f"arms is {self.arms}, but must hold 'standard', with which all are compared.")

    def run(self, workspace: Workspace) -> xr.Dataset:
        learner = self.learner(self.backbone)
        shared = learner.consultations[0]  # No arm differs before the first consultation.
        stops = sorted(
            stop for stop in {*learner.schedule.ends, learner.steps - self.suffix} if stop > shared
        )
        parent = workspace.train("shared", learner, self.seeds, steps=shared, evaluations=1)
        arms = {name: ALLOCATIONS[name] for name in self.arms}
        run = workspace.fork("arms", parent, arms, steps=stops[0] - shared, evaluations=1)

        pairs = list(itertools.combinations([name for name in CONTROLS if name in self.arms], 2))
        names, curves = [" / ".join(pair) for pair in pairs], []
        for stop in stops:
            run = carry_on(workspace, "arms", run, stop)
            found = measured(run, _measure)
            curve = found[["correct", "cross_entropy"]]
            if pairs:
                heads = [
                    found["head"].sel(arm=list(arms)).drop_vars("arm") for arms in zip(*pairs, strict=True)
                ]
                distance = ((heads[0] - heads[1]) ** 2).sum(("head_dim0", "head_dim1"), skipna=False) ** 0.5
                curve["head_distance"] = distance.rename(arm="pair").assign_coords(pair=names)
            curves.append(curve.expand_dims(updates=[stop]))

        results = xr.concat(curves, "updates").merge(found[["replay_events", "replay_examples", "swaps"]])
        results = results.merge(coupling.consultations(run))
        if learner.tasks.test is not None:
            test = coupling.scores(coupling.by_label(run, "test"))
            results = results.assign(
                test_correct=test["correct"], test_cross_entropy=-test["negative_cross_entropy"]
            )
        if pairs:
            results = results.merge(_segments(found["logits"], learner, pairs).assign_coords(pair=names))
        return results

    def claims(self, results: xr.Dataset) -> Iterable[Claim]:
        return fiber_allocation_report.claims(results)

    def tables(self, results: xr.Dataset) -> Iterable[Table]:
        return fiber_allocation_report.tables(results)

    def figures(self, results: xr.Dataset) -> Iterable[Picture]:
        return fiber_allocation_report.figures(results)


def _measure(learner: Continual, state: ContinualState, _: Any) -> dict[str, Any]:
    panel = learner.panel(state)
    return panel.summary() | state.workload._asdict() | {"head": state.params["head"], "logits": panel.logits}


def _segments(logits: xr.DataArray, learner: Continual, pairs: list[tuple[str, str]]) -> xr.Dataset:
    """Certificates for mixtures of the controls' final validation logits, two at a time and all together."""
    labels, controls = learner.tasks.validation.labels, list(dict.fromkeys(itertools.chain(*pairs)))
    segments = np.full((2, logits.sizes["seed"], len(pairs)), np.nan)
    hulls = np.full((2, logits.sizes["seed"]), np.nan)
    for index, root in enumerate(logits.sel(arm=controls).transpose("seed", "arm", ...)):
        if np.isfinite(root).all():
            found = [fiber.certify_segment(root.loc[a].values, root.loc[b].values, labels) for a, b in pairs]
            segments[:, index] = [each.hull.guaranteed for each in found], [each.minimum for each in found]
            hull = fiber.certify_hull(list(root.values), labels)
            hulls[:, index] = hull.guaranteed, hull.loss_bound
    return xr.Dataset(
        {
            "segment_guaranteed": (("seed", "pair"), segments[0]),
            "segment_minimum": (("seed", "pair"), segments[1]),
            "hull_guaranteed": ("seed", hulls[0]),
            "hull_loss_bound": ("seed", hulls[1]),
        }
    )
