import copy

import jax.numpy as jnp
import numpy as np
import pytest
from toys import Walk, assert_identical, assert_same_run

import scst_jax as scst
from scst_jax import ConfigError, agents

pytestmark = pytest.mark.unoptimized


def fork(parent, arms, steps=100, **options):
    return scst.fork(parent, arms, steps=steps, progress=False, **options)


@pytest.fixture(scope="module")
def parent():
    return scst.train(Walk(), 3, steps=100, sweep={"noise": [1, 2]}, progress=False)


def moved(state):
    return state | {"position": state["position"] + 100}


def test_arms_share_random_numbers_and_leave_the_parent_unchanged(parent):
    before = copy.deepcopy(list(map(parent.arrays(), parent.lanes)))
    run = fork(parent, {"control": {}, "faster": {"drift": 3}, "moved": moved})
    first = run.metrics["first"]
    assert first.dims == ("arm", "noise", "seed", "step")
    assert first["step"].values.tolist() == list(range(110, 201, 10))
    effects = (first - first.sel(arm="control")).isel(step=-1)
    np.testing.assert_allclose(effects.T, np.broadcast_to([0, 20, 100], (3, 2, 3)), atol=1e-4)
    assert_identical(list(map(parent.arrays(), parent.lanes)), before)
    assert run.config["parent"]["step"] == 100


def test_arms_that_share_a_program_run_as_one_batch(parent):
    run = fork(parent, {"a": {}, "b": {"drift": 3}}, block_size=99)
    assert run.config["environment"]["block_size"] == 12


def test_arms_may_differ_in_structure_and_fork_again(parent):
    def widened(state):
        return state | {"position": jnp.tile(state["position"], 2)}

    arms = {"wide": {"size": 6, "state": widened, "noise": 0}, "slow": {"stride": 50, "noise": 0}}
    child = fork(parent.sel(noise=1), arms)
    grandchild = fork(child, {"back": {"drift": -2}})
    assert grandchild.metrics["first"].dims == ("arm", "parent_arm", "seed", "step")
    start = parent.sel(noise=1).metrics["first"].isel(step=-1)
    np.testing.assert_allclose(
        grandchild.metrics["first"][0, ..., -1] - start, [[-10] * 3, [-2] * 3], atol=1e-4
    )
    assert grandchild.sel(parent_arm="wide").state["position"].shape == (1, 3, 6)
    assert list(grandchild.config["parent"]["parent"]["arms"]) == ["wide", "slow"]


@pytest.mark.cpu
def test_a_stored_fork_extends_without_its_parent(parent, tmp_path):
    arms = {"moved": moved, "faster": {"drift": 3}}
    fork(parent, arms, evaluations=2, out=tmp_path, report=False)
    extended = scst.resume(tmp_path, Walk(), steps=200, progress=False, report=False)
    assert_same_run(extended, fork(parent, arms, steps=200, evaluations=4))


def test_an_arm_can_change_the_environment_and_the_rank():
    ppo = agents.two_step_ppo(initial_route=0.5).replace(num_envs=16, interventions=(), learning_rate=0)
    parent = scst.train(ppo, steps=32, progress=False)
    run = fork(parent, {"same": {}, "paid": {"env.delta": 100}, "wide": {"network.rank": 64}}, steps=32)
    returns = run.metrics["eval_return"].squeeze()
    assert 40 < returns.sel(arm="paid") - returns.sel(arm="same") < 60
    assert returns.sel(arm="wide") != returns.sel(arm="same")
    assert_identical(run.sel(arm="wide").state.params, parent.state.params)


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        ({}, "at least one"),
        ({"a": 3}, "dict of changes"),
        ({"a": {"drfit": 3}}, "Did you mean 'drift'"),
        ({"a": {"size": 4}}, r"does not fit arm 'a'.*position is float32\[3\] but should be float32\[4\]"),
        ({"a": {"interventions": [0.1]}}, "must be an Intervention"),
        ({"a": agents.Freeze()}, "interventions"),
    ],
)
def test_a_bad_arm_is_named(parent, arms, message):
    with pytest.raises(ConfigError, match=message):
        fork(parent, arms)


@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_a_seed_that_failed_in_the_parent_stays_failed():
    def mended(state):
        return state | {"position": jnp.zeros(3)}

    run = fork(scst.train(Walk(fails=1), 2, steps=100, progress=False), {"mended": mended})
    assert run.failures == [{"arm": "mended", "seed": 1, "step": 60}]
    assert run.metrics["first"].isnull().all("step").values.tolist() == [[False, True]]


def test_a_swept_field_that_an_arm_sets_is_labelled_as_the_parents(parent):
    assert list(fork(parent, {0: {"noise": 0}}).sel(arm=0).coords) == ["parent_noise", "seed"]
