"""The credentials of one user on one host."""

import hashlib
import re
from dataclasses import dataclass, field
from enum import StrEnum
from urllib.parse import urlsplit

from copima.config.secrets import register_secrets
from copima.exceptions import UsageError


class AccountKind(StrEnum):
    # A personal, group or project access token.
    TOKEN = "token"
    # OAuth2 tokens stored by `copima auth` or `copima account add`.
    OAUTH = "oauth"
    # OAuth2 tokens from environment variables, or the result of refreshing them.
    ENVIRONMENT = "environment"


@dataclass(frozen=True)
class Secrets:
    """The encrypted part of an account. The field names are keys of the stored format."""

    token: str = field(default="", repr=False)
    refresh_token: str = field(default="", repr=False)
    client_id: str = ""
    client_secret: str = field(default="", repr=False)
    redirect_uri: str = ""
    expires_at: float = 0
    renew_at: float = 0
    # The Unix time of a refresh request whose result is unknown, or 0.
    sent_at: float = 0

    def __post_init__(self) -> None:
        register_secrets(self.token, self.refresh_token, self.client_secret)


@dataclass(frozen=True)
class Account:
    host: str
    kind: str  # a value of AccountKind
    secrets: Secrets
    name: str = ""  # empty until the account is stored
    username: str = ""
    # The hash of the refresh token that the user supplied. It finds the current tokens after that one has been used.
    origin: str = ""

    @property
    def remedy(self) -> str:
        """The instruction to show when the server rejects these credentials."""
        if self.kind == AccountKind.ENVIRONMENT:
            return "Set GITLAB_TOKEN and GITLAB_REFRESH_TOKEN to a new pair, or sign in with `copima auth`"
        if self.kind == AccountKind.OAUTH:
            flow_flag = "" if self.secrets.redirect_uri or self.origin else " --device"
            return f"Sign in again with `copima auth --account {self.name}{flow_flag}`"
        next_step = f"store it with `copima account add {self.name}`" if self.name else "set GITLAB_TOKEN to it"
        return f"Create a token with the read_api scope at {get_token_settings_url(self.host)} and {next_step}"


def get_token_settings_url(host: str) -> str:
    return f"{host}/-/user_settings/personal_access_tokens"


def hash_refresh_token(host: str, refresh_token: str) -> str:
    return hashlib.sha256(f"{host} {refresh_token}".encode()).hexdigest()[:32]


def get_default_account_name(username: str, host: str) -> str:
    return re.sub(r"[^\w.@:-]", "_", f"{username}@{urlsplit(host).netloc}").lstrip(".@:-")[:100]


def validate_account_name(name: str) -> str:
    """Return `name` without surrounding whitespace, or raise UsageError."""
    if not re.fullmatch(r"\w[\w.@:-]{0,99}", name.strip()):
        raise UsageError("Invalid account name. Use 1 to 100 letters, digits and the characters . _ - @ :")
    return name.strip()
