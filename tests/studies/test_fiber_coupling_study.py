import pytest

from scst_jax import studies

pytestmark = [pytest.mark.slow, pytest.mark.unoptimized]


@pytest.mark.parametrize(
    ("condition", "claim"),
    [
        ("distillation", "whole-distillation"),
        ("sgdw", "nonzero-sgdw"),
        ("sgdw-matched", "activation-sgdw-matched"),
        ("retention", "telescoped"),
    ],
)
def test_each_further_condition_makes_its_claims(condition, claim, tmp_path):
    found = studies.run("fiber-coupling", tmp_path, "smoke", {"conditions": (condition,)}, progress=False)
    assert claim in {each["id"] for each in found.summary["claims"]}
