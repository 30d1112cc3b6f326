"""The `sync` command: copy Kaggle's list of submissions into the ledger and match them to runs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kensemble.data.inputs import compute_file_digest
from kensemble.exceptions import KensembleError
from kensemble.kaggle.competition import CompetitionClient, RemoteSubmission
from kensemble.kaggle.downloads import download_submission
from kensemble.ledger.database import Ledger, escape_surrogates, format_timestamp
from kensemble.ledger.runs import select_runs
from kensemble.ledger.submissions import (
    DIGEST_PREFIX_LENGTH,
    SubmissionRow,
    find_marker,
    save_submissions,
    select_submissions,
)
from kensemble.registry.resolver import read_registry_config

_COMPETITION_PATTERN = re.compile(r"(?:https://(?:www\.)?kaggle\.com/(?:c|competitions)/)?(?P<slug>\w[\w.-]*)/?")
_RUN_ID_PATTERN = re.compile(r"\b[0-9a-f]{8}\b")


@dataclass(frozen=True)
class SyncResult:
    """The field names are `--json` keys."""

    competition: str
    submissions: list[SubmissionRow]  # newest first
    matched: int  # number of submissions that have a run


def sync_submissions(registry_path: Path, competition: str | None = None) -> SyncResult:
    """Save all of the user's submissions in the ledger of `registry_path`, a registry or its directory."""
    ledger = Ledger.from_path(registry_path)
    client = CompetitionClient(resolve_competition_slug(registry_path, competition))
    save_submissions(ledger, match_submissions_to_runs(ledger, client, client.iter_submissions()))
    rows = select_submissions(ledger, "competition", client.slug)
    return SyncResult(client.slug, rows, matched=sum(row.run is not None for row in rows))


def resolve_competition_slug(registry_path: Path, competition: str | None) -> str:
    """Return the slug in `competition`, a slug or URL, which defaults to the registry's key of that name."""
    if not competition and not registry_path.is_dir():
        competition = read_registry_config(registry_path).competition
    if not competition:
        raise KensembleError("no competition is set: add `competition: SLUG` to the registry, or pass --competition")
    match = _COMPETITION_PATTERN.fullmatch(competition)
    if match is None:
        raise KensembleError(f"'{competition}' is not a competition slug, the last part of the competition's URL")
    return match["slug"]


def match_submissions_to_runs(
    ledger: Ledger, client: CompetitionClient, submissions: Iterable[RemoteSubmission]
) -> list[SubmissionRow]:
    """Convert `submissions` to ledger rows with their run ids.

    A submission is matched by its marker; else by its digest, if a run's file has the same size; else by a run id in
    its file name or description.
    """
    runs = select_runs(Ledger(ledger.directory))  # of every registry that shares the ledger, newest first
    run_ids = {run.id for run in runs}
    run_sizes = {run.bytes for run in runs}
    earliest_run_id_by_digest = {run.digest[:DIGEST_PREFIX_LENGTH]: run.id for run in runs}
    stored_digests = {row.key: row.digest for row in select_submissions(ledger, "competition", client.slug)}
    submissions_by_ref = {submission.ref: submission for submission in submissions}

    rows: dict[str, SubmissionRow] = {}
    for ref, submission in sorted(submissions_by_ref.items()):
        marker = find_marker(submission.description)
        if marker and marker[0] not in rows:  # a repeated marker comes from a copied description
            key = marker[0]
            digest = marker["digest"]
            candidate_ids = [marker["run"], earliest_run_id_by_digest.get(digest)]
        else:
            key = str(ref)
            digest = stored_digests.get(key)
            if digest is None and submission.byte_count in run_sizes:
                digest = _download_digest(client, ref)
            if digest is not None:
                candidate_ids = [earliest_run_id_by_digest.get(digest)]
            elif marker is None:
                candidate_ids = _RUN_ID_PATTERN.findall(f"{submission.file_name} {submission.description}")
            else:
                candidate_ids = []
        rows[key] = SubmissionRow(
            key=key,
            competition=client.slug,
            ref=ref,
            run=next((run_id for run_id in candidate_ids if run_id in run_ids), None),
            digest=digest,
            time=format_timestamp(submission.submitted_at),
            file=escape_surrogates(submission.file_name),
            description=escape_surrogates(submission.description),
            status=submission.status,
            error=escape_surrogates(submission.error_message) if submission.error_message else None,
            public=submission.public_score,
            private=submission.private_score,
        )
    return list(rows.values())


def _download_digest(client: CompetitionClient, ref: int) -> str | None:
    """Return the digest prefix of submission `ref`, or None if Kaggle no longer serves its file."""
    try:
        return compute_file_digest(download_submission(client.session, ref))[:DIGEST_PREFIX_LENGTH]
    except KensembleError:
        return None
