"""The two-step task's network, its PPO recipe, and the measurements that expose a trap (Appendix J)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from scst_jax.envs import TwoStep
from scst_jax.envs.spaces import Space

from .distributions import Categorical, Gaussian, RouteThenControl
from .episodes import begin, force, play
from .interventions import VisitationFloor
from .layers import MLP, Dense, Head, Heads, RankProjector, tanh
from .policies import Free
from .ppo import PPO
from .ppo_data import PPOState
from .ppo_losses import Standardize
from .probes import cross_talk
from .routing import FLOOR, BranchPolicy, branch_returns, mean_control, route_probability


class TwoStepPolicy(BranchPolicy):
    """An `encoder`, a fixed `projector`, and a `trunk` that the route, control and value `heads` share."""

    def forward(self, *inputs: PyTree, space: Space) -> tuple[RouteThenControl, Array]:
        (observation,) = inputs
        code = Dense(self.width, tanh, name="encoder")(observation["senses"])
        projected = RankProjector(self.rank, factored=True, name="projector")(code)
        trunk = MLP((self.width, self.width), gain=1.0, name="trunk")(projected, observation["context"])
        size = space.controls  # type: ignore[union-attr]
        y = Heads(name="heads")(
            trunk, Head("route", 2, bias=self.initial_logits), Head("control", size), Head("value", 1)
        )
        control = Gaussian(y["control"], Free(size, self.initial_log_std, name="log_std")())
        return RouteThenControl(Categorical(y["route"]), control, observation["routing"]), y["value"]


def two_step_ppo(rank: int = 2, initial_route: float = 0.05) -> PPO:
    """The paper's learner. It trains for 400 updates: 1,638,400 steps."""
    return PPO(
        TwoStep(),
        TwoStepPolicy(rank, initial_route=initial_route),
        num_envs=2048,
        rollout_steps=2,
        sequence_length=2,
        learning_rate=3e-4,
        learning_rate_scales={"route": 0.3},
        # The paper's loss sums over the two steps, where ours averages. Halving a gradient changes nothing
        # in Adam if its epsilon, 1e-8, is halved too.
        adam_eps=0.5e-8,
        max_grad_norm=None,
        discount=1.0,
        target_lambda=1.0,
        entropy_coef=0.01,
        advantages=Standardize("step"),
        interventions=(VisitationFloor(FLOOR),),
        eval_episodes=256,
        eval_actions="mean",
    )


def measure_trap(
    ppo: PPO, state: PPOState, key: PRNGKeyArray, episodes: int = 20_000, probes: int = 4_096
) -> dict[str, Float[Array, ""]]:
    """Appendix J's measurements of one agent, all with the mean control.

    `deployed_return` follows the agent's own routes. `error_s` and `error_e` are the control errors when a
    branch is forced, and `gap` is the forced return of E less that of S. `cross_talk_12` is on the pair that
    only E activates, and `cross_talk_23` on the pair that only S does.
    """
    env: Any = ppo.env
    keys = jax.random.split(key, 4)
    deployed, on_s, on_e = branch_returns(ppo, state, keys[:3], episodes, "mean")

    balanced = force(jnp.arange(probes) % 2)
    _, seen = play(
        ppo, state, begin(ppo, keys[3], probes), lambda now: now.before.observation, steer=balanced
    )
    control = jax.tree.map(lambda x: x[1], seen)

    features, nuisance = jnp.split(control["senses"], [env.senses.size], axis=-1)
    talk = cross_talk(
        lambda x: mean_control(ppo, state, control | {"senses": jnp.hstack([x, nuisance])}), features
    )
    return {
        "route_probability": route_probability(ppo, state, key),
        "deployed_return": deployed,
        "error_s": -on_s,
        "error_e": env.bonus - on_e,
        "gap": on_e - on_s,
        "cross_talk_12": talk[0, 1],
        "cross_talk_13": talk[0, 2],
        "cross_talk_23": talk[1, 2],
    }
