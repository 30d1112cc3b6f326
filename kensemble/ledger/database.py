"""Locate and open a directory's ledger, and define its tables."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kensemble.exceptions import KensembleError

_FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"kens")
_BUSY_TIMEOUT_SECONDS = 15
_DIRECTORY_NAME = ".kensemble"

# Reports and snapshots have their own tables, so that listing runs reads few pages however long the history is.
_SCHEMA = f"""
CREATE TABLE runs (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, folder TEXT NOT NULL, registry TEXT NOT NULL,
    time TEXT NOT NULL, variant TEXT, combine TEXT NOT NULL, sources INTEGER NOT NULL, metric TEXT,
    higher_is_better INTEGER, score REAL, public REAL, private REAL, output TEXT NOT NULL, bytes INTEGER NOT NULL,
    digest TEXT NOT NULL, note TEXT);
CREATE INDEX runs_of_folder ON runs (folder, number);
CREATE INDEX runs_of_registry ON runs (folder, registry, number);
CREATE TABLE details (run TEXT PRIMARY KEY, report TEXT NOT NULL, snapshot TEXT NOT NULL);
CREATE TABLE snapshots (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE submissions (
    key TEXT PRIMARY KEY, competition TEXT NOT NULL, ref INTEGER, run TEXT, digest TEXT, time TEXT NOT NULL,
    file TEXT NOT NULL, description TEXT NOT NULL, status TEXT NOT NULL, error TEXT, public REAL, private REAL);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {_FORMAT}
"""


def format_timestamp(moment: datetime | None = None) -> str:
    """Format a UTC time, by default the current one, so that timestamps sort as text."""
    return (moment or datetime.now(UTC)).strftime("%Y-%m-%dT%H:%M:%SZ")


def escape_surrogates(text: str) -> str:
    """Escape the lone surrogates of a file name that is not valid Unicode, which SQLite cannot store."""
    return text.encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class Ledger:
    """The runs made in `directory`: those of the registry file named `registry`, or all of them if it is None."""

    directory: Path
    registry: str | None = None

    @classmethod
    def from_path(cls, path: Path) -> "Ledger":
        """Return the ledger of a directory, or of a registry, which need no longer exist."""
        path = Path(os.path.abspath(path))
        return cls(path) if path.is_dir() else cls(path.parent, path.name)

    @property
    def path(self) -> Path:
        home = os.environ.get("KENSEMBLE_HOME") or self.directory / _DIRECTORY_NAME
        return Path(os.path.expanduser(home)) / "ledger.sqlite"

    @property
    def key(self) -> str:
        """The value of the `folder` column. It is "." for a ledger inside `directory`, so that both can be moved."""
        if self.path.resolve().parent == (self.directory / _DIRECTORY_NAME).resolve():
            return "."
        return escape_surrogates(str(self.directory.resolve()))

    @contextmanager
    def open_read(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection for reading. A ledger that does not exist reads as empty, and is not created."""
        with self._convert_errors("read"):
            if os.path.exists(self.path):
                with closing(_open_connection(self.path)) as connection:
                    if self._has_tables(connection):
                        yield connection
                        return
            with closing(_open_connection(":memory:")) as connection:
                _create_tables(connection)
                yield connection

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that holds the write lock, and commit if the block ends without an exception."""
        with self._convert_errors("write"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(_open_connection(self.path)) as connection:
                connection.execute("BEGIN IMMEDIATE")
                if not self._has_tables(connection):
                    _create_tables(connection)
                yield connection
                connection.execute("COMMIT")

    def _has_tables(self, connection: sqlite3.Connection) -> bool:
        """Return whether the database is initialized; raise if it is not a ledger that this release can read."""
        application_id, version, table_count = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if table_count and application_id != _APPLICATION_ID:
            raise KensembleError(f"{self.path} is not a kensemble ledger; move it away")
        if version > _FORMAT:
            raise KensembleError(
                f"{self.path} has format {version}, and this release reads {_FORMAT}; upgrade kensemble"
            )
        return bool(table_count)

    @contextmanager
    def _convert_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise KensembleError(f"cannot {action} the ledger {self.path}: {reason}") from None


def _open_connection(path: Path | str) -> sqlite3.Connection:
    # The default rollback journal can be read in a read-only directory, unlike a write-ahead log. It still needs
    # working file locks, which some network drives and bucket mounts lack; there KENSEMBLE_HOME must be local.
    connection = sqlite3.connect(path, _BUSY_TIMEOUT_SECONDS, isolation_level=None)
    connection.execute("PRAGMA trusted_schema = OFF")
    return connection


def _create_tables(connection: sqlite3.Connection) -> None:
    for statement in _SCHEMA.split(";"):  # executescript would end the transaction
        connection.execute(statement)
