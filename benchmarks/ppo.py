"""Our side of the PPO cases: one call to `scst.train`, as a user would make it."""

import json
import sys
import tempfile
import time
from typing import Any

import jax

import scst_jax as scst
from scst_jax import agents, envs

SHARED_FIELDS = (
    "num_envs",
    "rollout_steps",
    "epochs",
    "minibatches",
    "learning_rate",
    "discount",
    "eval_episodes",
)


def main(case: dict[str, Any]) -> dict[str, Any]:
    if case["env"] == "two-step":
        ppo = agents.two_step_ppo(case["rank"], case["initial_route"])
        ppo = ppo.replace(eval_episodes=case["eval_episodes"])
    elif case["env"] == "sequential":
        ppo = agents.sequential_ppo(case["rank"])
    elif case["env"] == "doorkey":
        ppo = agents.doorkey_ppo(case["size"], case["rank"], case["entropy_coef"])
    else:
        network = agents.MLPPolicy(case["hidden"])
        ppo = agents.PPO(
            envs.make(f"gymnax/{case['env']}"), network, **{name: case[name] for name in SHARED_FIELDS}
        )
    train, stored = scst.train, case.get("stored", False)
    options = {"evaluations": case.get("evaluations", 1), "progress": stored, "report": False}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = train(ppo, case["seeds"], steps=case["steps"], out=folder if stored else None, **options)
    seconds = run.seconds["train"]
    return {
        "compile_seconds": time.perf_counter() - start - seconds,
        "run_seconds": seconds,
        "outcomes": run.metrics["eval_return"].isel(step=-1).values.tolist(),
        "device_peak_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
