"""Find the OOF rows that every source predicts, where the files do not hold exactly one prediction for each id.

Three forms are accepted: a fold with no predictions, rows from an outside dataset, and repeated cross-validation in
long form. Anything else is left unchanged, so that the readers report it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.notes import note
from kensemble.data.ids import RowIds
from kensemble.data.metadata import factorize_values
from kensemble.data.selection import ColumnSelection
from kensemble.data.table_views import GatheredTable
from kensemble.io.cells import cast_to_text, convert_to_matrix
from kensemble.io.column_names import is_repeat_name
from kensemble.io.table import ReadRequest, Table, select_columns

SelectionsBySource = Mapping[str, Sequence[ColumnSelection]]

_PROBE_ROW_COUNT = 256
_PROBE_BATCH_ROW_COUNT = 1 << 14
_MIN_FOLD_FRACTION = 0.02
_MIN_SCATTERED_ROW_COUNT = 10
_MIN_REPEAT_CORRELATION = 0.5


def count_rows(table: Table) -> int:
    """Return the number of rows of `table`, by reading its first column."""
    return sum(map(len, table.iter_batches(ReadRequest({table.fields[0]: pl.String}, skip_validation=True))))


def has_plain_rows(selections: Sequence[ColumnSelection], row_count: int) -> bool:
    """Return whether a source has `row_count` rows, with no blank prediction near the start or the end of its file.

    The rows in between are not parsed. Of a source with several files, only the first rows are inspected.
    """
    selection = selections[0]
    column = selection.columns[0]
    probes = [selection.table.head([column], _PROBE_ROW_COUNT)]
    if len(selections) == 1:
        skipped_count = max(row_count - _PROBE_ROW_COUNT, 0)
        request = ReadRequest({column: pl.Float64}, _PROBE_BATCH_ROW_COUNT, skipped_count, skip_validation=True)
        tail = list(selection.table.iter_batches(request))
        if skipped_count + sum(map(len, tail)) != row_count:
            return False
        probes += tail
    return not any(np.isnan(convert_to_matrix(probe)).any() for probe in probes)


@dataclass(frozen=True)
class _FileScan:
    """The rows of one file. The arrays are (file rows,)."""

    selection: ColumnSelection
    rows: Array  # indices into the reference ids; -1 for an unknown id
    is_blank: Array  # the rows of a fold with no predictions
    first_column: Array

    @property
    def is_usable(self) -> Array:
        return np.asarray((self.rows >= 0) & ~self.is_blank)


@dataclass(frozen=True)
class RowSubset:
    """The rows that are scored and fitted, with views of the files that hold exactly those rows."""

    ids: RowIds
    mask: Array  # (reference rows,)
    selections: dict[str, list[ColumnSelection]]


def find_row_subset(
    selections: SelectionsBySource,
    reference: RowIds,
    is_reference_labelled: bool,
    label_names: Sequence[str],
    is_text: bool,
    read_times: Callable[[], Array | None],
) -> RowSubset | None:
    """Return the rows of `reference` that every source predicts, or None if a file has none of the accepted forms.

    `is_reference_labelled` is true if `reference` holds the ids of the labels' own file. `label_names` are the label
    columns, if they are in the sources' files. `read_times` returns the time order (rows,)
    of `reference`, if the registry has one.
    """
    scans = {
        name: [_scan_file(selection, reference, is_text) for selection in source_selections]
        for name, source_selections in selections.items()
    }
    all_scans = [scan for source_scans in scans.values() for scan in source_scans]
    if any(not scan.selection.ids and len(scan.rows) != len(reference) for scan in all_scans):
        return None
    if not all(_has_valid_repeats(scan, label_names) for scan in all_scans):
        return None
    is_listed = _mark_rows(len(reference), [scan.rows for scan in all_scans])
    is_blank_anywhere = _mark_rows(len(reference), [scan.rows[scan.is_blank] for scan in all_scans])
    is_kept = is_listed.copy()
    for source_scans in scans.values():
        is_present = _mark_rows(len(reference), [scan.rows for scan in source_scans])
        is_predicted = _mark_rows(len(reference), [scan.rows[scan.is_usable] for scan in source_scans])
        # Unknown ids beside missing ones are wrong ids, not an outside dataset.
        has_unknown_ids = any((scan.rows < 0).any() for scan in source_scans)
        if has_unknown_ids and not (is_reference_labelled and is_present.all()):
            return None
        if not _is_blank_fold((is_present & ~is_predicted)[is_listed]):
            return None
        is_absent = is_listed & ~is_present
        if (is_absent & ~is_blank_anywhere).any() and not _is_earliest_fold(is_absent, is_listed, read_times()):
            return None
        is_kept &= is_predicted
    if not is_kept.any():
        return None
    note("labelled rows that have no OOF prediction and are not scored", np.count_nonzero(~is_listed), reference.origin)
    views = {name: _gather_source(name, source_scans, is_kept, is_listed) for name, source_scans in scans.items()}
    return RowSubset(_take_ids(reference, np.flatnonzero(is_kept)), is_kept, views)


def _take_ids(ids: RowIds, rows: Array) -> RowIds:
    if len(rows) == len(ids):
        return ids
    return ids.take(rows) if ids.names else RowIds(ids.origin, (), len(rows))


def _scan_file(selection: ColumnSelection, reference: RowIds, is_text: bool) -> _FileScan:
    types = dict.fromkeys(selection.ids, pl.String) | dict.fromkeys(
        selection.columns, pl.String if is_text else pl.Float64
    )
    rows: list[Array] = []
    is_blank: list[Array] = []
    first_column: list[Array] = []
    for batch in selection.table.iter_batches(ReadRequest(types)):
        values = convert_to_matrix(select_columns(batch, selection.columns))
        first_column.append(values[:, 0].copy())
        # An empty mask or list is a text prediction.
        is_blank.append(np.zeros(len(batch), bool) if is_text else np.asarray(np.isnan(values).all(axis=1)))
        if selection.ids:
            rows.append(reference.locate(select_columns(batch, selection.ids), selection.table.name))
    all_rows = np.concatenate(rows) if selection.ids else np.arange(sum(map(len, is_blank)))
    is_skipped = np.concatenate(is_blank)
    if is_skipped.all() or not _is_blank_fold(is_skipped[np.argsort(all_rows, kind="stable")]):
        is_skipped[:] = False  # they stay in the view, so that the reader reports them
    return _FileScan(selection, all_rows, is_skipped, np.concatenate(first_column))


def _mark_rows(row_count: int, row_arrays: Sequence[Array]) -> Array:
    mask = np.zeros(row_count, bool)
    for rows in row_arrays:
        mask[rows[rows >= 0]] = True
    return mask


def _group_repeats(scan: _FileScan, mask: Array) -> Array | None:
    """Return the file rows in `mask` as (ids, repeats), in the file's order; None if the repeat counts differ."""
    file_rows = np.flatnonzero(mask)
    counts = np.bincount(scan.rows[file_rows])
    counts = counts[counts > 0]
    if len(counts) == len(file_rows):
        return file_rows[:, None]
    if counts.min() != counts.max():
        return None
    groups = file_rows[np.argsort(scan.rows[file_rows], kind="stable")].reshape(len(counts), -1)
    return np.asarray(groups[np.argsort(groups[:, 0])])


def _has_valid_repeats(scan: _FileScan, label_names: Sequence[str]) -> bool:
    """Return whether the ids are unique, or repeat equally often with the same label and similar predictions.

    That excludes rows whose id is only one part of a composite key, and rows that hold one class each.
    """
    groups = _group_repeats(scan, scan.is_usable)
    if groups is None or groups.shape[1] == 1:
        return groups is not None
    table = scan.selection.table
    for column in filter(None, map(table.find_column, label_names)):
        label_codes, _ = factorize_values(cast_to_text(table.read({column: pl.String}).to_series()))
        if np.ptp(label_codes[groups], axis=1).any():
            return False
    has_repeat_column = any(map(is_repeat_name, table.columns))
    values = scan.first_column[groups[:, :2]]
    values = values[np.isfinite(values).all(axis=1)]
    if not len(values) or not np.ptp(values, axis=0).all():
        return has_repeat_column
    return bool(np.corrcoef(values, rowvar=False)[0, 1] > (0 if has_repeat_column else _MIN_REPEAT_CORRELATION))


def _is_blank_fold(is_blank: Array) -> bool:
    """Return whether there are no blank rows, or enough for a fold. A few scattered ones are failed predictions."""
    blank_count = np.count_nonzero(is_blank)
    if not blank_count:
        return True
    is_leading = blank_count > 1 and is_blank[:blank_count].all()
    return bool(is_leading or blank_count >= max(_MIN_SCATTERED_ROW_COUNT, _MIN_FOLD_FRACTION * len(is_blank)))


def _is_earliest_fold(is_absent: Array, is_listed: Array, times: Array | None) -> bool:
    """Return whether the absent rows precede all other listed rows. A truncated file lacks the last rows instead."""
    is_present = is_listed & ~is_absent
    if not is_present.any() or np.count_nonzero(is_absent) < max(2, _MIN_FOLD_FRACTION * np.count_nonzero(is_listed)):
        return False
    if times is None:
        times = np.arange(len(is_absent))
    return bool(times[is_absent].max() <= times[is_present].min())


def _gather_source(name: str, scans: Sequence[_FileScan], is_kept: Array, is_listed: Array) -> list[ColumnSelection]:
    """Return a view of each file of the source `name` with only the rows in `is_kept`, and note what was changed."""
    is_predicted = _mark_rows(len(is_kept), [scan.rows[scan.is_usable] for scan in scans])
    missing_count = np.count_nonzero(is_listed & ~is_predicted)
    note("rows with no OOF prediction, which are left out for every source", missing_count, name)
    selections = []
    for scan in scans:
        selection = scan.selection
        groups = _group_repeats(scan, scan.is_usable & is_kept[scan.rows])
        assert groups is not None
        outside_count = np.count_nonzero(scan.rows < 0)
        note("OOF rows whose ids have no label, which are left out", outside_count, name)
        if groups.shape[1] > 1:
            note(f"each id has {groups.shape[1]} rows, which are read as draws", subject=name)
        if groups.shape == (len(scan.rows), 1):
            selections.append(selection)
        elif len(groups):
            table = GatheredTable(selection.table, groups, selection.columns, int(outside_count))
            selections.append(replace(selection, table=table, columns=table.draw_columns))
    return selections
