"""The part of a mirror's state that queries need. It is cached, because loading the state takes longer than a query."""

import os
import time
from collections import Counter
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct, field
from xxhash import xxh3_64_intdigest

from copima import __version__
from copima.gitlab.resources import AREA_RESOURCES
from copima.storage.coverage import CoverageStatus, list_reported_resources, summarize_coverage
from copima.storage.lines import decode_object, read_lines
from copima.storage.paths import GAPS_FILE, HISTORY, JOURNAL_FILE, MANIFEST_FILE, SNAPSHOT_FILE
from copima.storage.reader import MirrorReader, open_committed_mirror
from copima.storage.runs import ResourceCoverage
from copima.storage.state import StateHeader
from copima.utils import filesystem

OUTLINE_FILE = "@outline"
# Without a snapshot, the state is derived from the manifest, the gaps and the lists of areas.
STATE_FILES = (SNAPSHOT_FILE, JOURNAL_FILE, MANIFEST_FILE, GAPS_FILE, *(f"{name}.jsonl" for name in AREA_RESOURCES))
# Some file systems store times in steps of two seconds, so a second change within one step may be undetectable.
TIMESTAMP_RESOLUTION_NS = 2 * 10**9


class AreaLocation(NamedTuple):
    id: str
    path: str
    directory: str
    removed_at: str | None = None


class _Outline(Struct):
    state_hash: int
    header: StateHeader
    areas: list[AreaLocation]
    removed_areas: list[AreaLocation]
    # By new name: the earlier name of a file that a killed crawl may not have moved yet.
    unfinished_renames: dict[str, str]
    reported_resources: list[str] | None = None
    # By resource, computed on demand: the areas by status, and the areas that should have a file.
    coverage: dict[str, dict[CoverageStatus, int]] = field(default_factory=dict)
    stored_area_ids: dict[str, list[str]] = field(default_factory=dict)


def compute_file_version(stat: os.stat_result, now_ns: int) -> tuple[int, ...]:
    """Return a value that differs after any change to the file. It is never repeated for a recently changed file."""
    is_recent = abs(now_ns - stat.st_ctime_ns) < TIMESTAMP_RESOLUTION_NS
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino, now_ns if is_recent else 0


def hash_values(*values: object) -> int:
    return xxh3_64_intdigest(msgspec.msgpack.encode(values))


def compute_state_hash(root: Path) -> int:
    stats, now_ns = [filesystem.get_stat(root / name) for name in STATE_FILES], time.time_ns()
    return hash_values(__version__, [stat and compute_file_version(stat, now_ns) for stat in stats])


def _locate_removed_areas(mirror: MirrorReader) -> list[AreaLocation]:
    """Return the location of each removed area, with its removal time from the root's history."""
    times = {}
    for text in read_lines(mirror.root / f"{HISTORY}.jsonl") if mirror.state.removed_areas else ():
        entry = decode_object(text) or {}
        if entry.get("resource") in AREA_RESOURCES and isinstance(record := entry.get("record"), dict):
            area_id = str(record.get("id"))
            times[area_id, str(record.get("createdAt"))] = times[area_id, ""] = entry.get("seenAt")
    return [
        AreaLocation(a.id, a.path, a.directory, times.get((a.id, str(a.created_at))) or times.get((a.id, "")))
        for a in mirror.state.removed_areas
    ]


class MirrorOutline:
    def __init__(self, root: Path, cache_directory: Path) -> None:
        self.root, self._path = root, cache_directory / OUTLINE_FILE
        state_hash, outline = compute_state_hash(root), None
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            outline = msgspec.msgpack.decode(self._path.read_bytes(), type=_Outline)
        self._is_modified = not outline or outline.state_hash != state_hash
        if not outline or self._is_modified:
            areas = sorted(self.mirror.state.areas.values(), key=lambda area: area.directory)
            locations = [AreaLocation(area.id, area.path, area.directory) for area in areas]
            # Whether a pending transaction is committed depends on other files too.
            outline = _Outline(
                0 if self.mirror.pending_transaction else state_hash,
                self.mirror.state.header,
                locations,
                _locate_removed_areas(self.mirror),
                self.mirror.unfinished_renames,
            )
        self._outline = outline
        # For a query about an earlier time, this replaces the current coverage.
        self.past_coverage: ResourceCoverage | None = None
        self.areas, self.unfinished_renames = outline.areas, outline.unfinished_renames
        self.header, self.removed_areas = outline.header, outline.removed_areas

    @cached_property
    def mirror(self) -> MirrorReader:
        return open_committed_mirror(self.root)

    def get_coverage(self, resource: str) -> Counter[CoverageStatus]:
        if self.past_coverage is not None:
            return Counter(self.past_coverage.get(resource) or {"never_fetched": 1})
        if resource not in self._outline.coverage:
            self._outline.coverage[resource] = summarize_coverage(self.mirror.state, [resource]).get(resource, {})
            self._is_modified = True
        return Counter(self._outline.coverage[resource])

    def list_reported_resources(self) -> list[str]:
        if self.past_coverage is not None:
            return list(self.past_coverage)
        if self._outline.reported_resources is None:
            self._outline.reported_resources, self._is_modified = list_reported_resources(self.mirror.state), True
        return self._outline.reported_resources

    def list_stored_area_ids(self, resource: str) -> list[str]:
        if resource not in self._outline.stored_area_ids:
            state = self.mirror.state
            area_ids = [area_id for area_id in state.areas if state.get_file(area_id, resource).size]
            self._outline.stored_area_ids[resource], self._is_modified = area_ids, True
        return self._outline.stored_area_ids[resource]

    def save_file(self) -> None:
        if self._is_modified:
            with suppress(OSError):  # the next query recomputes the outline
                filesystem.replace_file(self._path, msgspec.msgpack.encode(self._outline))
            self._is_modified = False
