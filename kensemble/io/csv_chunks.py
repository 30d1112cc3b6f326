"""Split the rows of a CSV file into chunks that can be parsed independently."""

import csv
import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from threading import Lock

import numpy as np

from kensemble.exceptions import KensembleError
from kensemble.io.compression import ByteReader, is_compressed, translate_read_errors

MAX_LINE_BYTES = 16 << 20
# Starts every chunk, because polars would decompress a chunk that began like a compressed stream ("x^").
CHUNK_PREFIX = b"\n"
_MAX_LOOKAHEAD_BYTES = 1 << 18
_CSV_MODULE_LOCK = Lock()  # the csv module's field size limit belongs to the process


class Quoting(Enum):
    """How a chunk uses double quotes."""

    NONE = auto()
    REGULAR = auto()  # only around whole cells
    IRREGULAR = auto()  # polars would misread it


@dataclass(frozen=True)
class Chunk:
    """`CHUNK_PREFIX`, then whole rows that each end with a line feed."""

    data: bytes
    quoting: Quoting

    def count_lines(self) -> int:
        return count_byte(self.data, b"\n") - 1


class ChunkReader:
    """Read the rows that start at `offset`. `return_replacement`, if given, replaces each carriage return."""

    def __init__(self, name: str, path: Path, offset: int, separator: str, return_replacement: bytes | None) -> None:
        self._name = name
        self._path = path
        self._offset = offset
        self._separator = separator
        self._return_replacement = return_replacement
        self._stream: ByteReader | None = None
        self._partial_row = b""

    def read_chunk(self, byte_count: int) -> Chunk | None:
        """Return the next chunk, of about `byte_count` bytes, or None at the end of the file."""
        if self._stream is None:
            chunk = self._read_unquoted_chunk(byte_count)
            if chunk is not None:
                return chunk
            self._stream = ByteReader(self._name, self._path, self._offset)
        return self._read_streamed_chunk(self._stream, byte_count)

    def _read_unquoted_chunk(self, byte_count: int) -> Chunk | None:
        """Read a chunk of a plain file without copying it; return None if it has quotes or no final line feed."""
        if is_compressed(self._path) or self._return_replacement is not None:
            return None
        start = self._offset - len(CHUNK_PREFIX)  # the previous line feed is the prefix
        with translate_read_errors(self._name), self._path.open("rb") as file:
            file.seek(start + byte_count)
            file.readline(_MAX_LOOKAHEAD_BYTES)
            stop = min(file.tell(), os.fstat(file.fileno()).st_size)
            file.seek(start)
            data = file.read(max(stop - start, 0))
        if len(data) <= len(CHUNK_PREFIX) or not data.endswith(b"\n") or b'"' in data:
            return None
        self._offset = start + len(data)
        return Chunk(data, Quoting.NONE)

    def _read_streamed_chunk(self, stream: ByteReader, byte_count: int) -> Chunk | None:
        data = self._partial_row
        while True:
            check_line_length(self._name, len(data))
            # Doubling keeps the rescanning of a long row linear in its length.
            new_data = stream.read(max(byte_count, min(len(data), MAX_LINE_BYTES + 1 - len(data))))
            if not new_data:
                break
            if self._return_replacement is not None:
                new_data = new_data.replace(b"\r", self._return_replacement)
            data += new_data
            end, quoting = _find_last_row_end(data, self._separator)
            if end:
                check_line_length(self._name, data.find(b"\n"))
                self._partial_row = data[end:]
                return Chunk(b"".join([CHUNK_PREFIX, memoryview(data)[:end]]), quoting)
        self._partial_row = b""
        if not data:
            return None
        return Chunk(CHUNK_PREFIX + data + b"\n", Quoting.IRREGULAR if b'"' in data else Quoting.NONE)


def _find_last_row_end(data: bytes, separator: str) -> tuple[int, Quoting]:
    """Return the offset after the last complete row of `data`, or 0, and how `data` is quoted."""
    if b'"' not in data:
        return data.rfind(b"\n") + 1, Quoting.NONE
    octets = np.frombuffer(data, np.uint8)
    quote_offsets = np.flatnonzero(octets == ord('"'))
    opening_offsets = quote_offsets[::2]
    closing_offsets = quote_offsets[1::2]
    is_boundary = np.zeros(256, bool)
    is_boundary[list(b'\r\n"' + separator.encode())] = True
    before_opening = octets[opening_offsets[opening_offsets > 0] - 1]
    after_closing = octets.take(closing_offsets + 1, mode="clip")
    if is_boundary[before_opening].all() and is_boundary[after_closing].all():
        line_ends = np.flatnonzero(octets == ord("\n"))
        row_ends = line_ends[np.searchsorted(quote_offsets, line_ends) % 2 == 0]
        return int(row_ends.max(initial=-1)) + 1, Quoting.REGULAR
    # A quote inside a cell (5" disk) opens nothing, so the parity of quotes does not identify row ends.
    lines = data.splitlines(keepends=True)
    complete_records = parse_records((line.decode("latin-1") for line in lines), separator)[:-1]
    line_count = complete_records[-1][0] if complete_records else 0
    return sum(map(len, lines[:line_count])), Quoting.IRREGULAR


def parse_records(lines: Iterable[str], separator: str, skip_spaces: bool = True) -> list[tuple[int, list[str]]]:
    """Return the last line number and the cells of each non-empty record, accepting any quoting and width."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces)
    with _CSV_MODULE_LOCK:
        previous_limit = csv.field_size_limit(2**31 - 1)  # run-length masks exceed the default
        try:
            return [(reader.line_num, cells) for cells in reader if cells]
        finally:
            csv.field_size_limit(previous_limit)


def check_line_length(name: str, byte_count: int) -> None:
    """Raise if a line of the file `name` is too long."""
    if byte_count > MAX_LINE_BYTES:
        limit = f"{MAX_LINE_BYTES >> 20} MB"
        raise KensembleError(f"{name}: a line is longer than the limit of {limit}; is a quote left open?")


def count_byte(data: bytes | memoryview, byte: bytes) -> int:
    """Count `byte` in `data`, several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == byte[0]))
