"""Fiber writes: certified repairs of a linear head that leave chosen logits alone. See docs/fiber.md.

Sections are numbered as in the paper on intrinsic-extrinsic coupling.
"""

from .certificates import Certificate, Reason, verify
from .frames import TOLERANCE, Frame, make_frame
from .native import NativeCheck, check_native, confirm
from .proposals import Proposal, propose
from .segments import Hull, Segment, certify_hull, certify_segment
from .writes import Outcome, Write, write

__all__ = [
    "TOLERANCE",
    "Certificate",
    "Frame",
    "Hull",
    "NativeCheck",
    "Outcome",
    "Proposal",
    "Reason",
    "Segment",
    "Write",
    "certify_hull",
    "certify_segment",
    "check_native",
    "confirm",
    "make_frame",
    "propose",
    "verify",
    "write",
]
