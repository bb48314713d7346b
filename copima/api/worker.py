"""The child process of `run_crawl` and `run_sync`. It reads a RunRequest from stdin, and writes the outcome."""

import os
import pickle
import signal
import sys
from pathlib import Path
from threading import Thread

from copima.api.crawling import RunRequest
from copima.api.types import Changes, RunResult, convert_gap
from copima.config.load import read_settings_defaults
from copima.config.secrets import redact_text
from copima.exceptions import USAGE, CopimaError, UsageError
from copima.runner import create_process, execute_spider
from copima.spiders.mirroring import MirroringSpider
from copima.spiders.options import load_spider_config


def _execute_request(request: RunRequest) -> RunResult:
    read_settings_defaults()  # this reports why a settings module cannot be imported
    process = create_process(request.settings)
    config = load_spider_config(process.settings, {"mode": request.mode})
    exit_code, spider, error = execute_spider(process, MirroringSpider, config, name="crawl", mode=request.mode)
    if error:
        raise error
    assert isinstance(spider, MirroringSpider)
    summary = "\n".join(spider.get_summary_lines())
    if not (result := spider.result):
        raise CopimaError(summary)
    return RunResult(
        config.options.output.absolute(),
        exit_code,
        spider.crawler.stats.get_value("downloader/request_count", 0),
        result.record_counts,
        {name: Changes(each.added, each.updated, each.deleted) for name, each in (result.changes or {}).items()},
        list(map(convert_gap, result.gaps)),
        summary,
    )


def _stop_at_end_of_input(descriptor: int) -> None:
    """Send SIGTERM to this process at EOF on `descriptor`, which occurs if the parent is interrupted or killed."""
    os.read(descriptor, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback for a Ctrl-C before Scrapy handles it
    request = pickle.load(sys.stdin.buffer)
    Thread(target=_stop_at_end_of_input, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    outcome: RunResult | CopimaError
    try:
        outcome = _execute_request(request)
    except CopimaError as error:  # a subclass may have other arguments, and is not part of the API
        outcome = (UsageError if error.exit_code == USAGE else CopimaError)(redact_text(str(error)))
    Path(sys.argv[1]).write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    main()
