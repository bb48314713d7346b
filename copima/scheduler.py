"""A scheduler backed by the frontier. Scrapy's own deletes a request when it is sent, so a kill loses it."""

from collections import deque
from typing import Self

from scrapy import Request
from scrapy.core.scheduler import BaseScheduler
from scrapy.crawler import Crawler

from copima.spiders.api import WAKE_REQUEST, ApiSpider


class FrontierScheduler(BaseScheduler):
    """Rescheduled requests, such as retries, are kept in memory, because their tasks are still in the frontier."""

    supports_skip_dupefilter_once = True

    def __init__(self, spider: ApiSpider) -> None:
        self._spider = spider
        self._rescheduled_requests: deque[Request] = deque()

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        assert isinstance(crawler.spider, ApiSpider)
        return cls(crawler.spider)

    def has_pending_requests(self) -> bool:
        return bool(self._rescheduled_requests) or self._spider.has_work()

    def enqueue_request(self, request: Request) -> bool:
        if request is not WAKE_REQUEST:
            self._rescheduled_requests.append(request)
        return True

    def next_request(self) -> Request | None:
        return self._rescheduled_requests.popleft() if self._rescheduled_requests else self._spider.next_request()
