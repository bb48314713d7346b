"""The first requests of a run: whether this is a GitLab, whether it accepts the token, and whose token that is."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from math import inf

from copima.exceptions import UsageError
from copima.gitlab.capabilities import UNKNOWN_FIELD_ERROR
from copima.gitlab.http import GRAPHQL_PATH, ApiRequest, ApiResponse, get_error_messages

ADMIN_COMPLEXITY_LIMIT, ANONYMOUS_COMPLEXITY_LIMIT = 300, 200
FIRST_REQUEST_TIMEOUT_SECONDS = 10
CURRENT_USER_PATH = "/api/v4/user"
PING = ApiRequest(GRAPHQL_PATH, {"query": "{currentUser{id}}"}, timeout=20, is_health_check=True)
type SendRequest = Callable[[ApiRequest], Awaitable[ApiResponse]]


@dataclass(frozen=True)
class CurrentUser:
    # The global id.
    id: str
    username: str
    is_admin: bool
    created_at: str | None = None
    # `fetch_token_access` sets the rest. The id of a fine-grained token, or "" for any other token.
    fine_grained_token_id: str = ""
    # Whether REST treats an administrator's token as one. None for other accounts, and if that is unknown.
    is_admin_in_rest: bool | None = None


@dataclass(frozen=True)
class ServerInfo:
    # None without a token.
    user: CurrentUser | None
    version: str | None
    is_enterprise: bool | None
    complexity_limit: int
    server_time: float
    # The server's clock minus the local clock, in seconds.
    clock_offset: int
    # The duration of a small request, and the server's rate limit if it reports one.
    response_seconds: float
    requests_per_minute: int | None
    # The part of `response_seconds` that the server worked on the request, if it reports that.
    runtime_seconds: float | None = None

    @property
    def is_admin(self) -> bool:
        return bool(self.user and self.user.is_admin)

    @property
    def is_fine_grained(self) -> bool:
        return bool(self.user and self.user.fine_grained_token_id)

    @property
    def release(self) -> str:
        return get_server_release(self.version, self.is_enterprise)


def get_server_release(version: str | None, is_enterprise: bool | None) -> str:
    """Return the minor version and the edition, such as 18.9-ee, or "" if the server does not report them."""
    return f"{'.'.join(version.split('.')[:2])}-{'ee' if is_enterprise else 'ce'}" if version else ""


def parse_server_time(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["date"]).timestamp()
    return None


def parse_runtime(headers: Mapping[str, str]) -> float | None:
    """Return X-Runtime: the seconds inside Rails, excluding the wait for a thread (Rack::Runtime)."""
    with suppress(KeyError, ValueError):
        return seconds if 0 < (seconds := float(headers["x-runtime"])) < inf else None
    return None


async def fetch_server_info(send_request: SendRequest, host: str, has_token: bool) -> ServerInfo:
    for edition_field in ("enterprise", ""):  # older servers lack the field
        query = f"{{currentUser{{id username}} metadata{{version {edition_field}}} queryComplexity{{limit}}}}"
        response = await send_request(ApiRequest(GRAPHQL_PATH, {"query": query}, timeout=FIRST_REQUEST_TIMEOUT_SECONDS))
        if not any(map(UNKNOWN_FIELD_ERROR.search, get_error_messages(response.data))):
            break
    received_at = time.time()
    server_time = parse_server_time(response.headers) or received_at
    remedy = "Check that it is valid and has the read_api scope." if has_token else "Set GITLAB_TOKEN."
    if response.status in (401, 403):
        raise UsageError(
            f"{host} refuses {'the token' if has_token else 'visitors without a token'} ({response.message}). {remedy}"
        )
    if not isinstance(data := response.data.get("data") if isinstance(response.data, dict) else None, dict):
        raise UsageError(
            f"{host} does not answer like a GitLab at {GRAPHQL_PATH} ({response.error or response.message}). "
            "Check the address, and whether GitLab is served under a path such as /gitlab."
        )
    identity, metadata, user = data.get("currentUser"), data.get("metadata") or {}, None
    if has_token and not identity:
        raise UsageError(f"{host} does not know the token. {remedy}")
    limit = (data.get("queryComplexity") or {}).get("limit") or ANONYMOUS_COMPLEXITY_LIMIT
    if identity:
        profile_response = await send_request(ApiRequest(CURRENT_USER_PATH))
        profile = (
            profile_response.data if profile_response.status == 200 and isinstance(profile_response.data, dict) else {}
        )
        is_admin = profile.get("is_admin") is True if profile else limit >= ADMIN_COMPLEXITY_LIMIT
        user = CurrentUser(identity["id"], identity["username"], is_admin, profile.get("created_at"))
    version, rate_limit = metadata.get("version"), response.headers.get("ratelimit-limit", "")
    return ServerInfo(
        user,
        version,
        metadata.get("enterprise", version.endswith("-ee") if version else None),
        limit,
        server_time,
        round(server_time - received_at),
        response.seconds,
        int(rate_limit) if rate_limit.isdecimal() else None,
        parse_runtime(response.headers),
    )


async def fetch_token_access(send_request: SendRequest, server: ServerInfo) -> ServerInfo:
    """Return `server` with the properties of the token that make GitLab omit rows without an error."""
    if not server.user:
        return server
    response = await send_request(ApiRequest("/api/v4/personal_access_tokens/self"))  # HTTP 400 for an OAuth token
    token = response.data if isinstance(response.data, dict) else {}
    scopes, is_admin_in_rest = token.get("scopes") or (), None
    is_fine_grained = "granular" in scopes or token.get("error") == "insufficient_granular_scope"
    if server.is_admin and "admin_mode" in scopes:
        is_admin_in_rest = True
    elif server.is_admin:
        # No API reports whether Admin Mode is on, so request a small resource that only administrators may read.
        response = await send_request(ApiRequest("/api/v4/application/appearance"))
        is_admin_in_rest = None if response.error else {200: True, 403: False}.get(response.status)
    token_id = str(token.get("id") or "unknown") if is_fine_grained else ""
    return replace(server, user=replace(server.user, fine_grained_token_id=token_id, is_admin_in_rest=is_admin_in_rest))
