import math

import pytest

from scst_jax import studies
from scst_jax.envs.config import override
from scst_jax.stats import Estimate
from scst_jax.studies.claims import Claim, above, near


@pytest.mark.parametrize(
    ("measured", "accepts", "verdict"),
    [
        (Estimate(1, 0.95, 1.1, 8), near(1, 0.1), "agrees"),
        (Estimate(1, 0.85, 1.05, 8), near(1, 0.1), "inconclusive"),
        (Estimate(1.3, 1.2, 1.4, 8), near(1, 0.1), "disagrees"),
        (Estimate(1, math.nan, math.nan, 1), near(1, 0.1), "inconclusive"),
        (0.0, above(0), "disagrees"),
        (1e-9, above(0), "agrees"),
        (1.0, None, "not comparable"),
    ],
)
def test_a_verdict_follows_the_whole_interval(measured, accepts, verdict):
    claim = Claim("id", "Table 1", "", 1.0, measured, accepts)
    assert claim.verdict(same_protocol=True) == verdict
    assert claim.verdict(same_protocol=False) == "not comparable"


def test_only_the_sample_size_may_differ_from_the_source():
    study = studies.find("two-step")
    assert study.preset("quick").same_protocol
    assert not study.preset("smoke").same_protocol
    assert not override(study(), {"ppo.env.delta": 0.2}).same_protocol
