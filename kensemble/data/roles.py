"""Resolve the role of each column of a file: id, prediction, label, fold or other metadata.

OOF and test files take the same route, through `RoleResolver`. It looks at a file's header and first rows only.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_count, format_items
from kensemble._utils.labels import canonicalize_label
from kensemble._utils.notes import note
from kensemble.checks import Check
from kensemble.data.selection import ColumnSelection, expand_column_patterns, select_draws
from kensemble.exceptions import KensembleError
from kensemble.io.cells import cast_to_float, convert_to_matrix, is_non_numeric
from kensemble.io.column_names import (
    is_fold_name,
    is_predicted_class_name,
    is_repeat_name,
    match_classes,
    match_column_names,
)
from kensemble.io.table import ID_NAME_PATTERN, ArrayTable, Table
from kensemble.registry.resolved import ResolvedRegistry, SideName, SourceFiles

EDGE_COLUMN_COUNT = 16  # the number of columns that are inspected at each end of a wide table
MAX_CLASS_COUNT = 1000
_PROBABILITY_NAME = re.compile(r"\.?(pred|prob|score|p[-.]?\d)", re.IGNORECASE)
_BINARY_CLASSES = (("-1", "1"), ("0", "1"), ("false", "true"))


def has_fractions(values: Array) -> bool:
    """Return whether any finite value is not an integer."""
    return bool((np.isfinite(values) & (values != np.round(values))).any())


def sums_to_one(values: Array) -> bool:
    """Return whether every row of `values` (rows, columns) is a probability distribution, allowing for rounding."""
    return bool(values.min() >= 0 and np.allclose(values.sum(axis=1), 1, atol=0.03))


def is_fractional_column(cells: pl.Series) -> bool:
    """Return whether any of `cells` is a number with a fraction, which an id is not expected to be."""
    return not cells.dtype.is_nested() and has_fractions(cast_to_float(cells).to_numpy())


def _is_blank_column(cells: pl.Series) -> bool:
    return not cells.dtype.is_nested() and bool(np.isnan(cast_to_float(cells).to_numpy()).all())


def _is_constant_column(cells: pl.Series) -> bool:
    return len(cells) > 1 and cells.n_unique() == 1


def _could_be_key(cells: pl.Series) -> bool:
    """Return whether `cells` have no fractions and are mostly filled. Rows of an outside dataset may have no id."""
    return not (is_fractional_column(cells) or _is_blank_column(cells) or 2 * cells.null_count() > len(cells))


def _read_edge_columns(table: Table, columns: Sequence[str]) -> list[pl.Series]:
    """Return the first rows of the first and last `EDGE_COLUMN_COUNT` of `columns`."""
    edge_columns = list(dict.fromkeys([*columns[:EDGE_COLUMN_COUNT], *columns[-EDGE_COLUMN_COUNT:]]))
    return table.head(edge_columns).get_columns() if edge_columns else []


def find_text_columns(table: Table, columns: Sequence[str]) -> list[str]:
    """Return those of `columns` that have text and no number in their first rows."""
    head = _read_edge_columns(table, columns)
    return [cells.name for cells in head if is_non_numeric(cells) and not _is_blank_column(cells)]


def has_pandas_index(table: Table) -> bool:
    """Return whether `table` came from a pandas object whose index holds the ids."""
    return bool(table.index) and table.index[0] in table.columns


def resolve_id_columns(table: Table, names: Sequence[str], optional: bool = False) -> tuple[str, ...]:
    """Return the id columns `names` as `table` spells them; empty for an array or a single column.

    With `optional`, any table that has none of `names` has no ids.
    """
    if table.is_positional or not names:
        return ()
    if not any(map(table.find_column, names)):
        # pandas objects are never matched by position.
        if len(table.index) == len(names) and (optional or has_pandas_index(table)):
            return table.index
        if table.has_unnamed_first_column and not optional:
            raise KensembleError(f"{table.name}: the first column has no name; if it holds the ids, call it {names[0]}")
        if optional or len(table.columns) == 1:
            return ()
    return tuple(map(table.require_column, names))


def infer_id_columns(table: Table, names: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the id columns `names` as `table` spells them; by default, its first column."""
    if names or table.is_positional:
        return resolve_id_columns(table, names)
    if has_pandas_index(table):
        return table.index
    if not table.columns:
        raise KensembleError(f"{table.name}: no column has a name")
    if table.has_unnamed_first_column and (len(table.columns) == 1 or starts_with_fractions(table)):
        raise KensembleError(f"{table.name}: the first column has no name; if it holds the ids, call it id")
    if len(table.columns) == 1:
        return ()
    first = table.require_column(table.columns[0])
    if has_trailing_id_column(table):
        last = table.columns[-1]
        note(f"'{last}' is taken for the id, since '{first}' cannot be one", subject=table.name)
        return (last,)
    return (first,)


def starts_with_fractions(table: Table) -> bool:
    """Return whether the first named column of `table` holds fractions."""
    return is_fractional_column(table.head(table.columns[:1]).to_series())


def has_trailing_id_column(table: Table) -> bool:
    """Return whether the last column is a unique id by name and content, and the first cannot be one."""
    if not ID_NAME_PATTERN.search(table.columns[-1]) or ID_NAME_PATTERN.search(table.columns[0]):
        return False
    first, last = table.head([table.columns[0], table.columns[-1]])
    if not last.is_unique().all() or is_fractional_column(last):
        return False
    return first.is_duplicated().any() or is_fractional_column(first)


@dataclass(frozen=True)
class RoleResolver:
    """Assigns the columns of the test files, or of the OOF files, to their roles."""

    registry: ResolvedRegistry
    side: SideName
    id_names: tuple[str, ...] = ()
    label_names: tuple[str, ...] = ()
    metadata_names: tuple[str, ...] = ()  # folds, groups, weights and descriptive columns

    def find_key_candidates(self, table: Table, files: SourceFiles) -> list[str]:
        """Return the columns that could be ids: those with no other role and no fractions."""
        if table.is_positional:
            return []
        named = _find_columns(table, [*self.label_names, *self.registry.config.cv.column, *files.columns])
        columns = [name for name in table.columns if name not in named and not _is_split_name(name)]
        head = _read_edge_columns(table, columns)
        candidates = [cells.name for cells in head if _could_be_key(cells)]
        if len(candidates) < len(head) and all(
            _is_constant_column(cells) for cells in head if cells.name in candidates
        ):
            return []
        has_label_name = "labels" in self.registry.tables and _find_columns(table, self.label_names)
        if len(candidates) == len(columns) and not (files.columns or has_label_name):
            return candidates[:-1]  # one column must be the prediction
        return [name for name in candidates if not (is_predicted_class_name(name) and len(table.columns) > 2)]

    def find_id_columns(self, table: Table, files: SourceFiles) -> tuple[str, ...]:
        """Return the id columns of a source's file; empty if no column could be an id."""
        if _find_columns(table, self.id_names) or has_pandas_index(table):
            return resolve_id_columns(table, self.id_names)
        has_unnamed_ids = table.has_unnamed_first_column and (self.side == "test" or not _has_row_numbers(table))
        if has_unnamed_ids or self.find_key_candidates(table, files):
            return resolve_id_columns(table, self.id_names)
        return ()

    def select_columns(self, table: Table, files: SourceFiles, expected: Sequence[str]) -> ColumnSelection:
        """Select the ids and predictions of `table`, in its own order. `expected` names the predictions, if known."""
        if isinstance(table, ArrayTable) and len(table.shape) == 3:
            return ColumnSelection(table, (), tuple(table.columns), table.shape[2])
        ids = self.find_id_columns(table, files)
        reserved = {*ids, *_find_columns(table, self.metadata_names)}
        labels = _find_columns(table, self.label_names)
        if files.draws:
            draws = expand_column_patterns(table, files.draws, {*reserved, *labels})
            return select_draws(table, ids, draws, files.columns or expected)
        if files.columns:
            if "labels" not in self.registry.tables:
                reserved.update(labels)
            columns = expand_column_patterns(table, files.columns, reserved)
        else:
            candidates = [name for name in table.columns if name not in reserved and name not in table.index]
            columns = self._choose_predictions(table, candidates, labels, expected)
        if not columns:
            raise KensembleError(f"{table.name}: no prediction column beside {format_items(sorted(reserved))}")
        return ColumnSelection(table, ids, tuple(map(table.require_column, columns)), len(columns))

    def select_expected_columns(self, table: Table, files: SourceFiles, expected: Sequence[str]) -> ColumnSelection:
        """Select the ids and one prediction for each of `expected`, in that order."""
        selection = self.select_columns(table, files, expected)
        if len(expected) == 1 and len(files.columns) <= 1:  # one name may be an array, a list column or a glob
            selection = self.select_positive_class(selection)
        return _reorder_selection(selection, expected, is_ordered=len(files.columns) > 1)

    def select_positive_class(self, selection: ColumnSelection) -> ColumnSelection:
        """Return only the positive class if `selection` is the two probabilities of a binary task."""
        if selection.width != 2 or selection.draw_count > 1 or self.registry.blend.is_text:
            return selection
        column = self._find_positive_column(selection)
        if column is None or not _are_class_probabilities(selection.table, selection.columns):
            return selection
        note(f"of the two class probabilities, '{column}' is used", subject=selection.table.name)
        return replace(selection, columns=(column,), width=1)

    def _find_positive_column(self, selection: ColumnSelection) -> str | None:
        labels = self.registry.config.labels
        if labels and labels.positive and canonicalize_label(labels.positive) != "1":
            if selection.table.is_positional:
                return None
            return match_classes([labels.positive], selection.columns).get(labels.positive)
        for classes in _BINARY_CLASSES:
            column_by_class = match_classes(classes, selection.columns)
            if len(set(column_by_class.values())) == 2:
                return column_by_class[classes[1]]
        return None

    def _choose_predictions(
        self, table: Table, candidates: list[str], labels: list[str], expected: Sequence[str]
    ) -> list[str]:
        """Return the predictions among `candidates`, where the registry does not name them."""
        if table.is_positional:
            return candidates
        columns = [name for name in candidates if name not in labels]
        expected_columns = _find_columns(table, expected)
        if expected and len(set(expected_columns).intersection(columns)) == len(expected):
            if labels:
                self._check_label_columns(table, labels, expected_columns)
            return expected_columns
        if self.side == "oof":
            columns = [name for name in columns if not _is_split_name(name)]
        if labels and not columns:
            if "labels" in self.registry.tables:
                return labels  # the labels are in another file, so these are predictions under their names
            raise KensembleError(
                f"{table.name}: no prediction column beside the labels. If {format_items(labels)} holds predictions, "
                "name the labels' own file with labels: {path: ...}"
            )
        if len(columns) > max(len(expected), 1) and not self.registry.blend.is_text:
            columns = self._drop_non_predictions(table, columns, expected)
        if labels:
            self._check_label_columns(table, labels, columns)
        return columns

    def _drop_non_predictions(self, table: Table, columns: list[str], expected: Sequence[str]) -> list[str]:
        """Remove from `columns` whatever accompanies class probabilities, and text beside numbers."""
        predicted_classes = list(filter(is_predicted_class_name, columns))
        # The test columns define the submission unless they are `expected`, so only a predicted class may be dropped.
        if not expected and self.side == "test":
            other_columns = [name for name in columns if name not in predicted_classes]
            if predicted_classes and _are_class_probabilities(table, other_columns):
                note(f"{format_items(predicted_classes)} left out: it is the predicted class", subject=table.name)
                return other_columns
            return columns
        probabilities = _find_class_probabilities(table, columns)
        if probabilities and (len(expected) <= 1 or len(probabilities) == len(expected)):
            return probabilities
        text_columns = find_text_columns(table, columns)
        numeric_columns = [name for name in columns if name not in text_columns]
        if len(numeric_columns) == 1 and predicted_classes and predicted_classes != numeric_columns:
            self.check_confidence(table, predicted_classes[0], numeric_columns[0])
        return numeric_columns or columns

    def check_confidence(self, table: Table, class_column: str, column: str) -> None:
        """Reject `column` if it is the probability of whichever class `class_column` predicts."""
        head = table.head([class_column, column])
        values = cast_to_float(head[column]).to_numpy()
        class_count = head[class_column].n_unique()
        if class_count > 1 and values.min() >= 1 / class_count and values.max() <= 1:
            self.registry.checks.reject(
                Check.COLUMN_ROLES,
                f"{table.name}: column '{column}' may be the confidence in the class under '{class_column}', not the "
                "probability of one class. Save a probability for each class, or name the prediction with `columns`",
            )

    def _check_label_columns(self, table: Table, labels: Sequence[str], predictions: Sequence[str]) -> None:
        """Reject `predictions` with no fractions beside columns that have the labels' names and do have them."""
        if "labels" not in self.registry.tables or len(labels) < len(self.label_names):
            return
        head = convert_to_matrix(table.head([*labels, *predictions[: len(labels)]]))
        is_fractional = [has_fractions(column) or np.isnan(column).all() for column in head.T]
        if any(is_fractional[: len(labels)]) and not all(is_fractional[len(labels) :]):
            raise KensembleError(
                f"{table.name}: cannot tell whether {format_items(labels)} or {format_items(predictions)} is the "
                "prediction; say which with oof: {columns: ...}"
            )


def _find_columns(table: Table, names: Sequence[str]) -> list[str]:
    return [column for column in map(table.find_column, names) if column is not None]


def _is_split_name(column: str) -> bool:
    return is_fold_name(column) or is_repeat_name(column)


def _has_row_numbers(table: Table) -> bool:
    """Return whether the first field of `table` is 0, 1, 2 and so on, as pandas saves a default index."""
    numbers = convert_to_matrix(table.read({table.fields[0]: pl.String}))[:, 0]
    return np.array_equal(numbers, np.arange(len(numbers)))


def _are_class_probabilities(table: Table, columns: Sequence[str]) -> bool:
    """Return whether the first rows of `columns` that are not blank sum to 1."""
    if not 2 <= len(columns) <= MAX_CLASS_COUNT:
        return False
    head = table.head(columns)
    if any(dtype.is_nested() for dtype in head.dtypes):
        return False
    values = convert_to_matrix(head)
    values = values[~np.isnan(values).all(axis=1)]
    return len(values) > 0 and sums_to_one(values)


def _find_class_probabilities(table: Table, columns: Sequence[str]) -> list[str]:
    """Return those of `columns` that form a probability distribution, or an empty list."""
    if len(columns) > MAX_CLASS_COUNT:
        return []
    fractional = [cells.name for cells in table.head(columns) if is_fractional_column(cells)]
    for candidates in (fractional, list(filter(_PROBABILITY_NAME.match, fractional))):
        if _are_class_probabilities(table, candidates):
            # A class whose probability rounds to 0 in the first rows has no fractions.
            return _add_zero_columns(table, columns, candidates)
    return []


def _add_zero_columns(table: Table, columns: Sequence[str], probabilities: list[str]) -> list[str]:
    """Add to `probabilities` those of `columns` that are 0 throughout and share their prefix."""
    prefix = commonprefix(probabilities)
    candidates = [name for name in columns if name.startswith(prefix) and not is_predicted_class_name(name)]
    return candidates if _are_class_probabilities(table, candidates) else probabilities


def _reorder_selection(selection: ColumnSelection, expected: Sequence[str], is_ordered: bool) -> ColumnSelection:
    """Put the columns in the order of `expected`. With `is_ordered`, names that do not match are taken as listed."""
    table = selection.table
    columns = selection.columns
    if selection.width != len(expected):
        verb = "is" if len(expected) == 1 else "are"
        raise KensembleError(
            f"{table.name}: {format_count(selection.width, 'prediction column')} ({format_items(columns, 6)}) where "
            f"{len(expected)} ({format_items(expected, 6)}) {verb} needed. "
            "Name the predictions with columns, or with draws if they are repeated predictions of one target"
        )
    # The listed indices of an array are not names, even where the classes are 0, 1, 2.
    if selection.draw_count > 1 or selection.width == 1 or (is_ordered and table.is_positional):
        return selection
    matched_columns = match_column_names(columns, expected)
    if matched_columns:
        return replace(selection, columns=tuple(matched_columns))
    if table.is_positional or table.is_list_column(columns):
        note(f"columns have no names, so they are taken as {format_items(expected, 6)} in turn", subject=table.name)
    elif not is_ordered:
        raise KensembleError(
            f"{table.name}: cannot tell which of {format_items(columns, 6)} is which of {format_items(expected, 6)}. "
            "List them in that order under columns"
        )
    return selection
