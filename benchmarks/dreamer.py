"""DreamerV3's gradient steps on 64 x 64 images. The time does not depend on the data, which is blank."""

import json
import sys
from typing import Any

import jax
import jax.numpy as jnp

from scst_jax import agents, envs
from scst_jax.agents.dreamer.learner import DreamerState
from scst_jax.benchmarks.scans import time_scan

ROWS = 200


class Screen(envs.Env):
    action_space = envs.Discrete(17)

    def reset(self, key: jax.Array) -> Any:
        return 0, jnp.zeros((64, 64, 3), jnp.uint8)

    def step(self, key: jax.Array, state: Any, action: Any) -> Any:
        return *self.reset(key), 0.0, False, False


def main(case: dict[str, Any]) -> dict[str, Any]:
    learner = agents.DreamerV3(Screen(), network=case["size"], buffer_size=ROWS)
    learner = learner.replace(**{"network.dtype": case["dtype"]})

    def update(state: DreamerState, key: jax.Array) -> tuple[DreamerState, jax.Array]:
        (model, *_), metrics = learner.learn(state, state.params, jnp.int32(ROWS), jax.random.bits(key))
        return state._replace(model=model), metrics["reconstruction_loss"]

    return time_scan(update, learner.init, case["steps"])


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
