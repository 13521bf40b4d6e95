"""DoorKey under the traps paper's PPO settings, which are those of `agents.doorkey_ppo`."""

from .harness import Case, Contender
from .ppo_cases import OURS, ppo_flops, total_steps


def _doorkey(size: int, steps: int) -> Case:
    settings = {
        "learner": "doorkey",
        "size": size,
        "rank": 16,
        "entropy_coef": 0.01,
        "seeds": 1,
        "steps": steps,
    }
    layers = [(1, 3, 16), (2, 16, 32), (3, 32, 64)]
    convolutions = [(size - depth) ** 2 * 4 * inputs * outputs for depth, inputs, outputs in layers]
    encoder = sum(convolutions) + (size - 3) ** 2 * 64 * 128
    actor, critic = 128 * 16 + 16 * 64 + 64 * 64 + 64 * 7, 128 * 64 + 64 * 64 + 64
    return Case(
        f"PPO on DoorKey {size}x{size}: two CNNs, ten epochs, minibatches of 64",
        settings,
        (OURS._replace(one_core=True), Contender("SB3", "peers/sb3_doorkey.py", one_core=True)),
        total_steps,
        flops=ppo_flops(2 * encoder + actor + critic, epochs=10, on_inputs=2 * convolutions[0]),
    )


CASES = {"doorkey-5x5": _doorkey(5, 32_768), "doorkey-8x8": _doorkey(8, 16_384)}
