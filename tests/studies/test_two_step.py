import pytest

from scst_jax import studies


@pytest.mark.slow
def test_the_quick_preset_shows_the_trap(tmp_path):
    claims = studies.run("two-step", tmp_path, progress=False).summary["claims"]
    measured = {claim["id"]: claim["measured"] for claim in claims}
    assert measured["trapped/rank2-low"] >= 0.75
    assert measured["trapped/rank2-high"] == measured["trapped/rank64-low"] == 0
    assert measured["gap/rank2-low"] < 0 < measured["gap/rank2-high"]
    assert measured["return/rank2-low"] < measured["return/rank2-high"] < measured["return/rank64-low"]
