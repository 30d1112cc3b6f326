"""Check the metadata columns that a blend's steps declare: the test rows must have them, and no label may leak."""

from collections.abc import Mapping
from functools import partial
from itertools import chain

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array, is_text
from kensemble._utils.ranks import compute_pearson, compute_spearman, rank_columns
from kensemble.checks import Check, CheckPolicy
from kensemble.data.context import ExecutionContext
from kensemble.data.dataset import Dataset
from kensemble.io.cells import cast_to_float, cast_to_group_names
from kensemble.plugin.model import Training
from kensemble.plugin.step import Step
from kensemble.registry.resolved import BlendSpec

_MAX_SAMPLED_ROWS = 20_000
_MAX_SAMPLED_LABELS = 200_000
_MIN_SAMPLED_ROWS = 1_000
_MIN_ROW_COUNT = 30  # fewer rows can be ordered by chance
_MIN_MINORITY_COUNT = 5  # of the rows whose label is not the median
_MAX_TEXT_CLASS_COUNT = 20
# A residual is the share of a label column's variance that is left unexplained.
_MAX_LEAK_RESIDUAL = 0.05
_MIN_SOURCE_RESIDUAL_RATIO = 5  # a feature is no leak if a source is nearly as accurate
_MIN_IDENTIFIER_VALUE_COUNT = 10


def check_features(oof: Dataset, blend: BlendSpec, trainings: Mapping[str, Training]) -> None:
    """Reject a declared column that holds the label, that the test rows lack, or that determines the label."""
    registry = oof.context.registry
    normalizers = [step for source in blend.sources for step in source.normalize]
    for step in (*normalizers, blend.combine, *blend.postprocess):
        for column in step.metadata_columns:
            reject_leak = partial(_reject_leak, registry.checks, step, column)
            if column in oof.label_columns:
                reject_leak("labels", "is the label")
            oof.metadata.require_column(column)
            test_values = _read_test_values(oof.context, blend, step, column)
            for training in trainings.values():
                if _determines_label(training, column) and not _is_identifier(training, column, test_values):
                    reject_leak(oof.find_column_tables(column)[0][0].name, "gives away the label")


def _reject_leak(checks: CheckPolicy, step: Step, column: str, origin: str, cause: str) -> None:
    checks.reject(
        Check.FEATURE_LEAK,
        f"{origin}: column '{column}' {cause}, so {step.title} would get a held-out score that the test rows cannot "
        "repeat. Remove the column from the step's options",
    )


def _read_test_values(context: ExecutionContext, blend: BlendSpec, step: Step, column: str) -> pl.Series | None:
    """Return the distinct values of `column` on the test rows, or None if the registry has no test rows."""
    test_inputs = [source.files["test"].inputs[0] for source in blend.sources if "test" in source.files]
    index = context.open_table("index")
    if index is None and not test_inputs:
        return None
    tables = chain((index, context.open_table("sample")), map(context.inputs.open, test_inputs))
    table = next((table for table in tables if table and column in table.columns), None)
    if table is not None:
        values = cast_to_group_names(table.read({column: pl.String}).to_series().unique()).drop_nulls()
        if len(values):
            return values
    if table is not None:
        problem = f"it is blank in every row of {table.name}"
    elif index is not None:
        problem = f"{index.name} does not have it"
    else:
        problem = "the registry has no index"
    context.registry.checks.reject(
        Check.TEST_FEATURES,
        f"{step.title} uses column '{column}', which only the OOF rows have: {problem}. Name a file with the test ids "
        "and that column under index, or remove the column from the step's options",
    )
    return None


def _determines_label(training: Training, column: str) -> bool:
    """Return whether metadata `column` predicts a label column almost exactly, and far better than any source."""
    truth = training.truth
    row_count = int(np.clip(_MAX_SAMPLED_LABELS // truth.y[0].size, _MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS))
    # The shuffle also keeps the order of a file that is sorted by label from counting for the feature.
    rows = np.random.default_rng(0).permutation(len(truth))[:row_count]
    codes = _encode_values(training.metadata[column][rows])
    labels = truth.y[rows].reshape(len(rows), -1)
    if is_text(labels):
        labels = np.equal.outer(_encode_values(labels[:, 0]), np.arange(_MAX_TEXT_CLASS_COUNT)).astype(float)
    for index, label_column in enumerate(labels.T):
        is_labelled = ~np.isnan(label_column)
        residual = _compute_neighbor_residual(codes[is_labelled], label_column[is_labelled])
        if residual < _MAX_LEAK_RESIDUAL:
            source_residual = _compute_best_source_residual(training, rows[is_labelled], index)
            if _MIN_SOURCE_RESIDUAL_RATIO * residual <= source_residual:
                return True
    return False


def _encode_values(values: Array) -> Array:
    """Return integer codes that follow the order of numbers, or the first appearance of text."""
    if not is_text(values):
        return np.unique(values, return_inverse=True)[1]
    codes: dict[object, int] = {}
    return np.array([codes.setdefault(value, len(codes)) for value in values])


def _compute_neighbor_residual(codes: Array, labels: Array) -> float:
    """Estimate the residual of the labels' ranks from the differences between rows that are adjacent in `codes`.

    This finds any recoding of the label, monotonic or not, without fitting a model.
    """
    if (
        len(labels) < _MIN_ROW_COUNT
        or np.count_nonzero(labels != np.sort(labels)[len(labels) // 2]) < _MIN_MINORITY_COUNT
    ):
        return 1.0
    order = np.argsort(codes, kind="stable")
    codes = codes[order]
    ranks = rank_columns(labels).ravel()[order]
    is_unique = np.bincount(codes)[codes] == 1
    # The boundary between two repeated values carries no information about either of them.
    is_compared = (codes[1:] == codes[:-1]) | is_unique[1:] | is_unique[:-1]
    return float(np.mean(np.diff(ranks)[is_compared] ** 2) / (2 * ranks.var()))


def _compute_best_source_residual(training: Training, rows: Array, column_index: int) -> float:
    labels = training.truth.y
    if is_text(labels) or is_text(training.preds) or training.preds.shape[1:] != labels.shape:
        return 1.0
    labels = labels[rows].reshape(len(rows), -1)[:, column_index]
    correlations = [0.0]
    for source in training.preds:
        predictions = source[rows].reshape(len(rows), -1)[:, column_index]
        correlations += [compute_pearson(predictions, labels), compute_spearman(predictions, labels)]
    return 1 - float(np.nanmax(np.square(correlations)))


def _is_identifier(training: Training, column: str, test_values: pl.Series | None) -> bool:
    """Return whether `column` identifies groups, such as patients, that the held-out or test rows do not share.

    A label that is constant within such groups is no leak.
    """
    values = training.metadata[column]
    codes = _encode_values(values)
    value_count = int(codes.max()) + 1
    if value_count < _MIN_IDENTIFIER_VALUE_COUNT or 2 * value_count > len(codes):
        return False
    fold_ids = training.truth.fold_ids
    if len(np.unique(codes * (fold_ids.max() + 1) + fold_ids)) == value_count:
        return True
    if test_values is None:
        return False
    known_values = set(values.tolist())
    test_list = (test_values if is_text(values) else cast_to_float(test_values)).to_list()
    return 2 * sum(value in known_values for value in test_list) < len(test_list)
