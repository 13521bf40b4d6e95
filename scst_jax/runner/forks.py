"""Matched continuations of one parent."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from scst_jax.agents.interventions import Intervention
from scst_jax.agents.learner import Learner
from scst_jax.agents.parameters import signature
from scst_jax.envs.config import ConfigError, override

from . import hosts
from .blocks import Block, Group, Task, make_groups, map_blocks
from .checkpoints import History, Snapshot
from .descriptions import describe
from .directory import PathLike
from .execution import Execution
from .layout import Arrays, Layout, pack
from .loop import Measure
from .plan import Grid, Label, Plan, Variant, checked, evaluation_steps, read_measures
from .run import Run
from .store import Store
from .training import EVALUATIONS, launch


class Arm(NamedTuple):
    name: str
    changes: dict[str, Any]
    interventions: tuple[Intervention, ...]
    edit: Callable[[Any], Any] | None

    @classmethod
    def read(cls, name: Any, given: Any) -> "Arm":
        if isinstance(given, Intervention | list | tuple):
            given = {"interventions": given}
        elif callable(given):
            given = {"state": given}
        if not isinstance(given, Mapping):
            raise ConfigError(
                f"Arm {name!r} is {given!r}, but must be a dict of changes; {{}} changes nothing."
            )
        changes = dict(given)
        attached, edit = changes.pop("interventions", ()), changes.pop("state", None)
        attached = tuple(attached) if isinstance(attached, list | tuple) else (attached,)
        if not all(isinstance(each, Intervention) for each in attached):
            raise ConfigError(
                f"Arm {name!r} has the interventions {attached!r}, but each must be an Intervention."
            )
        if edit is not None and not callable(edit):
            raise ConfigError(f"Arm {name!r} has the state {edit!r}, but it must be a function of the state.")
        return cls(str(name), changes, attached, edit)

    def learner(self, parent: Any, update: int) -> Learner:
        """The parent's learner, changed at this update."""
        learner = override(parent, self.changes)
        inherited = getattr(learner, "interventions", ())
        if learner.steps_per_update != parent.steps_per_update:
            inherited = [each.counted_from(update, parent.steps_per_update) for each in inherited]
        attached = [each.replace(attached_at=update) for each in self.interventions]
        return checked(
            learner.replace(interventions=[*inherited, *attached]) if inherited or attached else learner
        )


def fork(
    parent: Run,
    arms: Mapping[str, Any],
    *,
    steps: int,
    out: PathLike | None = None,
    evaluations: int = EVALUATIONS,
    metrics: Mapping[str, Measure] | None = None,
    **execution: Any,
) -> Run:
    """Continue every seed of `parent` once for each arm, with common random numbers.

    Args:
        parent: A finished run, or a selection of one. It is left unchanged.
        arms: Changes by arm name. In each dict, a dotted path sets a field of the learner, `"interventions"`
            attaches some beside the parent's, and `"state"` is a function applied to one seed's state.
        steps: Further agent decisions for each seed.
        out: A new folder. The fork stores its own starting states, so it resumes without its parent.
        evaluations: As for `train`.
        metrics: As for `train`. The default is the parent's.
        **execution: The fields of `Execution`.

    Returns:
        A run whose first dimension is `arm`, and whose steps go on from the parent's. A parent's own `arm`
        dimension becomes `parent_arm`, and so does a swept field that an arm sets: `parent_FIELD`.
    """
    options = Execution.of(execution)
    if not isinstance(parent, Run):
        raise ConfigError(f"The parent is {parent!r}, but must be a Run. Open a folder with scst.load.")
    if not parent.finished:
        raise ConfigError(
            "The parent has not finished. Complete it with scst.resume, or select finished seeds."
        )
    if not isinstance(arms, Mapping) or not arms:
        raise ConfigError(f"arms is {arms!r}, but must map at least one name to its changes.")
    branches = [Arm.read(name, given) for name, given in arms.items()]
    origin, sources, coords = parent.plan, parent.lanes, parent.coords
    seeds = coords.pop("seed", [origin.seed(sources[0])])
    axes: dict[str, list[Label]] = {"arm": [arm.name for arm in branches]}
    taken = {"arm"}.union(*(arm.changes for arm in branches))
    axes |= {
        f"parent_{name}" if name.replace("parent_", "") in taken else name: each
        for name, each in coords.items()
    }

    variants = []
    for arm in branches:
        for lane in sources[:: len(seeds)]:
            update, old = int(origin.marks(lane)[-1]), origin.variant(lane)
            variant = Variant(arm.learner(old.learner, update), update)
            adopted = jax.eval_shape(
                _adopted(arm.edit), variant.strong, old.layout.state, np.int32(update), old.strong
            )
            advice = "Convert it with a 'state' function"
            variant.layout.require(
                signature(adopted), f"The parent's state does not fit arm {arm.name!r}. {advice}"
            )
            variants.append(variant)
    first = origin.grid.steps[-1]
    grid = Grid(
        axes, seeds, evaluation_steps([each.learner for each in variants], steps, evaluations, first), first
    )
    plan = Plan(grid, tuple(variants), origin.measures if metrics is None else read_measures(metrics))
    read = parent.arrays()

    failed_steps = parent.status["failed_step"].values.ravel().tolist()

    def source(lane: int) -> int:
        return sources[lane % len(sources)]

    def task(lane: int) -> tuple[Layout, Any, Any]:
        old = origin.variant(source(lane))
        return old.layout, branches[lane // len(sources)].edit, old.structure

    def start(lane: int) -> tuple[Any, Learner]:
        return np.int32(plan.variant(lane).first_update), origin.variant(source(lane)).strong

    def inherit(store: Store) -> None:
        def tasks(group: Group) -> dict[str, Task]:
            static = task(group.lanes[0])
            return {"adopt": Task(_adopt, static, (static[0].packed, *start(group.lanes[0])))}

        def job(block: Block) -> list[None]:
            own = block.stack([(read(source(lane)), *start(lane)) for lane in block.lanes])
            for lane, arrays in zip(block.lanes, block.unstack(block("adopt", own)), strict=True):
                history = History(plan.variant(lane).first_update, first, failed_steps[lane % len(sources)])
                store.put(lane, Snapshot(history, arrays))
            return [None] * len(block.lanes)

        map_blocks(make_groups(plan, hosts.share(grid.lanes), task), tasks, job, options)

    record = {
        "path": parent.path and str(parent.path),
        "step": first,
        "selection": {str(name): labels.values.tolist() for name, labels in parent.status.coords.items()},
        "arms": {
            arm.name: describe(arm.changes | {"interventions": arm.interventions, "state": arm.edit})
            for arm in branches
        },
        "parent": parent.config["parent"],
    }
    return launch(plan, parent.config["learner"], out, options, record, inherit)


def _adopted(edit: Callable[[Any], Any] | None) -> Callable[..., Any]:
    return lambda learner, state, *origin: learner.adopt(state if edit is None else edit(state), *origin)


def _adopt(
    learner: Learner, _: Any, own: tuple[Any, ...], __: Any, layout: Layout, edit: Any, ___: Any
) -> Arrays:
    arrays, update, parent = own
    return pack(_adopted(edit)(learner, layout.unpack(arrays), update, parent))
