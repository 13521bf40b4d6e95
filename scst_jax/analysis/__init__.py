"""Analyses of activity from any source: networks, or recordings of real neurons.

Activity is an array of shape (episodes, time, units), a list of (time, units) episodes of any lengths, or one
continuous (time, units) recording. These options mean the same wherever they appear:

- `mask`: True where data counts, for each episode or each step. What it hides may hold anything, even NaN.
- `covariates`: variables to regress out, for each episode or each step, with an optional last axis.
- `drop_missing`: leave out and count what is NaN, where otherwise it is an error.
"""

from .action_space import PartnerRepresentation, neural_action_space, partner_representation
from .decoding import Decoding, decode
from .degeneracy import degenerate_episodes, stuck_steps
from .recordings import Usage
from .residuals import time_locked_residuals
from .shared_dimensions import SharedDimensions, plsc
from .similarity import cka
from .subspaces import Subspace, control_subspace, remove_subspace, shared_subspace, variance_removed

__all__ = [
    "Decoding",
    "PartnerRepresentation",
    "SharedDimensions",
    "Subspace",
    "Usage",
    "cka",
    "control_subspace",
    "decode",
    "degenerate_episodes",
    "neural_action_space",
    "partner_representation",
    "plsc",
    "remove_subspace",
    "shared_subspace",
    "stuck_steps",
    "time_locked_residuals",
    "variance_removed",
]
