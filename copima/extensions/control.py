"""The JSON-RPC 2.0 server that controls a running crawl. It uses the setting names of scrapy-jsonrpc."""

import errno
import hmac
import logging
import os
import re
import secrets
import socket
from contextlib import AsyncExitStack
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any, Self

import orjson
from scrapy import signals
from scrapy.crawler import Crawler
from scrapy.exceptions import NotConfigured
from scrapy.settings import BaseSettings

from copima.cluster import jsonrpc
from copima.cluster.control import Endpoint
from copima.config import values
from copima.config.catalog import OPTIONS
from copima.exceptions import UsageError
from copima.extensions.progress import ProgressExtension
from copima.signals import rate_limit_changed
from copima.spiders.api import ApiSpider

if TYPE_CHECKING:
    from aiohttp import web

logger = logging.getLogger(__name__)
MAX_REQUEST_BYTES = 64 * 1024
UNAUTHORIZED_ERROR = -32001


def _get_setting(settings: BaseSettings, name: str, default: str) -> str:
    """Return the setting or, because `copima crawl` has no -s, the environment variable of the same name."""
    value = settings.get(name, os.environ.get(name))
    return str(value).strip() if value not in (None, "") else default


def _create_listener(host: str, ports: str) -> socket.socket:
    try:
        address = ip_address("127.0.0.1" if host.lower() == "localhost" else host.strip("[]"))
    except ValueError:
        address = None
    if not address or not address.is_loopback:
        raise UsageError(
            "JSONRPC_HOST must be a loopback address, such as 127.0.0.1. For remote access, use an SSH tunnel."
        )
    match = re.fullmatch(r"[\[(]?(\d{1,5})(?:\s*[,-]\s*(\d{1,5}))?[\])]?", ports)
    if not match or not int(match[1]) <= int(match[2] or match[1]) <= 65535:
        raise UsageError("JSONRPC_PORT must be a port, a range such as 6080,7030, or 0 for any free port.")
    family, cause = socket.AF_INET6 if address.version == 6 else socket.AF_INET, None
    for port in range(int(match[1]), int(match[2] or match[1]) + 1):
        try:
            return socket.create_server((str(address), port), family=family)
        except OSError as error:
            cause = os.strerror(error.errno or errno.EINVAL)
    raise UsageError(f"Cannot listen on {host}, port {ports}: {cause}. Choose another JSONRPC_PORT, or 0 for any.")


class JsonRpcControl:
    def __init__(self, spider: ApiSpider) -> None:
        self._spider, self._crawler = spider, spider.crawler
        self._token = secrets.token_urlsafe(32)
        self._requests_per_second = spider.options.rate_limit
        self._exit_stack = AsyncExitStack()
        self._methods: jsonrpc.Methods = {
            "status": self.get_status,
            "stats": self.get_stats,
            "pause": self.pause_crawl,
            "resume": self.resume_crawl,
            "stop": self.stop_crawl,
            "set_rate_limit": self.set_rate_limit,
        }

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        enabled = _get_setting(crawler.settings, "JSONRPC_ENABLED", "false").lower()
        if enabled in values.FALSE_VALUES or not isinstance(crawler.spider, ApiSpider):
            raise NotConfigured
        extension = cls(crawler.spider)
        crawler.signals.connect(extension._start_server, signals.spider_opened)
        crawler.signals.connect(extension._stop_server, signals.engine_stopped)
        return extension

    async def _start_server(self) -> None:
        from aiohttp import web  # the import takes 0.2 s, so it is deferred until JSON-RPC is enabled

        settings = self._crawler.settings
        with self._spider.handle_errors():
            if _get_setting(settings, "JSONRPC_ENABLED", "").lower() not in values.TRUE_VALUES:
                raise UsageError("JSONRPC_ENABLED must be true or false.")
            listener = _create_listener(
                _get_setting(settings, "JSONRPC_HOST", "127.0.0.1"), _get_setting(settings, "JSONRPC_PORT", "0")
            )
            application = web.Application(client_max_size=MAX_REQUEST_BYTES)
            application.router.add_post("/", self._handle_request)
            runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
            await runner.setup()
            self._exit_stack.push_async_callback(runner.cleanup)
            site = web.SockSite(runner, listener)
            await site.start()
            endpoint = Endpoint(site.name, self._token, os.getpid(), str(self._spider.options.output.resolve()))
            endpoint_file = self._exit_stack.enter_context(endpoint.publish_file())
            logger.info("Listening for JSON-RPC requests at %s, with the token in %s", site.name, endpoint_file)

    async def _stop_server(self) -> None:
        await self._exit_stack.aclose()

    async def _handle_request(self, request: web.Request) -> web.Response:
        from aiohttp import web

        authorization = request.headers.get("Authorization", "").encode(errors="replace")
        if hmac.compare_digest(authorization, f"Bearer {self._token}".encode()):
            status, message = 200, jsonrpc.handle_message(await request.read(), self._methods)
        else:
            status, message = (
                401,
                jsonrpc.create_error(None, UNAUTHORIZED_ERROR, "Send this crawl's token as a bearer token."),
            )
        if message is None:
            return web.Response(status=204)
        return web.Response(status=status, body=orjson.dumps(message, default=str), content_type="application/json")

    def get_status(self) -> dict[str, Any]:
        progress = self._crawler.get_extension(ProgressExtension)
        return (progress.update_snapshot() if progress else {}) | {"rateLimit": self._requests_per_second}

    def get_stats(self) -> dict[str, Any]:
        return dict(self._crawler.stats.get_stats())

    def pause_crawl(self) -> dict[str, Any]:
        self._crawler.engine.pause()
        return self.get_status()

    def resume_crawl(self) -> dict[str, Any]:
        self._crawler.engine.unpause()
        self._spider.wake_engine()
        return self.get_status()

    def stop_crawl(self) -> dict[str, Any]:
        """Stop gracefully, as Ctrl-C does."""
        self._spider.run_in_background(self._crawler.engine.stop_async())
        return self.get_status() | {"state": "stopping"}

    def set_rate_limit(self, rate: Any) -> dict[str, Any]:
        try:
            self._requests_per_second = values.parse_option_value(OPTIONS["rate_limit"], rate)
        except ValueError as error:
            raise UsageError(f"The rate limit {error}.") from None
        self._crawler.signals.send_catch_log(rate_limit_changed, requests_per_second=self._requests_per_second)
        return self.get_status()
