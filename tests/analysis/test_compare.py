import json
import pickle

import numpy as np
import pytest

from scst_jax import analysis
from scst_jax.benchmarks.plsc_errors import Design, simulate
from scst_jax.cli import main
from scst_jax.comparison_reports import read_array


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_report_gives_the_librarys_results_and_counts_what_it_left_out(pair, key, tmp_path, capsys):
    (x, y), kept = pair, np.arange(20) != 6
    labels = x[..., 0] > 0
    x[2], x[..., 4], y[..., 7] = np.nan, 1, np.nan
    for name, array in {"a&b": x, "y": y, "mask": kept, "labels": labels}.items():
        np.save(name, array)
    flags = ["--mask", "mask.npy", "--labels", "labels.npy", "--drop-missing", "--out", "out"]
    assert main(["compare", "a&b.npy", "y.npy", *flags]) == 0
    summary, options = (
        json.loads((tmp_path / "out/summary.json").read_text()),
        {"mask": kept, "drop_missing": True},
    )
    found = analysis.plsc(x, y, key=key, **options)
    assert (summary["significant"], summary["top_correlation"]) == (2, found.top_correlation)
    assert summary["cka"] == analysis.cka(x, y, **options)
    assert summary["decoding"]["x"]["balanced_accuracy"] > 0.9
    with np.load("out/dimensions.npz") as saved:
        np.testing.assert_array_equal(saved["x_loadings"], found.x_loadings)
    page = (tmp_path / "out/report.html").read_text()
    for row in (
        ["episodes", 18, 2, "2, 6"],
        ["units of x, a&amp;b.npy", 11, 1, 4],
        ["units of y, y.npy", 8, 1, 7],
    ):
        assert "".join(f"<td>{cell}</td>" for cell in row) in page
    assert page.count("<img") == page.count('src="data:image/png') == 2
    assert "2 shared dimensions are significant" in capsys.readouterr().out
    assert main(["compare", "a&b.npy", "y.npy", *flags]) == 1


def test_recordings_that_drift_together_get_a_caution(rng, capsys):
    for name, array in simulate(rng, Design()).items():
        np.save(name, array + np.arange(20)[:, None, None] / 3)
    assert main(["compare", "x.npy", "y.npy"]) == 0
    assert "drifts from start to end in both" in capsys.readouterr().out


def test_a_weak_test_and_swapped_axes_get_cautions(rng, capsys):
    for name, array in simulate(rng, Design(8, 11, ragged=True)).items():
        np.save(name, array)
    assert main(["compare", "x.npy", "y.npy", "--mask", "mask.npy"]) == 0
    text = capsys.readouterr().out
    assert "can miss even a strong dimension" in text
    assert "more units than steps" in text


def test_arrays_are_read_however_numpy_saved_them(pair, tmp_path):
    x = pair[0].round()
    np.savez_compressed("one", x)
    np.save("other", np.asfortranarray(x.astype(">i2")))
    for name in ("one.npz", "other.npy"):
        assert analysis.cka(read_array(tmp_path / name), pair[1]) == pytest.approx(analysis.cka(x, pair[1]))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file, x: None, "not a whole .npy file"),
        (lambda file, x: file.write(b"1,2\n3,4\n"), "not a whole .npy file"),
        (lambda file, x: (np.save(file, x), file.truncate(500)), "not a whole .npy file"),
        (lambda file, x: pickle.dump(x, file), "not a whole .npy file"),
        (lambda file, x: np.save(file, np.array([x[0], x[1, :5]], object)), "pad them with NaN"),
        (lambda file, x: np.savez(file, x, x), "exactly one array"),
        (lambda file, x: np.save(file, x[:, :5]), "Here x is x.npy and y is y.npy"),
        (lambda file, x: np.save(file, x * np.nan), "pass --drop-missing"),
    ],
)
def test_a_bad_file_is_named_and_leaves_no_folder(pair, write, message, tmp_path, capsys):
    np.save("y", pair[1])
    with open("x.npy", "wb") as file:
        write(file, pair[0])
    assert main(["compare", "x.npy", "y.npy", "--out", "out"]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
