"""Serialization of token refreshes across the concurrent requests of a crawl."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor

from scrapy.crawler import Crawler

from copima.auth.session import AccountSession, TransientRefreshError
from copima.config.options import Options
from copima.exceptions import CopimaError
from copima.middlewares.waiting import raise_if_stopping, report_wait, sleep_unless_stopping

logger = logging.getLogger(__name__)
# The number of consecutive new tokens that the server may reject.
MAX_REJECTED_REFRESHES = 5
PROACTIVE_RETRY_SECONDS, MAX_BACKOFF_SECONDS = 20, 15


class TokenRefresher:
    def __init__(self, session: AccountSession, crawler: Crawler, options: Options) -> None:
        self.session = session
        self.in_flight_count = 0
        self._crawler = crawler
        self._outage_timeout_seconds = options.outage_minutes * 60
        self._lock = asyncio.Lock()
        self._fatal_error: CopimaError | None = None
        self._next_proactive_refresh_at = 0.0
        self._refresh_count_at_last_success = 0
        # Python joins this thread before it exits, so a shutdown cannot occur between the response and the save.
        self._executor = ThreadPoolExecutor(1, "refresh")

    def record_accepted_token(self) -> None:
        self._refresh_count_at_last_success = self.session.refresh_count

    @property
    def _has_too_many_rejections(self) -> bool:
        """True if too many tokens were rejected. Tokens from another process are excluded: they may be expired."""
        return self.session.refresh_count - self._refresh_count_at_last_success >= MAX_REJECTED_REFRESHES

    async def get_token(self) -> str:
        """Return the current token. Wait for a refresh in progress, and start one if the token expires soon."""
        async with self._lock:
            if self._fatal_error:
                raise self._fatal_error
            if self.session.needs_refresh and time.monotonic() >= self._next_proactive_refresh_at:
                try:
                    await self._refresh_token()
                except TransientRefreshError as error:
                    logger.info("The token refresh is postponed: %s", error)
                    self._next_proactive_refresh_at = time.monotonic() + PROACTIVE_RETRY_SECONDS
            if not self.session.token:  # only a refresh token is configured, and the request must not be anonymous
                await self._replace_token("")
            return self.session.token

    async def is_token_valid(self, token: str) -> bool:
        async with self._lock:
            return token == self.session.token and bool(await asyncio.to_thread(self.session.check_token))

    async def replace_token(self, rejected_token: str) -> None:
        """Return when the current token differs from `rejected_token`, or raise if it cannot be replaced."""
        async with self._lock:
            await self._replace_token(rejected_token)

    async def _replace_token(self, rejected_token: str) -> None:
        started_at, failure_count = time.monotonic(), 0
        while self.session.token == rejected_token:
            # A 401 arrives sooner than a result, so a request in flight may still prove that a token was accepted.
            while self._has_too_many_rejections and self.in_flight_count:
                await sleep_unless_stopping(self._crawler, 0.05)
            if self._fatal_error or self._has_too_many_rejections or not self.session.can_refresh:
                raise self._fatal_error or self.session.create_rejection_error()
            try:
                await self._refresh_token()
                return
            except TransientRefreshError as error:
                failure_count += 1
                await self._wait_before_retry(error, failure_count, time.monotonic() - started_at)

    async def _wait_before_retry(
        self, error: TransientRefreshError, failure_count: int, elapsed_seconds: float
    ) -> None:
        if failure_count >= 3 and elapsed_seconds > self._outage_timeout_seconds:
            self._fatal_error = error
            raise error
        if failure_count % 20 == 3:
            logger.warning("Waiting to refresh the token; it is safe to press Ctrl-C. %s", error)
        report_wait(self._crawler, "token", f"waiting {elapsed_seconds:.0f} s for the server to refresh the token")
        try:
            await sleep_unless_stopping(self._crawler, min(MAX_BACKOFF_SECONDS, 0.25 * 2 ** min(failure_count - 1, 10)))
        finally:
            report_wait(self._crawler, "token", None)

    async def _refresh_token(self) -> None:
        raise_if_stopping(self._crawler)
        try:
            await asyncio.shield(asyncio.wrap_future(self._executor.submit(self.session.refresh_tokens)))
        except TransientRefreshError:
            raise
        except CopimaError as error:
            self._fatal_error = error
            raise
        self._crawler.stats.inc_value("copima/token renewals")
        logger.info("Refreshed the token for %s", self.session.account.host)
