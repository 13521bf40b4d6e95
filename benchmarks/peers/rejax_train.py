"""rejax as its README runs it, `jit(vmap(train))`, or with the seeds sharded over cores by hand."""

import json
import sys
import time
from typing import Any

import jax
import rejax
from jax.sharding import PartitionSpec
from rejax.evaluate import evaluate


def ppo(case: dict[str, Any], **shared: Any) -> Any:
    return rejax.PPO.create(
        agent_kwargs={"hidden_layer_sizes": case["hidden"], "activation": "tanh"},
        num_envs=case["num_envs"],
        num_steps=case["rollout_steps"],
        num_epochs=case["epochs"],
        num_minibatches=case["minibatches"],
        learning_rate=case["learning_rate"],
        gamma=case["discount"],
        max_grad_norm=0.5,
        ent_coef=0.0,
        **shared,
    )


def sac(case: dict[str, Any], **shared: Any) -> Any:
    return rejax.SAC.create(
        hidden_layer_sizes=(256, 256),
        num_envs=1,
        batch_size=case["batch_size"],
        buffer_size=case["buffer_size"],
        fill_buffer=case["warmup_steps"],
        learning_rate=3e-4,
        polyak=0.995,
        **shared,
    )


def main(case: dict[str, Any]) -> dict[str, Any]:
    if case["sharded"]:
        jax.config.update("jax_num_cpu_devices", case["cores"])
    agent = {"ppo": ppo, "sac": sac}[case["learner"]](
        case,
        env=case["env"],
        total_timesteps=case["steps"],
        eval_freq=case["steps"],
        skip_initial_evaluation=True,
    )

    def evaluation(agent: Any, state: Any, key: jax.Array) -> Any:
        limit = agent.env_params.max_steps_in_episode
        return evaluate(agent.make_act(state), key, agent.env, agent.env_params, case["eval_episodes"], limit)

    agent = agent.replace(eval_callback=evaluation)
    train = jax.vmap(lambda key: agent.train(key)[1][1][-1].mean())
    keys = jax.random.split(jax.random.PRNGKey(0), case["seeds"])
    if case["sharded"]:
        mesh, by_seed = jax.sharding.Mesh(jax.devices(), "seed"), PartitionSpec("seed")
        train = jax.shard_map(train, mesh=mesh, in_specs=by_seed, out_specs=by_seed, check_vma=False)

    start = time.perf_counter()
    compiled = jax.jit(train).lower(keys).compile()
    compile_seconds = time.perf_counter() - start
    for _ in range(2 if case.get("warm") else 1):
        start = time.perf_counter()
        returns = compiled(keys).tolist()
    return {
        "compile_seconds": compile_seconds,
        "run_seconds": time.perf_counter() - start,
        "outcomes": returns,
    }


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    for changes in settings.get("series", [{}]):
        print(
            json.dumps(
                main(settings | changes) | {"changes": changes, "device": jax.devices()[0].device_kind}
            ),
            flush=True,
        )
