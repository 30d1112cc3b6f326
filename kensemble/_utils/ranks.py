"""Sort orders, average ranks and correlations.

numpy sorts integers several times as fast as it argsorts, so long arrays are sorted as integer keys that carry each
value's index in their low bits.
"""

import numpy as np

from kensemble._utils.arrays import TILE_VALUE_COUNT, Array, is_text, iter_row_slices

_MIN_PACKED_LENGTH = 1 << 15
_MAX_PACKED_LENGTH = 1 << 31


def argsort_stable(codes: Array) -> Array:
    """Return `np.argsort(codes, kind="stable")`."""
    index_bits = len(codes).bit_length()
    if codes.dtype.kind not in "iu" or len(codes) == 0:
        return np.argsort(codes, kind="stable")
    magnitude = max(-int(codes.min()), int(codes.max()))
    if magnitude.bit_length() + index_bits > 63:
        return np.argsort(codes, kind="stable")
    keys = _sort_with_indices(codes.astype(np.int64), index_bits)
    keys &= (1 << index_bits) - 1
    return keys


def rank_rows(matrix: Array) -> Array:
    """Return each value's rank within its row, from 1, with ties averaged."""
    row_count, length = matrix.shape
    ranks = np.empty(matrix.shape)
    if _MIN_PACKED_LENGTH <= length < _MAX_PACKED_LENGTH and matrix.dtype.kind == "f":
        for row, row_ranks in zip(matrix, ranks):
            _rank_with_packed_keys(np.ascontiguousarray(row, np.float64), row_ranks)
        return ranks
    for rows in iter_row_slices(row_count, length):
        flat_order = np.argsort(matrix[rows], axis=1)
        flat_order += np.arange(len(flat_order))[:, None] * length
        ranks[rows].reshape(-1)[flat_order.ravel()] = _rank_sorted_rows(matrix[rows].take(flat_order))
    return ranks


def rank_columns(values: Array) -> Array:
    """Return each value's rank within its column, with shape (rows, columns) even for 1-D input."""
    return rank_rows(np.ascontiguousarray(values.reshape(len(values), -1).T)).T


def _rank_sorted_rows(sorted_rows: Array) -> Array:
    """Return the flattened average ranks of a matrix whose rows are sorted."""
    row_count, length = sorted_rows.shape
    values = sorted_rows.ravel()
    is_run_start = np.ones(values.size + 1, bool)
    np.not_equal(values[1:], values[:-1], out=is_run_start[1:-1])
    is_run_start[::length] = True
    ordinal_ranks = np.tile(np.arange(1.0, length + 1), row_count)
    if is_run_start.all():
        return ordinal_ranks
    run_bounds = np.flatnonzero(is_run_start)
    run_lengths = np.diff(run_bounds)
    return np.repeat(ordinal_ranks[run_bounds[:-1]] + (run_lengths - 1) / 2, run_lengths)


def _rank_with_packed_keys(values: Array, out: Array) -> None:
    """Write the average ranks of `values` to `out`, which also serves as the only full-length workspace."""
    # Map the floats to integers with the same order; adding 0.0 converts -0.0 to 0.0.
    keys = out.view(np.int64)
    for tile in iter_row_slices(len(values)):
        bits = (values[tile] + 0.0).view(np.int64)
        np.bitwise_xor(bits, (bits >> 63) & np.iinfo(np.int64).max, out=keys[tile])
    key_range = int(keys.max()) - int(keys.min())
    if not key_range:
        out[:] = (len(out) + 1) / 2
        return

    # Truncate only as many low bits as the indices need, and sort.
    index_bits = len(keys).bit_length()
    index_mask = (1 << index_bits) - 1
    keys >>= max(key_range.bit_length() + index_bits - 62, 0)
    keys -= keys.min()
    _sort_with_indices(keys, index_bits)

    # Rank one tile at a time. Values with equal truncated keys may be out of order, so no tile separates them.
    start = 0
    while start < len(keys):
        remaining = keys[start:]
        tile_length = len(remaining)
        if tile_length > TILE_VALUE_COUNT:
            tile_length = int(remaining.searchsorted(remaining[TILE_VALUE_COUNT] & ~index_mask))
        has_single_key = tile_length == 0
        if has_single_key:
            tile_length = int(remaining.searchsorted(remaining[0] | index_mask, "right"))
        tile_keys = remaining[:tile_length]
        tile_keys &= index_mask
        indices = tile_keys
        tile_values = values.take(indices)
        if has_single_key:  # their narrow range fits in the keys with less truncation
            ranks = np.empty(tile_length)
            _rank_with_packed_keys(tile_values, ranks)
        else:
            if (tile_values[1:] < tile_values[:-1]).any():
                order = tile_values.argsort(kind="stable")
                indices = indices[order]
                tile_values = tile_values[order]
            ranks = _rank_sorted_rows(tile_values[None])
        # Repack as (index, twice the rank), which is an integer also for ties.
        ranks += start
        ranks *= 2
        np.left_shift(indices, index_bits + 1, out=tile_keys)
        np.add(tile_keys, ranks, out=tile_keys, dtype=np.int64, casting="unsafe")
        start += tile_length

    # Sorting by index is faster than scattering the ranks, which misses the CPU cache.
    keys.sort()
    for tile in iter_row_slices(len(keys)):
        np.divide(keys[tile] & (2 * index_mask + 1), 2, out=out[tile])


def _sort_with_indices(keys: Array, index_bits: int) -> Array:
    """Append each key's index in `index_bits` low bits, and sort in place."""
    for tile in iter_row_slices(len(keys)):
        keys[tile] <<= index_bits
        keys[tile] |= np.arange(tile.start, tile.stop)
    keys.sort()
    return keys


def compute_pearson(first: Array, second: Array) -> float:
    """Correlate two (rows[, columns]) arrays, averaging over columns; NaN if no column varies in both."""

    def center_columns(values: Array) -> Array:
        # Scaling prevents overflow; subtracting the first row makes a constant column exactly 0.
        scaled = np.divide(values.reshape(len(values), -1), np.abs(values).max(), dtype=np.float64)
        shifted = scaled - scaled[0]
        return shifted - shifted.mean(axis=0)

    with np.errstate(all="ignore"):
        x = center_columns(first)
        y = center_columns(second)
        correlations = (x * y).sum(axis=0) / np.sqrt((x * x).sum(axis=0) * (y * y).sum(axis=0))
    defined = correlations[np.isfinite(correlations)]
    return float(defined.mean().clip(-1, 1)) if defined.size else np.nan


def compute_spearman(first: Array, second: Array) -> float:
    """Return `compute_pearson` of the ranks."""
    return compute_pearson(rank_columns(first), rank_columns(second))


def compute_similarity(first: Array, second: Array) -> float:
    """Return the correlation or, for text, the fraction of equal cells; NaN if shapes or types differ."""
    if first.shape != second.shape or is_text(first) != is_text(second):
        return np.nan
    return float(np.mean(first == second)) if is_text(first) else compute_pearson(first, second)
