"""The middleware that authenticates requests to GitHub and normalizes its responses."""

import re
import time
from collections.abc import Mapping
from dataclasses import replace

from scrapy import Request
from scrapy.http import Response

from copima.exceptions import UsageError
from copima.gitlab.http import ApiResponse, get_errors
from copima.gitlab.server_info import parse_server_time
from copima.middlewares.base import ApiMiddleware
from copima.middlewares.state import MissingResponse, find_request_state, get_request_state
from copima.network.origin import GITHUB

RATE_LIMIT_MESSAGE = re.compile(r"rate.?limit|abuse detection", re.IGNORECASE)
# GitHub's documentation requires at least one minute, and for exponential backoff.
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 60, 900


class GitHubMiddleware(ApiMiddleware):
    """Processes a response before RateLimitMiddleware, which recognizes a rate limit only by the status 429."""

    def process_request(self, request: Request) -> None:
        if _is_github_request(request):  # these requests follow no redirects
            request.headers["Accept"] = "application/vnd.github+json"
            request.headers["Authorization"] = f"Bearer {self.options.github_token}"

    def process_response(self, request: Request, response: Response) -> Response:
        if not _is_github_request(request) or isinstance(response, MissingResponse):
            return response
        state = get_request_state(request)
        request.headers.pop("Authorization", None)
        api_response = state.response
        assert api_response
        if api_response.status == 401:
            raise UsageError(
                f"{self.options.github} rejected the token (HTTP 401): it is invalid, expired or revoked. "
                "Set GITHUB_TOKEN to a valid one, and run again."
            )
        is_repository_request = state.api_request.path.startswith("/repos/")
        is_api_redirect = api_response.headers.get("location", "").startswith(f"{state.server.base_url}/")
        if response.status in (202, 204):  # these have no body
            state.response = replace(api_response, data={}, error="")
        elif 300 <= response.status < 400 and is_repository_request and is_api_redirect:
            state.response = replace(api_response, status=410, data={"message": "the repository has moved"}, error="")
        elif _is_rate_limited(response, api_response):
            headers = {
                **api_response.headers,
                "retry-after": _get_retry_after(api_response.headers, state.throttle_count),
            }
            state.response, state.origin = ApiResponse(429, headers=headers, error="rate limit exceeded"), None
        return response

    def process_exception(self, request: Request, exception: Exception) -> None:
        if _is_github_request(request):
            request.headers.pop("Authorization", None)


def _is_github_request(request: Request) -> bool:
    return (state := find_request_state(request)) is not None and state.server.server_type is GITHUB


def _is_rate_limited(response: Response, api_response: ApiResponse) -> bool:
    """Return True for GitHub's rate limit responses: a 429, a 403, or a GraphQL error with the status 200."""
    if response.status == 403:
        return (
            api_response.headers.get("x-ratelimit-remaining") == "0"
            or "retry-after" in api_response.headers
            or RATE_LIMIT_MESSAGE.search(response.body.decode(errors="replace")) is not None
        )
    # The message of an error with a path may contain the name of a repository.
    return response.status == 429 or any(
        RATE_LIMIT_MESSAGE.search(f"{error.get('type')} {'' if error.get('path') else error.get('message')}")
        for error in get_errors(api_response.data)
        if response.status == 200
    )


def _get_retry_after(headers: Mapping[str, str], throttle_count: int) -> str:
    if "retry-after" in headers:
        return headers["retry-after"]
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return str(max(1, int(reset) - int(parse_server_time(headers) or time.time())))
    return str(min(MAX_BACKOFF_SECONDS, INITIAL_BACKOFF_SECONDS * 2**throttle_count))
