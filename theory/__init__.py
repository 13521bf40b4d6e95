"""Superposition traps as differentiable solvers: pair laws, optimal codes, basins, flows and a trap check.

Results are numbered as in the paper on self-confirming superposition traps; docs/theory.md maps them.
"""

from .blocks import block_encoder, block_losses
from .bounds import lower_bound
from .closed_forms import (
    PHASE_BOUNDARIES,
    Frame,
    adapted_return,
    matching_loss,
    order_parameter,
    three_feature_frame,
    weighted_frame,
)
from .codes import Fit, fit_code, fitting_weights, optimal_return
from .constructions import (
    Construction,
    codimension_one_lift,
    construct_trap,
    equal_frequency_partition,
    four_in_three,
    matching_complement,
    odd_cycle,
    partition_task,
    three_feature_task,
    trap_exists,
    unequal_frequency_partition,
)
from .dimensions import DimensionBounds, dimension_bounds
from .laws import check_laws, estimate_frequencies, estimate_laws, pair_law, uniform_law, with_full_support
from .losses import (
    Decomposition,
    action_losses,
    bayes_control,
    decompose,
    interference,
    optimal_controller,
    overlaps,
    unit_columns,
)
from .separators import (
    Equilibria,
    critical_entropy,
    critical_overlap_penalty,
    critical_replay_fraction,
    equilibria,
    escape_margin,
    separator,
    trapped_fraction,
)
from .untied import UntiedOptimum, untied_optimum, untied_order_parameter

__all__ = [
    "PHASE_BOUNDARIES",
    "Construction",
    "Decomposition",
    "DimensionBounds",
    "Equilibria",
    "Fit",
    "Frame",
    "UntiedOptimum",
    "action_losses",
    "adapted_return",
    "bayes_control",
    "block_encoder",
    "block_losses",
    "check_laws",
    "codimension_one_lift",
    "construct_trap",
    "critical_entropy",
    "critical_overlap_penalty",
    "critical_replay_fraction",
    "decompose",
    "dimension_bounds",
    "equal_frequency_partition",
    "equilibria",
    "escape_margin",
    "estimate_frequencies",
    "estimate_laws",
    "fit_code",
    "fitting_weights",
    "four_in_three",
    "interference",
    "lower_bound",
    "matching_complement",
    "matching_loss",
    "odd_cycle",
    "optimal_controller",
    "optimal_return",
    "order_parameter",
    "overlaps",
    "pair_law",
    "partition_task",
    "separator",
    "three_feature_frame",
    "three_feature_task",
    "trap_exists",
    "trapped_fraction",
    "unequal_frequency_partition",
    "uniform_law",
    "unit_columns",
    "untied_optimum",
    "untied_order_parameter",
    "weighted_frame",
    "with_full_support",
]
