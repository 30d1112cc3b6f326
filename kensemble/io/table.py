"""The `Table` interface, which reads named columns in batches, and its implementations for frames and arrays."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import suggest_choice
from kensemble.exceptions import KensembleError

MAX_COLUMN_COUNT = 100_000
NARROW_BATCH_ROWS = 1 << 19  # the batch size for reads of one or two columns
MATRIX_COLUMN = "\0matrix"  # see `ReadRequest.matrix_columns`; no CSV header contains NUL
REPLACEMENT_CHARACTER = "\ufffd"
ENCODING_ADVICE = "save it as 'CSV UTF-8', or with encoding='utf-8'"
ID_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$")
_INDEX_NAME_PATTERN = re.compile(r"(Unnamed: \d+(\.\d+)?|__index_level_\d+__|)")
_MAX_COLUMNS_WITHOUT_QUERY = 100

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
ColumnTypes = Mapping[str, type[pl.DataType]]


@dataclass(frozen=True)
class ReadRequest:
    """The columns to read from a table, and how.

    Attributes
    ----------
    types
        Each column's preferred type. A table may return another, which the functions in `cells` convert.
    batch_rows
        The approximate number of rows in a batch.
    skip_rows
        The number of leading rows to omit. A CSV file counts lines instead, so the caller must verify the ids.
    skip_validation
        Whether malformed rows may go unnoticed, because another read checks them.
    on_bad_row
        Called with the description and line number of each malformed row, instead of raising. Cells keep their spaces.
    lossy
        Whether to replace bytes that are not UTF-8, instead of raising.
    matrix_columns
        Float columns of `types` that may be returned together as one 2-D column, named `MATRIX_COLUMN`.
    mapper
        A `map` that may use threads. Only the thread that owns a worker pool may pass that pool's.
    """

    types: ColumnTypes
    batch_rows: int = 1 << 18
    skip_rows: int = 0
    skip_validation: bool = False
    on_bad_row: Callable[[str, int], None] | None = None
    lossy: bool = False
    matrix_columns: tuple[str, ...] = ()
    mapper: Mapper = map


class Table:
    """Named columns that are read lazily, in batches.

    Attributes
    ----------
    name
        The table's name in messages.
    fields
        Every column, under a unique name. A list column `p` of `list_widths` becomes `p_0`, `p_1`, and so on.
    columns
        The fields without saved row indexes, such as `Unnamed: 0`.
    fields_by_name
        The fields that each name stands for: several for a repeated header or a list column.
    list_elements
        The list column and the element index of each field that is a list element.
    index
        The fields that hold a pandas index. They are certain to be ids only if they are also in `columns`.
    is_positional
        Whether it holds only arrays, whose rows and columns are matched by position.
    """

    is_positional = False
    index: tuple[str, ...] = ()

    def __init__(
        self, name: str, header: Sequence[str], path: Path | None = None, list_widths: Mapping[str, int] | None = None
    ) -> None:
        list_widths = list_widths or {}
        check_column_count(name, len(header) + sum(width - 1 for width in list_widths.values()))
        self.name = name
        self.path = path
        self.fields: list[str] = []
        self.columns: list[str] = []
        self.fields_by_name: dict[str, list[str]] = {}
        self.list_elements: dict[str, tuple[str, int]] = {}
        for title in header:
            if title in list_widths:
                self._add_list_column(title, list_widths[title], header)
            else:
                self._add_field(title)

    def _add_field(self, title: str) -> str:
        same_title_fields = self.fields_by_name.setdefault(title, [])
        field = f"{title}#{len(same_title_fields) + 1}" if same_title_fields or not title else title
        same_title_fields.append(field)
        self.fields.append(field)
        if not _INDEX_NAME_PATTERN.fullmatch(title):
            self.columns.append(field)
        return field

    def _add_list_column(self, title: str, width: int, header: Sequence[str]) -> None:
        element_titles = [title] if width == 1 else [f"{title}_{index}" for index in range(width)]
        if width > 1 and not set(element_titles).isdisjoint(header):
            element_titles = [f"{title}[{index}]" for index in range(width)]
        fields = [self._add_field(element_title) for element_title in element_titles]
        self.fields_by_name[title] = fields
        self.list_elements |= {field: (title, index) for index, field in enumerate(fields)}

    def iter_batches(self, request: ReadRequest) -> Iterator[pl.DataFrame]:
        """Yield non-empty frames with the columns of `request.types`, in that order."""
        raise NotImplementedError

    def read(self, types: ColumnTypes, skip_validation: bool = False) -> pl.DataFrame:
        """Return all rows of the columns in `types`."""
        batches = self.iter_batches(ReadRequest(types, skip_validation=skip_validation))
        return pl.concat(batches, how="vertical_relaxed")

    def head(self, columns: Sequence[str], rows: int = 1000) -> pl.DataFrame:
        """Return a preview of at most `rows` rows, with CSV cells as text."""
        request = ReadRequest(dict.fromkeys(columns, pl.String), rows, skip_validation=True, lossy=True)
        return next(self.iter_batches(request)).head(rows)

    def estimate_row_count(self) -> int:
        """Return the number of rows. A CSV file returns its number of lines, which is higher if some are blank."""
        return sum(map(len, self.iter_batches(ReadRequest({self.fields[0]: pl.String}))))

    def compute_column_digest(self, columns: Sequence[str]) -> str | None:
        """Return a digest that two tables share only if `columns` are equal; None unless it is cheaper than a read."""
        return None

    def select_arrays(self, patterns: Sequence[str]) -> "Table":
        """Return the table that holds the columns `patterns`. Only an archive of arrays holds more than one table."""
        return self

    @property
    def has_unnamed_first_column(self) -> bool:
        return self.fields[:1] != self.columns[:1]

    def find_column(self, name: str) -> str | None:
        """Return the table's spelling of `name`, ignoring case if that is unambiguous, or None."""
        if name in self.fields_by_name:
            return name
        return self._titles_by_casefold.get(name.casefold())

    @cached_property
    def _titles_by_casefold(self) -> dict[str, str | None]:
        titles: dict[str, str | None] = {}
        for title in self.fields_by_name:
            titles[title.casefold()] = None if title.casefold() in titles else title
        return titles

    def require_column(self, name: str) -> str:
        """Return the table's spelling of `name`; raise unless it names exactly one field."""
        title = self.find_column(name)
        if title is None:
            advice = suggest_choice(name, self.columns)
            if not name.isascii() and any(REPLACEMENT_CHARACTER in field for field in self.fields):
                advice = f"The header is not UTF-8 text; {ENCODING_ADVICE}"
            raise KensembleError(f"{self.name}: no column '{name}'. {advice}")
        fields = self.fields_by_name[title]
        if len(fields) == 1:
            return title
        if fields[0] in self.list_elements:
            problem = f"holds {len(fields)} values in each row"
        else:
            problem = "appears twice" if len(fields) == 2 else f"appears {len(fields)} times"
        raise KensembleError(f"{self.name}: column '{title}' {problem}; if these are draws, set draws")

    def is_list_column(self, fields: Sequence[str]) -> bool:
        """Return whether `fields` are exactly the elements of one list column, in order."""
        return fields[0] in self.list_elements and self.fields_by_name[self._get_stored_name(fields[0])] == list(fields)

    def _get_stored_name(self, field: str) -> str:
        """Return the name of the stored column that holds `field`."""
        return self.list_elements[field][0] if field in self.list_elements else field

    def _select_fields(self, stored_columns: Mapping[str, pl.Series], fields: Iterable[str]) -> pl.DataFrame:
        """Return `fields` from `stored_columns`. An element beyond the end of a short list is null."""
        columns = []
        for field in fields:
            column = stored_columns[self._get_stored_name(field)]
            if field in self.list_elements:
                lists = column.arr if column.dtype == pl.Array else column.list
                column = lists.get(self.list_elements[field][1], null_on_oob=True)
            columns.append(column.alias(field))
        return pl.DataFrame(columns)


TableInput = Path | Table


class FrameTable(Table):
    """Frames from a loader plugin or from memory. Each call of `iter_frames` starts at the first row."""

    def __init__(
        self,
        name: str,
        iter_frames: Callable[[], Iterator[pl.DataFrame]],
        path: Path | None = None,
        index: tuple[str, ...] = (),
    ) -> None:
        first_frame = next(iter_frames(), None)
        if first_frame is None or first_frame.is_empty():
            raise KensembleError(f"{name}: no rows")
        list_widths: dict[str, int] = {}
        if any(map(is_float_list, first_frame.dtypes)):
            list_widths = compute_list_widths(pl.concat(frame.lazy() for frame in iter_frames()))
        super().__init__(name, first_frame.columns, path, list_widths)
        self.index = index
        self._iter_frames = iter_frames
        self._header = first_frame.columns
        self._stored_names = list(dict.fromkeys(map(self._get_stored_name, self.fields)))

    def iter_batches(self, request: ReadRequest) -> Iterator[pl.DataFrame]:
        skip_rows = request.skip_rows
        for frame in self._iter_frames():
            if frame.columns != self._header:
                raise KensembleError(f"{self.name}: its batches must all have the same columns, in the same order")
            if skip_rows < len(frame):
                yield self._select_fields(dict(zip(self._stored_names, frame)), request.types).slice(skip_rows)
            skip_rows = max(0, skip_rows - len(frame))


class ArrayTable(Table):
    """An array of (rows,), (rows, columns) or (rows, draws, columns), whose fields are named "0", "1", and so on.

    `array_name`, its name in an archive, stands for all of its fields, and `NAME_0` for the first.
    If `is_mapped`, `load` is called again for each batch, so that the pages already read leave the process's memory.
    """

    is_positional = True

    def __init__(
        self,
        name: str,
        load: Callable[[], Array],
        path: Path | None = None,
        array_name: str | None = None,
        is_mapped: bool = False,
    ) -> None:
        array = load()
        if array.dtype.kind not in "fiubU":
            raise KensembleError(f"{name}: holds {array.dtype} values; save a numeric array")
        if not 1 <= array.ndim <= 3 or not array.size:
            raise KensembleError(f"{name}: an array shaped {array.shape}; it needs rows, and 1 to 3 dimensions")
        column_count = array.size // len(array)
        check_column_count(name, column_count)
        super().__init__(name, [str(index) for index in range(column_count)], path)
        if array_name is not None:
            self.fields_by_name.setdefault(array_name, self.fields)
            self.fields_by_name |= {f"{array_name}_{field}": [field] for field in self.fields}
        self.load = load
        self.shape = array.shape
        self._array_name = array_name
        self._is_mapped = is_mapped

    def with_rows_first(self, row_count: int) -> "ArrayTable":
        """Return the table with its first two axes swapped if it is shaped (draws, `row_count`, ...)."""
        if len(self.shape) == 1 or self.shape[0] == row_count or self.shape[1] != row_count:
            return self
        return ArrayTable(self.name, lambda: self.load().swapaxes(0, 1), self.path, self._array_name, self._is_mapped)

    def estimate_row_count(self) -> int:
        return self.shape[0]

    def read_matrix(self, rows: slice | Array, columns: Sequence[str]) -> Array:
        """Return (rows, columns), in the array's dtype."""
        return self._select_columns(self.load()[rows], columns)

    def iter_matrices(self, rows: range, columns: Sequence[str], batch_rows: int) -> Iterator[Array]:
        """Yield `rows` as arrays of (at most `batch_rows`, columns), in the array's dtype."""
        array = self.load()
        for start in rows[::batch_rows]:
            if self._is_mapped and start > rows.start:
                array = self.load()
            yield self._select_columns(array[start : min(start + batch_rows, rows.stop)], columns)

    def iter_batches(self, request: ReadRequest) -> Iterator[pl.DataFrame]:
        columns = list(request.types)
        for matrix in self.iter_matrices(range(request.skip_rows, self.shape[0]), columns, request.batch_rows):
            yield pl.DataFrame(matrix.astype(matrix.dtype.newbyteorder("=")), schema=columns, orient="row")

    def _select_columns(self, values: Array, columns: Sequence[str]) -> Array:
        matrix = values.reshape(len(values), -1)
        if list(columns) == self.fields:
            return matrix
        return matrix[:, [int(column) for column in columns]]


def check_column_count(name: str, column_count: int) -> None:
    """Raise if the table `name` has too many columns."""
    if column_count > MAX_COLUMN_COUNT:
        raise KensembleError(f"{name}: {column_count:,} columns; the limit is {MAX_COLUMN_COUNT:,}")


def is_float_list(dtype: pl.DataType) -> bool:
    """Return whether a cell of `dtype` holds several predictions. Lists of integers are usually ids, not numbers."""
    return isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_float()


def compute_list_widths(rows: pl.LazyFrame) -> dict[str, int]:
    """Return the maximum list length of each column of float lists."""
    widths = {}
    for name, dtype in rows.collect_schema().items():
        if is_float_list(dtype):
            lengths = select_by_name([name]).cast(pl.List(pl.Float64)).list.len()
            widths[name] = rows.select(lengths.max()).collect(engine="streaming").item() or 1
    return widths


def select_by_name(names: Iterable[str]) -> pl.Expr:
    """Select columns by exact name; polars would treat a string such as '*' or '^a$' as a pattern."""
    return pl.selectors.by_name(list(names))


def select_columns(batch: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """Return the columns `names` of `batch`, avoiding the fixed cost of a query where they are few."""
    if len(names) > _MAX_COLUMNS_WITHOUT_QUERY:
        return batch.select(select_by_name(names))
    return pl.DataFrame([batch.get_column(name) for name in names])
