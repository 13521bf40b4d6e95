import numpy as np
import pytest
import xarray as xr

from scst_jax import studies
from scst_jax.agents.doorkey import doorkey_ppo
from scst_jax.envs.config import ConfigError, override, validate
from scst_jax.studies.doorkey import CONDITIONS, DoorKeyStudy
from scst_jax.studies.doorkey_claims import ENDPOINTS, FAILURES, PANEL, PARENT, endings, reported_success
from scst_jax.studies.doorkey_report import DIAGNOSTICS


def the_papers_results():
    """The paper's success rates in the study's layout, with a constant for every other measurement."""
    coords = {"condition": list(CONDITIONS), "arm": [PARENT, *DoorKeyStudy().arms], "seed": range(3)}
    success = xr.DataArray(np.nan, coords, list(coords))
    for key in ENDPOINTS:
        success.loc[key] = reported_success(*key)
    others = [*DIAGNOSTICS, "return", "pickup", "opening", "excess_steps", "key_sensitivity", "parameters"]
    others += [f"train_{label}" for label in doorkey_ppo().logged_info]
    curve = success.sel(arm=PARENT, drop=True).expand_dims(step=[1, 2], axis=-1)
    return xr.Dataset({"success": success, "curve": curve} | dict.fromkeys(others, 0 * success + 0.6))


def test_the_transcribed_tables_give_the_papers_own_totals():
    def gains(first, second):
        return sum(
            (
                reported_success(name, f"{encoder}-{first}") > reported_success(name, f"{encoder}-{second}")
            ).sum()
            for name, encoder in PANEL
        )

    assert [gains("stage", "native"), gains("factor", "native"), gains("stage", "factor")] == [11, 7, 9]
    for exposure, counts in FAILURES.items():
        successes = sum(
            200 * reported_success(name, f"{encoder}-{exposure}").sum() for name, encoder in PANEL
        )
        assert (sum(counts), counts[-1]) == (2400, round(successes))


def test_the_full_grid_is_reported_and_the_papers_own_success_rates_are_accepted():
    study, results = DoorKeyStudy(), the_papers_results()
    claims = {claim.id: claim for claim in study.claims(results)}
    levels = [claim for name, claim in claims.items() if name.startswith(("success/", "factor-gain/"))]
    assert len(levels) == 11 + 12 + 3 + 4
    for claim in levels:
        assert claim.accepts[0] < claim.measured.value < claim.accepts[1]
        assert claim.measured.value == pytest.approx(claim.reported, abs=1e-4)
    assert claims["stage-gain/rank16-entropy/trainable"].measured.value == pytest.approx(0.305 - 0.225)
    assert [len(table.rows) for table in study.tables(results)] == [23, 12, 14, 10, 3]
    assert [picture.name for picture in study.figures(results)] == ["learning", "forks"]


def test_a_part_of_the_grid_stays_comparable_except_where_the_paper_pools():
    study = DoorKeyStudy(conditions=("rank16-entropy",))
    claims = {
        claim.id: claim for claim in study.claims(the_papers_results().sel(condition=["rank16-entropy"]))
    }
    assert claims["success/rank16-entropy/frozen-stage"].verdict(study.same_protocol) != "not comparable"
    assert claims["success/stage"].verdict(study.same_protocol) == "not comparable"
    assert not study.replace(fork_steps=2048).same_protocol


def test_endings_partition_the_episodes():
    shares = endings(xr.Dataset({"pickup": 0.9, "opening": 0.5, "success": 0.2}))
    np.testing.assert_allclose(list(shares.values()), [0.1, 0.4, 0.3, 0.2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conditions": ("rank16-entopy",)}, "Did you mean 'rank16-entropy'"),
        ({"encoders": ()}, "one or more different values"),
        ({"ppo.network.rank": 8}, "the study sets it"),
        ({"ppo.network.width": 64}, "rank is 128"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(ConfigError, match=message):
        validate(override(DoorKeyStudy(), changes))


@pytest.mark.slow
def test_forks_deliver_their_starts_and_frozen_arms_keep_their_code(tmp_path):
    changes = {"exposures": ("stage", "factor"), "fork_steps": 32_768, "ppo.rollout_steps": 128}
    results = studies.run("doorkey", tmp_path, "smoke", changes, progress=False).results.squeeze()
    native, stage, factor = (results.sel(arm=f"frozen-{name}") for name in ("native", "stage", "factor"))
    assert native["train_added"] == 0
    for arm in (stage, factor):
        assert 0.3 < arm["train_added_first"] / arm["train_first"] < 0.7
        assert arm["train_unlocked"] > native["train_unlocked"]
    assert factor["train_on_factor_board"] >= factor["train_added_first"]
    assert np.ptp(results["code_alignment"].values) < 1e-5 < np.ptp(results["hidden_alignment"].values)
