"""The effects of a response on a stream, other than records and gaps. A stream is one resource of one area."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace


class StreamKey(NamedTuple):
    area_id: str
    resource: str


class SyncMode(StrEnum):
    # Every row is listed, so a stored record that is missing may be deleted.
    FULL = "full"
    # Only the rows that changed since the watermark are listed.
    INCREMENTAL = "incremental"
    # A filter, such as --since, limits the rows.
    FILTERED = "filtered"
    # The server's response proves that the stored records are current, as unchanged refs do for commits.
    UNCHANGED = "unchanged"


class StreamMetadata(Struct, frozen=True, omit_defaults=True, gc=False):
    """The values that the next crawl compares with the server's."""

    # Commit ids by sealed ref name, and the default branch's commit id.
    ref_tips: dict[str, str] | None = None
    default_tip: str | None = None
    # A hash of the project's repository attributes.
    repository_hash: int | None = None
    # The `updatedAt` and `iid` of the record that was updated last. A restore from a backup reverts that one first.
    newest_record: tuple[str, str] | None = None

    def merge_with(self, newer: StreamMetadata) -> StreamMetadata:
        changes = {name: value for name, value in asdict(newer).items() if value is not None}
        if self.newest_record and newer.newest_record:
            changes["newest_record"] = max(self.newest_record, newer.newest_record)
        return replace(self, **changes)


NO_METADATA = StreamMetadata()


@dataclass(frozen=True, slots=True)
class KeepRecords:
    """These stored records are still on the server, although they were not fetched again."""

    stream: StreamKey
    keys: list[str]


@dataclass(frozen=True, slots=True)
class DropRecord:
    """A hook dropped this record. The index keeps its key, so that the counts still match the server's."""

    stream: StreamKey
    key: str
    parent: str | None


@dataclass(frozen=True, slots=True)
class SetServerCount:
    """The server's count of the rows in one of the stream's sources, or None if it could not count them."""

    stream: StreamKey
    source: str
    row_count: int | None


@dataclass(frozen=True, slots=True)
class UpdateAttempt:
    """Add metadata to the stream's open attempt, and set its mode if that was not known when it was opened."""

    stream: StreamKey
    metadata: StreamMetadata = NO_METADATA
    mode: SyncMode | None = None


@dataclass(frozen=True, slots=True)
class InvalidateStream:
    """The stream must be listed in full, by this crawl or by the next one."""

    stream: StreamKey


@dataclass(frozen=True, slots=True)
class MarkParentFetched:
    """A per-parent endpoint was fetched to its end for the version of the parent that has `parent_hash`."""

    stream: StreamKey
    parent_id: str
    parent_hash: int


type StreamEffect = KeepRecords | DropRecord | SetServerCount | UpdateAttempt | InvalidateStream | MarkParentFetched
