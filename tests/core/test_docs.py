import contextlib
import re
from pathlib import Path

import build_api
import pytest
from compiling import unoptimized

ROOT = Path(__file__).parents[2]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text("utf-8")
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
}
COMPUTING = {"docs/doorkey.md", "docs/ladder.md"}
"""Pages whose examples, even when shortened, run too slowly without optimisation."""


def shortened(block):
    return re.sub(
        r"steps=(1_000|500)\b", "steps=128", re.sub(r"steps=(204_800|32_768)", "steps=4_096", block)
    )


def test_every_link_leads_to_a_file():
    for name, text in PAGES.items():
        for target in re.findall(r"\]\((?!http)([^)#]+)[^)]*\)", text):
            assert ((ROOT / name).parent / target).exists(), f"{name} links to {target}"


def test_the_api_reference_is_current():
    stored = {page.name: page.read_text("utf-8") for page in ROOT.glob("docs/api/*.md")}
    assert stored == build_api.pages(), "Run `make api`."


@pytest.mark.parametrize(
    "smoke",
    [
        pytest.param(True, marks=pytest.mark.unoptimized, id="smoke"),
        pytest.param(False, marks=pytest.mark.slow, id="full"),
    ],
)
@pytest.mark.parametrize("name", sorted(name for name, text in PAGES.items() if "```python" in text))
def test_a_pages_examples_run_in_order(name, smoke, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    blocks, namespace = re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL), {"__name__": "__main__"}
    assert blocks
    with unoptimized() if smoke and name not in COMPUTING else contextlib.nullcontext():
        for block in map(shortened, blocks) if smoke and name != "docs/runs.md" else blocks:
            exec(compile(block, name, "exec"), namespace)
