"""Our side of the training cases: one call to `scst.train`, as a user would make it."""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

import scst_jax as scst
from scst_jax import agents
from scst_jax.studies.fiber_protocol import clusters

PPO_FIELDS = ("num_envs", "rollout_steps", "epochs", "minibatches", "learning_rate", "discount")
REPLAY_FIELDS = ("batch_size", "buffer_size")


def build(case: dict[str, Any]) -> agents.Learner:
    def fields(*names: str) -> dict[str, Any]:
        return {name: case[name] for name in (*names, "eval_episodes")}

    env: Any = f"gymnax/{case.get('env')}"
    learners: dict[str, Any] = {
        "ppo": lambda: agents.PPO(env, agents.MLPPolicy(case["hidden"]), **fields(*PPO_FIELDS)),
        "two-step": lambda: agents.two_step_ppo(case["rank"], case["initial_route"]).replace(**fields()),
        "sequential": lambda: agents.sequential_ppo(case["rank"]),
        "doorkey": lambda: agents.doorkey_ppo(case["size"], case["rank"], case["entropy_coef"]),
        "chaser": lambda: agents.chaser_ppo(case["architecture"], width=case["width"]).replace(
            **fields("num_envs")
        ),
        "sac": lambda: agents.SAC(env, **fields(*REPLAY_FIELDS, "warmup_steps")),
        "tdmpc2": lambda: agents.TDMPC2.small(env, **fields(*REPLAY_FIELDS, "warmup_steps")),
        "dreamer": lambda: agents.DreamerV3(
            env,
            network=agents.dreamer.SIZES["tiny"],
            **fields(*REPLAY_FIELDS, "batch_length", "train_ratio", "num_envs"),
        ),
        "continual": lambda: agents.Continual(
            clusters(30, 10, case["examples"], case["width"]), batch_size=case["batch_size"]
        ),
    }
    return learners[case["learner"]]()


def main(case: dict[str, Any]) -> dict[str, Any]:
    learner, stored = build(case), case.get("stored", False)
    train, options = (
        scst.train,
        {"evaluations": case.get("evaluations", 1), "progress": stored, "report": False},
    )
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = train(learner, case["seeds"], steps=case["steps"], out=folder if stored else None, **options)
    seconds = run.seconds["train"]
    return {
        "compile_seconds": time.perf_counter() - start - seconds,
        "run_seconds": seconds,
        "outcomes": run.metrics[case.get("metric", "eval_return")].isel(step=-1).values.tolist(),
        "device_peak_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }


def compile_seconds(case: dict[str, Any]) -> float:
    """Of a run of one update, after which the case has nothing left to compile."""
    return float(main(case | {"steps": build(case).steps_per_update})["compile_seconds"])


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    series = settings.get("series", [{}])
    with ThreadPoolExecutor() as pool:  # On an accelerator each number of seeds is a program of its own.
        ahead = series if settings.get("warm") else []
        seconds = list(pool.map(compile_seconds, [settings | changes for changes in ahead]))
    for index, changes in enumerate(series):
        row = main(settings | changes) | {"changes": changes}
        print(json.dumps(row | {"compile_seconds": seconds[index]} if seconds else row), flush=True)
