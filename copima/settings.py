"""Scrapy's settings, and the defaults of copima's options.

Every option in docs/configuration.md can be set here under its COPIMA_ name. This file has the lowest precedence: the
YAML files, the environment and `-s` all override it. Do not put tokens in this file.
"""

from copima import __version__
from copima.config.settings_source import select_settings_module

# Lets a deployed egg, or this file in a checkout, take precedence over the installed copy.
select_settings_module(__file__)

# COPIMA_HOST = "https://gitlab.example.org"
# COPIMA_OUTPUT = "output"
# COPIMA_RATE_LIMIT = 10
# COPIMA_CONCURRENCY = 8

BOT_NAME = "copima"
USER_AGENT = f"copima/{__version__}"
SPIDER_MODULES = ["copima.spiders"]
COMMANDS_MODULE = "copima.commands"
ADDONS = {"copima.addon.Addon": 0}

# Your own pipelines get one item per record: see docs/scrapy.md. copima's components are in spiders/settings.py.
ITEM_PIPELINES: dict[str, int] = {}

DOWNLOAD_VERIFY_CERTIFICATES = True
TELNETCONSOLE_ENABLED = False
REMOTE_CONTROL_ENABLED = False
LOG_LEVEL = "WARNING"
