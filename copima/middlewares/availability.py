"""Tracking of whether a server is available, and waiting for it during an outage."""

import asyncio
import logging
import random
import time
from weakref import WeakSet

from scrapy import Request
from scrapy.crawler import Crawler

from copima.config.options import Options
from copima.exceptions import CopimaError
from copima.middlewares.state import ApiServer, build_request, get_request_state
from copima.middlewares.waiting import report_wait, sleep_unless_stopping

logger = logging.getLogger(__name__)
# The number of consecutive failed health checks that constitutes an outage.
OUTAGE_THRESHOLD = 3
MAX_HEALTH_CHECK_INTERVAL_SECONDS = 15
TRAFFIC_POLL_SECONDS, TRAFFIC_TIMEOUT_SECONDS = 0.02, 10


class AvailabilityMonitor:
    """The state of one server. All times are monotonic, and 0 means never."""

    def __init__(self, server: ApiServer, crawler: Crawler, options: Options) -> None:
        self.last_success_sent_at = 0.0
        self.last_failed_check_at = 0.0
        self.last_gateway_response_at = 0.0
        self.last_outage_ended_at = 0.0
        # Weak, because a user's middleware can replace a request before RetryMiddleware receives its response.
        self.active_requests: WeakSet[Request] = WeakSet()
        self._server, self._crawler, self._options = server, crawler, options
        self._health_check_lock = asyncio.Lock()

    def record_success(self, sent_at: float) -> None:
        self.last_success_sent_at = max(self.last_success_sent_at, sent_at)

    async def wait_for_traffic(self, since: float) -> None:
        """Wait until a request sent after `since` succeeds or none is active. This usually saves a health check."""
        while self.last_success_sent_at <= since and time.monotonic() < since + TRAFFIC_TIMEOUT_SECONDS:
            await sleep_unless_stopping(self._crawler, TRAFFIC_POLL_SECONDS)
            if not self.active_requests:
                return

    async def wait_until_available(self, since: float) -> None:
        """Send health checks until a request sent after `since` has succeeded, for at most --outage-minutes."""
        async with self._health_check_lock:
            started_at, failure_count = time.monotonic(), 0
            while self.last_success_sent_at <= since and (problem := await self._send_health_check()):
                failure_count, self.last_failed_check_at = failure_count + 1, time.monotonic()
                if failure_count >= OUTAGE_THRESHOLD:
                    self._report_outage(problem, failure_count, time.monotonic() - started_at)
                interval = min(MAX_HEALTH_CHECK_INTERVAL_SECONDS, 0.1 * 1.6 ** min(failure_count, 20))
                await sleep_unless_stopping(self._crawler, interval * random.uniform(0.8, 1.2))
            if failure_count >= OUTAGE_THRESHOLD:
                self.last_outage_ended_at = time.monotonic()
                report_wait(self._crawler, "outage", None)
                logger.warning("%s is available again", self._server.base_url)

    async def _send_health_check(self) -> str:
        """Return the cause of the failure, or an empty string if the server is available."""
        request = build_request(self._server.health_check, self._server, self._options.timeout)
        await self._crawler.engine.download_async(request)
        response = get_request_state(request).response
        assert response
        return response.error or ("" if response.status == 200 else response.message)

    def _report_outage(self, problem: str, failure_count: int, elapsed_seconds: float) -> None:
        base_url = self._server.base_url
        if elapsed_seconds > self._options.outage_minutes * 60:
            raise CopimaError(
                f"{base_url} has been down for {elapsed_seconds / 60:.0f} minutes ({problem}). When `copima test` "
                "passes, run the same command again. No stored data is lost."
            )
        report_wait(self._crawler, "outage", f"waiting for the server, which has been down for {elapsed_seconds:.0f} s")
        if failure_count % 10 == OUTAGE_THRESHOLD:
            logger.warning("%s is down (%s). Waiting for it; it is safe to press Ctrl-C", base_url, problem)
