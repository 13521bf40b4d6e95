"""Our side of the SAC cases: one call to `scst.train`, as a user would make it."""

import json
import sys
import time
from typing import Any

import scst_jax as scst
from scst_jax import agents, envs


def main(case: dict[str, Any]) -> dict[str, Any]:
    sac = agents.SAC(
        envs.make(f"gymnax/{case['env']}"), buffer_size=case["buffer_size"], warmup_steps=case["warmup_steps"]
    )
    start = time.perf_counter()
    run = scst.train(sac, case["seeds"], steps=case["steps"], evaluations=1, progress=False)
    return {
        "compile_seconds": time.perf_counter() - start - run.seconds["train"],
        "run_seconds": run.seconds["train"],
        "outcomes": run.metrics["eval_return"].isel(step=-1).values.tolist(),
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
