"""Parse cells that hold ranked lists, such as `cat dog fox`."""

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.ranks import argsort_stable
from kensemble.exceptions import KensembleError


def parse_ranked_lists(cells: Array, separator: str) -> pl.DataFrame:
    """Return one row for each item: `row` (the cell's flat index), `item`, `rank` (from 1) and an integer `code`.

    An item that is repeated within a cell keeps its first rank.
    """
    if not separator:
        raise KensembleError("`separator` cannot be empty")
    item = pl.col("item")
    items = (
        pl.DataFrame([pl.Series("item", cells.ravel().tolist(), pl.String).str.split(separator)])
        .with_row_index("row")
        .explode("item")
        .with_columns(item.str.strip_chars())
        .filter(item != "")
        .with_row_index("index")
        .select("row", "item", rank=compute_rank_in_row())
    )
    items = items.with_columns(code=item.cast(pl.Enum(items["item"].unique())).to_physical())
    order, group_starts = group_equal_items(items["row"].to_numpy(), items["code"].to_numpy())
    return items if len(group_starts) == len(order) else items[np.sort(order[group_starts])]


def group_equal_items(rows: Array, codes: Array) -> tuple[Array, Array]:
    """Return the stable sort order by (row, code), and the position in it at which each distinct pair starts."""
    keys = rows.astype(np.int64) * (int(codes.max(initial=0)) + 1) + codes
    order = argsort_stable(keys)
    return order, np.flatnonzero(np.diff(keys[order], prepend=-1))


def compute_rank_in_row() -> pl.Expr:
    """Number the items of each `row` from 1, in a frame sorted by `row` with the row index `index`.

    This is much faster than a window expression over each row.
    """
    row_start = pl.when(pl.col("row").ne_missing(pl.col("row").shift())).then("index").forward_fill()
    return pl.col("index") - row_start + 1
