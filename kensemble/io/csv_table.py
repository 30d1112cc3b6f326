"""Parse CSV files a chunk at a time: with polars, or with the csv module where polars rejects a chunk."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from kensemble._utils.formatting import format_count
from kensemble.exceptions import KensembleError
from kensemble.io.compression import ByteReader
from kensemble.io.csv_chunks import CHUNK_PREFIX, Chunk, ChunkReader, Quoting, count_byte, parse_records
from kensemble.io.csv_header import CsvHeader, create_encoding_error, detect_header, read_first_lines, trim_cells
from kensemble.io.table import MATRIX_COLUMN, REPLACEMENT_CHARACTER, ColumnTypes, ReadRequest, Table, select_by_name

_MAX_CHUNK_BYTES = 16 << 20
_LINE_COUNT_CHUNK_BYTES = 1 << 20
_WIDE_COLUMN_COUNT = 128  # from this width on, polars' cost per column dominates
_VERY_WIDE_COLUMN_COUNT = 1000
_MIN_SAMPLED_CHUNK_BYTES = 1 << 20
_SAMPLE_STRIDE = 509  # prime, so that it does not align with short lines
_PADDING = " \t\xa0"
_END_MARKER = "\0"  # appended as a last line; it joins the previous cell if a quote is left open
_UNDECODED_PATTERN = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte escaped by "surrogateescape"


class CsvTable(Table):
    """A delimited text file: plain, gzipped, or the only member of a zip."""

    def __init__(self, name: str, path: Path) -> None:
        lines = read_first_lines(name, path)
        self.header = detect_header(name, lines)
        super().__init__(name, self.header.names, path)
        header_lines = lines[: self.header.line_number]
        row_lines = lines[self.header.line_number :]
        return_replacement = None
        if header_lines[-1].endswith(b"\r"):
            # Python's csv module, on Windows and without newline="", ends lines with \r\r\n.
            return_replacement = b"" if row_lines[0] == b"\r\n" else b"\n"
        self._line_end = b"\r" if return_replacement else b"\n"
        self._path = path
        self._offset = sum(map(len, header_lines))
        self._open_chunks = partial(ChunkReader, name, path, self._offset, self.header.separator, return_replacement)
        self._has_quotes = any(b'"' in line for line in row_lines)
        line_lengths = [len(line) for line in row_lines if line.strip()]
        self._row_bytes = max(4, sum(line_lengths) // len(line_lengths))

    def iter_batches(self, request: ReadRequest) -> Iterator[pl.DataFrame]:
        max_chunk_bytes = _MAX_CHUNK_BYTES
        if len(request.types) > _VERY_WIDE_COLUMN_COUNT and (self._has_quotes or not request.matrix_columns):
            max_chunk_bytes *= 4  # amortizes polars' cost per column
        parser = _ChunkParser(self.name, self.header, self.fields, request)
        cursor = _Cursor(self._open_chunks(), parser, self._row_bytes, max_chunk_bytes)
        # All sources are suspended here at once, so no variable may keep a chunk or a batch alive.
        parsed_chunks = request.mapper(parser.parse, iter(cursor.read_chunk, None))
        yield from filter(len, map(cursor.finish_batch, parsed_chunks))

    def estimate_row_count(self) -> int:
        stream = ByteReader(self.name, self._path, self._offset)
        line_end_count = 0
        last_data = b""
        while data := stream.read(_LINE_COUNT_CHUNK_BYTES):
            line_end_count += count_byte(data, self._line_end)
            last_data = data
        trailing_count = last_data.count(self._line_end, len(last_data.rstrip()))
        return line_end_count - trailing_count + 1


@dataclass(frozen=True)
class _ParsedChunk:
    rows: pl.DataFrame | Chunk  # the chunk itself if polars rejected it
    line_count: int
    byte_count: int


class _Cursor:
    """The sequential state of one read: the line number, the rows left to skip and the size of a row."""

    def __init__(self, chunks: ChunkReader, parser: "_ChunkParser", row_bytes: int, max_chunk_bytes: int) -> None:
        self._chunks = chunks
        self._parser = parser
        self._row_bytes = row_bytes
        self._max_chunk_bytes = max_chunk_bytes
        self._line_number = parser.header.line_number
        self._skip_rows = parser.request.skip_rows
        self._is_skipping_chunks = self._skip_rows > 0

    def read_chunk(self) -> Chunk | None:
        """Return the next chunk that is not skipped entirely, or None at the end of the file."""
        byte_count = min(self._max_chunk_bytes, self._parser.request.batch_rows * self._row_bytes)
        chunk = self._chunks.read_chunk(byte_count)
        while chunk is not None and self._is_skipping_chunks:
            line_count = chunk.count_lines()
            self._is_skipping_chunks = line_count <= self._skip_rows
            if self._is_skipping_chunks:
                self._skip_rows -= line_count
                self._line_number += line_count
                chunk = self._chunks.read_chunk(byte_count)
        return chunk

    def finish_batch(self, parsed: _ParsedChunk) -> pl.DataFrame:
        """Return the rows of the next chunk. The tolerant parser runs here because its errors need line numbers."""
        rows = parsed.rows
        if isinstance(rows, Chunk):
            rows = self._parser.parse_tolerantly(rows, self._line_number)
        self._line_number += parsed.line_count
        self._row_bytes = -(-parsed.byte_count // max(parsed.line_count, 1))  # ids get longer through a file
        batch = rows.slice(self._skip_rows) if self._skip_rows else rows
        self._skip_rows = max(0, self._skip_rows - len(rows))
        return batch


@dataclass(frozen=True)
class _ChunkParser:
    """Convert chunks to the columns of `request`. It has no mutable state, so threads can share it."""

    name: str
    header: CsvHeader
    fields: list[str]
    request: ReadRequest

    def parse(self, chunk: Chunk) -> _ParsedChunk:
        """Parse `chunk` with polars: in the requested types if every row is well formed, and otherwise as text."""
        rows = self._parse_wide(chunk)
        if rows is None and not self._is_unsafe_for_polars(chunk):
            rows = self._parse_typed(chunk)
            if rows is None and not self.request.on_bad_row:
                rows = self._parse_as_text(chunk)
                return _ParsedChunk(chunk if rows is None else rows, chunk.count_lines(), len(chunk.data))
        if rows is None:
            return _ParsedChunk(chunk, chunk.count_lines(), len(chunk.data))
        line_count = len(rows) if chunk.quoting is Quoting.NONE else chunk.count_lines()
        return _ParsedChunk(rows, line_count, len(chunk.data))

    def _is_unsafe_for_polars(self, chunk: Chunk) -> bool:
        """Return whether `chunk` has irregular quotes, or so many short lines that padding them would waste memory."""
        if chunk.quoting is Quoting.IRREGULAR:
            return True
        if len(self.fields) <= 4:
            return False
        sample = chunk.data[::_SAMPLE_STRIDE] if len(chunk.data) > _MIN_SAMPLED_CHUNK_BYTES else chunk.data
        return count_byte(sample, b"\n") * len(self.fields) > 4 * len(sample)

    def _scan_chunk(
        self, chunk: Chunk, schema: ColumnTypes, projection: Sequence[str] = (), **overrides: str
    ) -> pl.DataFrame | None:
        """Return polars' result for `chunk`, or None if it raises."""
        options: dict[str, Any] = {
            "separator": self.header.separator,
            "quote_char": None if chunk.quoting is Quoting.NONE else '"',
            "decimal_comma": self.header.has_decimal_comma,
            "infer_schema_length": 0,
            "credential_provider": None,
            **overrides,
        }
        try:
            query = pl.scan_csv(chunk.data, has_header=False, skip_lines=1, schema=dict(schema), **options)
            if projection:
                return query.select(select_by_name(projection)).collect()
            # Optimizing a query costs as much as parsing thousands of rows.
            return query.collect(optimizations=pl.QueryOptFlags.none())
        except pl.exceptions.PolarsError:
            return None

    def _parse_typed(self, chunk: Chunk) -> pl.DataFrame | None:
        """Return one row for each record, or None if a record is blank or malformed or a cell has another type."""
        request = self.request
        if self.header.trailing_cell_count or (self.header.has_decimal_comma and b"." in chunk.data):
            return None
        schema = {field: request.types.get(field, pl.String) for field in self.fields}
        # With a projection, polars does not notice a row that has too many cells.
        rows = self._scan_chunk(chunk, schema, list(request.types) if request.skip_validation else ())
        if rows is None or rows.is_empty():
            return None
        if rows.to_series(-1).has_nulls() and (rows.to_series(0).has_nulls() or not self._has_full_rows(chunk, rows)):
            return None
        if rows.columns != list(request.types):
            rows = pl.DataFrame([rows.get_column(field) for field in request.types])
        if pl.String in rows.dtypes and not request.on_bad_row and self._may_have_padding(chunk):
            rows = _strip_padding(rows)
            if rows.to_series(0).has_nulls():
                return None
        return rows

    def _has_full_rows(self, chunk: Chunk, rows: pl.DataFrame) -> bool:
        """Return whether the nulls in `rows` are known to be empty cells, not the padding of short rows."""
        separator_count = count_byte(chunk.data, self.header.separator.encode())
        cell_count = len(self.fields) + self.header.trailing_cell_count
        return chunk.quoting is Quoting.NONE and separator_count == len(rows) * (cell_count - 1)

    def _may_have_padding(self, chunk: Chunk) -> bool:
        padding_bytes = [character.encode("latin-1") for character in _PADDING if character != self.header.separator]
        return chunk.quoting is not Quoting.NONE or any(byte in chunk.data for byte in padding_bytes)

    def _parse_as_text(self, chunk: Chunk) -> pl.DataFrame | None:
        """Return the non-blank rows as text, or None if a row may be malformed or a requested cell is not UTF-8."""
        trailing_fields = [f"\0{index}" for index in range(self.header.trailing_cell_count)]
        rows = self._scan_chunk(
            chunk, dict.fromkeys([*self.fields, *trailing_fields], pl.String), encoding="utf8-lossy"
        )
        if rows is None or rows.is_empty():
            return None
        has_full_rows = self._has_full_rows(chunk, rows)
        rows = _strip_padding(rows)
        if rows.to_series(0).has_nulls():
            rows = rows.filter(pl.any_horizontal(pl.all().is_not_null()))
        if rows[self.fields[-1]].has_nulls() and not has_full_rows:
            return None
        if any(rows[field].count() for field in trailing_fields):
            return None
        rows = rows.select(select_by_name(self.request.types))
        has_replacements = (column.str.contains(REPLACEMENT_CHARACTER, literal=True).any() for column in rows)
        if not self.request.lossy and not chunk.data.isascii() and any(has_replacements):
            return None
        return self._swap_decimal_marks(rows)

    @cached_property
    def _leading_fields(self) -> list[str]:
        """The fields of a wide file that `_parse_wide` parses as separate columns; none if it does not apply."""
        matrix_columns = list(self.request.matrix_columns)
        if len(self.fields) < _WIDE_COLUMN_COUNT or self.header.has_decimal_comma:
            return []
        if self._has_matrix:
            return self.fields[: -len(matrix_columns)]
        if self.request.skip_validation and set(self.request.types) <= set(self.fields[: _WIDE_COLUMN_COUNT - 1]):
            return self.fields[: 1 + max(map(self.fields.index, self.request.types))]
        return []

    @cached_property
    def _has_matrix(self) -> bool:
        matrix_columns = list(self.request.matrix_columns)
        return len(matrix_columns) >= _WIDE_COLUMN_COUNT and self.fields[-len(matrix_columns) :] == matrix_columns

    def _parse_wide(self, chunk: Chunk) -> pl.DataFrame | None:
        """Parse the leading cells of each row as columns, and the rest as `MATRIX_COLUMN` or not at all.

        Return None if the file is not wide or a row is irregular.
        """
        fields = self._leading_fields
        if not fields or chunk.quoting is not Quoting.NONE:
            return None
        heads, tails = _split_rows(chunk, self.header.separator.encode(), len(fields))
        if not heads:
            return None
        types = {field: dtype for field, dtype in self.request.types.items() if field in fields}
        rows: pl.DataFrame | None = pl.DataFrame()
        if types:
            parser = replace(self, fields=fields, request=replace(self.request, types=types))
            rows = parser._parse_typed(Chunk(CHUNK_PREFIX + b"\n".join([*heads, b""]), Quoting.NONE))
        if rows is None or not self._has_matrix:
            return rows
        matrix = self._parse_matrix(tails)
        return None if matrix is None else pl.DataFrame([*rows, matrix])

    def _parse_matrix(self, tails: list[memoryview]) -> pl.Series | None:
        """Parse the cells of all `tails` as one long column, and return it as (rows, matrix columns)."""
        separator = self.header.separator.encode()
        width = len(self.request.matrix_columns)
        if any(count_byte(tail, separator) != width - 1 for tail in tails):
            return None
        cells = Chunk(separator.join([b"0", *tails, b""]), Quoting.NONE)  # "0" takes the role of CHUNK_PREFIX
        column = self._scan_chunk(cells, {"cell": pl.Float64}, separator="\n", eol_char=self.header.separator)
        if column is None or len(column) != len(tails) * width:
            return None
        return column.to_series().rechunk().reshape((len(tails), width)).alias(MATRIX_COLUMN)

    def parse_tolerantly(self, chunk: Chunk, previous_line_number: int) -> pl.DataFrame:
        """Parse `chunk` as text with the csv module, reporting the line number of a malformed row."""
        request = self.request
        if not request.on_bad_row and not chunk.data.strip():
            return pl.DataFrame()
        text = chunk.data[len(CHUNK_PREFIX) :].decode(errors="replace" if request.lossy else "surrogateescape")
        may_be_undecoded = not request.lossy and bool(_UNDECODED_PATTERN.search(text))
        lines = chain(io.StringIO(text, newline=""), [_END_MARKER])
        field_indices = {field: index for index, field in enumerate(self.fields) if field in request.types}
        columns: dict[str, list[str | None]] = {field: [] for field in request.types}
        for last_line_number, raw_cells in parse_records(lines, self.header.separator, not request.on_bad_row):
            line_number = previous_line_number + last_line_number - "".join(raw_cells).count("\n")
            cells = self._check_row(raw_cells, line_number)
            for field, index in field_indices.items() if cells else ():
                cell = cells[index] if index < len(cells) else ""
                if may_be_undecoded and _UNDECODED_PATTERN.search(cell):
                    raise create_encoding_error(f"{self.name}:{line_number}: column '{field}'")
                columns[field].append(cell or None)
        return self._swap_decimal_marks(pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String)))

    def _check_row(self, raw_cells: list[str], line_number: int) -> list[str]:
        """Return the cells of a record, or none if it is blank. Raise or call `on_bad_row` if it is malformed."""
        if raw_cells == [_END_MARKER]:
            return []
        if raw_cells[-1].endswith(_END_MARKER):
            raise KensembleError(f"{self.name}:{line_number}: a quote is opened and never closed")
        cells = trim_cells(raw_cells, _PADDING)
        width = len(self.fields)
        on_bad_row = self.request.on_bad_row
        if on_bad_row and not cells:
            on_bad_row("blank", line_number)
        elif on_bad_row:
            if len(raw_cells) not in (width, len(self.header.raw_names)):
                on_bad_row(f"with {format_count(len(raw_cells), 'field')} where the header has {width}", line_number)
            return raw_cells
        elif cells and (len(cells) > width or len(raw_cells) < width):
            field_count = format_count(max(len(cells), min(len(raw_cells), width)), "field")
            excerpt = self.header.separator.join(raw_cells[:80])[:80]
            message = f"{self.name}:{line_number}: {field_count} where the header has {width}: '{excerpt}'"
            if len(raw_cells) < width:
                message += f"; id '{cells[0][:80]}' has no '{self.fields[len(raw_cells)]}'"
            raise KensembleError(_UNDECODED_PATTERN.sub(REPLACEMENT_CHARACTER, message))
        return cells

    def _swap_decimal_marks(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Swap commas and points in float columns, so that 1.234 among decimal commas is rejected as ambiguous."""
        float_fields = [field for field, dtype in self.request.types.items() if dtype is pl.Float64]
        if not self.header.has_decimal_comma or not float_fields:
            return rows
        return rows.with_columns(select_by_name(float_fields).str.replace_many([",", "."], [".", ","]))


def _strip_padding(rows: pl.DataFrame) -> pl.DataFrame:
    cells = pl.col(pl.String).str.strip_chars(_PADDING)
    return rows.with_columns(pl.when(cells != "").then(cells))


def _split_rows(chunk: Chunk, separator: bytes, head_cell_count: int) -> tuple[list[bytes], list[memoryview]]:
    """Split each unquoted row after `head_cell_count` cells. Return no rows if one starts blank or is too short."""
    pattern = rb"( *[^\s%(sep)b][^%(sep)b]*+(?:%(sep)b[^%(sep)b]*+){%(count)d})%(sep)b"
    head_pattern = re.compile(pattern % {b"sep": re.escape(separator), b"count": head_cell_count - 1})
    data = chunk.data
    view = memoryview(data)
    heads = []
    tails = []
    start = len(CHUNK_PREFIX)
    while start < len(data):
        line_end = data.index(b"\n", start)
        head = head_pattern.match(data, start, line_end)
        if head is None:
            return [], []
        row_end = line_end - 1 if data[line_end - 1] == ord("\r") else line_end
        heads.append(head[1])
        tails.append(view[head.end() : row_end])
        start = line_end + 1
    return heads, tails
