import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ALLOWED = {"theory": [], "envs": ["theory"], "agents": ["theory", "envs"]}


@pytest.mark.parametrize("layer", ALLOWED)
def test_a_lower_layer_is_pure_and_imports_only_from_below(layer):
    for file in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            names = []
            if isinstance(node, ast.ImportFrom):
                assert node.level <= len(file.relative_to(ROOT / layer).parts), file
                names = [f"{node.module}.{alias.name}" for alias in node.names if not node.level]
            elif isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.Call):
                assert ast.unparse(node.func) not in ("print", "open"), file
            for package, part, *_ in (f"{name}.".split(".") for name in names):
                assert package not in ("matplotlib", "rich"), file
                assert package != "scst_jax" or part in [layer, *ALLOWED[layer]], file


def test_importing_is_light_and_leaves_jax_as_it_was():
    code = """
import sys, jax
before = dict(jax.config.values)
import scst_jax.theory
assert not {"flax", "matplotlib", "xarray", "gymnax"} & sys.modules.keys()
from scst_jax import *
assert before.items() <= jax.config.values.items()
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
