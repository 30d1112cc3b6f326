"""Read the bytes of a file that is plain, gzipped or the only member of a zip."""

import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kensemble._utils.formatting import format_items
from kensemble.exceptions import KensembleError

# A compressed file may expand to BASE_EXPANSION_BYTES plus MAX_EXPANSION_RATIO times its size.
BASE_EXPANSION_BYTES = 1 << 30
MAX_EXPANSION_RATIO = 250
_PROBE_BYTES = 1 << 18  # more than gzip reads ahead
_BUFFER_BYTES = 1 << 16
_READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError, UnicodeDecodeError)


class _ReopeningFile(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence == os.SEEK_END:
            offset += self._path.stat().st_size
        elif whence == os.SEEK_CUR:
            offset += self._offset
        if offset < 0:
            raise OSError("the file is too short")
        self._offset = offset
        return offset

    def readinto(self, buffer: Any, /) -> int:
        with self._path.open("rb", buffering=0) as file:
            file.seek(self._offset)
            byte_count = file.readinto(buffer)
        self._offset += byte_count
        return byte_count


def open_on_demand(path: Path) -> io.BufferedReader:
    """Return a file that holds a descriptor only during each read, so that sources can outnumber descriptors."""
    return io.BufferedReader(_ReopeningFile(path), _BUFFER_BYTES)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".zip")


def check_expansion(name: str, compressed_bytes: int, uncompressed_bytes: int) -> None:
    """Raise if the file `name` expands beyond the limit."""
    if uncompressed_bytes > BASE_EXPANSION_BYTES + MAX_EXPANSION_RATIO * compressed_bytes:
        raise KensembleError(
            f"{name}: expands past the limit of {BASE_EXPANSION_BYTES >> 30} GB plus {MAX_EXPANSION_RATIO} times its "
            "size; if the file is valid, save it as plain CSV"
        )


@contextmanager
def translate_read_errors(name: str, *other_errors: type[BaseException]) -> Iterator[None]:
    """Convert I/O errors, decompression errors and `other_errors` to a `KensembleError` about the file `name`."""
    error_types: tuple[type[BaseException], ...] = (*_READ_ERRORS, *other_errors)
    try:
        yield
    except error_types as error:
        raise KensembleError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


class ByteReader:
    """The uncompressed bytes of a file, from `offset` on. It holds no descriptor, so it needs no closing."""

    def __init__(self, name: str, path: Path, offset: int = 0) -> None:
        self._name = name
        self._file = open_on_demand(path)
        self._stream: Any = self._file
        with translate_read_errors(name):
            if path.suffix.lower() == ".gz":
                self._stream = gzip.GzipFile(fileobj=self._file)
            elif path.suffix.lower() == ".zip":
                archive = zipfile.ZipFile(self._file)
                member = _get_only_member(name, archive)
                check_expansion(name, path.stat().st_size, member.file_size)
                self._stream = archive.open(member)
            self._stream.seek(offset)

    def read(self, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes; none at the end of the file."""
        if isinstance(self._stream, gzip.GzipFile):  # which does not state its size
            check_expansion(self._name, self._file.tell(), self._stream.tell())
        with translate_read_errors(self._name):
            return self._stream.read(byte_count)

    def check_gzip_expansion(self) -> None:
        """Consume a gzip file for as long as its ratio exceeds the limit, to reject it before anything is parsed."""
        while isinstance(self._stream, gzip.GzipFile) and self.read(_PROBE_BYTES):
            if self._stream.tell() <= MAX_EXPANSION_RATIO * (self._file.tell() - _PROBE_BYTES):
                return
            if not self._file.peek(1):
                return


def check_zip_member(name: str, member: zipfile.ZipInfo) -> None:
    """Raise if `member` is encrypted, or uses a method that zipfile decompresses with unbounded memory."""
    if member.flag_bits & 1:
        raise KensembleError(f"{name}: the zip has a password; unpack it first")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise KensembleError(f"{name}: the zip uses a compression method other than deflate; unpack it first")


def _get_only_member(name: str, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    files = [member for member in archive.infolist() if not member.filename.endswith("/")]
    members = [member for member in files if not Path(member.filename).name.startswith(".")]  # macOS adds hidden files
    if len(members) != 1:
        contents = format_items([member.filename for member in members]) or "no file"
        raise KensembleError(f"{name}: the zip must hold one CSV file, but it holds {contents}")
    check_zip_member(name, members[0])
    return members[0]
