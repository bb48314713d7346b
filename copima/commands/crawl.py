"""`scrapy crawl`, with copima's messages and exit codes. The built-in command exits with 0 after most errors."""

import argparse
import os

from scrapy import Spider
from scrapy.commands import crawl

from copima.exceptions import CopimaError, UsageError
from copima.runner import execute_spider, report_failure
from copima.spiders.api import ApiSpider
from copima.spiders.options import load_spider_config
from copima.utils import log


class Command(crawl.Command):
    def process_options(self, args: list[str], opts: argparse.Namespace) -> None:
        assert self.settings is not None
        os.umask(0o077)  # before Scrapy opens its log file
        super().process_options(args, opts)
        log.configure_streams(self.settings, under_scrapyd="_job" in opts.spargs)

    def _run_crawler(self, spidercls: type[Spider] | str, opts: argparse.Namespace) -> None:
        assert self.crawler_process and self.settings is not None
        try:
            if spidercls not in (spider_names := self.crawler_process.spider_loader.list()):
                raise UsageError(f"There is no spider named {spidercls}. Choose from: {', '.join(spider_names)}.")
            if not issubclass(self.crawler_process.spider_loader.load(str(spidercls)), ApiSpider):
                super()._run_crawler(spidercls, opts)
                return
            config = load_spider_config(self.settings, opts.spargs)
            opts.spargs.pop("config", None)  # load_spider_config() has already read the file in -a config=
            self.exitcode = execute_spider(self.crawler_process, spidercls, config, **opts.spargs).exit_code
        except CopimaError as error:
            self.exitcode = report_failure(error, self.settings, opts.spargs)
