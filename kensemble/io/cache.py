"""Cache parsed columns on disk. A missing, damaged or unwritable entry is a miss, never an error.

An entry is an Arrow IPC stream with one record batch for each array. Arrow has no checksums, so each batch's metadata
holds one, beside the array's shape and dtype. A final batch with no shape marks the entry as complete.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import polars as pl
import xxhash

from kensemble import __version__
from kensemble._utils.arrays import Array, make_read_only
from kensemble._utils.notes import NoteCollector, collect_notes, note
from kensemble.io.atomic import AtomicFile
from kensemble.io.compression import open_on_demand

_ENTRY_SUFFIX = ".columns"
_MAX_OPEN_WRITERS = 16  # each holds a descriptor; other sources are cached by a later run
_MIN_FREE_SPACE_RATIO = 16  # free bytes for each byte of a new entry, which leaves room for the output

NamedArrays = dict[str, Array]


def get_cache_directory() -> Path:
    """Return `KENSEMBLE_CACHE`, or the platform's cache directory for kensemble."""
    if os.environ.get("KENSEMBLE_CACHE"):
        return Path(os.environ["KENSEMBLE_CACHE"])
    import platformdirs

    return platformdirs.user_cache_path("kensemble", appauthor=False)


class ColumnCache:
    """A directory of at most `max_bytes`, whose least recently used entries are evicted first.

    A key is any object whose `repr` identifies the content. `verify_inputs` is called before an entry is committed,
    and raises if an input file has changed.
    """

    def __init__(self, directory: Path, max_bytes: int, verify_inputs: Callable[[], None]) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._verify_inputs = verify_inputs
        self._writers: set[_EntryWriter] = set()
        self._is_closed = False
        self._lock = Lock()

    def iter_arrays(
        self, key: object, parse: Callable[[], Iterator[Array]], expected_bytes: int = 0, store: bool = True
    ) -> Iterator[Array]:
        """Yield the rows that `parse` yields: from the cache up to any damage, and from `parse` after it."""
        path = self._get_path(key)
        reader = _EntryReader(path)
        skip_rows = 0
        for array in reader:
            skip_rows += len(array)
            yield array
        if reader.is_complete:
            return
        for array in self._store_while_parsing(path, parse(), expected_bytes) if store else parse():
            if skip_rows < len(array):
                yield array[skip_rows:]
            skip_rows = max(0, skip_rows - len(array))

    def read_frame(self, key: object, compute: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        """Return the result of `compute`, from the cache if possible."""
        path = self._get_path(key)
        arrays = _EntryReader(path).read_all()
        if arrays:
            return pl.read_ipc(arrays[0].tobytes())
        frame = compute()
        self._store_arrays(path, [np.frombuffer(frame.write_ipc(None).getbuffer(), np.uint8)])
        return frame

    def read_named_arrays(
        self, key: object, compute: Callable[[], NamedArrays], submit: Callable[[Callable[[], None]], object]
    ) -> NamedArrays:
        """Return the result of `compute`, read-only, from the cache if possible. `submit` schedules the write."""
        path = self._get_path(key)
        arrays = _EntryReader(path).read_all()
        if arrays:
            return dict(zip(arrays[0].tolist(), arrays[1:]))
        with collect_notes() as notes:
            named_arrays = {name: make_read_only(array) for name, array in compute().items()}
        if not _forward_notes(notes):
            submit(partial(self._store_arrays, path, [np.array(list(named_arrays)), *named_arrays.values()]))
        return named_arrays

    def close(self) -> None:
        """Discard the incomplete entries of readers that a failure left suspended."""
        with self._lock:
            self._is_closed = True
            for writer in self._writers:
                writer.close()

    def _get_path(self, key: object) -> Path:
        digest = xxhash.xxh3_128_hexdigest(repr((__version__, key)).encode())
        return self._directory / f"{digest}{_ENTRY_SUFFIX}"

    def _store_arrays(self, path: Path, arrays: list[Array]) -> None:
        for _ in self._store_while_parsing(path, iter(arrays), sum(array.nbytes for array in arrays)):
            pass

    def _store_while_parsing(self, path: Path, arrays: Iterator[Array], expected_bytes: int) -> Iterator[Array]:
        """Yield `arrays`, and store them at `path` unless parsing emits notes, which a hit could not repeat."""
        writer = self._open_writer(path, expected_bytes)
        if writer is None:
            yield from arrays
            return
        try:
            while True:
                with collect_notes() as notes:
                    array = next(arrays, None)
                if _forward_notes(notes):
                    writer.close()
                if array is None:
                    break
                writer.write(array)
                yield array
            self._verify_inputs()
            writer.commit()
            with suppress(OSError):
                self._evict_entries(0)  # other entries were written meanwhile, and `expected_bytes` was an estimate
        finally:
            writer.close()
            with self._lock:
                self._writers.remove(writer)

    def _open_writer(self, path: Path, expected_bytes: int) -> "_EntryWriter | None":
        with self._lock, suppress(OSError):
            if self._is_closed or len(self._writers) >= _MAX_OPEN_WRITERS or expected_bytes > self._max_bytes:
                return None
            self._directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._evict_entries(expected_bytes)
            if shutil.disk_usage(self._directory).free > _MIN_FREE_SPACE_RATIO * expected_bytes:
                writer = _EntryWriter(path)
                self._writers.add(writer)
                return writer
        return None

    def _evict_entries(self, new_bytes: int) -> None:
        """Delete the least recently used entries until `new_bytes` more fit."""
        entries = []
        for path in self._directory.glob(f"*{_ENTRY_SUFFIX}"):
            with suppress(FileNotFoundError):
                entries.append((path.stat(), path))
        total_bytes = new_bytes + sum(status.st_size for status, _ in entries)
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
            if total_bytes <= self._max_bytes:
                break
            path.unlink(missing_ok=True)
            total_bytes -= status.st_size


def _forward_notes(notes: NoteCollector) -> bool:
    """Pass `notes` to the enclosing collector, and return whether there were any."""
    lines = notes.format_lines()
    for line in lines:
        note(line, subject="")
    return bool(lines)


def _compute_checksum(path: Path, batch_index: int, description: bytes, data: Any) -> bytes:
    """Return a checksum that is valid only for this array, at this index, in this entry."""
    seed = xxhash.xxh3_64_intdigest(f"{path.name} {batch_index} ".encode() + description)
    return xxhash.xxh3_64_digest(data, seed=seed)


class _EntryWriter:
    """Write an entry. After a failed write, or `close`, the entry is discarded and every method does nothing."""

    def __init__(self, path: Path) -> None:
        import pyarrow as pa

        self._path = path
        self._output = AtomicFile(path)
        self._schema = pa.schema([("data", pa.uint8())])
        self._stream = pa.ipc.new_stream(self._output.file, self._schema)
        self._batch_count = 0

    def write(self, array: Array) -> None:
        self._write_batch([array.shape, array.dtype.str], np.ascontiguousarray(array).reshape(-1).view(np.uint8))

    def commit(self) -> None:
        self._write_batch(None, np.empty(0, np.uint8))
        with suppress(OSError, ValueError):  # ValueError: the file is closed
            self._stream.close()
            self._output.commit()

    def close(self) -> None:
        self._output.close()

    def _write_batch(self, layout: object, data: Array) -> None:
        import pyarrow as pa

        description = json.dumps(layout).encode()
        checksum = _compute_checksum(self._path, self._batch_count, description, data)
        self._batch_count += 1
        # `pa.array` would import pandas.
        column = pa.Array.from_buffers(pa.uint8(), len(data), [None, pa.py_buffer(data)])
        batch = pa.RecordBatch.from_arrays([column], schema=self._schema)
        try:
            self._stream.write_batch(batch, custom_metadata={b"layout": description, b"checksum": checksum})
        except (OSError, ValueError):
            self.close()


class _EntryReader:
    """Iterate over an entry's arrays, which are read-only, up to its end or to the first damaged batch."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.is_complete = False

    def read_all(self) -> list[Array]:
        """Return all arrays, or none if the entry is missing or damaged."""
        arrays = list(self)
        return arrays if self.is_complete else []

    def __iter__(self) -> Iterator[Array]:
        if not os.path.exists(self._path):
            return
        import pyarrow as pa

        with suppress(OSError):
            os.utime(self._path)  # marks it as recently used
        with suppress(OSError, pa.ArrowException, KeyError, TypeError, ValueError, MemoryError, OverflowError):
            stream = pa.ipc.open_stream(open_on_demand(self._path))
            if stream.schema.types != [pa.uint8()]:
                return
            for index, (batch, metadata) in enumerate(stream.iter_batches_with_custom_metadata()):
                data = memoryview(batch.column(0).buffers()[1] or b"")[: batch.num_rows]
                if metadata[b"checksum"] != _compute_checksum(self._path, index, metadata[b"layout"], data):
                    return
                layout = json.loads(metadata[b"layout"])
                if layout is None:
                    self.is_complete = True
                    return
                shape, dtype = layout
                yield make_read_only(np.frombuffer(data, dtype).reshape(shape))
