"""Time each contender in a fresh process, so that compilation and peak memory are its own.

A contender is a script. It takes its settings as one JSON argument, and prints one line of JSON with
`compile_seconds`, `run_seconds` and `outcomes`: numbers, such as final returns, that show the work was done.
Given a `series` of changes to its settings, it prints a line for each, which repeats them as `changes`.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from scst_jax.reports import Table
from scst_jax.runner.execution import cores

HERE = Path(__file__).resolve().parent
Settings = dict[str, Any]
Row = dict[str, Any]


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
    compared: bool = True
    """Whether the contenders do the same work, so that we have a lead."""
    on_accelerator: Settings = {}  # noqa: RUF012
    """Changes to the settings there."""


def launch(
    python: str, script: str, settings: Settings, one_core: bool, deadline: float
) -> tuple[list[Row], str]:
    """One script's results, with its peak resident memory, and why it stopped early if it did."""
    if time.monotonic() >= deadline:
        return [], "ran out of time"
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
        child = psutil.Popen(command, stdout=subprocess.PIPE, env=variables, text=True)
    finally:
        if pinned:
            os.sched_setaffinity(0, allowed)

    def stop() -> None:
        for process in [child, *child.children(recursive=True)]:
            process.kill()

    timer = threading.Timer(min(deadline - time.monotonic(), threading.TIMEOUT_MAX), stop)
    timer.daemon = True
    timer.start()
    with child.stdout as output:
        lines = [line for line in output if line.startswith("{")]
    timer.cancel()
    _, status, usage = os.wait4(child.pid, 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    fault = "ran out of time" if time.monotonic() >= deadline else "failed, as its own message says"
    return [dict(json.loads(line), cores=used, peak_bytes=peak) for line in lines], fault * bool(status)


def measure_roof() -> Row:
    rows, fault = launch(sys.executable, "roof.py", {}, False, math.inf)
    if fault:
        raise ChildProcessError(f"The roof's benchmark {fault}.")
    return rows[0]


def measure(case: Case, roof: Row, peers: str | None, seconds: float = math.inf) -> dict[str, Any]:
    """Every contender in turn, each with an equal share of what is left of `seconds`.

    Peers run only if their interpreter is given. One that stops early keeps its rows, and joins `faults`.
    """
    rows, faults, end, on_cpu = [], [], time.monotonic() + seconds, roof["device"] == "cpu"
    contenders = [each for each in case.contenders if peers or not each.script.startswith("peers/")]
    for index, (name, script, changes, one_core) in enumerate(contenders):
        python = peers if peers and script.startswith("peers/") else sys.executable
        given, now = case.settings | changes | ({} if on_cpu else case.on_accelerator), time.monotonic()
        found, fault = launch(python, script, given, one_core, now + (end - now) / (len(contenders) - index))
        if any(row.get("device", roof["device"]) != roof["device"] for row in found):
            found, fault = [], f"ran on {found[0]['device']}, so it is left out"
        faults += [f"{name} {fault}."] * bool(fault)
        for row in found:
            own = row.pop("changes", {})
            rate = case.work(given | own) / row["run_seconds"]
            available = roof["flops"] * (row["cores"] / roof["cores"] if on_cpu else 1)
            row["name"] = ", ".join([name, *(f"{key} {value:,}" for key, value in own.items())])
            share = case.flops and rate * case.flops / available
            rows.append(row | {"settings": given | own, "changes": own, "rate": rate, "roof_fraction": share})
    return {"roof": roof, "contenders": rows, "faults": faults}


def table(name: str, case: Case, measured: dict[str, Any]) -> Table:
    rows, roof = measured["contenders"], measured["roof"]

    def lead(row: Row) -> str:
        ours = next((each for each in rows if each["changes"] == row["changes"]), rows[0])
        if ours is row or not case.compared or not ours["name"].startswith(case.contenders[0].name):
            return ""
        return f"{ours['rate'] / ours['cores'] / (row['rate'] / row['cores']):.1f}x"

    columns: dict[str, Callable[[Row], str]] = {
        "": lambda row: row["name"],
        "cores": lambda row: str(row["cores"]),
        "compile s": lambda row: f"{row['compile_seconds']:.1f}",
        "run s": lambda row: f"{row['run_seconds']:.3g}",
        f"{case.unit}/s": lambda row: f"{row['rate']:,.0f}" if row["rate"] >= 100 else f"{row['rate']:.3g}",
        "our lead": lead,
        "of roof": lambda row: f"{row['roof_fraction']:.0%}" if row["roof_fraction"] else "",
        "peak MB": lambda row: f"{row['peak_bytes'] / 1e6:,.0f}",
        "on device": lambda row: (
            f"{row['device_peak_bytes'] / 1e6:,.0f}" if row.get("device_peak_bytes") else ""
        ),
        case.outcome: lambda row: f"{statistics.median(row['outcomes']):.6g}" if row["outcomes"] else "",
    }
    shown = {title: cell for title, cell in columns.items() if any(map(cell, rows))}
    note = f"Roof: {roof['flops'] / 1e9:,.0f} GFLOP/s on {roof['device']}."
    note += " Leads are per core, outcomes are medians, and a peak is a whole process's."
    note = " ".join([note, *measured["faults"]])
    return Table(
        f"{name}: {case.about}", list(shown), [[cell(row) for cell in shown.values()] for row in rows], note
    )
