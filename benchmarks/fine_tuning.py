"""The continual learner's optimiser step, on given batches."""

import json
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp

from scst_jax.agents.bert import Architecture
from scst_jax.agents.continual import BertEncoder, Continual, ContinualState, Tasks
from scst_jax.agents.continual.tasks import Rows
from scst_jax.benchmarks import text_batches
from scst_jax.runner.blocks import compiler_options
from scst_jax.runner.plan import strengthen


def step(learner: Continual, state: ContinualState, ids: jax.Array, count: int) -> tuple[ContinualState, Any]:
    salt = learner.salts(state, jnp.int32(count))[0]
    state, metrics = learner.learn(state, Rows(ids, ids >= 0), jnp.int32(0), salt)
    return state, metrics["loss"]


def main(case: dict[str, Any]) -> dict[str, Any]:
    tokens, labels, batches = text_batches.make(case)
    width = case["width"]
    architecture = Architecture(
        case["vocabulary"], tokens.shape[1], width, case["layers"], case["heads"], 4 * width, case["pooling"]
    )
    tasks = Tasks.of((tokens, labels), (tokens, labels), classes_per_task=case["classes"])
    learner = Continual(tasks, BertEncoder(architecture), encoder_rate=case["rate"], fiber=None)
    learner = jax.device_put(strengthen(learner))
    state = jax.jit(Continual.init)(learner, jax.random.key(0))
    compiled = jax.jit(step, donate_argnums=1, compiler_options=compiler_options(jax.default_backend()))

    began = time.perf_counter()
    state, loss = jax.block_until_ready(compiled(learner, state, batches[0], 0))
    warm = time.perf_counter()
    for count, ids in enumerate(batches[1:], 1):
        state, loss = compiled(learner, state, ids, count)
    jax.block_until_ready(state)
    return {
        "compile_seconds": warm - began,
        "run_seconds": time.perf_counter() - warm,
        "outcomes": [float(loss)],
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
