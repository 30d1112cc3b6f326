"""Read Parquet and Feather files."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from kensemble._utils.arrays import Array
from kensemble.exceptions import KensembleError
from kensemble.io.cells import convert_to_matrix
from kensemble.io.compression import check_expansion, open_on_demand, translate_read_errors
from kensemble.io.table import ArrayTable, ReadRequest, Table, compute_list_widths

_ARROW_ERRORS = (pa.ArrowException, pl.exceptions.PolarsError, ValueError)


def open_parquet(name: str, path: Path) -> Table:
    """Return the table in a Parquet file."""
    return _convert_list_to_array(ParquetTable(name, path))


def open_feather(name: str, path: Path) -> Table:
    """Return the table in an Arrow IPC file."""
    return _convert_list_to_array(FeatherTable(name, path))


def _convert_list_to_array(table: Table) -> Table:
    """Return `table` as an array of (rows, columns) if its only column is a list column."""
    if not table.columns or not table.is_list_column(table.columns):
        return table

    def load() -> Array:
        return convert_to_matrix(table.read(dict.fromkeys(table.columns, pl.Float64)))

    list_name, _ = table.list_elements[table.columns[0]]
    return ArrayTable(table.name, load, table.path, list_name)


class _ArrowTable(Table):
    """A file with an Arrow schema. A named pandas index becomes its first columns."""

    def __init__(
        self,
        name: str,
        path: Path,
        schema: Any,
        scan: Callable[[], pl.LazyFrame],
        row_count: int,
        uncompressed_bytes: int = 0,
    ) -> None:
        if not row_count:
            raise KensembleError(f"{name}: no rows")
        self._path = path
        self._row_count = row_count
        self._file_bytes = path.stat().st_size
        check_expansion(name, self._file_bytes, max(uncompressed_bytes, row_count * len(schema)))
        repeated_names = [title for title, count in Counter(schema.names).items() if count > 1]
        if repeated_names:
            raise KensembleError(f"{name}: column '{repeated_names[0]}' appears twice")

        # pandas stores a RangeIndex as its start, stop and step, not as a column.
        self._range_indexes: dict[str, dict[str, Any]] = {}
        index_names = []
        for index in (schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(index, dict) and index["name"] not in (None, *schema.names):
                self._range_indexes[index["name"]] = index
            elif isinstance(index, str) and not index.startswith("__index_level_"):
                index_names.append(index)
        other_names = [title for title in schema.names if title not in index_names]
        has_lists = any(pa.types.is_nested(field.type) for field in schema)
        list_widths = compute_list_widths(scan()) if has_lists else {}
        super().__init__(name, [*self._range_indexes, *index_names, *other_names], path, list_widths)

    def estimate_row_count(self) -> int:
        return self._row_count

    def _list_stored_names(self, request: ReadRequest) -> list[str]:
        names = dict.fromkeys(map(self._get_stored_name, request.types))
        return [name for name in names if name not in self._range_indexes]

    def _convert_batches(self, request: ReadRequest, first_row: int, batches: Iterable[Any]) -> Iterator[pl.DataFrame]:
        """Convert consecutive Arrow batches, the first of which starts at `first_row`."""
        stored_names = self._list_stored_names(request)
        stop = first_row
        with translate_read_errors(self.name, *_ARROW_ERRORS):
            for batch in batches:
                # batch.nbytes raises for string_view columns, which polars writes, in pyarrow 18.
                check_expansion(self.name, self._file_bytes, batch.get_total_buffer_size())
                start = stop
                stop += batch.num_rows
                if stop <= max(start, request.skip_rows):
                    continue
                columns = {name: pl.Series(name, batch[name]) for name in stored_names}
                for name, index in self._range_indexes.items():
                    columns[name] = pl.Series(name, index["start"] + index["step"] * np.arange(start, stop))
                yield self._select_fields(columns, request.types).slice(max(0, request.skip_rows - start))


class ParquetTable(_ArrowTable):
    """A Parquet file."""

    def __init__(self, name: str, path: Path) -> None:
        with translate_read_errors(name, *_ARROW_ERRORS), pq.ParquetFile(path) as file:
            self._metadata = file.metadata
            self._arrow_types = {field.name: field.type for field in file.schema_arrow}
            row_groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            self._group_row_counts = [group.num_rows for group in row_groups]
            self._group_starts = [0, *accumulate(self._group_row_counts)]
            uncompressed_bytes = sum(group.total_byte_size for group in row_groups)
            scan = partial(pl.scan_parquet, path, glob=False)
            super().__init__(name, path, file.schema_arrow, scan, file.metadata.num_rows, uncompressed_bytes)

    def iter_batches(self, request: ReadRequest) -> Iterator[pl.DataFrame]:
        # Read a few row groups at a time: given all of them, pyarrow retains what it has read.
        groups = [index for index, stop in enumerate(self._group_starts[1:]) if stop > request.skip_rows]
        step = max(1, request.batch_rows // max(*self._group_row_counts, 1))
        group_ranges = [groups[start : start + step] for start in range(0, len(groups), step)]
        for batches in request.mapper(partial(self._start_reading, request), group_ranges):
            yield from batches

    def compute_column_digest(self, columns: Sequence[str]) -> str | None:
        """Hash the types and the encoded pages of `columns`, which agree where one program saved the same values."""
        schema = self._metadata.schema
        paths = [schema.column(index).path for index in range(len(schema))]
        if any(paths.count(name) != 1 or name not in self._arrow_types for name in columns):
            return None
        digest = xxhash.xxh3_128()
        with translate_read_errors(self.name, *_ARROW_ERRORS), self._path.open("rb") as file:
            for name in columns:
                index = paths.index(name)
                digest.update(f"{self._arrow_types[name]} {schema.column(index)}".encode())
                for group in range(self._metadata.num_row_groups):
                    chunk = self._metadata.row_group(group).column(index)
                    digest.update(f"{chunk.compression} {chunk.num_values} {chunk.total_compressed_size}".encode())
                    file.seek(min(chunk.data_page_offset, chunk.dictionary_page_offset or self._file_bytes))
                    digest.update(file.read(min(chunk.total_compressed_size, self._file_bytes)))
        return digest.hexdigest()

    def _start_reading(self, request: ReadRequest, groups: list[int]) -> Iterator[pl.DataFrame]:
        """Return the batches of the row groups `groups`, with the first already decoded by the calling thread."""
        batches = self._convert_batches(request, self._group_starts[groups[0]], self._decode_groups(request, groups))
        return chain(list(islice(batches, 1)), batches)

    def _decode_groups(self, request: ReadRequest, groups: list[int]) -> Iterator[Any]:
        names = self._list_stored_names(request)
        row_count = sum(self._group_row_counts[index] for index in groups)
        source = open_on_demand(self._path)
        with pq.ParquetFile(source, metadata=self._metadata, pre_buffer=False, buffer_size=1 << 20) as file:
            if row_count <= request.batch_rows:
                yield file.read_row_groups(groups, names, use_threads=False)
            else:
                yield from file.iter_batches(request.batch_rows, groups, names, use_threads=False)


class FeatherTable(_ArrowTable):
    """An Arrow IPC file."""

    def __init__(self, name: str, path: Path) -> None:
        with translate_read_errors(name, *_ARROW_ERRORS), pa.OSFile(str(path)) as file:
            schema = pa.ipc.open_file(file).schema
            scan = partial(pl.scan_ipc, path, glob=False)
            row_count = scan().select(pl.len()).collect().item()  # pyarrow would decompress the rows to count them
            super().__init__(name, path, schema, scan, row_count)

    def iter_batches(self, request: ReadRequest) -> Iterator[pl.DataFrame]:
        return self._convert_batches(request, 0, self._decode_batches())

    def _decode_batches(self) -> Iterator[Any]:
        reader = pa.ipc.open_file(open_on_demand(self._path), options=pa.ipc.IpcReadOptions(use_threads=False))
        yield from map(reader.get_batch, range(reader.num_record_batches))
