import json

import jax
import pytest

import scst_jax as scst
from scst_jax import studies
from scst_jax.envs.config import validate

pytestmark = pytest.mark.unoptimized

SLOW = {"chaser", "control", "crafter", "doorkey", "high-dimensional", "sequential"}
"""Each takes half a minute or more to compile."""
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in studies.STUDIES]


@pytest.fixture(autouse=True)
def release_programs():
    """One study compiles as much as a whole module of other tests."""
    yield
    jax.clear_caches()


@pytest.mark.parametrize("name", NAMES)
def test_its_smoke_preset_runs_and_resumes_without_training_again(name, tmp_path):
    found = studies.run(name, tmp_path, "smoke", progress=False)
    claims = json.loads((tmp_path / "summary.json").read_text())["claims"]
    assert 0 < len(claims) == len({claim["id"] for claim in claims})
    assert all({"source", "reported", "measured", "interval", "verdict"} <= claim.keys() for claim in claims)
    assert "data:image/png" in (tmp_path / "report.html").read_text()

    if (tmp_path / "runs").exists():
        (tmp_path / "results.nc").unlink()
        assert scst.resume(tmp_path, callback=pytest.fail).results.identical(found.results)


@pytest.mark.parametrize("name", NAMES)
def test_its_paper_preset_is_its_default(name):
    study = studies.find(name)
    assert list(study.presets) == ["smoke", "quick", "paper"]
    assert study.presets["paper"].changes == {}
    validate(study.preset("quick"))
