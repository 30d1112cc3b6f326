"""`Dataset`, the test rows or the OOF rows: their ids, segments and groups, and each source's files.

Code that reads and normalizes a dataset does not depend on which of the two it is.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from threading import Lock

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array, RowIndices, to_index_array, to_indexer
from kensemble._utils.formatting import format_count, format_items, suggest_choice
from kensemble._utils.groups import RowGroups
from kensemble._utils.notes import note
from kensemble.data.alignment import KeyedTables, join_columns
from kensemble.data.context import ExecutionContext
from kensemble.data.ids import RowIds, read_ids
from kensemble.data.metadata import factorize_values, read_runs, run_length_encode
from kensemble.data.metadata_values import MetadataType, convert_metadata, find_words, infer_metadata_type
from kensemble.data.oof_rows import count_rows
from kensemble.data.roles import RoleResolver
from kensemble.data.selection import ColumnSelection
from kensemble.data.table_views import SharedTable
from kensemble.exceptions import KensembleError, run_collecting_errors
from kensemble.io.cells import (
    MISSING_VALUE_TOKENS,
    SPREADSHEET_ERRORS,
    cast_to_float,
    cast_to_group_names,
    cast_to_text,
)
from kensemble.io.table import ArrayTable, Table
from kensemble.plugin.metadata import Metadata
from kensemble.registry.resolved import ResolvedSource, SideName

_MAX_SUGGESTION_COUNT = 100


@dataclass(frozen=True, eq=False)
class Dataset:
    """The rows of one side, and the files that hold their predictions and metadata."""

    context: ExecutionContext
    side: SideName
    ids: RowIds
    columns: tuple[str, ...]  # the names of the prediction columns
    files: Mapping[str, Sequence[ColumnSelection]]  # by source name
    lookups: Sequence[KeyedTables]  # searched in order for a metadata column; the last is a source's own files
    label_columns: tuple[str, ...] = ()
    label_tables: KeyedTables = ()  # empty if the labels are in the sources' files
    # The type of each metadata column that has been read. An entry made beforehand decides how a column is parsed.
    metadata_types: dict[str, MetadataType] = field(default_factory=dict)
    _metadata_lock: Lock = field(default_factory=Lock)
    _metadata_runs: dict[str, tuple[RowGroups, pl.Series]] = field(default_factory=dict)

    @cached_property
    def metadata(self) -> Metadata:
        """The columns of `lookups` other than labels and predictions, each read on first access."""
        tables = [files[0][0] for files in self.lookups]
        selections = [selection for source_files in self.files.values() for selection in source_files]
        names = dict.fromkeys(self.ids.names)
        for table in tables:
            hidden = {table.find_column(name) for name in self.label_columns}
            hidden.update(name for selection in selections if selection.table is table for name in selection.columns)
            if table is self.context.open_table("sample"):
                hidden.update(self.columns)
            names.update(dict.fromkeys(name for name in table.columns if name not in hidden))
        origin = format_items(list(dict.fromkeys(table.name for table in tables)))
        if self.side == "test" and not self.context.open_table("index"):
            origin += ", and the registry has no index"
        return Metadata(tuple(names), self._read_metadata_column, origin)

    def _read_metadata_column(self, column: str) -> Array:
        with self._metadata_lock:  # normalizers read from worker threads
            if column in self.ids.names:
                cells = cast_to_text(self.ids.slice(0, len(self.ids))[column])
            else:
                cells = self.read_columns(self.find_column_tables(column), [column]).to_series()
            if column not in self.metadata_types:
                self.metadata_types[column] = infer_metadata_type(cells)
            elif self.metadata_types[column] == "number":
                for row in find_words(cells).head(1):
                    raise KensembleError(
                        f"{self.find_column_file_name(column)}: column '{column}', {self.ids.describe_row(row)} has "
                        f"'{cells[row]}', but the OOF rows have only numbers there. Write a number, or leave it blank"
                    )
            return convert_metadata(cells, self.metadata_types[column])

    def find_column_tables(self, column: str) -> KeyedTables:
        """Return the first of `lookups` that has `column`."""
        for tables in self.lookups:
            if tables[0][0].find_column(column):
                return tables
        searched = [tables[0][0] for tables in self.lookups]
        advice = suggest_choice(column, [name for table in searched for name in table.columns[:_MAX_SUGGESTION_COUNT]])
        if self.side == "test" and not self.context.open_table("index"):
            advice += " Or name the file that has it under index."
        raise KensembleError(f"no column '{column}' in {format_items([table.name for table in searched])}. {advice}")

    def find_column_file_name(self, column: str) -> str:
        """Return the name of the file that `column` is read from, for messages."""
        return self.find_column_tables(column)[0][0].name

    def read_columns(self, tables: KeyedTables, columns: Sequence[str]) -> pl.DataFrame:
        """Return `columns` of `tables` as written, with one row for each id."""
        return join_columns(
            tables, dict.fromkeys(columns, pl.String), self.ids, range(len(self.ids)), allow_unknown=True
        )

    def read_columns_per_source(
        self, sources: Sequence[ResolvedSource], columns: Sequence[str]
    ) -> dict[str, pl.DataFrame]:
        """Return `columns` from the files of each source that has them, by the name of its first file."""
        source_by_file_name = {
            self.files[source.name][0].table.name: source
            for source in sources
            if all(file.table.find_column(column) for file in self.files[source.name] for column in columns)
        }

        def read_source(source: ResolvedSource) -> pl.DataFrame:
            tables = [(file.table, file.ids) for file in self.files[source.name]]
            types = dict.fromkeys(columns, pl.String)
            return join_columns(tables, types, self.ids, self.get_source_rows(source), skip_validation=True)

        return dict(zip(source_by_file_name, self.context.workers.map(read_source, source_by_file_name.values())))

    def read_metadata_runs(self, column: str) -> tuple[RowGroups, pl.Series]:
        """Return the rows grouped by `column`, with code -1 where it is missing, and the value of each code."""
        if column not in self._metadata_runs:
            if column in self.ids.names:
                runs = run_length_encode(self.ids.slice(0, len(self.ids))[column])
            else:
                tables = self.find_column_tables(column)
                runs = self.context.read_cached_frame(
                    [table for table, _ in tables],
                    ("runs", column, self.ids.digest),
                    partial(read_runs, tables, column, self.ids, self.context.workers.map),
                )
            codes, values = factorize_values(runs["value"])
            self._metadata_runs[column] = RowGroups.from_runs(runs["len"].to_numpy(), codes), values
        return self._metadata_runs[column]

    def read_groups(self, column: str, rows: RowIndices) -> RowGroups:
        """Return `rows` grouped by `column`, which must have a value for each of them."""
        all_groups, values = self.read_metadata_runs(column)
        groups = all_groups.take(rows)
        missing_codes = _find_missing_value_codes(values, column)
        missing_runs = np.flatnonzero(np.isin(groups.codes, [-1, *missing_codes]))
        if not missing_runs.size:
            return groups
        row_count = int(groups.sizes[missing_runs].sum())
        examples = [self.ids.format_id(int(rows[int(start)])) for start in groups.bounds[missing_runs[:3]]]
        message = (
            f"{self.find_column_file_name(column)}: no '{column}' for {format_count(row_count, 'id')}: "
            f"{format_items(examples, 3, row_count)}"
        )
        if missing_codes:
            message += f"; among numbers, {format_items(values[missing_codes].to_list())} is a blank"
        raise KensembleError(message)

    @cached_property
    def segments(self) -> dict[str, RowIndices]:
        """The rows of each segment. Every row is in exactly one."""
        names = self.context.registry.segments
        segments = dict(zip(names, run_collecting_errors(partial(self._find_segment_rows, name) for name in names)))
        _check_partition(segments, self.ids)
        return segments

    def get_source_rows(self, source: ResolvedSource) -> RowIndices:
        """Return the sorted rows of all the segments that use `source`."""
        if len(source.segments) == 1:
            return self.segments[source.segments[0]]
        if set(source.segments) == self.segments.keys():
            return range(len(self.ids))
        return np.sort(np.concatenate([to_index_array(self.segments[name]) for name in set(source.segments)]))

    def assemble_segments(self, parts: dict[str, Array]) -> Array:
        """Merge the segments' arrays (rows[, columns]) in row order. `parts` is emptied, to free its memory."""
        if len(parts) == 1:
            return parts.popitem()[1]
        column_shape = next(iter(parts.values())).shape[1:]
        result = np.empty((len(self.ids), *column_shape), np.result_type(*parts.values()))
        for name in list(parts):
            result[to_indexer(self.segments[name])] = parts.pop(name)
        return result

    def _find_segment_rows(self, name: str) -> RowIndices:
        segment = self.context.registry.segments[name]
        span = segment.rows if self.side == "test" else segment.oof_rows
        if span and span[1] > len(self.ids):
            raise KensembleError(
                f"segment '{name}' ends at {span[1]:,}, but {self.ids.origin} has {len(self.ids):,} rows"
            )
        if span:
            return range(*span)
        if not segment.where:
            return range(len(self.ids))
        mask: Array = np.ones(len(self.ids), bool)
        for column, accepted_values in segment.where.items():
            mask &= self._match_rows(name, column, accepted_values)
        if not mask.any():
            raise KensembleError(f"segment '{name}' has no rows")
        first_row = int(mask.argmax())
        rows = range(first_row, first_row + np.count_nonzero(mask))
        return rows if mask[rows.start : rows.stop].all() else np.flatnonzero(mask)

    def _match_rows(self, segment_name: str, column: str, accepted_values: Sequence[str]) -> Array:
        """Return the mask (rows,) of the rows whose `column` holds one of `accepted_values`."""
        groups, values = self.read_metadata_runs(column)
        group_names = cast_to_group_names(pl.Series(accepted_values, dtype=pl.String)).to_list()
        for name in group_names:
            if name not in values:
                advice = suggest_choice(name, values.head(_MAX_SUGGESTION_COUNT))
                raise KensembleError(f"segment '{segment_name}': no row has {column} '{name}'. {advice}")
        return np.repeat(np.isin(groups.codes, np.flatnonzero(values.is_in(group_names))), groups.sizes)


def _check_partition(segments: Mapping[str, RowIndices], ids: RowIds) -> None:
    """Raise `KensembleError` unless every row is in exactly one of `segments`."""
    spans = sorted((rows.start, rows.stop) for rows in segments.values() if isinstance(rows, range))
    starts = [start for start, _ in spans]
    stops = [stop for _, stop in spans]
    if len(spans) == len(segments) and [*starts, len(ids)] == [0, *stops]:
        return
    segment_counts = np.zeros(len(ids), np.min_scalar_type(len(segments)))
    for rows in segments.values():
        segment_counts[to_indexer(rows)] += 1
    problems = []
    names = list(segments)
    is_shared = segment_counts > 1
    if is_shared.any():
        problems.append(f"{_describe_rows(is_shared, ids)} in two segments")
        names = [name for name, rows in segments.items() if int(is_shared.argmax()) in rows]
    if not segment_counts.all():
        problems.append(f"{_describe_rows(segment_counts == 0, ids)} in none")
    if problems:
        raise KensembleError(f"segments {format_items(names, 6)}: {'; '.join(problems)}")


def _describe_rows(mask: Array, ids: RowIds) -> str:
    first_row = int(mask.argmax())
    other_count = np.count_nonzero(mask) - 1
    description = f"row {first_row:,}"
    if ids.names:
        description += f" ({ids.describe_row(first_row)})"
    return f"{description} and {other_count:,} more are" if other_count else f"{description} is"


def _find_missing_value_codes(values: pl.Series, column: str) -> list[int]:
    """Return the indices of tokens such as `NA` among numeric `values`. Among words, `NA` may be North America."""
    is_token = values.str.to_lowercase().is_in(MISSING_VALUE_TOKENS + SPREADSHEET_ERRORS)
    if is_token.any() and not cast_to_float(values.filter(~is_token)).is_finite().all():
        note(f"{format_items(values.filter(is_token).to_list())} in '{column}' is taken for a group's name", subject="")
        return []
    return is_token.arg_true().to_list()


def open_sources(
    context: ExecutionContext, sources: Sequence[ResolvedSource], side: SideName
) -> dict[str, list[Table]]:
    """Open the `side` files of each source, by source name. One error lists every file that cannot be opened."""

    def open_source(source: ResolvedSource) -> list[Table]:
        files = source.files[side]
        tables = run_collecting_errors(partial(context.inputs.open, origin) for origin in files.inputs)
        return [table.select_arrays(files.draws or files.columns) for table in tables]

    tables = run_collecting_errors(partial(open_source, source) for source in sources)
    return {source.name: source_tables for source, source_tables in zip(sources, tables)}


def orient_arrays(tables: Mapping[str, Sequence[Table]], row_count: int) -> dict[str, list[Table]]:
    """Transpose the arrays among `tables` that were saved as (draws, rows[, columns])."""
    return {
        name: [table.with_rows_first(row_count) if isinstance(table, ArrayTable) else table for table in source_tables]
        for name, source_tables in tables.items()
    }


def read_row_ids(
    context: ExecutionContext,
    tables: Sequence[Table],
    names: Sequence[str],
    allow_repeats: bool = False,
) -> RowIds:
    """Read the id columns `names` of one source's files; with no `names`, only count the rows.

    With `allow_repeats` or several `tables`, an id may appear more than once, and its first appearance counts.
    """
    table = tables[0]
    if not names:
        return RowIds(table.name, (), table.shape[0] if isinstance(table, ArrayTable) else count_rows(table))
    allow_repeats = allow_repeats or len(tables) > 1

    def read_frame() -> pl.DataFrame:
        ids = read_ids(tables, names, allow_repeats, context.workers.map)
        # Consecutive integers are cached as their start and count, under a name that no id column has.
        return pl.DataFrame({"": [ids.first, ids.row_count]}) if ids.frame is None else ids.frame

    frame = context.read_cached_frame(tables, ("ids", tuple(names), allow_repeats), read_frame)
    origin = table.name if len(tables) == 1 else f"{table.name} and {len(tables) - 1} more"
    id_table = None if allow_repeats else table
    if frame.columns == [""]:
        first, row_count = frame.to_series()
        return RowIds(origin, tuple(names), row_count, first=first, table=id_table)
    return RowIds(origin, tuple(names), len(frame), frame, table=id_table)


def select_source_columns(
    resolver: RoleResolver,
    sources: Sequence[ResolvedSource],
    tables: Mapping[str, Sequence[Table]],
    columns: Sequence[str],
) -> dict[str, list[ColumnSelection]]:
    """Select `columns` in every file of every source, by source name. One error lists every source that fails."""

    def select_source(source: ResolvedSource) -> list[ColumnSelection]:
        files = source.files[resolver.side]
        return [resolver.select_expected_columns(table, files, columns) for table in tables[source.name]]

    selections = run_collecting_errors(partial(select_source, source) for source in sources)
    by_source = {source.name: source_selections for source, source_selections in zip(sources, selections)}
    return _share_tables(by_source, resolver.registry.blend.is_text)


def _share_tables(selections: dict[str, list[ColumnSelection]], is_text: bool) -> dict[str, list[ColumnSelection]]:
    """Give the sources that are different columns of one file a `SharedTable`, so that it is parsed once."""
    by_table: dict[Table, list[ColumnSelection]] = defaultdict(list)
    for source_selections in selections.values():
        for selection in source_selections:
            by_table[selection.table].append(selection)
    shared_tables: dict[Table, Table] = {}
    for table, table_selections in by_table.items():
        column_sets = dict.fromkeys(selection.columns for selection in table_selections)
        if not table.is_positional and len(column_sets) > 1:
            types = {column: pl.String if is_text else pl.Float64 for columns in column_sets for column in columns}
            shared_tables[table] = SharedTable(table, dict.fromkeys(table_selections[0].ids, pl.String) | types)
    return {
        name: [replace(file, table=shared_tables.get(file.table, file.table)) for file in source_selections]
        for name, source_selections in selections.items()
    }
