"""Download and cache a notebook's output, a dataset's file or a past submission."""

import io
import logging
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Literal

from kensemble.exceptions import KensembleError
from kensemble.io.atomic import open_atomic_output
from kensemble.io.cache import get_cache_directory
from kensemble.kaggle.credentials import Credentials
from kensemble.kaggle.session import KaggleSession, create_request

ResourceKind = Literal["notebook", "dataset"]
COMPETITION_SERVICE = "competitions.CompetitionApiService"
_SUFFIX_BY_MAGIC_BYTES = {b"PAR1": ".parquet", b"\x1f\x8b": ".csv.gz"}
_HANDLE_PATTERN = re.compile(
    r"(?:https://(?:www\.)?kaggle\.com/(?:code|datasets)/)?"
    r"(?P<owner>\w[\w.-]*)/(?P<slug>\w[\w.-]*)(?:/versions/(?P<version>[1-9]\d{0,8}))?/?"
)


@dataclass(frozen=True)
class Handle:
    """The identifier of a notebook or dataset: `owner/slug` or `owner/slug/versions/N`."""

    owner: str
    slug: str
    version: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Handle":
        match = _HANDLE_PATTERN.fullmatch(text)
        if match is None:
            raise KensembleError(f"'{text}' must have the form owner/name or owner/name/versions/3")
        version = int(match["version"]) if match["version"] else None
        return cls(match["owner"], match["slug"], version)

    def __str__(self) -> str:
        if self.version is None:
            return f"{self.owner}/{self.slug}"
        return f"{self.owner}/{self.slug}/versions/{self.version}"


def pin_version(session: KaggleSession, kind: ResourceKind, handle: Handle) -> Handle:
    """Return `handle` with the latest version filled in if it has no version."""
    if handle.version is not None:
        return handle

    def fetch_latest_version() -> int:
        from kagglesdk.datasets.types.dataset_api_service import ApiGetDatasetRequest
        from kagglesdk.kernels.types.kernels_api_service import ApiGetKernelRequest

        if kind == "dataset":
            request = create_request(ApiGetDatasetRequest, owner_slug=handle.owner, dataset_slug=handle.slug)
            return session.client.datasets.dataset_api_client.get_dataset(request).current_version_number
        request = create_request(ApiGetKernelRequest, user_name=handle.owner, kernel_slug=handle.slug)
        return session.client.kernels.kernels_api_client.get_kernel(request).metadata.current_version_number

    version = session.call_with_retries(f"find the latest version of {handle}", fetch_latest_version)
    return replace(handle, version=version or None)


def download_file(session: KaggleSession, kind: ResourceKind, handle: Handle, file_name: str) -> Path:
    """Return the local path of one file of `handle`. A cached file of a pinned version needs no request."""
    is_outside = file_name.startswith("/") or ".." in PurePosixPath(file_name).parts
    if is_outside or any(character in file_name for character in "\\:*"):
        raise KensembleError(f"'{file_name}' must be the path of one file within the {kind}")

    def send_request() -> Path:
        import kagglehub

        download = kagglehub.notebook_output_download if kind == "notebook" else kagglehub.dataset_download
        with _silence_kagglehub(), _override_kagglehub_credentials(session.credentials):
            return Path(download(str(handle), file_name))

    path = session.call_with_retries(f"download {file_name} of {handle}", send_request)
    if not path.is_file():
        raise KensembleError(f"'{file_name}' of {handle} is a directory; name a file in it")
    return path


def download_submission(session: KaggleSession, ref: int) -> Path:
    """Return the local path of submission `ref`. A cached submission needs no request or credentials."""
    cache_directory = (get_cache_directory() / "submissions").absolute()
    cached_path = next(cache_directory.glob(f"{ref}.*"), None)
    if cached_path is not None:
        return cached_path

    def send_request() -> Path:
        response = session.post_json(COMPETITION_SERVICE, "DownloadSubmission", {"submissionId": ref})
        with response, tempfile.TemporaryFile() as file:
            file.writelines(response.iter_content(1 << 20))
            return _save_submission(file, cache_directory, ref)

    return session.call_with_retries(f"download submission {ref}", send_request)


def _save_submission(file: IO[bytes], directory: Path, ref: int) -> Path:
    """Write `file`, or its only member if it is a zip archive, with the suffix of its format."""
    with ExitStack() as stack:
        if zipfile.is_zipfile(file):
            archive = stack.enter_context(zipfile.ZipFile(file))
            members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
            if len(members) != 1:
                raise KensembleError(f"submission {ref} contains {len(members)} files; expected one")
            file = stack.enter_context(archive.open(members[0]))
        file.seek(0)
        header = file.read(4)
        suffixes = (suffix for magic, suffix in _SUFFIX_BY_MAGIC_BYTES.items() if header.startswith(magic))
        path = directory / f"{ref}{next(suffixes, '.csv')}"
        with open_atomic_output(path) as output:
            output.write(header)
            shutil.copyfileobj(file, output)
    return path


@contextmanager
def _override_kagglehub_credentials(credentials: Credentials) -> Iterator[None]:
    """Make kagglehub use `credentials`, and restore the user's own login afterwards.

    kagglehub takes credentials only through a module variable. With anonymous `credentials` it keeps its own lookup,
    which includes Colab's secrets.
    """
    from kagglehub import config
    from kagglesdk import kaggle_http_client

    previous_login = config._kaggle_credentials
    previous_token_lookup = kaggle_http_client.get_access_token_from_env
    try:
        if credentials.token or credentials.key:
            config._kaggle_credentials = config.KaggleApiCredentials(
                username=credentials.username, key=credentials.key, api_key=credentials.token
            )
            # The SDK would prefer a token from the environment, even a rejected one, to the API key it is given.
            kaggle_http_client.get_access_token_from_env = lambda: (None, None)
        yield
    finally:
        config._kaggle_credentials = previous_login
        kaggle_http_client.get_access_token_from_env = previous_token_lookup


@contextmanager
def _silence_kagglehub() -> Iterator[None]:
    """Discard kagglehub's logs and stdout, which in some modes include the request's headers."""
    logger = logging.getLogger("kagglehub")
    previous_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with redirect_stdout(_NullWriter()):
            yield
    finally:
        logger.setLevel(previous_level)


class _NullWriter(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)
