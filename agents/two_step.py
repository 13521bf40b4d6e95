"""The two-step task's network, its PPO recipe, and the measurements that expose a trap (Appendix J)."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from scst_jax.envs import Env, TwoStep
from scst_jax.envs.config import ConfigError, Count, Range
from scst_jax.envs.spaces import Space
from scst_jax.envs.two_step import FEATURES, E, S

from .distributions import Categorical, Gaussian, RouteThenControl
from .episodes import begin, episode_returns, force, play
from .interventions import VisitationFloor
from .layers import MLP, Dense, Head, Heads, RankProjector, tanh
from .policies import LogStd, Output, Policy
from .ppo import PPO
from .ppo_data import PPOState
from .ppo_losses import Standardize
from .probes import cross_talk


class TwoStepPolicy(Policy):
    """An `encoder`, a fixed `projector`, and a `trunk` that the route, control and value `heads` share."""

    rank: Count = 2
    width: Count = 64
    initial_route: Annotated[float, Range(1e-6, 1 - 1e-6)] = 0.05
    """The probability of E at the start, before any visitation floor (q0)."""
    initial_log_std: float = -0.5

    def validate(self) -> None:
        if self.rank > self.width:
            raise ConfigError(f"network.rank is {self.rank}, but must be from 1 to the width, {self.width}.")

    def validate_for(self, env: Env) -> None:
        if not isinstance(env, TwoStep):
            raise ConfigError(f"TwoStepPolicy serves the two-step task alone, not {type(env).__name__}.")

    def forward(self, *inputs: PyTree, space: Space) -> tuple[RouteThenControl, Array]:
        (observation,) = inputs
        code = Dense(self.width, tanh, name="encoder")(observation["senses"])
        projected = RankProjector(self.rank, factored=True, name="projector")(code)
        trunk = MLP((self.width, self.width), gain=1.0, name="trunk")(projected, observation["context"])
        route_bias = jnp.array([0, jax.scipy.special.logit(self.initial_route)])
        y = Heads(name="heads")(
            trunk, Head("route", 2, bias=route_bias), Head("control", FEATURES), Head("value", 1)
        )
        control = Gaussian(y["control"], LogStd(FEATURES, self.initial_log_std, name="log_std")())
        return RouteThenControl(Categorical(y["route"]), control, observation["routing"]), y["value"]

    # Every root observation is the same, so both methods below evaluate it once.

    def step(
        self, variables: PyTree, carry: PyTree, observation: PyTree, space: Space
    ) -> tuple[PyTree, Output]:
        plain, size = super().step, len(observation["routing"])

        def at_root() -> Output:
            _, root = plain(variables, carry, jax.tree.map(lambda x: x[:1], observation), space)
            return _map_rows(lambda x: jnp.broadcast_to(x, (size, *x.shape[1:])), root)

        return carry, jax.lax.cond(
            observation["routing"].all(), at_root, lambda: plain(variables, carry, observation, space)[1]
        )

    def unroll(
        self,
        variables: PyTree,
        carry: PyTree,
        observations: PyTree,
        first: Bool[Array, "time batch"],
        space: Space,
    ) -> Output:
        steps, size = first.shape
        if steps != 2:
            return super().unroll(variables, carry, observations, first, space)
        # A window of two steps is one episode: a root, then a control.
        rows = jax.tree.map(lambda x: jnp.concatenate([x[1], x[0, :1]]), observations)
        _, output = super().step(variables, carry, rows, space)
        return _map_rows(
            lambda x: jnp.concatenate([jnp.broadcast_to(x[-1], x[:size].shape), x[:size]]), output
        )


def _map_rows(function: Any, output: Any) -> Output:
    """Apply `function` to each part of an output that has one row per sample."""
    (route, control, routing), value = output
    control = control._replace(mean=function(control.mean))
    return Output(
        RouteThenControl(Categorical(function(route.logits)), control, function(routing)), function(value)
    )


def two_step_ppo(rank: int = 2, initial_route: float = 0.05) -> PPO:
    """The paper's learner. It trains for 400 updates: 1,638,400 steps."""
    return PPO(
        TwoStep(),
        TwoStepPolicy(rank, initial_route=initial_route),
        num_envs=2048,
        rollout_steps=2,
        sequence_length=2,
        learning_rate_scales={"route": 0.3},
        # The paper's loss sums over the two steps, where ours averages. Halving a gradient changes nothing
        # in Adam if its epsilon, 1e-8, is halved too.
        adam_eps=0.5e-8,
        max_grad_norm=None,
        discount=1.0,
        target_lambda=1.0,
        entropy_coef=0.01,
        advantages=Standardize("step"),
        interventions=(VisitationFloor(0.05),),
        eval_episodes=256,
        eval_actions="mean",
    )


def route_probability(ppo: PPO, state: PPOState, key: PRNGKeyArray) -> Float[Array, ""]:
    """p(E), floor included."""
    distribution: Any = ppo.policy(state, begin(ppo, key, 1).observation)[1].distribution
    return distribution.route.probs[0, E]


def measure_trap(
    ppo: PPO, state: PPOState, key: PRNGKeyArray, episodes: int = 20_000, probes: int = 4_096
) -> dict[str, Float[Array, ""]]:
    """Appendix J's measurements of one agent, all with the mean control.

    `deployed_return` follows the agent's own routes. `error_s` and `error_e` are the control errors when a
    branch is forced, and `gap` is the forced return of E less that of S. `cross_talk_12` is on the pair that
    only E activates, and `cross_talk_23` on the pair that only S does.
    """
    env: Any = ppo.env
    deployed_key, s_key, e_key, probe_key = jax.random.split(key, 4)

    def forced_return(key: PRNGKeyArray, branch: Array, steps: Array) -> Array:
        return episode_returns(ppo, state, key, episodes, "mean", force(branch, steps))[0].mean()

    conditions = jnp.stack([deployed_key, s_key, e_key]), jnp.array([S, S, E]), jnp.array([0, 1, 1])
    deployed, on_s, on_e = jax.lax.map(lambda condition: forced_return(*condition), conditions)

    balanced = force(jnp.arange(probes) % 2)
    _, seen = play(
        ppo, state, begin(ppo, probe_key, probes), lambda now: now.before.observation, steer=balanced
    )
    control = jax.tree.map(lambda x: x[1], seen)

    def mean_control(features: Float[Array, "probes features"]) -> Array:
        senses = jnp.concatenate([features, control["senses"][:, FEATURES:]], axis=-1)
        distribution: Any = ppo.policy(state, control | {"senses": senses})[1].distribution
        return distribution.control.mean

    talk = cross_talk(mean_control, control["senses"][:, :FEATURES])
    return {
        "route_probability": route_probability(ppo, state, key),
        "deployed_return": deployed,
        "error_s": -on_s,
        "error_e": env.delta - on_e,
        "gap": on_e - on_s,
        "cross_talk_12": talk[0, 1],
        "cross_talk_13": talk[0, 2],
        "cross_talk_23": talk[1, 2],
    }
