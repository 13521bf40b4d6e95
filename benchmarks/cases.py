"""Every benchmark case, by name."""

from . import ppo_cases, solver_cases, study_cases

CASES = ppo_cases.CASES | solver_cases.CASES | study_cases.CASES
