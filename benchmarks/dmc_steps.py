"""Whole episodes of a DeepMind Control task under random actions, resets included."""

import json
import sys
import time
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from scst_jax import envs
from scst_jax.envs.batch import reset_all, step_all
from scst_jax.envs.checks import random_actions
from scst_jax.runner.blocks import compiler_options


def main(case: dict[str, Any]) -> dict[str, Any]:
    start = time.perf_counter()
    env, batch = envs.make(f"dmc/{case['task']}"), case["batch"]

    def episodes(key: PRNGKeyArray) -> Array:
        reset_key, action_key = jax.random.split(key)
        keys = jax.random.split(reset_key, batch)

        def advance(state: Any, action: Array) -> tuple[Any, Array]:
            step = step_all(env, keys, state, action)
            return step.state, step.reward

        actions = random_actions(env.action_space, action_key, (env.horizon, batch))
        return jax.lax.scan(advance, reset_all(env.reset, keys)[0], actions)[1].sum(0)

    keys = jax.random.split(jax.random.key(0), case["episodes"] // batch)
    options = compiler_options(jax.default_backend())
    program = (
        jax.jit(lambda keys: jax.lax.map(episodes, keys), compiler_options=options).lower(keys).compile()
    )
    compiled = time.perf_counter()
    returns = jax.block_until_ready(program(keys))
    return {
        "compile_seconds": compiled - start,
        "run_seconds": time.perf_counter() - compiled,
        "outcomes": [returns.mean().item()],
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
