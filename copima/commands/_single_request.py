"""The code that `scrapy fetch`, `parse` and `shell` share."""

import argparse

from scrapy.commands import ScrapyCommand

from copima.exceptions import CopimaError, UsageError
from copima.runner import report_failure
from copima.spiders.api import ApiSpider
from copima.spiders.options import load_plain_spider_config
from copima.utils import log


def validate_command(command: ScrapyCommand, opts: argparse.Namespace) -> bool:
    """Return False, after printing the error, if the configuration or --spider is invalid."""
    assert command.crawler_process and command.settings is not None
    loader = command.crawler_process.spider_loader
    try:
        log.configure_streams(command.settings, under_scrapyd=False)
        load_plain_spider_config(command.settings)
        if opts.spider in loader.list() and issubclass(loader.load(opts.spider), ApiSpider):
            raise UsageError(
                f"The spider {opts.spider} parses only its own requests. Omit --spider or name a spider of yours, or "
                f"run `scrapy crawl {opts.spider} -s COPIMA_PROJECT=PATH`."
            )
    except CopimaError as error:
        command.exitcode = report_failure(error, command.settings, {})
        return False
    return True
