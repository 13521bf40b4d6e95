"""Fiber writes: certified repairs of a linear head that leave chosen logits alone. See docs/fiber.md.

Sections are numbered as in the paper on intrinsic-extrinsic coupling.
"""

from .audits import Audit, audit, audit_certificate
from .certificates import Certificate, Reason, verify
from .frames import TOLERANCE, Frame, Proposal, make_frame
from .geometry import RepairSet, repair_set
from .native import NativeCheck, check_native, confirm
from .proposals import propose
from .ranks import ExactRank, exact_rank
from .segments import Hull, Segment, certify_hull, certify_segment
from .self_tests import self_test
from .writes import Outcome, Write, transact, write

__all__ = [
    "TOLERANCE",
    "Audit",
    "Certificate",
    "ExactRank",
    "Frame",
    "Hull",
    "NativeCheck",
    "Outcome",
    "Proposal",
    "Reason",
    "RepairSet",
    "Segment",
    "Write",
    "audit",
    "audit_certificate",
    "certify_hull",
    "certify_segment",
    "check_native",
    "confirm",
    "exact_rank",
    "make_frame",
    "propose",
    "repair_set",
    "self_test",
    "transact",
    "verify",
    "write",
]
