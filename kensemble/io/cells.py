"""Convert columns of any type to the numbers or the text that they represent."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.labels import INTEGRAL_FLOAT_PATTERN
from kensemble.exceptions import KensembleError
from kensemble.io.table import MATRIX_COLUMN

MISSING_VALUE_TOKENS = ["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"]
SPREADSHEET_ERRORS = ["#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"]
MIDNIGHT_SUFFIX = " 00:00:00"
DECIMAL_COMMA_PATTERN = r"^[-+]?\d*,\d+([eE][-+]?\d+)?$"
AMBIGUOUS_COMMA_PATTERN = r"^[-+]?[1-9]\d{0,2},\d{3}$"  # the comma may be a thousands separator
_DATETIME_FORMAT = "%F %T%.f"
_ASCII_EQUIVALENTS = {"\xa0": " "} | {chr(0xFF10 + digit): str(digit) for digit in range(10)}


def cast_to_text(column: pl.Series) -> pl.Series:
    """Return `column` as text, formatted as pandas writes it."""
    if column.dtype == pl.String:
        return column
    if column.dtype == pl.Boolean:
        return column.cast(pl.String).str.to_titlecase()
    if column.dtype == pl.Datetime:
        return column.dt.to_string(_DATETIME_FORMAT).str.strip_suffix(MIDNIGHT_SUFFIX)
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Duration):
        raise KensembleError(f"column '{column.name}' holds {column.dtype} values; save one plain value to a cell")
    return column.cast(pl.String)


def cast_to_ids(column: pl.Series, example_id: str | None = None) -> pl.Series:
    """Return `column` as text. A datetime keeps its time and UTC offset unless `example_id` lacks them."""
    if not isinstance(column.dtype, pl.Datetime) or (example_id and ":" not in example_id):
        return cast_to_text(column)
    if column.dtype.time_zone and (not example_id or example_id.count(":") > 2):
        return column.dt.to_string(_DATETIME_FORMAT + "%:z")
    return column.dt.to_string(_DATETIME_FORMAT)


def cast_to_group_names(column: pl.Series) -> pl.Series:
    """Return `column` as text, normalizing `7.0`, combining accents, no-break spaces and full-width digits."""
    text = cast_to_text(column)
    if text.str.len_bytes().sum() > text.str.len_chars().sum():
        text = text.str.normalize("NFC").str.replace_many(_ASCII_EQUIVALENTS)
    if text.str.contains(".0", literal=True).any():
        text = text.str.replace(f"^{INTEGRAL_FLOAT_PATTERN.pattern}$", "$1")
    return text


def cast_to_float(column: pl.Series) -> pl.Series:
    """Return `column` as Float64: null or NaN for a missing value, and infinity for text that is not a number."""
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64)
    text = cast_to_text(column)
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() == text.null_count():
        return numbers
    text = text.str.strip_chars().str.to_lowercase().str.replace("−", "-", literal=True)
    has_decimal_comma = text.str.contains(DECIMAL_COMMA_PATTERN) & ~text.str.contains(AMBIGUOUS_COMMA_PATTERN)
    if has_decimal_comma.any() and not text.str.contains(".", literal=True).any():
        text = text.str.replace(",", ".", literal=True)
    text = text.replace({"true": "1", "false": "0"} | dict.fromkeys(MISSING_VALUE_TOKENS, "nan"))
    return text.fill_null("nan").cast(pl.Float64, strict=False).fill_null(np.inf)


def cast_to_int(column: pl.Series) -> pl.Series:
    """Return `column` as Int64, with null for a cell that is not in canonical form, such as `007` or `7.0`."""
    if column.dtype.is_integer():
        return column.cast(pl.Int64, strict=False)
    text = cast_to_text(column)
    integers = text.cast(pl.Int64, strict=False)
    if len(text) > 1 and not integers.has_nulls():
        # Any other form is longer, so counting digits avoids formatting the integers.
        values = integers.to_numpy()
        if values.min() >= 0 and _count_digits(values) == text.str.len_bytes().to_numpy().sum():
            return integers
    return integers.set((integers.cast(pl.String) != text).fill_null(False), None)


def _count_digits(values: Array) -> int:
    powers_of_ten = (10**exponent for exponent in range(1, len(str(values.max()))))
    return len(values) + sum(int(np.count_nonzero(values >= power)) for power in powers_of_ten)


def is_non_numeric(column: pl.Series) -> bool:
    """Return whether no cell is a finite number."""
    return column.dtype.is_nested() or not cast_to_float(column).is_finite().any()


def convert_to_matrix(frame: pl.DataFrame, text: bool = False) -> Array:
    """Return (rows, columns) of float64 with NaN for blank cells or, if `text`, of strings."""
    if frame.width == 1 and frame.columns == [MATRIX_COLUMN]:
        return frame.to_series().to_numpy()
    if text:
        return pl.DataFrame([cast_to_text(column).fill_null("") for column in frame]).to_numpy(order="c")
    if any(dtype != pl.Float64 for dtype in frame.dtypes):
        frame = pl.DataFrame([cast_to_float(column) for column in frame])
    return frame.to_series().to_numpy()[:, None] if frame.width == 1 else frame.to_numpy(order="c")


def convert_to_matrix_chunks(frame: pl.DataFrame, text: bool = False) -> Iterator[Array]:
    """Return the rows of `convert_to_matrix` in polars' own chunks, where that avoids a copy."""
    if text or frame.width > 1 or frame.dtypes != [pl.Float64]:
        return iter([convert_to_matrix(frame, text)])
    return (chunk.to_numpy()[:, None] for chunk in frame.to_series().get_chunks() if len(chunk))
