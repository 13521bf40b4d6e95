"""Every benchmark case, by name."""

from . import (
    chaser_cases,
    command_cases,
    dmc_cases,
    doorkey_cases,
    fiber_cases,
    fine_tuning_cases,
    off_policy_cases,
    plsc_cases,
    ppo_cases,
    scaling_cases,
    solver_cases,
    study_cases,
)

CASES = (
    ppo_cases.CASES
    | doorkey_cases.CASES
    | dmc_cases.CASES
    | off_policy_cases.CASES
    | fiber_cases.CASES
    | fine_tuning_cases.CASES
    | chaser_cases.CASES
    | plsc_cases.CASES
    | solver_cases.CASES
    | study_cases.CASES
    | scaling_cases.CASES
    | command_cases.CASES
)
