"""Read the labels of the OOF rows, infer the task, and encode the labels in the shape of the predictions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_count, format_items, suggest_choice
from kensemble._utils.labels import (
    canonicalize_label,
    encode_labels,
    infer_class_names,
    strip_integral_decimals,
)
from kensemble._utils.notes import note
from kensemble.data.dataset import Dataset
from kensemble.exceptions import KensembleError, PluginError
from kensemble.io.cells import cast_to_float, cast_to_text, convert_to_matrix
from kensemble.io.column_names import match_classes, match_column_names
from kensemble.plugin.step import Step
from kensemble.plugin.traits import MetricInput
from kensemble.plugin.truth import Task, Truth
from kensemble.registry.paths import sort_naturally
from kensemble.registry.resolved import ResolvedSource

_FLOAT32_TOLERANCE = 2e-7
_TEXT_INPUTS = (MetricInput.LABELS, MetricInput.TEXT)
_PROBE_ROW_COUNT = 20


@dataclass(frozen=True)
class Labels:
    """The labels of the OOF rows."""

    y: Array  # (rows[, columns]); with several label columns, NaN marks a cell with no label
    task: Task
    columns: tuple[str, ...]  # the class or target that each prediction column predicts
    binary_names: tuple[str, ...] = ()  # the labels that 0 and 1 stand for, if they are not 0 and 1
    frame: pl.DataFrame | None = None  # the label columns as written


def read_labels(oof: Dataset, sources: Sequence[ResolvedSource], text: bool = False) -> Labels:
    """Read the labels from their own file, or else from `sources`. `text` is true if the predictions are strings."""
    if oof.label_tables:
        file_name = oof.label_tables[0][0].name
        frame = oof.read_columns(oof.label_tables, oof.label_columns)
    else:
        file_name = oof.lookups[-1][0][0].name
        frame = _merge_source_labels(oof, sources)
    return _LabelEncoder(oof, frame, file_name).encode(text)


def _merge_source_labels(oof: Dataset, sources: Sequence[ResolvedSource]) -> pl.DataFrame:
    """Return the label columns of the sources' files, which must agree wherever two have a label."""
    (first_name, merged), *other_frames = oof.read_columns_per_source(sources, oof.label_columns).items()
    for name, frame in other_frames:
        if frame.equals(merged):
            continue
        for first, second in zip(merged, frame):
            rows = _find_different_rows(first, second)
            if len(rows):
                raise KensembleError(
                    f"{first_name} and {name} disagree on '{first.name}' for {format_count(len(rows), 'row')}; "
                    f"{oof.ids.describe_row(rows[0])} is '{first[rows[0]]}' in one and '{second[rows[0]]}' in the other"
                )
        if any(column.has_nulls() for column in merged):
            merged = pl.DataFrame(
                [cast_to_text(first).fill_null(cast_to_text(second)) for first, second in zip(merged, frame)]
            )
    return merged


def _find_different_rows(first: pl.Series, second: pl.Series) -> pl.Series:
    """Return the rows in which two label columns differ by more than their spelling or float32 rounding."""
    first_numbers = cast_to_float(first)
    second_numbers = cast_to_float(second)
    tolerance = _FLOAT32_TOLERANCE * first_numbers.abs() * (first_numbers != first_numbers.round())
    is_close = first_numbers.is_finite() & ((first_numbers - second_numbers).abs() <= tolerance)
    return ((cast_to_text(first) != cast_to_text(second)) & ~is_close).fill_null(False).arg_true()


def _normalize_class_names(column: pl.Series) -> pl.Series:
    """Return `column` as text in which `1.0` is the class `1`."""
    labels = cast_to_text(column)
    decimals = labels.filter(labels.str.contains(".", literal=True)).unique()
    return labels.replace({label: strip_integral_decimals(label) for label in decimals})


@dataclass(frozen=True)
class _LabelEncoder:
    """Converts the label columns `frame`, which came from the file `file_name`, to `Labels`."""

    oof: Dataset
    frame: pl.DataFrame
    file_name: str

    @property
    def _metric(self) -> Step | None:
        return self.oof.context.registry.metric

    @property
    def _metric_input(self) -> MetricInput | None:
        return self._metric.traits.takes if self._metric else None

    @property
    def _positive_label(self) -> str | None:
        config = self.oof.context.registry.config.labels
        return config.positive if config else None

    def encode(self, has_text_predictions: bool) -> Labels:
        """Choose the task from the shapes of the labels and the predictions, and from what the metric takes."""
        # An empty mask, or an empty list of relevant items, is a label too.
        if not (has_text_predictions and self._metric_input is MetricInput.TEXT):
            self._check_blank_cells(has_text_predictions)
        if has_text_predictions and (
            self._metric_input in _TEXT_INPUTS or not np.isfinite(convert_to_matrix(self.frame)).all()
        ):
            return self._encode_text()
        repeat_count, remainder = divmod(len(self.oof.columns), self.frame.width)
        if self._metric and self._metric.traits.repeats_labels and repeat_count > 1 and not remainder:
            names = self.frame.columns if self.frame.width == 1 else self._order_label_columns(self.frame.width)
            y = np.tile(self._convert_to_numbers(names), repeat_count)
            return Labels(y, "multitarget", self.oof.columns, frame=self.frame)
        if self.frame.width > 1:
            return self._encode_targets()
        if len(self.oof.columns) == 1:
            return self._encode_single_column()
        return self._encode_classes()

    def _create_error(self, message: str) -> KensembleError:
        return KensembleError(f"{self.file_name}: {message}")

    def _check_blank_cells(self, has_text_predictions: bool) -> None:
        """Reject a blank label. Among several numeric label columns, only a column with no label at all."""
        allows_blanks = self.frame.width > 1 and not has_text_predictions
        for column in self.frame:
            numbers = cast_to_float(column)
            # Among words, `None` and `NA` can be the names of classes.
            is_text = has_text_predictions or numbers.is_infinite().any()
            is_blank = column.is_null() if is_text else numbers.fill_nan(None).is_null()
            if is_blank.all() or (is_blank.any() and not allows_blanks):
                rows = is_blank.arg_true()
                first_row = self.oof.ids.describe_row(rows[0])
                raise self._create_error(f"no '{column.name}' for {format_count(len(rows), 'row')}, first {first_row}")

    def _order_label_columns(self, column_count: int | None = None) -> list[str]:
        """Return the label columns in the order of the prediction columns, or of the first `column_count` of them."""
        columns = self.oof.columns[:column_count]
        names = match_column_names(self.frame.columns, columns)
        if names is None and list(columns) != [str(index) for index in range(self.frame.width)]:
            raise self._create_error(
                f"cannot tell which of the labels {format_items(self.frame.columns, 6)} goes with which of the "
                f"predictions {format_items(columns, 6)}; name them alike"
            )
        return names or self.frame.columns

    def _encode_text(self) -> Labels:
        names = self.frame.columns if len(self.oof.columns) == self.frame.width == 1 else self._order_label_columns()
        y = convert_to_matrix(pl.DataFrame([_normalize_class_names(self.frame[name]) for name in names]), text=True)
        if self._positive_label:
            self._find_positive_class(self._positive_label, encode_labels(y)[1])
        y = y[:, 0] if len(names) == 1 else y
        if self._metric and not _accepts_text(self._metric, y):
            raise self._create_error(
                f"{self._metric.title} needs numbers, and the labels are text; use accuracy, f1 or mapk"
            )
        return Labels(y, "text", tuple(names), frame=self.frame)

    def _convert_to_numbers(self, names: Sequence[str]) -> Array:
        """Return the label columns `names` as (rows, columns), with NaN for a blank cell."""
        y = convert_to_matrix(pl.DataFrame([self.frame[name] for name in names]))
        has_text = np.isinf(y).any(axis=0)
        if has_text.any():
            raise self._create_error(f"label '{names[int(has_text.argmax())]}' must be numbers")
        return y

    def _encode_targets(self) -> Labels:
        names = self._order_label_columns()
        y = self._convert_to_numbers(names)
        task: Task = "multitarget"
        if y.min() >= 0 and np.allclose(y.sum(axis=1), 1, atol=0.02):
            task = "multiclass"
        elif (np.isin(y, (0, 1)) | np.isnan(y)).all():
            task = "multilabel"
        return Labels(y, task, tuple(names), frame=self.frame)

    def _encode_classes(self) -> Labels:
        """One-hot encode a column of classes, in the order of the prediction columns."""
        labels = _normalize_class_names(self.frame.to_series())
        classes = sort_naturally(labels.unique())
        columns = self.oof.columns
        has_only_arrays = all(file.table.is_positional for files in self.oof.files.values() for file in files)
        if has_only_arrays and columns[0] == "0" and len(classes) == len(columns):
            # The columns of an array follow scikit-learn's `classes_`, which are sorted.
            is_numeric = cast_to_float(labels).is_finite().all()
            columns = tuple(sorted(classes, key=float if is_numeric else str))
        column_by_class = self._match_class_columns(classes, columns)
        unused_columns = [column for column in columns if column not in column_by_class.values()]
        if unused_columns:
            note(
                f"each column is taken for a class, but no row has {format_items(unused_columns)}; "
                "if they are draws, set oof.draws"
            )
        has_decision_step = any(step.traits.decides for step in self.oof.context.registry.blend.postprocess)
        if self._metric and self._metric_input is MetricInput.VALUES and not has_decision_step:
            note(
                f"{self._metric.name} is taken on each class's column against 0 and 1, "
                f"not on the values of '{labels.name}'"
            )
        codes = labels.replace_strict({label: columns.index(column) for label, column in column_by_class.items()})
        y = np.zeros((len(codes), len(columns)))
        y[np.arange(len(codes)), codes.to_numpy()] = 1
        class_by_column = dict(zip(columns, infer_class_names(columns, classes)))
        class_by_column |= {column: label for label, column in column_by_class.items()}
        return Labels(y, "multiclass", tuple(class_by_column[column] for column in columns), frame=self.frame)

    def _match_class_columns(self, classes: Sequence[str], columns: Sequence[str]) -> dict[str, str]:
        """Return a different one of `columns` for each of `classes`."""
        name = self.frame.columns[0]
        column_by_class = match_classes(classes, columns)
        unmatched = [label for label in classes if label not in column_by_class]
        if unmatched:
            raise self._create_error(
                f"no prediction column is named for the class {format_items(unmatched)} of '{name}'; the columns are "
                f"{format_items(columns, 8)}. If one is the prediction, name it with oof: {{columns: ...}}"
            )
        column, class_count = Counter(column_by_class.values()).most_common(1)[0]
        if class_count > 1:
            labels = format_items([label for label in classes if column_by_class[label] == column])
            raise self._create_error(f"the classes {labels} of '{name}' fit the same column, '{column}'")
        return column_by_class

    def _encode_single_column(self) -> Labels:
        """Encode one label column for one prediction column, as a binary task or a regression."""
        name = self.frame.columns[0]
        y = convert_to_matrix(self.frame)[:, 0]
        if self._positive_label is None:
            task = self._infer_numeric_task(y)
            if task is None:
                raise self._explain_non_binary_labels(y)
            return Labels(y, task, (name,), frame=self.frame)
        labels = _normalize_class_names(self.frame.to_series())
        classes = sort_naturally(labels.unique())
        positive = self._find_positive_class(self._positive_label, classes)
        binary_names = tuple(sorted(classes, key=positive.__eq__)) if len(classes) == 2 else ()
        return Labels((labels == positive).to_numpy().astype(np.float64), "binary", (name,), binary_names, self.frame)

    def _infer_numeric_task(self, y: Array) -> Task | None:
        """Return the task for the labels `y` (rows,), or None if the metric requires the positive class."""
        if not np.isfinite(y).all():
            return None
        if ((y == 0) | (y == 1)).all():
            return "binary"
        if self._metric_input is MetricInput.PROBABILITIES:
            return "binary" if y.min() >= 0 and y.max() <= 1 else None
        if self._metric and self._metric.traits.binary_labels:
            return None
        has_two_values = ((y == y.min()) | (y == y.max())).all()
        if has_two_values and self._metric_input in (MetricInput.ORDER, MetricInput.LABELS):
            return None
        return "regression"

    def _explain_non_binary_labels(self, y: Array) -> KensembleError:
        labels = _normalize_class_names(self.frame.to_series())
        classes = sort_naturally(labels.unique())
        is_finite = np.isfinite(y)
        if len(classes) > 2 and is_finite.all() and (y != y.round()).any():
            return self._create_error(
                f"'{labels.name}' holds fractions such as {format_items(classes)}; {self._metric} needs 0 and 1"
            )
        if len(classes) > 2 and 0.5 < is_finite.mean() < 1:
            row = int(is_finite.argmin())
            return self._create_error(
                f"column '{labels.name}', {self.oof.ids.describe_row(row)}: '{labels[row]}' is not a number"
            )
        return self._create_error(
            f"'{labels.name}' holds {format_items(classes)} and there is one prediction column. Say which label it is "
            f"the probability of: labels: {{columns: {labels.name}, positive: {classes[-1]}}}"
        )

    def _find_positive_class(self, positive: str, classes: Sequence[str]) -> str:
        """Return the one of `classes` that the registry's `positive` spells."""
        if positive in classes:
            return positive
        for label in classes:
            if canonicalize_label(label) == canonicalize_label(positive):
                return label
        raise self._create_error(
            f"the positive label '{positive}' is not in '{self.frame.columns[0]}'. {suggest_choice(positive, classes)}"
        )


def _accepts_text(metric: Step, y: Array) -> bool:
    """Return whether `metric` can score the text labels `y`. `takes="values"` is the default, so it is tried."""
    if metric.traits.takes is not MetricInput.VALUES:
        return metric.traits.takes in _TEXT_INPUTS
    if "metadata" in metric.plugin.parameters:
        return True
    try:
        Truth(y[:_PROBE_ROW_COUNT], "text", metric).score(y[:_PROBE_ROW_COUNT])
    except PluginError as error:
        return not isinstance(error.__cause__, TypeError | ValueError)
    return True
