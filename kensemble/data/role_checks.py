"""Verify the role of each selected column and file: no id, key, fold, label or sample may be a prediction."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_items
from kensemble.checks import Check, CheckPolicy
from kensemble.data.roles import EDGE_COLUMN_COUNT, has_fractions
from kensemble.data.selection import ColumnSelection
from kensemble.io.cells import cast_to_float, cast_to_text, convert_to_matrix
from kensemble.io.column_names import is_fold_name, is_key_name, is_sample_name
from kensemble.io.table import ReadRequest, Table

_MIN_ROW_COUNT = 20  # below this, integer or equal values are plausible by chance


def check_key_columns(selections: Sequence[ColumnSelection], sample: Table | None, checks: CheckPolicy) -> None:
    """Reject a column that was selected by default and may be an id, a key, a fold or a label.

    `selections` has one entry per source, with the columns in the same order.
    """
    selections = [
        selection for selection in selections if selection.draw_count == 1 and not selection.table.is_positional
    ]
    if not selections:
        return
    width = selections[0].width
    key_name_indices = {
        index for selection in selections for index, name in enumerate(selection.columns) if is_key_name(name)
    }
    if width == 1 and not key_name_indices:
        return
    indices = [
        index
        for index in range(width)
        if index in key_name_indices or min(index, width - 1 - index) < EDGE_COLUMN_COUNT
    ]
    if sample is not None and width > 1:
        indices_to_check = _find_sample_keys(sample, selections[0], indices)
    else:
        indices_to_check = indices
    for index in indices_to_check:
        for selection in selections if index in key_name_indices else selections[:1]:
            if _is_key_column(selection, index, selections, indices):
                column = selection.columns[index]
                checks.reject(
                    Check.COLUMN_ROLES,
                    f"{selection.table.name}: column '{column}' may be an id, a key, a fold or a label, and would be "
                    "blended as a prediction. Name the id columns with `id` (--id), "
                    "or the predictions with the registry's `columns`",
                )
                return


def _find_sample_keys(sample: Table, selection: ColumnSelection, indices: Sequence[int]) -> list[int]:
    """Return the `indices` of the columns that vary in `sample`, where predictions have a constant placeholder."""
    columns = {index: column for index in indices if (column := sample.find_column(selection.columns[index]))}
    if not columns:
        return []
    head = sample.head(list(columns.values()))
    varying = [index for index, column in columns.items() if head[column].n_unique() > 1]
    if len(varying) < len(columns):
        return varying
    return [index for index in varying if is_key_name(columns[index])]


def _is_key_column(
    selection: ColumnSelection, index: int, selections: Sequence[ColumnSelection], indices: Sequence[int]
) -> bool:
    column = selection.columns[index]
    cells = selection.table.head([column])[:, 0]
    numbers = cast_to_float(cells).to_numpy()
    if has_fractions(numbers):
        return False
    is_named = is_key_name(column)
    if is_named and selection.width > 1 and (is_fold_name(column) or cells.is_unique().all()):
        return True
    if not np.isfinite(numbers).all():
        return False
    is_float_typed = cast_to_text(cells).str.contains(".", literal=True).any()
    if not is_named and (not numbers.any() or (is_float_typed and len(cells) < _MIN_ROW_COUNT)):
        return False
    heads = (
        convert_to_matrix(other.table.head([other.columns[position] for position in indices])) for other in selections
    )
    if not any(map(has_fractions, heads)):
        return False
    # The leading rows do not decide: sorted or sparse predictions can start with integers.
    candidates = [selection] if is_named else selections
    return all(_is_integer_column(other.table, other.columns[index]) for other in candidates)


def _is_integer_column(table: Table, column: str) -> bool:
    batches = table.iter_batches(ReadRequest({column: pl.String}, skip_validation=True))
    return not any(has_fractions(convert_to_matrix(batch)) for batch in batches)


def check_sample_names(tables: Sequence[Table], checks: CheckPolicy) -> None:
    """Reject a source that has the file name of a sample submission, unless every source has such a name."""
    samples = [table for table in tables if table.path and is_sample_name(table.path.name)]
    if 0 < len(samples) < len(tables):
        reject_sample(samples[0], "has the name of a sample submission", checks)


def reject_sample(table: Table, cause: str, checks: CheckPolicy) -> None:
    """Reject `table` as a source; `cause` explains why it is classified as a sample submission."""
    checks.reject(
        Check.SAMPLE_AS_SOURCE,
        f"{table.name}: this source {cause}, and would be blended as predictions. "
        "Remove it from the sources and name it with `sample` (--sample)",
    )


def is_placeholder(values: Array, other_sources: Sequence[Array]) -> bool:
    """Return whether all rows of `values` (rows[, columns]) are equal, while those of another source vary."""
    if (values != values[0]).any() or all((other == other[0]).all() for other in other_sources):
        return False
    if len(values) >= _MIN_ROW_COUNT:
        return True
    return values.dtype.kind == "f" and not values.any() and all(map(has_fractions, other_sources))


def find_unused_columns(selection: ColumnSelection) -> list[str]:
    """Return the columns of the file that are not selected and not named like a key."""
    used = {*selection.ids, *selection.columns}
    return [name for name in selection.table.columns if name not in used and not is_key_name(name)]


def check_class_columns(selection: ColumnSelection, values: Array, checks: CheckPolicy) -> None:
    """Reject `values` (rows, classes) whose columns rise together, as draws of one probability do."""
    if len(values) < _MIN_ROW_COUNT or values.min() < 0 or values.max() > 1 or not np.ptp(values, axis=0).all():
        return
    if np.corrcoef(values[:, :EDGE_COLUMN_COUNT], rowvar=False).min() > 0.5:
        checks.reject(
            Check.COLUMN_ROLES,
            f"{selection.table.name}: columns {format_items(selection.columns)} would be read as classes, "
            "but they rise and fall together. Name them with `draws`, or name the prediction with `columns`",
        )


def check_label_copy(
    selection: ColumnSelection, values: Array, labels: Array, other_sources: Sequence[Array], checks: CheckPolicy
) -> None:
    """Reject OOF `values` that equal `labels`, unless a classifier could be that accurate.

    All arrays are (rows[, columns]), for the same rows.
    """
    if values.shape != labels.shape or len(labels) < _MIN_ROW_COUNT or (labels == labels[0]).all():
        return
    is_text = labels.dtype.kind in "OU"
    # A numeric copy may have been saved as float32.
    if not (np.array_equal(values, labels) if is_text else np.allclose(values, labels, rtol=1e-6, atol=0)):
        return
    unused = find_unused_columns(selection)
    has_alternative = any(re.search("pred|oof|prob", name, re.IGNORECASE) for name in unused)
    error_counts = [
        np.count_nonzero(other != labels if is_text else np.abs(other - labels) >= 0.5) for other in other_sources
    ]
    is_implausible = min(error_counts, default=0) >= max(_MIN_ROW_COUNT, 0.02 * labels.size)
    if has_alternative or is_implausible or (not is_text and has_fractions(labels)):
        candidates = f"; the file also has {format_items(unused)}" if unused else ""
        checks.reject(
            Check.LABEL_AS_PREDICTION,
            f"{selection.table.name}: column {format_items(selection.columns)} equals the labels, "
            f"and would be blended as a prediction{candidates}. "
            "Name the prediction with `oof: {columns: ...}`, or remove the source",
        )
