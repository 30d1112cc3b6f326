"""The ids of a dataset's rows. Ids are text; they are stored as integers only where that is lossless."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import polars as pl
import xxhash

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_count, format_items
from kensemble._utils.notes import note
from kensemble.exceptions import KensembleError
from kensemble.io.cells import (
    MIDNIGHT_SUFFIX,
    cast_to_float,
    cast_to_group_names,
    cast_to_ids,
    cast_to_int,
    cast_to_text,
)
from kensemble.io.table import NARROW_BATCH_ROWS, Mapper, ReadRequest, Table


class DuplicateIdsError(KensembleError):
    """The file that defines the rows repeats an id."""


@dataclass(frozen=True, eq=False)
class RowIds:
    """The unique ids of the rows, in order.

    Attributes
    ----------
    origin
        The name of the file that they came from.
    names
        The id columns; empty if the rows have only positions.
    frame
        The ids, as Int64 or String columns; None if they are consecutive integers from `first`.
    table
        A table that holds exactly these ids, in this order.
    """

    origin: str
    names: tuple[str, ...]
    row_count: int
    frame: pl.DataFrame | None = None
    first: int = 0
    table: Table | None = None

    def __len__(self) -> int:
        return self.row_count

    @property
    def types(self) -> list[type[pl.DataType]]:
        return [pl.Int64] if self.frame is None else [type(dtype) for dtype in self.frame.dtypes]

    @cached_property
    def digest(self) -> str:
        digest = xxhash.xxh3_128(repr((self.names, self.row_count, self.first)).encode())
        if self.frame is not None:
            for part in self.frame.iter_slices(1 << 20):
                digest.update(part.write_csv().encode())
        return digest.hexdigest()

    @cached_property
    def verified_column_digests(self) -> set[str]:
        """The `Table.compute_column_digest` of each file that is known to hold exactly these ids, in order."""
        if self.table is None:
            return set()
        digest = self.table.compute_column_digest([self.table.require_column(name) for name in self.names])
        return {digest} if digest else set()

    def slice(self, start: int, stop: int) -> pl.DataFrame:
        """Return the ids of the rows from `start` to `stop`."""
        if self.frame is not None:
            return self.frame[start:stop]
        integers = pl.int_range(self.first + start, self.first + min(stop, self.row_count), eager=True)
        return integers.to_frame(self.names[0] if self.names else "row")

    def take(self, rows: Array) -> "RowIds":
        """Return the ids of the row indices `rows`."""
        return RowIds(self.origin, self.names, len(rows), self.slice(0, self.row_count)[rows])

    def format_id(self, row: int) -> str:
        return format_ids(self.slice(row, row + 1))[0]

    def describe_row(self, row: int) -> str:
        return f"id '{self.format_id(row)}'" if self.names else f"row {row}"

    def was_read_from(self, table: Table, id_columns: Sequence[str]) -> bool:
        """Return whether these ids were read from `id_columns` of `table`."""
        return table is self.table and list(id_columns) == [table.require_column(name) for name in self.names]

    def cast_float_ids_to_int(self) -> "RowIds":
        """Return the ids with integers in place of each column that was saved as floats, such as `7.0`."""
        return self._cast_text_columns(lambda column: cast_to_int(cast_to_group_names(column)))

    def match(self, candidates: pl.DataFrame, start: int) -> bool:
        """Return whether `candidates` are exactly the ids from row `start` on."""
        if start + len(candidates) > self.row_count:
            return False
        column = candidates.to_series()
        if self.frame is None and column.dtype == pl.Int64:
            first = self.first + start
            for chunk in column.get_chunks():  # converting the whole column would be a copy
                if chunk.has_nulls() or not _is_consecutive(chunk.to_numpy(), first):
                    return False
                first += len(chunk)
            return True
        expected = self.slice(start, start + len(candidates))
        return all(map(pl.Series.equals, self._cast_like_ids(candidates), expected))

    def locate(self, candidates: pl.DataFrame, table_name: str | None = None) -> Array:
        """Return the row index of each of `candidates`, or -1.

        Given `table_name`, which is the subject of a note, integers match in any form: `7`, `007`, `7.0`, `7e+00`.
        """
        keys = self._cast_like_ids(candidates)
        for index, (key, column) in enumerate(zip(keys, candidates)):
            if table_name and key.dtype == pl.Int64 and key.null_count() > column.null_count():
                keys[index] = _cast_to_int_by_value(column)
                _note_match_by_value(column, keys[index], table_name)
        if self.frame is None:
            rows = (keys[0] - self.first).fill_null(-1).to_numpy()
            return np.where((rows >= 0) & (rows < self.row_count), rows, -1)

        key_names = [f"key_{index}" for index in range(len(keys))]
        known = pl.DataFrame(dict(zip(key_names, self.frame))).with_row_index("row")
        joined = pl.DataFrame(dict(zip(key_names, keys))).join(known, key_names, "left", maintain_order="left")
        rows = joined["row"].cast(pl.Int64).fill_null(-1).to_numpy()
        if table_name and (rows < 0).any() and self._integer_ids is not self:
            for column, integers in zip(self.frame, self._integer_ids.slice(0, self.row_count)):
                if column.dtype != integers.dtype:
                    _note_match_by_value(column, integers, self.origin)
            return self._integer_ids.locate(candidates, table_name)
        return rows

    @cached_property
    def _integer_ids(self) -> "RowIds":
        return self._cast_text_columns(_cast_to_int_by_value)

    def _cast_text_columns(self, cast: Callable[[pl.Series], pl.Series]) -> "RowIds":
        """Apply `cast` to the text columns that it converts entirely; return `self` if none, or if ids collide."""
        if self.frame is None:
            return self
        text_columns = [column for column in self.frame if column.dtype == pl.String]
        cast_columns = [cast(column) for column in text_columns if not cast(column.head(1)).has_nulls()]
        frame = self.frame.with_columns(column for column in cast_columns if not column.has_nulls())
        if frame.dtypes == self.frame.dtypes or _has_duplicates(frame):
            return self
        return replace(self, frame=frame)

    def _cast_like_ids(self, candidates: pl.DataFrame) -> list[pl.Series]:
        first_id = (self.first,) if self.frame is None else self.frame.row(0)
        return [
            cast_to_ids(column, example) if isinstance(example, str) else cast_to_int(column)
            for column, example in zip(candidates, first_id)
        ]


def format_ids(ids: pl.DataFrame) -> list[str]:
    """Return each row of `ids` as text, with commas between its columns."""
    return [",".join(cells) for cells in zip(*(cast_to_text(column).fill_null("") for column in ids))]


def read_ids(
    tables: Sequence[Table], names: Sequence[str], allow_repeats: bool = False, mapper: Mapper = map
) -> RowIds:
    """Return the ids of `tables`, concatenated. With `allow_repeats`, keep the first occurrence of each."""
    parts: list[pl.DataFrame | range] = []
    for table in tables:
        types = {table.require_column(name): pl.String for name in names}
        batches = table.iter_batches(ReadRequest(types, NARROW_BATCH_ROWS, skip_validation=True, mapper=mapper))
        for part in mapper(partial(_compact_batch, table.name, names), batches):
            parts.append(part)
            if len(parts) == 2 and not allow_repeats and isinstance(part, pl.DataFrame):
                _check_unique(part, table.name)  # fails early on a long file with the wrong id column
    ranges = [part for part in parts if isinstance(part, range)]
    if len(ranges) == len(parts) and all(earlier.stop == later.start for earlier, later in pairwise(ranges)):
        return RowIds(tables[0].name, tuple(names), ranges[-1].stop - ranges[0].start, first=ranges[0].start)
    frame = _concatenate_parts(parts, names)
    if allow_repeats:
        frame = frame.unique(maintain_order=True)
    else:
        _check_unique(frame, tables[0].name)
    return RowIds(tables[0].name, tuple(names), len(frame), frame)


def _compact_batch(table_name: str, names: Sequence[str], batch: pl.DataFrame) -> pl.DataFrame | range:
    """Return a batch of ids as a range if possible, and otherwise with Int64, String or Datetime columns."""
    columns = []
    for column in map(pl.Series.alias, batch, names):
        if column.has_nulls():
            raise KensembleError(f"{table_name}: {format_count(column.null_count(), 'row')} with no '{column.name}'")
        integers = cast_to_int(column.head(1))
        if not integers.has_nulls():
            integers = cast_to_int(column)
        if not integers.has_nulls():
            columns.append(integers)
        else:
            columns.append(column if column.dtype == pl.Datetime else cast_to_text(column))
    if len(columns) == 1 and columns[0].dtype == pl.Int64:
        first = columns[0][0]
        if _is_consecutive(columns[0].to_numpy(), first):
            return range(first, first + len(batch))
    return pl.DataFrame(columns)


def _concatenate_parts(parts: Sequence[pl.DataFrame | range], names: Sequence[str]) -> pl.DataFrame:
    frames = []
    datetime_names = set()
    for part in parts:
        frame = pl.DataFrame({names[0]: np.arange(part.start, part.stop)}) if isinstance(part, range) else part
        datetime_columns = [column for column in frame if column.dtype == pl.Datetime]
        datetime_names |= {column.name for column in datetime_columns}
        frames.append(frame.with_columns(map(cast_to_ids, datetime_columns)))
    ids = pl.concat(frames, how="vertical_relaxed", rechunk=True)
    for name in datetime_names:
        if ids[name].str.ends_with(MIDNIGHT_SUFFIX).all():  # pandas writes these as dates
            ids = ids.with_columns(ids[name].str.strip_suffix(MIDNIGHT_SUFFIX))
    return ids


def _is_consecutive(integers: Array, first: int) -> bool:
    if len(integers) and (int(integers[0]) != first or int(integers[-1]) != first + len(integers) - 1):
        return False
    return bool((integers[1:] > integers[:-1]).all())


def _has_duplicates(ids: pl.DataFrame) -> bool:
    return ids.n_unique() < len(ids)


def _check_unique(ids: pl.DataFrame, table_name: str) -> None:
    if _has_duplicates(ids):
        duplicates = ids.filter(ids.is_duplicated()).unique(maintain_order=True)
        examples = format_items(format_ids(duplicates.head(3)), total=len(duplicates))
        raise DuplicateIdsError(
            f"{table_name}: {format_count(len(duplicates), 'duplicate id')} in column {format_items(ids.columns)}: "
            f"{examples}. If the id is another column, or several, set id"
        )


def _cast_to_int_by_value(column: pl.Series) -> pl.Series:
    """Return Int64, also for `1001.0` and `1e+05` as spreadsheets and R write them; null for other text."""
    integers = cast_to_int(column)
    numbers = cast_to_float(column)
    is_integral = integers.is_null() & (numbers == numbers.round()) & (numbers.abs() < 2**53)
    return numbers.cast(pl.Int64, strict=False).zip_with(is_integral.fill_null(False), integers).alias(column.name)


def _note_match_by_value(column: pl.Series, integers: pl.Series, table_name: str) -> None:
    rows = (cast_to_int(column).is_null() & integers.is_not_null()).arg_true()
    if len(rows):
        text = cast_to_text(column)[rows[0]]
        note(f"ids were matched by value, as '{text}' with '{integers[rows[0]]}'", subject=table_name)
