"""`ColumnSelection`, the id and prediction columns of one file, and the patterns that a registry names columns with."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from kensemble._utils.formatting import format_items
from kensemble.exceptions import KensembleError
from kensemble.io.table import Table

_DRAW_NUMBER = re.compile(r"(?<![a-z])(tta|draw|seed|fold)_?\d+", re.IGNORECASE)
_RANGE = re.compile(r"(\D*)(\d{1,6})\.\.\1?(\d{1,6})")


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that are read from one file of a source."""

    table: Table
    ids: tuple[str, ...]  # empty if the rows are matched by position
    columns: tuple[str, ...]  # the predictions of the first draw, then those of the second, and so on
    width: int  # the number of columns in one draw

    @property
    def draw_count(self) -> int:
        return len(self.columns) // self.width


def expand_column_patterns(table: Table, patterns: Sequence[str], reserved: Collection[str] = ()) -> list[str]:
    """Return the columns for names, globs and ranges such as `0..10`. Globs and ranges skip `reserved` columns."""
    columns = [column for pattern in patterns for column in _expand_pattern(table, pattern, reserved)]
    for column in columns:
        if column in reserved:
            raise KensembleError(f"{table.name}: column '{column}' holds ids, labels or folds, not predictions")
    if not columns or len(set(columns)) < len(columns):
        raise KensembleError(
            f"{table.name}: {format_items(patterns)} must name at least one column, and each only once"
        )
    return columns


def _expand_pattern(table: Table, pattern: str, reserved: Collection[str]) -> list[str]:
    name = table.find_column(pattern)
    if name is not None:
        return table.fields_by_name[name]
    range_match = _RANGE.fullmatch(pattern)
    if range_match:
        prefix, first, last = range_match.groups()
        names = [f"{prefix}{number:0{len(first)}}" for number in range(int(first), int(last) + 1)]
        return [table.require_column(name) for name in names if name not in reserved]
    candidates = [column for column in table.columns if column not in reserved]
    matches = [column for column in candidates if fnmatchcase(column, pattern)]
    matches = matches or [column for column in candidates if fnmatchcase(column.casefold(), pattern.casefold())]
    return matches or [table.require_column(pattern)]


def select_draws(table: Table, ids: tuple[str, ...], draws: Sequence[str], targets: Sequence[str]) -> ColumnSelection:
    """Assign each of the columns `draws` to the one of `targets` whose name it contains."""
    if len(targets) <= 1:
        return ColumnSelection(table, ids, tuple(draws), 1)
    # Without the draw's number, the class `0` or `a` is not found in `tta0`.
    target_by_column = {
        column: _find_target(_DRAW_NUMBER.sub("", column), targets) or _find_target(column, targets) for column in draws
    }
    columns_per_target = [[column for column in draws if target_by_column[column] == target] for target in targets]
    if None in target_by_column.values() or len(set(map(len, columns_per_target))) > 1:
        raise KensembleError(
            f"{table.name}: each of {format_items(targets)} needs the same number of draws, with its name in theirs; "
            f"the draws are {format_items(draws, 6)}"
        )
    columns = tuple(column for draw in zip(*columns_per_target) for column in draw)
    return ColumnSelection(table, ids, columns, len(targets))


def _find_target(column: str, targets: Sequence[str]) -> str | None:
    """Return the longest of `targets` in `column`, so that a draw of `Class_10` is not assigned to `Class_1`."""
    return max((target for target in targets if target in column), key=len, default=None)
