"""The cells that a sample's column allows. `check FILE` and the last check of a build share these rules."""

from collections.abc import Sequence
from enum import Enum, auto

import polars as pl

from kensemble._utils.labels import BOOLEAN_LABELS
from kensemble.io.cells import cast_to_text
from kensemble.io.csv_table import CsvTable
from kensemble.io.table import Table


class CellType(Enum):
    """What the leading cells of a sample's column hold."""

    NUMBER = auto()
    INTEGER = auto()  # often a placeholder for any number
    BINARY = auto()  # both 0 and 1, and nothing else
    BOOLEAN = auto()
    LABEL = auto()
    LIST = auto()  # may be empty, as a run-length mask is

    @property
    def is_numeric(self) -> bool:
        return self in (CellType.NUMBER, CellType.INTEGER, CellType.BINARY)


def infer_cell_types(sample: Table, columns: Sequence[str]) -> dict[str, CellType]:
    """Return the type of each of `columns`, inferred from the sample's leading rows."""
    text_columns = [cast_to_text(cells) for cells in sample.head(columns)] if columns else []
    if isinstance(sample, CsvTable) and sample.header.has_decimal_comma:
        text_columns = [cells.str.replace(",", ".", literal=True) for cells in text_columns]
    return {cells.name: _infer_cell_type(cells) for cells in text_columns}


def _infer_cell_type(cells: pl.Series) -> CellType:
    filled = cells.drop_nulls()
    numbers = filled.cast(pl.Float64, strict=False)
    if len(filled) and not numbers.has_nulls():
        if filled.cast(pl.Int64, strict=False).has_nulls():
            return CellType.NUMBER
        return CellType.BINARY if (numbers.min(), numbers.max()) == (0, 1) else CellType.INTEGER
    if len(filled) and filled.str.to_lowercase().is_in([*BOOLEAN_LABELS]).all():
        return CellType.BOOLEAN
    if cells.has_nulls() or filled.str.contains(" ", literal=True).any():
        return CellType.LIST
    return CellType.LABEL


def format_cells(column: pl.Series) -> pl.Series:
    """Return the cells as text without surrounding spaces; a null becomes the empty string."""
    return cast_to_text(column).fill_null("").str.strip_chars(" \t")


def mark_fractions(column: pl.Series) -> pl.Series:
    """Return a mask of the cells that are numbers but not integers."""
    numbers = (column if column.dtype.is_numeric() else format_cells(column)).cast(pl.Float64, strict=False)
    return (numbers.is_finite() & (numbers != numbers.floor())).fill_null(False)


def find_invalid_cells(column: pl.Series, cell_type: CellType) -> dict[str, pl.Series]:
    """Return the row indices of the cells that `cell_type` does not allow, by the description of the violation."""
    if cell_type is CellType.LIST:
        return {}
    if cell_type.is_numeric and not column.dtype.is_nested():
        numbers = column.cast(pl.Float64, strict=False)
        if not numbers.has_nulls() and numbers.is_finite().all():
            return {}
    text = format_cells(column)
    masks = {"empty": text == ""}
    if cell_type.is_numeric:
        numbers = text.cast(pl.Float64, strict=False)
        masks["NaN or infinite"] = ~numbers.is_finite().fill_null(True)
        masks["not a number, as the sample's are"] = numbers.is_null() & (text != "")
    elif cell_type is CellType.BOOLEAN:
        masks["not True or False, as the sample's are"] = ~text.str.to_lowercase().is_in([*BOOLEAN_LABELS, ""])
    else:
        # A label such as `4.5` is valid among `4.5+` and `none`; a float column's value is not.
        is_long = text.str.len_bytes() > 4
        masks["a fraction, where the sample has text labels"] = mark_fractions(column) & (
            is_long | column.dtype.is_float()
        )
    return {violation: mask.arg_true() for violation, mask in masks.items() if mask.any()}
