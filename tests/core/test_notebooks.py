from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.unoptimized

TESTS = Path(__file__).parents[1]
NOTEBOOKS = sorted(TESTS.parent.glob("notebooks/*.ipynb"))
QUICKLY = f"""
import sys
sys.path.append({str(TESTS)!r})
from compiling import unoptimized
(_held := unoptimized()).__enter__()
"""


def figures(notebook):
    return sum(
        "image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ())
    )


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_at_smoke_size_and_is_stored_with_its_figures(path, tmp_path, monkeypatch):
    monkeypatch.setenv("SCST_SMOKE", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    stored = figures(notebook)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(QUICKLY))
    assert figures(nbclient.execute(notebook, cwd=tmp_path)) == stored > 0
