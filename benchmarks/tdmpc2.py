"""The 5M TD-MPC2 on finger: its gradient steps alone, or its plans alone."""

import json
import sys
from typing import Any

import jax

from scst_jax import agents, envs
from scst_jax.agents.normalizer import is_float
from scst_jax.agents.off_policy import OffPolicyState
from scst_jax.benchmarks.scans import time_scan

FILLED = 100


def main(case: dict[str, Any]) -> dict[str, Any]:
    learner = agents.TDMPC2(envs.make("dmc/finger-turn-hard"), buffer_size=FILLED)

    def update(state: OffPolicyState, key: jax.Array) -> tuple[OffPolicyState, jax.Array]:
        lesson = learner.lesson(state, jax.numpy.int32(FILLED - 1), jax.random.bits(key))
        model, metrics = learner.learn(state.model, lesson, key)
        return state._replace(model=model), metrics["reward_loss"]

    def plan(state: OffPolicyState, key: jax.Array) -> tuple[OffPolicyState, jax.Array]:
        carry, action = learner.act(state, state.carry, state.episodes.observation, key[None])
        return state._replace(carry=carry), abs(action).mean()

    def filled(key: jax.Array) -> OffPolicyState:
        """The time does not depend on the data, so the replay holds noise."""
        state = learner.init(key)
        replay = jax.tree.map(lambda x: jax.random.uniform(key, x.shape) if is_float(x) else x, state.replay)
        return state._replace(replay=replay)

    return time_scan({"update": update, "plan": plan}[case["part"]], filled, case["steps"])


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
