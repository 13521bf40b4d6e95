"""What every learner promises. A new learner joins by an entry in LEARNERS."""

import subprocess
import sys
from pathlib import Path

import compiling
import jax
import numpy as np
import pytest
from toys import assert_same_run, small_dreamer, small_ppo, small_sac, small_tdmpc2

import scst_jax as scst
from scst_jax import agents, envs
from scst_jax.agents.replaying import ReplayAgent
from scst_jax.runner.plan import strengthen
from scst_jax.studies.fiber_protocol import clusters

pytestmark = pytest.mark.unoptimized

PENDULUM = envs.make("gymnax/Pendulum-v1", max_steps_in_episode=7)
LEARNERS = {
    "ppo": small_ppo(
        "gymnax/CartPole-v1", normalize_observations=True, interventions=[agents.OverlapPenalty()]
    ),
    "chaser": agents.chaser_ppo("rnn", "fast", width=4).replace(
        num_envs=2, rollout_steps=4, sequence_length=2, eval_episodes=2, **{"env.length": 4}
    ),
    "continual": agents.Continual(clusters(4, 2, 7, width=8), batch_size=4, epochs=2, fiber=None),
    "controller-probe": agents.ControllerProbe(
        width=8, samples=64, validation_samples=64, batch_size=16, minibatches=2
    ),
    "dreamer": small_dreamer(PENDULUM),
    "sac": small_sac(PENDULUM),
    "tdmpc2": small_tdmpc2(PENDULUM),
    "two-step": agents.two_step_ppo().replace(num_envs=16, eval_episodes=8),
}
SLOW = {"dreamer", "tdmpc2"}
"""Each takes over a minute to compile in all its forms."""


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in LEARNERS],
)
def learner(request):
    return LEARNERS[request.param]


def train(learner, updates, seeds=(3, 7), **options):
    steps = updates * learner.steps_per_update
    return scst.train(learner, seeds, steps=steps, evaluations=updates // 5, progress=False, **options)


@pytest.fixture(scope="module")
def twenty(learner):
    return train(learner, 20)


@pytest.mark.parametrize("x64", [False, True])
def test_an_update_keeps_the_states_types(learner, x64):
    with jax.enable_x64(x64):
        strong = strengthen(learner)
        first = jax.eval_shape(strong.init, jax.random.key(0))
        second, _ = jax.eval_shape(strong.update, first, np.int32(0))
    assert first == second


@pytest.mark.cpu
def test_twenty_updates_equal_ten_and_ten_more_in_a_new_process(learner, twenty, tmp_path):
    train(learner, 10, out=tmp_path, report=False)
    steps = 20 * learner.steps_per_update
    resume = f"scst_jax.resume({str(tmp_path)!r}, steps={steps}, report=False)"
    code = f"import compiling, scst_jax\nwith compiling.unoptimized(): {resume}"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300, cwd=Path(compiling.__file__).parent)
    assert_same_run(scst.load(tmp_path), twenty)


@pytest.mark.cpu
def test_an_empty_arm_equals_plain_continuation(learner, twenty):
    steps = 10 * learner.steps_per_update
    forked = scst.fork(train(learner, 10), {"empty": {}}, steps=steps, evaluations=2, progress=False)
    arm = forked.sel(arm="empty")
    jax.tree.map(np.testing.assert_array_equal, arm.arrays()(1), twenty.arrays()(1))
    assert arm.metrics.drop_vars("arm").identical(twenty.metrics.isel(step=[2, 3]))


@pytest.mark.cpu
def test_a_seed_alone_equals_itself_among_a_hundred_and_compiles_nothing(learner, twenty, compilations):
    alone, among = train(learner, 20, [7]), train(learner, 20, 100)
    assert not compilations
    assert_same_run(alone, among.sel(seed=[7]))
    assert not twenty.metrics.sel(seed=3, drop=True).equals(alone.metrics.sel(seed=7, drop=True))


def test_a_vmapped_update_is_close_to_a_lone_one(learner):
    steps = learner.steps_per_update * (10 if isinstance(learner, ReplayAgent) else 1)  # Past any warm-up.
    with jax.default_matmul_precision("highest"):
        lone, together = (
            scst.train(learner, 3, steps=steps, evaluations=1, block_size=size, progress=False)
            for size in (1, 3)
        )
    assert all(values.notnull().all() for name, values in lone.metrics.items() if name.endswith("loss"))
    for name, values in lone.metrics.items():
        np.testing.assert_allclose(together.metrics[name], values, rtol=1e-4, atol=1e-5, err_msg=name)
