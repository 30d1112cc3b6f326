"""Read a registry's sources for diagnostics: all rows where there are labels, otherwise a strided sample."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.notes import suppress_notes
from kensemble._utils.progress import report_progress
from kensemble._utils.threads import WorkerPool
from kensemble.data.context import ExecutionContext
from kensemble.data.dataset import Dataset
from kensemble.data.oof import load_oof_dataset
from kensemble.data.submission import load_test_dataset
from kensemble.diagnostics.similarity import rank_sources
from kensemble.pipeline.checks.draws import has_draws
from kensemble.pipeline.running_statistics import RunningStatistics
from kensemble.pipeline.statistics import SegmentStatistics
from kensemble.pipeline.training import LabelledDataset, load_labelled_dataset
from kensemble.pipeline.transform import SegmentStream, report_all_source_errors
from kensemble.plugin.model import Training
from kensemble.plugin.truth import TooFewRowsError, Truth
from kensemble.registry.paths import sort_naturally
from kensemble.registry.resolved import BlendSpec, ResolvedRegistry

_SAMPLE_VALUE_COUNT = 1 << 22


@dataclass(frozen=True)
class SideData:
    """The OOF or the test dataset, with its labels if it has any."""

    dataset: Dataset
    labelled: LabelledDataset | None = None

    def get_segment_truth(self, segment: str) -> Truth | None:
        return self.labelled.get_segment_truth(segment) if self.labelled else None


@dataclass(frozen=True)
class SegmentScan:
    statistics: SegmentStatistics
    preds: Array  # the sampled rows, normalized: (sources, rows[, columns])
    draw_std: Array | None  # shaped like `preds`; None if no source has draws
    truth: Truth | None  # of the sampled rows
    training: Training | None  # all rows; None without labels

    @property
    def names(self) -> list[str]:
        return list(self.statistics.raw)

    @cached_property
    def ranks(self) -> Array:
        return rank_sources(self.preds)


def load_available_sides(context: ExecutionContext, blend: BlendSpec) -> list[SideData]:
    """Load the sides that the registry has files for, OOF first."""
    registry = context.registry
    sides = []
    test = None
    if registry.has_side("test") or not registry.has_side("oof"):
        test, _ = load_test_dataset(context, blend.sources)
    if registry.has_side("oof") and registry.config.labels:
        labelled = load_labelled_dataset(context, [blend], test)
        sides.append(SideData(labelled.oof, labelled))
    elif registry.has_side("oof"):
        sides.append(SideData(load_oof_dataset(context, blend.sources, test)))
    if test is not None:
        sides.append(SideData(test))
    return sides


def create_weighted_blend(registry: ResolvedRegistry) -> BlendSpec:
    """Return the weighted mean of the registry's sources, with no post-processing."""
    return replace(registry.blend, combine=registry.catalog.create_step("combiner", "weighted"), postprocess=())


def scan_segment(side: SideData, segment: str, blend: BlendSpec) -> SegmentScan:
    """Read the sources of `blend` on one segment in a single pass."""
    dataset = side.dataset
    truth = side.get_segment_truth(segment)
    stream = SegmentStream(dataset, segment, blend.get_segment_sources(segment), blend.is_text)
    statistics = SegmentStatistics(stream, value_count=_SAMPLE_VALUE_COUNT)
    with report_all_source_errors(dataset, blend):
        with_draws = not blend.is_text and any(has_draws(dataset, source) for source in stream.sources)
        if truth is None:
            return _scan_unlabelled(statistics, with_draws)
        report_progress("Reading OOF", 0, 1)
        preds, spread = stream.read_all(statistics.raw, with_draws)
    sampled_rows = slice(None, None, statistics.stride)
    return SegmentScan(
        statistics=statistics,
        preds=preds[:, sampled_rows],
        draw_std=spread["std"][:, sampled_rows] if with_draws else None,
        truth=truth.take(np.arange(len(truth))[sampled_rows]),
        training=Training(preds, stream.weights, truth, stream.names, spread),
    )


def _scan_unlabelled(statistics: SegmentStatistics, with_draws: bool) -> SegmentScan:
    stream = statistics.stream
    std_statistics = RunningStatistics(statistics.stride)
    completed_row_count = 0
    for preds, spread in stream.iter_blocks(statistics.raw, with_draws):
        statistics.update_normalized(preds)
        if with_draws:
            std_statistics.update_sample(spread["std"].swapaxes(0, 1))
        completed_row_count += len(preds[0])
        report_progress(f"Reading {stream.dataset.side}", completed_row_count, len(stream.rows))
    draw_std = std_statistics.sample.swapaxes(0, 1) if with_draws else None
    return SegmentScan(statistics, statistics.normalized, draw_std, truth=None, training=None)


def get_named_folds(dataset: Dataset, truth: Truth) -> dict[str, Array]:
    """Return each fold's row indices, keyed by its value in the fold column or else by its number."""
    try:
        folds = [held_out_rows for _, held_out_rows in truth.splits()]
    except TooFewRowsError:
        return {}
    fold_columns = dataset.context.registry.config.cv.column
    has_fold_column = len(fold_columns) == 1 and any(
        tables[0][0].find_column(fold_columns[0]) for tables in dataset.lookups
    )
    if truth.fold is not None and has_fold_column:
        _, fold_names = dataset.read_metadata_runs(fold_columns[0])
        rows_by_name = {str(fold_names[int(truth.fold[rows[0]])]): rows for rows in folds}
        if len(rows_by_name) == len(folds):  # false for a segment inside one given fold, which is split again
            return {name: rows_by_name[name] for name in sort_naturally(rows_by_name)}
    return {str(number): rows for number, rows in enumerate(folds)}


def score_sources(
    training: Training, folds: Mapping[str, Array], workers: WorkerPool
) -> list[tuple[float, list[float]]]:
    """Return each source's score on all rows, and its score in each of `folds`."""
    fold_truths = [(rows, training.truth.take(rows)) for rows in folds.values()]

    def score_source(pred: Array) -> tuple[float, list[float]]:
        with suppress_notes():  # each fold would add to the counts in the report's notes
            fold_scores = [truth.score(pred[rows]) for rows, truth in fold_truths]
        return training.truth.score(pred), fold_scores

    return list(workers.map(score_source, training.preds))
