"""Time each contender in a fresh process, so that compilation and peak memory are its own.

A contender is a script. It takes its settings as one JSON argument, and prints one line of JSON with
`compile_seconds`, `run_seconds` and `outcomes`: numbers, such as final returns, that show the work was done.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from scst_jax.reports import Table
from scst_jax.runner.execution import cores

HERE = Path(__file__).resolve().parent
Settings = dict[str, Any]


class Contender(NamedTuple):
    name: str
    script: str
    """Relative to this folder. Those in `peers/` run in the peers' environment."""
    changes: Settings = {}  # noqa: RUF012
    """Such as fewer seeds, to time a sample of a slow peer's work."""
    one_core: bool = False


class Case(NamedTuple):
    about: str
    settings: Settings
    contenders: tuple[Contender, ...]
    """Ours first."""
    work: Callable[[Settings], float]
    unit: str = "steps"
    outcome: str = "return"
    flops: float | None = None
    """The matmul FLOPs that one unit of work needs."""
    short: bool = False
    """Whether a bare `scst bench` runs it."""


def launch(python: str, script: str, settings: Settings, one_core: bool) -> dict[str, Any]:
    """One script's result, with its peak resident memory."""
    pinned = one_core and hasattr(os, "sched_setaffinity")
    allowed = os.sched_getaffinity(0) if pinned else set()
    used = 1 if pinned else cores()
    # Benchmarks compile from nothing, and older BLAS kernels that a machine may force would slow the peers.
    dropped = ("JAX_COMPILATION_CACHE_DIR", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    variables = {name: value for name, value in os.environ.items() if name not in dropped}
    command = [python, "-P", str(HERE / script), json.dumps(settings | {"cores": used})]
    if pinned:
        os.sched_setaffinity(0, {min(allowed)})  # The child inherits it.
    try:
        child = subprocess.Popen(command, stdout=subprocess.PIPE, env=variables, text=True)
    finally:
        if pinned:
            os.sched_setaffinity(0, allowed)
    with child:
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise ChildProcessError(f"The benchmark {script} failed under {python}; its own message is above.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return dict(json.loads(output.splitlines()[-1]), cores=used, peak_bytes=peak)


def measure(case: Case, peers: str | None) -> dict[str, Any]:
    """The roof and every contender, one after another. Peers run only if their interpreter is given."""
    roof = launch(sys.executable, "roof.py", {}, one_core=False)
    rows = []
    for name, script, changes, one_core in case.contenders:
        if python := peers if script.startswith("peers/") else sys.executable:
            settings = case.settings | changes
            row = launch(python, script, settings, one_core)
            rate = case.work(settings) / row["run_seconds"]
            available = roof["flops"] * (row["cores"] / roof["cores"] if roof["device"] == "cpu" else 1)
            share = case.flops and rate * case.flops / available
            rows.append({"name": name, "settings": settings, "rate": rate, "roof_fraction": share} | row)
    return {"roof": roof, "contenders": rows}


def table(name: str, case: Case, measured: dict[str, Any]) -> Table:
    ours, roof = measured["contenders"][0], measured["roof"]
    rows = [
        [
            row["name"],
            str(row["cores"]),
            f"{row['compile_seconds']:.1f}",
            f"{row['run_seconds']:.3g}",
            f"{row['rate']:,.0f}",
            f"{ours['rate'] / ours['cores'] / (row['rate'] / row['cores']):.1f}x",
            f"{row['roof_fraction']:.0%}" if row["roof_fraction"] else "",
            f"{row['peak_bytes'] / 1e6:,.0f}",
            f"{statistics.median(row['outcomes']):.6g}",
        ]
        for row in measured["contenders"]
    ]
    columns = [
        "",
        "cores",
        "compile s",
        "run s",
        f"{case.unit}/s",
        "our lead",
        "of roof",
        "peak MB",
        case.outcome,
    ]
    note = f"Roof: {roof['flops'] / 1e9:,.0f} GFLOP/s on {roof['device']}."
    note += " Leads are per core, and outcomes are medians."
    return Table(f"{name}: {case.about}", columns, rows, note)
