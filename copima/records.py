"""The data that responses contribute to the mirror: records, and gaps where records are missing."""

from collections.abc import Set
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

Record = dict[str, Any]
GapReason = Literal["denied", "disabled", "unsupported", "truncated", "failed"]
AreaType = Literal["Query", "Group", "Project"]
INSTANCE = ""  # the area id of records that belong to no group or project
ANONYMOUS = "anonymous"  # the account of a crawl without a token


class GapCode(StrEnum):
    """Identifies the gaps that the program itself acts on."""

    AREA_NOT_FOUND = "area_not_found"
    UNCONFIRMED_REMOVALS = "unconfirmed_removals"
    LIST_NOT_SUPPORTED = "list_not_supported"
    IMPORT_IN_PROGRESS = "import_in_progress"
    ACCESS_CHANGED = "access_changed"
    FILE_MODIFIED = "file_modified"
    COMPONENT_ERROR = "component_error"


@dataclass
class RecordBatch:
    """Records of one resource that belong to one area."""

    area_id: str
    resource: str
    records: list[Record]
    # Set by the commit: the keys of the records that were new or had changed.
    written_keys: Set[str] = frozenset()


@dataclass(frozen=True)
class Gap:
    """Missing data. With a key, one record or its children are affected. Otherwise the whole list may be incomplete."""

    area: str
    resource: str
    reason: GapReason
    detail: str
    key: str | None = None
    code: GapCode | None = None


def get_numeric_id(global_id: str) -> str:
    """Return the 7 of gid://gitlab/Project/7."""
    return global_id.rpartition("/")[2]


def is_group(area_id: str) -> bool:
    return "/Group/" in area_id


def get_area_type(area_id: str) -> AreaType:
    """Return the GraphQL type that has the area's lists."""
    return "Query" if area_id == INSTANCE else "Group" if is_group(area_id) else "Project"
