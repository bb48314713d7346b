"""The ITEM_PROCESSOR. It passes one item per record to the user's pipelines, and the whole batch to copima's."""

import asyncio
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

from scrapy import signals
from scrapy.http import Response
from scrapy.http.request import _active_crawler_scope
from scrapy.pipelines import ItemPipelineManager

from copima.core.tasks import ResponseBatch
from copima.items import create_item
from copima.middlewares.waiting import ShutdownError
from copima.pipelines.base import BatchPipeline
from copima.pipelines.filtering import BatchFilter, PendingOutcomes
from copima.pipelines.hooks import PreWriteHookPipeline
from copima.pipelines.processors import ItemRunner, RecordProcessor, Rejection, apply_concurrently
from copima.records import Record
from copima.spiders.components import find_user_component
from copima.spiders.session import SessionSpider
from copima.streams import StreamKey
from copima.user_code import create_component_error, get_object_name


class RecordPipelineManager(ItemPipelineManager):
    """Runs the pipelines. Without a user's pipeline, hook, feed or signal handler, it creates no items."""

    def __init__(self, *pipelines: Any, **arguments: Any) -> None:
        super().__init__(*pipelines, **arguments)
        assert self.crawler and isinstance(self.crawler.spider, SessionSpider)
        self.spider = self.crawler.spider
        self._max_concurrent_items = max(1, self.crawler.settings.getint("CONCURRENT_ITEMS"))
        self._earlier_pipelines = list(takewhile(lambda each: not isinstance(each, BatchPipeline), pipelines))
        self._batch_pipelines = [pipeline for pipeline in pipelines if isinstance(pipeline, BatchPipeline)]
        later_pipelines = pipelines[len(self._earlier_pipelines) :]
        self._later_processors = [each for pipeline in later_pipelines for each in self._list_processors(pipeline)]
        self._pending_outcomes: PendingOutcomes = {}
        self._unfinished_batches: set[asyncio.Future[None]] = set()
        self._is_closed = False

    @cached_property
    def _earlier_processors(self) -> list[RecordProcessor]:
        """The processors that run before the write. They are listed lazily, because hooks load after pipelines."""
        return [processor for pipeline in self._earlier_pipelines for processor in self._list_processors(pipeline)]

    def describe_processors(self) -> tuple[str, ...]:
        """Return the pipelines and hooks that can modify or drop a record before it is stored."""
        return tuple(processor.description for processor in self._earlier_processors)

    def _list_processors(self, pipeline: Any) -> list[RecordProcessor]:
        if isinstance(pipeline, PreWriteHookPipeline):
            return pipeline.list_processors()
        if isinstance(pipeline, BatchPipeline) or not (method := getattr(pipeline, "process_item", None)):
            return []
        arguments = [self.spider] if method in self._mw_methods_requiring_spider else []
        description = f"the pipeline {get_object_name(pipeline)}"
        return [RecordProcessor(description, lambda item, stream: method(item, *arguments))]

    async def process_batch(self, batch: ResponseBatch, response: Response | None) -> None:
        """Return when the batch is committed and its items are exported. Raise ShutdownError if it is abandoned."""
        if self._is_closed:
            raise ShutdownError
        self._unfinished_batches.add(finished := asyncio.get_running_loop().create_future())
        try:
            with _active_crawler_scope(self.spider.crawler):  # lets a pipeline await a Request
                runner = ItemRunner(self.spider, response)
                await self._store_batch(batch, runner)
                await self._export_batch(batch, runner)
        finally:
            self._unfinished_batches.remove(finished)
            finished.set_result(None)

    async def _store_batch(self, batch: ResponseBatch, runner: ItemRunner) -> None:
        assert self.spider.session
        batch_filter = BatchFilter(self.spider.session, runner, self._earlier_processors, self._pending_outcomes, batch)
        try:
            if self._earlier_processors and not batch.is_filtered:
                await batch_filter.filter_records(self._max_concurrent_items)
            if batch.after_filtering:
                batch.after_filtering(batch)
            for pipeline in self._batch_pipelines:
                await pipeline.process_batch(batch)
        finally:
            batch_filter.release_outcomes()

    async def _export_batch(self, batch: ResponseBatch, runner: ItemRunner) -> None:
        if self._later_processors or runner.has_item_receivers():
            pairs = [
                (StreamKey(record_batch.area_id, record_batch.resource), record)
                for record_batch in batch.record_batches
                for record in record_batch.records
            ]
            await apply_concurrently(partial(self._export_record, runner), pairs, self._max_concurrent_items)
        elif record_count := sum(len(record_batch.records) for record_batch in batch.record_batches):
            self.spider.crawler.stats.inc_value("item_scraped_count", record_count)

    async def _export_record(self, runner: ItemRunner, pair: tuple[StreamKey, Record]) -> None:
        stream, record = pair
        item = await runner.run_processors(self._later_processors, create_item(stream.resource, record), stream)
        if not isinstance(item, Rejection):
            await runner.send_signal(signals.item_scraped, item=item)

    async def open_spider_async(self) -> None:
        """Open the pipelines. An error is deferred to the spider's start: raising would leave the stats unopened."""
        try:
            await super().open_spider_async()
        except Exception as error:
            component = find_user_component(self.spider.settings, error) or "a pipeline"
            self.spider.error = self.spider.error or create_component_error(component, error)

    async def close_spider_async(self) -> None:
        """Await unfinished batches, then close the pipelines. The engine awaits only batches from a response."""
        self._is_closed = True
        await asyncio.gather(*self._unfinished_batches)
        try:
            await super().close_spider_async()
        except Exception as error:
            self.spider.component_errors.add_error(
                find_user_component(self.spider.settings, error) or "a pipeline", error
            )
