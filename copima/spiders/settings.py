"""The components and defaults of copima's own spiders. They apply in any project, whatever its settings.py contains."""

from typing import Any
from urllib.parse import urlsplit

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings

from copima import __version__
from copima.network.errors import NetworkError

# Scrapy applies the command line's settings once more after a spider's.
OVERRIDE_PRIORITY = SETTINGS_PRIORITIES["cmdline"] + 1
DOWNLOAD_HANDLER = "copima.download_handler.HttpxDownloadHandler"
# The name of that handler for plain requests to GitLab.
HANDLER_NAME = "copima"

# These are above the customary range of 0 to 1000, so that a user's pipeline normally runs before a record is stored.
PSEUDONYM_PRIORITY, WRITE_PRIORITY = 1200, 1400
ITEM_PIPELINES = {
    "copima.pipelines.hooks.PreWriteHookPipeline": 1100,
    "copima.pipelines.pseudonyms.PseudonymPipeline": PSEUDONYM_PRIORITY,
    "copima.pipelines.purges.PurgePipeline": 1250,
    "copima.pipelines.dedupe.DedupePipeline": 1300,
    "copima.pipelines.write.WritePipeline": WRITE_PRIORITY,
    "copima.pipelines.hooks.PostWriteHookPipeline": WRITE_PRIORITY + 1,
}
DOWNLOADER_MIDDLEWARES = {
    "scrapy.downloadermiddlewares.defaultheaders.DefaultHeadersMiddleware": 400,
    "scrapy.downloadermiddlewares.useragent.UserAgentMiddleware": 500,
    "copima.middlewares.retry.RetryMiddleware": 550,
    # These three are for the requests of a user's pipeline.
    "scrapy.downloadermiddlewares.retry.RetryMiddleware": 560,
    "copima.middlewares.plain.PlainRedirectMiddleware": 600,
    "copima.middlewares.plain.PlainRequestMiddleware": 890,
    "copima.middlewares.rate_limit.RateLimitMiddleware": 900,
    "scrapy.downloadermiddlewares.stats.DownloaderStats": 920,  # counts only requests that the rate limiter released
    # These are closest to the network, so that no other component receives a token.
    "copima.middlewares.auth.AuthMiddleware": 950,
    "copima.middlewares.github.GitHubMiddleware": 960,
    "copima.middlewares.parsing.ResponseParserMiddleware": 970,
}
# They follow Scrapy's HttpCacheMiddleware, so a cached response takes no slot and the cache holds no token.
PLAIN_SPIDER_MIDDLEWARES = {
    "copima.middlewares.plain.PlainRequestMiddleware": 930,
    "copima.middlewares.rate_limit.RateLimitMiddleware": 940,
    "copima.middlewares.auth.AuthMiddleware": 950,
    "copima.middlewares.parsing.ResponseParserMiddleware": 970,
}
EXTENSIONS = {
    "scrapy.extensions.corestats.CoreStats": 0,
    "scrapy.extensions.logcount.LogCount": 0,
    "scrapy.extensions.memusage.MemoryUsage": 0,
    "scrapy.extensions.closespider.CloseSpider": 0,
    "copima.extensions.progress.ProgressExtension": 0,
    "copima.extensions.control.JsonRpcControl": 0,
}
# The components are in the _BASE settings, so that a user's own are added to them.
REQUIRED_SETTINGS = {
    "SCHEDULER": "copima.scheduler.FrontierScheduler",
    "DOWNLOADER_MIDDLEWARES_BASE": DOWNLOADER_MIDDLEWARES,
    # The handler implements proxies, TLS and decompression: see docs/network.md.
    "DOWNLOAD_HANDLERS_BASE": BaseSettings(dict.fromkeys(["http", "https"], DOWNLOAD_HANDLER), "default"),
    "SPIDER_MIDDLEWARES_BASE": {},
    "EXTENSIONS_BASE": EXTENSIONS,
    "DOWNLOADER_MIDDLEWARE_RESPONSE_EXCEPTIONS": True,
}
DEFAULT_SETTINGS = {
    "USER_AGENT": f"copima/{__version__}",
    "DEFAULT_REQUEST_HEADERS": {"Accept": "application/json"},
    "DOWNLOAD_VERIFY_CERTIFICATES": True,  # applies if one of Scrapy's handlers is selected in DOWNLOAD_HANDLERS
    "DOWNLOAD_MAXSIZE": 256 * 1024 * 1024,
    "RESPONSE_MAX_ACTIVE_SIZE": 0,  # the spider limits the number of responses in memory instead
    "WARN_ON_GENERATOR_RETURN_VALUE": False,
    "DEFAULT_DROPITEM_LOG_LEVEL": "DEBUG",
    "FEED_EXPORT_ENCODING": "utf-8",
}
FEED_EXPORTERS = {
    **dict.fromkeys(["jsonl", "jsonlines", "jl"], "copima.exporters.RecordLinesExporter"),
    "csv": "copima.exporters.SafeCsvExporter",
}
OVERWRITING_SCHEMES = ("s3", "gs", "ftp", "ftps")


def apply_spider_settings(settings: BaseSettings) -> None:
    settings.setdict(DEFAULT_SETTINGS, "addon")
    settings.setdict(REQUIRED_SETTINGS, OVERRIDE_PRIORITY)
    _support_plain_requests(settings)


def apply_plain_spider_settings(settings: BaseSettings) -> None:
    """Add copima's middlewares to the `settings` of a user's spider, which keeps all of Scrapy's components."""
    middlewares = settings.getdict("DOWNLOADER_MIDDLEWARES_BASE") | PLAIN_SPIDER_MIDDLEWARES
    settings.set("DOWNLOADER_MIDDLEWARES_BASE", middlewares, OVERRIDE_PRIORITY)
    _support_plain_requests(settings)


def _support_plain_requests(settings: BaseSettings) -> None:
    handlers = settings.getdict("DOWNLOAD_HANDLERS_BY_NAME") | {HANDLER_NAME: DOWNLOAD_HANDLER}
    settings.set("DOWNLOAD_HANDLERS_BY_NAME", handlers, OVERRIDE_PRIORITY)
    settings.add_to_list("RETRY_EXCEPTIONS", NetworkError)


def apply_pipeline_settings(settings: BaseSettings) -> None:
    """Set copima's item processor and pipelines in the `settings` of a spider that writes records."""
    processor = "copima.pipelines.manager.RecordPipelineManager"
    settings.setdict({"ITEM_PROCESSOR": processor, "ITEM_PIPELINES_BASE": ITEM_PIPELINES}, OVERRIDE_PRIORITY)


def apply_feed_settings(settings: BaseSettings) -> None:
    """Set copima's feed exporters and extensions in `settings`, if a feed is configured."""
    if not (settings.getdict("FEEDS") or settings["FEED_URI"]):
        return
    feeds = {uri: _add_feed_mode(str(uri), options, settings) for uri, options in settings.getdict("FEEDS").items()}
    # SpiderState keeps the numbers of a feed's batches in JOBDIR.
    extensions = {"copima.extensions.feeds.CheckedFeedExporter": 0, "scrapy.extensions.spiderstate.SpiderState": 0}
    changes = {
        "FEEDS": feeds,
        "FEED_EXPORTERS_BASE": BaseSettings(settings.getdict("FEED_EXPORTERS_BASE") | FEED_EXPORTERS, "default"),
        "EXTENSIONS_BASE": settings.getdict("EXTENSIONS_BASE") | extensions,
    }
    settings.setdict(changes, OVERRIDE_PRIORITY)


def _add_feed_mode(uri: str, options: dict[str, Any], settings: BaseSettings) -> dict[str, Any]:
    """Return `options` with Scrapy's default mode set explicitly, because it warns about a feed without one."""
    if options.get("mode") or "overwrite" in options or settings["FEED_MODE"]:
        return options
    return options | {"mode": "overwrite" if urlsplit(uri).scheme in OVERWRITING_SCHEMES else "append"}
