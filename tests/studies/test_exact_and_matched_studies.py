"""The `phase-diagram`, `matching`, `dimensions` and `controller-probes` studies."""

import jax
import numpy as np
import pytest
import xarray as xr

from scst_jax import studies, theory
from scst_jax.envs.config import ConfigError
from scst_jax.studies.matched_runs import CODE, Task
from scst_jax.studies.seed_threads import each_seed
from scst_jax.theory.continuations import Design, Schedule


def test_continuations_keep_the_labels_of_their_codes_and_starts():
    # Appendix L.1's two constructed codes, whose losses are 0.18 on their own branch and 1.18 on the other.
    codes = xr.DataArray(
        [np.eye(2)[:, [0, 0, 1, 1]], np.eye(2)[:, [0, 1, 0, 1]]], {"fitted": ["S", "E"]}, ("fitted", *CODE)
    )
    starts = xr.DataArray([[0.5, 0.5], [0.05, 0.95]], {"start": ["common", "local"], "fitted": ["S", "E"]})
    frozen = Schedule(Design(4), Design(4), 2, 1, 0.0, 0.0, 0.9, 40.0, 0.0)
    runs = Task(theory.matching_complement(2).laws, 0.5, 0.3).learn_on(
        jax.random.key(0), codes, starts, frozen
    )
    local = runs.sel(start="local", step=2)
    np.testing.assert_allclose(local["policy"], [0.05, 0.95], atol=1e-6)
    np.testing.assert_allclose(local["gap"], [-0.5, 1.5], atol=1e-6)
    np.testing.assert_allclose(local["return"], [-0.205, 0.245], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("phase-diagram", {"delta": 1.0}, "delta is 1.0"),
        ("phase-diagram", {"width_deltas": (0.3, 1.2)}, "width_deltas is"),
        ("phase-diagram", {"noise_variances": (0.0,)}, "noise_variances is"),
        ("matching", {"exposures": (0.5,)}, "not unique"),
        ("matching", {"exposures": (0.405,)}, "whole number"),
        ("matching", {"steps": 30}, "multiple of record_every"),
        ("dimensions", {"dims": (3,)}, "3 equal groups"),
        ("dimensions", {"features": ()}, "features is"),
        ("controller-probes", {"probe.noise": 0.2}, "the study sets it"),
        ("controller-probes", {"steps": 512}, "probe.minibatches"),
    ],
)
def test_a_bad_protocol_is_refused_before_anything_is_written(name, changes, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        studies.run(name, tmp_path / "run", "paper", changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phase-diagram", "matching"])
def test_the_full_protocol_bears_out_the_paper(name, tmp_path):
    claims = studies.run(name, tmp_path, "paper").summary["claims"]
    # An extreme over a few fits varies too much with the platform's rounding and draws to be pinned.
    means = [claim for claim in claims if claim["id"] not in ("overlap-error", "fitting-excess")]
    assert {claim["verdict"] for claim in means} == {"agrees"}


def test_every_seed_gets_the_callers_precision():
    with jax.enable_x64(True):
        found = each_seed(lambda _: xr.Dataset({"bytes": jax.numpy.zeros(()).dtype.itemsize}), 3)
    assert found["bytes"].values.tolist() == [8, 8, 8]
