"""Select the prediction columns of a file, and score them against labels or compare them with a test file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.labels import BOOLEAN_LABELS, encode_labels, parse_quantile_levels
from kensemble._utils.ranks import rank_columns
from kensemble.io.cells import cast_to_float, cast_to_text, convert_to_matrix
from kensemble.io.table import ArrayTable
from kensemble.pipeline.checks.scale_detection import ValueProfile, compute_profile, find_scale_difference
from kensemble.scaffold import names
from kensemble.scaffold.draft import abbreviate_columns, unwrap_single
from kensemble.scaffold.names import has_word, is_prediction_name
from kensemble.scaffold.preview import Previews, TablePreview

_REFERENCE_FILE_COUNT = 3
_MAX_CLASS_COUNT = 100
_SCORED_CLASS_COUNT = 10
_MIN_CORRELATION_ROW_COUNT = 100
_MIN_CONSTANT_ROW_COUNT = 5  # fewer equal values can be predictions
_SIGNIFICANT_Z_SCORE = 3


@dataclass(frozen=True, eq=False)
class Columns:
    """Columns of one table that belong together: a source's predictions, the labels, or the sample's cells."""

    preview: TablePreview
    names: list[str]
    are_draws: bool = False
    model_name: str = ""  # set if the table has a column for each model

    @property
    def width(self) -> int:
        return 1 if self.are_draws else len(self.names)

    @property
    def display_path(self) -> str:
        return f"{self.preview.display_path}: {self.names[0]}" if self.model_name else self.preview.display_path

    @cached_property
    def numbers(self) -> Array:
        """The sampled values (rows, width), with draws averaged, NaN for a blank and infinity for text."""
        values = convert_to_matrix(self.preview.sample[self.names])
        return np.ma.masked_invalid(values).mean(axis=1).filled(np.nan)[:, None] if self.are_draws else values

    @cached_property
    def distinct_cells(self) -> list[str]:
        return cast_to_text(self.preview.sample[self.names[0]]).drop_nulls().unique(maintain_order=True).to_list()

    @cached_property
    def profile(self) -> ValueProfile:
        values = self.numbers[np.isfinite(self.numbers).all(axis=1)]
        values = values if len(values) else np.zeros((1, 1))
        return compute_profile(values[:, 0] if self.width == 1 else values, self.preview.row_count or len(values))

    @property
    def are_text(self) -> bool:
        return bool(np.isinf(self.numbers).any())

    @property
    def are_words(self) -> bool:
        return self.are_text or any(cell.lower() in BOOLEAN_LABELS for cell in self.distinct_cells[:2])

    @cached_property
    def are_labels(self) -> bool:
        """Whether the cells are class labels or text, as opposed to continuous values."""
        if not self.preview.fractional_columns.isdisjoint(self.names):
            return False
        return self.are_words or len(self.distinct_cells) <= _MAX_CLASS_COUNT

    @property
    def list_length(self) -> int:
        """The number of items in each cell if all cells are lists of one length, else 0."""
        lengths = {len(cell.split()) for cell in self.distinct_cells} if self.are_text else set()
        return max(lengths) if len(lengths) == 1 and max(lengths) > 1 else 0

    @property
    def sum_to_one(self) -> bool:
        totals = self.numbers.sum(axis=1)
        totals = totals[~np.isnan(totals) & (totals != 0)]
        return self.width > 1 and len(totals) > 0 and bool(np.allclose(totals, 1, atol=0.03))

    @cached_property
    def are_classes(self) -> bool:
        """Whether the columns are class probabilities, or logits, which unlike draws are not correlated."""
        if self.sum_to_one:
            return True
        values = self.numbers[np.isfinite(self.numbers).all(axis=1), :_MAX_CLASS_COUNT]
        if self.width == 1 or len(values) < _MIN_CORRELATION_ROW_COUNT or not np.ptp(values, axis=0).all():
            return False
        if self.width == 2 and not _are_numbered(self.names):
            return False
        correlations = np.corrcoef(values, rowvar=False)
        return bool(correlations[np.triu_indices_from(correlations, 1)].mean() < 0.1)

    @property
    def selector(self) -> str | list[str]:
        """The registry value that selects these columns."""
        array_name = self.preview.array_name
        if array_name and self.names == self.preview.value_columns:
            return array_name
        if array_name and self.preview.is_array:
            return unwrap_single([f"{array_name}_{index}" for index in self.names])
        return abbreviate_columns(self.names, self.preview.table.columns)

    def read_more_rows(self) -> "Columns":
        return replace(self, preview=self.preview.read_more_rows(self.names))

    def align_to(self, preview: TablePreview) -> pl.DataFrame:
        """Return these columns for the sampled rows of `preview`, with null for a missing row."""
        if preview is self.preview:
            return preview.sample[self.names]
        rows = preview.locate_sample(self.preview)
        return pl.DataFrame([self.preview.frame[name].gather(rows) for name in self.names])


def _are_numbered(columns: Sequence[str]) -> bool:
    return len(columns) > 1 and len({re.sub(r"\d+", "0", name) for name in columns}) == 1


def compare_columns(preview: TablePreview, other: TablePreview, column: str) -> bool | None:
    """Return whether `column` is equal in both tables, or None if they have no cell of it in common."""
    if other is preview or not other.has_columns([column]):
        return None
    cells = preview.sample[column]
    other_cells = Columns(other, [other.table.find_column(column) or column]).align_to(preview).to_series()
    is_present = cells.is_not_null() & other_cells.is_not_null()
    if not is_present.any():
        return None
    cells = cells.filter(is_present)
    other_cells = other_cells.filter(is_present)
    numbers = cast_to_float(cells).to_numpy()
    if np.isinf(numbers).any():
        return cast_to_text(cells).equals(cast_to_text(other_cells))
    return bool(np.allclose(numbers, cast_to_float(other_cells).to_numpy(), rtol=1e-6, atol=0, equal_nan=True))


def is_repeated(preview: TablePreview, column: str, references: Previews) -> bool | None:
    """Return whether a table in `references` has the same values in `column`; None if none has the column."""
    others = [other for other in references if other is not preview and other.has_columns([column])]
    results = {compare_columns(preview, other, column) for other in others[:_REFERENCE_FILE_COUNT]} - {None}
    return any(results) if results else None


def find_oof_columns(preview: TablePreview, references: Previews, submission_columns: Sequence[str]) -> list[str]:
    """Return the columns that may be predictions, or an empty list if they are indistinguishable from labels."""
    columns = preview.value_columns
    if preview.is_array or len(columns) == 1:
        return columns
    named = [name for name in columns if is_prediction_name(name)]
    named_fractional = [name for name in named if name in preview.fractional_columns]
    if named_fractional:
        return named_fractional
    # Labels and features are equal in other tables, and predictions are not.
    repeats = {name: is_repeated(preview, name, references) for name in columns}
    candidates = [name for name in columns if not repeats[name] and not has_word(name, names.TRUTH_WORDS)]
    unverified = [name for name in candidates if repeats[name] is None]
    labels = [name for name in unverified if has_word(name, names.LABEL_WORDS) or name in submission_columns]
    if len(labels) < len(candidates):
        candidates = [name for name in candidates if name not in labels]
    candidates = [name for name in candidates if name in preview.fractional_columns] or named or candidates
    is_ambiguous = len(candidates) == len(columns) and not references[1:] and not _are_numbered(candidates)
    return [] if is_ambiguous and not Columns(preview, candidates).sum_to_one else candidates


def group_columns(preview: TablePreview, columns: list[str], target_count: int) -> Columns | None:
    """Interpret `columns` as targets, quantiles, classes or draws; return None if they are unrelated."""
    if isinstance(preview.table, ArrayTable) and len(preview.table.shape) == 3:
        return Columns(preview, columns[: preview.table.shape[2]])
    grouped = Columns(preview, columns)
    if len(columns) in (1, target_count) or parse_quantile_levels(columns) or grouped.are_classes:
        return grouped
    return Columns(preview, columns, are_draws=True) if _are_numbered(columns) else None


def list_test_columns(preview: TablePreview, preferred: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return the column lists that may be a test file's predictions, starting with those in `preferred`."""
    candidates = [list(map(preview.table.require_column, group)) for group in preferred if preview.has_columns(group)]
    fractional = [name for name in preview.value_columns if name in preview.fractional_columns]
    if len(preview.frame) >= _MIN_CONSTANT_ROW_COUNT and fractional:
        # A test file may keep the sample's placeholder beside its predictions.
        varying = [name for name in fractional if preview.sample[name].n_unique() > 1]
        candidates = [group for group in candidates if any(preview.sample[name].n_unique() > 1 for name in group)]
        fractional = varying
    candidates += [list(filter(is_prediction_name, fractional)), fractional, preview.value_columns]
    return list(filter(None, candidates))


def match_test_columns(oof: Columns, preview: TablePreview, submission_columns: Sequence[str]) -> Columns | None:
    """Return the columns of the test file `preview` that have the shape, type and scale of `oof`, if any."""
    candidates = list_test_columns(preview, [[] if oof.are_draws else oof.names, submission_columns])
    if preview.is_array and oof.preview.is_array and preview.frame.width == oof.preview.frame.width:
        candidates = [oof.names]
    file_model_name = names.strip_role_words(names.split_path(preview.pattern)[-1])
    if oof.model_name and oof.model_name != file_model_name:
        candidates = [[name] for name in preview.value_columns if names.strip_role_words(name) == oof.model_name]
    for columns in candidates:
        test = group_columns(preview, columns, oof.width)
        if test and test.width == 2 and oof.width == 1 and test.sum_to_one:
            test = Columns(preview, columns[1:])
        if test is None or test.width != oof.width or test.are_labels != oof.are_labels:
            continue
        if test.are_labels or not (test.are_text or find_scale_difference(oof.profile, test.profile)):
            return test
    return None


@dataclass(frozen=True)
class Score:
    """Agreement of predictions with labels: 0 at chance, 1 if perfect, negative if reversed; NaN if undefined."""

    value: float = np.nan
    margin: float = np.inf  # the largest magnitude of `value` that chance explains

    @property
    def significance(self) -> float:
        return self.value / self.margin

    @property
    def beats_chance(self) -> bool:
        return self.significance > 1

    @property
    def is_perfect(self) -> bool:
        return self.value > 1 - 1e-9


def compute_score(predictions: Columns, labels: pl.DataFrame) -> Score:
    """Score `predictions` against `labels`, which has a row for each of their sampled rows."""
    values = predictions.numbers
    targets = convert_to_matrix(labels)
    is_valid = np.asarray(~np.isnan(np.hstack([values, targets])).any(axis=1))
    if not is_valid.any():
        return Score()
    values = values[is_valid]
    targets = targets[is_valid]
    has_class_columns = labels.width == 1 and predictions.are_classes
    if not (predictions.are_labels or has_class_columns or np.isinf(targets).any()) or labels.width > 1:
        return _compute_gini(values, targets)
    cells = cast_to_text(labels.to_series()).filter(is_valid)
    if predictions.are_labels and predictions.width == 1:
        predicted = cast_to_text(predictions.preview.sample[predictions.names[0]]).filter(is_valid)
        predicted = predicted.str.split(" ").list.first() if predictions.list_length else predicted
        predicted_codes, codes = encode_labels(np.stack([predicted.to_numpy(), cells.to_numpy()]))[0]
        frequent_codes = np.argsort(-np.bincount(codes))[:_SCORED_CLASS_COUNT]
        return _compute_gini(predicted_codes[:, None] == frequent_codes, codes[:, None] == frequent_codes)
    codes, classes = encode_labels(cells.to_numpy())
    if len(classes) > max(predictions.width, 2):
        return Score()
    if not has_class_columns:
        return _compute_gini(values, codes[:, None])
    if len(set(zip(values.argmax(axis=1), codes))) == len(set(values.argmax(axis=1))) == len(classes) > 1:
        return Score(1.0, _SIGNIFICANT_Z_SCORE / np.sqrt(len(codes)))
    one_hot = codes[:, None] == np.argsort(-np.bincount(codes))[:_SCORED_CLASS_COUNT]
    columns = find_class_columns(values, one_hot)
    return _compute_gini(values[:, columns], one_hot)


def find_class_columns(values: Array, one_hot: Array) -> Array:
    """Return for each class of `one_hot` (rows, classes) the column of `values` that rises most on its rows."""
    return np.asarray((one_hot.T @ (values - values.mean(axis=0))).argmax(axis=1))


def _compute_gini(values: Array, targets: Array) -> Score:
    """Return the normalized Gini coefficient of ranks, pooled over the columns of two (rows, columns) arrays.

    It equals 2 * AUC - 1 for binary targets, and Spearman's correlation for targets without ties.
    """
    if targets.shape[1] not in (1, values.shape[1]):
        return Score()
    center = (len(values) + 1) / 2
    value_ranks = rank_columns(values.astype(np.float64)) - center
    target_ranks = rank_columns(targets.astype(np.float64)) - center
    variance = np.mean(target_ranks**2)
    if not variance:
        return Score()
    standard_error = np.sqrt(len(values) / 12 / variance)
    return Score(float(np.mean(value_ranks * target_ranks) / variance), _SIGNIFICANT_Z_SCORE * standard_error)
