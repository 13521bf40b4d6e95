"""Running, resuming and reporting a study."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from scst_jax.envs.config import ConfigError, override, validate
from scst_jax.reports import Table, write_report
from scst_jax.runner import directory, hosts
from scst_jax.runner.descriptions import describe, rebuild
from scst_jax.runner.directory import PathLike, StorageError
from scst_jax.runner.execution import Execution
from scst_jax.runner.workspace import Workspace

from .base import Study
from .claims import claims_table
from .registry import find

RESULTS = "results.nc"


class Findings(NamedTuple):
    """A finished study. A notebook shows its claims and tables."""

    path: Path
    summary: dict[str, Any]
    """What `summary.json` holds."""
    results: xr.Dataset
    tables: list[Table]
    scale: str
    """Whether this was the source's protocol or a reduced one, in a sentence."""

    def overview(self) -> list[Table]:
        """The claims in brief, and then the study's own tables."""
        *first, last = claims_table(self.summary["claims"], full=False), *self.tables
        return [*first, last._replace(note=f"{last.note} {self.scale}".strip())]

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self.overview())


def run(
    name: str,
    out: PathLike,
    preset: str = "quick",
    changes: Mapping[str, Any] | None = None,
    **execution: Any,
) -> Findings:
    """Run a study in a new folder. `changes` sets its fields by dotted path, as `{"seeds": 20}` does."""
    study, path = override(find(name).preset(preset), changes or {}), directory.as_path(out)
    validate(study)
    options = Execution.of(execution)
    config = {
        "study": name,
        "preset": preset,
        "changes": {key: describe(value) for key, value in (changes or {}).items()},
        "protocol": describe(study),
        "environment": directory.environment(options.chosen_devices[0]),
    }
    directory.require_unused(path)
    with directory.locked(path, new=True):
        hosts.once(lambda: directory.write_config(path, config))
        if options.progress:
            unchanged = ", before your changes" if changes else ""
            print(
                f"{name}, preset {preset}. On two Zen 5 CPU cores{unchanged}: {study.presets[preset].cost}.",
                flush=True,
            )
        try:
            return _finish(study, path, config, execution)
        except ConfigError:
            if not any(path.glob(f"runs/*/{directory.CONFIG}")):  # Leave the folder free for a second try.
                (path / directory.CONFIG).unlink(missing_ok=True)
            raise


def resume_study(path: Path, external: Any = (), **execution: Any) -> Findings:
    """Continue a stopped study, as `scst.resume` does."""
    with directory.locked(path, new=False):
        config = directory.read_config(path)
        find(config["study"])  # Imports its class.
        return _finish(rebuild(config["protocol"], spares=external, path="study"), path, config, execution)


def report_study(path: Path) -> Findings:
    """Write a finished study's summary, figures and report again from its stored results."""
    if not (path / RESULTS).exists():
        raise StorageError(f"The study in {path} has not finished. Continue it with `scst resume {path}`.")
    return resume_study(path)


def _finish(study: Study, path: Path, config: dict[str, Any], execution: dict[str, Any]) -> Findings:
    if not (path / RESULTS).exists():
        computed = study.run(Workspace(path, execution))
        hosts.once(lambda: directory.write_dataset(path / RESULTS, computed))
    results = directory.read_dataset(path / RESULTS)
    claims = [claim.record(study.same_protocol) for claim in study.claims(results)]
    summary = {key: config[key] for key in ("study", "preset", "changes", "environment")} | {"claims": claims}
    tables = list(study.tables(results))

    if describe(study) == describe(type(study)()):
        scale = "This is the source's full protocol."
    elif study.same_protocol:
        scale = "This is the source's protocol with another number of seeds or conditions."
    else:
        scale = "This protocol is reduced or changed, so its results cannot be compared with the source's."
    lead = [study.about, f"Preset {config['preset']}, on {config['environment']['device']}. {scale}"]
    shown = [*tables, claims_table(claims)]
    hosts.once(
        lambda: write_report(path, study.title, lead, summary, shown, lambda: study.figures(results), config)
    )
    return Findings(path, summary, results, tables, scale)
