"""What each subcommand does."""

import json
import os
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import jax
from rich import box
from rich.console import Console
from rich.table import Table as RichTable

import scst_jax as scst
from scst_jax import agents, envs, reports, run_reports, studies
from scst_jax.envs.config import Config, ConfigError, override, unknown
from scst_jax.runner import directory, hosts

from .flags import leaves, read_changes, read_sweep

LEARNERS: dict[str, Any] = {
    "ppo": agents.PPO,
    "dreamerv3": agents.DreamerV3,
    "sac": agents.SAC,
    "tdmpc2": agents.TDMPC2,
    "tdmpc2-small": agents.TDMPC2.small,
}


def dispatch(options: Namespace) -> None:
    if jax.config.jax_compilation_cache_dir is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "scst-jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if getattr(options, "distributed", False) or getattr(options, "coordinator", None):
        try:
            jax.distributed.initialize(options.coordinator, options.processes, options.process_id)
        except ValueError as error:
            raise ConfigError(
                f"{error} Outside SLURM, pass --coordinator, --processes and --process-id."
            ) from None
    COMMANDS[options.command](options)


def _list(_: Namespace) -> None:
    rows = [
        [name, study.title, "\n".join(f"{preset}: {each.cost}" for preset, each in study.presets.items())]
        for name, study in ((name, studies.find(name)) for name in studies.STUDIES)
    ]
    show(reports.Table("Studies", ["study", "what it shows", "presets, and time on two Zen 5 cores"], rows))


def _run(options: Namespace) -> None:
    study = studies.find(options.study).preset(options.preset)
    changes = read_changes(study, options.rest)
    if options.fields:
        return _show_fields(override(study, changes))
    out = _output_folder(options, f"{options.study}-{options.preset}")
    return _show_result(studies.run(options.study, out, options.preset, changes, **_execution(options)))


def _train(options: Namespace) -> None:
    if options.learner not in LEARNERS:
        raise unknown("learner", options.learner, LEARNERS)
    learner = LEARNERS[options.learner](envs.make(options.env))
    learner = override(learner, read_changes(learner, options.rest))
    if options.fields:
        return _show_fields(learner)
    out = _output_folder(options, f"{options.learner}-{options.env.replace('/', '-')}")
    arguments = {
        "steps": options.steps,
        "sweep": read_sweep(options.sweep),
        "evaluations": options.evaluations,
    }
    return _show_result(scst.train(learner, options.seeds, out=out, **arguments, **_execution(options)))


def _resume(options: Namespace) -> None:
    _show_result(scst.resume(options.folder, steps=options.steps, **_execution(options)))


def _report(options: Namespace) -> None:
    path = Path(options.folder)
    if "study" in directory.read_config(path):
        return _show_result(studies.report_study(path))
    with directory.locked(path, new=False):
        run_reports.report_run(run := scst.load(path))
    return _show_result(run)


def _diagnose(options: Namespace) -> None:
    from scst_jax.trap_reports import diagnose_file

    out = Path(options.out or _new_folder("diagnose"))
    for table in diagnose_file(Path(options.file), options.rewards, options.dim, out):
        show(table)
    print(f"Report: {out / reports.REPORT}")


def _compare(options: Namespace) -> None:
    from scst_jax.comparison_reports import compare_files

    given = {name: getattr(options, name) for name in ("x", "y", "mask", "covariates", "labels")}
    out = Path(options.out or _new_folder("compare"))
    lead, tables = compare_files(
        {name: Path(file) for name, file in given.items() if file is not None},
        out,
        seed=options.seed,
        draws=options.draws,
        drop_missing=options.drop_missing,
        remove_time_locked=not options.keep_time_locked,
    )
    print(*lead, sep="\n", end="\n\n")
    for table in tables:
        show(table)
    print(f"Report: {out / reports.REPORT}")


def _bench(options: Namespace) -> None:
    from scst_jax.benchmarks import harness
    from scst_jax.benchmarks.cases import CASES

    if options.list:
        return show(
            reports.Table("Benchmarks", ["case", "what it times"], [[n, c.about] for n, c in CASES.items()])
        )
    for name in options.cases:
        if name not in CASES:
            raise unknown("benchmark", name, CASES)
    if options.json and Path(options.json).exists():
        raise ConfigError(f"{options.json} already exists. Choose a new file.")
    names = options.cases or [name for name, case in CASES.items() if case.short or options.all]
    results, end, roof = {}, time.monotonic() + options.within, None
    for index, name in enumerate(names):
        if roof is None or roof["device"] == "cpu":  # A CPU's speed drifts.
            roof = harness.measure_roof()
        seconds = (end - time.monotonic()) / (len(names) - index)
        results[name] = harness.measure(CASES[name], roof, options.peers, seconds)
        show(harness.table(name, CASES[name], results[name]))
        if options.json:
            directory.write(Path(options.json), json.dumps(results, indent=1) + "\n")
    if incomplete := [name for name, result in results.items() if result["faults"]]:
        raise ChildProcessError(f"Some rows are missing from {', '.join(incomplete)}.")
    return None


COMMANDS = {
    "list": _list,
    "run": _run,
    "train": _train,
    "resume": _resume,
    "report": _report,
    "diagnose": _diagnose,
    "compare": _compare,
    "bench": _bench,
}


def _execution(options: Namespace) -> dict[str, Any]:
    chosen = {"checkpoint_every": options.checkpoint_every, "block_size": options.block_size}
    chosen["progress"] = False if options.quiet or not hosts.is_first() else None
    return {name: value for name, value in chosen.items() if value is not None}


def _output_folder(options: Namespace, name: str) -> Path:
    if options.out is None and jax.process_count() > 1:
        raise ConfigError("Several processes need --out, a folder that all of them can reach.")
    options.folder = Path(options.out or _new_folder(name))
    return options.folder


def _new_folder(name: str) -> str:
    return f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"


def show(table: reports.Table) -> None:
    """Print a table. Its text is never read as markup."""
    drawn = RichTable(
        title=table.title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False
    )
    for column in table.columns:
        drawn.add_column(column, overflow="fold")
    for row in table.rows:
        drawn.add_row(*row)
    drawn.collapse_padding = True
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 160
    console.print(drawn)
    if table.note:
        console.print(table.note + "\n", style="dim")


def _show_fields(config: Config) -> None:
    show(
        reports.Table(
            "Fields", ["flag", "value"], [[f"--{path}", str(value)] for path, value in leaves(config)]
        )
    )


def _show_result(result: scst.Run | studies.Findings) -> None:
    if not hosts.is_first():
        return
    for table in (
        result.overview() if isinstance(result, studies.Findings) else [run_reports.overview(result)]
    ):
        show(table)
    print(f"Report: {Path(str(result.path)) / reports.REPORT}")
