"""Studies by name. Each is imported when it is asked for."""

import pkgutil

from scst_jax.envs.config import unknown

from .base import Study

STUDIES = {
    "two-step": "two_step:TwoStepStudy",
    "finite-sample": "finite_sample:FiniteSampleStudy",
    "closed-loop": "closed_loop:ClosedLoopStudy",
    "bridge": "bridge:BridgeStudy",
    "phase-diagram": "phase_diagram:PhaseDiagramStudy",
    "matching": "matching:MatchingStudy",
    "dimensions": "dimensions:DimensionsStudy",
    "controller-probes": "controller_probes:ControllerProbesStudy",
    "sequential": "sequential:SequentialStudy",
    "high-dimensional": "high_dimensional:HighDimensionalStudy",
    "doorkey": "doorkey:DoorKeyStudy",
    "chaser": "chaser:ChaserStudy",
    "fiber-coupling": "fiber_coupling:FiberCouplingStudy",
    "fiber-allocation": "fiber_allocation:FiberAllocationStudy",
    "control": "control:ControlStudy",
    "crafter": "crafter:CrafterStudy",
}


def find(name: str) -> type[Study]:
    """The class of a study in `STUDIES`. Its `preset(name)` gives a protocol."""
    if name not in STUDIES:
        raise unknown("study", name, STUDIES)
    study: type[Study] = pkgutil.resolve_name(f"{__package__}.{STUDIES[name]}")
    return study
