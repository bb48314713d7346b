"""Determination of whether a response came from the API server or from a gateway in front of it.

A gateway here is any proxy, firewall or load balancer. Its 403 or 404 must not be stored as "denied" or "absent".
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from copima.exceptions import UsageError
from copima.gitlab.http import ApiRequest, ApiResponse, get_errors, parse_response
from copima.network.connection import ConnectionConfig

# Callers interpret these statuses as "denied" or "absent".
DENIAL_STATUSES = (401, 402, 403, 404, 410)
# These statuses are retried regardless of their sender.
RETRY_STATUSES = (408, 429)
# lib/api/api_guard.rb, and the OAuth2 endpoints (RFC 6749, section 5.2)
GITLAB_ERROR_CODE = re.compile(r"(invalid|insufficient|unauthorized)_\w+|access_denied|\w+_error")
GENERIC_MESSAGE = re.compile(r"\d{3} (Unauthorized|Forbidden|Not Found)", re.IGNORECASE)
STATUS_KEYS = {"message", "error", "error_description", "errors", "status", "code", "detail"}
# Git's denials are plain text (lib/gitlab/git_access.rb, app/controllers/repositories/git_http_client_controller.rb).
GIT_REFUSAL = re.compile(
    r"HTTP Basic: Access denied|The (project|wiki|group|namespace) you were looking for could not be found"
    r"|You are not allowed to download|(Git access|Pulling) over HTTP is not allowed|Cannot find valid SSO session"
    r"|A repository for this \w+ does not exist yet|Your account has been blocked"
)
GIT_CONTENT_TYPE = "application/x-git-upload-pack-"
HTML_TITLE = re.compile(rb"<title>([^<]{1,200})</title>", re.IGNORECASE)


class Origin(Enum):
    """The evidence of whether the server or a gateway sent a client error or a permanent redirect."""

    # The response has the server's error format and a header that only the server sets.
    CERTAIN = auto()
    # The response has the server's error format, and either the server's other headers or a specific message.
    PROBABLE = auto()
    # The response is consistent with the server's, but a gateway could have produced it.
    UNVERIFIED = auto()
    GATEWAY = auto()


@dataclass(frozen=True)
class ServerType:
    name: str
    host_option: str
    # The first is set only by this type of server. The others are also common elsewhere.
    marker_headers: tuple[str, ...]
    has_error_format: Callable[[int, Mapping[str, Any]], bool]


def _has_gitlab_error_format(status: int, body: Mapping[str, Any]) -> bool:
    """Return True for a REST message that starts with `status` (lib/api/helpers.rb), or a GraphQL error list."""
    return (
        str(body.get("message") or body.get("error")).startswith(str(status))
        or GITLAB_ERROR_CODE.fullmatch(str(body.get("error"))) is not None
        or (body.keys() == {"errors"} and bool(get_errors(body)))
    )


def _has_github_error_format(status: int, body: Mapping[str, Any]) -> bool:
    return "documentation_url" in body or body.get("message") in ("Not Found", "Bad credentials")


GITLAB = ServerType("GitLab", "--host", ("x-gitlab-meta", "x-runtime"), _has_gitlab_error_format)
GITHUB = ServerType("GitHub", "--github", ("x-github-request-id",), _has_github_error_format)


class ResponseVerifier:
    """Parse the responses of one server, and turn those of a gateway into failures."""

    def __init__(self, server_type: ServerType) -> None:
        self._server_type = server_type
        # The marker headers that every GraphQL result has had. A gateway may remove some, so they are learned.
        self._expected_headers: set[str] | None = None

    def parse_response(
        self, request: ApiRequest, status: int, body: bytes, headers: Mapping[str, str], seconds: float
    ) -> tuple[ApiResponse, Origin | None]:
        """Return the response and, if it is a client error, a permanent redirect or a gateway's, its origin."""
        response = parse_response(request, status, body, headers, seconds)
        if request.is_git and status < 500 and status not in RETRY_STATUSES:
            return self._verify_git_response(request, response, body)
        if status == 200 and isinstance(response.data, dict) and isinstance(response.data.get("data"), dict):
            present_headers = headers.keys() & self._server_type.marker_headers
            if self._expected_headers is None:
                self._expected_headers = present_headers
            self._expected_headers &= present_headers
            return response, None
        origin = self._classify_response(request, response)
        return (convert_to_gateway_failure(response, body) if origin is Origin.GATEWAY else response), origin

    def _verify_git_response(
        self, request: ApiRequest, response: ApiResponse, body: bytes
    ) -> tuple[ApiResponse, Origin | None]:
        status, content_type = response.status, response.headers.get("content-type", "")
        is_lfs_result = not request.output_file and isinstance(response.data, dict) and "objects" in response.data
        if status == 200 and (content_type.startswith(GIT_CONTENT_TYPE) or is_lfs_result):
            return response, None
        if status >= 400 and content_type.startswith("text/plain"):
            response.data, response.error = {"message": " ".join(body[:1000].decode(errors="replace").split())}, ""
        message = str(response.data.get("message") or "") if isinstance(response.data, dict) else ""
        if status >= 400 and GIT_REFUSAL.match(message):
            return response, Origin.CERTAIN
        if status >= 400 and message and response.headers.keys() & self._server_type.marker_headers:
            return response, Origin.PROBABLE
        return convert_to_gateway_failure(response, body), Origin.GATEWAY

    def _classify_response(self, request: ApiRequest, response: ApiResponse) -> Origin | None:
        status, lacks_marker = response.status, not (self._expected_headers or set()) <= response.headers.keys()
        if status == 200 and not response.error:
            return Origin.GATEWAY if _is_gateway_success(request, response, lacks_marker) else None
        if status == 301 and not response.error:
            is_api_redirect = "/api/v4/" in response.headers.get("location", "")
            return Origin.UNVERIFIED if is_api_redirect and not lacks_marker else Origin.GATEWAY
        if not 400 <= status < 500 or status in RETRY_STATUSES:
            return None
        exclusive_header, *common_headers = self._server_type.marker_headers
        has_exclusive_header = exclusive_header in response.headers
        if lacks_marker or status == 407 or not (has_exclusive_header or isinstance(response.data, dict)):
            return Origin.GATEWAY
        body = response.data if isinstance(response.data, dict) else {}
        if status in DENIAL_STATUSES and not self._server_type.has_error_format(status, body):
            return Origin.UNVERIFIED if has_exclusive_header else Origin.GATEWAY
        if has_exclusive_header:
            return Origin.CERTAIN
        message = str(body.get("message") or body.get("error"))
        is_specific = message.startswith(str(status)) and not GENERIC_MESSAGE.fullmatch(message)
        return Origin.PROBABLE if is_specific or response.headers.keys() & common_headers else Origin.UNVERIFIED


def _is_gateway_success(request: ApiRequest, response: ApiResponse, lacks_marker: bool) -> bool:
    """Return True for a 200 that contains only a status message, or that means "none" without the server's headers."""
    if request.output_file:
        return lacks_marker and "content-disposition" not in response.headers
    if request.body is None and isinstance(response.data, dict) and response.data:
        return response.data.keys() <= STATUS_KEYS
    return lacks_marker and not response.data


def convert_to_gateway_failure(response: ApiResponse, body: bytes) -> ApiResponse:
    """Return a failure without the status and the data of `response`, so that no caller can act on them."""
    detail = response.message
    if title := HTML_TITLE.search(body[:10_000]):
        detail += f": {' '.join(title[1].decode(errors='replace').split())}"
    return ApiResponse(
        headers=response.headers,
        seconds=response.seconds,
        error=f"a proxy or gateway responded with {detail}",
        is_overloaded=response.is_overloaded,
        gateway_status=response.status,
    )


def raise_for_gateway(
    server_type: ServerType, connection: ConnectionConfig, base_url: str, response: ApiResponse
) -> None:
    """Raise UsageError if `response`, the first from `base_url`, is a redirect or a gateway's rejection."""
    remedy = "Ask the gateway's administrator to allow API requests"
    if server_type is GITLAB and connection.gateway_headers:
        remedy = "Check COPIMA_HEADERS, and that the gateway allows API requests"
    elif server_type is GITLAB:
        remedy = "If the gateway requires credentials, set COPIMA_HEADERS or pass --client-cert"
    if location := response.headers.get("location"):
        target = location.partition("?")[0].removesuffix("/api/graphql").removesuffix("/api/v4/user")
        raise UsageError(
            f"{base_url} redirects to {target[:200]}, and the token is sent only to the configured host. If that is "
            f"your {server_type.name}, pass it with {server_type.host_option}; otherwise it is a gateway. {remedy}."
        )
    # 404 and 405 more probably mean a wrong URL.
    if response.gateway_status >= 400 and response.gateway_status not in (404, 405):
        # A proxy can respond in place of the server only without TLS.
        if base_url.startswith("http:") and (proxy := connection.get_proxy(base_url)):
            remedy = f"Check that the proxy {proxy} allows the server, or add it to no_proxy. {remedy}"
        raise UsageError(
            f"The request to {base_url} did not reach {server_type.name}: {response.error}. "
            f"The token was not checked. {remedy}."
        )
