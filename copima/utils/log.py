"""Log records and status messages, as text or JSON, with secrets masked and control characters escaped."""

import json
import logging
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings
from scrapy.utils.log import get_scrapy_root_handler

from copima.config.load import Config
from copima.config.secrets import MASK, redact_text
from copima.utils.text import escape_control_characters

# A signed URL into object storage grants access to the file, like a token.
CREDENTIAL_PATTERN = re.compile(r"(?:(?<=Bearer )|(?<=Signature=)|(?<=[?&]sig=))[\w.~+/=%-]{8,}")


@dataclass
class _LogOutput:
    """The format and the destinations of this process's output. Like the root logger, it is a singleton."""

    json: bool = False
    to_stderr: bool = True
    to_file: bool = False


output_state = _LogOutput()


def configure_streams(settings: BaseSettings, under_scrapyd: bool) -> None:
    """Configure the destinations. This needs no options, so that an error in the options is logged too."""
    logging.raiseExceptions = False  # otherwise a full disk prints a traceback for each record
    output_state.to_file = bool(settings["LOG_FILE"])
    # scrapyd logs a job's standard error as errors of its own.
    output_state.to_stderr = not (under_scrapyd and output_state.to_file)
    if isinstance(settings["LOG_LEVEL"], str):  # the logging module accepts only uppercase names
        settings.set("LOG_LEVEL", settings["LOG_LEVEL"].upper(), settings.getpriority("LOG_LEVEL") or 0)
    settings.set("LOG_ROOT_FORMATTER", "copima.utils.log.SafeFormatter", "command")


def configure_logging(settings: BaseSettings, config: Config) -> None:
    """Set the format and the level. The precedence is Scrapy's -L or -s LOG_LEVEL, --log-level, settings.py."""
    _ignore_log_close_errors()
    options = config.options
    output_state.json = options.log_format == "json"
    is_explicit = (settings.getpriority("LOG_LEVEL") or 0) >= SETTINGS_PRIORITIES["cmdline"]
    if "log_level" in config.sources and not is_explicit:
        settings.set("LOG_LEVEL", options.log_level.upper(), "cmdline")
    if settings["LOG_LEVEL"] in ("WARNING", logging.WARNING):
        # Scrapy filters in its handler, so each debug record would be built and then discarded.
        levels = dict.fromkeys(("scrapy", "copima"), "WARNING")
        # Its warnings concern single downloads, which are retried and, if they still fail, become gaps.
        levels["scrapy.core.downloader"] = "ERROR"
        settings.set("LOG_LEVELS", levels | settings.getdict("LOG_LEVELS"), "cmdline")


def _ignore_log_close_errors() -> None:
    """Ignore an OSError from closing LOG_FILE on a full disk. Scrapy closes and reopens it twice at startup."""
    if handler := get_scrapy_root_handler():

        def close_handler() -> None:
            with suppress(OSError):
                type(handler).close(handler)

        handler.close = close_handler  # type: ignore[method-assign]


def sanitize_text(text: str) -> str:
    return escape_control_characters(CREDENTIAL_PATTERN.sub(MASK, redact_text(text)))


class SafeFormatter(logging.Formatter):
    """Apply Scrapy's LOG_FORMAT, and indent continuation lines so that untrusted text cannot forge a record."""

    def __init__(self, settings: BaseSettings) -> None:
        super().__init__(settings["LOG_FORMAT"], settings["LOG_DATEFORMAT"])

    def format(self, record: logging.LogRecord) -> str:
        if output_state.json:
            return _format_json(record)
        return "\n    ".join(map(sanitize_text, super().format(record).split("\n")))


def _format_json(record: logging.LogRecord) -> str:
    texts = {"message": record.getMessage()}
    if record.exc_info:
        texts["exception"] = logging.Formatter().formatException(record.exc_info)
    line = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "level": record.levelname.lower(),
        "logger": record.name,
        **{name: "\n".join(map(sanitize_text, text.split("\n"))) for name, text in texts.items()},
    }
    return json.dumps(line | getattr(record, "extra_fields", {}))


def print_status(*lines: str, level: int = logging.INFO, **extra_fields: Any) -> None:
    """Print `lines` regardless of the log level. In JSON they form one record, which includes `extra_fields`."""
    lines = tuple(map(sanitize_text, lines))
    record = logging.LogRecord("copima", level, "", 0, "\n".join(lines), None, None)
    record.extra_fields = extra_fields
    if output_state.to_file and (handler := get_scrapy_root_handler()):
        handler.handle(record)
        _ignore_log_close_errors()
    if output_state.to_stderr:
        with suppress(OSError):  # a closed pipe or a lost terminal must not stop a crawl
            print(_format_json(record) if output_state.json else record.msg, file=sys.stderr, flush=True)
