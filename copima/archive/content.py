"""The areas and records that a search index, a site or a report may contain: all of a mirror, or its public part."""

import gc
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from pathlib import Path

from copima.gitlab.resources import AREA_RESOURCES, get_stored_resources
from copima.publishing.visibility import OmissionReason, PublicView
from copima.records import INSTANCE, Record, is_group
from copima.storage.coverage import Coverage, CoverageStatus, get_coverage
from copima.storage.lines import get_record_key
from copima.storage.reader import MirrorReader
from copima.storage.state import AreaState
from copima.streams import StreamKey

# The size and the modification time of each file.
type FileVersions = dict[str, tuple[int, int]]

# Each completes a sentence such as "The issues …". A stream with any other status has no missing record.
STATUS_DESCRIPTIONS = {
    "never_fetched": "were not fetched",
    "filtered": "were fetched only in part",
    "denied": "were denied to the account that crawled",
    "disabled": "are disabled, or restricted to members",
    "unsupported": "are not supported by this GitLab",
    "truncated": "were cut short by GitLab or by a size limit",
    "failed": "could not be fetched in full",
    "omitted": "are omitted, because they are not known to be public",
}


class MirrorContent:
    def __init__(self, mirror: MirrorReader, is_public: bool = False) -> None:
        self.mirror = mirror
        # The path of each area on which a decision about visibility has depended. The caller may clear it.
        self.consulted_paths: set[str] = set()
        self.public_view = view = PublicView(mirror, self.consulted_paths.add) if is_public else None
        areas = [area for area in mirror.state.areas.values() if area.id]
        reasons = {area.id: view.check_area(area.id) for area in areas} if view else {}
        self.omitted_areas = Counter(filter(None, reasons.values()))
        self.omitted_records: dict[StreamKey, Counter[OmissionReason]] = {}
        # By path in lower case, since GitLab ignores the case of a path.
        self.areas = {area.path.lower(): area for area in areas if not reasons.get(area.id)}
        # By resource: the status of each stream that was fetched without a gap.
        self.status_limits: dict[str, CoverageStatus] = {}
        self.get_records = lru_cache(64)(self.read_records)

    def read_records(self, area_id: str, resource: str) -> list[Record]:
        if resource not in get_stored_resources(area_id):
            return []
        stream = StreamKey(area_id, resource)
        if not self.public_view:
            return list({get_record_key(resource, each): each for each in self.mirror.iterate_records(stream)}.values())
        decisions = list(self.public_view.classify_records(stream))
        self.omitted_records[stream] = Counter(reason for _, reason in decisions if reason)
        return [record for record, reason in decisions if not reason]

    @cached_property
    def area_records(self) -> dict[str, Record]:
        return {record["id"]: record for name in AREA_RESOURCES for record in self.read_records(INSTANCE, name)}

    def get_status(self, area_id: str, resource: str) -> CoverageStatus | str:
        """Return the stream's coverage, or "omitted". A public site does not disclose the account's access."""
        if self.public_view and self.public_view.check_stream(StreamKey(area_id, resource)):
            return "omitted"
        return self.get_coverage(area_id, resource).status

    def get_coverage(self, area_id: str, resource: str) -> Coverage:
        coverage = get_coverage(self.mirror.state, area_id, resource)
        is_limited = resource in self.status_limits and coverage.status in ("complete", "unverified", "filtered")
        return Coverage(self.status_limits[resource], coverage.last_attempt) if is_limited else coverage


def get_file_versions(root: Path, directory: str, resources: Collection[str]) -> FileVersions:
    """Return the version of each file of `resources`. Unlike a checksum in the state, it reflects manual edits."""
    versions = {}
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(f"{root}/{directory}") as entries:
        for entry in entries:
            if (resource := entry.name.removesuffix(".jsonl")) in resources and resource != entry.name:
                status = entry.stat()
                versions[resource] = status.st_size, status.st_mtime_ns
    return dict(sorted(versions.items()))


@contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """Defer garbage collection, which takes a quarter of a build by default. Records have no reference cycles."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def get_area_kind(area: AreaState) -> str:
    return "group" if is_group(area.id) else "project"


def parse_time(timestamp: object) -> datetime | None:
    """Return the time in UTC, or None if `timestamp` is not a valid one."""
    try:
        moment = datetime.fromisoformat(str(timestamp))
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except ValueError, OverflowError:
        return None


def format_time(timestamp: object) -> str:
    """Return a text such as "2026-01-05 10:00 UTC", which sorts by time."""
    moment = parse_time(timestamp)
    return f"{moment.isoformat(' ')[:16]} UTC" if moment else ""


def get_username(user: Record | None) -> str:
    return str(user.get("username") or "") if user else ""
