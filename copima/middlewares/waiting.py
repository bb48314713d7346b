"""Waits that are cancelled at shutdown and reported through signals."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from scrapy.core.engine import EngineState
from scrapy.crawler import Crawler
from scrapy.exceptions import IgnoreRequest

from copima import signals

SHUTDOWN_POLL_SECONDS = 0.2


class ShutdownError(IgnoreRequest):
    """The crawl is stopping. The tasks of this request remain open for the next run."""


def raise_if_stopping(crawler: Crawler) -> None:
    if crawler.engine.state not in (EngineState.SPIDER_OPEN, EngineState.RUNNING):  # `scrapy shell` never starts it
        raise ShutdownError


async def sleep_unless_stopping(crawler: Crawler, seconds: float) -> None:
    """Sleep for `seconds`, or raise ShutdownError as soon as the engine stops."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    raise_if_stopping(crawler)
    while (remaining_seconds := deadline - loop.time()) > 0:
        await asyncio.sleep(min(SHUTDOWN_POLL_SECONDS, remaining_seconds))
        raise_if_stopping(crawler)


@contextmanager
def suspend_request(crawler: Crawler) -> Iterator[None]:
    """Exclude the current request from the spider's concurrency limit."""
    crawler.signals.send_catch_log(signals.request_suspended)
    try:
        yield
    finally:
        crawler.signals.send_catch_log(signals.request_resumed)


def report_wait(crawler: Crawler, cause: str, description: str | None) -> None:
    """Show `description` in the progress display, replacing any earlier one for `cause`. None removes it."""
    crawler.signals.send_catch_log(signals.wait_changed, cause=cause, description=description)
