"""The middleware that parses each HTTP response once, for all other components."""

import logging
from pathlib import Path

from scrapy import Request
from scrapy.http import BodyFileResponse, Response

from copima.config.secrets import redact_body
from copima.gitlab.http import ApiResponse, parse_response
from copima.middlewares.base import ApiMiddleware
from copima.middlewares.state import MissingResponse, find_request_state
from copima.network.origin import RETRY_STATUSES, Origin, ResponseVerifier, convert_to_gateway_failure
from copima.spiders.api import ApiSpider

logger = logging.getLogger(__name__)
MAX_ERROR_BODY_BYTES = 100_000


class ResponseParserMiddleware(ApiMiddleware):
    """Set `response` and `origin` in the RequestState, from the body with all secrets redacted."""

    def __init__(self, spider: ApiSpider) -> None:
        super().__init__(spider)
        self._verifiers: dict[str, ResponseVerifier] = {}  # by the name of the server type

    def process_response(self, request: Request, response: Response) -> Response:
        if isinstance(response, MissingResponse) or not (state := find_request_state(request)):
            return response
        if state.is_plain:
            text = _read_body(response).decode(errors="replace") if response.status == 401 else None
            state.response = ApiResponse(response.status, text, _decode_headers(response))
            return response
        body = redact_body(_read_body(response))
        server, status = state.server, response.status
        arguments = (
            state.api_request,
            status,
            body,
            _decode_headers(response),
            request.meta.get("download_latency", 0),
        )
        if request.url.startswith(f"{server.base_url}/api/" if state.redirect_count else f"{server.base_url}/"):
            verifier = self._verifiers.setdefault(server.server_type.name, ResponseVerifier(server.server_type))
            state.response, state.origin = verifier.parse_response(*arguments)
        else:
            # A download was redirected to object storage or a sign-in page, whose errors are not GitLab's denials.
            state.response, state.origin = parse_response(*arguments), None
            if 400 <= status < 500 and status not in RETRY_STATUSES:
                state.response, state.origin = convert_to_gateway_failure(state.response, body), Origin.GATEWAY
        path = state.api_request.path  # the query of an absolute URL is its signature
        url = server.base_url + path if path.startswith("/") else path.partition("?")[0]
        logger.debug("%s %s %s: %d, %d bytes", request.method, url, request.body.decode(), status, len(body))
        return response


def _read_body(response: Response) -> bytes:
    """Return the body. For a response that was streamed to a file, only the start of an error is read."""
    if not isinstance(response, BodyFileResponse):
        return response.body
    if response.status == 200:
        return b""
    with Path(response.body_file).open("rb") as file:
        return file.read(MAX_ERROR_BODY_BYTES)


def _decode_headers(response: Response) -> dict[str, str]:
    return {
        name.decode("latin-1").lower(): b", ".join(values).decode("latin-1")
        for name, values in response.headers.items()
    }
