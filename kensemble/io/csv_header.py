"""Detect a CSV file's separator, header and decimal mark from its first lines."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kensemble._utils.formatting import format_items
from kensemble.exceptions import KensembleError
from kensemble.io.cells import AMBIGUOUS_COMMA_PATTERN, DECIMAL_COMMA_PATTERN, MISSING_VALUE_TOKENS, SPREADSHEET_ERRORS
from kensemble.io.compression import ByteReader
from kensemble.io.csv_chunks import MAX_LINE_BYTES, check_line_length, parse_records
from kensemble.io.table import ENCODING_ADVICE, ID_NAME_PATTERN, check_column_count

_SAMPLE_ROW_COUNT = 30
_MAX_SAMPLE_LINE_COUNT = 10_000  # including blank lines
_MAX_SAMPLE_CELL_COUNT = 100  # in each row
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_INTEGER_PATTERN = re.compile(r"[-+]?\d+([.,]0*)?")
_PROBLEM_BY_PREFIX = {
    "version https://git-lfs": "is a Git LFS pointer, not the data; run `git lfs pull`",
    "<!doctype html": "is an HTML page, not a table; the download may have needed a login",
    "<html": "is an HTML page, not a table; the download may have needed a login",
}


@dataclass(frozen=True)
class CsvHeader:
    """The column names and the dialect of a CSV file."""

    separator: str
    names: list[str]
    line_number: int
    raw_names: list[str]  # the header's cells, with their spaces and trailing empty cells
    trailing_cell_count: int  # empty cells at the end of each row
    has_decimal_comma: bool


class _Record(NamedTuple):
    line_number: int
    cells: list[str]


def read_first_lines(name: str, path: Path) -> list[bytes]:
    """Return enough whole lines, with their line ends, for `detect_header`."""
    ByteReader(name, path).check_gzip_expansion()
    stream = ByteReader(name, path)
    data = b""
    while True:
        new_data = stream.read(max(4096, min(len(data), 1 << 22)))
        data += new_data
        lines = data.splitlines(keepends=True) or [b""]
        check_line_length(name, max(map(len, lines)))
        if not new_data:
            return lines
        non_blank_indices = [index for index, line in enumerate(lines[:-1]) if line.strip(b' \t\r\n,;"')]
        if len(non_blank_indices) > _SAMPLE_ROW_COUNT:
            return lines[: non_blank_indices[_SAMPLE_ROW_COUNT] + 1]
        if len(data) > 3 * MAX_LINE_BYTES or len(lines) > _MAX_SAMPLE_LINE_COUNT:
            return lines[:-1]


def detect_header(name: str, first_lines: list[bytes]) -> CsvHeader:
    """Return the header of the file `name`; raise if it is not a table with a header and rows."""
    if any(b"\0" in line for line in first_lines):
        raise create_encoding_error(name)
    lines = [line.decode(errors="replace") for line in first_lines]
    lines[0] = lines[0].lstrip("\ufeff")
    start = "".join(lines[:5]).lstrip()[:40].lower()
    for prefix, problem in _PROBLEM_BY_PREFIX.items():
        if start.startswith(prefix):
            raise KensembleError(f"{name}: {problem}")

    separator, records = _detect_separator(name, lines)
    if not records:
        raise KensembleError(f"{name}: the file is empty")
    while len(records) > 1 and _starts_with_title(records):
        records.pop(0)
    line_number, names = records[0]
    rows = [record.cells for record in records[1:]]
    if _is_data_row(names, rows):
        raise KensembleError(
            f"{name}: no header: line {line_number} holds {format_items(names)}. Add a line that names the columns"
        )
    if not rows:
        raise KensembleError(f"{name}: has a header but no rows")

    raw_names = _split_line(lines[line_number - 1], separator)
    raw_first_row = _split_line(lines[records[1].line_number - 1], separator)
    trailing_cell_count = 0
    if len(rows[0]) <= len(names) and not raw_first_row[-1].strip():
        trailing_cell_count = max(0, len(raw_first_row) - len(names))
    has_decimal_comma = separator != "," and _has_decimal_comma(rows)
    return CsvHeader(separator, names, line_number, raw_names, trailing_cell_count, has_decimal_comma)


def create_encoding_error(location: str) -> KensembleError:
    """Return the error for bytes at `location` that are not UTF-8."""
    return KensembleError(f"{location}: is not UTF-8 text; {ENCODING_ADVICE}")


def trim_cells(cells: list[str], characters: str | None = None) -> list[str]:
    """Strip `characters` from each cell, and drop trailing empty cells."""
    cells = [cell.strip(characters) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split_line(line: str, separator: str) -> list[str]:
    records = parse_records([line], separator, skip_spaces=False)
    return records[0][1] if records else [""]


def _detect_separator(name: str, lines: list[str]) -> tuple[str, list[_Record]]:
    """Return the separator that gives the most records of one width, and those records."""
    separators = [separator for separator in "\t;|" if any(separator in line for line in lines)]
    separators.append(",")  # it loses ties, so that `1;0,5` is two cells with a decimal comma
    candidates = [(separator, _parse_sample(name, lines, separator)) for separator in separators]
    return max(candidates, key=lambda candidate: _count_modal_width(candidate[1]))


def _parse_sample(name: str, lines: list[str], separator: str) -> list[_Record]:
    records = []
    for line_number, raw_cells in parse_records(lines, separator):
        check_column_count(name, len(raw_cells))
        cells = trim_cells(raw_cells)
        if cells:
            records.append(_Record(line_number, cells))
    return records[:_SAMPLE_ROW_COUNT]


def _count_modal_width(records: list[_Record]) -> int:
    width_counts = Counter(len(record.cells) for record in records if len(record.cells) > 1)
    return max(width_counts.values(), default=0)


def _has_decimal_comma(rows: list[list[str]]) -> bool:
    cells = (cell for row in rows for cell in row[:_MAX_SAMPLE_CELL_COUNT])
    return any(re.match(DECIMAL_COMMA_PATTERN, cell) and not re.match(AMBIGUOUS_COMMA_PATTERN, cell) for cell in cells)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER_PATTERN.fullmatch(cell))


def _starts_with_title(records: list[_Record]) -> bool:
    """Return whether the first record is a title or a comment above the header."""
    first, *others = records
    is_comment = first.cells[0].startswith("#")
    wide_records = [record for record in others if len(record.cells) > 1]
    if len(first.cells) == 1 and not _is_number(first.cells[0]):
        return is_comment or bool(wide_records)
    header = (wide_records or others)[0].cells
    if len(records) < 3 or any(map(_is_number, header)) or not any(map(_is_number, records[-1].cells)):
        return False
    has_blank_line_below = others[0].line_number > first.line_number + 1
    if is_comment or has_blank_line_below or len(first.cells) < len(header):
        return True
    # A title that contains the separator can be as wide as the header. Do not take a header above a bad row for one.
    if any(map(ID_NAME_PATTERN.search, first.cells)):
        return False
    if any(cell and cell.lower() in MISSING_VALUE_TOKENS + SPREADSHEET_ERRORS for cell in header):
        return False
    if any(map(ID_NAME_PATTERN.search, header)):
        return True
    return " " in "".join(first.cells) and all(map(_is_number, records[-1].cells))


def _names_classes(cells: list[str], later_rows: list[list[str]]) -> bool:
    """Return whether `cells` are distinct integers above columns of fractions, as in class probabilities."""
    if len(set(cells)) < max(len(cells), 2) or not all(map(_INTEGER_PATTERN.fullmatch, cells)):
        return False
    columns = list(zip(*later_rows))
    return len(columns) == len(cells) and all(
        any(_is_number(cell) and not _INTEGER_PATTERN.fullmatch(cell) for cell in column) for column in columns
    )


def _is_data_row(cells: list[str], later_rows: list[list[str]]) -> bool:
    """Return whether `cells`, the candidate header, is a row of data."""
    rows_end_with_integers = all(row[-1].isdigit() for row in later_rows)
    if cells == [str(index) for index in range(len(cells))]:
        # These are pandas' default names, unless they can be the row "id 0, label 1".
        return len(cells) < 3 and rows_end_with_integers
    if _names_classes(cells, later_rows):
        return False
    if not _is_number(cells[-1]) and cells[-1].lower() not in ("true", "false"):
        return False
    first_cell_has_digit = bool(re.search(r"\d", cells[0]))
    if len(cells) <= 2:
        return not cells[-1].isdigit() or first_cell_has_digit or rows_end_with_integers
    # `id,0.1,0.5,0.9` names quantiles, but `ISIC_01,0.1,0.5` is a row.
    return all(map(_is_number, cells[1:])) and first_cell_has_digit and not cells[0].startswith("Unnamed")
