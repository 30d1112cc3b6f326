"""Write a file so that it appears complete or not at all."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from kensemble.exceptions import KensembleError

_PARTIAL_SUFFIX = ".kensemble-part"
_WINDOWS_MIN_STALE_SECONDS = 3600


class AtomicFile:
    """A hidden, locked file beside `path` that replaces it on `commit`. Raises OSError."""

    def __init__(self, path: Path) -> None:
        self._path = Path(os.path.realpath(path))  # write through a symbolic link, as `open` does
        directory = self._path.parent
        directory.mkdir(parents=True, exist_ok=True)
        remove_stale_partial_files(directory)
        while True:
            self._partial_path = directory / f".{os.urandom(8).hex()}{_PARTIAL_SUFFIX}"
            self.file = self._partial_path.open("xb")
            # Another process may take the file for stale between its creation and the lock.
            if _try_lock(self.file) is not False and self._partial_path.exists():
                return
            self.file.close()

    def commit(self) -> None:
        """Replace `path`, keeping its permissions."""
        self.file.flush()
        with suppress(OSError):
            os.chmod(self._partial_path, self._path.stat().st_mode)
        if sys.platform == "win32":
            os.utime(self._partial_path)  # so that it is not stale between the close and the rename
            self.file.close()  # Windows cannot rename an open file; elsewhere it must stay locked
        os.replace(self._partial_path, self._path)

    def close(self) -> None:
        """Close the file, and delete it unless it was committed."""
        with suppress(OSError):
            self.file.close()
        with suppress(OSError):
            self._partial_path.unlink()


@contextmanager
def replace_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` unless the block raises. Raises OSError."""
    atomic_file = AtomicFile(path)
    try:
        yield atomic_file.file
        atomic_file.commit()
    finally:
        atomic_file.close()


@contextmanager
def open_atomic_output(path: Path) -> Iterator[IO[bytes]]:
    """Like `replace_atomically`, but raise `KensembleError`. A user's path needs `ledger.backups.open_output`."""
    try:
        if path.exists() and not path.is_file():
            raise KensembleError(
                f"cannot write {path}: it is {'a directory' if path.is_dir() else 'not a regular file'}"
            )
        with replace_atomically(path) as file:
            yield file
    except OSError as error:
        raise KensembleError(f"cannot write {path}: {error.strerror or error}") from None


def remove_stale_partial_files(directory: Path) -> None:
    """Delete the partial files that killed processes left in `directory`."""
    for path in directory.glob(f".*{_PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if sys.platform == "win32":
                # A writer closes its file just before the rename, so a recent file may be in use though not open.
                if time.time() - path.stat().st_mtime > _WINDOWS_MIN_STALE_SECONDS:
                    path.unlink()  # fails while its writer has it open
            else:
                with path.open("rb") as file:
                    if _try_lock(file):
                        path.unlink()


def _try_lock(file: IO[bytes]) -> bool | None:
    """Return whether an exclusive lock was acquired, or None where locks are not supported."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
