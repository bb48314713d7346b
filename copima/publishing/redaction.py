"""Removes the paths of omitted groups and projects from the text of public records."""

import re
from collections.abc import Collection, Iterable
from itertools import accumulate
from typing import Any

from copima.privacy.fields import FieldType, classify_field
from copima.privacy.text import URL_PREFIX, WORD_START, fill_instance_urls
from copima.records import Record

PLACEHOLDER = "[omitted]"
AREA_REFERENCE = (
    rf"(?:(?P<url>(?:https?://)?(?:{URL_PREFIX})(?:groups/)?)|{WORD_START}(?P<mention>@)?)"
    r"(?P<path>[\w.-]{1,255}+(?:/[\w.-]{1,255}+){0,40}+)"
    r"(?P<suffix>[#!&$%]\d{1,18}|@[0-9a-f]{7,64}|[%~]\"[^\"\n]{1,255}\"|[%~][\w-]{1,255}|[?#][\w=&%-]{1,999})?"
)


class AreaRedactor:
    def __init__(self, omitted_paths: Collection[str], base_urls: Iterable[str]) -> None:
        """`omitted_paths` are in lower case, and `base_urls` are the instance's."""
        self._omitted_paths = omitted_paths
        self._last_segments = {path.rpartition("/")[2].partition(".")[0] for path in omitted_paths}
        self._pattern = re.compile(fill_instance_urls(AREA_REFERENCE, base_urls), re.IGNORECASE)
        self.redaction_count = 0

    def redact_record(self, object_type: str, record: Record, area_path: str) -> Record:
        """Redact `record`. A reference such as app#1 is relative to `area_path`, the record's group or project."""
        if not self._omitted_paths:
            return record
        result: dict[str, Any] = dict(record)
        for name, value in record.items():
            if isinstance(value, dict):
                result[name] = self.redact_record(name, value, area_path)
            elif isinstance(value, list) and value:
                result[name] = [self.redact_record(object_type, {name: each}, area_path)[name] for each in value]
            elif isinstance(value, str) and _is_prose(object_type, name) and self._may_name_area(value):
                result[name] = self._pattern.sub(lambda match: self._redact_match(match, area_path), value)
        return result

    def _may_name_area(self, text: str) -> bool:
        return "" in self._last_segments or not self._last_segments.isdisjoint(re.findall(r"[\w-]+", text.lower()))

    def _redact_match(self, match: re.Match[str], area_path: str) -> str:
        stem = match["path"].rstrip(".")  # a final period ends the sentence
        paths = list(accumulate(stem.lower().removesuffix(".git").split("/"), "{}/{}".format))
        if not (match["url"] or match["mention"]):
            if match["suffix"] and len(paths) == 1:
                paths.append(f"{area_path.lower().rpartition('/')[0]}/{paths[0]}")
            elif not match["suffix"]:
                del paths[0]  # a single word, or the first directory of a file's path, names no group
        if not any(path in self._omitted_paths for path in paths):
            return match[0]
        self.redaction_count += 1
        link_start = re.match(r"\]\(|href=.", match["url"] or "")
        return (link_start[0] if link_start else "") + PLACEHOLDER + match["path"][len(stem) :]


def _is_prose(object_type: str, name: str) -> bool:
    return object_type.endswith("trailers") or classify_field(object_type, name) is FieldType.PROSE
