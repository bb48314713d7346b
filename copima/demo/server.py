"""The fake's HTTP server, which runs in a thread, with rate limiting, simulated latency and fault injection."""

import asyncio
import inspect
import random
import socket
import ssl
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from email.utils import formatdate
from typing import Any, Self

import orjson
from aiohttp import web

from copima.demo import graphql_api, rest
from copima.demo.http import DROPPED_CONNECTION, FAULT_RESPONSES, FakeRequest, FakeResponse, HttpError, ServerSettings
from copima.demo.permissions import Viewer
from copima.demo.world import World

Interceptor = Callable[[FakeRequest], FakeResponse | Awaitable[FakeResponse | None] | None]


class FakeGitLab:
    def __init__(self, world: World | None = None, intercept: Interceptor | None = None, **settings: Any) -> None:
        self.world = world or World()
        self.intercept = intercept
        self.settings = ServerSettings(**settings)
        self.request_log: list[FakeRequest] = []
        self._fault_rng = random.Random(self.settings.fault_seed)
        self._request_counts: Counter[tuple[Any, int]] = Counter()

    @property
    def url(self) -> str:
        scheme = "https" if self.settings.certificate else "http"
        return f"{scheme}://127.0.0.1:{self.settings.port}{self.settings.prefix}"

    def start(self) -> Self:
        """Listen on `settings.port`, or on a free port if that is 0. A restart reuses the port."""
        tls_context = None
        if self.settings.certificate:
            tls_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            tls_context.load_cert_chain(self.settings.certificate, self.settings.key or None)
        listener = socket.create_server(("127.0.0.1", self.settings.port))
        self.settings.port = listener.getsockname()[1]
        self._stop_event = asyncio.Event()
        self._worker_semaphore = asyncio.Semaphore(self.settings.workers)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._run_server, args=(listener, tls_context), name="fake-gitlab", daemon=True
        )
        self._thread.start()
        return self

    def stop(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._stop_event.set)
            self._thread.join()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def build_response(self, request: FakeRequest) -> FakeResponse:
        """Return the normal response to the request. An interceptor can call this, and modify the result."""
        try:
            if request.token and request.viewer.user is None and request.path.startswith("/api/"):
                if request.is_graphql:
                    raise graphql_api.create_request_error(401, "Invalid token")
                raise HttpError(401, message="401 Unauthorized")
            return graphql_api.execute_request(request) if request.is_graphql else rest.dispatch_request(request)
        except HttpError as error:
            return error.reply

    def _run_server(self, listener: socket.socket, tls_context: ssl.SSLContext | None) -> None:
        async def serve_requests() -> None:
            runner = web.ServerRunner(web.Server(self._handle_request, access_log=None), shutdown_timeout=0.01)
            await runner.setup()
            await web.SockSite(runner, listener, ssl_context=tls_context).start()
            await self._stop_event.wait()
            await runner.cleanup()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve_requests())

    async def _handle_request(self, http_request: web.BaseRequest) -> web.StreamResponse:
        prefix, path = self.settings.prefix, http_request.rel_url.raw_path
        base_url = (self.settings.link_origin or f"{http_request.scheme}://{http_request.host}") + prefix
        headers = {name.lower(): value for name, value in http_request.headers.items()}
        try:
            body = await http_request.read()
        except ConnectionError:  # the client process was killed
            return web.Response()
        params = dict(http_request.query)
        request = FakeRequest(
            http_request.method, path.removeprefix(prefix), params, headers, body, base_url, self.world, self.settings
        )
        request.viewer = Viewer(self.world.tokens.get(request.token or ""))
        self.request_log.append(request)
        response = (
            await self._create_response(request)
            if path.startswith(prefix)
            else FakeResponse(404, "<html>Not Found</html>")
        )
        request.status = response.status
        if request.is_graphql and isinstance(response.body, dict):
            request.errors = [error.get("message", "") for error in response.body.get("errors", ())]
        return await self._send_response(http_request, response)

    async def _create_response(self, request: FakeRequest) -> FakeResponse:
        intercepted = self.intercept(request) if self.intercept else None
        if response := await intercepted if inspect.isawaitable(intercepted) else intercepted:
            return response
        is_throttled, headers = self._apply_rate_limit(request)
        if is_throttled:
            return replace(FAULT_RESPONSES["429"], headers={"Content-Type": "text/plain"} | headers)
        injects_fault = self._fault_rng.random() < self.settings.faults
        fault = self._fault_rng.choice(sorted(self.settings.fault_kinds)) if injects_fault else None
        if fault in FAULT_RESPONSES:
            return FAULT_RESPONSES[fault]
        async with self._worker_semaphore:
            start_time = time.monotonic()
            response = self.build_response(request)
            if latency_ms := self.settings.request_ms + self.settings.row_ms * request.row_count:
                await asyncio.sleep(latency_ms / 1000 - (time.monotonic() - start_time))
        return replace(response, headers=response.headers | headers, is_truncated=fault == "cut")

    def _apply_rate_limit(self, request: FakeRequest) -> tuple[bool, dict[str, str]]:
        """Return whether the request exceeds the rate limit, and the rate limit headers.

        Windows are fixed and aligned to the epoch. Only RateLimit-Limit is scaled to one minute.
        """
        limit, window, now = self.settings.rate_limit, self.settings.rate_window, self.world.clock.get_time()
        if limit is None:
            return False, {}
        reset_time = (int(now) // window + 1) * window
        self._request_counts[request.viewer.user, reset_time] += 1
        request_count = self._request_counts[request.viewer.user, reset_time]
        headers = {
            "RateLimit-Name": "throttle_authenticated_api" if request.viewer.user else "throttle_unauthenticated_api",
            "RateLimit-Limit": str(-(-limit * 60 // window)),
            "RateLimit-Observed": str(request_count),
            "RateLimit-Remaining": str(max(0, limit - request_count)),
            "RateLimit-Reset": str(reset_time),
        }
        if request_count > limit:
            headers |= {
                "Retry-After": str(reset_time - int(now)),
                "RateLimit-ResetTime": formatdate(reset_time, usegmt=True),
            }
        return request_count > limit, headers if self.settings.rate_headers else {}

    async def _send_response(self, http_request: web.BaseRequest, response: FakeResponse) -> web.StreamResponse:
        if isinstance(response.body, bytes):
            content_type, body = "application/octet-stream", response.body
        elif isinstance(response.body, str):
            content_type, body = "text/html", response.body.encode()
        else:
            content_type, body = "application/json", orjson.dumps(response.body)
        headers = {
            "Content-Type": content_type,
            "Date": formatdate(self.world.clock.get_time(), usegmt=True),
        } | response.headers
        if response.status != DROPPED_CONNECTION.status and not response.is_truncated:
            return web.Response(status=response.status, body=body, headers=headers)
        if transport := http_request.transport:
            if response.is_truncated:
                lines = [f"{name}: {value}" for name, value in (headers | {"Content-Length": len(body)}).items()]
                response_head = "\r\n".join([f"HTTP/1.1 {response.status} OK", *lines, "", ""])
                transport.write(response_head.encode() + body[: len(body) // 2])
            transport.close()
        return web.Response()
