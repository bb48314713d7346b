"""The spider that runs a crawl or a sync. The four named spiders are subclasses, each limited to its step."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, get_args

from scrapy import signals
from scrapy.crawler import Crawler
from scrapy.exceptions import CloseSpider
from scrapy.settings import BaseSettings

from copima.auth.known_hosts import remember_credentials
from copima.config.options import Step
from copima.core.session import discard_databases
from copima.exceptions import INCOMPLETE, CopimaError, UsageError
from copima.gitlab.graphql.validation import validate_extensions
from copima.gitlab.resources import AREA_RESOURCES
from copima.hooks import Hooks, load_hooks
from copima.plugins import load_plugins
from copima.reporting.progress import ProgressTracker
from copima.reporting.result import CrawlResult
from copima.reporting.summary import format_summary
from copima.spiders.components import validate_pipeline_priorities
from copima.spiders.session import SessionSpider
from copima.spiders.settings import apply_feed_settings
from copima.steps.crawl import Crawl
from copima.steps.setup import Command, prepare_crawl
from copima.storage.database import is_corruption_error

DROP_STAT_PREFIX = "copima/dropped"
EARLY_STOP_CONCLUSION = "The crawl is not finished: it was stopped before it stored anything."
COMPONENT_CONCLUSION = (
    "Incomplete: your own code failed. Fix it, and run again. --retry-failed fetches only the records that are missing."
)


class MirroringSpider(SessionSpider):
    step: Step | None = None
    mode: Command = "crawl"
    crawl: Crawl | None = None
    loaded_hooks = Hooks()
    result: CrawlResult | None = None
    exports_records = True

    @classmethod
    def update_settings(cls, settings: BaseSettings) -> None:
        super().update_settings(settings)
        apply_feed_settings(settings)

    @classmethod
    def from_crawler(cls, crawler: Crawler, *args: Any, **kwargs: Any) -> Self:
        spider = super().from_crawler(crawler, *args, **kwargs)
        with suppress(CopimaError):  # `run` reports it
            load_plugins(spider.options.plugins)  # a component may import a plugin's item class
        if cls.step and "steps" not in kwargs:
            spider.options = dataclasses.replace(spider.options, steps=(cls.step,))
        crawler.signals.connect(spider._close_if_incomplete, signals.spider_idle)
        return spider

    async def run(self) -> None:
        if self.mode not in get_args(Command.__value__):
            raise UsageError(f"The spider argument mode is {self.mode!r}. Pass crawl or sync.")
        validate_pipeline_priorities(self.settings)
        # scrapyd gives each job a new JOBDIR, from which a job that is scheduled again could not resume.
        job_directory = Path(self.settings["JOBDIR"]) if self.settings["JOBDIR"] and not hasattr(self, "_job") else None
        explicit_options = {*self.config.sources, *(["steps"] if self.step else [])}
        setup = prepare_crawl(self.mode, self.options, explicit_options, bool(self.selected_account), job_directory)
        self.loaded_hooks = load_hooks(self.options.hooks)
        plan = dataclasses.replace(setup.plan, record_processors=self.item_processor.describe_processors())
        self.setup = setup = dataclasses.replace(setup, plan=plan)
        server = await self.fetch_server_info()
        remember_credentials(self.options)
        await validate_extensions(self.send_request, {*plan.resources, *AREA_RESOURCES})
        self.crawl = Crawl(setup, server, self.name)
        self.progress_tracker = ProgressTracker(self.crawl.session, self.crawl.recorder.steps, setup.plan.resources)
        self.session = self.crawl.session

    def _close_if_incomplete(self) -> None:
        if self.component_errors.counts or (self.crawl and self.crawl.recorder.has_failures):
            raise CloseSpider("incomplete", error=True)

    def closed(self, reason: str) -> None:
        if crawl := self.crawl:
            self.session, self.crawl, self.is_done = None, None, crawl.session.is_finished
            with self.handle_errors():
                crawl.close(self.error)
                self.result = CrawlResult.from_crawl(crawl) if crawl.recorder.has_started else None
        if self.error and is_corruption_error(self.error.__cause__):
            discard_databases(self.options.output, self.options.state_dir, self.setup.job_directory, self.name)

    @property
    def exit_code(self) -> int:
        return super().exit_code or (INCOMPLETE if self.result and self.result.has_failures else 0)

    def get_summary_lines(self) -> list[str]:
        request_count = self.crawler.stats.get_value("downloader/request_count", 0)
        if not self.result:
            return [] if self.error or self.is_done else [EARLY_STOP_CONCLUSION]
        *lines, conclusion = format_summary(self.result, request_count)
        lines += self._describe_drops()
        if (reason := self.crawler.stats.get_value("finish_reason", "")).startswith("closespider_"):
            lines.append(f"{reason.upper()} has stopped this run.")
        if error_counts := self.component_errors.counts:
            lines += (f"Errors in {component}: {count:,}." for component, count in error_counts.items())
            conclusion = COMPONENT_CONCLUSION if self.result.is_finished else conclusion
        return lines if self.error and self.result.is_finished else [*lines, conclusion]

    def _describe_drops(self) -> Iterator[str]:
        prefix = f"{DROP_STAT_PREFIX}/"
        stats = self.crawler.stats.get_stats()
        if counts := {name.removeprefix(prefix): count for name, count in stats.items() if name.startswith(prefix)}:
            description = ", ".join(f"{count:,} {resource}" for resource, count in counts.items())
            yield f"Dropped by pipelines and hooks, with all that they contain: {description}."
