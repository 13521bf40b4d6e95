"""Our side of the chaser cases: one call to `scst.train` with the report's recipe."""

import json
import sys
import time
from typing import Any

import scst_jax as scst
from scst_jax import agents


def main(case: dict[str, Any]) -> dict[str, Any]:
    # The peer does not evaluate, so the runner's one evaluation is made as small as it can be.
    pair = agents.chaser_ppo(case["architecture"], width=case["width"]).replace(eval_episodes=1)
    start = time.perf_counter()
    run = scst.train(pair, case["seeds"], steps=case["steps"], evaluations=1, progress=False)
    seconds = run.seconds["train"]
    return {
        "compile_seconds": time.perf_counter() - start - seconds,
        "run_seconds": seconds,
        "outcomes": run.metrics["explorer_train_return"].isel(step=-1).values.tolist(),
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
