"""Tables that present another table's cells in the form that readers expect: one row for each id."""

from collections.abc import Iterator, Sequence
from threading import Lock

import polars as pl

from kensemble._utils.arrays import Array
from kensemble.io.table import ColumnTypes, ReadRequest, Table, select_columns


class _TableView(Table):
    """Has the name and the header of `table`."""

    def __init__(self, table: Table) -> None:
        super().__init__(table.name, table.fields)
        self.columns = list(table.columns)
        self.fields_by_name = dict(table.fields_by_name)
        self.list_elements = table.list_elements
        self.index = table.index
        self.is_positional = table.is_positional
        self._table = table


def _iter_slices(frame: pl.DataFrame, request: ReadRequest) -> Iterator[pl.DataFrame]:
    return frame.slice(request.skip_rows).iter_slices(request.batch_rows)


class GatheredTable(_TableView):
    """Selected rows of `table`. It has no `path`, so it is never cached: the selection depends on other files.

    Parameters
    ----------
    table : Table
    row_indices : ndarray of shape (rows, repeats)
        For each row, the rows of `table` with its id. The columns of `table` take their values from the first.
    repeated_columns : sequence of str
        The columns that also get a field for each further repeat. `draw_columns` lists them, repeat by repeat.
    outside_row_count : int
        How many rows of `table` were left out because their ids have no label.
    """

    def __init__(
        self, table: Table, row_indices: Array, repeated_columns: Sequence[str] = (), outside_row_count: int = 0
    ) -> None:
        super().__init__(table)
        self.outside_row_count = outside_row_count
        self._row_indices = row_indices
        self._origins = {
            f"{column} (repeat {repeat + 1})": (column, repeat)
            for repeat in range(1, row_indices.shape[1])
            for column in repeated_columns
        }
        self.draw_columns = (*repeated_columns, *self._origins)
        self.fields += self._origins
        self.fields_by_name.update({field: [field] for field in self._origins})

    def iter_batches(self, request: ReadRequest) -> Iterator[pl.DataFrame]:
        origins = {field: self._origins.get(field, (field, 0)) for field in request.types}
        frame = self._table.read({origins[field][0]: dtype for field, dtype in request.types.items()})
        columns = {
            field: frame[column].gather(self._row_indices[:, repeat]) for field, (column, repeat) in origins.items()
        }
        yield from _iter_slices(pl.DataFrame(columns), request)


class SharedTable(_TableView):
    """A file whose columns are several sources. The first read parses all of `types`, and they stay in memory."""

    def __init__(self, table: Table, types: ColumnTypes) -> None:
        super().__init__(table)
        self.path = table.path
        self._types = types
        self._frame: pl.DataFrame | None = None
        self._lock = Lock()

    def head(self, columns: Sequence[str], rows: int = 1000) -> pl.DataFrame:
        return self._table.head(columns, rows)

    def iter_batches(self, request: ReadRequest) -> Iterator[pl.DataFrame]:
        if not request.types.keys() <= self._types.keys() or self._needs_original_text(request):
            yield from self._table.iter_batches(request)
            return
        with self._lock:
            if self._frame is None:
                self._frame = self._table.read(self._types)
        yield from _iter_slices(select_columns(self._frame, list(request.types)), request)

    def _needs_original_text(self, request: ReadRequest) -> bool:
        return any(dtype is pl.String and self._types[name] is not pl.String for name, dtype in request.types.items())
