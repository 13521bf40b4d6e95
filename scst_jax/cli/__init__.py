"""The `scst` command. This module imports nothing heavy, so that help and usage errors come at once."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Sequence


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "scst", description="Train many seeds at once, and run the sources' studies."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, summary: str, *, trains: bool = False, fields: bool = False
    ) -> argparse.ArgumentParser:
        epilog = (
            "Any config field is a flag too, such as --learning-rate 1e-3. --fields lists them."
            if fields
            else None
        )
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        if fields:
            sub.add_argument("--out", metavar="DIR", help="a new folder (default: one under runs/)")
            sub.add_argument(
                "--fields", action="store_true", help="print the config's fields and values, and stop"
            )
        if trains:
            group = sub.add_argument_group("execution")
            group.add_argument("--quiet", action="store_true", help="show no progress bar")
            group.add_argument("--checkpoint-every", type=float, metavar="SECONDS", help="default: 60")
            group.add_argument("--block-size", type=int, metavar="N", help="seeds vmapped together")
            group.add_argument(
                "--distributed", action="store_true", help="join the SLURM job or TPU pod's processes"
            )
            group.add_argument(
                "--coordinator", metavar="HOST:PORT", help="join processes elsewhere, through this one"
            )
            group.add_argument(
                "--processes", type=int, metavar="N", help="with --coordinator: how many there are"
            )
            group.add_argument(
                "--process-id", type=int, metavar="I", help="with --coordinator: this one, from 0"
            )
        return sub

    command("list", "Show the studies, their presets and rough costs.")

    run = command("run", "Run a study and write its report.", trains=True, fields=True)
    run.add_argument("study", help="a name from `scst list`")
    run.add_argument("--preset", default="quick", help="smoke, quick (default) or paper")

    train = command("train", "Train a learner on an environment.", trains=True, fields=True)
    train.add_argument("learner", help="ppo, sac, tdmpc2, tdmpc2-small or dreamerv3")
    train.add_argument("--env", required=True, help="such as gymnax/CartPole-v1")
    train.add_argument("--seeds", type=int, default=8, metavar="N", help="default: 8")
    train.add_argument(
        "--steps", type=float, default=524_288, metavar="N", help="for each seed (default: 524288)"
    )
    train.add_argument("--evaluations", type=int, default=16, metavar="N", help="default: 16")
    train.add_argument(
        "--sweep", action="append", default=[], metavar="FIELD=A,B,...", help="may be repeated"
    )

    resume = command("resume", "Continue a stopped run or study.", trains=True)
    resume.add_argument("folder")
    resume.add_argument("--steps", type=float, metavar="N", help="a larger total, to extend a run")

    command("report", "Write a run's or study's summary, figures and report again.").add_argument("folder")

    diagnose = command("diagnose", "Check a task for superposition traps, and write a report.")
    diagnose.add_argument("file", help="a CSV with the columns action, feature_i, feature_j, probability")
    diagnose.add_argument(
        "--rewards", required=True, nargs="+", metavar="R", help="base rewards: in order, or as ACTION=VALUE"
    )
    diagnose.add_argument("--dim", required=True, type=int, metavar="N", help="the code's dimensions")
    diagnose.add_argument("--out", metavar="DIR", help="a new folder (default: one under runs/)")

    compare = command("compare", "Find the dimensions that two recordings share, and write a report.")
    compare.add_argument("x", metavar="A.npy", help="an array of (episodes, time, units) or (time, units)")
    compare.add_argument("y", metavar="B.npy", help="the same steps, with any number of units")
    compare.add_argument("--mask", metavar="FILE", help="for each episode or step: true to keep it")
    compare.add_argument("--covariates", metavar="FILE", help="for each episode or step: what to regress out")
    compare.add_argument("--labels", metavar="FILE", help="for each episode or step: a class to decode")
    compare.add_argument("--drop-missing", action="store_true", help="leave out and count what is NaN")
    compare.add_argument("--keep-time-locked", action="store_true", help="keep the mean over episodes in")
    compare.add_argument("--draws", type=int, default=200, metavar="N", help="of the null (default: 200)")
    compare.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    compare.add_argument("--out", metavar="DIR", help="a new folder (default: one under runs/)")

    bench = command("bench", "Time the benchmarks on this machine's device.")
    bench.add_argument("cases", nargs="*", help="names from --list (default: the short ones)")
    bench.add_argument("--all", action="store_true", help="time every case")
    bench.add_argument("--list", action="store_true", help="show the cases, and stop")
    bench.add_argument(
        "--peers", metavar="PYTHON", help="also time the peers, with the interpreter that has them"
    )
    bench.add_argument(
        "--within",
        type=float,
        default=float("inf"),
        metavar="SECONDS",
        help="share this time among the cases",
    )
    bench.add_argument("--json", metavar="FILE", help="a new file for the measurements")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and "fields" not in options:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.rest = rest

    from scst_jax import ConfigError

    from . import commands

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"note: {message}", file=sys.stderr)
        try:
            commands.dispatch(options)
        except (ConfigError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt as interrupt:
            folder = getattr(options, "folder", None)
            saved = folder is not None and os.path.exists(os.path.join(folder, "config.json"))
            print("Stopped." + f" Continue with: scst resume {folder}" * saved, file=sys.stderr)
            return 128 + getattr(interrupt, "signal", 2)
    return 0


def launch() -> int:
    """`main`, in a process of its own.

    Importing and tracing make a million objects that stay. Searching them for garbage, again and again and
    once more at the exit, would take a third of a short command.
    """
    gc.set_threshold(100_000)
    try:
        return main()
    finally:
        gc.freeze()
