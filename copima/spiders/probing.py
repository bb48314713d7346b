"""Connects the ConcurrencyController to Scrapy's downloader: it counts the requests in flight, and sends the probes."""

import asyncio
import logging
import time

from scrapy import Request, signals

from copima.core.concurrency import ConcurrencyController, Constraint, Timing
from copima.gitlab.http import ApiResponse
from copima.gitlab.server_info import PING, ServerInfo, parse_runtime
from copima.spiders.api import ApiSpider

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.1
# The weight of each poll in the average of the requests in flight.
SMOOTHING_WEIGHT = 0.05


class LoadMonitor:
    def __init__(self, spider: ApiSpider, server: ServerInfo) -> None:
        self._spider = spider
        idle_timing = Timing(server.response_seconds, server.runtime_seconds)
        self.controller = ConcurrencyController(spider.options.concurrency, idle_timing, time.monotonic())
        # These have passed the downloader middlewares, so they exclude the requests that wait for the rate limit.
        self._active_requests: set[Request] = set()
        self.probe_count = 0
        self._average_active_count = float(self.controller.limit)
        spider.crawler.signals.connect(self._add_request, signals.request_reached_downloader)
        spider.crawler.signals.connect(self._remove_request, signals.request_left_downloader)

    def _add_request(self, request: Request) -> None:
        self._active_requests.add(request)

    def _remove_request(self, request: Request) -> None:
        self._active_requests.discard(request)

    @property
    def constraint(self) -> Constraint:
        return self.controller.get_constraint(self._average_active_count)

    def record_response(self, response: ApiResponse, work: float) -> None:
        """Report `response` to the controller, and set `response.seconds` to its estimated time on the idle server."""
        if response.status == 200:
            now = time.monotonic()
            self.controller.record_response(work, now - response.seconds, now)
            timing = Timing(response.seconds, parse_runtime(response.headers))
            response.seconds = self.controller.estimate_service_seconds(timing)

    async def send_probes(self) -> None:
        """Send probes until the spider's engine stops."""
        spider, engine = self._spider, self._spider.crawler.engine
        with spider.handle_errors():
            while engine.running and not spider.error:
                active_count = len(self._active_requests)
                self._average_active_count += SMOOTHING_WEIGHT * (active_count - self._average_active_count)
                if not engine.paused and self.controller.is_probe_due(active_count, time.monotonic()):
                    await self._send_probe(active_count)
                await asyncio.sleep(POLL_SECONDS)

    async def _send_probe(self, active_count: int) -> None:
        self.probe_count += 1
        cpu_seconds = time.thread_time()
        response = await self._spider.send_request(PING)
        timing = Timing(response.seconds, parse_runtime(response.headers), time.thread_time() - cpu_seconds)
        active_count = max(active_count, len(self._active_requests))
        if response.status == 200:
            self.controller.record_probe(timing, active_count, time.monotonic())
        else:
            self.controller.record_failed_probe(response.is_overloaded, time.monotonic())
        logger.debug(
            "Probe: %s with %d requests in flight; the limit is %d", timing, active_count, self.controller.limit
        )
        self._spider.wake_engine()
