"""The files that a command reads: each is opened once, and must not change until the command ends."""

import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_path
from kensemble._utils.threads import map_in_threads
from kensemble.exceptions import KensembleError
from kensemble.io.dataframe import convert_to_table
from kensemble.io.table import Table, TableInput
from kensemble.plugin.step import BUILTIN_PROVIDER, Step, call_plugin

_MAX_FULLY_HASHED_BYTES = 64 << 20
_EDGE_BYTES = 1 << 16
_FINE_CLOCK_TICK_NS = 2 * 10**7
_COARSE_CLOCK_TICK_NS = 2 * 10**9  # FAT


class _FileStatus(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int


@dataclass
class _InputFile:
    status: _FileStatus
    opened_ns: int
    loader: Step
    table: Table
    edge_digest: str | None
    value_digests: dict[str, str] = field(default_factory=dict)  # for each selection of rows and columns

    def is_cacheable(self) -> bool:
        """Return whether `status` identifies the content. A plugin's loader may depend on anything else."""
        # A second write within one tick of the file system's clock would leave the times unchanged.
        tick_ns = _COARSE_CLOCK_TICK_NS if self.status.ctime_ns % 10**7 == 0 else _FINE_CLOCK_TICK_NS
        is_settled = abs(self.opened_ns - self.status.ctime_ns) >= tick_ns
        return is_settled and self.loader.plugin.provider == BUILTIN_PROVIDER


class InputFiles:
    """The opened inputs of one command, with their cache keys and digests."""

    def __init__(self, find_loader: Callable[[Path], Step]) -> None:
        self._find_loader = find_loader
        self._files: dict[Path, _InputFile] = {}

    def open(self, origin: TableInput) -> Table:
        """Return the table of `origin`, loading it on first use."""
        if isinstance(origin, Table):
            return origin
        if origin not in self._files:
            opened_ns = time.time_ns()
            status = _read_status(origin)
            loader = self._find_loader(origin)
            table = load_table(loader, origin)
            self._files[origin] = _InputFile(status, opened_ns, loader, table, _compute_edge_digest(origin))
        return self._files[origin].table

    def get_cache_key(self, tables: Iterable[Table], min_bytes: int) -> list[Any] | None:
        """Return what identifies the files of `tables`, or None if nothing does or they total under `min_bytes`."""
        files = []
        for table in tables:
            file = self._get_file(table)
            if file is None or not file.is_cacheable():
                return None
            files.append(file)
        if sum(file.status.size for file in files) < min_bytes:
            return None
        return [(file.status, file.loader.name, file.edge_digest) for file in files]

    def hash_blocks(self, tables: Sequence[Table], selection: str, blocks: Iterable[Array]) -> Iterator[Array]:
        """Yield `blocks`, the `selection` of `tables`. For one large file, their digest replaces a second read."""
        file = self._get_file(tables[0])
        if file is None or len(tables) > 1 or file.status.size <= _MAX_FULLY_HASHED_BYTES:
            yield from blocks
            return
        digest = xxhash.xxh3_128()
        for block in blocks:
            digest.update(np.ascontiguousarray(block).data)
            file.value_digests[selection] = digest.hexdigest()
            yield block

    def compute_digests(self) -> dict[Path, str]:
        """Return the digest of each file's bytes or, for a large source, of the values that were read from it."""

        def compute_digest(path: Path) -> str:
            value_digests = self._files[path].value_digests
            if not value_digests:
                return compute_file_digest(path)
            return "values:" + xxhash.xxh3_128_hexdigest(repr(sorted(value_digests.items())).encode())

        return dict(zip(self._files, map_in_threads(compute_digest, self._files)))

    def verify_unchanged(self) -> None:
        """Raise if a file has changed since it was opened."""
        for path, file in list(self._files.items()):  # another thread may be opening one
            if not path.is_file() or _has_changed(path, file):
                raise KensembleError(f"{format_path(path)} changed while it was being read; run again")

    def _get_file(self, table: Table) -> _InputFile | None:
        return self._files.get(table.path) if table.path else None


def load_table(loader: Step, path: Path) -> Table:
    """Return the result of `loader` as a table. An exception in a loader that yields batches names that loader."""
    name = format_path(path)

    def iter_batches(batches: Iterator[Any]) -> Iterator[Any]:
        while (batch := call_plugin(f"the loader of {name}", next, batches, None)) is not None:
            yield batch

    def load() -> Any:
        data = loader(path)
        return iter_batches(data) if isinstance(data, Iterator) else data

    return convert_to_table(name, load, path)


def compute_file_digest(path: Path) -> str:
    """Return the XXH3 digest of a file's bytes."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while data := file.read(1 << 20):
            digest.update(data)
    return digest.hexdigest()


def _read_status(path: Path) -> _FileStatus:
    try:
        status = path.stat()
    except OSError as error:
        raise KensembleError(f"{format_path(path)}: {error.strerror}") from None
    if stat.S_ISDIR(status.st_mode):
        raise KensembleError(f"{format_path(path)}: is a directory")
    if not stat.S_ISREG(status.st_mode):  # a pipe can be read only once
        raise KensembleError(f"{format_path(path)}: is not a regular file")
    return _FileStatus(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def _has_changed(path: Path, file: _InputFile) -> bool:
    """Return whether the content changed. A new ctime alone does not imply that: a hard link or chmod also sets it."""
    status = _read_status(path)
    if status._replace(ctime_ns=file.status.ctime_ns) != file.status:
        return True
    return status.ctime_ns != file.status.ctime_ns and _compute_edge_digest(path) != file.edge_digest


def _compute_edge_digest(path: Path) -> str | None:
    """Hash the first and last 64 kB, which reveal most edits that keep size and mtime; None if unreadable."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(_EDGE_BYTES)
        file.seek(max(0, os.fstat(file.fileno()).st_size - _EDGE_BYTES))
        return xxhash.xxh3_64_hexdigest(start + file.read())
    return None
