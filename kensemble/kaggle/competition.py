"""Read a competition's settings, quota and submissions, and create submissions."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from kensemble.kaggle.downloads import COMPETITION_SERVICE, Handle
from kensemble.kaggle.session import TIMEOUT_SECONDS, KaggleError, KaggleSession, create_request

_PAGE_SIZE = 50


@dataclass(frozen=True)
class CompetitionSettings:
    is_notebook_only: bool
    is_closed: bool


@dataclass(frozen=True)
class SubmissionQuota:
    remaining_count: int | None  # None if unknown, as before a team's first submission
    is_total_limit: bool  # whether the lifetime limit, not the daily one, determines remaining_count


@dataclass(frozen=True)
class RemoteSubmission:
    """A submission as Kaggle lists it."""

    ref: int
    submitted_at: datetime  # UTC
    file_name: str
    byte_count: int
    description: str
    status: str  # pending, complete or error
    error_message: str | None
    public_score: float | None
    private_score: float | None


class CompetitionClient:
    """Requests about the competition `slug`, made as the signed-in user."""

    def __init__(self, slug: str) -> None:
        self.slug = slug
        self.session = KaggleSession()

    def get_settings(self) -> CompetitionSettings:
        def send_request() -> Any:
            return self._api.get_competition(self._create_request("ApiGetCompetitionRequest"))

        response = self.session.call_with_retries(f"look up '{self.slug}'", send_request)
        return CompetitionSettings(response.is_kernels_submissions_only, response.submissions_disabled)

    def get_quota(self) -> SubmissionQuota:
        def send_request() -> SubmissionQuota:
            body = {"competitionName": self.slug}
            limits = self.session.post_json(COMPETITION_SERVICE, "GetSubmissionLimits", body).json()
            # Kaggle omits zeros, and all counts are zero for a user who has no team yet.
            is_known = any(limits.get(name) for name in ("numAllowedNow", "numToday", "numTotal"))
            remaining_count = int(limits.get("numAllowedNow") or 0) if is_known else None
            return SubmissionQuota(remaining_count, bool(limits.get("limitedByTotal")))

        return self.session.call_with_retries("read the submission quota", send_request)

    def iter_submissions(self) -> Iterator[RemoteSubmission]:
        """Yield the user's submissions, fetching each page when it is reached."""
        page_token = ""
        fetched_tokens = set()
        while page_token not in fetched_tokens:  # the last page's next token is empty, like the first token
            fetched_tokens.add(page_token)
            page = self._fetch_submission_page(page_token)
            for submission in page.submissions or ():
                yield self._convert_submission(submission)
            page_token = page.next_page_token

    def upload_file(self, path: Path) -> str:
        """Upload `path` and return the token for `submit_upload`. An upload uses no quota."""

        def send_request() -> str:
            import requests

            file_status = path.stat()
            request = self._create_request(
                "ApiStartSubmissionUploadRequest",
                file_name=path.name,
                content_length=file_status.st_size,
                last_modified_epoch_seconds=int(file_status.st_mtime),
            )
            upload = self._api.start_submission_upload(request)
            with path.open("rb") as file:  # the URL is signed and must not receive the credentials
                response = requests.put(upload.create_url, file, timeout=TIMEOUT_SECONDS)
            if response.status_code not in (200, 201):
                raise requests.HTTPError(response=response)
            return upload.token

        return self.session.call_with_retries(f"upload {path.name}", send_request)

    def submit_upload(self, upload_token: str, description: str) -> None:
        request = self._create_request(
            "ApiCreateSubmissionRequest", blob_file_tokens=upload_token, submission_description=description
        )
        self._create_submission(lambda: self._api.create_submission(request))

    def submit_notebook(self, notebook: Handle, file_name: str, description: str) -> None:
        request = self._create_request(
            "ApiCreateCodeSubmissionRequest",
            kernel_owner=notebook.owner,
            kernel_slug=notebook.slug,
            kernel_version=notebook.version,
            file_name=file_name,
            submission_description=description,
        )
        self._create_submission(lambda: self._api.create_code_submission(request))

    @property
    def _api(self) -> Any:
        return self.session.client.competitions.competition_api_client

    def _create_submission(self, send_request: Callable[[], Any]) -> None:
        """Send the request without retries: it is not idempotent, so a duplicate would use quota."""
        response = self.session.call_once("submit", send_request)
        if response.ref <= 0:
            raise KaggleError(f"Kaggle returned no submission id: {self.session.redact(response.message)}")

    def _create_request(self, type_name: str, **fields: Any) -> Any:
        from kagglesdk.competitions.types import competition_api_service

        return create_request(getattr(competition_api_service, type_name), competition_name=self.slug, **fields)

    def _fetch_submission_page(self, page_token: str) -> Any:
        def send_request() -> Any:
            request = self._create_request("ApiListSubmissionsRequest", page_size=_PAGE_SIZE, page_token=page_token)
            return self._api.list_submissions(request)

        return self.session.call_with_retries(f"list your submissions to '{self.slug}'", send_request)

    def _convert_submission(self, submission: Any) -> RemoteSubmission:
        return RemoteSubmission(
            ref=submission.ref,
            submitted_at=submission.date or datetime(1970, 1, 1),
            file_name=self.session.redact(submission.file_name),
            byte_count=submission.total_bytes,
            description=self.session.redact(submission.description),
            status=submission.status.name.lower(),
            error_message=self.session.redact(submission.error_description) or None,
            public_score=_parse_score(submission.public_score),
            private_score=_parse_score(submission.private_score),
        )


def _parse_score(text: str) -> float | None:
    """Return the score, or None if `text` is empty or not a finite number."""
    try:
        score = float(text)
    except ValueError:
        return None
    return score if math.isfinite(score) else None
