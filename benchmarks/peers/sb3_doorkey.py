"""Stable-Baselines3's PPO on the real MiniGrid DoorKey, with the traps paper's networks, on one core."""

import json
import math
import sys
import time
from typing import Any

import gymnasium
import torch
from minigrid.wrappers import FullyObsWrapper, ImgObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

WIDTH = 128


class Encoder(BaseFeaturesExtractor):
    def __init__(self, space: gymnasium.spaces.Box):
        super().__init__(space, WIDTH)
        self.layers = nn.Sequential(
            *(
                nn.Conv2d(3, 16, 2),
                nn.ReLU(),
                nn.Conv2d(16, 32, 2),
                nn.ReLU(),
                nn.Conv2d(32, 64, 2),
                nn.ReLU(),
            ),
            *(nn.Flatten(), nn.Linear(64 * (space.shape[-1] - 3) ** 2, WIDTH), nn.Tanh()),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images)


def build(case: dict[str, Any], seed: int) -> PPO:
    def make() -> gymnasium.Env:
        return ImgObsWrapper(
            FullyObsWrapper(gymnasium.make("MiniGrid-DoorKey-{size}x{size}-v0".format(**case)))
        )

    network = {
        "features_extractor_class": Encoder,
        "share_features_extractor": False,
        "normalize_images": False,
    }
    model = PPO(
        "CnnPolicy",
        make_vec_env(make, 16, seed),
        n_steps=128,
        ent_coef=case["entropy_coef"],
        policy_kwargs=network | {"net_arch": [64, 64]},
        seed=seed,
        device="cpu",
    )
    basis = nn.init.orthogonal_(torch.empty(case["rank"], WIDTH))
    projector = math.sqrt(WIDTH / case["rank"]) * basis.T @ basis
    model.policy.pi_features_extractor.register_forward_hook(lambda _, __, features: features @ projector)
    return model


def main(case: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(1)
    build(case, 0).learn(1)  # The first optimiser step imports much of PyTorch.
    start = time.perf_counter()
    models = [build(case, seed).learn(case["steps"]) for seed in range(case["seeds"])]
    seconds = time.perf_counter() - start  # Without the evaluation, which would weigh on so short a run.
    returns = [float(evaluate_policy(model, model.env, 32, deterministic=False)[0]) for model in models]
    return {"compile_seconds": 0.0, "run_seconds": seconds, "outcomes": returns}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
