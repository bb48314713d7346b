"""Calls the user's hooks: before a record is written, after it is written, and for each failure."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from scrapy.exceptions import DropItem, NotConfigured

from copima.core.tasks import ResponseBatch
from copima.hooks import DROP, HookContext
from copima.pipelines.base import BatchPipeline, SessionPipeline
from copima.pipelines.processors import RecordProcessor, convert_to_record
from copima.spiders.mirroring import MirroringSpider
from copima.spiders.session import SessionSpider
from copima.storage.lines import get_record_key
from copima.streams import StreamKey
from copima.user_code import ComponentErrorLog, get_object_name


class _HookPipeline(SessionPipeline):
    spider: MirroringSpider

    def __init__(self, spider: SessionSpider) -> None:
        if not isinstance(spider, MirroringSpider):
            raise NotConfigured
        super().__init__(spider)

    def _create_context(self, area_id: str, resource: str) -> HookContext:
        crawl = self.spider.crawl
        assert crawl
        area, user = crawl.targets.areas.get(area_id), crawl.server.user
        return HookContext(
            str(self.spider.options.host), user.username if user else None, area.path if area else "", area_id, resource
        )


class PreWriteHookPipeline(_HookPipeline):
    """Adapts each `pre_write` hook to a pipeline, so that both have the same rules for drops and errors."""

    def list_processors(self) -> list[RecordProcessor]:
        return [
            RecordProcessor(f"the hook {get_object_name(hook)}", partial(self._call_hook, hook))
            for hook in self.spider.loaded_hooks.pre_write
        ]

    def _call_hook(self, hook: Callable[..., Any], item: Any, stream: StreamKey) -> Any:
        result = hook(record := convert_to_record(item), self._create_context(*stream))
        if result is DROP:
            raise DropItem("pre_write returned DROP")
        return record if result is None else result


class PostWriteHookPipeline(_HookPipeline, BatchPipeline):
    def __init__(self, spider: SessionSpider) -> None:
        super().__init__(spider)
        # Not the spider's log, because these errors do not change the exit code.
        self._errors = ComponentErrorLog()

    async def process_batch(self, batch: ResponseBatch) -> None:
        hooks = self.spider.loaded_hooks
        for records in batch.record_batches if hooks.post_write else ():
            context = self._create_context(records.area_id, records.resource)
            for record in records.records:
                if get_record_key(records.resource, record) in records.written_keys:
                    self._call_hooks(hooks.post_write, record, context)
        for gap in (gap for gap in batch.gaps if gap.reason == "failed" and hooks.on_error):
            self._call_hooks(hooks.on_error, gap, self._create_context(gap.area, gap.resource))

    def _call_hooks(self, hooks: Sequence[Callable[..., object]], argument: Any, context: HookContext) -> None:
        for hook in hooks:
            try:
                hook(argument, context)
            except (Exception, SystemExit) as error:
                self.spider.crawler.stats.inc_value("copima/hook errors")
                self._errors.add_error(f"the hook {get_object_name(hook)}", error)
