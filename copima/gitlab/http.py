"""API requests and responses, independent of the transport."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from copima.gitlab.capabilities import is_validation_error

GRAPHQL_PATH = "/api/graphql"
MAX_PAGE_SIZE = 100
# A list that has returned this many more pages than rows is assumed to be endless.
MAX_EMPTY_PAGES = 500


@dataclass
class ApiRequest:
    """A request to the API: a POST if it has `body` or `raw_body`, and a GET otherwise."""

    # A path under the server's base URL or, for a download from object storage, an absolute URL.
    path: str
    body: dict[str, Any] | None = None
    # Retry for longer, because the request cannot be split. Otherwise it fails early, and the caller splits it.
    use_extended_retries: bool = True
    # The request is part of one that failed repeatedly, so its failure does not indicate an outage.
    is_split_retry: bool = False
    # Seconds to wait before the first attempt.
    delay: float = 0
    max_bytes: int = 0
    timeout: float = 0
    # The file to stream the response body into. Only such a request follows redirects.
    output_file: Path | None = None
    # A 301 is a valid response.
    may_have_moved: bool = False
    # The request is a health check, which is not retried.
    is_health_check: bool = False
    # For an endpoint of Git or Git LFS, whose errors are not in the API's format. It follows no redirect.
    is_git: bool = False
    raw_body: bytes | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def get_url(self, base_url: str) -> str:
        return self.path if self.path.startswith(("http://", "https://")) else base_url + self.path


@dataclass
class ApiResponse:
    """`error` describes the failure if the server gave no usable response; otherwise `data` is the parsed body.

    A client error in `status` is the server's own. The response of a proxy or gateway has the status 0 and an `error`.
    """

    status: int = 0
    data: Any = None
    headers: Mapping[str, str] = field(default_factory=dict)
    seconds: float = 0
    error: str = ""
    # The request exceeded a time or size limit, so a smaller one may succeed where a retry will not.
    is_overloaded: bool = False
    is_too_large: bool = False
    # The HTTP status that a proxy or gateway sent in place of the server, for error messages.
    gateway_status: int = 0

    @property
    def message(self) -> str:
        """The HTTP status and the server's error message."""
        data = self.data if isinstance(self.data, dict) else {}
        text = (
            data.get("error_description")
            or data.get("error")
            or data.get("message")
            or "; ".join(get_error_messages(data))
        )
        return f"HTTP {self.status}" + (f": {str(text)[:300]}" if text else "")


def get_errors(data: Any) -> list[dict[str, Any]]:
    """Return the GraphQL errors in a parsed response body."""
    errors = data.get("errors") if isinstance(data, dict) else None
    if not isinstance(errors, list):
        return []
    return [error if isinstance(error, dict) else {"message": error} for error in errors]


def get_error_messages(data: Any) -> list[str]:
    """Return the first five distinct GraphQL error messages."""
    return list(dict.fromkeys(str(error.get("message")) for error in get_errors(data)))[:5]


def parse_json(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        # orjson rejects the whole body for one invalid byte or lone surrogate. Replace those with U+FFFD.
        text = json.dumps(json.loads(body.decode(errors="replace")), ensure_ascii=False)
        return orjson.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def parse_response(
    request: ApiRequest, status: int, body: bytes, headers: Mapping[str, str], seconds: float
) -> ApiResponse:
    """Parse a response. The status 200 does not imply success: sign-in pages and GraphQL errors have it too."""
    response = ApiResponse(status, None, headers, seconds, is_overloaded=status in (413, 504))
    if request.output_file and status == 200:
        # GitLab never serves a user's file as inline HTML, so this is a gateway's page.
        if headers.get("content-type", "").startswith("text/html") and "content-disposition" not in headers:
            response.error = "HTTP 200 with an HTML page instead of the file"
        return response
    if request.may_have_moved and status == 301:
        return response
    try:
        response.data = parse_json(body)
    except ValueError, RecursionError:
        response.error = f"HTTP {status} with a body that is not JSON"
        return response
    if status >= 500 or status in (408, 429) or 300 <= status < 400:
        response.error = response.message
    elif request.path == GRAPHQL_PATH and status == 200:
        has_data = isinstance(response.data, dict) and isinstance(response.data.get("data"), dict)
        if not has_data and not any(map(is_validation_error, get_error_messages(response.data))):
            response.error = response.message
    return response
