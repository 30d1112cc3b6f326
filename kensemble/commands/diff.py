"""Compare two runs: their scores, recipes, inputs, weights and predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kensemble._utils.notes import suppress_notes
from kensemble._utils.ranks import compute_pearson, compute_spearman
from kensemble.commands.restore import PastRun
from kensemble.data.context import open_context
from kensemble.data.submission import load_test_dataset
from kensemble.exceptions import KensembleError
from kensemble.io.temporary import ScratchDirectory
from kensemble.ledger.snapshot import Snapshot
from kensemble.pipeline.running_statistics import RunningStatistics
from kensemble.pipeline.statistics import compute_prime_stride
from kensemble.pipeline.transform import SegmentStream
from kensemble.registry.resolved import DEFAULT_SEGMENT
from kensemble.registry.resolver import resolve_registry

_SAMPLE_ROW_COUNT = 200_000  # for the correlations


@dataclass(frozen=True)
class Difference:
    """How two prediction files differ. For text, only `rows` and `changed` are set."""

    rows: int
    changed: int  # the number of rows that differ
    mean: float | None = None  # of the absolute differences
    largest: float | None = None
    correlation: float | None = None
    rank_correlation: float | None = None


@dataclass(frozen=True)
class Change:
    key: str
    before: Any
    after: Any


@dataclass(frozen=True)
class DiffRecord:
    before: str
    after: str
    scores: list[Change]
    recipe: list[Change]
    inputs: list[Change]  # the digests of inputs and plugins
    weights: list[Change]
    predictions: Difference | None
    notes: list[str]


def diff_runs(registry_path: Path, before: str, after: str, plugins: Sequence[Path] = ()) -> DiffRecord:
    """Compare the runs with the ids `before` and `after`. A file that has since changed is rebuilt."""
    old = PastRun.find(registry_path, before)
    new = PastRun.find(registry_path, after)
    predictions = None
    notes = []
    try:
        predictions = _compare_run_outputs(old, new, plugins)
    except KensembleError as error:
        notes.append(f"the predictions cannot be compared: {' '.join(line.strip() for line in error.problems)}")
    digest_changes = _list_changes(old.snapshot.collect_digests(), new.snapshot.collect_digests())
    return DiffRecord(
        before=old.row.id,
        after=new.row.id,
        scores=_list_changes(_get_scores(old), _get_scores(new)),
        recipe=_list_changes(_get_nested_recipe(old.snapshot), _get_nested_recipe(new.snapshot)),
        inputs=[change for change in digest_changes if change.before and change.after],
        weights=_list_changes(_get_weights(old), _get_weights(new)),
        predictions=predictions,
        notes=notes,
    )


def compare_prediction_files(first: Path, second: Path, id_columns: Sequence[str]) -> Difference:
    """Compare two files row by row: as numbers, or as text if that fails."""
    try:
        return _compare_files(first, second, id_columns, as_text=False)
    except KensembleError:
        return _compare_files(first, second, id_columns, as_text=True)


def _compare_run_outputs(old: PastRun, new: PastRun, plugins: Sequence[Path]) -> Difference:
    if old.row.digest == new.row.digest:
        return Difference(old.row.report["summary"]["rows"], changed=0)
    scratch_directory = ScratchDirectory()
    old_path = old.find_or_rebuild_output(scratch_directory.path, plugins)
    new_path = new.find_or_rebuild_output(scratch_directory.path, plugins)
    return compare_prediction_files(old_path, new_path, old.id_columns)


def _compare_files(first: Path, second: Path, id_columns: Sequence[str], as_text: bool) -> Difference:
    sources = {"first": {"test": first}, "second": {"test": second}}
    registry = resolve_registry({"id": list(id_columns), "sources": sources})
    changed_row_count = 0
    total_difference = 0.0
    max_difference = 0.0
    with suppress_notes(), open_context(registry, cache=False) as context, np.errstate(all="ignore"):
        test, _ = load_test_dataset(context, registry.blend.sources)
        row_count = len(test.ids)
        statistics = RunningStatistics(compute_prime_stride(row_count, _SAMPLE_ROW_COUNT))
        for preds, _ in SegmentStream(test, DEFAULT_SEGMENT, registry.blend.sources, as_text).iter_blocks():
            first_block, second_block = (block.reshape(len(block), -1) for block in preds)
            changed_row_count += int((first_block != second_block).any(axis=1).sum())
            if not as_text:
                differences = np.abs(first_block - second_block)
                total_difference += float(differences.sum())
                max_difference = max(max_difference, float(differences.max()))
                statistics.update_sample(np.stack(preds, axis=1))
    if as_text:
        return Difference(row_count, changed_row_count)
    samples = statistics.sample.swapaxes(0, 1)
    return Difference(
        rows=row_count,
        changed=changed_row_count,
        mean=total_difference / (row_count * len(test.columns)),
        largest=max_difference,
        correlation=compute_pearson(*samples),
        rank_correlation=compute_spearman(*samples),
    )


def _get_scores(run: PastRun) -> dict[str, float | None]:
    return {"score": run.row.score, "public": run.row.public, "private": run.row.private}


def _get_nested_recipe(snapshot: Snapshot) -> dict[str, Any]:
    return snapshot.recipe | {f"blend {name}": _get_nested_recipe(part) for name, part in snapshot.parts.items()}


def _get_weights(run: PastRun) -> dict[str, float]:
    segments = run.row.report["segments"]
    return {
        f"{segment['name']}: {name}" if len(segments) > 1 else name: weight
        for segment in segments
        for name, weight in segment["weights"].items()
    }


def _list_changes(before: Any, after: Any, key_path: tuple[str, ...] = ()) -> list[Change]:
    """Return the leaves in which two nested dicts differ, each under its dotted key."""
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return [] if before == after else [Change(".".join(key_path), before, after)]
    changes = []
    for key in before | after:
        changes += _list_changes(before.get(key), after.get(key), (*key_path, key))
    return changes
