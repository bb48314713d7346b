"""The report of a scrapyd job: its progress and, at the end, its result.

scrapyd lists a failed job as finished and stores no exit code. It serves its log directory, so the report is there.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import orjson

from copima.config.values import TRUE_VALUES
from copima.utils import filesystem

FORMAT_VERSION = 1
# A sibling of the spiders' log directories, in which scrapyd keeps only the newest files.
DIRECTORY_NAME = "reports"


class JobReport:
    def __init__(self, path: Path, arguments: Mapping[str, Any]) -> None:
        self._path = path
        # A job that is scheduled again keeps its id, so `copima cluster` gives each attempt an id.
        self._header = {"format": FORMAT_VERSION, "attempt": arguments.get("_attempt"), "pid": os.getpid()}
        self._header["mode"] = arguments.get("mode", "crawl")
        self._header["retryFailed"] = str(arguments.get("retry_failed")).lower() in TRUE_VALUES

    @classmethod
    def from_settings(cls, settings: Mapping[Any, Any], arguments: Mapping[str, Any]) -> Self | None:
        """Return None unless this process is a scrapyd job with a log file."""
        if "_job" not in arguments or not settings["LOG_FILE"]:
            return None
        log_path = Path(settings["LOG_FILE"]).absolute()
        path = log_path.parent.parent / DIRECTORY_NAME / f"{log_path.stem}.json"
        with suppress(OSError):
            filesystem.create_directory(path.parent)
        return cls(path, arguments)

    def write_report(self, progress: Mapping[str, Any], **result_fields: Any) -> None:
        filesystem.write_status_file(
            self._path, orjson.dumps({**self._header, **progress, **result_fields}, option=orjson.OPT_APPEND_NEWLINE)
        )
