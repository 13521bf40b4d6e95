import jax
import numpy as np
import pytest
import xarray as xr

from scst_jax import agents, analysis, studies
from scst_jax.envs.config import ConfigError, validate
from scst_jax.studies import chaser_claims, chaser_recordings
from scst_jax.studies.chaser import ChaserStudy
from scst_jax.studies.chaser_recordings import Players


def test_a_removal_folded_into_the_head_equals_removal_from_the_activity():
    rng = np.random.default_rng(0)
    head = {"kernel": rng.normal(size=(2, 6, 4)), "bias": rng.normal(size=(2, 4))}
    state = agents.PPOState({"heads": {"logits": head}}, *[None] * 8)
    basis, mean, scale = np.linalg.qr(rng.normal(size=(6, 2)))[0], rng.normal(size=6), rng.uniform(1, 2, 6)
    changed = chaser_recordings.without(Players(None, state), analysis.Subspace(basis, mean, scale))
    folded, h = changed.state.params["heads"]["logits"], rng.normal(size=(5, 6))
    kept = mean + scale * (((h - mean) / scale) @ (np.eye(6) - basis @ basis.T))
    expected = kept @ head["kernel"][0] + head["bias"][0]
    np.testing.assert_allclose(h @ folded["kernel"][0] + folded["bias"][0], expected, atol=1e-4)
    np.testing.assert_array_equal(folded["kernel"][1], head["kernel"][1])


def test_the_collision_ratio_is_a_geometric_mean_that_counts_failed_seeds():
    values = [[[8.0], [18.0], [np.nan]], [[2.0], [2.0], [2.0]]]
    coords = {"task": ["social", "non-social"], "seed": [0, 1, 2], "networks": ["trained"]}
    ratio = chaser_claims.collision_ratio(xr.Dataset({"chaser_collisions": (list(coords), values)}, coords))
    assert (ratio.value, ratio.seeds, ratio.dropped) == (pytest.approx(6), 2, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ("rnn", "lstm")}, "Unknown architecture"),
        ({"architectures": ()}, "one or more"),
        ({"updates": 500}, "must be below updates"),
        ({"width": 8}, "must be below the width"),
        ({"steps": 600}, "from 2 to 512"),
        ({"draws": 5}, "at least 19"),
    ],
)
def test_bad_protocols_are_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        validate(ChaserStudy().replace(**changes))


@pytest.mark.slow
def test_recordings_pair_activity_with_the_coming_step_and_no_memory_is_a_zero_recurrence():
    pair = agents.chaser_ppo(width=8)
    state = jax.device_get(jax.jit(pair.init)(jax.random.key(0)))
    found = chaser_recordings.record(Players(pair, state), 4, 60)
    cells = found.before["places"] @ [10, 1]
    np.testing.assert_array_equal(found.observation.indices[..., 0], cells)
    moved = np.diff(cells, axis=1)
    assert ((moved == 0) | (moved == np.array([-10, 1, 10, -1])[found.action[:, :-1]])).all()
    np.testing.assert_array_equal(found.after["places"][:, :-1], found.before["places"][:, 1:])
    replayed = chaser_recordings.replay(Players(pair, state), found.observation)
    np.testing.assert_allclose(replayed, found.features, atol=1e-6)

    other = chaser_recordings.record(Players(pair, state, seed=1), 4, 60)
    assert not np.array_equal(other.action, found.action)

    recurrent = state.params["recurrent"] | {"kernel": 0 * state.params["recurrent"]["kernel"]}
    zeroed = state._replace(params=state.params | {"recurrent": recurrent})
    forgetful, expected = (
        chaser_recordings.record(each, 4, 60) for each in (Players(pair, state, True), Players(pair, zeroed))
    )
    np.testing.assert_array_equal(forgetful.features, expected.features)
    assert not np.allclose(forgetful.features, found.features)


@pytest.mark.slow
def test_social_rnn_chasers_collide_over_twice_as_often(tmp_path):
    changes = {"architectures": ("rnn",), "seeds": 1, "first_seed": 200, "draws": 19, "animated_steps": 3}
    found = studies.run("chaser", tmp_path, "quick", changes, progress=False)
    trained = found.results.sel(networks="trained").squeeze()
    social, control = trained["chaser_collisions"].values
    assert social > 2 * control
    assert trained["dimensions"].sel(task="social") > 0
    assert (tmp_path / "figures" / "episode.gif").read_bytes().startswith(b"GIF")
