"""Apply the checks of `kensemble.data` to the rows that were sampled while a segment was read."""

from dataclasses import replace

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_count
from kensemble.checks import Check
from kensemble.data.cell_formats import detect_cell_format
from kensemble.data.dataset import Dataset
from kensemble.data.positional import check_assumed_alignment, check_column_order
from kensemble.data.role_checks import (
    check_class_columns,
    check_label_copy,
    find_unused_columns,
    is_placeholder,
    reject_sample,
)
from kensemble.data.unfilled_rows import find_zero_rows, has_unfilled_rows
from kensemble.pipeline.running_statistics import RunningStatistics
from kensemble.pipeline.statistics import SegmentStatistics, compute_prime_stride
from kensemble.pipeline.transform import SegmentStream
from kensemble.plugin.model import Training
from kensemble.plugin.step import Step
from kensemble.plugin.truth import Truth
from kensemble.registry.resolved import ResolvedSource

_MAX_TESTED_ROW_COUNT = 50_000


def check_oof_roles(statistics: SegmentStatistics, training: Training) -> None:
    """Reject an OOF source that holds the labels, has unfilled rows, or has its columns in another order."""
    stream = statistics.stream
    if stream.text != (training.truth.task == "text"):
        return
    dataset = stream.dataset
    checks = dataset.context.registry.checks
    samples = {name: raw_statistics.sample for name, raw_statistics in statistics.raw.items()}
    for source, predictions in zip(stream.sources, training.preds):
        selection = dataset.files[source.name][0]
        values = samples[source.name]
        labels = training.truth.y[:: statistics.raw[source.name].stride]
        other_sources = [sample for name, sample in samples.items() if name != source.name]
        check_label_copy(selection, values, labels, other_sources, checks)
        if stream.text:
            continue
        check_assumed_alignment(selection, predictions, training.truth.y, checks)
        if training.truth.task == "multiclass":
            check_class_columns(selection, values, checks)
        if _has_implicit_column_order(dataset, source) and labels.shape == values.shape:
            check_column_order(selection.table, values, dataset.columns, labels, checks)
        _check_unfilled_rows(stream, source, statistics.raw[source.name], predictions, training.truth)


def _check_unfilled_rows(
    stream: SegmentStream, source: ResolvedSource, raw_statistics: RunningStatistics, predictions: Array, truth: Truth
) -> None:
    """Reject rows left at 0. `predictions` are normalized, so a source whose sample has zeros is read again."""
    if raw_statistics.low > 0 or (source.normalize and not find_zero_rows(raw_statistics.sample).any()):
        return
    dataset = stream.dataset
    stride = compute_prime_stride(len(predictions), _MAX_TESTED_ROW_COUNT)
    # For a large source, the sampled rows must fail the test before it is read again.
    if (
        source.normalize
        and stride > 1
        and not _has_unfilled_sample(raw_statistics.sample, truth, raw_statistics.stride)
    ):
        return
    if source.normalize:
        predictions = SegmentStream(dataset, stream.segment, [replace(source, normalize=())]).read_all()[0][0]
    if not _has_unfilled_sample(predictions[::stride], truth, stride):
        return
    rows = np.flatnonzero(find_zero_rows(predictions))
    first_row = dataset.ids.describe_row(int(stream.rows[int(rows[0])]))
    dataset.context.registry.checks.reject(
        Check.UNFILLED_OOF,
        f"{dataset.files[source.name][0].table.name}: the prediction is exactly 0 in {format_count(len(rows), 'row')} "
        f"(first: {first_row}), and the labels do not support that; a fold was probably never predicted. "
        "Fill those rows, or remove them from every OOF file",
    )


def _has_unfilled_sample(values: Array, truth: Truth, stride: int) -> bool:
    return has_unfilled_rows(values, truth.y[::stride], None if truth.fold is None else truth.fold[::stride])


def _has_implicit_column_order(dataset: Dataset, source: ResolvedSource) -> bool:
    is_array = dataset.files[source.name][0].table.is_positional
    return is_array and len(dataset.columns) > 1 and not source.files[dataset.side].columns


def check_test_roles(statistics: SegmentStatistics, combiner: Step, is_fitted: bool) -> None:
    """Reject a test source that is a sample, has its columns in another order, or that `combiner` would misread."""
    stream = statistics.stream
    samples = {name: raw_statistics.sample for name, raw_statistics in statistics.raw.items()}
    for source in stream.sources:
        _check_placeholder(statistics, source, samples, is_fitted)
        if combiner.traits.ranked_lists:
            _check_ranked_lists(stream.dataset, source, samples[source.name], combiner)
        if not stream.text and _has_implicit_column_order(stream.dataset, source):
            _check_test_column_order(stream.dataset, source, samples, is_fitted)


def _check_placeholder(
    statistics: SegmentStatistics, source: ResolvedSource, samples: dict[str, Array], is_fitted: bool
) -> None:
    dataset = statistics.stream.dataset
    selection = dataset.files[source.name][0]
    values = samples[source.name]
    raw_statistics = statistics.raw[source.name]
    if is_fitted and not find_unused_columns(selection):
        return  # a source with OOF predictions is a model, however uninformative
    if statistics.stream.text:
        if raw_statistics.stride > 1:
            return  # the rows that were not sampled may vary
    elif (values.min(), values.max()) != (raw_statistics.low, raw_statistics.high) or (
        source.weight != 1 and values.any()
    ):
        return  # the rows vary, or the constant is a prior with a chosen weight
    if is_placeholder(values, [sample for name, sample in samples.items() if name != source.name]):
        cause = f"has the same '{selection.columns[0]}' in every row, as a sample submission does"
        reject_sample(selection.table, cause, dataset.context.registry.checks)


def _check_ranked_lists(dataset: Dataset, source: ResolvedSource, cells: Array, combiner: Step) -> None:
    selection = dataset.files[source.name][0]
    for column, column_cells in zip(selection.columns, cells.reshape(len(cells), -1).T):
        cell_format = detect_cell_format(column_cells, column)
        if cell_format is not None:
            dataset.context.registry.checks.reject(
                Check.RANKED_LISTS,
                f"{selection.table.name}: column '{column}' holds {cell_format}, and {combiner.title} would reorder "
                f"their numbers as the items of a ranked list. Use a combiner plugin for {cell_format}",
            )


def _check_test_column_order(
    dataset: Dataset, source: ResolvedSource, samples: dict[str, Array], is_fitted: bool
) -> None:
    reference = next(
        (sample for name, sample in samples.items() if not dataset.files[name][0].table.is_positional), None
    )
    if reference is None and is_fitted:
        oof_files = source.files.get("oof")
        if oof_files is None or (
            dataset.context.inputs.open(oof_files.inputs[0]).is_positional and not oof_files.columns
        ):
            return  # the labels have confirmed the order of this source's arrays
    table = dataset.files[source.name][0].table
    check_column_order(table, samples[source.name], dataset.columns, reference, dataset.context.registry.checks)
