"""The add-on that enables copima in any Scrapy project: ADDONS = {"copima.addon.Addon": 0}."""

from collections.abc import Mapping
from typing import Any, Self

from scrapy import Spider
from scrapy.crawler import Crawler
from scrapy.http import JsonRequest
from scrapy.settings import BaseSettings

from copima.exceptions import UsageError
from copima.gitlab.http import GRAPHQL_PATH
from copima.spiders.api import ApiSpider, get_api_spider
from copima.spiders.settings import apply_plain_spider_settings

__all__ = ["Addon", "build_graphql_request", "get_gitlab_url"]
SPIDER_MODULE = "copima.spiders"


class Addon:
    """Adds copima's spiders, and authenticates and rate-limits the other spiders' requests to GitLab."""

    def __init__(self, spider_class: type[Spider]) -> None:
        self._spider_class = spider_class

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        return cls(crawler.spidercls)

    @classmethod
    def update_pre_crawler_settings(cls, settings: BaseSettings) -> None:
        # Of two spiders with the same name, Scrapy runs the later one, which is the project's own.
        if SPIDER_MODULE not in (modules := settings.getlist("SPIDER_MODULES")):
            settings.set("SPIDER_MODULES", [SPIDER_MODULE, *modules], settings.getpriority("SPIDER_MODULES") or 0)

    def update_settings(self, settings: BaseSettings) -> None:
        if not issubclass(self._spider_class, ApiSpider):  # an ApiSpider configures its own components
            apply_plain_spider_settings(settings)


def get_gitlab_url(crawler: Crawler, path: str = "") -> str:
    """Return the URL of `path`, such as /api/v4/version, on the configured GitLab."""
    spider = get_api_spider(crawler)
    if not spider.options.host:
        raise spider.error or UsageError("No GitLab is named. Set GITLAB_HOST, or COPIMA_HOST in the settings.")
    return f"{spider.options.host}/{path.removeprefix('/')}"


def build_graphql_request(
    crawler: Crawler, query: str, variables: Mapping[str, Any] | None = None, **arguments: Any
) -> JsonRequest:
    """Return a request to the configured GitLab. `arguments`, such as `callback`, are those of any Request."""
    data = {"query": query, "variables": dict(variables or {})}
    return JsonRequest(get_gitlab_url(crawler, GRAPHQL_PATH), data=data, **arguments)
