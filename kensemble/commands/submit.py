"""The `submit` command: validate a file or notebook, send it at most once, and wait for its score.

`prepare_submission` makes every check and sends nothing, so the caller can ask for confirmation before
`send_submission`.
"""

import os
import shutil
import zipfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import sleep

import xxhash

from kensemble._utils.formatting import format_path
from kensemble.commands.check_file import check_file
from kensemble.commands.restore import PastRun
from kensemble.commands.sync import match_submissions_to_runs, resolve_competition_slug
from kensemble.data.inputs import compute_file_digest
from kensemble.exceptions import KensembleError
from kensemble.io.temporary import ScratchDirectory
from kensemble.kaggle.competition import CompetitionClient, SubmissionQuota
from kensemble.kaggle.downloads import Handle, pin_version
from kensemble.kaggle.session import KaggleError, KaggleSession
from kensemble.ledger.database import Ledger, escape_surrogates, format_timestamp
from kensemble.ledger.runs import RunRow, select_runs
from kensemble.ledger.snapshot import make_absolute_path
from kensemble.ledger.submissions import (
    DIGEST_PREFIX_LENGTH,
    UNCONFIRMED,
    SubmissionRow,
    create_marker,
    delete_submission,
    reject_duplicates,
    reserve_submission,
    save_submissions,
    select_submissions,
)
from kensemble.registry.paths import FileResolver
from kensemble.registry.resolver import read_registry_config

ZIP_THRESHOLD_BYTES = 8 << 20
_MAX_MESSAGE_LENGTH = 400  # keeps Kaggle's limit on descriptions from truncating the marker
_MIN_LISTING_TIMEOUT_SECONDS = 3
_MAX_LISTING_TIMEOUT_SECONDS = 30
_MAX_POLL_INTERVAL_SECONDS = 15


@dataclass(frozen=True)
class SubmitOptions:
    """What to submit, and how. With no `run_id`, `file` or `notebook`, it is the registry's latest run."""

    run_id: str | None = None
    file: Path | None = None  # with `notebook`, the name of its output file
    notebook: str | None = None
    message: str | None = None
    competition: str | None = None
    plugins: Sequence[Path] = ()
    allow_duplicate: bool = False
    dry_run: bool = False


@dataclass(frozen=True)
class SubmitResult:
    """The field names are `--json` keys."""

    competition: str
    run: str | None
    score: float | None  # the run's held-out score
    file: str
    bytes: int | None
    description: str
    left: int | None  # remaining quota before this submission
    notes: list[str]
    status: str = "not sent"
    ref: int | None = None
    public: float | None = None
    private: float | None = None


@dataclass(frozen=True)
class SubmissionPayload:
    """A validated temporary file, or the name of a notebook's output."""

    display_name: str
    path: Path
    digest: str
    run: RunRow | None
    notebook: Handle | None = None
    notes: list[str] = field(default_factory=list)
    temporary_directory: ScratchDirectory | None = None  # keeps `path` from being deleted


@dataclass(frozen=True)
class PreparedSubmission:
    """A submission that has passed every check. `preview` is the result of a dry run."""

    preview: SubmitResult
    payload: SubmissionPayload
    marker: str
    allow_duplicate: bool
    client: CompetitionClient
    ledger: Ledger


def prepare_submission(registry_path: Path, options: SubmitOptions) -> PreparedSubmission:
    """Check the payload, the competition's settings, earlier submissions and the quota.

    `registry_path` is a registry or its directory. With `options.dry_run`, the ledger is not updated.
    """
    client = CompetitionClient(resolve_competition_slug(registry_path, options.competition))
    ledger = Ledger.from_path(registry_path)
    if options.notebook:
        payload = _create_notebook_payload(registry_path, options, client.session)
    else:
        payload = _create_file_payload(registry_path, options)
    _check_competition_accepts(client, payload)

    listed_rows = match_submissions_to_runs(ledger, client, client.iter_submissions())
    if not options.dry_run:
        save_submissions(ledger, listed_rows)
    if not options.allow_duplicate:
        stored_rows = select_submissions(ledger, "competition", client.slug)
        rows_by_key = {row.key: row for row in (*stored_rows, *listed_rows)}
        reject_duplicates([row for row in rows_by_key.values() if row.digest == payload.digest[:DIGEST_PREFIX_LENGTH]])

    quota = client.get_quota()
    _check_quota(client.slug, quota)
    notes = list(payload.notes)
    if quota.is_total_limit:
        notes.append("the remaining quota is the competition's total limit, which does not reset daily")

    run = payload.run
    message = options.message
    if message is None:
        message = (run.note or run.combine) if run else ""
    message = escape_surrogates(client.session.redact(message))[:_MAX_MESSAGE_LENGTH]
    marker = create_marker(run.id if run else None, payload.digest)
    preview = SubmitResult(
        competition=client.slug,
        run=run.id if run else None,
        score=run.score if run else None,
        file=payload.display_name,
        bytes=None if payload.notebook else payload.path.stat().st_size,
        description=f"{message} {marker}".strip(),
        left=quota.remaining_count,
        notes=notes,
    )
    return PreparedSubmission(preview, payload, marker, options.allow_duplicate, client, ledger)


def send_submission(submission: PreparedSubmission, timeout_seconds: float) -> SubmitResult:
    """Send `submission` once, and wait up to `timeout_seconds` for its score."""
    send_error = _send_once(submission)
    row = _poll_submission(submission, timeout_seconds)
    if row is None:
        raise KensembleError(
            f"{send_error or 'Kaggle reported success'}, and the submission has not appeared in its list. "
            "It was not sent again. `kensemble sync` will find it if it arrived; if not, submit with --again"
        )
    if row.status == "error":
        raise KensembleError(f"Kaggle could not score submission {row.ref}: {row.error or 'it gave no reason'}")
    notes = list(submission.preview.notes)
    if send_error:
        notes.append("the response was lost, but the submission arrived")
    return replace(
        submission.preview, notes=notes, status=row.status, ref=row.ref, public=row.public, private=row.private
    )


def _create_notebook_payload(registry_path: Path, options: SubmitOptions, session: KaggleSession) -> SubmissionPayload:
    handle = pin_version(session, "notebook", Handle.parse(options.notebook or ""))
    output_path = options.file or Path("submission.csv")
    run = PastRun.find(registry_path, options.run_id).row if options.run_id else None
    digest = xxhash.xxh3_128_hexdigest(f"{handle}/{output_path}".encode())
    return SubmissionPayload(f"{output_path} of {handle}", output_path, digest, run, notebook=handle)


def _create_file_payload(registry_path: Path, options: SubmitOptions) -> SubmissionPayload:
    """Validate the file and copy it, so that a concurrent build cannot change what is sent."""
    if options.file and options.run_id:
        raise KensembleError("pass either a run or --file, not both")
    payload_directory = ScratchDirectory()
    restore_directory = ScratchDirectory()
    if options.file:
        past_run = None
        source_path = options.file
    else:
        past_run = PastRun.find(registry_path, options.run_id or "last")
        source_path = past_run.find_or_rebuild_output(restore_directory.path, options.plugins)

    try:
        # Validation and copying read the file separately. Equal digests before and after show that it did not change.
        with ThreadPoolExecutor(1) as pool:
            initial_digest = pool.submit(compute_file_digest, source_path)
            validation = pool.submit(_validate_file, source_path, registry_path, past_run)
            if source_path.suffix.lower() == ".csv" and source_path.stat().st_size >= ZIP_THRESHOLD_BYTES:
                payload_path = payload_directory.path / f"{source_path.name}.zip"
                digest = _zip_file(source_path, payload_path, validation)
            else:
                payload_path = payload_directory.path / source_path.name
                shutil.copyfile(source_path, payload_path)
                digest = compute_file_digest(payload_path)
            notes = validation.result()
        expected_digests = {initial_digest.result(), compute_file_digest(source_path)}
    except OSError as error:
        raise KensembleError(f"{format_path(source_path)}: {error.strerror}") from None
    if past_run:
        expected_digests.add(past_run.row.digest)
    if expected_digests != {digest}:
        raise KensembleError(f"{format_path(source_path)} changed while it was being read; run again")

    if source_path.parent == restore_directory.path:
        notes.append("the run's output file was changed or deleted, so it was restored from the ledger")
    matching_runs = (
        [past_run.row] if past_run else select_runs(Ledger.from_path(registry_path), "digest = ?", digest, limit=1)
    )
    run = matching_runs[0] if matching_runs else None
    return SubmissionPayload(
        payload_path.name, payload_path, digest, run, notes=notes, temporary_directory=payload_directory
    )


def _validate_file(path: Path, registry_path: Path, past_run: PastRun | None) -> list[str]:
    """Check `path` against the registry's sample, or else the run's, and return the notes."""
    registry = read_registry_config(registry_path) if registry_path.is_file() else None
    if registry and registry.sample:
        root_directory = registry_path.parent / os.path.expanduser(registry.root)
        sample_path = FileResolver(root_directory).resolve_inputs(registry.sample, "sample")[0]
        assert isinstance(sample_path, Path)
        return check_file(path, sample_path, registry.id).notes
    if past_run and "sample" in past_run.snapshot.recipe:
        sample_path = make_absolute_path(past_run.snapshot.recipe["sample"], past_run.ledger.directory)
        return check_file(path, sample_path, past_run.id_columns).notes

    # Checking a file against itself still finds blank cells and duplicate ids.
    registry_id_columns = registry.id if registry else ()
    notes = check_file(path, path, past_run.id_columns if past_run else registry_id_columns).notes
    return [*notes, "the registry names no sample, so the header and the ids are not checked against one"]


def _zip_file(source_path: Path, archive_path: Path, validation: Future[list[str]]) -> str:
    """Compress `source_path` and return the digest of the bytes read. Stop early if `validation` fails."""
    digest = xxhash.xxh3_128()
    needs_zip64 = source_path.stat().st_size > zipfile.ZIP64_LIMIT // 2
    with (
        zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(source_path.name, "w", force_zip64=needs_zip64) as member,
        source_path.open("rb") as file,
    ):
        while chunk := file.read(1 << 20):
            if validation.done() and validation.exception():
                break
            digest.update(chunk)
            member.write(chunk)
    return digest.hexdigest()


def _check_competition_accepts(client: CompetitionClient, payload: SubmissionPayload) -> None:
    """Fail before the upload for a submission that Kaggle would reject after it."""
    settings = client.get_settings()
    if settings.is_closed:
        raise KensembleError(f"submissions to '{client.slug}' are disabled")
    if settings.is_notebook_only and not payload.notebook:
        raise KensembleError(
            f"'{client.slug}' accepts only notebooks. Use `kensemble freeze` here and `kensemble apply` in a "
            "notebook, then submit that with --notebook OWNER/NAME"
        )


def _check_quota(slug: str, quota: SubmissionQuota) -> None:
    if quota.remaining_count != 0:
        return
    if quota.is_total_limit:
        raise KensembleError(f"your team has reached the total limit on submissions to '{slug}'")
    raise KensembleError(f"no submissions to '{slug}' are left today; the daily quota resets at 00:00 UTC")


def _send_once(submission: PreparedSubmission) -> KaggleError | None:
    """Record the submission as unconfirmed and send it. Return the error if it may have arrived despite one."""
    client = submission.client
    payload = submission.payload
    upload_token = "" if payload.notebook else client.upload_file(payload.path)
    row = SubmissionRow(
        key=submission.marker,
        competition=client.slug,
        ref=None,
        run=submission.preview.run,
        digest=payload.digest[:DIGEST_PREFIX_LENGTH],
        time=format_timestamp(),
        file=escape_surrogates(payload.path.name),
        description=submission.preview.description,
        status=UNCONFIRMED,
    )
    reserve_submission(submission.ledger, row, submission.allow_duplicate)
    try:
        if payload.notebook:
            client.submit_notebook(payload.notebook, payload.path.as_posix(), row.description)
        else:
            client.submit_upload(upload_token, row.description)
    except KensembleError as error:
        if isinstance(error, KaggleError) and not error.is_rejection:
            return error
        delete_submission(submission.ledger, row.key)
        raise
    return None


def _poll_submission(submission: PreparedSubmission, timeout_seconds: float) -> SubmissionRow | None:
    """Poll until the submission is scored or the timeout expires. Return None if Kaggle never lists it.

    Only the list proves that a submission arrived: Kaggle can report success for one that it dropped.
    """
    listing_timeout_seconds = min(max(timeout_seconds, _MIN_LISTING_TIMEOUT_SECONDS), _MAX_LISTING_TIMEOUT_SECONDS)
    row = None
    elapsed_seconds = 0.0
    interval_seconds = 1.0
    while True:
        with suppress(KaggleError):  # the next poll may succeed
            row = _refresh_submission(submission) or row
        if row is None and elapsed_seconds >= listing_timeout_seconds:
            return None
        if row is not None and (row.status != "pending" or elapsed_seconds >= timeout_seconds):
            return row
        sleep(interval_seconds)
        elapsed_seconds += interval_seconds
        interval_seconds = min(1.5 * interval_seconds, _MAX_POLL_INTERVAL_SECONDS)


def _refresh_submission(submission: PreparedSubmission) -> SubmissionRow | None:
    """Find the submission's marker in Kaggle's list, and save its current state in the ledger."""
    for listed in submission.client.iter_submissions():
        if submission.marker in listed.description:
            rows = match_submissions_to_runs(submission.ledger, submission.client, [listed])
            save_submissions(submission.ledger, rows)
            return rows[0]
    return None
