"""Recognize text predictions in which a token's position has a meaning other than its rank."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble.data.roles import has_fractions
from kensemble.io.cells import cast_to_float

_MASK_NAME = re.compile(r"pixels|mask|segmentation|(?<![a-z])rle(?![a-z])", re.IGNORECASE)
_BOX_NAME = re.compile(r"box|prediction_?string", re.IGNORECASE)
_BOX_SIZES = range(4, 10)  # tokens: 2-D or 3-D coordinates, with an optional class and confidence
_MAX_CELL_COUNT = 200


def detect_cell_format(cells: Array, column_name: str) -> str | None:
    """Return a description of the strings `cells` if they are boxes or run-length masks, and otherwise None."""
    distinct_cells = list(dict.fromkeys(cells.ravel().tolist()))[:_MAX_CELL_COUNT]
    token_lists = [re.findall(r"[^\s,;|]+", cell) for cell in distinct_cells]
    # A single token, such as `-1`, marks a row with no detection.
    token_lists = [tokens for tokens in token_lists if len(tokens) > 1]
    if not token_lists:
        return None
    rows = [cast_to_float(pl.Series(tokens)).to_numpy() for tokens in token_lists]
    if _are_run_lengths(rows, column_name):
        return "run-length masks"
    if _are_boxes(rows, token_lists, column_name):
        return "boxes"
    return None


def _are_run_lengths(rows: Sequence[Array], column_name: str) -> bool:
    """Return whether every row is (start, length) pairs that ascend without overlap, beyond chance."""
    for row in rows:
        if len(row) % 2 or not np.isfinite(row).all() or (row[1::2] < 1).any():
            return False
        if (np.diff(row[::2]) < row[1:-1:2]).any():
            return False
    gap_count = sum(len(row) // 2 - 1 for row in rows)
    has_repeats = any(len(row) > 2 and len(set(row)) < len(row) for row in rows)
    return gap_count >= 6 or has_repeats or bool(_MASK_NAME.search(column_name))


def _are_boxes(rows: Sequence[Array], token_lists: Sequence[Sequence[str]], column_name: str) -> bool:
    """Return whether every row is records of one size with a confidence, or with other evidence of coordinates."""
    lengths = {len(row) for row in rows}
    has_point = np.array(["." in token for tokens in token_lists for token in tokens])
    for size in _BOX_SIZES:
        if any(length % size for length in lengths):
            continue
        fields = np.concatenate(rows).reshape(-1, size).T
        if np.isfinite(fields).all(axis=1).sum() < 4:
            continue
        if _BOX_NAME.search(column_name) or (len(lengths) > 2 and len(rows) >= 10):
            return True
        for field, points in zip(fields, has_point.reshape(-1, size).T):
            is_float = has_fractions(field) or (points.all() and not has_point.all())
            if is_float and ((field >= 0) & (field <= 1)).all():
                return True
    return False
