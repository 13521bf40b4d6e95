"""The PPO cases. Within a case, every contender has the same networks, batch sizes and update counts."""

import itertools
from typing import Any

from .harness import Case, Contender, Settings

CARTPOLE = {
    "learner": "ppo",
    "env": "CartPole-v1",
    "seeds": 16,
    "steps": 524_288,
    "hidden": [64, 64],
    "num_envs": 16,
    "rollout_steps": 128,
    "epochs": 4,
    "minibatches": 4,
    "learning_rate": 1e-3,
    "discount": 0.99,
    "eval_episodes": 16,
}
OURS = Contender("scst-jax", "training.py")
REJAX = Contender("rejax jit(vmap)", "peers/rejax_train.py", {"sharded": False})
REJAX_SHARDED = Contender("rejax sharded", "peers/rejax_train.py", {"sharded": True})
SB3 = Contender("SB3, one seed", "peers/sb3_ppo.py", {"seeds": 1}, one_core=True)


def total_steps(settings: Settings) -> float:
    return settings["seeds"] * settings["steps"]


def ppo_flops(weights: int, epochs: int, on_inputs: int = 0) -> int:
    """For each sample: one forward pass to act, then a forward and two backward products in each epoch.

    `on_inputs` of the weights act on the observation itself, and need only one of the backward products.
    """
    return 2 * (weights * (1 + 3 * epochs) - on_inputs * epochs)


def _gymnax(
    about: str, inputs: int, outputs: int, *peers: Contender, short: bool = False, **changes: Any
) -> Case:
    settings: Settings = CARTPOLE | changes
    layers = [[inputs, *settings["hidden"], head] for head in (outputs, 1)]
    weights = sum(a * b for widths in layers for a, b in itertools.pairwise(widths))
    flops = ppo_flops(weights, settings["epochs"], on_inputs=2 * inputs * settings["hidden"][0])
    contenders = (OURS, REJAX, REJAX_SHARDED, *peers)
    return Case(about, settings, contenders, total_steps, flops=flops, short=short)


def _two_step(rank: int) -> Case:
    settings = {"learner": "two-step", "rank": rank, "initial_route": 0.05, "seeds": 8, "steps": 1_638_400}
    torch = Contender("eager PyTorch, two seeds", "peers/torch_two_step.py", {"seeds": 2}, one_core=True)
    # The least that an episode needs: its control step alone, with a narrow projector as two thin products.
    weights = 8 * 64 + min(64, 2 * rank) * 64 + 2 * 64 + 64 * 64 + 64 * 6
    return Case(
        f"the two-step protocol at rank {rank}",
        settings | {"eval_episodes": 20_000},
        (OURS._replace(one_core=True), torch),
        total_steps,
        flops=ppo_flops(weights, epochs=4, on_inputs=10 * 64) / 2,
        short=rank == 2,
    )


def _sequential(rank: int) -> Case:
    # At full rank there is no projector. A narrow one is a thin product, and so is the layer after it.
    actor = 8 * 64 + min(64, 2 * rank) * 64 + 9 * 64 + 64 * 64 + 64 * 5
    return Case(
        f"the sequential protocol at rank {rank}",
        {"learner": "sequential", "rank": rank, "seeds": 2, "steps": 4_194_304},
        (OURS,),
        total_steps,
        flops=ppo_flops(actor + 17 * 64 + 64 * 64 + 64, epochs=4, on_inputs=2 * 17 * 64),
    )


CASES = {
    "two-step-rank2": _two_step(2),
    "two-step-rank64": _two_step(64),
    "sequential-rank2": _sequential(2),
    "sequential-rank64": _sequential(64),
    "checkpoints": _two_step(2)._replace(
        about="what checkpoints and the progress bar cost the two-step study's training",
        settings=_two_step(2).settings | {"seeds": 100, "evaluations": 400, "eval_episodes": 16},
        contenders=(
            OURS._replace(name="with both", changes={"stored": True}),
            OURS._replace(name="with neither"),
        ),
        short=False,
    ),
    "thousand-seeds": _gymnax(
        "PPO on CartPole for 16 updates, from 100 to 1,000 seeds", 4, 2, steps=32_768
    )._replace(
        contenders=tuple(OURS._replace(name=f"{n:,} seeds", changes={"seeds": n}) for n in (100, 1_000))
    ),
    "cartpole-16": _gymnax("PPO on CartPole, 16 seeds", 4, 2, SB3, short=True),
    "cartpole-100": _gymnax("PPO on CartPole, 100 seeds", 4, 2, seeds=100),
    "pendulum": _gymnax(
        "PPO on Pendulum: continuous actions, ten epochs",
        3,
        1,
        env="Pendulum-v1",
        steps=409_600,
        num_envs=32,
        rollout_steps=100,
        epochs=10,
        minibatches=25,
        discount=0.9,
    ),
    "acrobot": _gymnax(
        "PPO on Acrobot: 256-unit layers, minibatches of 1,024",
        6,
        3,
        env="Acrobot-v1",
        seeds=8,
        steps=262_144,
        hidden=[256, 256],
        num_envs=64,
        rollout_steps=64,
        learning_rate=3e-4,
    ),
    "breakout": _gymnax(
        "PPO on MinAtar Breakout: 400 inputs, minibatches of 256",
        400,
        3,
        env="Breakout-MinAtar",
        seeds=8,
        hidden=[128, 128],
        num_envs=64,
        rollout_steps=32,
        epochs=2,
        minibatches=8,
    ),
}
