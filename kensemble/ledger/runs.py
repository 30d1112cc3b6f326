"""The ledger's `runs`, `details` and `snapshots` tables: add, find and annotate runs."""

import json
import os
import platform
import sys
import zlib
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

import xxhash

from kensemble import __version__
from kensemble._utils.formatting import format_items
from kensemble.exceptions import KensembleError
from kensemble.ledger.database import Ledger, escape_surrogates
from kensemble.ledger.renames import find_former_name

_RECORDED_LIBRARIES = ("numpy", "polars", "pyarrow", "scipy", "sklearn", "xgboost")
_MAX_LISTED_ID_COUNT = 5


@dataclass(frozen=True)
class RunRow:
    """One run. The field names are `--json` keys."""

    id: str
    registry: str  # the file's name; empty for a blend made without a registry file
    time: str
    variant: str | None
    combine: str
    sources: int
    metric: str | None
    higher_is_better: bool | None
    score: float | None  # held out
    public: float | None
    private: float | None
    output: str  # relative to the ledger's directory
    bytes: int
    digest: str
    note: str | None = None


# The SQL columns, in the order of the fields of `RunRow`. They are a stored format, whatever the fields are named.
_COLUMNS = (
    "id, registry, time, variant, combine, sources, metric, higher_is_better, score, public, private, output, bytes, "
    "digest, note"
)


def get_library_versions() -> dict[str, str]:
    """Return the versions of kensemble, Python, and the numerical libraries that are loaded."""
    versions = {"kensemble": __version__, "python": platform.python_version()}
    for name in _RECORDED_LIBRARIES:
        if name in sys.modules:
            versions[name] = str(getattr(sys.modules[name], "__version__", ""))
    return versions


def add_run(ledger: Ledger, row: RunRow, report: Mapping[str, Any], snapshot: Mapping[str, Any]) -> str:
    """Record a run and return its id, which is a new one if `row.id` is taken."""
    snapshot_json = json.dumps(snapshot).encode()
    snapshot_digest = xxhash.xxh3_128_hexdigest(snapshot_json)  # identical rebuilds share one snapshot
    compressed_snapshot = zlib.compress(snapshot_json, 1)
    with ledger.open_transaction() as connection:
        former_name = find_former_name(Ledger(ledger.directory, row.registry), connection)
        if former_name:
            connection.execute(
                "UPDATE runs SET registry = ? WHERE folder = ? AND registry = ?",
                (escape_surrogates(row.registry), ledger.key, former_name),
            )
        while connection.execute("SELECT 1 FROM runs WHERE id = ?", (row.id,)).fetchone():
            row = replace(row, id=os.urandom(4).hex())
        values = [escape_surrogates(value) if isinstance(value, str) else value for value in astuple(row)]
        connection.execute(
            f"INSERT INTO runs (folder, {_COLUMNS}) VALUES (?{', ?' * len(values)})", [ledger.key, *values]
        )
        connection.execute("INSERT INTO details VALUES (?, ?, ?)", (row.id, json.dumps(report), snapshot_digest))
        connection.execute("INSERT OR IGNORE INTO snapshots VALUES (?, ?)", (snapshot_digest, compressed_snapshot))
    return row.id


def select_runs(ledger: Ledger, condition: str = "1", *values: Any, limit: int | None = None) -> list[RunRow]:
    """Return the runs that satisfy the SQL `condition` with the parameters `values`, newest first.

    Runs that were recorded before the registry was renamed are included.
    """
    with ledger.open_read() as connection:
        if ledger.registry is not None:
            name = escape_surrogates(ledger.registry)
            condition = f"registry IN (?, ?) AND ({condition})"
            values = (name, find_former_name(ledger, connection) or name, *values)
        query = f"SELECT {_COLUMNS} FROM runs WHERE folder = ? AND ({condition}) ORDER BY number DESC LIMIT ?"
        rows = [RunRow(*row) for row in connection.execute(query, (ledger.key, *values, limit or -1))]
    # SQLite stores a boolean as an integer.
    return [
        row if row.higher_is_better is None else replace(row, higher_is_better=bool(row.higher_is_better))
        for row in rows
    ]


def find_run(ledger: Ledger, run_id: str) -> RunRow:
    """Return the registry's newest run for `last`, or else the directory's run whose id starts with `run_id`."""
    if run_id == "last":
        rows = select_runs(ledger, limit=1)
        problem = "no run yet; build first"
    else:
        rows = select_runs(
            Ledger(ledger.directory), "substr(id, 1, ?) = ?", len(run_id) or 1, run_id, limit=_MAX_LISTED_ID_COUNT
        )
        problem = f"no run '{run_id}'; `kensemble runs` lists them"
    if not rows:
        raise KensembleError(f"{ledger.registry or ledger.directory}: {problem}")
    if len(rows) > 1:
        ids = format_items([row.id for row in rows], _MAX_LISTED_ID_COUNT)
        raise KensembleError(f"'{run_id}' is a prefix of the ids {ids}; give more characters")
    return rows[0]


def read_details(ledger: Ledger, run_id: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the report and the stored snapshot of the run `run_id`."""
    with ledger.open_read() as connection:
        row = connection.execute(
            "SELECT report, data FROM details JOIN snapshots ON digest = snapshot WHERE run = ?", (run_id,)
        ).fetchone()
    try:
        report, compressed_snapshot = row
        return json.loads(report), json.loads(zlib.decompress(compressed_snapshot))
    except (TypeError, ValueError, zlib.error):
        raise KensembleError(f"{ledger.path}: the record of run {run_id} is damaged") from None


def update_run(ledger: Ledger, run_id: str, **changes: str | float | None) -> None:
    """Set the SQL columns in `changes` of the run `run_id`."""
    with ledger.open_transaction() as connection:
        for column, value in changes.items():
            connection.execute(f"UPDATE runs SET {column} = ? WHERE id = ?", (value, run_id))
