"""Find the name under which a renamed registry's runs were recorded."""

import json
import os
import sqlite3
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from kensemble.ledger.database import Ledger, escape_surrogates
from kensemble.ledger.snapshot import make_absolute_path

REGISTRY_DIGEST_KEY = "registry_digest"  # in a run's report; absent before 0.2.0


@dataclass(frozen=True)
class _LastRun:
    registry_digest: str | None
    snapshot_digest: str


def compute_registry_digest(path: Path) -> str | None:
    """Return the digest of the registry file at `path`, or None if it cannot be read."""
    with suppress(OSError):
        if path.is_file():
            return xxhash.xxh3_128_hexdigest(path.read_bytes())
    return None


def find_former_name(ledger: Ledger, connection: sqlite3.Connection) -> str | None:
    """Return the recorded name that `ledger.registry` had before a rename, if there is one.

    A candidate is a recorded registry whose file no longer exists. It matches if its last run was made from the same
    text. If the text was edited too, a registry with no runs matches by naming most of that run's source files.
    """
    if not ledger.registry:
        return None
    query = "SELECT registry, max(number) FROM runs WHERE folder = ? AND registry != '' GROUP BY 1 ORDER BY 2 DESC"
    last_numbers = dict(connection.execute(query, (ledger.key,)).fetchall())
    last_number = last_numbers.pop(escape_surrogates(ledger.registry), None)
    candidates = {
        name: _read_last_run(connection, number)
        for name, number in last_numbers.items()
        if not os.path.lexists(ledger.directory / name)
    }
    path = ledger.directory / ledger.registry
    digest = compute_registry_digest(path) if candidates else None
    if digest is None or (last_number and _read_last_run(connection, last_number).registry_digest == digest):
        return None
    for name, run in candidates.items():
        if run.registry_digest == digest:
            return str(name)
    if last_number:
        return None
    sibling_digests = {compute_registry_digest(sibling) or "" for sibling in ledger.directory.glob("*.y*ml")}
    named_paths = _find_named_paths(path)
    for name, run in candidates.items():
        source_paths = _read_source_paths(connection, run, ledger.directory)
        if run.registry_digest not in sibling_digests and 2 * len(source_paths & named_paths) > len(source_paths):
            return str(name)
    return None


def _read_last_run(connection: sqlite3.Connection, number: int) -> _LastRun:
    query = "SELECT report, snapshot FROM details JOIN runs ON id = run WHERE number = ?"
    try:
        report, snapshot_digest = connection.execute(query, (number,)).fetchone()
        return _LastRun(json.loads(report).get(REGISTRY_DIGEST_KEY), snapshot_digest)
    except (TypeError, ValueError, AttributeError):  # a damaged record matches nothing
        return _LastRun(None, "")


def _read_source_paths(connection: sqlite3.Connection, run: _LastRun, directory: Path) -> set[Path]:
    from kensemble.ledger.recipe import list_recipe_paths

    paths: list[str] = []
    with suppress(TypeError, ValueError, KeyError, zlib.error):
        [data] = connection.execute("SELECT data FROM snapshots WHERE digest = ?", (run.snapshot_digest,)).fetchone()
        paths = list_recipe_paths({"sources": json.loads(zlib.decompress(data))["recipe"]["sources"]})
    return {make_absolute_path(path, directory) for path in paths}


def _find_named_paths(path: Path) -> set[Path]:
    from kensemble.registry.inputs import iter_named_paths
    from kensemble.registry.resolver import read_valid_config

    config = read_valid_config(path)
    return set(iter_named_paths(config, path.parent)) if config else set()
