"""The extension that reports progress on the terminal, in progress.yaml and, under scrapyd, in the job report."""

import asyncio
import sqlite3
import threading
import time
from contextlib import suppress
from typing import Any, Self

import yaml
from scrapy import signals
from scrapy.crawler import Crawler
from scrapy.exceptions import NotConfigured

from copima.cluster.reports import FORMAT_VERSION, JobReport
from copima.exceptions import COMPLETE, INTERRUPTED
from copima.extensions.display import LiveDisplay, LogInterval, has_terminal, render_crawl_progress
from copima.reporting.progress import MovingRate, ProgressTracker
from copima.reporting.summary import format_progress_line
from copima.signals import wait_changed
from copima.spiders.api import ApiSpider
from copima.storage.paths import PROGRESS_FILE
from copima.utils import log
from copima.utils.filesystem import write_status_file
from copima.utils.text import get_current_timestamp

MEASURE_INTERVAL_SECONDS, PUBLISH_INTERVAL_SECONDS, RATE_WINDOW_SECONDS = 0.5, 1, 20


class ProgressExtension:
    """The event loop takes snapshots and a thread publishes them, so that compaction does not block the updates."""

    def __init__(self, spider: ApiSpider) -> None:
        self._spider, self._crawler = spider, spider.crawler
        self._report = JobReport.from_settings(spider.settings, vars(spider))
        self._start_time, self._started_at = time.monotonic(), get_current_timestamp()
        self._record_rate, self._request_rate = MovingRate(RATE_WINDOW_SECONDS), MovingRate(RATE_WINDOW_SECONDS)
        self._display: LiveDisplay | None = None
        self._log_interval = LogInterval()
        self._closed = threading.Event()
        self._publisher = threading.Thread(target=self._publish_periodically, name="progress", daemon=True)
        self._waits: dict[str, str] = {}
        self.snapshot: dict[str, Any] = {}

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        if not isinstance(crawler.spider, ApiSpider):
            raise NotConfigured
        extension = cls(crawler.spider)
        crawler.signals.connect(extension._start_reporting, signals.spider_opened)
        crawler.signals.connect(extension.close, signals.engine_stopped)
        crawler.signals.connect(extension._update_wait, wait_changed)
        return extension

    @property
    def _tracker(self) -> ProgressTracker | None:
        """The spider's progress tracker, or None until a crawling spider has opened the mirror."""
        return getattr(self._spider, "progress_tracker", None)

    def _update_wait(self, cause: str, description: str | None) -> None:
        if description:
            self._waits[cause] = description
        else:
            self._waits.pop(cause, None)

    def _start_reporting(self) -> None:
        if (
            self._spider.options.progress
            and log.output_state.to_stderr
            and not log.output_state.json
            and has_terminal()
        ):
            self._display = LiveDisplay()
        self.update_snapshot()
        self._spider.run_in_background(self._measure_periodically())
        self._publisher.start()

    async def _measure_periodically(self) -> None:
        while not self._closed.is_set():
            await asyncio.sleep(MEASURE_INTERVAL_SECONDS)
            self.update_snapshot()

    def update_snapshot(self) -> dict[str, Any]:
        if self._tracker and getattr(self._spider, "session", None):
            with suppress(sqlite3.Error):  # the crawl itself reports a full disk
                self._tracker.measure_workloads()
        counters = self._tracker.get_figures() if self._tracker else {}
        request_count = self._crawler.stats.get_value("downloader/request_count", 0)
        rates = {"requests": request_count, "requestsPerSecond": round(self._request_rate.add_sample(request_count), 1)}
        if counters:
            rates["recordsPerSecond"] = round(self._record_rate.add_sample(counters["records"]), 1)
            if self._get_state() != "running":
                counters["secondsLeft"] = None
        if monitor := getattr(self._spider, "load_monitor", None):
            rates |= {"concurrency": monitor.controller.limit, "concurrencyLimitedBy": str(monitor.constraint)}
            rates["probes"] = monitor.probe_count
        tables = {name: counters.pop(name) for name in ("tasks", "steps", "resources") if name in counters}
        header = {
            "format": FORMAT_VERSION,
            "state": self._get_state(),
            "startedAt": self._started_at,
            **self._get_time_fields(),
        }
        self.snapshot = header | counters | rates | {"waits": list(self._waits.values())} | tables
        return self.snapshot

    def _get_time_fields(self) -> dict[str, Any]:
        return {"updatedAt": get_current_timestamp(), "elapsedSeconds": round(time.monotonic() - self._start_time)}

    def _get_state(self) -> str:
        spider, engine = self._spider, self._crawler.engine
        if self._closed.is_set():
            final_states = {COMPLETE: "complete", INTERRUPTED: "interrupted"}
            return "failed" if spider.error else final_states.get(spider.exit_code, "incomplete")
        if engine.running:
            return "paused" if engine.paused else "running"
        return "stopping" if engine.start_time else "running"

    def _publish_periodically(self) -> None:
        while not self._closed.wait(
            PUBLISH_INTERVAL_SECONDS - (time.monotonic() - self._start_time) % PUBLISH_INTERVAL_SECONDS
        ):
            progress = self.snapshot | self._get_time_fields()
            self._write_file(progress)
            if self._report:
                self._report.write_report(progress)
            if self._display:
                self._display.update_view(render_crawl_progress(progress))
            elif self._spider.options.progress and self._log_interval.is_due(progress["state"] == "paused"):
                log.print_status(format_progress_line(progress), progress=progress)

    def _write_file(self, progress: dict[str, Any]) -> None:
        """Write progress.yaml if this run has opened the mirror. Otherwise the directory may belong to another run."""
        if self._tracker and "steps" in progress:
            write_status_file(
                self._tracker.session.mirror.root / PROGRESS_FILE, yaml.safe_dump(progress, sort_keys=False).encode()
            )

    def close(self) -> None:
        """Publish the final state. The runner also calls this: a third Ctrl-C sends no engine_stopped signal."""
        if self._closed.is_set() or not self.snapshot:
            return
        self._closed.set()
        self._publisher.join()
        if self._display:
            with suppress(OSError):
                self._display.close()
        self._write_file(self.update_snapshot())
