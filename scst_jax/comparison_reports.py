"""`scst compare`: the analyses of two recordings in files, with their report."""

import io
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from scst_jax import analysis, plots, reports
from scst_jax.analysis import SharedDimensions
from scst_jax.envs.config import ConfigError, Range, require
from scst_jax.reports import Picture, Table, number
from scst_jax.runner import directory

ARRAYS = "dimensions.npz"
ALPHA = 0.05
MOST_LISTED = 20
MOST_STEPS_SHOWN = 1000
FEW_EPISODES = 12

Summary = dict[str, Any]


def compare_files(
    files: Mapping[str, Path], out: Path, *, seed: int, draws: int, **options: bool
) -> tuple[list[str], list[Table]]:
    """Analyse the files, write the report in the new folder `out`, and return its text and its tables.

    `files` has "x" and "y", and may have "mask", "covariates" and "labels". `options` are `drop_missing` and
    `remove_time_locked`.
    """
    require("--seed", seed, Annotated[int, Range(0, 2**32 - 1)])
    directory.require_unused(out)
    arrays = {name: read_array(file) for name, file in files.items()}
    try:
        shared, summary = _analyse(arrays, jax.random.key(seed), draws, **options)
    except ConfigError as error:
        message = str(error).replace("set drop_missing", "pass --drop-missing")
        message = message.replace("Set draws to 0", "Pass --draws 0")
        raise ConfigError(f"{message} Here x is {files['x']} and y is {files['y']}.") from None
    lead, tables = _lead(summary), _tables(summary, files)
    config = {"files": {name: str(file) for name, file in files.items()}, "seed": seed, "draws": draws}
    config |= options | {"alpha": ALPHA, "environment": directory.environment(jax.devices()[0])}
    with directory.locked(out, new=True):
        kept = {name: value for name, value in shared._asdict().items() if isinstance(value, np.ndarray)}
        np.savez(archive := io.BytesIO(), allow_pickle=False, **kept)
        directory.write(out / ARRAYS, archive.getvalue())
        title = f"Shared dimensions: {files['x'].name} and {files['y'].name}"
        reports.write_report(out, title, lead, summary, tables, lambda: _pictures(shared), config)
    return lead, tables


def read_array(file: Path) -> np.ndarray:
    """The array in a .npy file, or the only one in a .npz file. Nothing is unpickled."""
    try:
        with file.open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = [loaded] if isinstance(loaded, np.ndarray) else list(loaded.values())
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ConfigError(
            f"{file} is not a whole .npy file of numbers. Save one with numpy.save. If its episodes differ "
            "in length, pad them with NaN and pass --drop-missing."
        ) from None
    if len(arrays) != 1 or not isinstance(arrays[0], np.ndarray):
        raise ConfigError(f"{file} is an archive, but not of exactly one array. Save one with numpy.save.")
    return arrays[0]


def _analyse(
    arrays: Mapping[str, np.ndarray], key: jax.Array, draws: int, drop_missing: bool, remove_time_locked: bool
) -> tuple[SharedDimensions, Summary]:
    x, y = arrays["x"], arrays["y"]
    options: Any = {"covariates": arrays.get("covariates"), "drop_missing": drop_missing}
    paired = options | {"mask": arrays.get("mask"), "remove_time_locked": remove_time_locked}
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        shared = analysis.plsc(x, y, key=key, draws=draws, alpha=ALPHA, **paired)
    used, notes = np.isfinite(shared.x_scores[..., 0]), _cautions(shared, x.shape, y.shape)
    notes += [str(each.message) for each in caught or ()]
    try:
        cka: float | None = analysis.cka(x, y, **paired)
    except ConfigError as error:
        cka, notes = None, [*notes, str(error)]
    decoding = {}
    for name in "xy" if "labels" in arrays else "":
        found = analysis.decode(arrays[name], arrays["labels"], key=key, mask=used, **options)
        decoding[name] = {
            "balanced_accuracy": found.balanced_accuracy,
            "classes": list(map(str, found.classes)),
            "counts": found.counts.tolist(),
            "unlabelled_steps": shared.usage.steps - found.usage.steps,
        }
    by_dimension = ("correlations", "in_sample_correlations", "singular_values", "p_values")
    return shared, {
        "shapes": {"x": x.shape, "y": y.shape},
        "top_correlation": shared.top_correlation,
        "significant": shared.significant,
        "cka": cka,
        "null": shared.null_kind,
        "draws": draws,
        "time_locked_means_removed": remove_time_locked and shared.usage.episodes > 1,
        "covariates_removed": "covariates" in arrays,
        "usage": shared.usage._asdict(),
        "decoding": decoding,
        "notes": notes,
        "dimensions": {name: getattr(shared, name).tolist() for name in by_dimension},
    }


def _cautions(shared: SharedDimensions, *shapes: tuple[int, ...]) -> list[str]:
    notes = []
    if any(shape[-1] > shape[-2] > 1 for shape in shapes):
        notes.append(
            "There are more units than steps. Check that the files' last axis is the units, not time."
        )
    if shared.significant == 0 and shared.null_kind == "signs" and 1 < shared.usage.episodes < FEW_EPISODES:
        notes.append(
            f"With gaps and under {FEW_EPISODES} episodes, the test can miss even a strong dimension."
        )
    return notes


def _lead(summary: Summary) -> list[str]:
    count, several = summary["significant"], summary["usage"]["episodes"] > 1
    found = {None: "No test was run", 0: "No shared dimension is significant"}.get(
        count, f"{count} shared dimension{' is' if count == 1 else 's are'} significant"
    )
    cka = "undefined" if summary["cka"] is None else f"{summary['cka']:.3f}"
    part = "episodes" if several else "blocks of time"
    removed = ["Time-locked means"] * summary["time_locked_means_removed"] or ["Each unit's mean"]
    null = {
        "episodes": "permutes episodes",
        "signs": f"flips the signs of {part}",
        "shift": "shifts y in time",
    }
    return [
        f"{found}{f' at p <= {ALPHA}' * (count is not None)}. The top dimension's correlation is "
        f"{summary['top_correlation']:.3f} on held-out {part}. Debiased CKA is {cka}.",
        f"Removed first: {' and '.join(removed + ['covariates'] * summary['covariates_removed']).lower()}."
        + f" The null {null[summary['null']]}, in {summary['draws']:,} draws." * (count is not None)
        + " A shared dimension may come from a common input as well as from an interaction.",
        *summary["notes"],
    ]


def _tables(summary: Summary, files: Mapping[str, Path]) -> list[Table]:
    usage, (*episodes, time, _) = summary["usage"], summary["shapes"]["x"]
    layout = f"{episodes[0]:,} episodes of {time:,} steps" if episodes else f"one recording of {time:,} steps"

    def counted(name: str, used: int, left_out: Sequence[int]) -> list[str]:
        which = ", ".join(map(str, left_out[:MOST_LISTED])) + ", ..." * (len(left_out) > MOST_LISTED)
        return [name, f"{used:,}", f"{len(left_out):,}", which]

    data = [counted("episodes", usage["episodes"], usage["left_out_episodes"])] * bool(episodes)
    data.append(["steps", f"{usage['steps']:,}", f"{usage['left_out_steps']:,}", ""])
    for name, units in usage["left_out_units"].items():
        data.append(
            counted(f"units of {name}, {files[name].name}", summary["shapes"][name][-1] - len(units), units)
        )
    rows = [
        [str(index + 1), *map(number, values)]
        for index, values in enumerate(zip(*summary["dimensions"].values(), strict=True))
    ]
    tables = [
        Table(
            "Leading dimensions",
            ["dimension", "held-out correlation", "in-sample correlation", "singular value", "p-value"],
            rows[: min((summary["significant"] or 0) + 3, MOST_LISTED)],
            f"In-sample correlations are inflated by the fit. {ARRAYS} has all {len(rows)} dimensions, with "
            "their loadings, scores and nulls.",
        ),
        Table(
            f"Data, read as {layout}",
            ["", "used", "left out", "which, from 0"],
            data,
            "Steps and episodes are left out if masked or missing, and units if constant or always missing.",
        ),
    ]
    decoded = [
        [
            name,
            number(each["balanced_accuracy"]),
            number(1 / len(each["classes"])),
            f"{each['unlabelled_steps']:,}",
        ]
        for name, each in summary["decoding"].items()
    ]
    columns = ["from", "balanced accuracy", "chance", "steps with no label"]
    note = "A linear SVM on held-out data. Time-locked means stay in."
    return tables + [Table("Decoding the labels", columns, decoded, note)] * bool(decoded)


def _pictures(shared: SharedDimensions) -> Iterator[Picture]:
    ours, other = plots.COLORS[:2]
    shown = min(len(shared.correlations), max(MOST_LISTED, (shared.significant or 0) + 5))
    ranks, figure = np.arange(1, shown + 1), Figure((10, 3.2), layout="constrained")
    values, correlations = figure.subplots(1, 2)
    values.plot(ranks, shared.singular_values[:shown], "o-", color=ours, markersize=4, label="observed")
    if shared.significant is not None:
        bar = np.quantile(shared.null[:, : shared.significant + 1], 1 - ALPHA, axis=0)
        values.plot(ranks[: len(bar)], bar, "_", color="black", markersize=12, label="null, 95th percentile")
    values.set(ylabel="singular value", ylim=(0, None))
    correlations.axhline(0, color="black", linewidth=0.5)
    correlations.plot(ranks, shared.correlations[:shown], "o-", color=ours, markersize=4, label="held out")
    correlations.plot(ranks, shared.in_sample_correlations[:shown], ".:", color=other, label="in sample")
    correlations.set(ylabel="correlation of the scores")
    for ax in (values, correlations):
        ax.set_xlabel("dimension")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.legend()
    yield Picture(
        "dimensions",
        figure,
        "Each dimension against its null, up to the first that fails, and its correlation.",
    )

    figure = Figure((10, 2.8), layout="constrained")
    traces, ax = {"x": shared.x_scores[..., 0], "y": shared.y_scores[..., 0]}, figure.subplots()
    first = int(np.isfinite(traces["x"]).argmax())
    steps = np.arange(first, min(first + MOST_STEPS_SHOWN, traces["x"].size))
    for (name, trace), color in zip(traces.items(), plots.COLORS, strict=False):
        ax.plot(steps, trace.ravel()[steps] / np.nanstd(trace), color=color, linewidth=0.8, label=name)
    ax.set(xlabel="step" + ", with the episodes end to end" * (traces["x"].ndim > 1), ylabel="score, in SDs")
    figure.legend(loc="outside right upper")
    yield Picture("scores", figure, "The first steps of the top dimension's in-sample scores.")
