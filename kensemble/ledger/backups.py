"""Write a user's output file without losing the file that it replaces.

`open_output` is the one route to an output path. It refuses an input, and copies any other file that kensemble did
not write to `backups/` beside the ledger. A manifest for each output path, in `outputs/`, identifies kensemble's files.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import xxhash

from kensemble._utils.formatting import format_path
from kensemble.data.inputs import compute_file_digest
from kensemble.exceptions import KensembleError
from kensemble.io.atomic import open_atomic_output, replace_atomically
from kensemble.ledger.database import Ledger
from kensemble.ledger.runs import select_runs
from kensemble.ledger.snapshot import make_absolute_path

# Smaller files are always hashed: it is cheap, and detects an edit within one tick of the file system's clock.
_MIN_BYTES_TO_TRUST_STAT = 16 << 20


@dataclass(frozen=True)
class Manifest:
    """The file that kensemble last wrote to one path."""

    signature: list[int]  # size, mtime and inode
    digest: str
    run_id: str | None
    registry: str | None = None  # the registry file's name, for an output that belongs to no run


@dataclass
class PendingOutput:
    """An output that is being written to a temporary file."""

    path: Path
    file: IO[bytes]
    ledger: Ledger | None
    digest: str | None = None  # of the new bytes; a caller that knows it saves a second read
    run_id: str | None = None
    registry: str | None = None
    notes: list[str] | None = None  # None until `back_up_target` has run

    def back_up_target(self) -> list[str]:
        """Back up the file at `path` unless kensemble wrote it; return the report's note on the backup, if any."""
        if self.notes is None:
            self.notes = _back_up_file(self.path, self.ledger) if self.ledger and self.path.is_file() else []
        return self.notes


@contextmanager
def open_output(path: Path, protected_paths: Iterable[Path], directory: Path | None) -> Iterator[PendingOutput]:
    """Yield an output that atomically replaces `path` when the block ends without an exception.

    `directory` is the one whose ledger keeps the backups; None is for a path in a new temporary directory.
    Raise `KensembleError`, with `path` unchanged, if it is one of `protected_paths` or its backup fails.
    """
    check_output_path(path, protected_paths)
    ledger = None if directory is None else _choose_ledger(directory, path)
    if ledger:
        check_output_path(path, [ledger.path])
    with open_atomic_output(path) as file:
        output = PendingOutput(path, file, ledger)
        yield output
        file.flush()
        output.back_up_target()
        if ledger:
            _write_manifest(output, ledger)


def write_output(path: Path, content: bytes, protected_paths: Iterable[Path], directory: Path) -> list[str]:
    """Write `content` through `open_output`; return the report's note on the backup, if any."""
    with open_output(path, protected_paths, directory) as output:
        output.file.write(content)
    return output.back_up_target()


def check_output_path(path: Path, protected_paths: Iterable[Path]) -> None:
    """Raise `KensembleError` if `path` is one of `protected_paths`, under any spelling or through any link."""
    target = os.path.realpath(path)  # as the writer resolves it: `missing/../a.csv` is `a.csv`
    if not os.path.exists(target):
        return
    for protected_path in protected_paths:
        with suppress(OSError):
            if os.path.samefile(protected_path, target):
                alias = "" if format_path(protected_path) == format_path(path) else f" ({format_path(protected_path)})"
                raise KensembleError(
                    f"cannot write {format_path(path)}: it is also an input{alias}. Choose another output path"
                )


def read_manifest(path: Path, ledger: Ledger) -> Manifest | None:
    """Return the manifest of `path`, or None if it is missing or unreadable."""
    try:
        return Manifest(**json.loads(_get_manifest_path(path, _choose_ledger(ledger.directory, path)).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def compute_digest(path: Path, manifest: Manifest | None) -> str:
    """Return the digest of `path`, without reading a large file whose signature matches `manifest`."""
    status = path.stat()
    if manifest and status.st_size >= _MIN_BYTES_TO_TRUST_STAT and manifest.signature == _get_signature(status):
        return manifest.digest
    return compute_file_digest(path)


def _choose_ledger(directory: Path, path: Path) -> Ledger:
    """Use the output's directory if `directory` is read-only, as a registry under /kaggle/input is."""
    return Ledger(directory if os.access(directory, os.W_OK) else Path(os.path.abspath(path)).parent)


def _get_signature(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _get_manifest_path(path: Path, ledger: Ledger) -> Path:
    """Key by the path relative to the ledger's directory, so that the two can be moved together."""
    target = path.resolve()
    with suppress(ValueError):
        target = target.relative_to(ledger.directory.resolve())
    key = xxhash.xxh3_128_hexdigest(os.fsencode(f"{ledger.key}\0{target}"))
    return ledger.path.parent / "outputs" / f"{key}.json"


def _write_manifest(output: PendingOutput, ledger: Ledger) -> None:
    # Without a manifest the next write makes a needless backup, which is no reason to fail this one.
    with suppress(OSError):
        digest = output.digest or compute_file_digest(Path(output.file.name))
        manifest = Manifest(_get_signature(os.fstat(output.file.fileno())), digest, output.run_id, output.registry)
        with replace_atomically(_get_manifest_path(output.path, ledger)) as file:
            file.write(json.dumps(asdict(manifest)).encode())


def _is_run_output(path: Path, digest: str, ledger: Ledger) -> bool:
    """Return whether a recorded run wrote these bytes to `path`; releases before 0.2.0 left no manifest."""
    try:
        runs = select_runs(ledger, "digest = ?", digest)
    except KensembleError:
        return False
    return any(make_absolute_path(run.output, ledger.directory).resolve() == path.resolve() for run in runs)


def _back_up_file(path: Path, ledger: Ledger) -> list[str]:
    backup_directory = ledger.path.parent / "backups"
    try:
        manifest = read_manifest(path, ledger)
        digest = compute_digest(path, manifest)
        if (manifest and manifest.digest == digest) or _is_run_output(path, digest, ledger):
            return []
        backup_path = _copy_once(path, digest, backup_directory)
    except OSError as error:
        raise KensembleError(
            f"cannot write {format_path(path)}: kensemble did not write the existing file, and its backup in "
            f"{format_path(backup_directory)} failed: {error.strerror or error}. Move the file, choose another output "
            "path, or set KENSEMBLE_HOME to a writable directory"
        ) from None
    return [f"{format_path(path)} had content that kensemble did not write; its backup is {format_path(backup_path)}"]


def _copy_once(path: Path, digest: str, backup_directory: Path) -> Path:
    """Return a backup with this `digest`, copying `path` only if there is none."""
    directory = backup_directory / digest[:16]
    for backup_path in sorted(directory.glob("*")):
        is_copy = (
            backup_path.is_file() and not backup_path.match(".*.kensemble-part") and not backup_path.samefile(path)
        )
        if is_copy and compute_file_digest(backup_path) == digest:
            return backup_path
    backup_path = directory / path.name
    while backup_path.exists():  # an edited backup is the user's file too
        backup_path = backup_path.with_name(f"_{backup_path.name}")
    with path.open("rb") as source, replace_atomically(backup_path) as backup:
        shutil.copymode(path, backup.name)
        shutil.copyfileobj(source, backup)
        backup.flush()
        os.fsync(backup.fileno())
    return backup_path
