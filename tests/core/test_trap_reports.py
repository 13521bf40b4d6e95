import csv
import html
import json
import warnings

import pytest

from scst_jax import ConfigError
from scst_jax.trap_reports import diagnose_file, read_rewards

ACTIONS = ("stay", "go")


@pytest.fixture
def three_features(tmp_path):
    """The task of Section 2 as a file, under any names."""

    def write(stay="stay", go="go", key="key", door="door", wall="wall"):
        pairs = [(stay, key, wall), (stay, door, wall), (go, key, door), (go, key, wall)]
        with (tmp_path / "task.csv").open("w", encoding="utf-8", newline="") as file:
            rows = [("action", "feature_i", "feature_j", "probability"), *((*pair, 0.5) for pair in pairs)]
            csv.writer(file).writerows(rows)
        return tmp_path / "task.csv"

    return write


def findings(out):
    return json.loads((out / "summary.json").read_text())["actions"]


def test_the_report_of_theorem_1(three_features, tmp_path):
    verdicts, margins, witness = diagnose_file(three_features(), ["0", "0.3"], 2, out := tmp_path / "out")
    assert verdicts.rows == [
        ["stay", "yes", "proved", "0", "0", "0.9211", "2.798"],
        ["go", "no", "proved", "0.3", "0.3", "", ""],
    ]
    assert margins.rows[0] == ["stay", "go", "1", "0.7", "0.3", "0.3", "0.7", "0.3"]
    assert witness.rows == [["door", "key", "0", "0.5", "1", "1"]]
    stay, go = findings(out)
    assert (stay["trapped"], go["trapped"]) == (True, False)
    assert stay["overlap_penalty"] == pytest.approx((3 + 13.8**0.5) / 2.4, abs=1e-6)  # Proposition 18
    assert {path.name for path in (out / "figures").iterdir()} == {"returns.png", "witness-1.png"}
    assert "“stay” is a trap (proved)" in (out / "report.html").read_text("utf-8")


def test_no_trap_in_any_number_of_dimensions_past_the_features(three_features, tmp_path):
    verdicts, _ = diagnose_file(three_features(), ["go=0.3", "stay=0"], 10**9, tmp_path / "out")
    assert [row[:3] for row in verdicts.rows] == [["stay", "no", "proved"], ["go", "no", "proved"]]


def test_a_remedy_that_does_not_exist_is_said_not_to(tmp_path):
    rows = [f"S,{i},{j},0.25" for i, j in ("ac", "ad", "bc", "bd")]
    rows += [f"E,{i},{j},0.25" for i, j in ("ab", "ad", "bc", "cd")]
    (file := tmp_path / "matching.csv").write_text(
        "\n".join(["action,feature_i,feature_j,probability", *rows])
    )
    assert diagnose_file(file, ["0", "0.5"], 2, tmp_path / "out")[0].rows[0][-1] == "none does"
    assert findings(tmp_path / "out")[0]["overlap_penalty"] is None


def test_names_stay_text(three_features, tmp_path):
    names = ["<b>stay</b> $\\frac$", "{{ go }} & ../x", "鍵", "$x^$", "a, b " * 50 + "c"]
    with warnings.catch_warnings(
        action="error", category=UserWarning
    ):  # of missing glyphs, or a collapsed layout
        diagnose_file(three_features(*names), ["0", "0.3"], 2, out := tmp_path / "out")
    page = (out / "report.html").read_text("utf-8")
    assert "<b>" not in page
    assert all(html.escape(name) in page for name in names[:4])
    assert [each["action"] for each in findings(out)] == names[:2]


def test_an_existing_folder_is_left_alone(three_features, tmp_path):
    file = three_features()
    with pytest.raises(ConfigError, match="already exists"):
        diagnose_file(file, ["0", "0.3"], 2, tmp_path)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    ("names", "rewards", "dim", "message"),
    [
        ({}, ["0", "1"], 0, "--dim must be at least 1, got 0"),
        ({}, ["0"], 2, r"one value for each action \('stay', 'go'\), got 1"),
        ({}, ["0", "go=1"], 2, "mixes numbers with ACTION=VALUE"),
        ({}, ["stay=0", "goo=1"], 2, "no pairs. Unknown action 'goo'. Did you mean 'go'"),
        ({}, ["stay=0", "stay=1"], 2, "'stay' twice"),
        ({}, ["stay=0"], 2, "no value for 'go'"),
        ({}, ["0", "inf"], 2, "reward of 'go' must be a finite number"),
        ({}, ["0", "1,500"], 2, "such as 0.5, got '1,500'"),
        ({"door": "wall"}, ["0", "1"], 2, "line 3: .* self-pair"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(three_features, tmp_path, names, rewards, dim, message):
    with pytest.raises(ConfigError, match=message):
        diagnose_file(three_features(**names), rewards, dim, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["stay,a,b,1"], "needs two actions, but there is only 'stay'"),
        (
            [f"a{i % 4},f{i},f{i + 1},0.001" for i in range(511)],
            "4 actions with 512 features are past the limit",
        ),
    ],
)
def test_a_task_that_is_too_small_or_too_large_is_refused(tmp_path, rows, message):
    (file := tmp_path / "task.csv").write_text("\n".join(["action,feature_i,feature_j,probability", *rows]))
    with pytest.raises(ConfigError, match=message):
        diagnose_file(file, ["0"] * 4, 2, tmp_path / "out")


@pytest.mark.parametrize("words", [["-1", "0.5"], ["-1,0.5"], ["-1,", ".5"], ["go = 0.5", "stay=-1e0"]])
def test_rewards_by_order_or_by_name(words):
    assert read_rewards(words, ACTIONS) == [-1, 0.5]


def test_a_name_may_hold_an_equals_sign():
    assert read_rewards(["k=2=0.5", "k=1=0"], ("k=1", "k=2")) == [0, 0.5]
