"""Reads copima's options from Scrapy's settings and a spider's arguments."""

from collections.abc import Mapping
from typing import Any

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings

from copima.config.catalog import OPTIONS, PREFIX, get_setting_name
from copima.config.load import Config, load_config_levels
from copima.config.scrapy_settings import TRANSLATED_SETTINGS, translate_scrapy_settings
from copima.steps.setup import resolve_host

# Names of environment variables, such as GITLAB_HOST, that users also pass with -s.
VARIABLE_ALIASES = {variable: option.setting for option in OPTIONS.values() for variable in option.variable_aliases}


def _split_settings(settings: BaseSettings, translated_names: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the COPIMA_ settings of the command line, and those of the project."""
    explicit, defaults = dict[str, Any](), dict[str, Any]()
    for name in map(str, settings):
        priority = settings.getpriority(name) or 0
        is_explicit = priority >= SETTINGS_PRIORITIES["cmdline"]
        if name.upper().startswith(PREFIX) or (name in translated_names and priority):
            (explicit if is_explicit else defaults)[name] = settings[name]
        elif name in VARIABLE_ALIASES and is_explicit:
            explicit[VARIABLE_ALIASES[name]] = settings[name]
    return translate_scrapy_settings(explicit) | explicit, translate_scrapy_settings(defaults) | defaults


def load_spider_config(settings: BaseSettings, arguments: Mapping[str, Any]) -> Config:
    """Load the configuration. `-s COPIMA_…` and spider arguments count as flags, and settings.py as the defaults."""
    flags, defaults = _split_settings(settings, TRANSLATED_SETTINGS)
    flags |= {
        get_setting_name(name): value
        for name, value in arguments.items()
        if name != "mode" and not name.startswith("_")
    }
    config = load_config_levels(flags, defaults)
    return resolve_host(config) if arguments.get("mode") == "sync" else config


def load_plain_spider_config(settings: BaseSettings) -> Config:
    """Load the configuration for a user's spider, ignoring its arguments and the settings that Scrapy applies."""
    return load_config_levels(*_split_settings(settings, ()))
