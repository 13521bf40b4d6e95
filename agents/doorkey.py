"""PPO on DoorKey, and what the traps paper measures of it (Appendix P)."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from scst_jax.envs.doorkey import FACTOR_CLOCK, DoorKey, DoorKeyState
from scst_jax.envs.doorkey_planner import steps_to_goal

from .cnn_policy import CNNPolicy
from .episodes import begin, play
from .ppo import PPO
from .ppo_data import PPOState

Responses = Float[Array, "geometries doors places units"]
"""A layer's output on the panel. The door is open, then closed."""


def doorkey_ppo(size: int = 8, rank: int = 16, entropy_coef: float = 0.0) -> PPO:
    """The paper's learner: minibatches of 64 for ten epochs, and otherwise `PPO`'s defaults."""
    return PPO(
        DoorKey(size),  # type: ignore[arg-type]
        CNNPolicy(rank),
        epochs=10,
        learning_rate=3e-4,
        minibatches=32,
        entropy_coef=entropy_coef,
        logged_info=("first", "added_first", "added", "unlocked", "on_factor_board"),
        eval_episodes=32,
    )


def doorkey_outcomes(ppo: PPO, state: PPOState, key: PRNGKeyArray, episodes: int = 200) -> dict[str, Array]:
    """The mean return from native starts, and the shares of episodes that pass each milestone."""

    def segment(now: tuple) -> tuple:
        position, rewards = play(ppo, state, now[0], lambda moment: moment.reward)
        return position, now[1] + rewards.sum()

    start = begin(ppo, key, episodes), jnp.float32(0)
    end, total = jax.lax.while_loop(lambda now: now[0].running.any(), segment, start)
    info = jax.vmap(ppo.env.info)(end.state)
    labels = {"pickup": "picked_up", "opening": "unlocked", "success": "arrived"}
    return {"return": total / episodes} | {name: info[label].mean() for name, label in labels.items()}


def panel(env: DoorKey) -> tuple[DoorKeyState, Array]:
    """The states and observations of Appendix P.3, with the leading axes (geometries, doors, places)."""
    door_x, door_y = jnp.mgrid[2 : env.size - 2, 1 : env.size - 2].reshape(2, -1)
    start = functools.partial(env.start, time=FACTOR_CLOCK)
    return jax.vmap(jax.vmap(jax.vmap(start)))(jax.vmap(env.factor_boards)(door_x, door_y))


def key_displacement(responses: Responses) -> tuple[Float[Array, "geometries doors units"], Array]:
    """The displacement d_D between the key's places, and its part along u, that between the door's states."""
    key = responses[:, :, 1] - responses[:, :, 0]
    door = (responses[:, 1:] - responses[:, :1]).mean(2)
    return key, door * (key * door).sum(-1, keepdims=True) / (door**2).sum(-1, keepdims=True)


def alignment(responses: Responses) -> Float[Array, ""]:
    """The mean share of the key displacement's energy that lies along u. NaN if either is ever zero."""
    key, parallel = key_displacement(responses)
    return ((parallel**2).sum(-1) / (key**2).sum(-1)).mean()


def patches(code: Responses) -> dict[str, Responses]:
    """The code without a part of its key displacement, half of which is taken from each place."""
    key, parallel = key_displacement(code)
    parts = {"parallel": parallel, "orthogonal": key - parallel, "full": key}
    return {name: code + jnp.stack([part, -part], axis=2) / 2 for name, part in parts.items()}


@jax.default_matmul_precision("highest")
def doorkey_probes(ppo: PPO, state: PPOState, key: PRNGKeyArray | None = None) -> dict[str, Array]:
    """Appendix P.3's diagnostics of a `CNNPolicy`, as means over the panel.

    `oracle_regret` and `excess_steps` are the cost of one sampled action followed by optimal ones. Each
    `patch_NAME` is the change in `optimal_probability` when the actor gets one of `patches` as its code.
    """
    env, network = ppo.env, ppo.network
    assert isinstance(env, DoorKey)
    assert isinstance(network, CNNPolicy)
    states, images = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), panel(env))

    def on_panel(x: Array) -> Array:
        return x.reshape(-1, 2, 2, x.shape[-1])

    values = on_panel(jax.vmap(env.action_values)(states))
    steps = on_panel(jax.vmap(functools.partial(steps_to_goal, env.size))(states.board))
    excess = steps - steps.min(-1, keepdims=True)
    layers = ppo.activations(state, (), images)
    responses = {
        "encoder": on_panel(layers["encoder"]),
        "code": on_panel(layers["projector"]),
        "hidden": on_panel(jnp.tanh(layers[f"actor/linear_{len(network.hidden) - 1}"])),
    }

    def optimal(code: Responses) -> Float[Array, "geometries doors places"]:
        return (network.decide(state.params, code).probs * (excess == 0)).sum(-1)

    probs, chance = network.decide(state.params, responses["code"]).probs, optimal(responses["code"])
    return (
        {
            "optimal_probability": chance.mean(),
            "greedy_correct": (probs.argmax(-1) == excess.argmin(-1)).mean(),
            "oracle_regret": (probs * (values.max(-1, keepdims=True) - values)).sum(-1).mean(),
            "excess_steps": (probs * excess).sum(-1).mean(),
            "key_sensitivity": jnp.abs(jnp.diff(chance)).mean(),
        }
        | {f"{name}_alignment": alignment(each) for name, each in responses.items()}
        | {
            f"patch_{name}": (optimal(code) - chance).mean()
            for name, code in patches(responses["code"]).items()
        }
    )
