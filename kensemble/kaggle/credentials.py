"""Resolve the user's credentials for both kagglesdk and kagglehub, each of which reads only some locations."""

import base64
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kensemble.exceptions import KensembleError

CREDENTIALS_HINT = "Create a token at kaggle.com/settings and put it in KAGGLE_API_TOKEN or ~/.kaggle/access_token"


@dataclass(frozen=True)
class Credentials:
    """An access token or a username with an API key. With neither, requests are anonymous."""

    token: str | None = field(default=None, repr=False)
    username: str | None = None
    key: str | None = field(default=None, repr=False)
    refresh_token: str | None = field(default=None, repr=False)  # set for an OAuth login
    is_expired: bool = False

    def get_authorization_header(self) -> str | None:
        """Return the value of the HTTP Authorization header, or None for anonymous requests."""
        if self.token:
            return f"Bearer {self.token}"
        if self.key:
            return "Basic " + base64.b64encode(f"{self.username}:{self.key}".encode()).decode()
        return None

    def redact(self, text: str) -> str:
        """Replace each secret in `text` with asterisks. A response can echo the request's headers."""
        header_secret = (self.get_authorization_header() or "").partition(" ")[2]
        for secret in (header_secret, self.key, self.refresh_token):
            if secret:
                text = text.replace(secret, "***")
        return text


def iter_credentials() -> Iterator[Credentials]:
    """Yield the configured credentials in order of precedence, without any network request."""
    for load in (_load_kagglehub_login, _load_access_token, _load_api_key, _load_oauth_login):
        try:
            credentials = load()
        except KensembleError:
            raise
        except Exception as error:  # its message can contain the secret
            raise KensembleError(
                f"cannot read your Kaggle credentials ({type(error).__name__}). {CREDENTIALS_HINT}"
            ) from None
        if credentials is not None:
            yield credentials


def _load_kagglehub_login() -> Credentials | None:
    """Return the credentials that `kagglehub.login()` stored in this process."""
    login = getattr(sys.modules.get("kagglehub.config"), "_kaggle_credentials", None)
    if login is None:
        return None
    return Credentials(token=login.api_key, username=login.username, key=login.key)


def _load_access_token() -> Credentials | None:
    from kagglesdk.kaggle_env import get_access_token_from_env

    try:
        token, _ = get_access_token_from_env()
    except OSError:  # the SDK first tries the variable as a path, and a token can exceed the file name limit
        token = os.environ.get("KAGGLE_API_TOKEN")
        if not token:
            raise
    if not token or token.isspace():
        return None
    return Credentials(token=token.strip())


def _load_api_key() -> Credentials | None:
    username = os.environ.get("KAGGLE_USERNAME")
    key = os.environ.get("KAGGLE_KEY")
    if username and key:
        return Credentials(username=username.strip(), key=key.strip())

    config_directories = [Path("~/.kaggle"), Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "kaggle")]
    if os.environ.get("KAGGLE_CONFIG_DIR"):
        config_directories.insert(0, Path(os.environ["KAGGLE_CONFIG_DIR"]))
    for directory in config_directories:
        path = directory.expanduser() / "kaggle.json"
        if not path.is_file():
            continue
        try:
            config = json.loads(path.read_bytes())
        except ValueError:
            raise KensembleError(f"{path} is not valid JSON. {CREDENTIALS_HINT}") from None
        if config.get("username") and config.get("key"):  # the file may contain only settings
            return Credentials(username=str(config["username"]), key=str(config["key"]))
    return None


def _load_oauth_login() -> Credentials | None:
    """Return the login saved by `kaggle auth login`, without refreshing it."""
    from kagglesdk.kaggle_creds import KaggleCredentials

    login = KaggleCredentials.load(client=None)
    if login is None:
        return None
    # The public get_access_token() would refresh an expired token, which fails offline.
    token = login._access_token
    is_expired = not token or login.access_token_has_expired()
    return Credentials(token=token, refresh_token=login._refresh_token, is_expired=is_expired)
