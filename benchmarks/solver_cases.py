"""The theory solvers' cases."""

from .harness import Case

CASES: dict[str, Case] = {}
