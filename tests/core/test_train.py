import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Walk, assert_same_run, small_ppo

import scst_jax as scst
from scst_jax import ConfigError


def train(learner=None, seeds=3, steps=200, **options):
    return scst.train(learner or Walk(), seeds, steps=steps, **{"progress": False} | options)


def test_a_sweep_labels_every_combination():
    run = train(Walk(noise=0), [4, 2], sweep={"drift": [1, -2], "stride": [10, 20]}, evaluations=2)
    first = run.metrics["first"]
    assert first.dims == ("drift", "stride", "seed", "step")
    assert run.coords["seed"] == [4, 2]
    expected = first["drift"] * first["step"] / first["stride"]
    np.testing.assert_array_equal(first, expected.broadcast_like(first))
    assert run.state["position"].shape == (2, 2, 2, 3)
    assert run.sel(drift=-2, stride=20).learner == Walk(-2, 0, stride=20)


def test_training_metrics_average_the_updates_since_the_last_evaluation():
    np.testing.assert_array_equal(train(evaluations=2).metrics["iteration"], [[4.5, 14.5]] * 3)


def test_a_budget_is_rounded_up_and_stated():
    with pytest.warns(UserWarning, match="10,000 steps rounded up to 10,112"):
        run = train(Walk(noise=0, stride=128), steps=10_000, evaluations=7)
    assert run.metrics.sizes["step"] == 7
    assert run.metrics["step"][-1] == 10_112
    np.testing.assert_array_equal(128 * run.metrics["first"][0], run.metrics["step"])


def test_steps_count_past_32_bits(tmp_path):
    train(Walk(stride=2**30), steps=5 * 2**30, out=tmp_path, report=False, checkpoint_every=None)
    assert scst.load(tmp_path).metrics["step"].values.tolist() == [n * 2**30 for n in range(1, 6)]


def test_a_new_seed_rate_or_budget_compiles_nothing(compilations):
    train(small_ppo(epochs=1), steps=64)
    assert compilations.count("jit(train)") == 1
    compilations.clear()
    for rate in (0.1, np.float32(0.1), np.array(0.2), 0):
        train(small_ppo(epochs=1, learning_rate=rate), [9], steps=640, sweep={"env.cost": [0.1, 0.2]})
    assert not compilations


@pytest.mark.parametrize("block_size", [1, 3])
def test_a_seed_that_turns_nan_is_named_and_the_others_finish(block_size):
    with pytest.warns(RuntimeWarning, match="1 of 8 seeds.*seed 3, step 60"):
        run = train(Walk(fails=3), 8, evaluations=4, block_size=block_size)
    assert run.failures == [{"seed": 3, "step": 60}]
    np.testing.assert_array_equal(run.metrics["iteration"].sel(seed=3), [2, np.nan, np.nan, np.nan])
    others = [0, 1, 2, 4, 5, 6, 7]
    sound = train(Walk(fails=99), 8, evaluations=4, block_size=block_size)
    assert_same_run(run.sel(seed=others), sound.sel(seed=others))


def test_the_callback_and_own_metrics_see_every_evaluation(capsys):
    rows = []
    own = {
        "last": lambda walk, state, key: state["position"][-1],
        "of": lambda walk, *_: {"drift": walk.drift},
    }
    run = train(
        sweep={"drift": [2.0]}, steps=2000, evaluations=100, metrics=own, callback=rows.append, progress=True
    )
    assert len(rows) == 300
    for row in rows:
        assert row["last"] == run.metrics["last"].sel({name: row[name] for name in ("drift", "seed", "step")})
    np.testing.assert_array_equal(run.metrics["last"].isel(step=-1), run.state["position"][..., -1])
    assert (run.metrics["of_drift"] == 2).all()
    assert capsys.readouterr().err.count("100%") == 1


def test_train_fn_is_the_same_loop_as_a_pure_function():
    state, metrics = jax.jit(jax.vmap(scst.train_fn(Walk(), 200)))(jax.vmap(jax.random.key)(jnp.arange(3)))
    run = train()
    np.testing.assert_allclose(state["position"], run.state["position"], atol=1e-5)
    np.testing.assert_allclose(metrics["first"], run.metrics["first"], atol=1e-5)
    np.testing.assert_array_equal(metrics["step"][0], run.metrics["step"])


def test_train_fn_can_be_differentiated_in_a_coefficient():
    assert jax.grad(lambda x: scst.train_fn(Walk(x), 200)(jax.random.key(0))[0]["position"][0])(1.0) == 20


def test_seeds_run_in_groups_that_fit_and_come_back_in_order():
    walk = Walk(size=10_000)
    grouped = train(walk, 100, steps=20, block_size=100, memory=2e6)
    assert 1 < grouped.config["environment"]["block_size"] < 50
    np.testing.assert_allclose(
        grouped.state["position"], train(walk, 100, steps=20).state["position"], atol=1e-5
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": 0}, "seeds is 0"),
        ({"seeds": []}, "seeds is empty"),
        ({"seeds": [1, 1]}, "holds 1 2 times"),
        ({"seeds": [-1]}, "seeds holds -1"),
        ({"seeds": 10**9}, "at most 1,000,000"),
        ({"steps": 0}, "steps is 0"),
        ({"steps": 1e30}, "past the limit"),
        ({"sweep": {"drfit": [1]}}, "Did you mean 'drift'"),
        ({"sweep": {"drift": 1}}, "must be a list"),
        ({"sweep": {"drift": [1, np.nan]}}, "drift is nan"),
        ({"metrics": {"first": lambda *_: 0.0}}, "named 'first'"),
        ({"metrics": {"all": lambda _, state, key: state["position"]}}, "must be a scalar"),
        ({"metrics": {"steps_done": lambda *_: 0.0}}, "named 'steps_done'"),
        ({"metrics": {"δ": lambda *_: 0.0}}, "ASCII"),
        ({"learner": Walk}, "must be a learner"),
        ({"learner": Walk(size=10**9), "memory": 1e9}, "One seed needs about 12.0 GB, but 1.0 GB"),
        ({"progres": False}, "Did you mean 'progress'"),
    ],
)
def test_bad_input_is_refused_before_compiling_or_writing(arguments, message, tmp_path, compilations):
    with pytest.raises(ConfigError, match=message):
        train(out=tmp_path / "run", **arguments)
    assert not compilations
    assert not (tmp_path / "run").exists()


def test_an_existing_folder_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="already exists"):
        train(out=tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
