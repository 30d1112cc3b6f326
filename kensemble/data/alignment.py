"""Align a table's rows with a dataset's rows by id: by streaming where the order agrees, and by a join otherwise."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array, RowIndices, to_index_array
from kensemble._utils.formatting import format_count, format_items
from kensemble._utils.notes import note
from kensemble.data.ids import RowIds, format_ids
from kensemble.exceptions import KensembleError
from kensemble.io.table import MATRIX_COLUMN, ColumnTypes, ReadRequest, Table, select_columns

KeyedTables = Sequence[tuple[Table, Sequence[str]]]  # tables that together cover the rows, each with its id columns
_HEAD_ROW_COUNT = 256


class IdMismatchError(KensembleError):
    """A file's ids differ from the dataset's. `signature` is equal for files that differ in the same way."""

    signature = ""


class IdCoverage:
    """Track matched, duplicate and unknown ids while a file is read."""

    def __init__(self, ids: RowIds) -> None:
        self.ids = ids
        self.is_matched = np.zeros(len(ids), bool)
        self.matched_count = 0
        self._matched_rows: list[Array] = []
        self._unknown_examples: list[str] = []
        self._unknown_count = 0

    def add_batch(self, batch_ids: pl.DataFrame, rows: Array) -> None:
        """Record a batch of ids and the row index of each, which is -1 for an unknown id."""
        if rows.min() < 0:
            is_unknown = rows < 0
            self._unknown_examples += format_ids(batch_ids.filter(is_unknown).head(3))
            self._unknown_count += int(is_unknown.sum())
            rows = rows[~is_unknown]
        self.is_matched[rows] = True
        self.matched_count += len(rows)
        self._matched_rows.append(rows.astype(np.min_scalar_type(len(self.ids))))

    def describe_problems(self, allow_unknown: bool = False) -> list[str]:
        """Return a message for the duplicate ids and one for the unknown ids, where there are any."""
        problems = []
        if np.count_nonzero(self.is_matched) < self.matched_count:
            rows = np.flatnonzero(np.bincount(np.concatenate(self._matched_rows)) > 1)
            problems.append(f"{format_count(len(rows), 'duplicate id')}: {_format_examples(self.ids, rows)}")
        if self._unknown_count and not allow_unknown:
            examples = format_items(self._unknown_examples, total=self._unknown_count)
            problems.append(f"{format_count(self._unknown_count, 'extra id')} not in {self.ids.origin}: {examples}")
        return problems


def iter_ordered_batches(
    table: Table, id_columns: Sequence[str], request: ReadRequest, ids: RowIds, rows: range, source_rows: RowIndices
) -> Iterator[pl.DataFrame]:
    """Yield the columns of `request` for `rows`, for as long as `table` has those rows' ids in order.

    If fewer than `len(rows)` rows are yielded, the caller must get the rest from `iter_aligned_batches`. The table's
    other rows are counted but not parsed: it must have one for each of `ids`, or for each of `source_rows`.
    """
    if not id_columns or not ids.names:
        return
    column_digest = table.compute_column_digest(id_columns) if len(rows) == len(ids) else None
    if column_digest and column_digest in ids.verified_column_digests:
        yield from table.iter_batches(request)  # decoding a Parquet file's ids costs more than decoding its values
        return
    skip_rows = _find_first_row(table, id_columns, ids, rows)
    if skip_rows is None:
        return
    is_last_segment = rows.stop == len(ids)
    if not is_last_segment and table.estimate_row_count() not in (len(ids), len(source_rows)):
        return
    value_types = {name: dtype for name, dtype in request.types.items() if name not in id_columns}
    types = dict(zip(id_columns, ids.types)) | value_types
    batches = table.iter_batches(replace(request, types=types, skip_rows=skip_rows))
    start = rows.start
    for batch in batches:
        if not is_last_segment:
            batch = batch.head(rows.stop - start)
        if not ids.match(select_columns(batch, id_columns), start):
            return
        start += len(batch)
        if start == len(ids) and next(batches, None) is not None:
            return
        if start == len(ids) and column_digest:
            ids.verified_column_digests.add(column_digest)
        is_matrix = batch.to_series(-1).name == MATRIX_COLUMN
        batch = select_columns(batch, [MATRIX_COLUMN] if is_matrix else list(request.types))
        yield batch
        if start == rows.stop:
            return


def _find_first_row(table: Table, id_columns: Sequence[str], ids: RowIds, rows: range) -> int | None:
    """Return the index in `table` at which `rows` would start, or None if they are not in order.

    This also rejects integer ids in another form, such as `007`, so that the join adds its note about them.
    """
    if rows.start == 0 and pl.Int64 not in ids.types:
        return 0
    if ids.match(table.head(id_columns, min(_HEAD_ROW_COUNT, len(rows))), rows.start):
        return 0
    return rows.start or None


def iter_aligned_batches(
    table: Table,
    id_columns: Sequence[str],
    types: ColumnTypes,
    ids: RowIds,
    source_rows: RowIndices,
    *,
    allow_unknown: bool = False,
    skip_validation: bool = False,
    is_only_table: bool = True,
) -> Iterator[tuple[Array, pl.DataFrame]]:
    """Yield each batch's row indices and its columns of `types`; then raise if ids were duplicate or unknown.

    That error also lists the missing `source_rows` if `is_only_table`.
    """
    if not id_columns or not ids.names:
        frame = table.read(types)
        yield to_index_array(get_positional_rows(table, len(frame), ids, source_rows)), frame
        return
    request = ReadRequest({**types, **dict.fromkeys(id_columns, pl.String)}, skip_validation=skip_validation)
    coverage = IdCoverage(ids)
    batches = table.iter_batches(request)
    for batch in batches:
        batch_ids = select_columns(batch, id_columns)
        if ids.match(batch_ids, coverage.matched_count):
            rows = np.arange(coverage.matched_count, coverage.matched_count + len(batch))
        else:
            if ids.frame is not None:  # each join builds a hash table, so join all remaining rows at once
                batch = pl.concat([batch, *batches], how="vertical_relaxed")
                batch_ids = select_columns(batch, id_columns)
            rows = ids.locate(batch_ids, table.name)
        coverage.add_batch(batch_ids, rows)
        if rows.min() < 0:
            batch = batch.filter(rows >= 0)
            rows = rows[rows >= 0]
        yield rows, select_columns(batch, list(types))
    problems = coverage.describe_problems(allow_unknown)
    if problems:
        missing_rows = find_missing_rows(coverage.is_matched, source_rows if is_only_table else range(0))
        raise create_id_mismatch_error(table.name, ids, missing_rows, problems)


def join_columns(
    tables: KeyedTables,
    types: ColumnTypes,
    ids: RowIds,
    required_rows: RowIndices,
    allow_unknown: bool = False,
    skip_validation: bool = False,
) -> pl.DataFrame:
    """Return the columns of `types` for all of `ids`. A row outside `required_rows` is null if `tables` lack it."""
    positions = np.full(len(ids), -1)  # in the concatenation of `frames`
    frames = []
    row_count = 0
    for table, id_columns in tables:
        batches = iter_aligned_batches(
            table,
            id_columns,
            {table.require_column(name): dtype for name, dtype in types.items()},
            ids,
            required_rows,
            allow_unknown=allow_unknown,
            skip_validation=skip_validation,
            is_only_table=len(tables) == 1,
        )
        for rows, batch in batches:
            positions[rows] = np.arange(row_count, row_count + len(rows))
            row_count += len(rows)
            frames.append(pl.DataFrame(dict(zip(types, batch))))
    missing_rows = find_missing_rows(positions >= 0, required_rows)
    if len(missing_rows):
        raise create_id_mismatch_error(tables[0][0].name, ids, missing_rows)
    indices = pl.Series(positions)
    return pl.concat(frames, how="vertical_relaxed").select(pl.all().gather(indices.set(indices < 0, None)))


def get_positional_rows(table: Table, row_count: int, ids: RowIds, source_rows: RowIndices) -> RowIndices:
    """Return the rows that a table of `row_count` rows and no ids represents: all rows, or `source_rows`."""
    if row_count not in (len(ids), len(source_rows)):
        raise KensembleError(
            f"{table.name}: {format_count(row_count, 'row')} and no ids, where {ids.origin} has {len(ids):,}"
        )
    note("no ids to join on, so rows are matched by position", subject=table.name)
    return range(row_count) if row_count == len(ids) else source_rows


def find_missing_rows(is_present: Array, rows: RowIndices) -> Array:
    """Return those of `rows` for which `is_present` is false."""
    if isinstance(rows, range):
        return np.flatnonzero(~is_present[rows.start : rows.stop]) + rows.start
    return rows[~is_present[rows]]


def create_id_mismatch_error(
    name: str, ids: RowIds, missing_rows: Array, other_problems: Sequence[str] = ()
) -> IdMismatchError:
    """Return the error for the file `name`, which lacks `missing_rows` or has `other_problems`."""
    problems = list(other_problems)
    if len(missing_rows):
        examples = _format_examples(ids, missing_rows)
        problems.insert(0, f"{format_count(len(missing_rows), 'id')} of {ids.origin} missing: {examples}")
    signature = "; ".join(problems)
    error = IdMismatchError(f"{name}: {signature}")
    error.signature = signature
    return error


def _format_examples(ids: RowIds, rows: Array) -> str:
    return format_items([ids.format_id(int(row)) for row in rows[:3]], total=len(rows))
