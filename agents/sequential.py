"""The sequential task's network, its PPO recipe and its measurements (Appendix M)."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from scst_jax.envs import Env, Sequential
from scst_jax.envs.config import ConfigError
from scst_jax.envs.features import E
from scst_jax.envs.sequential import BUDGET, STAGES
from scst_jax.envs.spaces import Space

from .distributions import Categorical, Gaussian, RouteThenControl
from .episodes import begin, play
from .interventions import VisitationFloor
from .layers import MLP, Dense, Head, Heads, RankProjector, tanh
from .policies import Free, critic
from .ppo import PPO
from .ppo_data import PPOState
from .ppo_losses import Standardize
from .routing import (
    FLOOR,
    LOG_STD_LIMITS,
    RoutingPolicy,
    before_floor,
    branch_returns,
    probe_branch,
    route_probability,
)


class SequentialPolicy(RoutingPolicy):
    """An `encoder`, a fixed `projector`, a `trunk` with both action `heads`, and a separate `critic`."""

    separate_critic = True

    def validate_for(self, env: Env) -> None:
        if not isinstance(env, Sequential):
            raise ConfigError(f"SequentialPolicy serves the sequential task alone, not {type(env).__name__}.")

    def forward(self, *inputs: PyTree, space: Space) -> tuple[RouteThenControl, Array]:
        senses, context, routing = (inputs[0][name] for name in ("senses", "context", "routing"))
        code = jnp.where(routing[:, None], 0, Dense(self.width, tanh, math.sqrt(2), name="encoder")(senses))
        projected = RankProjector(self.rank, rescale=True, factored=True, name="projector")(code)
        trunk = MLP((64, 64), name="trunk")(projected, context)
        y = Heads(name="heads")(trunk, Head("route", 2, 0.0, self.initial_logits), Head("control", 3, 0.01))
        control = Gaussian(y["control"], Free(3, self.initial_log_std, LOG_STD_LIMITS, name="log_std")())
        value = critic(jnp.hstack([senses, context]), (64, 64))
        return RouteThenControl(Categorical(y["route"]), control, routing), value


def sequential_ppo(rank: int = 2, initial_advance: float = 0.1) -> PPO:
    """The paper's learner. `initial_advance` is p0, the first probability of E, floor included."""
    return PPO(
        Sequential(),
        SequentialPolicy(rank, initial_route=before_floor(initial_advance)),
        num_envs=128,
        rollout_steps=128,
        minibatches=16,
        learning_rate=3e-4,
        value_coef=0.25,
        entropy_coef=0.001,
        advantages=Standardize("rollout"),
        interventions=(VisitationFloor(FLOOR),),
        eval_episodes=2_048,
    )


def measure_sequential(
    ppo: PPO, state: PPOState, key: PRNGKeyArray, episodes: int = 2_048, probes: int = 4_096
) -> dict[str, Float[Array, ""]]:
    """Appendix M.3's measurements of one agent, from the Hub.

    `gap` is the discounted return with the first route forced to E, less that with S. `high_exits` is the
    share of episodes that pass the last stage. `error` and the `interference` probes are of E's control.
    """
    env: Any = ppo.env
    gap_key, exit_key, probe_key = jax.random.split(key, 3)
    _, on_s, on_e = branch_returns(ppo, state, jnp.stack([gap_key] * 3), episodes, "sample", ppo.discount)
    ended, _ = play(ppo, state, begin(ppo, exit_key, episodes), lambda _: ())
    return {
        "route_probability": route_probability(ppo, state, key),
        "gap": on_e - on_s,
        "high_exits": (ended.state.stage == STAGES).mean(dtype=jnp.float32),
        **probe_branch(ppo, state, probe_key, E, probes, functools.partial(env.place, 0, BUDGET - 1)),
    }
