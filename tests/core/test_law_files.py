import numpy as np
import pytest

from scst_jax import ConfigError, law_files
from scst_jax.law_files import read_laws

HEADER = "action,feature_i,feature_j,probability\n"
CLEAN = HEADER + "stay,clé,wall,0.5\nstay,door,wall,0.5\ngo,clé,door,0.25\ngo,clé,wall,0.75\n"
LAWS = [[[0, 0, 0.5], [0, 0, 0.5], [0.5, 0.5, 0]], [[0, 0.25, 0.75], [0.25, 0, 0], [0.75, 0, 0]]]


@pytest.fixture
def read(tmp_path):
    def read(content, **limits):
        path = tmp_path / "laws.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_laws(path, **limits)

    return read


def each_row(change):
    return "".join(change(line.split(",")) + "\n" for line in CLEAN.splitlines())


SAME_TASK = {
    "clean": CLEAN,
    "CSV UTF-8 from Excel": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Unicode text from Excel": CLEAN.replace(",", "\t").encode("utf-16"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": each_row(lambda cells: ",".join(f'"{cell}"' for cell in cells)).replace(
        ".", ","
    ),
    "title and empty rows": "Laws, by action,,\n,,,\n" + CLEAN.replace("\ngo", "\n,,,\n\ngo"),
    "other columns": each_row(lambda cells: ",".join(["", *cells[::-1], "note", ""])),
    "typed header": CLEAN.replace(HEADER, "Action, Feature i, Feature J , PROBABILITY\n"),
    "repeated header": CLEAN.replace("\ngo", f"\n{HEADER}go", 1),
    "unseen differences": CLEAN.replace("clé", " cle\u0301\xa0", 1).replace("wall", "wall\u200b", 1),
    "number formats": CLEAN.replace("0.5", "5.00E-01").replace("0.25", "1/4").replace("0.75", "75 %"),
    "a whole matrix": CLEAN + "stay,wall,clé,0.5\nstay,wall,wall,0\nstay,door,clé,0\n",
}


@pytest.mark.parametrize("content", SAME_TASK.values(), ids=SAME_TASK)
def test_files_as_they_are_saved_give_the_same_laws(read, content):
    task = read(content)
    assert task.laws.tolist() == LAWS
    assert task.actions == ("stay", "go")
    assert task.features == ("clé", "door", "wall")


def test_numbered_features_keep_their_order(read):
    task = read(HEADER + "".join(f"0,{i},{i - 1},{i / 100}\n" for i in range(11, 0, -1)))
    assert task.features == tuple(map(str, range(12)))
    np.testing.assert_array_equal(np.diag(task.laws[0], 1), np.arange(1, 12) / 100)


def test_indices_saved_with_decimals_are_the_same_indices(read):
    task = read(HEADER + "0.0,0,1.00,0.5\n0,1,2.0,0.5\n")
    assert (task.actions, task.features) == (("0",), ("0", "1", "2"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("go,door,wall,-0.1", r"line 6: .*'-0.1' \(action 'go', pair \('door', 'wall'\)\) is negative"),
        ("go,door,wall,50", "line 6: .*'50' .*'door', 'wall'.* out of range"),
        ("go,door,door,0.1", "line 6: .*'door', 'door'.* self-pair"),
        ("go,door,clé,0.3", "line 6: .*'door', 'clé'.* asymmetric: line 4 gives the reversed pair 0.25"),
        ("go,clé,door,0.25", "line 6: .* repeats the pair of line 4"),
        ("wait,door,wall,0", "the action 'wait' has no pairs"),
        ("go,door,wall,#DIV/0!", "line 6: .*'#DIV/0!'.* not a number"),
        ("go,door,wall,nan", "not a number"),
        ("go,door,wall,1/0", "not a number"),
        ("go,door,wall,0,5", "line 6 has 5 cells, but the header has 4"),
        (",door,wall,0.5", "line 6 has no action"),
        ("Total,,,2", "line 6 has no feature_i"),
        ("go,door", "line 6 has no feature_j"),
        ("go,Door,wall,0.1", "line 6: is the feature 'Door' the same as 'door'"),
        ("go,\uff44oor.,wall,0.1", "the same as 'door'"),
        ("go,1,01,0.1", "is the feature '01' the same as '1'"),
        ("go,\x1b[31m,wall,0.1", "not a printable name"),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(ConfigError, match=message):
        read(CLEAN + row)


UNREADABLE = {
    "no header was found": "",
    "the header lacks probability": CLEAN.replace("probability", "p"),
    "two columns called action": CLEAN.replace("probability", "probability,Action"),
    "no rows below the header": HEADER,
    'line 6 is not UTF-8 text. Save the file as "CSV UTF-8"': CLEAN.encode() + b"go,cl\xe9,x,0.1",
    "line 2 is not UTF-8 text": CLEAN.encode("cp1252"),
    "workbook": b"PK\x03\x04\x14\x00",
    "line 6 is not CSV": CLEAN + '"go' + ",a,b,0.1\n" * 20_000,
}


@pytest.mark.parametrize("message", UNREADABLE)
def test_an_unreadable_file_says_why(read, message):
    with pytest.raises(ConfigError, match=f"laws.csv: .*{message}"):
        read(UNREADABLE[message])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.csv: .*No such file"):
        read_laws(tmp_path / "absent.csv")


def test_reading_stops_at_the_first_line_past_a_limit(read, monkeypatch):
    with pytest.raises(ConfigError, match="line 3: there are more features than the limit of 2"):
        read(CLEAN, most_features=2)
    with pytest.raises(ConfigError, match="line 4: there are more actions than the limit of 1"):
        read(CLEAN, most_actions=1)
    monkeypatch.setattr(law_files, "MOST_BYTES", 2**20)
    with pytest.raises(ConfigError, match="larger than the limit of 1 MB"):
        read(CLEAN + "\n" * 2**20)
