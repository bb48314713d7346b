"""Translates Scrapy's own settings into the equivalent options, without importing Scrapy."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from copima.config.catalog import OPTIONS, format_value
from copima.config.values import FALSE_VALUES

CONCURRENCY_SETTINGS = ("CONCURRENT_REQUESTS", "CONCURRENT_REQUESTS_PER_DOMAIN")
EQUIVALENT_OPTIONS = {"DOWNLOAD_TIMEOUT": OPTIONS["timeout"], "RETRY_TIMES": OPTIONS["retries"]}
TRANSLATED_SETTINGS = (*CONCURRENCY_SETTINGS, *EQUIVALENT_OPTIONS, "RETRY_ENABLED")


def translate_scrapy_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the COPIMA_ settings that have the effect of `settings`, which contains only what the user has set."""
    result = {option.setting: settings[name] for name, option in EQUIVALENT_OPTIONS.items() if name in settings}
    if limits := [settings[name] for name in CONCURRENCY_SETTINGS if name in settings]:
        result[OPTIONS["concurrency"].setting] = _get_lowest_limit(limits)
    if format_value(settings.get("RETRY_ENABLED")).lower() in FALSE_VALUES:
        result |= {OPTIONS["retries"].setting: 0, OPTIONS["outage_minutes"].setting: 0}
    return result


def _get_lowest_limit(limits: list[Any]) -> Any:
    """Return the lowest of `limits`, capped at the maximum of --concurrency. Scrapy's 0 means no limit."""
    maximum = int(OPTIONS["concurrency"].le or 0)
    with suppress(ValueError, TypeError):
        return min(maximum, *(int(limit) or maximum for limit in limits))
    return ",".join(map(str, limits))  # the option's parser reports the error
