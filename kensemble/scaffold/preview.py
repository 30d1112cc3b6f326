"""Scan a directory, read the leading rows of each table, and match rows between tables."""

import glob
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble.data.inputs import InputFiles
from kensemble.data.roles import has_fractions
from kensemble.exceptions import KensembleError
from kensemble.io.cells import cast_to_float, cast_to_text
from kensemble.io.column_names import is_key_name, is_repeat_name
from kensemble.io.numpy_files import NpzTable
from kensemble.io.table import ArrayTable, ReadRequest, Table
from kensemble.plugin.manager import PluginCatalog
from kensemble.registry.paths import sort_naturally
from kensemble.scaffold import names
from kensemble.scaffold.draft import Draft
from kensemble.scaffold.names import has_word, is_prediction_name

_MAX_ROW_COUNT = 200_000
_MAX_FILE_BYTES = 16 << 20
_MAX_TOTAL_BYTES = 64 << 20  # divided equally between the files
_MAX_EXTENDED_ROW_COUNT = 3_000_000
_MAX_EXTENDED_BYTES = 512 << 20
_EDGE_COLUMN_COUNT = 10
_SAMPLE_ROW_COUNT = 5_000
_MAX_ID_COLUMN_COUNT = 4
_MAX_TABLE_COUNT = 3_000
_MAX_DIRECTORY_ENTRY_COUNT = 500_000
_MAX_UNHINTED_TABLE_COUNT = 300  # in one directory; more are taken for per-row input files
_TOOL_DIRECTORIES = {"__pycache__", "__MACOSX", "node_modules", "site-packages", "wandb", "catboost_info"}


@dataclass(eq=False)
class TablePreview:
    """The leading rows of one file, or of a group of files that differ only in a fold number."""

    pattern: str  # the POSIX path from the scanned directory, with `FOLD_MARKER` for a group
    paths: list[str]
    table: Table  # of the first file
    frame: pl.DataFrame
    is_complete: bool  # whether `frame` has every row
    array_name: str = ""  # set for an array in an archive, whose `pattern` ends with this name
    _key_indexes: dict[tuple[str, ...], tuple[Array, Array]] = field(default_factory=dict, init=False)

    @property
    def display_path(self) -> str:
        return self.pattern.replace(names.FOLD_MARKER, "*")

    @property
    def is_array(self) -> bool:
        return isinstance(self.table, ArrayTable)

    @cached_property
    def sample(self) -> pl.DataFrame:
        """Evenly spaced rows of `frame`, which may be sorted by label or by fold."""
        return pl.DataFrame([column.rechunk().gather(self._sample_rows) for column in self.frame])

    @cached_property
    def _sample_rows(self) -> Array:
        return np.linspace(0, len(self.frame) - 1, min(len(self.frame), _SAMPLE_ROW_COUNT)).astype(np.int64)

    @cached_property
    def fractional_columns(self) -> set[str]:
        """The numeric columns that hold a value other than an integer."""
        numbers = {column.name: cast_to_float(column).to_numpy() for column in self.sample}
        return {name for name, values in numbers.items() if has_fractions(values) and not np.isinf(values).any()}

    def find_columns(self, words: set[str]) -> list[str]:
        """Return the non-fractional columns that are named with one of `words` and not like a prediction."""
        matches = [name for name in self.frame.columns if has_word(name, words) and not is_prediction_name(name)]
        return [name for name in matches if name not in self.fractional_columns]

    def has_columns(self, columns: Collection[str]) -> bool:
        """Return whether `columns` is non-empty and all are in the preview, in any letter case."""
        if not columns or self.is_array:
            return False
        return set(map(self.table.find_column, columns)) <= set(self.frame.columns)

    @cached_property
    def ids(self) -> tuple[str, ...]:
        """The columns that identify a row: the first, one that is named like an id, or the first few together."""
        if self.is_array or self.frame.width == 1:
            return ()
        repeats = list(filter(is_repeat_name, self.frame.columns))
        excluded = {*repeats, *self.find_columns(names.FOLD_WORDS)}
        columns = [name for name in self.frame.columns if name not in excluded]
        named = [name for name in columns if is_key_name(name) or has_word(name, names.ID_WORDS)]
        named = [name for name in named if name not in self.fractional_columns][:_MAX_ID_COLUMN_COUNT]
        leading: list[str] = []
        for name in columns[:-1][:_MAX_ID_COLUMN_COUNT]:
            is_value = has_word(name, names.LABEL_WORDS) or is_prediction_name(name)
            if name not in named and (is_value or name in self.fractional_columns):
                break
            leading.append(name)
        prefixes = [leading[: count + 1] for count in range(len(leading))]
        singles = [[name] for name in named]
        # `eeg_id, eeg_sub_id` take precedence over a later column that happens to be unique.
        candidates = prefixes + singles if named[:1] == columns[:1] else singles + prefixes
        for candidate in candidates:
            if len(self._get_key_index((*candidate, *repeats))[0]) == len(self.frame):
                return tuple(candidate)
        return tuple(named[:1])

    @cached_property
    def value_columns(self) -> list[str]:
        """The columns other than ids, fold numbers and repeat numbers."""
        excluded = {*self.ids, *self.find_columns(names.FOLD_WORDS)}
        return [name for name in self.frame.columns if name not in excluded and not is_repeat_name(name)]

    @cached_property
    def row_count(self) -> int | None:
        """The number of rows, counting a repeated id once; None if the file was not read to its end."""
        if isinstance(self.table, ArrayTable):
            return self.table.shape[0]
        if not self.is_complete:
            return None
        return len(self._get_key_index(self.ids)[0]) if self.ids else len(self.frame)

    def _hash_ids(self, frame: pl.DataFrame, ids: Sequence[str]) -> Array:
        columns = [cast_to_text(frame[self.table.find_column(name) or name]).str.strip_suffix(".0") for name in ids]
        return pl.DataFrame(columns).hash_rows().to_numpy()

    def _get_key_index(self, ids: tuple[str, ...]) -> tuple[Array, Array]:
        """Return the sorted distinct hashes of the `ids` columns, and the first row of each."""
        if ids not in self._key_indexes:
            self._key_indexes[ids] = np.unique(self._hash_ids(self.frame, ids), return_index=True)
        return self._key_indexes[ids]

    def find_shared_ids(self, other: "TablePreview") -> tuple[str, ...]:
        """Return the id columns to join on, or an empty tuple if rows can only be matched by position."""
        shared = [ids for ids in (self.ids, other.ids) if self.has_columns(ids) and other.has_columns(ids)]
        return max(shared, key=len, default=())

    def locate_sample(self, other: "TablePreview") -> pl.Series:
        """Return the row index in `other.frame` of each row of `sample`, or null where it is missing."""
        ids = self.find_shared_ids(other)
        rows = self._sample_rows
        is_present = rows < len(other.frame)
        if ids:
            keys = self._hash_ids(self.sample, ids)
            sorted_keys, first_rows = other._get_key_index(ids)
            positions = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
            rows = first_rows[positions]
            is_present = sorted_keys[positions] == keys
        return pl.Series(rows).scatter(np.flatnonzero(~is_present), None)

    def contains_rows(self, other: "TablePreview") -> bool:
        """Return whether this table has every row of `other`, as far as the previews can refute it."""
        if self.row_count is None:
            return True
        if not self.find_shared_ids(other):
            return self.row_count == other.row_count or (other.row_count is None and self.row_count > len(other.frame))
        return not other.locate_sample(self).has_nulls()

    def has_same_rows(self, other: "TablePreview") -> bool:
        """Return whether each table contains the rows of the other."""
        if self.row_count is not None and other.row_count is not None and self.row_count != other.row_count:
            return False
        return self.contains_rows(other) and other.contains_rows(self)

    def read_more_rows(self, columns: Collection[str] = ()) -> "TablePreview":
        """Return a longer preview of `columns`, the outer columns, and those named like ids, labels or folds."""
        if self.is_complete or len(self.paths) > 1:
            return self
        available = self.frame.columns
        selected = {*columns, *self.ids, *available[:_EDGE_COLUMN_COUNT], *available[-_EDGE_COLUMN_COUNT:]}
        selected.update(name for name in available if has_word(name, names.INPUT_WORDS | names.GROUP_WORDS))
        affordable_row_count = int(_MAX_EXTENDED_BYTES * len(self.frame) / _estimate_bytes(self.frame))
        row_limit = min(_MAX_EXTENDED_ROW_COUNT, affordable_row_count)
        try:
            frame, is_complete = _read_rows(self.table, [name for name in available if name in selected], row_limit)
        except KensembleError:  # `kensemble check` reports the invalid row, if the registry uses this file
            return self
        return replace(self, frame=frame.rechunk(), is_complete=is_complete)


Previews = Sequence[TablePreview]


def _estimate_bytes(frame: pl.DataFrame) -> float:
    return max(frame.estimated_size(), frame.height * frame.width)


def _read_rows(
    table: Table, columns: Sequence[str], row_limit: int, byte_limit: int = _MAX_EXTENDED_BYTES
) -> tuple[pl.DataFrame, bool]:
    """Return the rows up to the first batch that exceeds a limit, and whether they are the whole table."""
    batch_rows = max(50, min(50_000, byte_limit // (8 * len(columns))))
    request = ReadRequest(dict.fromkeys(columns, pl.String), batch_rows, skip_validation=True, lossy=True)
    frame = pl.DataFrame()
    for batch in table.iter_batches(request):
        if len(frame) >= row_limit or (_estimate_bytes(frame) >= byte_limit and not _ends_with_blanks(frame)):
            return frame, False
        scalars = [column for column in batch if not column.dtype.is_nested()]
        frame = pl.concat([frame, pl.DataFrame(scalars)], how="diagonal_relaxed")
    return frame, True


def _ends_with_blanks(frame: pl.DataFrame) -> bool:
    """Return whether a narrow table may still be in its first fold, which time-series CV leaves blank."""
    if frame.width > _EDGE_COLUMN_COUNT:
        return False
    return any(np.isnan(cast_to_float(column).to_numpy()).all() for column in frame.tail(100))


def scan_directory(directory: Path, catalog: PluginCatalog, draft: Draft) -> list[TablePreview]:
    """Return a preview of each table under `directory`, and record the unreadable files in `draft`."""
    suffixes = [suffix.lower() for loader in catalog.plugins["loader"].values() for suffix in loader.traits.suffixes]
    paths = _list_table_files(directory, tuple(suffixes), draft)
    byte_limit = min(_MAX_FILE_BYTES, _MAX_TOTAL_BYTES // max(len(paths), 1))
    input_files = InputFiles(catalog.find_loader)
    previews: list[TablePreview] = []
    for path in paths:
        relative_path = path.relative_to(directory).as_posix()
        try:
            previews += _create_previews(input_files.open(path), relative_path, byte_limit)
        except KensembleError as error:
            if path.suffix.lower() != ".txt":  # usually logs and notes
                draft.exclude(relative_path, f"unreadable ({str(error).partition(': ')[2] or error})")
    return [preview for preview in previews if not preview.frame.is_empty()]


def _create_previews(table: Table, path: str, byte_limit: int) -> Iterator[TablePreview]:
    """Yield a preview of `table` or, for an archive, of each array together with its ids."""
    for array_name in table.array_shapes if isinstance(table, NpzTable) else [""]:
        part = table.select_arrays([glob.escape(array_name)]) if array_name else table
        if isinstance(part, ArrayTable) and len(part.shape) > 1 and part.shape[0] < min(part.shape[1], 64):
            part = part.with_rows_first(part.shape[1])
        columns = part.columns
        if isinstance(part, NpzTable):
            columns = list(dict.fromkeys([columns[0], *part.fields_by_name[array_name]]))
        pattern = f"{path.rpartition('.')[0]}/{array_name}.npz" if array_name else path
        if columns:
            frame, is_complete = _read_rows(part, columns, _MAX_ROW_COUNT, byte_limit)
            yield TablePreview(pattern, [path], part, frame, is_complete, array_name)


def _list_table_files(root: Path, suffixes: tuple[str, ...], draft: Draft) -> list[Path]:
    paths: list[Path] = []
    entry_count = 0
    for directory, subdirectories, file_names in os.walk(root):
        visible = (name for name in subdirectories if name[0] != "." and name not in _TOOL_DIRECTORIES)
        subdirectories[:] = sort_naturally(visible)
        entry_count += len(file_names) + len(subdirectories)
        tables = [name for name in file_names if name.lower().endswith(suffixes) and name.isprintable()]
        tables = sort_naturally(name for name in tables if name[0] not in ".~")
        relative_path = Path(directory).relative_to(root).as_posix()
        is_hinted = any(has_word(name, names.OUTPUT_WORDS) for name in (relative_path, *tables[:50]))
        if len(tables) > _MAX_UNHINTED_TABLE_COUNT and not is_hinted:
            draft.exclude(relative_path, "too many files to be predictions")
            continue
        paths += filter(os.path.isfile, (Path(directory, name) for name in tables))
        if entry_count > _MAX_DIRECTORY_ENTRY_COUNT or len(paths) > _MAX_TABLE_COUNT:
            raise KensembleError(f"{root}: too many files to scan; name the directory that holds the predictions")
    return paths
