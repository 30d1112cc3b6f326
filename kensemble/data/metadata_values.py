"""Convert a metadata column's cells to the array that plugins receive."""

from typing import Literal

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble.data.metadata import factorize_values
from kensemble.io.cells import cast_to_float, cast_to_text

MetadataType = Literal["number", "text"]

_MAX_EXACT_INTEGER = 2**53  # in a float64
_INFINITY_PATTERN = r"(?i)^\s*[-+]?inf(inity)?\s*$"


def find_words(cells: pl.Series) -> pl.Series:
    """Return the indices of the `cells` that are neither numbers nor missing values."""
    if cells.dtype.is_numeric():
        return pl.Series(dtype=pl.UInt32)
    return (cast_to_float(cells).is_infinite() & ~cast_to_text(cells).str.contains(_INFINITY_PATTERN)).arg_true()


def infer_metadata_type(cells: pl.Series) -> MetadataType:
    """Return "number" if float64 can hold all `cells`; long integer ids would collide, so they are text."""
    if len(find_words(cells)):
        return "text"
    large_cells = cells.filter(cast_to_float(cells).fill_nan(0).abs() >= _MAX_EXACT_INTEGER)
    return "text" if cast_to_text(large_cells).str.contains(r"^-?\d+$").any() else "number"


def convert_metadata(cells: pl.Series, metadata_type: MetadataType) -> Array:
    """Return `cells` as float64 with NaN for a missing value, or as objects with None."""
    if metadata_type == "number":
        return cast_to_float(cells).to_numpy()
    codes, values = factorize_values(cast_to_text_or_null(cells))
    return np.array([*values, None], object)[codes]  # equal cells share one string


def cast_to_text_or_null(cells: pl.Series) -> pl.Series:
    """Return `cells` as text without surrounding spaces, and with null for a blank cell or a float NaN."""
    if cells.dtype.is_float():
        cells = cells.fill_nan(None)
    return cast_to_text(cells).str.strip_chars().replace("", None)
