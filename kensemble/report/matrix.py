"""Render two symmetric matrices as the triangles of one coloured grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from kensemble._utils.arrays import Array
from kensemble.report.terminal import escape_control_characters, make_text

_COLOURS = (33, 75, 117, 153, 195, 230, 223, 216, 209, 203)  # blue to red, in the 256-colour palette
_MAX_NAME_WIDTH = 24
_NUMBER_WIDTH = 6


def merge_triangles(matrices: Mapping[str, Array], order: Sequence[int]) -> tuple[Array, str]:
    """Return the first matrix below the diagonal and the last above it, permuted by `order`, with a caption."""
    names = list(matrices)
    indices = np.ix_(order, order)
    values = np.where(np.tri(len(order), dtype=bool), matrices[names[0]][indices], matrices[names[-1]][indices])
    np.fill_diagonal(values, np.nan)
    if len(names) == 1:
        return values, names[0].capitalize()
    return values, f"{names[0].capitalize()} below the diagonal, {names[-1].capitalize()} above"


def compute_colour_thresholds(values: Array) -> Array:
    """Return the lower bound of each colour. Quantiles prevent one outlying source from compressing the scale."""
    finite_values = values[np.isfinite(values)]
    levels = np.arange(len(_COLOURS)) / len(_COLOURS)
    return np.quantile(finite_values, levels) if finite_values.size else levels


def format_correlation(value: float) -> str:
    return f"{value:.3f}".replace("0.", ".")


@dataclass(frozen=True)
class CorrelationMatrix:
    """Shows values where they fit, and otherwise each value's decile as one digit, which is legible without colour."""

    title: str
    names: Sequence[str]
    matrices: Mapping[str, Array]
    order: Sequence[int]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        values, caption = merge_triangles(self.matrices, self.order)
        thresholds = compute_colour_thresholds(values)
        deciles = np.searchsorted(thresholds, values, "right") - 1
        source_count = len(values)
        name_width = min(_MAX_NAME_WIDTH, max(options.max_width // 4, 5))
        labels = _format_row_labels([self.names[index] for index in self.order], name_width)
        label_width = cell_len(labels[0])
        available_width = max(options.max_width - label_width, 5)
        cell_width = next((width for width in (_NUMBER_WIDTH, 3, 2) if width * source_count <= available_width), 1)
        columns_per_panel = source_count if cell_width * source_count <= available_width else available_width // 5 * 5

        yield Text.assemble(make_text(self.title, "bold"), (f"  {caption}", "dim"))
        for start in range(0, source_count, columns_per_panel):
            columns = range(start, min(start + columns_per_panel, source_count))
            yield Text(" " * label_width + _format_column_numbers(columns, cell_width), "bold dim")
            for row, label in enumerate(labels):
                cells = [_format_cell(values[row, column], deciles[row, column], cell_width) for column in columns]
                yield Text.assemble(label, *cells)
        if cell_width < _NUMBER_WIDTH:
            yield make_text("Each digit is a decile of the pairs, starting at:", "dim")
            yield Text(" ").join(
                Text.assemble(_format_cell(threshold, decile, 1), f"={format_correlation(threshold)}")
                for decile, threshold in enumerate(thresholds)
            )
        yield Text()


def _format_cell(value: float, decile: int, width: int) -> tuple[str, str]:
    """Return the cell's text and style."""
    if not np.isfinite(value):
        return "-".center(width), "dim"
    style = f"color(16) on color({_COLOURS[decile]})"
    if width < _NUMBER_WIDTH:
        return str(decile).center(width), style
    text = format_correlation(value)
    return (f"{text} " if len(text) < width else text).rjust(width), style


def _format_column_numbers(columns: range, cell_width: int) -> str:
    """Number every column, or every fifth where the cells are too narrow."""
    if cell_width > 2:
        return "".join(str(column + 1).center(cell_width) for column in columns)
    return "".join(str(column + 1).ljust(5 * cell_width) for column in columns[::5]).rstrip()


def _format_row_labels(names: Sequence[str], max_width: int) -> list[str]:
    """Truncate, pad and number the names; the numbers keep truncated names distinct."""
    half_width = (max_width - 2) // 2
    labels = [escape_control_characters(name).replace("\n", " ") for name in names]
    labels = [label if len(label) <= max_width else f"{label[:half_width]}..{label[-half_width:]}" for label in labels]
    label_width = max(map(cell_len, labels))
    digit_count = len(str(len(names)))
    return [f"{set_cell_size(label, label_width)} {number:>{digit_count}} " for number, label in enumerate(labels, 1)]
