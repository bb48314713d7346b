"""Runs one spider to completion and reports its result. Both `copima` and `scrapy crawl` call this module."""

import logging
import os
from asyncio import Future
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from scrapy import Spider
from scrapy.crawler import AsyncCrawlerProcess, Crawler, CrawlerProcessBase
from scrapy.settings import BaseSettings, Settings

from copima.cluster.reports import JobReport
from copima.config.load import Config
from copima.exceptions import CopimaError
from copima.extensions.progress import ProgressExtension
from copima.plugins import load_plugins
from copima.spiders.api import ApiSpider
from copima.spiders.components import find_user_component, require_importable_components
from copima.user_code import create_component_error
from copima.utils import log

logger = logging.getLogger(__name__)


class RunOutcome(NamedTuple):
    exit_code: int
    spider: ApiSpider | None = None
    error: CopimaError | None = None


def execute_spider(
    process: CrawlerProcessBase, spider: type[Spider] | str, config: Config, **arguments: Any
) -> RunOutcome:
    """Run `spider` in `process`, and print its summary or its error."""
    os.umask(0o077)  # feeds and logs contain the same private data as the mirror
    log.configure_logging(process.settings, config)
    try:
        if not (isinstance(spider, type) and issubclass(spider, ApiSpider)) or spider.exports_records:
            load_plugins(config.options.plugins)  # a component may import a plugin's item class
        require_importable_components(process.settings)
    except CopimaError as error:
        return RunOutcome(report_failure(error, process.settings, arguments), None, error)
    crawler = process.create_crawler(spider)
    if config.options.host:
        log.print_status(
            f"copima: {config.options.host}, configured by {', '.join(map(str, config.files)) or 'no file'}"
        )

    crawl = process.crawl(crawler, config=config, **arguments)
    try:
        process.start()
    finally:
        progress = _get_final_progress(crawler)
    if not isinstance(crawler.spider, ApiSpider) or process.bootstrap_failed:
        startup_error = _get_startup_error(crawler, crawl)
        return RunOutcome(report_failure(startup_error, process.settings, arguments), None, startup_error)
    exit_code = crawler.spider.exit_code
    if lines := crawler.spider.get_summary_lines():
        log.print_status(*lines, exitCode=exit_code, progress=progress)
    progress = progress | {"output": str(config.options.output.absolute())}
    if crawler.spider.error:
        exit_code = report_failure(crawler.spider.error, process.settings, arguments, progress)
    elif report := JobReport.from_settings(process.settings, arguments):
        report.write_report(progress, exitCode=exit_code)
    return RunOutcome(exit_code, crawler.spider, crawler.spider.error)


def _get_startup_error(crawler: Crawler, crawl: object) -> CopimaError:
    error = crawl.exception() if isinstance(crawl, Future) and crawl.done() and not crawl.cancelled() else None
    if isinstance(error, CopimaError):
        return error
    if error and (component := find_user_component(crawler.settings, error)):
        return create_component_error(component, error)
    logger.error("The crawl could not start", exc_info=error)
    return CopimaError("The crawl could not start. See the log for the cause.")


def _get_final_progress(crawler: Crawler) -> dict[str, Any]:
    with suppress(RuntimeError):  # a crawl that never started has no extensions
        if extension := crawler.get_extension(ProgressExtension):
            extension.close()
            return extension.snapshot
    return {}


def report_failure(
    error: CopimaError, settings: BaseSettings, arguments: Mapping[str, Any], progress: Mapping[str, Any] | None = None
) -> int:
    """Print `error`, write it to the scrapyd job report, and return its exit code."""
    log.print_status(f"Error: {error}", level=logging.ERROR, exitCode=error.exit_code)
    if report := JobReport.from_settings(settings, arguments):
        report.write_report(
            progress or {}, state="failed", exitCode=error.exit_code, error=log.sanitize_text(str(error))
        )
    return error.exit_code


def create_process(explicit_settings: Mapping[str, Any] | None = None) -> CrawlerProcessBase:
    """Return a CrawlerProcess with the project's settings. The Twisted reactor starts once per process."""
    os.umask(0o077)  # before Scrapy opens its log file
    settings = Settings()
    settings.setmodule(os.environ.get("SCRAPY_SETTINGS_MODULE") or "copima.settings", "project")
    settings.setdict(dict(explicit_settings or {}), "cmdline")
    log.configure_streams(settings, under_scrapyd=False)
    return AsyncCrawlerProcess(settings)


def run_in_new_process(spider: type[Spider] | str, config: Config, **arguments: Any) -> int:
    """Run `spider` in a new CrawlerProcess and return the exit code."""
    return execute_spider(create_process(), spider, config, **arguments).exit_code
