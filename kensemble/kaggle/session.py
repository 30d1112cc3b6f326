"""Send requests to Kaggle with the timeouts, retries, credential fallback and error messages that the SDK lacks."""

import re
import traceback
from collections.abc import Callable
from functools import cached_property
from importlib import metadata
from time import sleep
from typing import Any, TypeVar

from kensemble import __version__
from kensemble.exceptions import KensembleError
from kensemble.kaggle.credentials import CREDENTIALS_HINT, Credentials, iter_credentials

T = TypeVar("T")
TIMEOUT_SECONDS = (10, 120)  # connect, read
_MINIMUM_VERSIONS = {"kagglesdk": "0.1.20", "kagglehub": "1.0.0"}
_MAX_ATTEMPTS = 4
_MAX_RETRY_DELAY_SECONDS = 60
_MAX_REASON_LENGTH = 400
_HINT_BY_STATUS = {
    401: f"Your credentials were rejected. {CREDENTIALS_HINT}",
    403: "Check the spelling of the name, and that you have accepted the competition's rules on its page",
    404: "Check the spelling of the name",
    429: "Too many requests; try again later",
}


class KaggleError(KensembleError):
    """A failed request. `status` is the HTTP status, or None if no readable response arrived."""

    def __init__(self, message: str, status: int | None = None, retry_after_seconds: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_seconds = retry_after_seconds

    @property
    def is_rejection(self) -> bool:
        """Whether the request certainly had no effect."""
        return self.status is not None and 400 <= self.status < 500 and self.status != 408

    @property
    def is_retryable(self) -> bool:
        """Whether the same request can succeed after a short delay."""
        is_transient = self.status == 429 or not self.is_rejection
        return is_transient and self.retry_after_seconds <= _MAX_RETRY_DELAY_SECONDS


class KaggleSession:
    """An authenticated SDK client. Nothing is imported or read until the first request."""

    def __init__(self, allow_anonymous: bool = False) -> None:
        self._allow_anonymous = allow_anonymous
        self._untried_credentials = iter_credentials()
        self._rejected_credentials: list[Credentials] = []

    @cached_property
    def credentials(self) -> Credentials:
        """The credentials in use. They are replaced when Kaggle rejects them."""
        _check_client_versions()
        credentials = next(self._untried_credentials, None)
        if credentials is None and not self._allow_anonymous:
            raise KensembleError(f"no Kaggle credentials found. {CREDENTIALS_HINT}")
        return credentials or Credentials()

    @cached_property
    def client(self) -> Any:
        """The kagglesdk client, which sends the current `credentials` with each request."""
        return _create_client(self._authorize_request)

    def call_once(self, action: str, send_request: Callable[[], T]) -> T:
        """Call `send_request`, repeating it only if Kaggle rejected the credentials and others are available.

        `action` completes the sentence "cannot ..." in the error message.
        """
        while True:
            credentials = self.credentials
            try:
                return self._call_api(action, send_request)
            except KaggleError as error:
                # A private resource answers 403 or 404 to a request that counts as anonymous.
                is_unauthorized = error.status == 401 or (credentials.is_expired and error.status in (403, 404))
                replacement = self._find_replacement_credentials() if is_unauthorized else None
                if replacement is None:
                    raise
                self._rejected_credentials.append(credentials)
                self.credentials = replacement

    def call_with_retries(self, action: str, send_request: Callable[[], T]) -> T:
        """Call the idempotent `send_request`, retrying transient failures with exponential backoff."""
        for attempt in range(1, _MAX_ATTEMPTS):
            try:
                return self.call_once(action, send_request)
            except KaggleError as error:
                if not error.is_retryable:
                    raise
                sleep(error.retry_after_seconds or 2**attempt / 4)
        return self.call_once(action, send_request)

    def post_json(self, service: str, method: str, body: dict[str, Any]) -> Any:
        """Call an endpoint that kagglesdk 0.1.20 has no wrapper for, and return the streamed `requests.Response`."""
        from kagglesdk.common.types.file_download import FileDownload

        return self.client.http_client().call(service, method, _JsonRequest(body), FileDownload)

    def redact(self, text: str) -> str:
        """Remove from `text` every secret that this session has sent."""
        for credentials in (self.credentials, *self._rejected_credentials):
            text = credentials.redact(text)
        return text

    def _authorize_request(self, request: Any) -> Any:
        header = self.credentials.get_authorization_header()
        if header is not None:
            request.headers["Authorization"] = header
        return request

    def _find_replacement_credentials(self) -> Credentials | None:
        """Refresh an OAuth login, or else return the next credentials in order of precedence."""
        from kagglesdk.kaggle_creds import KaggleCredentials

        if self.credentials.refresh_token is None:
            return next(self._untried_credentials, None)

        def refresh_login() -> Credentials:
            login = KaggleCredentials.load(_create_client(authorize=None))
            login.refresh_access_token()
            return Credentials(token=login.get_access_token())

        return self._call_api("refresh your Kaggle login", refresh_login)

    def _call_api(self, action: str, send_request: Callable[[], T]) -> T:
        try:
            return send_request()
        except KensembleError:
            raise
        except Exception as error:
            raise self._translate_error(action, error) from None

    def _translate_error(self, action: str, error: Exception) -> KensembleError:
        """Describe `error` without the HTTP library's message, which can contain a header or a signed URL."""
        import requests

        if isinstance(error, requests.HTTPError) and error.response is not None:
            return self._translate_error_response(action, error.response)
        if _is_kagglehub_rejection(error):
            return KensembleError(f"cannot {action}: {self.redact(str(error))[:_MAX_REASON_LENGTH]}")
        if isinstance(error, requests.ConnectionError | requests.Timeout):
            reason = "no response from Kaggle; check the connection"
        elif isinstance(error, OSError) and error.strerror:
            reason = self.redact(error.strerror)
        else:
            reason = f"Kaggle's client failed with {type(error).__name__}; a newer kagglesdk may help"
        return KaggleError(f"cannot {action}: {reason}")

    def _translate_error_response(self, action: str, response: Any) -> KaggleError:
        status, reason = _parse_error_body(response)
        retry_after_seconds = _parse_retry_after(response)
        sentences = [f"cannot {action}: Kaggle returned HTTP {status}"]
        if reason:
            sentences.append(self.redact(reason)[:_MAX_REASON_LENGTH].rstrip("."))
        if status in _HINT_BY_STATUS:
            sentences.append(_HINT_BY_STATUS[status])
        if retry_after_seconds:
            sentences.append(f"Retry after {retry_after_seconds:.0f} seconds")
        return KaggleError(". ".join(sentences), status, retry_after_seconds)


class _JsonRequest(dict[str, Any]):
    """A request body with the one method that the SDK's HTTP client calls."""

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


def create_request(request_type: Callable[[], T], **fields: Any) -> T:
    """Create an SDK request with `fields` set. The SDK's constructors take no arguments."""
    request = request_type()
    for name, value in fields.items():
        setattr(request, name, value)
    return request


def _create_client(authorize: Callable[[Any], Any] | None) -> Any:
    """Create an SDK client whose requests time out, with `authorize` as their `requests` auth hook."""
    from kagglesdk import KaggleClient
    from requests.adapters import HTTPAdapter

    class TimeoutHTTPAdapter(HTTPAdapter):
        def send(self, *arguments: Any, **options: Any) -> Any:
            options["timeout"] = TIMEOUT_SECONDS
            return super().send(*arguments, **options)

    # An explicit api_token disables the SDK's own credential lookup.
    client = KaggleClient(api_token="", user_agent=f"kensemble/{__version__}")
    http_session = client.http_client().__enter__()._session
    http_session.auth = authorize
    for scheme in ("http://", "https://"):
        http_session.mount(scheme, TimeoutHTTPAdapter())
    return client


def _is_kagglehub_rejection(error: Exception) -> bool:
    """Return whether kagglehub itself raised `error` for a permanent cause, such as an input it cannot attach."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_from_kagglehub = frame.f_globals["__name__"].startswith("kagglehub.")
    return is_from_kagglehub and not isinstance(error, OSError) and type(error).__name__ != "DataCorruptionError"


def _parse_error_body(response: Any) -> tuple[int, str]:
    """Return the status and the reason. Some errors arrive as HTTP 200 with the real status in the body."""
    try:
        body = response.json()
        if isinstance(body.get("error"), dict):
            body = body["error"]
        status = response.status_code if response.status_code >= 400 else int(body["code"])
        return status, str(body.get("message", ""))
    except (ValueError, AttributeError, LookupError, TypeError):
        return response.status_code, ""


def _parse_retry_after(response: Any) -> float:
    """Return the seconds that the Retry-After header gives as a number or an HTTP date, or 0."""
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    try:
        return Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except (InvalidHeader, ValueError, OverflowError):
        return 0


def _check_client_versions() -> None:
    for package, minimum_version in _MINIMUM_VERSIONS.items():
        install_command = f"pip install '{package}>={minimum_version}'"
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            raise KensembleError(f"access to Kaggle requires {package}: {install_command}") from None
        if _parse_version(version) < _parse_version(minimum_version):
            raise KensembleError(f"{package} {version} is too old; upgrade it: {install_command}")


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
