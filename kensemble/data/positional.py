"""Reject a match of rows or columns by position that another input contradicts."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_items
from kensemble.checks import Check, CheckPolicy
from kensemble.data.ids import RowIds
from kensemble.data.roles import MAX_CLASS_COUNT, sums_to_one
from kensemble.data.selection import ColumnSelection
from kensemble.data.table_views import GatheredTable
from kensemble.io.cells import cast_to_text, convert_to_matrix
from kensemble.io.column_names import is_fold_name
from kensemble.io.table import ArrayTable, ReadRequest, Table, select_columns
from kensemble.registry.paths import sort_naturally

_MAX_ID_CANDIDATES = 64  # columns inspected at each end of a table
_MIN_ROW_COUNT = 20  # to compare two row orders that no file declares


def check_renamed_ids(table: Table, ids: RowIds, label_columns: Sequence[str], checks: CheckPolicy) -> None:
    """Reject `table`, which is matched by position, if one of its columns holds `ids` in another order."""
    fields = dict.fromkeys([*table.fields[:_MAX_ID_CANDIDATES], *table.fields[-_MAX_ID_CANDIDATES:]])
    fields_to_read = [name for name in fields if name not in label_columns]
    if table.is_positional or not fields_to_read or not ids.names:
        return
    head = table.head(fields_to_read)
    # Each id column is tested alone, so that a composite id needs no search over combinations.
    for id_column in ids.slice(0, len(ids)):
        expected = _format_ids(id_column)
        for cells in filter(_could_be_ids, head):
            values = _format_ids(cells).unique().to_list()
            if len(ids.names) == 1 and len(values) < len(cells):
                continue
            if expected.filter(expected.is_in(values)).n_unique() < len(values):
                continue
            actual = _format_ids(table.read({cells.name: pl.String}, skip_validation=True)[:, 0])
            if not actual.equals(expected) and actual.sort().equals(expected.sort()):
                checks.reject(
                    Check.ROW_ORDER,
                    f"{table.name}: no column '{id_column.name}', so rows would be matched by position, but column "
                    f"'{cells.name}' has the ids of {ids.origin} in another order. Give the id one name in all files",
                )
                return


def _could_be_ids(cells: pl.Series) -> bool:
    is_scalar = cells.dtype.is_numeric() or cells.dtype in (pl.String, pl.Categorical, pl.Date, pl.Datetime)
    return is_scalar and not cells.has_nulls()


def _format_ids(cells: pl.Series) -> pl.Series:
    return cast_to_text(cells).str.strip_suffix(".0")


def _find_reordered_batch(selection: ColumnSelection, ids: RowIds) -> tuple[int, Array, pl.Series] | None:
    """Return the first batch that is not in the order of `ids`: its offset, its row indices and its predictions."""
    table = selection.table
    if ids.was_read_from(table, selection.ids):
        return None
    column = selection.columns[0]
    offset = 0
    previous_row = -1
    request = ReadRequest(dict.fromkeys([*selection.ids, column], pl.String), skip_validation=True)
    for batch in table.iter_batches(request):
        rows = ids.locate(select_columns(batch, selection.ids), table.name)
        known_rows = np.r_[previous_row, rows[rows >= 0]]
        if (np.diff(known_rows) < 0).any():
            return offset, rows, batch[column]
        previous_row = known_rows[-1]
        offset += len(batch)
    return None


def check_row_order(
    selections: Sequence[ColumnSelection], ids: RowIds, has_declared_order: bool, checks: CheckPolicy
) -> None:
    """Reject those of `selections` without ids whose row order is contradicted by those with ids.

    With `has_declared_order`, the sample or the labels give the order, and an input is rejected only if its values
    agree better with another file's order. Without it, the files with ids must share one order.
    """
    positional = [selection for selection in selections if not selection.ids]
    keyed = [selection for selection in selections if selection.ids]
    if not (ids.names and positional and keyed):
        return
    for reference in keyed:
        batch = _find_reordered_batch(reference, ids)
        if batch is None:
            continue
        offset, rows, predictions = batch
        file_rows = offset + np.arange(len(rows))
        for selection in positional:
            if not has_declared_order or _fits_other_rows(selection, predictions, rows, file_rows):
                cause = f"{ids.origin} and {reference.table.name} have different row orders"
                _reject_row_order(selection.table, cause, checks)
                return
    if not has_declared_order:
        _check_sorted_order(positional, keyed[0], ids, checks)


def _check_sorted_order(
    positional: Sequence[ColumnSelection], reference: ColumnSelection, ids: RowIds, checks: CheckPolicy
) -> None:
    """Reject an input in the order of the sorted ids where `reference` is not, as after concatenating folds."""
    if ids.frame is None or len(ids) < _MIN_ROW_COUNT:
        return
    sorted_rows = np.argsort(np.lexsort([column.rank("dense").to_numpy() for column in ids.frame][::-1]))
    head = reference.table.head([*reference.ids, reference.columns[0]])
    rows = ids.locate(select_columns(head, reference.ids), reference.table.name)
    for selection in positional:
        if _fits_other_rows(selection, head[reference.columns[0]], rows, sorted_rows[rows]):
            cause = f"its values follow the sorted ids and {ids.origin} is not sorted"
            _reject_row_order(selection.table, cause, checks)
            return


def _reject_row_order(table: Table, cause: str, checks: CheckPolicy) -> None:
    checks.reject(
        Check.ROW_ORDER,
        f"{table.name}: no ids, so rows would be matched by position, but {cause}. "
        "Save it with an id column, or sort all files alike",
    )


def _fits_other_rows(selection: ColumnSelection, predictions: pl.Series, rows: Array, other_rows: Array) -> bool:
    """Return whether the first column of `selection` agrees with `predictions` better at `other_rows` than `rows`."""
    moved = (rows >= 0) & (rows != other_rows)
    if not moved.any():
        return False
    table = selection.table
    column = selection.columns[0]
    if isinstance(table, ArrayTable):
        cells = pl.Series(table.read_matrix(slice(None), [column])[:, 0].tolist())
    else:
        cells = table.read({column: pl.String}, skip_validation=True)[:, 0]
    if max(rows.max(), other_rows.max()) >= len(cells):
        return False
    predictions = predictions.filter(moved)
    current = _compute_agreement(cells.gather(rows[moved]), predictions)
    other = _compute_agreement(cells.gather(other_rows[moved]), predictions)
    margin = 4 / np.sqrt(moved.sum())
    # Few rows cannot rule out chance, so they need a near match. The sign is free: a class may fall with the label.
    is_near_match = other > max(0.9, current + 0.3)
    return bool(is_near_match or abs(other) > abs(current) + margin)


def _compute_agreement(cells: pl.Series, predictions: pl.Series) -> float:
    """Return the correlation with numeric `predictions`, or the fraction of `cells` that equal text ones."""
    values = convert_to_matrix(predictions.to_frame())
    if not np.isfinite(values).all():
        return float(cast_to_text(cells).eq_missing(cast_to_text(predictions)).to_numpy().mean())
    numbers = convert_to_matrix(cells.to_frame())
    if not np.isfinite(numbers).all():
        numbers = convert_to_matrix(cast_to_text(cells).fill_null("").rank("dense").to_frame())
    return float(_compute_correlations(numbers, values)[0, 0])


def _compute_correlations(first: Array, second: Array) -> Array:
    """Return the (columns, columns) correlations of two (rows, columns) arrays; 0 for a constant column."""
    first = first - first.mean(axis=0)
    second = second - second.mean(axis=0)
    norms = np.outer(np.linalg.norm(first, axis=0), np.linalg.norm(second, axis=0))
    return np.asarray(first.T @ second / np.where(norms > 0, norms, 1))


def check_column_order(
    table: Table, values: Array, names: Sequence[str], reference: Array | None, checks: CheckPolicy
) -> None:
    """Reject an array whose columns may not be in the order of `names`.

    `values` is (rows, columns). `reference` has the same shape and is known to follow `names`: the labels, or a source
    with a header. Without one, class probabilities are accepted only if `names` are sorted, as in scikit-learn.
    """
    if len(names) > MAX_CLASS_COUNT:
        return
    identity = np.arange(len(names))
    sorted_order = np.argsort(np.argsort(names))
    may_be_sorted = (sorted_order != identity).any() and sums_to_one(values)
    if reference is None:
        if may_be_sorted and list(names) != sort_naturally(names):
            _reject_column_order(table, names, sorted_order, "the classes are not in sorted order", checks)
        return
    correlations = _compute_correlations(reference, values)
    if (correlations.argmax(axis=1) == identity).all():
        return
    from scipy.optimize import linear_sum_assignment

    standard_error = 1 / np.sqrt(len(values))
    candidates = [(linear_sum_assignment(correlations, maximize=True)[1], max(0.1, 5 * standard_error))]
    if may_be_sorted:
        candidates.append((sorted_order, min(0.3, 3 * standard_error)))
    for order, min_gain in candidates:
        gains = (correlations[identity, order] - correlations.diagonal())[order != identity]
        if gains.size and gains.mean() > min_gain:
            _reject_column_order(table, names, order, "its values fit another order", checks)
            return


def _reject_column_order(table: Table, names: Sequence[str], order: Array, cause: str, checks: CheckPolicy) -> None:
    checks.reject(
        Check.COLUMN_ORDER,
        f"{table.name}: its columns have no names and would be taken as {format_items(names, 6)}, but {cause}. "
        f"Give the array's column index for each name, for test and oof alike; probably `columns: {order.tolist()}`",
    )


def check_assumed_alignment(selection: ColumnSelection, values: Array, labels: Array, checks: CheckPolicy) -> None:
    """Reject OOF `values` that are unrelated to `labels`, where the file suggests that its rows were renumbered.

    Both arrays are (rows[, columns]).
    """
    table = selection.table
    if isinstance(table, GatheredTable) and table.outside_row_count:
        cause = "it has ids with no label, so all of its ids may be row numbers of a larger table"
    elif not selection.ids and _is_sorted_by_fold(table):
        cause = "it has no ids and is sorted by fold, so its rows may not be in the order of the labels"
    else:
        return
    pairs = np.column_stack([values.reshape(len(values), -1)[:, 0], labels.reshape(len(labels), -1)[:, 0]])
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    if len(pairs) < _MIN_ROW_COUNT or not np.ptp(pairs, axis=0).all():
        return
    if abs(np.corrcoef(pairs, rowvar=False)[0, 1]) < min(3 / np.sqrt(len(pairs)), 0.3):
        checks.reject(
            Check.ROW_ORDER,
            f"{table.name}: its predictions are unrelated to the labels, and {cause}. Save it with the labels' ids",
        )


def _is_sorted_by_fold(table: Table) -> bool:
    """Return whether `table` has a fold column in which each fold is one run of rows."""
    for column in filter(is_fold_name, table.columns):
        folds = table.read({column: pl.String}).to_series()
        return len(folds.rle()) == folds.n_unique()
    return False
