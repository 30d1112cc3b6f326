"""Read `.npy` and `.npz` files. Nothing is unpickled."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble.exceptions import KensembleError
from kensemble.io.compression import check_expansion, check_zip_member, translate_read_errors
from kensemble.io.table import ID_NAME_PATTERN, ArrayTable, ReadRequest, Table

_ID_ARRAY_PATTERN = re.compile(r"(?i)(^|[\W_])(ids|idx|index)$")


class _ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran_order: bool


def open_npy(name: str, path: Path) -> Table:
    """Return the array in a `.npy` file, memory-mapped."""
    try:
        with path.open("rb") as file:
            header = _read_header(file)
            offset = file.tell()
    except (ValueError, OSError, EOFError) as error:
        raise KensembleError(f"{name}: cannot be read ({error}); save a numeric array with np.save") from None
    _check_not_pickled(name, header)

    def load() -> Array:
        with translate_read_errors(name, ValueError):
            order: Any = "F" if header.is_fortran_order else "C"
            return np.asarray(np.memmap(str(path), header.dtype, "r", offset, header.shape, order))

    return ArrayTable(name, load, path, is_mapped=True)


def open_npz(name: str, path: Path) -> Table:
    """Return the arrays in a `.npz` file. Scalars, such as a score, are ignored."""
    headers = {}
    with translate_read_errors(name, ValueError), zipfile.ZipFile(path) as archive:
        check_expansion(name, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            check_zip_member(name, member)
            with archive.open(member) as file:
                header = _read_header(file)
            if header.shape and all(header.shape):
                headers[member.filename.removesuffix(".npy")] = header
    if not headers:
        raise KensembleError(f"{name}: holds no array with rows")
    return _create_npz_table(name, path, headers)


class NpzTable(Table):
    """Several named arrays. A 1-D array is a column, and a 2-D array is a list column."""

    def __init__(self, name: str, path: Path, headers: Mapping[str, _ArrayHeader]) -> None:
        self._path = path
        self._headers = headers
        self.array_shapes = {array_name: header.shape for array_name, header in headers.items()}
        named_ids = [array_name for array_name in headers if self._is_named_like_ids(array_name)]
        self._id_names = named_ids or [array_name for array_name in headers if self._may_hold_ids(array_name)]
        value_names = [array_name for array_name in headers if array_name not in self._id_names]
        # A longer second axis is usually the rows of a (draws, rows) array, which only `ArrayTable` can transpose.
        list_widths = {
            array_name: shape[1]
            for array_name, shape in self.array_shapes.items()
            if len(shape) == 2 and shape[1] <= max(shape[0], 1000)
        }
        super().__init__(name, [*self._id_names, *value_names], path, list_widths)
        self.is_positional = not self._id_names
        self.index = tuple(named_ids) if len(named_ids) == 1 else ()
        self._selections: dict[tuple[str, ...], Table] = {}

    def _is_named_like_ids(self, array_name: str) -> bool:
        has_id_name = ID_NAME_PATTERN.search(array_name) or _ID_ARRAY_PATTERN.search(array_name)
        return bool(has_id_name) and len(self.array_shapes[array_name]) == 1

    def _may_hold_ids(self, array_name: str) -> bool:
        """Return whether the array holds distinct integers or strings, or objects, which cannot be inspected."""
        header = self._headers[array_name]
        if len(header.shape) > 1 or header.dtype.kind not in "iuUSO":
            return False
        if header.dtype.hasobject:
            return True
        values = _load_member(self._path.name, self._path, array_name, header)
        return len(np.unique(values)) == len(values)

    def select_arrays(self, patterns: Sequence[str]) -> Table:
        """Return the arrays that `patterns` match, and the others of their length if those include ids."""
        key = tuple(patterns)
        if key not in self._selections:  # tables are compared by identity
            self._selections[key] = self._create_selection(patterns)
        return self._selections[key]

    def _create_selection(self, patterns: Sequence[str]) -> Table:
        selected = [
            self._get_stored_name(field)
            for title, fields in self.fields_by_name.items()
            for field in fields
            if any(fnmatchcase(title.casefold(), pattern.casefold()) for pattern in patterns)
        ]
        if not selected:
            if not patterns and self.is_positional:
                raise self._create_selection_error()
            return self
        row_count = self.array_shapes[selected[0]][0]
        headers = {name: header for name, header in self._headers.items() if header.shape[0] == row_count}
        table = _create_npz_table(self.name, self._path, headers)
        if not table.is_positional:
            return table
        return _create_npz_table(self.name, self._path, {name: self._headers[name] for name in selected})

    def iter_batches(self, request: ReadRequest) -> Iterator[pl.DataFrame]:
        names = list(dict.fromkeys(map(self._get_stored_name, request.types)))
        if len({self.array_shapes[name][0] for name in names}) > 1:
            raise self._create_selection_error()
        columns = {name: self._load_column(name) for name in names}
        yield from self._select_fields(columns, request.types).slice(request.skip_rows).iter_slices(request.batch_rows)

    def _load_column(self, array_name: str) -> pl.Series:
        values = _load_member(self.name, self._path, array_name, self._headers[array_name])
        if values.ndim > 1 and self.fields_by_name[array_name][0] not in self.list_elements:
            raise KensembleError(
                f"{self.name}: array '{array_name}' is shaped {values.shape}; beside other arrays it must be "
                "(rows,) or (rows, columns). Save it in a file of its own"
            )
        if values.dtype.kind == "f":
            values = values.astype(np.float64, copy=False)
        return pl.Series(array_name, values.astype(values.dtype.newbyteorder("="), copy=False))

    def _create_selection_error(self) -> KensembleError:
        arrays = ", ".join(f"'{name}' {shape}" for name, shape in list(self.array_shapes.items())[:10])
        return KensembleError(f"{self.name}: holds several arrays: {arrays}. Name the predictions with columns")


def _create_npz_table(name: str, path: Path, headers: Mapping[str, _ArrayHeader]) -> Table:
    if len(headers) > 1:
        return NpzTable(name, path, headers)
    [(array_name, header)] = headers.items()
    return ArrayTable(name, partial(_load_member, name, path, array_name, header), path, array_name)


def _read_header(file: IO[bytes]) -> _ArrayHeader:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
    return _ArrayHeader(shape, dtype, is_fortran_order)


def _load_member(name: str, path: Path, array_name: str, header: _ArrayHeader) -> Array:
    _check_not_pickled(f"{name}: array '{array_name}'", header)
    with translate_read_errors(name, ValueError, MemoryError), np.load(path, allow_pickle=False) as archive:
        values = archive[array_name]
        return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values


def _check_not_pickled(location: str, header: _ArrayHeader) -> None:
    if header.dtype.hasobject:
        raise KensembleError(
            f"{location}: holds pickled Python objects, which are never loaded because that can run code. If you "
            "trust the file, np.load it with allow_pickle=True and save a numeric array: .astype(float), or "
            ".astype(str) for ids"
        )
