import numpy as np
import pytest
import xarray as xr

from scst_jax.envs.config import ConfigError, validate
from scst_jax.studies import control_findings
from scst_jax.studies.control import ControlStudy


def test_claims_pair_the_seeds_and_hold_returns_to_the_papers_own_interval():
    returns = {"baseline": [690, 695, 700], "phase-replay": [700, 706, 709], "overlap-0.003": [390, 396, 399]}
    coords = {"learner": ["tdmpc2"], "task": ["dmc/finger-turn-hard"], "arm": [*returns], "seed": range(3)}
    results = xr.Dataset({"return": xr.DataArray(np.float32([[[*returns.values()]]]), coords)})
    claims = {
        each.id.removeprefix("tdmpc2-finger-turn-hard-"): each for each in control_findings.claims(results)
    }
    assert claims["baseline-return"].accepts == pytest.approx(
        694.9 + 4.303 * 15.2 / 3**0.5 * np.array([-1, 1]), rel=1e-4
    )
    assert {name: claim.verdict(True) for name, claim in claims.items()} == {
        "baseline-return": "agrees",
        "phase-replay-return": "agrees",
        "phase-replay-gain": "agrees",
        "overlap-0.003-return": "disagrees",
        "overlap-0.003-gain": "disagrees",
    }


def test_the_arms_are_appendix_qs():
    parent, arms = ControlStudy().protocol("sac", "dmc/hopper-hop")
    assert [
        parent.target_entropy,
        *(arms[f"{each}-entropy"]["target_entropy"] for each in ("more", "most")),
    ] == [-4, -2, 0]
    _, arms = ControlStudy().protocol("tdmpc2", "dmc/hopper-hop")
    assert [arms[f"{each}-entropy"]["entropy_coef"] for each in ("more", "most")] == pytest.approx(
        [2e-4, 5e-4]
    )


def test_a_task_without_phases_is_refused_before_any_training():
    with pytest.raises(ConfigError, match="Unknown info label 'phase'"):
        validate(ControlStudy(tasks=("gymnax/Pendulum-v1",), learners=("sac",)))
