"""Scrapy's settings that have no effect on copima's spiders, each with its equivalent or the reason."""

from collections.abc import Iterator
from contextlib import suppress

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings, default_settings

CONTROL_REMEDY = "Set JSONRPC_ENABLED to inspect and control a crawl"
# By name: the value that has no effect, and the remedy.
IGNORED_SWITCHES = {
    "AUTOTHROTTLE_ENABLED": (True, "They adapt to the server below COPIMA_CONCURRENCY and COPIMA_RATE_LIMIT"),
    "HTTPCACHE_ENABLED": (True, "A cached response would hide changes. Pass -a mode=sync to fetch only what changed"),
    "ROBOTSTXT_OBEY": (True, "They use only the API. Set COPIMA_RATE_LIMIT to reduce the load"),
    "COOKIES_ENABLED": (True, "Set COPIMA_HEADERS to send a gateway's cookie"),
    "TELNETCONSOLE_ENABLED": (True, CONTROL_REMEDY),
    "REMOTE_CONTROL_ENABLED": (True, CONTROL_REMEDY),
    "MEMDEBUG_ENABLED": (True, "Set MEMUSAGE_WARNING_MB or MEMUSAGE_LIMIT_MB"),
    "JSONVALIDATION_ENABLED": (True, "They always retry a response that is not JSON. COPIMA_RETRIES sets how often"),
    "DOWNLOAD_VERIFY_CERTIFICATES": (False, "Set COPIMA_CA_FILE, or COPIMA_INSECURE to verify no certificate"),
    "HTTPPROXY_ENABLED": (False, "Set the environment variable no_proxy"),
    "COMPRESSION_ENABLED": (False, "They always accept gzip"),
    "DOWNLOAD_FAIL_ON_DATALOSS": (False, "They retry a truncated response. COPIMA_RETRIES sets how often"),
    "REDIRECT_ENABLED": (False, "They follow redirects only for files, and send the token only to COPIMA_HOST"),
}
# The remedy for names that have no effect with any value but Scrapy's default.
IGNORED_VALUES = {
    "RETRY_HTTP_CODES RETRY_EXCEPTIONS RETRY_PRIORITY_ADJUST": (
        "They retry network errors, 408, 429 and 5xx. Set COPIMA_RETRIES and COPIMA_OUTAGE_MINUTES"
    ),
    "HTTPAUTH_USER": "Set COPIMA_HEADERS to a gateway's Authorization header",
    "HTTPERROR_ALLOW_ALL HTTPERROR_ALLOWED_CODES": "They record each denial and failure in gaps.jsonl",
    "CLOSESPIDER_ERRORCOUNT": "They record each failure in gaps.jsonl, and stop after COPIMA_OUTAGE_MINUTES",
    "DEPTH_LIMIT": "Limit a crawl with COPIMA_GROUP, COPIMA_ONLY, COPIMA_SINCE or COPIMA_COMMITS_DEPTH",
    "SCHEDULER SCHEDULER_DISK_QUEUE SCHEDULER_MEMORY_QUEUE SCHEDULER_PRIORITY_QUEUE DEPTH_PRIORITY DUPEFILTER_CLASS": (
        "They have a queue that survives a kill, in JOBDIR or COPIMA_STATE_DIR. Set COPIMA_SHARD to split a crawl"
    ),
    "CONCURRENT_REQUESTS_PER_IP": "Set CONCURRENT_REQUESTS or COPIMA_CONCURRENCY",
    "ITEM_PROCESSOR": "Add a pipeline to ITEM_PIPELINES",
    "LOGSTATS_INTERVAL": "They log their own progress, unless COPIMA_PROGRESS is false",
    "DOWNLOAD_WARNSIZE": "Set DOWNLOAD_MAXSIZE or COPIMA_MAX_FILE_MB",
    "DOWNLOAD_BIND_ADDRESS DOWNLOAD_TLS_MIN_VERSION DOWNLOAD_TLS_MAX_VERSION DOWNLOADER_CLIENT_TLS_CIPHERS": (
        "Set COPIMA_CA_FILE and COPIMA_CLIENT_CERT for TLS, or select one of Scrapy's handlers in DOWNLOAD_HANDLERS"
    ),
}


def _is_set_by_user(settings: BaseSettings, name: str) -> bool:
    return (settings.getpriority(name) or 0) >= SETTINGS_PRIORITIES["project"]


def _iterate_remedies(settings: BaseSettings) -> Iterator[tuple[str, str]]:
    for name, (ignored_value, remedy) in IGNORED_SWITCHES.items():
        with suppress(ValueError):
            if not _is_set_by_user(settings, name) or settings.getbool(name) != ignored_value:
                continue
        yield name, remedy
    for names, remedy in IGNORED_VALUES.items():
        for name in names.split():
            applies = not (name.startswith(("DOWNLOAD_", "DOWNLOADER_")) and settings.getdict("DOWNLOAD_HANDLERS"))
            if applies and _is_set_by_user(settings, name) and settings[name] != vars(default_settings).get(name):
                yield name, remedy


def describe_ignored_settings(settings: BaseSettings) -> Iterator[str]:
    for name, remedy in _iterate_remedies(settings):
        yield f"{name} has no effect on copima's spiders. {remedy}."
    if any(priority is not None for priority in settings.getdict("SPIDER_MIDDLEWARES").values()):
        yield "SPIDER_MIDDLEWARES get no items and no requests from copima's spiders. Use ITEM_PIPELINES."
