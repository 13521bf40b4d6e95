import sys
import time

import pytest

from scst_jax.benchmarks import harness

SCRIPT = """
import json, sys, time
settings = json.loads(sys.argv[1])
for changes in settings["series"]:
    row = {"compile_seconds": 0, "run_seconds": settings["seconds"], "outcomes": [], "changes": changes}
    print(json.dumps(row), flush=True)
time.sleep(settings.get("sleep", 0))
"""


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    (tmp_path / "roof.py").write_text("""print('{"flops": 1e9, "device": "cpu"}')""")
    (tmp_path / "work.py").write_text(SCRIPT)
    monkeypatch.setattr(harness, "HERE", tmp_path)


def test_a_peer_is_compared_with_our_row_of_the_same_size():
    sides = (harness.Contender(name, "work.py", {"seconds": t}) for name, t in (("ours", 2), ("peer", 6)))
    case = harness.Case("", {"series": [{"seeds": 1}, {"seeds": 10}]}, tuple(sides), lambda s: s["seeds"])
    table = harness.table("", case, harness.measure(case, None))
    assert [row[table.columns.index("our lead")] for row in table.rows] == ["", "", "3.0x", "3.0x"]


def test_a_script_is_stopped_at_the_deadline_and_keeps_its_rows():
    settings = {"series": [{"seeds": 1}], "seconds": 1, "sleep": 3_600}
    assert len(harness.launch(sys.executable, "work.py", settings, False, time.monotonic() + 3)) == 1
    assert harness.launch(sys.executable, "work.py", settings, False, time.monotonic()) == []
