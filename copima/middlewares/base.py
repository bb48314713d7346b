"""The base class of copima's downloader middlewares."""

from typing import Self

from scrapy.crawler import Crawler

from copima.spiders.api import ApiSpider, get_api_spider


class ApiMiddleware:
    """A middleware that reads the spider's configuration, and communicates only through RequestState and signals."""

    def __init__(self, spider: ApiSpider) -> None:
        self.crawler = spider.crawler
        self.options = spider.options
        self.connection = spider.connection

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        return cls(get_api_spider(crawler))

    def increment_stat(self, name: str) -> None:
        self.crawler.stats.inc_value(f"copima/{name}")
