"""The two training recipes of the chaser-explorer task."""

import math
from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import PyTree

from scst_jax.envs.chaser import Chaser
from scst_jax.envs.config import Count, NonNegative, require, unknown

from .interventions import Batch, Intervention, Losses
from .pair import PairPPO
from .parameters import leaves_by_path
from .ppo_losses import SquaredError, Standardize
from .sequence_policies import FrameStackPolicy, RNNPolicy, SequencePolicy, SSMPolicy, TransformerPolicy

ARCHITECTURES: dict[str, type[SequencePolicy]] = {
    "rnn": RNNPolicy,
    "mlp": FrameStackPolicy,
    "ssm": SSMPolicy,
    "transformer": TransformerPolicy,
}
Recipe = Literal["report", "fast"]
REPORT: dict[str, Any] = {
    "num_envs": 40,
    "rollout_steps": 100,
    "sequence_length": 100,
    "epochs": 4,
    "minibatches": 1,
    "learning_rate": 3e-4,
    "adam_eps": 1e-8,
    "max_grad_norm": 1.0,
    "value_coef": 0.25,  # Nominally 0.5, but the report's code averages this term over the two agents.
    "entropy_coef": 0.01,
    "value_loss": SquaredError(cap=10.0),
    "advantages": Standardize("rollout", ddof=0),
    "eval_episodes": 100,
}
# Its source has a KL penalty too. That has no gradient at the one step of an update, where the policy is
# still the one that acted.
FAST = REPORT | {
    "epochs": 1,
    "learning_rate": 1e-3,
    "max_grad_norm": None,
    "gae_lambda": 1.0,
    "clip": 0.3,
    "value_coef": 1.0,
    "entropy_coef": 0.0,
}
HEAD_DEPTH = 64
"""A narrower Transformer has fewer heads of this size, since thin ones are slow."""
CPU_SLICES = {"mlp": 10, "ssm": 10, "transformer": 5}
"""The RNN's loop over time is faster with the whole batch."""


class WeightNorm(Intervention):
    """Penalise one parameter's Frobenius norm, not squared. It is reported as `weight_norm_loss`."""

    coefficient: NonNegative = 0.3
    parameter: str = "recurrent/kernel"

    def losses(self, losses: Losses, batch: Batch, slot: PyTree) -> Losses:
        leaves = leaves_by_path(batch.params)
        if self.parameter not in leaves:
            raise unknown("parameter", self.parameter, leaves)
        squared = jnp.sum(leaves[self.parameter] ** 2)
        norm = jnp.sqrt(jnp.maximum(squared, jnp.finfo(squared.dtype).tiny))  # Its slope is infinite at zero.
        return losses | {"weight_norm": losses.get("weight_norm", 0) + self.coefficient * norm}


def chaser_ppo(
    architecture: str = "rnn", recipe: Recipe = "report", width: int = 256, matched: bool = False
) -> PairPPO:
    """A pair in the social task. Only the RNN has the penalty on its recurrent weights.

    Args:
        architecture: "rnn", "mlp" (over eight frames), "ssm" or "transformer".
        recipe: The report's, or the fast one that its author found later. That one has the paper's starts,
            and gives the RNN the paper's initial weights and windows of 20 steps.
        width: Of every layer.
        matched: Choose the width that gives nearly as many parameters as an RNN of `width` has.
    """
    if architecture not in ARCHITECTURES:
        raise unknown("architecture", architecture, ARCHITECTURES)
    require("recipe", recipe, Recipe)
    require("width", width, Count)
    fast = recipe == "fast"
    env, network = Chaser(start_side=9 if fast else 10, sparse=True), ARCHITECTURES[architecture](width)
    if isinstance(network, TransformerPolicy):
        network = network.replace(heads=math.gcd(width, max(1, width // HEAD_DEPTH)))
    if matched:
        network = network.matched(RNNPolicy(width).parameters(env), env)
    pair = PairPPO(env, network, cpu_slice=CPU_SLICES.get(architecture), **(FAST if fast else REPORT))
    if architecture != "rnn":
        return pair
    changes = {"sequence_length": 20, "network.initialization": "uniform"} if fast else {}
    return pair.replace(interventions=[WeightNorm()], **changes)
