"""Stable-Baselines3's PPO on gymnasium's version of the task, one seed after another on one core."""

import json
import sys
import time
from typing import Any

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def train(case: dict[str, Any], seed: int) -> float:
    envs = make_vec_env(case["env"], case["num_envs"], seed)
    model = PPO(
        "MlpPolicy",
        envs,
        learning_rate=case["learning_rate"],
        n_steps=case["rollout_steps"],
        batch_size=case["num_envs"] * case["rollout_steps"] // case["minibatches"],
        n_epochs=case["epochs"],
        gamma=case["discount"],
        policy_kwargs={"net_arch": case["hidden"]},
        seed=seed,
        device="cpu",
    ).learn(case["steps"])
    return float(evaluate_policy(model, envs, case["eval_episodes"], deterministic=False)[0])


def main(case: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(1)
    train(case | {"steps": 1}, 0)  # The first optimiser step imports much of PyTorch.
    start = time.perf_counter()
    returns = [train(case, seed) for seed in range(case["seeds"])]
    return {"compile_seconds": 0.0, "run_seconds": time.perf_counter() - start, "outcomes": returns}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
