"""The sources' experiments: each a protocol, its claims and its figures."""

from scst_jax.runner.workspace import Workspace

from .base import Preset, Study
from .claims import Claim
from .registry import STUDIES, find
from .running import Findings, report_study, resume_study, run

__all__ = [
    "STUDIES",
    "Claim",
    "Findings",
    "Preset",
    "Study",
    "Workspace",
    "find",
    "report_study",
    "resume_study",
    "run",
]
