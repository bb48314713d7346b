"""Scrapy's feed exports, except that a feed which cannot be written fails the run instead of only being logged."""

import logging
from typing import Self

from scrapy import Spider
from scrapy.crawler import Crawler
from scrapy.exceptions import NotConfigured
from scrapy.extensions.feedexport import FeedExporter, FeedSlot

from copima.exceptions import UsageError
from copima.spiders.api import ApiSpider
from copima.user_code import ComponentError, describe_exception

RERUN_REMEDY = "and run again with -s COPIMA_RESUME=false, so that the feed gets every record. The mirror is intact."


def _replace_traceback(record: logging.LogRecord) -> bool:
    """Log a storage's error, such as a full disk, in one line."""
    if record.exc_info and (error := record.exc_info[1]):
        record.msg, record.args, record.exc_info = f"{record.getMessage()}: {error!r}", None, None
    return True


class CheckedFeedExporter(FeedExporter):
    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        logging.getLogger(FeedExporter.__module__).addFilter(_replace_traceback)
        try:
            return super().from_crawler(crawler)
        except NotConfigured:  # Scrapy has logged the cause
            raise UsageError("FEEDS is invalid, as the log above explains. Correct the feed's options.") from None
        except (ImportError, NameError, TypeError, ValueError) as error:
            raise UsageError(f"FEEDS is invalid: {error}. Correct the feed's options.") from None

    @property
    def _spider(self) -> ApiSpider:
        assert isinstance(self.crawler.spider, ApiSpider)
        return self.crawler.spider

    def open_spider(self, spider: Spider) -> None:
        super().open_spider(spider)
        if len(self.slots) < len(self.feeds):
            self._spider.stop_with_error(UsageError("A feed's URI has an unknown placeholder. Correct it in FEEDS."))

    async def item_scraped(self, item: object, spider: Spider) -> None:
        if not self._spider.error:
            try:
                await super().item_scraped(item, spider)
            except Exception as error:
                self._report_failure(describe_exception(error))

    def _skip(self, slot: FeedSlot) -> None:
        super()._skip(slot)
        self._report_failure(f"{slot.uri} exists, and its mode is create")

    async def _close_slot(self, slot: FeedSlot, spider: Spider) -> None:
        stat_name = f"feedexport/failed_count/{type(slot.storage).__name__}"
        try:
            await super()._close_slot(slot, spider)
        except Exception as error:
            self._report_failure(describe_exception(error))
        if self.crawler.stats.get_value(stat_name):
            self._report_failure("its storage has failed, as the log above explains")

    def _report_failure(self, cause: str) -> None:
        self._spider.stop_with_error(ComponentError(f"A feed cannot be written: {cause}. Correct that, {RERUN_REMEDY}"))
