"""Connects a CrawlSession to Scrapy: its task batches become requests, and their results go to the item pipelines."""

import gc
import logging
from typing import Protocol, cast

from scrapy import Request
from scrapy.http import Response
from scrapy.settings import BaseSettings
from twisted.python.failure import Failure

from copima.core.session import CrawlSession
from copima.core.tasks import ResponseBatch
from copima.core.transports import TaskBatch
from copima.gitlab.server_info import ServerInfo, fetch_server_info, fetch_token_access
from copima.middlewares.state import get_request_state
from copima.reporting.progress import ProgressTracker
from copima.spiders.api import ApiSpider
from copima.spiders.probing import LoadMonitor
from copima.spiders.settings import apply_pipeline_settings
from copima.steps.setup import CrawlSetup

logger = logging.getLogger(__name__)
MAX_UNCOMMITTED_BATCH_COUNT = 10


class BatchProcessor(Protocol):
    """The interface of the ITEM_PROCESSOR that the spider uses."""

    def describe_processors(self) -> tuple[str, ...]: ...

    async def process_batch(self, batch: ResponseBatch, response: Response | None) -> None: ...


class SessionSpider(ApiSpider):
    """Runs a session. A subclass sets `setup` and `session` in `run`, and resets `session` before closing it."""

    setup: CrawlSetup
    session: CrawlSession | None = None
    progress_tracker: ProgressTracker | None = None
    load_monitor: LoadMonitor | None = None
    # The leased batches that have not passed the pipelines yet, and those of them that await a response.
    _leased_count = 0
    _requested_count = 0

    @classmethod
    def update_settings(cls, settings: BaseSettings) -> None:
        super().update_settings(settings)
        apply_pipeline_settings(settings)

    async def fetch_server_info(self) -> ServerInfo:
        if not self.selected_account:
            logger.warning("No token is set (GITLAB_TOKEN), so only what is public is crawled")
        server = await fetch_server_info(self.send_request, str(self.options.host), bool(self.selected_account))
        # A response is up to a hundred thousand small objects, which the default thresholds would scan many times.
        gc.freeze()
        gc.set_threshold(30_000, 2, 2)
        server = await fetch_token_access(self.send_request, server)
        self.load_monitor = LoadMonitor(self, server)
        self.run_in_background(self.load_monitor.send_probes())
        return server

    @property
    def item_processor(self) -> BatchProcessor:
        return cast(BatchProcessor, self.crawler.engine.scraper.itemproc)

    def has_work(self) -> bool:
        return self.session is not None and not self.session.is_finished

    @property
    def is_busy(self) -> bool:
        """True if the number of requests in flight has reached the concurrency limit."""
        return self._requested_count - self.suspended_request_count >= self._concurrency

    @property
    def _concurrency(self) -> int:
        return self.load_monitor.controller.limit if self.load_monitor else 1

    @property
    def _has_capacity(self) -> bool:
        """True if another batch may start. Batches queued for the pipelines count, as each holds a response."""
        max_leased_count = min(3 * self._concurrency - 2, self._concurrency + MAX_UNCOMMITTED_BATCH_COUNT)
        return not self.is_busy and self._leased_count - self.suspended_request_count < max_leased_count

    def next_request(self) -> Request | None:
        with self.handle_errors():
            while self.session and not self.error and self._has_capacity and (batch := self.session.lease_batch()):
                self._leased_count += 1
                if batch.request:
                    self._requested_count += 1
                    return self.build_request(
                        batch.request,
                        callback=self._parse_response,
                        errback=self._handle_failure,
                        cb_kwargs={"batch": batch},
                    )
                self.run_in_background(self._execute_batch(self.session, batch))
        return None

    async def _execute_batch(self, session: CrawlSession, batch: TaskBatch) -> None:
        with self.handle_errors():
            if self.session:
                await self._process_result(await session.execute_batch(batch), None)

    async def _parse_response(self, response: Response, batch: TaskBatch) -> None:
        assert self.session and response.request
        self._requested_count -= 1
        state = get_request_state(response.request)
        with self.handle_errors():
            assert state.response and self.load_monitor
            self.load_monitor.record_response(state.response, sum(task.cost for task in batch.tasks))
            result, state.response = self.session.parse_response(batch, state.response), None
            self.wake_engine()
            await self._process_result(result, response)

    async def _process_result(self, result: ResponseBatch, response: Response | None) -> None:
        await self.item_processor.process_batch(result, response)
        self._leased_count -= 1
        self.wake_engine()

    def _handle_failure(self, failure: Failure) -> None:
        """End the crawl with `failure`. The retry middleware converts every failed download into a response."""
        if self.crawler.engine.running:
            with self.handle_errors():
                failure.raiseException()
