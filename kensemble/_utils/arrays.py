"""Array types and row indices, and sums whose result is bitwise independent of the block size."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
SourceArrays = Array | Sequence[Array]  # (sources, rows[, columns]), stacked or as a list
RowIndices = range | Array  # ascending; a range, which takes no memory, if they are consecutive

TILE_VALUE_COUNT = 1 << 15  # a few arrays of this size fit in a core's cache
_MIN_UNBUFFERED_ROW_LENGTH = 1 << 8
_MAX_EINSUM_ROW_LENGTH = 1 << 12
_CACHE_LINE_BYTES = 64


def make_read_only(values: Array) -> Array:
    """Return a view of `values` that cannot be written to."""
    view = values.view()
    view.flags.writeable = False
    return view


def is_text(values: Array) -> bool:
    return values.dtype.kind in "OUT"


def is_all_finite(values: Array) -> bool:
    if values.dtype.kind != "f":
        return True
    # A finite sum proves it in one fast pass. A sum can overflow, so a non-finite one needs the exact test.
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.einsum(values, list(range(values.ndim)), [])) or np.isfinite(values).all())


def to_indexer(rows: RowIndices) -> slice | Array:
    """Return an index expression for `rows` that selects a view where possible."""
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def to_index_array(rows: RowIndices) -> Array:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def iter_row_slices(row_count: int, row_length: int = 1, value_count: int = TILE_VALUE_COUNT) -> Iterator[slice]:
    """Partition the rows into slices of about `value_count` values, with `row_length` values in each row."""
    step = max(value_count // max(row_length, 1), 1)
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def sum_rows(matrix: Array, squared: bool = False) -> Array:
    """Sum each row of a C-ordered matrix, or its squares; the result has shape (rows, 1)."""
    if matrix.shape[1] > _MAX_EINSUM_ROW_LENGTH:  # einsum splits rows longer than its buffer, and is not pairwise
        return (np.square(matrix) if squared else matrix).sum(axis=1, keepdims=True)
    sums = np.einsum("ij,ij->i", matrix, matrix) if squared else np.einsum("ij->i", matrix)
    return sums[:, None]


def apply_row_scalars(operation: np.ufunc, matrix: Array, scalars: Array, out: Array | None = None) -> Array:
    """Return `operation(matrix, scalars)` for `scalars` of shape (rows, 1)."""
    with np.errstate():  # restores the buffer size on exit
        if matrix.shape[1] >= _MIN_UNBUFFERED_ROW_LENGTH:
            np.setbufsize(16)  # otherwise numpy copies each scalar along its row, which doubles the time
        return operation(matrix, scalars, out=out)


def compute_weighted_sum(preds: SourceArrays, weights: Array) -> Array:
    """Sum the weighted sources in order, in float64. A source with weight 0 is not read.

    `weights` has shape (sources,), or (sources, ...) such that each item broadcasts against one source.
    """
    return _accumulate_sources(preds, weights, 1.0)


def compute_weighted_mean(preds: SourceArrays, weights: Array) -> Array:
    """Return `compute_weighted_sum` divided by the total weight."""
    # The weights are also added in order, so that sources that all equal 1.0 give exactly 1.0.
    return _accumulate_sources(preds, weights, sum(weights))


def _accumulate_sources(preds: SourceArrays, weights: Array, divisor: Array | float) -> Array:
    result = np.zeros(preds[0].shape)
    weight_rows = np.reshape(weights, (len(weights), -1))
    used_sources = np.flatnonzero(weight_rows.any(axis=1)).tolist()
    has_unit_weight = (weight_rows == 1).all(axis=1).tolist()
    tiles = iter_row_slices(len(result), result[:1].size) if np.ndim(weights) == 1 else [slice(None)]
    for rows in tiles:
        total = result[rows]
        product = np.empty_like(total)
        for index in used_sources:
            if has_unit_weight[index]:
                total += preds[index][rows]
            else:
                total += np.multiply(preds[index][rows], weights[index], out=product, dtype=np.float64)
        if np.ndim(divisor) or divisor != 1:
            total /= divisor
    return result


def reduce_last_axis(operation: np.ufunc, values: Array) -> Array:
    """Reduce the last axis to length 1, column by column, which is fast for few columns and independent of layout."""
    matrix = values.reshape(-1, values.shape[-1])
    result = np.empty(len(matrix), values.dtype)
    bytes_per_row = min(matrix.shape[1] * matrix.itemsize, _CACHE_LINE_BYTES)  # loaded to read one column
    for rows in iter_row_slices(len(matrix), bytes_per_row // 8):
        first_column, *other_columns = matrix[rows].T
        accumulator = result[rows]
        accumulator[:] = first_column
        for column in other_columns:
            operation(accumulator, column, out=accumulator)
    return result.reshape(*values.shape[:-1], 1)
