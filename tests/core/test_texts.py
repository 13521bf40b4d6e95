import functools
import hashlib
import http.server
import json
import threading

import pytest

from scst_jax import ConfigError, texts
from scst_jax.studies.fiber_protocol import FiberStudy
from scst_jax.texts import Text

ROWS = [
    Text('say "hi", then stop', "café", "train"),
    Text("1,5; or 2", "7", "validation"),
    Text("two lines", "café", "test"),
]
CLINC = json.dumps(
    {"train": [["a", "x"]], "val": [["b", "x"]], "test": [["c", "x"]], "oos_val": [["d", "oos"]]}
)


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **columns):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return texts.read(tmp_path / name, **columns)

    return read


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ","), ("utf-32", ";"), ("utf-16", "\t")])
def test_a_csv_as_a_spreadsheet_saves_it(read, encoding, delimiter):
    lines = [
        "My intents|||",
        "|||",
        "Label |id|Text|Split",
        'café|1|"say ""hi"", then stop"|Train',
        '7.0|2|"1,5; or 2"|dev',
        ' café|3|"two\nlines"|test',
        "|||",
    ]
    assert read("\r\n".join(lines).replace("|", delimiter).encode(encoding)) == ROWS


@pytest.mark.parametrize(("encoding", "line"), [("cp1251", 2), ("mac_cyrillic", 2), ("utf-16-le", 1)])
def test_an_unmarked_encoding_is_refused_and_not_guessed(read, encoding, line):
    with pytest.raises(ConfigError, match=f'line {line} is not UTF-8 text. Save the file as "CSV UTF-8"'):
        read("text,label,split\rпогода,x,dev\r".encode(encoding))  # noqa: RUF001


@pytest.mark.parametrize("delimiter", "\t;|")
def test_a_file_need_not_parse_with_another_delimiter(read, delimiter):
    content = 'label/text/split\nx/"Dear Sir,"/dev\ny/bye/dev\n'.replace("/", delimiter)
    assert [each.text for each in read(content)] == ["Dear Sir,", "bye"]
    with pytest.raises(ConfigError, match="the header lacks text"):
        read(content.replace("text", "query"))


def test_spaces_may_follow_a_closing_quotation_mark(read):
    content = 'text,label,split\n"a" ,x,dev\n"b ""c"" ,\nd"  , "x" ,"dev" \ne,x,dev'
    assert [each.text for each in read(content)] == ["a", 'b "c" , d', "e"]


def test_without_validation_a_fifth_of_the_training_texts_is_held_out(read):
    lines = [f"text {index},{y},{split}" for y in "ab" for split in ("train", "test") for index in range(10)]
    found = read("\n".join(["text,label,split", *lines]))
    for label in "ab":
        assert [sum(each[1:] == (label, split) for each in found) for split in texts.SPLITS] == [8, 2, 10]


def test_json_lines_with_other_field_names(read):
    objects = [{"query": t, "intent": int(y) if y == "7" else y, "split": s} for t, y, s in ROWS]
    content = "\r\n\r\n".join(map(json.dumps, objects))
    assert read(content, "data.jsonl", text="query", label="intent") == ROWS


def test_without_splits_a_fifth_is_held_out_twice_whatever_the_order(read):
    lines = [f"text {index % 10},{label}" for label in "ab" for index in range(20)]
    found = read("\n".join(["text,label", *lines]))
    assert sorted(found) == sorted(read("\n".join(["text,label", *lines[::-1]])))
    for label in "ab":
        counts = [len({t for t, y, s in found if (y, s) == (label, split)}) for split in texts.SPLITS]
        assert counts == [6, 2, 2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,x\nb,x\nb,x", "class 'x' has too few examples: 2"),
        ("a.csv", "sentence,label\na,x", "header lacks text"),
        ("a.csv", "text,label\nwell, hello,x", "line 2 has 3 cells"),
        ("a.csv", "text,label\na,\n", "line 2 has no label"),
        ("a.csv", 'label,text\nx,"open\nx,b\nx,c', "line 2 .* quotation mark"),
        ("a.csv", 'text,label\n"great,x\nfine,x\n"bad",y', "line 2 .* quotation mark"),
        ("a.csv", 'text\tlabel\n"great\tx\nthe 5" screen\ty', "line 2 .* quotation mark"),
        ("a.csv", '"Title\ntext,label\na,x', "line 1 .* quotation mark"),
        ("a.csv", "text,label,split\na,x,train\nb,x,test", "class 'x' has too few examples: 1"),
        ("a.csv", "text,label\na,Key\nb,key", "line 3: is the label 'key' the same as 'Key'"),
        ("a.csv", "text,label,split\na,x,holdout", "line 2 has the split 'holdout'"),
        ("a.csv", "text,label\n", "no examples"),
        ("a.jsonl", '{"text": "a", "label": ["x"]}', "line 1 has no label"),
        ("a.jsonl", '\n{"text": "a",', "line 2 is not JSON"),
        ("a.json", "{}", "SHA-256 checksum is 44136fa3"),
    ],
)
def test_a_bad_file_is_explained(read, name, content, message):
    with pytest.raises(ConfigError, match=rf"{name}.*{message}"):
        read(content, name)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a stand-in for CLINC150, whose address and checksum replace the real ones."""
    (tmp_path / "data_full.json").write_text(CLINC)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(texts, "CLINC_URL", f"http://127.0.0.1:{server.server_port}/data_full.json")
        monkeypatch.setattr(texts, "CLINC_SHA256", hashlib.sha256(CLINC.encode()).hexdigest())
        monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / name)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def unplug(server):
    server.shutdown()
    server.server_close()


def test_clinc_is_downloaded_once(server, tmp_path):
    expected = [Text("a", "x", "train"), Text("b", "x", "validation"), Text("c", "x", "test")]
    assert texts.read() == expected
    unplug(server)
    assert texts.read() == texts.read(tmp_path / "data_full.json") == expected


def test_a_bad_download_and_no_network_are_explained(server, tmp_path):
    (tmp_path / "data_full.json").write_text(CLINC + " ")
    with pytest.raises(ConfigError, match=r"wrong checksum.*--data PATH"):
        texts.read()
    unplug(server)
    with pytest.raises(ConfigError, match=r"could not be downloaded.*--data PATH"):
        texts.read()


def test_a_fiber_study_reads_the_columns_that_it_is_told(tmp_path, monkeypatch):
    (tmp_path / "mine.csv").write_text("query,intent\n" + "".join(f"text {n},greet\n" for n in range(5)))
    study = FiberStudy(text_column="query", label_column="intent")
    with pytest.raises(ConfigError, match="need your own"):
        study.validate()

    monkeypatch.setattr(texts, "prepare", lambda examples, *_, **__: examples)  # It would load a model.
    examples = study.replace(data=str(tmp_path / "mine.csv"))._data(study.backbone)
    assert [each[:2] for each in examples] == [(f"text {n}", "greet") for n in range(5)]
