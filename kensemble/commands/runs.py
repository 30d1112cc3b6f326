"""List, show and annotate past runs, without loading a numerical library.

`registry_path` is a registry, or a directory for all of its runs. `run_id` is `last` or a prefix of an id.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kensemble.exceptions import KensembleError
from kensemble.ledger.database import Ledger, escape_surrogates
from kensemble.ledger.runs import RunRow, find_run, read_details, select_runs, update_run
from kensemble.ledger.snapshot import Snapshot
from kensemble.ledger.submissions import SubmissionRow, select_submissions


@dataclass(frozen=True)
class RunRecord(RunRow):
    report: Any = None  # the build's record as JSON data, with the library versions
    snapshot: Any = None
    submissions: tuple[SubmissionRow, ...] = ()


def list_runs(registry_path: Path, limit: int | None = None) -> list[RunRow]:
    """Return up to `limit` runs, newest first."""
    rows = select_runs(Ledger.from_path(registry_path), limit=limit)
    if not rows and not registry_path.exists():
        raise KensembleError(f"{registry_path}: no such registry or directory")
    return rows


def show_run(registry_path: Path, run_id: str) -> RunRecord:
    """Return a run with its report, snapshot and submissions."""
    ledger = Ledger.from_path(registry_path)
    row = find_run(ledger, run_id)
    report, stored_snapshot = read_details(ledger, row.id)
    snapshot = Snapshot.from_dict(stored_snapshot, f"the record of run {row.id}")
    submissions = tuple(select_submissions(ledger, "run", row.id))
    return RunRecord(**vars(row), report=report, snapshot=snapshot, submissions=submissions)


def set_note(registry_path: Path, run_id: str, text: str) -> RunRow:
    """Set a run's note; empty `text` removes it."""
    return _update_run(registry_path, run_id, {"note": escape_surrogates(text) or None})


def set_scores(
    registry_path: Path, run_id: str, public: float | None, private: float | None, clear: bool = False
) -> RunRow:
    """Set a run's leaderboard scores. A score that is None is kept, or removed if `clear` is true."""
    scores = {key: value for key, value in (("public", public), ("private", private)) if clear or value is not None}
    if not scores:
        raise KensembleError("give the public score, --private, or --clear")
    if not all(value is None or math.isfinite(value) for value in scores.values()):
        raise KensembleError("a score must be a finite number")
    return _update_run(registry_path, run_id, scores)


def _update_run(registry_path: Path, run_id: str, changes: dict[str, Any]) -> RunRow:
    ledger = Ledger.from_path(registry_path)
    full_id = find_run(ledger, run_id).id
    update_run(ledger, full_id, **changes)
    return find_run(ledger, full_id)
