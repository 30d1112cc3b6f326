"""Write a submission as CSV, gzip, zip or Parquet. Equal frames give equal bytes."""

import gzip
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import polars as pl
import xxhash

from kensemble.exceptions import KensembleError

SUFFIXES = (".csv", ".gz", ".zip", ".parquet")
_ROW_GROUP_ROWS = 1 << 19
_FORMATTER_THREAD_COUNT = 2  # polars parallelizes each frame; a second thread uses the idle time between frames
_MAX_QUEUED_FRAMES = 3
_COMPRESSION_LEVEL = 3  # 10% larger than level 9, in 10% of the time


class _HashingFile:
    """Hash the bytes written to `file`. It cannot seek, so the digest is that of the final content."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.digest = xxhash.xxh3_128()
        self.flush = file.flush

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        return self._file.write(data)


class _BufferList(deque[bytes]):
    """A file that keeps each write as a separate buffer, because joining them would be a copy."""

    def write(self, data: bytes) -> int:
        self.append(data)
        return len(data)


def check_output_suffix(path: Path) -> None:
    """Raise unless `path` has the suffix of an output format."""
    if path.suffix.lower() not in SUFFIXES:
        raise KensembleError(f"cannot write {path}: the name must end in .csv, .csv.gz, .zip or .parquet")


def write_frames(file: IO[bytes], name: str, frames: Iterable[pl.DataFrame], digits: int | None = None) -> str:
    """Write `frames` in the format of the suffix of `name`, with `digits` decimals; return the digest of the bytes."""
    hashing_file: Any = _HashingFile(file)
    suffix = Path(name).suffix.lower()
    # An archive gets no file name or time from the environment.
    if suffix == ".parquet":
        _write_parquet(hashing_file, frames, digits)
    elif suffix == ".gz":
        with gzip.GzipFile("", "wb", _COMPRESSION_LEVEL, hashing_file, mtime=0) as stream:
            _write_csv(stream, frames, digits)
    elif suffix == ".zip":
        with (
            zipfile.ZipFile(hashing_file, "w", zipfile.ZIP_DEFLATED, compresslevel=_COMPRESSION_LEVEL) as archive,
            archive.open("submission.csv", "w", force_zip64=True) as member,
        ):
            _write_csv(member, frames, digits)
    else:
        _write_csv(hashing_file, frames, digits)
    return hashing_file.digest.hexdigest()


def _write_csv(file: Any, frames: Iterable[pl.DataFrame], digits: int | None) -> None:
    """Produce, format and write frames concurrently, as three stages of a pipeline."""

    def format_frame(frame: pl.DataFrame, include_header: bool) -> _BufferList:
        buffers: Any = _BufferList()
        frame.write_csv(buffers, include_header=include_header, float_precision=digits)
        return buffers

    def write_buffers(formatted: Future[_BufferList]) -> None:
        buffers = formatted.result()
        while buffers:
            file.write(buffers.popleft())

    pending_writes: deque[Future[None]] = deque()
    with ThreadPoolExecutor(_FORMATTER_THREAD_COUNT) as formatters, ThreadPoolExecutor(1) as writer:
        for index, frame in enumerate(frames):
            formatted = formatters.submit(format_frame, frame, include_header=index == 0)
            pending_writes.append(writer.submit(write_buffers, formatted))
            if len(pending_writes) > _MAX_QUEUED_FRAMES:
                pending_writes.popleft().result()
        for pending_write in pending_writes:
            pending_write.result()


def _write_parquet(file: Any, frames: Iterable[pl.DataFrame], digits: int | None) -> None:
    import pyarrow.parquet as pq

    with ExitStack() as stack:
        writer = None
        for frame in _iter_row_groups(frames):
            rounded = frame if digits is None else frame.with_columns(pl.col(pl.Float64).round(digits))
            table = rounded.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
            if writer is None:
                writer = stack.enter_context(pq.ParquetWriter(file, table.schema, use_dictionary=False))
            writer.write_table(table)


def _iter_row_groups(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield row groups of a fixed size, so that the file does not depend on the block size."""
    remainder = None
    for frame in frames:
        remainder = frame if remainder is None else pl.concat([remainder, frame])
        while len(remainder) >= _ROW_GROUP_ROWS:
            yield remainder[:_ROW_GROUP_ROWS]
            remainder = remainder[_ROW_GROUP_ROWS:]
    if remainder is not None and len(remainder):
        yield remainder
