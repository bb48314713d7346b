"""Examples of users' Scrapy components. The commands under test import this module."""

import asyncio
import json
import os
import random
import signal
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

import scrapy
from itemadapter import ItemAdapter
from scrapy.exceptions import DropItem, IgnoreRequest

from copima.items import IssueItem


class DropConfidential:
    def process_item(self, item):
        if ItemAdapter(item).get("confidential"):
            raise DropItem("confidential")
        return item


class DropMatching:
    """Drops the records in which a string field has one of the values in $DROP."""

    def process_item(self, item):
        if not set(os.environ["DROP"].split(",")).isdisjoint(v for v in item.values() if isinstance(v, str)):
            raise DropItem("it matches")
        return item


class DropDuplicates:
    def __init__(self):
        self.seen = set()

    def process_item(self, item):
        identity = (
            item.resource,
            item.get("_area"),
            item.get("path") or item.get("id") or item["name"],
            item.get("id"),
        )
        if identity in self.seen:
            raise DropItem("duplicate")
        self.seen.add(identity)
        return item | {"unique": uuid4()}


class AddFields:
    def process_item(self, item):
        if isinstance(item, IssueItem):
            adapter = ItemAdapter(item)
            adapter["titleLength"] = len(adapter["title"])
            adapter["seenAt"] = datetime(2025, 1, 2, tzinfo=UTC)
            adapter["reviewer"] = dict(adapter["author"])
        return item


class SlowDropConfidential(DropConfidential):
    """Finishes its items out of order, and kills the process at item number $KILL_AT."""

    item_count = 0

    async def process_item(self, item):
        await asyncio.sleep(random.uniform(0, 0.004))
        self.item_count += 1
        if self.item_count == int(os.environ.get("KILL_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().process_item(item)


class AddServerVersion:
    async def process_item(self, item):
        if item.resource in ("projects", "issues"):
            response = await scrapy.Request(f"{os.environ['GITLAB_HOST']}/api/v4/version", dont_filter=True)
            item["version"] = response.json()["version"]
        return item


class FailOnConfidential:
    def process_item(self, item):
        if item.get("confidential") or item.get("fullPath") == os.environ.get("FAIL_PATH", ""):
            raise OSError("the database is unreachable")
        return item


class ForgetReturn:
    def process_item(self, item):
        if not item.get("confidential"):
            return item
        return None


class FailOnOpen:
    def open_spider(self):
        raise OSError("the database is unreachable")


class FailOnClose:
    def close_spider(self):
        raise OSError("the database is unreachable")


class FailOnRequest:
    def process_request(self, request):
        if b"issues" in request.body:
            raise OSError("the database is unreachable")


class FailOnResponse:
    def process_response(self, request, response):
        raise OSError("the database is unreachable")


class FailOnSpiderInput:
    def process_spider_input(self, response):
        raise OSError("the database is unreachable")


class FailOnConstruction:
    def __init__(self):
        raise OSError("the database is unreachable")


class FailOnSignal:
    @classmethod
    def from_crawler(cls, crawler):
        crawler.signals.connect((extension := cls()).export_item, scrapy.signals.item_scraped)
        return extension

    def export_item(self, item):
        raise OSError("the database is unreachable")


class StatsWriter:
    """Writes the stats to stats.json."""

    @classmethod
    def from_crawler(cls, crawler):
        crawler.signals.connect((extension := cls()).write_stats, scrapy.signals.spider_closed)
        return extension

    def write_stats(self, spider):
        Path("stats.json").write_text(json.dumps(spider.crawler.stats.get_stats(), default=str))


class SignalWriter:
    """Writes the class and the id of each signal's item to signals.jsonl."""

    @classmethod
    def from_crawler(cls, crawler):
        extension = cls()
        crawler.signals.connect(extension.write_scraped, scrapy.signals.item_scraped)
        crawler.signals.connect(extension.write_dropped, scrapy.signals.item_dropped)
        return extension

    async def write_scraped(self, item, response, spider):
        self._write_line("scraped", item)

    def write_dropped(self, item, response, exception, spider):
        self._write_line(str(exception), item)

    def _write_line(self, event, item):
        with Path("signals.jsonl").open("a") as file:
            print(json.dumps({"event": event, "class": type(item).__name__, "id": item.get("id")}), file=file)


class IgnoreIssueRequests:
    def process_request(self, request):
        if b"issues(" in request.body:
            raise IgnoreRequest


class AddLabelFromOtherHost:
    async def process_item(self, item):
        if item.resource == "projects":
            response = await scrapy.Request(os.environ["OTHER_URL"], dont_filter=True)
            item["label"] = response.css("b::text").get()
        return item
