"""The middleware that delays requests for the rate limits, and while the crawl is paused."""

import asyncio
import logging
import time
from collections import defaultdict

from scrapy import Request
from scrapy.http import Response

from copima import signals
from copima.middlewares.base import ApiMiddleware
from copima.middlewares.rate_limiter import RateLimiter
from copima.middlewares.state import find_request_state, get_request_state
from copima.middlewares.waiting import report_wait, sleep_unless_stopping
from copima.spiders.api import ApiSpider

logger = logging.getLogger(__name__)
MIN_REPORTED_WAIT_SECONDS, PAUSE_POLL_SECONDS = 3, 0.1


class RateLimitMiddleware(ApiMiddleware):
    def __init__(self, spider: ApiSpider) -> None:
        super().__init__(spider)
        self._requests_per_second = self.options.rate_limit
        # Both by base URL.
        self._limiters: dict[str, RateLimiter] = defaultdict(lambda: RateLimiter(self._requests_per_second))
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._requests_in_flight: set[Request] = set()
        self.crawler.signals.connect(self._set_rate_limit, signals.rate_limit_changed)

    def _set_rate_limit(self, requests_per_second: float) -> None:
        self._requests_per_second = requests_per_second
        for limiter in self._limiters.values():
            limiter.requests_per_second = requests_per_second

    async def process_request(self, request: Request) -> None:
        if not (state := find_request_state(request)):  # a user's request to another host
            return
        base_url, is_reported = state.server.base_url, False
        async with self._locks[base_url]:
            limiter = self._limiters[base_url]
            while seconds := PAUSE_POLL_SECONDS if self.crawler.engine.paused else limiter.acquire_slot():
                client_interval = 1 / self._requests_per_second if self._requests_per_second else 0
                if seconds > MIN_REPORTED_WAIT_SECONDS + client_interval:
                    if not is_reported:
                        logger.warning("The rate limit of %s is exhausted: waiting %d s", base_url, seconds)
                    report_wait(self.crawler, "rate limit", f"waiting {seconds:.0f} s for the server's rate limit")
                    is_reported = True
                await sleep_unless_stopping(self.crawler, min(seconds, 1))
            if is_reported:
                report_wait(self.crawler, "rate limit", None)
        state.sent_at = time.monotonic()
        self._requests_in_flight.add(request)

    def process_response(self, request: Request, response: Response) -> Response:
        if request in self._requests_in_flight:
            self._requests_in_flight.remove(request)
            state = get_request_state(request)
            assert state.response
            self._limiters[state.server.base_url].record_response(state.response.headers, state.response.status == 429)
        return response

    def process_exception(self, request: Request, exception: Exception) -> None:
        if request in self._requests_in_flight:
            self._requests_in_flight.remove(request)
            self._limiters[get_request_state(request).server.base_url].record_missing_response()
