"""The blocking HTTP client for all requests outside a crawl."""

from collections.abc import Mapping
from dataclasses import dataclass

import httpx

from copima import __version__
from copima.network.connection import ConnectionConfig
from copima.network.transport import create_proxy_error, get_transport_arguments, translate_exceptions

MAX_RESPONSE_BYTES = 8 * 1024 * 1024


@dataclass(frozen=True)
class HttpResponse:
    status: int
    headers: Mapping[str, str]  # with lowercase names
    body: bytes


def send_request(
    connection: ConnectionConfig,
    url: str,
    *,
    timeout_seconds: float,
    headers: Mapping[str, str] | None = None,
    form: Mapping[str, str] | None = None,
    json: object = None,
) -> HttpResponse:
    """Send a GET request, or a POST request if `form` or `json` is given. Raise NetworkError if no response arrives.

    The request is sent exactly once, on a new connection, because a refresh token is single-use. Redirects are not
    followed. The body is truncated after MAX_RESPONSE_BYTES.
    """
    proxy, body = connection.get_proxy(url), bytearray()
    with (
        httpx.HTTPTransport(**get_transport_arguments(connection, url, proxy)) as transport,
        translate_exceptions(connection, url, proxy),
    ):
        request = httpx.Request(
            "GET" if form is None and json is None else "POST",
            url,
            headers={"Accept": "application/json", "User-Agent": f"copima/{__version__}"},
            data=form,
            json=json,
            extensions={"timeout": httpx.Timeout(timeout_seconds).as_dict()},
        )
        request.headers.update(headers)
        response = transport.handle_request(request)
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > MAX_RESPONSE_BYTES:
                break
    if proxy and response.status_code == httpx.codes.PROXY_AUTHENTICATION_REQUIRED:
        raise create_proxy_error(proxy, connection.host or request.url.host, "407 Proxy Authentication Required")
    return HttpResponse(response.status_code, dict(response.headers), bytes(body))
