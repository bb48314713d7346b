"""The base class of copima's spiders: configuration, request construction and error handling."""

import asyncio
import logging
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from scrapy import Request, Spider
from scrapy.crawler import Crawler
from scrapy.settings import BaseSettings
from scrapy.signals import engine_stopped

from copima import signals
from copima.auth.account import Account
from copima.auth.selection import select_account
from copima.config.load import Config
from copima.config.options import Options
from copima.config.secrets import register_secrets
from copima.exceptions import COMPLETE, INCOMPLETE, INTERRUPTED, CopimaError
from copima.gitlab.http import ApiRequest, ApiResponse
from copima.gitlab.server_info import PING
from copima.middlewares.state import ApiServer, build_request, get_request_state
from copima.middlewares.waiting import ShutdownError
from copima.network.connection import ConnectionConfig
from copima.network.origin import GITLAB
from copima.spiders.components import find_user_component
from copima.spiders.ignored_settings import describe_ignored_settings
from copima.spiders.options import load_plain_spider_config, load_spider_config
from copima.spiders.settings import OVERRIDE_PRIORITY, apply_spider_settings
from copima.storage.database import is_corruption_error
from copima.user_code import ComponentErrorLog, create_component_error
from copima.utils import log

logger = logging.getLogger(__name__)
# Scheduling this request makes the engine poll the scheduler, which discards it.
WAKE_REQUEST = Request("data:,", dont_filter=True)
STAND_IN_ATTRIBUTE = "_copima_spider"


def create_storage_error(error: OSError | sqlite3.Error, default_path: Path) -> CopimaError:
    path, cause = getattr(error, "filename", None) or default_path, getattr(error, "strerror", None) or error
    if is_corruption_error(error):
        message = f"The crawl's state was corrupt ({cause}) and is discarded. Run again: it is rebuilt from the files."
    else:
        message = f"Cannot write to {path}: {cause}. Free disk space or fix the permissions, and run again to resume."
    storage_error = CopimaError(message)
    storage_error.__cause__ = error
    return storage_error


class ApiSpider(Spider):
    """A subclass implements `run`, which may await `send_request`, and may supply requests through `next_request`.

    Scrapy stores spider arguments as attributes, so no member may have the name of an option.
    """

    config: Config
    options: Options
    connection: ConnectionConfig
    # Whether the user's pipelines and feeds apply.
    exports_records: ClassVar[bool] = False

    @classmethod
    def update_settings(cls, settings: BaseSettings) -> None:
        super().update_settings(settings)
        for message in describe_ignored_settings(settings) if cls.exports_records else ():
            logger.warning("%s", message)
        apply_spider_settings(settings)
        if not cls.exports_records:  # a pipeline could truncate its own output file when it is opened
            settings.set("ITEM_PIPELINES", {}, OVERRIDE_PRIORITY)

    @classmethod
    def handles_request(cls, request: Request) -> bool:
        """Return False. Scrapy would treat the spider's name as a domain, and pass it the URL of `scrapy fetch`."""
        return False

    @classmethod
    def from_crawler(cls, crawler: Crawler, *args: Any, config: Config | None = None, **kwargs: Any) -> Self:
        spider = super().from_crawler(crawler, *args, **kwargs)
        spider._load_config(lambda: config or load_spider_config(crawler.settings, kwargs))
        if not config:
            spider._report_without_runner()
        options = spider.options
        # Suspended requests use no connection, so the downloader may hold more requests than it sends.
        concurrency_settings = {
            "CONCURRENT_REQUESTS": 4 * options.concurrency + 8,
            "CONCURRENT_REQUESTS_PER_DOMAIN": options.concurrency,
        }
        crawler.settings.setdict(concurrency_settings, OVERRIDE_PRIORITY)
        crawler.signals.connect(spider._handle_suspended_request, signals.request_suspended)
        crawler.signals.connect(spider._handle_resumed_request, signals.request_resumed)
        return spider

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.error: CopimaError | None = None
        # The errors in the user's components after which the crawl has continued.
        self.component_errors = ComponentErrorLog()
        self.is_done = False
        # The number of suspended requests, which wait for a retry or a confirmation.
        self.suspended_request_count = 0
        self._background_tasks: set[asyncio.Task[None]] = set()

    def _load_config(self, load_config: Callable[[], Config]) -> None:
        """Call `load_config`, and defer an error to the start. Scrapy prints a traceback for a constructor's error."""
        try:
            self.config = load_config()
            self.connection = ConnectionConfig.from_options(self.config.options)
        except CopimaError as error:
            self.config, self.connection, self.error = Config(Options()), ConnectionConfig(), error
        self.options = options = self.config.options
        register_secrets(options.token, options.refresh_token, options.oauth_client_secret, options.github_token)

    def _report_without_runner(self) -> None:
        """Report the result in place of `runner`, under Scrapy's own crawl command or in a CrawlerProcess."""
        self._previous_umask = os.umask(0o077)
        log.configure_streams(self.settings, under_scrapyd=hasattr(self, "_job"))
        log.configure_logging(self.settings, self.config)
        self.crawler.signals.connect(self._print_result, engine_stopped)

    def _print_result(self) -> None:
        os.umask(self._previous_umask)
        self.crawler.stats.set_value("copima/exit_code", self.exit_code)
        if self.exit_code:  # Scrapy's command then exits with 1
            self.crawler.stats.set_value("finish_reason_error", True)
        if lines := self.get_summary_lines():
            log.print_status(*lines, exitCode=self.exit_code)
        if self.error:
            log.print_status(f"Error: {self.error}", level=logging.ERROR, exitCode=self.exit_code)

    @cached_property
    def selected_account(self) -> Account | None:
        """The credentials for GitLab, or None for anonymous access. Raises UsageError if they cannot be loaded."""
        return select_account(self.config)

    @cached_property
    def gitlab_server(self) -> ApiServer:
        assert self.options.host
        return ApiServer(self.options.host, GITLAB, PING)

    async def start(self) -> AsyncIterator[Any]:
        with self.handle_errors():
            if self.error:
                raise self.error
            await self.run()
        return
        yield

    async def run(self) -> None:
        raise NotImplementedError

    def has_work(self) -> bool:
        return False

    def next_request(self) -> Request | None:
        return None

    def build_request(self, api_request: ApiRequest, server: ApiServer | None = None, **arguments: Any) -> Request:
        """Return the Scrapy request for `api_request`. `server` defaults to GitLab."""
        return build_request(api_request, server or self.gitlab_server, self.options.timeout, **arguments)

    async def send_request(self, api_request: ApiRequest, server: ApiServer | None = None) -> ApiResponse:
        """Send `api_request` through the downloader middlewares, bypassing the frontier."""
        request = self.build_request(api_request, server)
        await self.crawler.engine.download_async(request)
        response = get_request_state(request).response
        assert response
        return response

    def wake_engine(self) -> None:
        """Make the engine poll the scheduler now instead of at its next heartbeat."""
        if self.crawler.engine.running:
            self.crawler.engine.crawl(WAKE_REQUEST)

    def run_in_background(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    @contextmanager
    def handle_errors(self) -> Iterator[None]:
        """Stop the crawl with one message on any exception. Scrapy would log it, continue, and exit with 0."""
        try:
            yield
        except ShutdownError:
            pass
        except CopimaError as error:
            self.stop_with_error(error)
        except Exception as error:
            self.stop_with_error(self._convert_exception(error))

    def _convert_exception(self, error: Exception) -> CopimaError:
        if component := find_user_component(self.settings, error):
            return create_component_error(component, error)
        if isinstance(error, OSError | sqlite3.Error):
            return create_storage_error(error, self.options.output)
        logger.error("Internal error", exc_info=error)
        return CopimaError(f"The crawl stopped on an internal error ({error!r}). No stored data is lost.")

    def stop_with_error(self, error: CopimaError) -> None:
        self.error = self.error or error
        self.run_in_background(self.crawler.engine.close_spider_async(reason="failed", error=True, mode="fast"))

    @property
    def exit_code(self) -> int:
        if self.error:
            return self.error.exit_code
        return INTERRUPTED if not self.is_done else INCOMPLETE if self.component_errors.counts else COMPLETE

    def get_summary_lines(self) -> list[str]:
        """Return the lines to print at the end of the run."""
        return []

    def _handle_suspended_request(self) -> None:
        self.suspended_request_count += 1
        self.wake_engine()

    def _handle_resumed_request(self) -> None:
        self.suspended_request_count -= 1


def get_api_spider(crawler: Crawler) -> ApiSpider:
    """Return the spider that has copima's options. If `crawler` runs a user's spider, this one never starts."""
    if isinstance(crawler.spider, ApiSpider):
        return crawler.spider
    if (spider := vars(crawler).get(STAND_IN_ATTRIBUTE)) is None:
        spider = vars(crawler)[STAND_IN_ATTRIBUTE] = ApiSpider("copima")
        spider.crawler, spider.settings = crawler, crawler.settings
        spider._load_config(lambda: load_plain_spider_config(crawler.settings))
    return spider
