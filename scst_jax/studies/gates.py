"""A source's registered pass criteria, applied as it registered them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from scst_jax.reports import Table, number

from .claims import Claim, above


class Gate(NamedTuple):
    """A criterion on a value. Give one of its two bounds."""

    id: str
    description: str
    reported: float | None
    measured: float
    most: float = math.inf
    least: float = -math.inf
    source_passed: bool = True
    """Only a gate with an upper bound may say False."""

    def claim(self, source: str) -> Claim:
        """A gate that failed in the source is borne out by failing here too."""
        what, accepts = self.description, (self.least, self.most)
        if not self.source_passed:
            what += " (the source fails this gate)"
            accepts = above(self.most)
        return Claim(self.id, source, what, self.reported, self.measured, accepts)


def gates_table(source: str, gates: Iterable[Gate]) -> Table:
    rows = [
        [
            gate.id,
            f"≤ {number(gate.most)}" if gate.most < math.inf else f"≥ {number(gate.least)}",
            number(gate.reported),
            "pass" if gate.source_passed else "fail",
            number(gate.measured),
            "pass" if gate.least <= gate.measured <= gate.most else "fail",
        ]
        for gate in gates
    ]
    return Table(f"The gates of {source}", ["gate", "bound", "paper", "verdict", "here", "verdict"], rows)
