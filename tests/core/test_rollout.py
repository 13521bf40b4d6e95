import numpy as np
import pytest
from toys import Corridor, Network, small_ppo

import scst_jax as scst
from scst_jax import ConfigError, agents

pytestmark = pytest.mark.unoptimized


@pytest.fixture(scope="module")
def run():
    return scst.train(small_ppo(Corridor(limit=70), network=Network()), 2, steps=64, progress=False)


def test_recorded_episodes_obey_the_environment_and_the_network(run):
    data = scst.rollout(run, 12, record=["encoder"])
    assert data["encoder"].dims[:3] == ("seed", "episode", "time")
    valid, place = data["valid"].values, data["info.place"].values
    assert data["length"].min() < 50 < data["length"].max()  # Some span two compiled segments.
    np.testing.assert_array_equal(np.isnan(place), ~valid)
    moves = (2 * data["action"].values - 1)[..., :-1]
    np.testing.assert_allclose(np.diff(place)[valid[..., 1:]], moves[valid[..., 1:]], atol=1e-5)
    np.testing.assert_allclose(
        data["return"], data["terminated"].sum("time") - 0.1 * data["length"], atol=1e-4
    )
    assert ((data["terminated"] | data["truncated"]).sum("time") == 1).all()

    layer = run.state.params["encoder"]
    inputs = np.concatenate([data["observation.clock"], data["observation.place"]], -1)
    expected = inputs @ layer["kernel"][:, None] + layer["bias"][:, None, None]
    np.testing.assert_allclose(data["encoder"], expected, atol=1e-2)


def test_forced_and_free_episodes_are_paired(run):
    free, forced = scst.rollout(run, 12), scst.rollout(run, 12, force=1, force_steps=None)
    assert (forced["length"] == 5).all()
    np.testing.assert_array_equal(forced["info.place"][..., 0], free["info.place"][..., 0])
    assert (scst.rollout(run, 12, draw=1)["info.place"][..., 0] != free["info.place"][..., 0]).all()


def test_forcing_a_route_gives_the_error_that_measure_trap_reports():
    run = scst.train(agents.two_step_ppo(64).replace(num_envs=16), steps=32, progress=False)
    data = scst.rollout(run, 20_000, force=1, actions="mean").isel(time=1)
    assert (data["info.branch"] == 1).all()
    error = (
        (data["action.control"].values - data["info.target"].values) ** 2 * data["info.active"].values
    ).sum(-1)
    measured = run.measure(agents.measure_trap)
    assert measured["error_e"].item() == pytest.approx(error.mean(), abs=4 * float(error.std()) / 100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"record": "encodr"}, "Did you mean 'encoder'"),
        ({"force": 2}, "from 0 to 1"),
        ({"episodes": 0}, "is 0"),
    ],
)
def test_bad_input_is_named(run, arguments, message):
    with pytest.raises(ConfigError, match=message):
        scst.rollout(run, **arguments)
