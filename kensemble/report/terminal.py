"""Building blocks of terminal reports. User text is never parsed as markup, and numbers are never truncated."""

import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MIN_TEXT_WIDTH = 14
_COLUMN_GAP = 2
_PIPE_WIDTH = 160
_COLLAPSED_SOURCE_COUNT = 15
MAX_LISTED_SOURCES = 30  # longer lists are collapsed, unless `--all` is given

Cell = str | Text
Renderables = Iterator[Any]


def create_console(file: IO[str] | None = None) -> Console:
    console = Console(file=file or sys.stdout, markup=False, emoji=False, highlight=False)
    if not console.is_terminal and console.width == 80 and "COLUMNS" not in os.environ:
        console.width = _PIPE_WIDTH
    return console


def escape_control_characters(text: str) -> str:
    """Replace control characters by escape sequences, so that a name cannot send commands to the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def make_text(value: object, style: str = "") -> Text:
    return Text(escape_control_characters(str(value)), style)


def format_number(value: float | None, format_spec: str = ".4g") -> str:
    """Format `value`, or return a dash if it is None or not finite."""
    if value is None or not math.isfinite(value):
        return "-"
    return format(value, format_spec)


def format_score(value: float | None, sign: str = "") -> str:
    """Format a score with enough digits to distinguish blends; `sign` is "+" to always show the sign."""
    return format_number(value, sign + choose_score_format([value]))


def choose_score_format(values: Iterable[float | None]) -> str:
    """Return one format specification for a column of scores, from its largest magnitude."""
    largest = max((abs(value) for value in values if value is not None and math.isfinite(value)), default=0)
    if largest == 0 or 1e-3 <= largest < 1e3:
        return ".5f"
    if 1e-6 <= largest < 1e-3:
        return ".8f"
    if 1e3 <= largest < 1e9:
        return ".2f"
    return ".4e"


def format_byte_count(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 999.5:  # a larger value would be rounded to 1e+03
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def format_segment_name(side: str, segment: str | None = None) -> str:
    from kensemble.registry.resolved import DEFAULT_SEGMENT  # imported on use: `runs` starts without numpy

    side_name = "OOF" if side == "oof" else "Test"
    return side_name if segment in (None, DEFAULT_SEGMENT) else f"{side_name}, segment {segment}"


def render_heading(title: str, detail: str = "") -> Text:
    return Text.assemble(make_text(title, "bold cyan"), make_text(f"  {detail}" if detail else ""))


def render_output_line(path: str, suffix: str = "") -> Text:
    return Text.assemble(("Wrote ", "green"), make_text(path, "bold"), make_text(suffix))


def render_notes(lines: Iterable[str]) -> Renderables:
    for line in lines:
        yield Text.assemble(("note: ", "yellow"), make_text(line))


@dataclass(frozen=True)
class Collapsible:
    """Part of a report that has a short form for the screen, and a full form for `--all` and HTML pages."""

    expanded: Sequence[Any]
    collapsed: Sequence[Any]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from self.collapsed


def flatten_report(renderables: Iterable[Any], show_all: bool) -> Renderables:
    """Replace each `Collapsible` by its expanded form if `show_all`, and otherwise by its collapsed form."""
    for renderable in renderables:
        if isinstance(renderable, Collapsible):
            yield from flatten_report(renderable.expanded if show_all else renderable.collapsed, show_all)
        else:
            yield renderable


@dataclass
class ReportTable:
    """A table with names in the first column, and numbers in all others except `text_columns`, which wrap.

    Columns that exceed the terminal's width continue in further tables. If even two do not fit, rows become lists.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    text_columns: Sequence[str] = ()

    def collapse(self, row_count: int, summary: str) -> Collapsible:
        """Return a form that shows only the first `row_count` rows, then `summary` of the others."""
        summary_line = make_text(f"... {summary}; --all lists them", "dim")
        return Collapsible([self], [replace(self, rows=self.rows[:row_count]), summary_line])

    def is_text_column(self, index: int) -> bool:
        return index == 0 or self.header[index] in self.text_columns

    def find_populated_columns(self) -> list[int]:
        """Return the indices, after the first, of the columns that hold at least one value."""
        return [
            index
            for index in range(1, len(self.header))
            if not self.rows or any(str(row[index]) not in ("", "-") for row in self.rows)
        ]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = [[cell if isinstance(cell, Text) else make_text(cell) for cell in row] for row in self.rows]
        header = [make_text(title) for title in self.header]
        widths = [max(cell_len(cell.plain) for cell in column) for column in zip(header, *rows)]
        min_widths = [
            min(width, _MIN_TEXT_WIDTH) if self.is_text_column(index) else width for index, width in enumerate(widths)
        ]
        value_columns = self.find_populated_columns()
        available_width = options.max_width - _COLUMN_GAP  # rich 13 counts edge padding, and would narrow the numbers

        def measure_columns(indices: Sequence[int]) -> int:
            return sum(min_widths[index] for index in indices) + _COLUMN_GAP * (len(indices) - 1)

        if any(measure_columns([0, index]) > available_width for index in value_columns):
            for row in rows:
                yield row[0]
                for index in value_columns:
                    yield Text.assemble("  ", header[index], " ", row[index])
            return

        pages = [[0]]
        for index in value_columns:
            if measure_columns([*pages[-1], index]) > available_width:
                pages.append([0])
            pages[-1].append(index)
        for page in pages:
            table = Table(box=None, pad_edge=False, header_style="bold dim")
            spare_width = max(available_width - measure_columns(page), 0)
            for index in page:
                extra_width = min(spare_width, widths[index] - min_widths[index])
                spare_width -= extra_width
                table.add_column(
                    header[index],
                    justify="left" if self.is_text_column(index) else "right",
                    overflow="fold",
                    width=min_widths[index] + extra_width,
                )
            for row in rows:
                table.add_row(*(row[index] for index in page))
            yield table


def collapse_by_weight(table: ReportTable, weights: Sequence[float | None]) -> ReportTable | Collapsible:
    """Collapse a long table of sources, whose rows are sorted by descending magnitude of `weights`."""
    if len(weights) <= MAX_LISTED_SOURCES:
        return table
    visible_count = sum(weight != 0 for weight in weights[:_COLLAPSED_SOURCE_COUNT])
    hidden_weights = weights[visible_count:]
    summary = f"{len(hidden_weights):,} more sources"
    if None not in hidden_weights:
        summary += f" with total weight {sum(filter(None, hidden_weights)):.4f}"
    if 0 in hidden_weights:
        summary += f" ({hidden_weights.count(0):,} with weight 0)"
    return table.collapse(visible_count, summary)
