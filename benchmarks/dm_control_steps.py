"""The same episodes in dm_control, which `make bench` installs."""

import json
import os
import sys
import time
from typing import Any

import numpy as np


def main(case: dict[str, Any]) -> dict[str, Any]:
    os.environ["MUJOCO_GL"] = "disable"
    start = time.perf_counter()
    from dm_control import suite

    domain, task = case["task"].split("-", 1)
    env = suite.load(domain, task.replace("-", "_"), task_kwargs={"random": 0})
    actions = np.random.default_rng(0).uniform(-1, 1, (case["episodes"], 500, env.physics.model.nu))
    loaded, total = time.perf_counter(), 0.0
    for episode in actions:
        env.reset()
        for action in episode:
            total += env.step(action).reward + env.step(action).reward
    return {
        "compile_seconds": loaded - start,
        "run_seconds": time.perf_counter() - loaded,
        "outcomes": [total / len(actions)],
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
