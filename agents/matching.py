"""The high-dimensional matching task's networks, its PPO recipe and its measurements (Appendix O)."""

import math
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from scst_jax.envs import Matching
from scst_jax.envs.config import Count
from scst_jax.envs.features import E, S
from scst_jax.envs.spaces import Space

from .distributions import Categorical, Gaussian, RouteThenControl
from .episodes import episode_returns
from .layers import MLP, Dense, RankProjector, tanh
from .policies import Free, critic
from .ppo import PPO
from .ppo_data import PPOState
from .routing import (
    LOG_STD_LIMITS,
    BranchPolicy,
    before_floor,
    branch_returns,
    probe_branch,
    route_probability,
)
from .two_step import two_step_ppo

Controller = Literal["linear", "mlp"]


class MatchingPolicy(BranchPolicy):
    """An `encoder`, a fixed `projector`, a `control` layer after any `trunk`, and a separate `critic`.

    The root has free parameters: two `route` logits and a `root_value`.
    """

    rank: Count = 8
    width: Count = 128
    controller: Controller = "linear"

    def forward(self, *inputs: PyTree, space: Space) -> tuple[RouteThenControl, Array]:
        senses, context, routing = (inputs[0][name] for name in ("senses", "context", "routing"))
        size = space.controls  # type: ignore[union-attr]
        code = Dense(self.width, tanh, math.sqrt(2), name="encoder")(senses)
        seen: Any = RankProjector(self.rank, rescale=True, factored=True, name="projector")(code), context
        if self.controller == "mlp":
            seen = (MLP((64, 64), nn.relu, name="trunk")(*seen),)
        log_std = Free(size, self.initial_log_std, LOG_STD_LIMITS, name="log_std")()
        control = Gaussian(Dense(size, gain=0.01, name="control")(*seen), log_std)
        route = Categorical(jnp.broadcast_to(Free(2, self.initial_logits, name="route")(), context.shape))
        value = critic(jnp.hstack([senses, context]), (64, 64))
        value = jnp.where(routing[:, None], Free(1, 0.0, name="root_value")(), value)
        return RouteThenControl(route, control, routing), value


def matching_ppo(
    features: int = 16, rank: int = 8, controller: Controller = "linear", initial_advance: float = 0.1
) -> PPO:
    """The paper's learner. It trains for 2,000 updates: 16,384,000 steps.

    `initial_advance` is p0, the first probability of E, floor included. Where the paper is silent, this
    follows its two-step recipe, whose loss sums over both steps. Ours averages, so its cap of 0.5 is halved.
    """
    return two_step_ppo().replace(
        env=Matching(features),
        network=MatchingPolicy(rank, initial_route=before_floor(initial_advance), controller=controller),
        num_envs=4_096,
        entropy_coef=0.0,
        max_grad_norm=0.25,
        eval_episodes=4_096,
        eval_actions="sample",
    )


def measure_matching(
    ppo: PPO, state: PPOState, key: PRNGKeyArray, episodes: int = 32_768, probes: int = 8_192
) -> dict[str, Float[Array, ""]]:
    """Appendix O's measurements of one agent.

    `sampled_return` samples the control. The rest use its mean: `mean_return`, each forced branch's error,
    the `gap` of E over S on paired episodes, and each branch's partner response and own gain.
    """
    env: Any = ppo.env
    episode_key, probe_key = jax.random.split(key)
    deployed, on_s, on_e = branch_returns(ppo, state, jnp.stack([episode_key] * 3), episodes, "mean")
    probed = jax.lax.map(
        lambda branch: probe_branch(
            ppo, state, probe_key, branch, probes, lambda posed: (posed[0], env.observe(*posed))
        ),
        jnp.array([S, E]),
    )
    return {
        "route_probability": route_probability(ppo, state, key),
        "sampled_return": episode_returns(ppo, state, episode_key, episodes)[0].mean(),
        "mean_return": deployed,
        "error_s": -on_s,
        "error_e": env.bonus - on_e,
        "gap": on_e - on_s,
    } | {
        f"{name}_{letter}": probed[name][branch]
        for name in ("partner_response", "own_gain")
        for letter, branch in (("s", S), ("e", E))
    }
