"""Read a metadata column, such as a group, as runs of equal values."""

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble.data.alignment import KeyedTables, iter_ordered_batches, join_columns
from kensemble.data.ids import RowIds
from kensemble.io.cells import cast_to_group_names, cast_to_text
from kensemble.io.table import NARROW_BATCH_ROWS, Mapper, ReadRequest


def run_length_encode(column: pl.Series) -> pl.DataFrame:
    """Return the runs of equal values in `column`, as the columns `len` and `value` (text)."""
    keys = column.to_physical()
    change_rows = keys[1:].ne_missing(keys[:-1]).arg_true().to_numpy().astype(np.intp) + 1
    starts = np.r_[0, change_rows]
    return pl.DataFrame({"len": np.diff(starts, append=len(column)), "value": cast_to_text(column[starts])})


def read_runs(tables: KeyedTables, column: str, ids: RowIds, mapper: Mapper = map) -> pl.DataFrame:
    """Return `run_length_encode` of `column` in the order of `ids`. A row that `tables` lack is null."""
    if len(tables) == 1:
        [(table, id_columns)] = tables
        rows = range(len(ids))
        request = ReadRequest({table.require_column(column): pl.String}, NARROW_BATCH_ROWS, mapper=mapper)
        batches = iter_ordered_batches(table, id_columns, request, ids, rows, rows)
        runs = list(mapper(run_length_encode, (batch.to_series() for batch in batches)))
        if sum(batch_runs["len"].sum() for batch_runs in runs) == len(ids):
            return pl.concat(runs)
    return run_length_encode(join_columns(tables, {column: pl.String}, ids, range(0), allow_unknown=True).to_series())


def factorize_values(values: pl.Series) -> tuple[Array, pl.Series]:
    """Return each value's code, in order of first appearance and -1 for null, and the value of each code."""
    distinct_values = values.drop_nulls().unique(maintain_order=True)
    names = cast_to_group_names(distinct_values)
    if not names.equals(distinct_values):
        values = cast_to_group_names(values)
        names = names.unique(maintain_order=True)
    code_table = names.to_frame("value").with_row_index("code")
    codes = values.to_frame("value").join(code_table, on="value", how="left", maintain_order="left")["code"]
    return codes.cast(pl.Int64).fill_null(-1).to_numpy(), names
