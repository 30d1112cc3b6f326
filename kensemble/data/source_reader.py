"""Read one source's predictions for one segment, aligned by id: from its files, or from the cache."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
import xxhash

from kensemble._utils.arrays import Array, RowIndices, is_all_finite, to_indexer
from kensemble._utils.formatting import format_items
from kensemble.data.alignment import (
    create_id_mismatch_error,
    find_missing_rows,
    get_positional_rows,
    iter_aligned_batches,
    iter_ordered_batches,
)
from kensemble.data.dataset import Dataset
from kensemble.data.selection import ColumnSelection
from kensemble.exceptions import KensembleError
from kensemble.io.cache import NamedArrays
from kensemble.io.cells import MISSING_VALUE_TOKENS, cast_to_text, convert_to_matrix, convert_to_matrix_chunks
from kensemble.io.spill import iter_spilled_chunks, rechunk_arrays
from kensemble.io.table import ArrayTable, ColumnTypes, Mapper, ReadRequest, Table
from kensemble.plugin.step import BUILTIN_PROVIDER
from kensemble.registry.resolved import ResolvedSource

BlockIterator = Iterator[Array]
_THOUSANDS_PATTERN = re.compile(r"-?\d{1,3}([,.'\s]\d{3})+([.,]\d+)?")


@dataclass(frozen=True, eq=False)
class SourceReader:
    """Read `rows` of `source` in blocks of (rows, draws, columns), with NaN where a row has fewer draws than others.

    Attributes
    ----------
    block_sizes
        The number of rows in each block.
    batch_rows
        The number of rows to parse at a time.
    text
        Whether the predictions are strings instead of float64.
    """

    dataset: Dataset
    source: ResolvedSource
    rows: RowIndices
    block_sizes: list[int]
    batch_rows: int
    text: bool

    @property
    def model_count(self) -> int:
        return self.source.files[self.dataset.side].models

    def iter_draws(self, store: bool = True) -> BlockIterator:
        """Return the blocks. With `store`, parsed values are added to the cache."""
        blocks = self._iter_blocks(store, self._split_into_blocks)
        return blocks if self.text else self.dataset.context.inputs.hash_blocks(self._tables, self._selection, blocks)

    def read_summary(self, description: object, summarize: Callable[[BlockIterator], NamedArrays]) -> NamedArrays:
        """Return `summarize` of blocks of any size. It may depend only on `description` and on `reduce_models`.

        If `reduce_models` is built in, the summary is cached instead of the draws.
        """
        context = self.dataset.context
        reducer = self.source.reduce_models
        is_builtin = reducer.plugin.provider == BUILTIN_PROVIDER
        # Splitting is a copy, but it bounds the size of a block that has several columns.
        split = self._split_into_blocks if len(self.dataset.columns) > 1 else iter
        compute = partial(summarize, self._iter_blocks(not is_builtin, split, context.workers.map))
        if not (context.cache and self._cache_key and is_builtin):
            return compute()
        key = (self._cache_key, self.model_count, reducer.name, dict(reducer.options), description)
        return context.cache.read_named_arrays(key, compute, context.workers.submit)

    @property
    def _files(self) -> Sequence[ColumnSelection]:
        return self.dataset.files[self.source.name]

    @property
    def _tables(self) -> list[Table]:
        return [file.table for file in self._files]

    @cached_property
    def _source_rows(self) -> RowIndices:
        """The rows of all of the source's segments."""
        return self.dataset.get_source_rows(self.source)

    @property
    def _may_lack_draws(self) -> bool:
        return bool(self.source.files[self.dataset.side].draws)

    @cached_property
    def _selection(self) -> str:
        """The rows and columns that are read from the files. Ledgers store digests of this text."""
        rows = self.rows if isinstance(self.rows, range) else xxhash.xxh3_128_hexdigest(self.rows.data)
        columns = [(file.ids, file.columns) for file in self._files]
        return repr((self.dataset.ids.digest, rows, columns, self._may_lack_draws))

    @cached_property
    def _cache_key(self) -> object | None:
        if self.text or self._tables[0].is_positional:
            return None
        file_key = self.dataset.context.get_cache_key(self._tables)
        return file_key and (file_key, self._selection, len(self.dataset.columns))

    def _split_into_blocks(self, arrays: BlockIterator) -> BlockIterator:
        return rechunk_arrays(arrays, self.block_sizes)

    def _iter_blocks(
        self, store: bool, split: Callable[[BlockIterator], BlockIterator], mapper: Mapper = map
    ) -> BlockIterator:
        def parse() -> BlockIterator:
            return split(self._iter_parsed_arrays(mapper))

        cache = self.dataset.context.cache
        if cache and self._cache_key:
            expected_bytes = 8 * len(self.rows) * len(self._files[0].columns)
            blocks = split(cache.iter_arrays(self._cache_key, parse, expected_bytes, store))
        else:
            blocks = parse()
        offset = 0
        for block in blocks:
            if not is_all_finite(block):
                self._check_cells(block, offset)
            offset += len(block)
            yield block.reshape(len(block), -1, self._files[0].width)

    def _iter_parsed_arrays(self, mapper: Mapper) -> BlockIterator:
        """Yield (rows, draws * columns): streamed while the file's order agrees with the ids, and then from a join."""
        streamed_row_count = 0
        for array in self._iter_streamed_arrays(mapper):
            streamed_row_count += len(array)
            yield array
        if streamed_row_count < len(self.rows):
            context = self.dataset.context
            with context.limit_long_columns(len(self.dataset.ids)):
                arrays = iter_spilled_chunks(
                    self._join_files()[streamed_row_count:], self.batch_rows, context.spill_store
                )
            yield from arrays

    def _iter_streamed_arrays(self, mapper: Mapper) -> BlockIterator:
        if len(self._files) > 1 or not isinstance(self.rows, range):
            return
        file = self._files[0]
        ids = self.dataset.ids
        if isinstance(file.table, ArrayTable) and file.table.shape[0] == len(ids) and not self.text:
            get_positional_rows(file.table, len(ids), ids, self._source_rows)
            yield from map(_cast_array_to_float, file.table.iter_matrices(self.rows, file.columns, self.batch_rows))
            return
        matrix_columns = () if self.text else file.columns
        request = ReadRequest(self._get_types(file), self.batch_rows, matrix_columns=matrix_columns, mapper=mapper)
        batches = iter_ordered_batches(file.table, file.ids, request, ids, self.rows, self._source_rows)
        yield from chain.from_iterable(map(partial(convert_to_matrix_chunks, text=self.text), batches))

    def _get_types(self, file: ColumnSelection) -> ColumnTypes:
        return dict.fromkeys(file.columns, pl.String if self.text else pl.Float64)

    def _join_files(self) -> Array:
        """Return (rows, draws * columns). Files with disjoint ids are folds, and files with equal ids are draws."""
        ids = self.dataset.ids
        files = self._files
        cell_counts = np.zeros(len(ids), np.min_scalar_type(sum(len(file.columns) for file in files)))
        result = np.full((len(ids), 0), np.nan, object if self.text else np.float64)
        for file_index, file in enumerate(files):
            width = len(file.columns)
            previous_counts = cell_counts.copy() if file_index else None
            batches = iter_aligned_batches(
                file.table, file.ids, self._get_types(file), ids, self._source_rows, is_only_table=len(files) == 1
            )
            for rows, batch in batches:
                if not len(rows):
                    continue
                starts = np.zeros(1, np.intp) if previous_counts is None else previous_counts[rows].astype(np.intp)
                result = _ensure_width(result, int(starts.max()) + width)
                values = convert_to_matrix(batch, self.text)
                distinct_starts = np.unique(starts)
                for start in distinct_starts:
                    selected = slice(None) if len(distinct_starts) == 1 else starts == start
                    result[rows[selected], start : start + width] = values[selected]
                cell_counts[rows] = starts + width
        self._check_coverage(cell_counts)
        indexer = to_indexer(self.rows)
        return result[indexer, : cell_counts[indexer].max()]

    def _check_coverage(self, cell_counts: Array) -> None:
        """Raise if a row is in no file or, unless draws may be missing, in fewer files than another row."""
        ids = self.dataset.ids
        name = self._tables[0].name
        if len(self._tables) > 1:
            name += f" and {len(self._tables) - 1} more"
        missing_rows = find_missing_rows(cell_counts > 0, self.rows)
        if len(missing_rows):
            raise create_id_mismatch_error(name, ids, missing_rows)
        counts = cell_counts[to_indexer(self.rows)]
        if counts.min() != counts.max() and not self._may_lack_draws:
            most_frequent = ids.describe_row(int(self.rows[int(counts.argmax())]))
            least_frequent = ids.describe_row(int(self.rows[int(counts.argmin())]))
            raise KensembleError(
                f"{name}: {most_frequent} is in more of these files than {least_frequent}. Folds must share no id, "
                "and draws all; set draws if rows have unequal numbers of them"
            )

    def _check_cells(self, block: Array, offset: int) -> None:
        """Raise for a cell of `block` that is not finite, unless it is part of a missing draw beside other draws."""
        is_invalid = ~np.isfinite(block)
        if self._may_lack_draws:
            width = self._files[0].width
            is_missing: Any = np.isnan(block).reshape(len(block), -1, width).all(axis=2)
            is_invalid &= ~np.repeat(is_missing & ~is_missing.all(axis=1, keepdims=True), width, axis=1)
        invalid_rows = np.flatnonzero(is_invalid.any(axis=1))
        if len(invalid_rows):
            rows = [int(self.rows[offset + int(index)]) for index in invalid_rows[:4]]
            raise self._create_cell_error(rows, int(is_invalid[invalid_rows[0]].argmax()))

    def _create_cell_error(self, rows: list[int], column_index: int) -> KensembleError:
        """Return the error that quotes the cell at `rows[0]` and `column_index`, and lists the other `rows`."""
        ids = self.dataset.ids
        for file in self._files:
            cells = self._read_row_as_text(file, rows[0])
            if column_index >= len(cells):
                column_index -= len(cells)
                continue
            cell = cells[column_index]
            problem = f"{format_items([cell])} is not a finite number" if cell else "the cell is empty"
            if _THOUSANDS_PATTERN.fullmatch(cell):
                problem += "; save numbers with no thousands separator"
            message = (
                f"{file.table.name}: column '{file.columns[column_index]}', {ids.describe_row(rows[0])}: {problem}."
            )
            if len(rows) > 1:
                message += f" Next: {format_items([ids.format_id(row) for row in rows[1:]])}"
                if rows[0] == self.rows[0] and cell.lower() not in MISSING_VALUE_TOKENS:
                    message += ". For labels use combine: vote, and for top-k lists fusion."
            return KensembleError(message)
        return KensembleError(f"{self._tables[0].name}: {ids.describe_row(rows[0])} has no numbers")

    def _read_row_as_text(self, file: ColumnSelection, row: int) -> list[str]:
        """Return the cells of `row` as they are written in `file`; none if it lacks the row."""
        types = dict.fromkeys(file.columns, pl.String)
        batches = iter_aligned_batches(
            file.table, file.ids, types, self.dataset.ids, self._source_rows, allow_unknown=True
        )
        for rows, batch in batches:
            matches = np.flatnonzero(rows == row)
            if len(matches):
                return [cast_to_text(column[matches[:1]]).fill_null("")[0] for column in batch]
        return []


def _cast_array_to_float(values: Array) -> Array:
    if values.dtype.kind == "U":
        return convert_to_matrix(pl.DataFrame(values))
    return np.array(values, np.float64, order="C")


def _ensure_width(values: Array, width: int) -> Array:
    """Pad `values` with NaN to at least `width` columns. Doubling avoids a copy for each file."""
    if width <= values.shape[1]:
        return values
    padded = np.full((len(values), max(width, 2 * values.shape[1])), np.nan, values.dtype)
    padded[:, : values.shape[1]] = values
    return padded
