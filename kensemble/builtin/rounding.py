"""Convert predictions to integers or to a discrete set of levels."""

from collections.abc import Sequence

import numpy as np

from kensemble._utils.arrays import Array


def can_cast_to_int(values: Array) -> bool:
    """Return whether all values are within the range of int64."""
    return bool(values.min(initial=0) > -(2.0**63) and values.max(initial=0) < 2.0**63)


def cast_integral_to_int(values: Array) -> Array:
    """Return `values` as int64 if all are integral, and otherwise unchanged."""
    if can_cast_to_int(values) and np.all(values == np.floor(values)):
        return values.astype(np.int64)
    return values


def snap_to_levels(levels: Array, values: Array) -> Array:
    """Return the nearest of the ascending `levels` for each value; on a tie, the higher."""
    return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, values, "right")]


def get_class_grades(columns: Sequence[str], count: int) -> Array:
    """Return the grade of each of `count` class columns: its name if all names are numbers, and otherwise its index."""
    try:
        return np.array(columns or range(count), float)
    except ValueError:
        return np.arange(count, dtype=float)
