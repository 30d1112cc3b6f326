"""The ledger's `submissions` table: what was sent to Kaggle, or is about to be, and its outcome."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from operator import attrgetter
from typing import Literal

from kensemble.exceptions import KensembleError
from kensemble.ledger.database import Ledger

UNCONFIRMED = "unconfirmed"  # status of a submission that Kaggle has not listed yet
DIGEST_PREFIX_LENGTH = 16
_MARKER_PATTERN = re.compile(
    rf"\[kensemble (?P<run>[0-9a-f]+|file) (?P<digest>[0-9a-f]{{{DIGEST_PREFIX_LENGTH}}}) [0-9a-f]+\]"
)


@dataclass(frozen=True)
class SubmissionRow:
    """One submission. The field names are `--json` keys."""

    key: str  # the marker, or `ref` if the description has no marker
    competition: str
    ref: int | None  # Kaggle's submission id
    run: str | None
    digest: str | None  # prefix of the file's digest
    time: str
    file: str
    description: str
    status: str  # unconfirmed, pending, complete or error
    error: str | None = None
    public: float | None = None
    private: float | None = None


# The SQL columns, in the order of the fields of `SubmissionRow`. They are a stored format.
_COLUMNS = "key, competition, ref, run, digest, time, file, description, status, error, public, private"
_UPSERT_SQL = f"INSERT OR REPLACE INTO submissions ({_COLUMNS}) VALUES ({', '.join('?' * len(fields(SubmissionRow)))})"
_SELECT_SQL = f"SELECT {_COLUMNS} FROM submissions"


def create_marker(run_id: str | None, digest: str) -> str:
    """Return a unique tag for a submission's description, which identifies its run and file."""
    nonce = os.urandom(3).hex()
    return f"[kensemble {run_id or 'file'} {digest[:DIGEST_PREFIX_LENGTH]} {nonce}]"


def find_marker(description: str) -> re.Match[str] | None:
    """Return the last marker in `description`, with the groups `run` and `digest`."""
    matches = list(_MARKER_PATTERN.finditer(description))
    return matches[-1] if matches else None


def select_submissions(ledger: Ledger, column: Literal["competition", "run"], value: str) -> list[SubmissionRow]:
    """Return the submissions whose `column` equals `value`, newest first."""
    with ledger.open_read() as connection:
        rows = connection.execute(f"{_SELECT_SQL} WHERE {column} = ? ORDER BY time DESC", (value,))
        return [SubmissionRow(*row) for row in rows]


def save_submissions(ledger: Ledger, submissions: Iterable[SubmissionRow]) -> None:
    """Insert or replace `submissions` and copy their scores to their runs. The latest score wins."""
    with ledger.open_transaction() as connection:
        for submission in sorted(submissions, key=attrgetter("time")):
            connection.execute(_UPSERT_SQL, astuple(submission))
            connection.execute(
                "UPDATE runs SET public = coalesce(?, public), private = coalesce(?, private) WHERE id = ?",
                (submission.public, submission.private, submission.run),
            )


def reserve_submission(ledger: Ledger, submission: SubmissionRow, allow_duplicate: bool) -> None:
    """Record `submission` before it is sent. One transaction stops two processes from sending the same file."""
    with ledger.open_transaction() as connection:
        if not allow_duplicate:
            rows = connection.execute(
                f"{_SELECT_SQL} WHERE competition = ? AND digest = ?", (submission.competition, submission.digest)
            )
            reject_duplicates([SubmissionRow(*row) for row in rows])
        connection.execute(_UPSERT_SQL, astuple(submission))


def delete_submission(ledger: Ledger, key: str) -> None:
    with ledger.open_transaction() as connection:
        connection.execute("DELETE FROM submissions WHERE key = ?", (key,))


def reject_duplicates(duplicates: Sequence[SubmissionRow]) -> None:
    """Raise if there are `duplicates`, which are earlier submissions of the same file."""
    for duplicate in duplicates:
        if duplicate.status == UNCONFIRMED:
            continue
        outcome = duplicate.status if duplicate.public is None else f"public score {duplicate.public:g}"
        raise KensembleError(
            f"this file was already submitted at {duplicate.time} ({duplicate.error or outcome}); "
            "--again sends it anyway"
        )
    if duplicates:
        raise KensembleError(
            f"this file may already have been submitted at {duplicates[0].time}, though Kaggle does not list it. "
            "Check the competition's page; --again sends it anyway"
        )
