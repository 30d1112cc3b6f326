"""Rebuild a past run's file from its snapshot, even if its registry has been edited or deleted."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from kensemble._utils.formatting import format_path
from kensemble.commands.build import BuildResult, stage_build
from kensemble.commands.outputs import iter_registry_inputs, iter_run_inputs
from kensemble.commands.runs import RunRecord, show_run
from kensemble.commands.snapshots import (
    SnapshotLoader,
    find_changed_inputs,
    find_changed_plugins,
    list_later_checks,
    take_snapshot,
)
from kensemble.data.inputs import compute_file_digest
from kensemble.exceptions import KensembleError
from kensemble.io.writer import check_output_suffix
from kensemble.ledger.backups import check_output_path
from kensemble.ledger.database import Ledger
from kensemble.ledger.runs import get_library_versions
from kensemble.ledger.snapshot import Snapshot, make_absolute_path
from kensemble.registry.resolver import read_plugin_paths


@dataclass(frozen=True)
class RestoreRecord:
    id: str
    output: str
    digest: str
    notes: list[str]


def restore_run(
    registry_path: Path, run_id: str, output: Path | None = None, plugins: Sequence[Path] = ()
) -> RestoreRecord:
    """Write the file of the run `run_id` again. `registry_path` may be a directory."""
    run = PastRun.find(registry_path, run_id)
    output = output or Path(run.file_name)
    check_output_suffix(output)
    if not run.suffix.endswith(output.suffix.lower()):
        raise KensembleError(f"run {run.row.id} wrote a {run.suffix} file, so the name must end in that")
    run_registry = run.ledger.directory / run.row.registry if registry_path.is_dir() else registry_path
    check_output_path(output, chain(iter_run_inputs(registry_path, run.row.id), iter_registry_inputs(run_registry)))
    result = run.rebuild_output(output, plugins)
    return RestoreRecord(run.row.id, format_path(output), run.row.digest, result.record.notes)


@dataclass(frozen=True)
class PastRun:
    """A recorded run, with the ledger that holds it."""

    ledger: Ledger
    row: RunRecord

    @classmethod
    def find(cls, registry_path: Path, run_id: str) -> "PastRun":
        return cls(Ledger.from_path(registry_path), show_run(registry_path, run_id))

    @property
    def snapshot(self) -> Snapshot:
        return self.row.snapshot

    @property
    def suffix(self) -> str:
        suffix = Path(self.row.output).suffix.lower()
        return ".csv.gz" if suffix == ".gz" else suffix

    @property
    def file_name(self) -> str:
        """The default name of the restored file."""
        return Path(f"submission-{self.row.id}{self.suffix}").name

    @property
    def id_columns(self) -> list[str]:
        return self.snapshot.recipe.get("id", [])

    def find_intact_output(self) -> Path | None:
        """Return the path that the run wrote, if that file is unchanged."""
        path = make_absolute_path(self.row.output, self.ledger.directory)
        with suppress(OSError):
            has_same_size = path.is_file() and path.stat().st_size == self.row.bytes
            if has_same_size and compute_file_digest(path) == self.row.digest:
                return path
        return None

    def find_or_rebuild_output(self, scratch_directory: Path, plugins: Sequence[Path]) -> Path:
        """Return the run's own file if it is unchanged, or else a rebuild of it in `scratch_directory`."""
        path = self.find_intact_output()
        return path or self.rebuild_output(scratch_directory / self.file_name, plugins, temporary=True).path

    def create_loader(self, plugins: Sequence[Path]) -> SnapshotLoader:
        """Return a loader that runs `plugins` and those that the registry names now."""
        base = self.ledger.directory
        registry_plugins = read_plugin_paths(base / self.ledger.registry) if self.ledger.registry else []
        return SnapshotLoader(base, [*registry_plugins, *plugins], skip_checks=list_later_checks(self.snapshot))

    def rebuild_output(self, output: Path, plugins: Sequence[Path], temporary: bool = False) -> BuildResult:
        """Build the run again. `output` is written only if its digest equals the recorded one."""
        base = self.ledger.directory
        loader = self.create_loader(plugins)
        current: Snapshot | None = None
        try:
            registry, fit = loader.load_snapshot(self.snapshot)
            with stage_build(replace(registry, directory=base), output, fit=fit, temporary=temporary) as staged:
                record = staged.result.record
                if record.summary.digest != self.row.digest:
                    current = take_snapshot(staged.result, base)
                    raise KensembleError(
                        f"output digest {record.summary.digest} does not match the recorded digest {self.row.digest}"
                    )
                staged.result = replace(staged.result, record=replace(record, id=self.row.id))
            return staged.result
        except KensembleError as error:
            raise KensembleError(*self._explain_failure(error, current)) from None

    def _explain_failure(self, error: KensembleError, current: Snapshot | None) -> list[str]:
        """Return the lines of the error message. `current` is the rebuild's snapshot, or None if the build failed."""
        reasons = find_changed_inputs(self.snapshot, self.ledger.directory, current)
        if current:
            reasons += find_changed_plugins(self.snapshot, current.collect_plugin_digests())
        elif not reasons:
            reasons = [*error.problems, *find_changed_plugins(self.snapshot, None)]
        if not reasons:
            recorded_versions = self.row.report["versions"]
            changed_versions = [
                f"{name} was {recorded_versions[name]}"
                for name, version in get_library_versions().items()
                if recorded_versions.get(name, version) != version
            ]
            reasons = ["; ".join(["the inputs are the same, but the result is not", *changed_versions])]
        lines = [f"cannot restore run {self.row.id}:", *(f"  {reason}" for reason in reasons)]
        intact_path = self.find_intact_output()
        if intact_path:
            lines.append(f"The file that it wrote is still at {format_path(intact_path)}")
        return lines
