"""Sends one item through the user's pipelines and hooks, and reports the outcome with Scrapy's item signals."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from inspect import isawaitable
from typing import Any, NamedTuple

from itemadapter import ItemAdapter
from pydispatch.dispatcher import getAllReceivers, liveReceivers  # type: ignore[import-untyped]
from pydispatch.robustapply import robustApply  # type: ignore[import-untyped]
from scrapy import signals
from scrapy.exceptions import DropItem
from scrapy.extensions.corestats import CoreStats
from scrapy.http import Response
from scrapy.utils.defer import ensure_awaitable
from twisted.python.failure import Failure

from copima.items import RESOURCE_FIELD
from copima.middlewares.waiting import raise_if_stopping
from copima.records import Record
from copima.spiders.api import ApiSpider
from copima.streams import StreamKey
from copima.user_code import get_object_name

logger = logging.getLogger(__name__)


class RecordProcessor(NamedTuple):
    """A user's pipeline or hook. `process` returns the item or an awaitable of it, or raises DropItem."""

    description: str
    process: Callable[[Any, StreamKey], Any]


class Rejection(NamedTuple):
    """A processor has dropped an item, or has failed on it."""

    description: str
    exception: BaseException

    @property
    def is_drop(self) -> bool:
        return isinstance(self.exception, DropItem)


def convert_to_record(item: Any) -> Record:
    record = dict(item) if isinstance(item, dict) else ItemAdapter(item).asdict()
    record.pop(RESOURCE_FIELD, None)
    return record


async def apply_concurrently[T](function: Callable[[T], Awaitable[None]], values: Sequence[T], limit: int) -> None:
    """Await `function` for each value, at most `limit` at a time. Calls that never suspend share a single task."""
    iterator, errors = iter(values), list[Exception]()

    async def consume_values() -> None:
        try:
            for value in iterator:
                await function(value)
        except Exception as error:
            errors.append(error)

    tasks: list[asyncio.Task[None]] = []
    while len(tasks) < limit:
        tasks.append(asyncio.create_task(consume_values(), eager_start=True))
        if tasks[-1].done():
            break
    await asyncio.gather(*tasks)
    if errors:
        raise errors[0]


class ItemRunner:
    """Processes the items of one response like Scrapy's scraper, but without a task per item and signal."""

    def __init__(self, spider: ApiSpider, response: Response | None) -> None:
        self._spider, self._crawler, self._response = spider, spider.crawler, response
        self._receivers: dict[object, list[Any]] = {}  # by signal

    async def run_processors(self, processors: Iterable[RecordProcessor], item: Any, stream: StreamKey) -> Any:
        """Return the processed item, or a Rejection."""
        result = item
        for description, process in processors:
            try:
                result = process(result, stream)
                if not isinstance(result, dict) and isawaitable(result):
                    result = await ensure_awaitable(result)
                if not (isinstance(result, dict) or ItemAdapter.is_item(result)):
                    raise TypeError(f"it returned {type(result).__name__} instead of the item")
            except (Exception, SystemExit) as error:
                return await self.reject_item(item, stream, Rejection(description, error))
        return result

    async def reject_item(self, item: Any, stream: StreamKey, rejection: Rejection) -> Rejection:
        """Report `rejection`. Unlike Scrapy, do not log `item`, which the user may not want written to disk."""
        description, error = rejection
        if isinstance(error, DropItem):
            level = getattr(error, "log_level", None) or self._crawler.settings["DEFAULT_DROPITEM_LOG_LEVEL"]
            level = logging.getLevelNamesMapping()[level.upper()] if isinstance(level, str) else level
            logger.log(level, "One of the %s was dropped by %s: %s", stream.resource, description, error)
            await self.send_signal(signals.item_dropped, item=item, exception=error)
        else:
            raise_if_stopping(self._crawler)  # the shutdown may be the cause, so the task stays open
            self._spider.component_errors.add_error(description, error)
            await self.send_signal(signals.item_error, item=item, failure=Failure(error))  # type: ignore[no-untyped-call]
        return rejection

    def increment_stat(self, name: str) -> None:
        self._crawler.stats.inc_value(name)

    def list_receivers(self, signal: object) -> list[Any]:
        if signal not in self._receivers:
            self._receivers[signal] = list(liveReceivers(getAllReceivers(self._crawler, signal)))
        return self._receivers[signal]

    def has_item_receivers(self) -> bool:
        """Return True if anything but the item counter receives `item_scraped`."""
        owners = (getattr(receiver, "__self__", None) for receiver in self.list_receivers(signals.item_scraped))
        return any(type(owner) is not CoreStats for owner in owners)

    async def send_signal(self, signal: object, **arguments: Any) -> None:
        arguments |= {"signal": signal, "sender": self._crawler, "spider": self._spider, "response": self._response}
        for receiver in self.list_receivers(signal):
            try:
                if (result := robustApply(receiver, **arguments)) is not None:
                    await ensure_awaitable(result)
            except Exception as error:
                self._spider.component_errors.add_error(f"the signal handler {get_object_name(receiver)}", error)
