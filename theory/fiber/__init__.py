"""Fiber writes: certified repairs of a linear head that leave chosen logits alone. See docs/fiber.md.

Sections are numbered as in the paper on intrinsic-extrinsic coupling.
"""

from .certificates import Certificate, Reason, verify
from .frames import Frame, make_frame
from .proposals import Proposal, propose
from .writes import Outcome, Write, write

__all__ = [
    "Certificate",
    "Frame",
    "Outcome",
    "Proposal",
    "Reason",
    "Write",
    "make_frame",
    "propose",
    "verify",
    "write",
]
