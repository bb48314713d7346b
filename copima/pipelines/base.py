"""The base classes of copima's item pipelines."""

from typing import Self

from scrapy.crawler import Crawler
from scrapy.exceptions import NotConfigured

from copima.core.session import CrawlSession
from copima.core.tasks import ResponseBatch
from copima.spiders.session import SessionSpider


class SessionPipeline:
    def __init__(self, spider: SessionSpider) -> None:
        self.spider = spider

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        if not isinstance(crawler.spider, SessionSpider):
            raise NotConfigured
        return cls(crawler.spider)

    @property
    def session(self) -> CrawlSession:
        assert self.spider.session
        return self.spider.session


class BatchPipeline(SessionPipeline):
    """A pipeline that processes all records of a response together, which avoids Scrapy's overhead per item."""

    async def process_batch(self, batch: ResponseBatch) -> None:
        raise NotImplementedError
