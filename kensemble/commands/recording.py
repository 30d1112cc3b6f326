"""Run a build from `commands.build`, and record it in the ledger before its output file appears."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kensemble._utils.serialization import to_json_data
from kensemble.commands.build import BuildResult, build_oof, stage_build
from kensemble.commands.build_report import BuildRecord
from kensemble.commands.resolve import load_registry
from kensemble.commands.snapshots import take_snapshot
from kensemble.exceptions import KensembleError
from kensemble.ledger.database import Ledger, format_timestamp
from kensemble.ledger.renames import REGISTRY_DIGEST_KEY, compute_registry_digest
from kensemble.ledger.runs import RunRow, add_run, get_library_versions
from kensemble.ledger.snapshot import make_relative_path
from kensemble.registry.resolved import ResolvedRegistry
from kensemble.registry.resolver import RegistryLike


def build_and_record(
    registry: RegistryLike | ResolvedRegistry,
    output: Path | None = None,
    variant: str | None = None,
    plugins: Sequence[Path] = (),
    cache: bool = True,
    oof_output: Path | None = None,
    keep_frames: bool = False,
) -> BuildResult:
    """Build and record a run. It is recorded before its file appears, so a kill never leaves an unrecorded file."""
    if not isinstance(registry, ResolvedRegistry):
        registry = load_registry(registry, plugins, cache=cache, only=[variant])
    if oof_output and not output and not registry.has_side("test"):
        return build_oof(registry, variant, cache=cache, oof_output=oof_output)
    with stage_build(registry, output, variant, cache=cache, oof_output=oof_output, keep_frames=keep_frames) as staged:
        staged.result = replace(staged.result, record=_record_run(staged.result))
    return staged.result


def _record_run(result: BuildResult) -> BuildRecord:
    """Add the run to the ledger; return its record with the ledger's id, or with a note on why it is not recorded."""
    registry = result.registry
    record = result.record
    row = RunRow(
        id=record.id,
        registry=registry.path.name if registry.path else "",
        time=format_timestamp(),
        variant=record.variant,
        combine=record.combine,
        sources=len(result.blend.sources),
        metric=registry.metric_title,
        higher_is_better=registry.higher_is_better,
        score=to_json_data(record.score.held_out) if record.score else None,
        public=None,
        private=None,
        output=make_relative_path(result.path, registry.directory),
        bytes=record.summary.bytes,
        digest=record.summary.digest,
    )
    report = {key: value for key, value in to_json_data(record).items() if key not in ("id", "output")}
    report["versions"] = get_library_versions()
    report[REGISTRY_DIGEST_KEY] = compute_registry_digest(registry.path) if registry.path else None
    try:
        snapshot = take_snapshot(result, registry.directory).to_dict()
        return replace(record, id=add_run(Ledger(registry.directory), row, report, snapshot))
    except (KensembleError, TypeError, ValueError) as error:  # the last two are for an option that is not JSON data
        return replace(record, notes=[*record.notes, f"this run is not recorded: {error}"])
