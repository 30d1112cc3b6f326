"""The `overrides` file: ids and values that replace the blend's in the output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array, is_text
from kensemble._utils.formatting import format_count, format_items
from kensemble._utils.notes import note
from kensemble.data.alignment import iter_aligned_batches
from kensemble.data.dataset import Dataset
from kensemble.data.ids import RowIds
from kensemble.data.metadata_values import cast_to_text_or_null
from kensemble.data.roles import resolve_id_columns
from kensemble.exceptions import KensembleError
from kensemble.io.cells import cast_to_float
from kensemble.io.table import Table


@dataclass(frozen=True, eq=False)
class Overrides:
    """The file's cells as text, sorted by output row. A blank cell replaces nothing."""

    table: Table
    ids: RowIds
    rows: Array  # ascending indices of output rows
    cells: pl.DataFrame  # one row for each of `rows`, without the id columns

    def replace_cells(self, block: Array, start: int, columns: Sequence[str], binary_labels: Sequence[str]) -> Array:
        """Return `block`, (rows, columns), which begins at output row `start`, with its overridden cells replaced.

        `binary_labels` are the labels that 0 and 1 encode in a numeric block.
        """
        column_indices = {self.table.find_column(name): index for index, name in enumerate(columns)}
        unknown = [name for name in self.cells.columns if name not in column_indices]
        # An unknown column may be a misspelled prediction column, unless the file has all of those too.
        if unknown and not set(column_indices) <= set(self.cells.columns):
            raise KensembleError(
                f"{self.table.name}: overrides has {format_items(unknown)}, but the output's prediction columns are "
                f"{format_items(columns)}. Rename or remove it"
            )
        first, end = np.searchsorted(self.rows, [start, start + len(block)]).tolist()
        if first == end:
            return block
        block = block.astype(object) if is_text(block) else block.copy()
        for cells in self.cells[first:end].drop(unknown):
            rows = self.rows[first:end][cells.is_not_null().to_numpy()]
            values = cells.drop_nulls().to_numpy()
            if not is_text(block):
                values = self._parse_numbers(cells.drop_nulls(), rows, block.dtype, binary_labels)
            block[rows - start, column_indices[cells.name]] = values
        return block

    def _parse_numbers(
        self, cells: pl.Series, rows: Array, dtype: np.dtype[Any], binary_labels: Sequence[str]
    ) -> Array:
        codes = {label: str(code) for code, label in enumerate(binary_labels)}
        numbers = cast_to_float(cells.replace(codes) if codes else cells).to_numpy()
        with np.errstate(invalid="ignore"):
            is_valid = np.isfinite(numbers) & (numbers.astype(dtype) == numbers)
        if binary_labels and dtype.kind != "f":
            is_valid &= np.isin(numbers, (0, 1))
        if not is_valid.all():
            index = int(is_valid.argmin())
            expected = "a finite number" if dtype.kind == "f" else "a label"
            raise KensembleError(
                f"{self.table.name}: column '{cells.name}', {self.ids.describe_row(int(rows[index]))} has "
                f"'{cells[index]}', but the output needs {expected} there"
            )
        return numbers


def read_overrides(test: Dataset, allow_unknown_ids: bool) -> Overrides | None:
    """Read the registry's `overrides`, if it has any. Repeated ids are an error."""
    table = test.context.open_table("overrides")
    if table is None:
        return None
    if table.is_positional or not test.ids.names:
        raise KensembleError(f"{table.name}: overrides are matched by id, so this file and the test rows need ids")
    id_columns = resolve_id_columns(table, test.ids.names)
    columns = [name for name in table.columns if name not in id_columns]
    if not columns:
        raise KensembleError(f"{table.name}: overrides has only ids; add the column of values that replace the blend's")
    types = dict.fromkeys(columns, pl.String)
    batches = list(iter_aligned_batches(table, id_columns, types, test.ids, range(0), allow_unknown=allow_unknown_ids))
    rows = np.concatenate([rows for rows, _ in batches])
    cells = pl.concat([frame for _, frame in batches])
    cells = pl.DataFrame([cast_to_text_or_null(column) for column in cells])
    note(f"overrides replace the blend in {format_count(len(rows), 'row')}", subject=table.name)
    order = np.argsort(rows)
    return Overrides(table, test.ids, rows[order], cells[order])
