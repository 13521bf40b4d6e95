"""Every benchmark case, by name."""

from . import ppo_cases

CASES = {**ppo_cases.CASES}
