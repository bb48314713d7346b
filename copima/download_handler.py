"""The Scrapy download handler for HTTP and HTTPS.

It uses the same httpx transports as `copima test`, so both connect identically. Scrapy's default handler supports
neither client certificates nor SOCKS proxies.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path

import httpx
from scrapy import Request
from scrapy.core.downloader.handlers.base import BaseDownloadHandler
from scrapy.crawler import Crawler
from scrapy.exceptions import DownloadCancelledError
from scrapy.http import BodyFileResponse, Response

from copima.network.connection import ConnectionConfig, get_origin
from copima.network.proxies import Proxy, parse_proxy
from copima.network.transport import create_proxy_error, get_transport_arguments, translate_exceptions
from copima.spiders.api import create_storage_error, get_api_spider


class TransportPool:
    """The transports to one origin. Each has one connection, because httpcore scans its whole pool per request."""

    def __init__(self, connection: ConnectionConfig, origin: str, proxy: Proxy | None) -> None:
        self.proxy = proxy
        self.idle_transports: list[httpx.AsyncHTTPTransport] = []
        self._arguments = get_transport_arguments(connection, origin, proxy)

    @contextmanager
    def acquire_transport(self) -> Iterator[httpx.AsyncHTTPTransport]:
        transport = self.idle_transports.pop() if self.idle_transports else httpx.AsyncHTTPTransport(**self._arguments)
        try:
            yield transport
        finally:
            self.idle_transports.append(transport)


class _LatencyTimer:
    """Measures latency from when the request is sent, to exclude the handshakes of a new connection."""

    def __init__(self) -> None:
        self.started_at = time.monotonic()

    async def handle_event(self, event_name: str, details: object) -> None:
        if event_name.endswith(".send_request_headers.started"):
            self.started_at = time.monotonic()


class HttpxDownloadHandler(BaseDownloadHandler):
    def __init__(self, crawler: Crawler) -> None:
        super().__init__(crawler)
        spider = get_api_spider(crawler)
        self._connection = spider.connection
        self._default_max_bytes = crawler.settings.getint("DOWNLOAD_MAXSIZE")
        self._default_timeout_seconds = spider.options.timeout
        # By origin and request.meta["proxy"], which a user's middleware may set.
        self._pools: dict[tuple[str, str | None], TransportPool] = {}

    async def download_request(self, request: Request) -> Response:
        pool = self._get_pool(request)
        proxy, body_file = pool.proxy, request.meta.get("body_file")
        headers = [(name, value) for name, values in request.headers.items() for value in values]
        if not body_file:
            headers.append((b"Accept-Encoding", b"gzip"))
        with pool.acquire_transport() as transport, translate_exceptions(self._connection, request.url, proxy):
            async with asyncio.timeout(request.meta.get("download_timeout") or self._default_timeout_seconds):
                timer = _LatencyTimer()
                http_request = httpx.Request(request.method, request.url, headers=headers, content=request.body)
                http_request.extensions["trace"] = timer.handle_event
                async with aclosing(await transport.handle_async_request(http_request)) as response:
                    request.meta["download_latency"] = time.monotonic() - timer.started_at
                    if proxy and response.status_code == httpx.codes.PROXY_AUTHENTICATION_REQUIRED:
                        raise create_proxy_error(proxy, get_origin(request.url), "407 Proxy Authentication Required")
                    chunks = self._read_chunks(request, response)
                    if body_file:
                        await _write_chunks(chunks, Path(body_file))
                    else:
                        body = b"".join([chunk async for chunk in chunks])
        response_headers = [header for header in response.headers.raw if header[0].lower() != b"content-encoding"]
        if body_file:
            return BodyFileResponse(request.url, response.status_code, response_headers, body_file=body_file)
        return Response(request.url, response.status_code, response_headers, body)

    async def close(self) -> None:
        for pool in self._pools.values():
            while pool.idle_transports:
                await pool.idle_transports.pop().aclose()

    def _get_pool(self, request: Request) -> TransportPool:
        key = origin, explicit_proxy = get_origin(request.url), request.meta.get("proxy")
        if key not in self._pools:
            proxy = (
                parse_proxy(explicit_proxy, "request.meta") if explicit_proxy else self._connection.get_proxy(origin)
            )
            self._pools[key] = TransportPool(self._connection, origin, proxy)
        return self._pools[key]

    async def _read_chunks(self, request: Request, response: httpx.Response) -> AsyncIterator[bytes]:
        """Yield the body, decompressed unless it is a file. Raise DownloadCancelledError if it is too large."""
        max_bytes = request.meta.get("download_maxsize", self._default_max_bytes) or float("inf")
        size_error, byte_count = DownloadCancelledError(f"The response is larger than {max_bytes} bytes"), 0
        if int(response.headers.get("content-length", 0)) > max_bytes:
            raise size_error
        async for chunk in response.aiter_raw() if request.meta.get("body_file") else response.aiter_bytes():
            byte_count += len(chunk)
            if byte_count > max_bytes:
                raise size_error
            yield chunk


async def _write_chunks(chunks: AsyncIterator[bytes], path: Path) -> None:
    """Write `chunks` to `path`. A full disk must stop the crawl, so its OSError must not count as a network error."""
    is_receiving = False
    try:
        with path.open("wb") as file:
            while True:
                is_receiving = True
                chunk = await anext(chunks, None)
                is_receiving = False
                if chunk is None:
                    return
                file.write(chunk)
    except OSError as error:
        if is_receiving:
            raise
        raise create_storage_error(error, path) from None
