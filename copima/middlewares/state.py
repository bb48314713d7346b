"""The object in `request.meta` through which the spiders and the middlewares communicate."""

from dataclasses import dataclass
from typing import Any

import orjson
from scrapy import Request
from scrapy.http import Response

from copima.exceptions import CopimaError
from copima.gitlab.http import ApiRequest, ApiResponse
from copima.network.origin import Origin, ServerType

META_KEY = "copima_state"


@dataclass(frozen=True)
class ApiServer:
    """An API that has its own rate limit and availability."""

    base_url: str
    server_type: ServerType
    # A cheap request that succeeds whenever the server is available.
    health_check: ApiRequest


@dataclass
class RequestState:
    api_request: ApiRequest
    server: ApiServer
    # The result of the latest attempt. It is final when the request leaves RetryMiddleware.
    response: ApiResponse | None = None
    # The sender of `response`, if that needs confirmation.
    origin: Origin | None = None
    # The monotonic time at which the rate limiter released the latest attempt.
    sent_at: float = 0
    # The monotonic time of the first of the consecutive failures, or 0.
    failing_since: float = 0
    failure_count: int = 0
    throttle_count: int = 0
    redirect_count: int = 0
    # Set by AuthMiddleware, so that RetryMiddleware sends the request again with the current token.
    needs_resend: bool = False
    was_unauthorized: bool = False
    # The request was sent again to confirm a client error.
    was_repeated: bool = False
    # A user's code has made the request. Its `response` has only the status and the headers, and the data of a 401.
    is_plain: bool = False
    # Why a plain request's 401 is final.
    rejection: CopimaError | None = None


class MissingResponse(Response):
    """The placeholder that RetryMiddleware returns for a request that finally failed without an HTTP response."""


def find_request_state(request: Request) -> RequestState | None:
    """Return the state of `request`. A plain request has one only past PlainRequestMiddleware, if it is to GitLab."""
    return request.meta.get(META_KEY)


def get_request_state(request: Request) -> RequestState:
    state: RequestState = request.meta[META_KEY]
    return state


def build_request(api_request: ApiRequest, server: ApiServer, default_timeout: float, **arguments: Any) -> Request:
    """Return the Scrapy request for `api_request`. `arguments` are passed to the constructor of Request."""
    meta = {META_KEY: RequestState(api_request, server), "download_timeout": api_request.timeout or default_timeout}
    meta |= {"dont_retry": True, "dont_redirect": True}  # Scrapy's middlewares are for plain requests
    if api_request.max_bytes:
        meta["download_maxsize"] = api_request.max_bytes
    if api_request.output_file:
        meta["body_file"] = api_request.output_file
        arguments["headers"] = {"Accept": "*/*"}
    if api_request.body is not None:
        arguments |= {
            "method": "POST",
            "body": orjson.dumps(api_request.body),
            "headers": {"Content-Type": "application/json"},
        }
    elif api_request.raw_body is not None:
        arguments |= {"method": "POST", "body": api_request.raw_body}
    arguments["headers"] = {**arguments.get("headers", {}), **api_request.headers}
    return Request(api_request.get_url(server.base_url), meta=meta, dont_filter=True, **arguments)
