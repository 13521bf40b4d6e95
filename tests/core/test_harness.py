import pytest

from scst_jax.benchmarks import harness

SCRIPT = """
import json, sys, time
settings = json.loads(sys.argv[1])
for changes in settings["series"]:
    row = {"compile_seconds": 0, "run_seconds": settings["seconds"], "outcomes": [], "changes": changes}
    print(json.dumps(row | {"device": settings["device"]}), flush=True)
time.sleep(settings.get("sleep", 0))
"""


ROOF = {"flops": 1e9, "device": "cpu", "cores": 1}


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    (tmp_path / "work.py").write_text(SCRIPT)
    monkeypatch.setattr(harness, "HERE", tmp_path)


def case(**sides):
    contenders = tuple(harness.Contender(name, "work.py", changes) for name, changes in sides.items())
    settings = {"series": [{"seeds": 1}, {"seeds": 10}], "seconds": 2, "device": "cpu"}
    return harness.Case("", settings, contenders, lambda settings: settings["seeds"])


def test_a_peer_is_compared_with_our_row_of_the_same_size():
    both = case(ours={}, peer={"seconds": 6})
    table = harness.table("", both, harness.measure(both, ROOF, None))
    assert [row[table.columns.index("our lead")] for row in table.rows] == ["", "", "3.0x", "3.0x"]


def test_a_contender_that_stops_early_keeps_its_rows_and_spares_the_others():
    sides = case(slow={"sleep": 3_600}, broken={"sleep": -1}, elsewhere={"device": "abacus"})
    measured = harness.measure(sides, ROOF, None, seconds=9)
    assert [row["name"].split(",")[0] for row in measured["contenders"]] == ["slow"] * 2 + ["broken"] * 2
    assert [fault.split(",")[0] for fault in measured["faults"]] == [
        "slow ran out of time.",
        "broken failed",
        "elsewhere ran on abacus",
    ]
