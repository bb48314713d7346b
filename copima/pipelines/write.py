"""Commits each batch's records to their files, and then acknowledges its tasks."""

import asyncio

from copima.core.tasks import ResponseBatch
from copima.middlewares.waiting import ShutdownError
from copima.pipelines.base import BatchPipeline
from copima.spiders.session import SessionSpider

GROUP_COMMIT_DELAY_SECONDS = 0.05


class WritePipeline(BatchPipeline):
    """Batches that arrive close together, or while a commit is being synced, share one commit."""

    def __init__(self, spider: SessionSpider) -> None:
        super().__init__(spider)
        self._queued_batches: list[ResponseBatch] = []
        self._latest_commit: asyncio.Task[None] | None = None

    async def process_batch(self, batch: ResponseBatch) -> None:
        if not self._queued_batches:
            self._latest_commit = asyncio.create_task(self._commit_queued_batches(self._latest_commit))
        self._queued_batches.append(batch)
        assert self._latest_commit
        await asyncio.shield(self._latest_commit)
        if not batch.is_committed:
            raise ShutdownError

    async def _commit_queued_batches(self, previous_commit: asyncio.Task[None] | None) -> None:
        # Follow-up tasks become ready with the commit, so it is not delayed while a connection is idle.
        delay = asyncio.sleep(GROUP_COMMIT_DELAY_SECONDS * self.spider.is_busy)
        await asyncio.gather(delay, *filter(None, [previous_commit]))
        batches, self._queued_batches = self._queued_batches, []
        if self.spider.session and not self.spider.error:
            with self.spider.handle_errors():
                await self.session.commit_batches(batches)
