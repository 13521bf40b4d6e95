"""The tied-code studies' cases."""

from .harness import Case

CASES: dict[str, Case] = {}
