"""SAC at its defaults in Stable-Baselines3, or in SBX, its JAX port, for one seed."""

import importlib
import json
import sys
import time
from typing import Any

import torch
from stable_baselines3.common.evaluation import evaluate_policy


def main(case: dict[str, Any]) -> dict[str, Any]:
    """The warm-up and two updates pay for imports and compilation, and are timed apart."""
    torch.set_num_threads(1)
    start = time.perf_counter()
    model = importlib.import_module(case["library"]).SAC(
        "MlpPolicy",
        case["env"],
        buffer_size=case["buffer_size"],
        learning_starts=case["warmup_steps"],
        seed=0,
    )
    model.learn(case["warmup_steps"] + 2)
    evaluate_policy(model, model.get_env(), 1)
    ready = time.perf_counter()
    model.learn(case["steps"] - case["warmup_steps"], reset_num_timesteps=False)
    outcome = float(evaluate_policy(model, model.get_env(), case["eval_episodes"])[0])
    return {
        "compile_seconds": ready - start,
        "run_seconds": time.perf_counter() - ready,
        "outcomes": [outcome],
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
