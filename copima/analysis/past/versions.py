"""Finds the version that a record had at a position in the change log.

The log identifies a version by the hash of its line. The line is in the stream's file, in a history, or among the files
of a removed area.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from copima.exceptions import CopimaError
from copima.gitlab.resources import AREA_RESOURCES
from copima.records import INSTANCE, Record
from copima.storage.changes import LogPosition, get_segment_name, read_change_set
from copima.storage.lines import compute_hash, decode_object, encode_record, read_lines
from copima.storage.paths import CHANGE_LOG_DIRECTORY, HISTORY
from copima.storage.reader import MirrorReader
from copima.storage.state import AreaState
from copima.streams import StreamKey


class KeyChange(NamedTuple):
    """The hashes of a record's line at the start and at the end of an interval. None means that it did not exist."""

    old_hash: int | None
    new_hash: int | None
    # The time of the last change in the interval.
    timestamp: str


class _ChangeSetHeader(msgspec.Struct, gc=False):
    """The header fields of a change set. Decoding it skips the keys, which are most of the log."""

    area_id: str
    resource: str
    sequence: int


class VersionFinder:
    def __init__(self, mirror: MirrorReader) -> None:
        self._mirror = mirror
        self._areas: dict[str, list[AreaState]] = defaultdict(list)
        for area in (*mirror.state.areas.values(), *mirror.state.removed_areas):
            self._areas[area.id].append(area)

    @cached_property
    def _change_sets(self) -> dict[str, dict[str, list[tuple[int, Path, int]]]]:
        """By resource and area: the first sequence number and the position of each change set."""
        root, header, decoder = self._mirror.root, self._mirror.state.header, msgspec.json.Decoder(_ChangeSetHeader)
        change_sets: dict[str, dict[str, list[tuple[int, Path, int]]]] = defaultdict(lambda: defaultdict(list))
        for segment in (each for each in header.log_segments if each.next_sequence > header.log_start):
            path, offset = root / get_segment_name(segment.first_sequence), 0
            try:
                for text in read_lines(path, 0, segment.file.size):
                    each = decoder.decode(text)
                    change_sets[each.resource][each.area_id].append((each.sequence, path, offset))
                    offset += len(text)
            except msgspec.DecodeError, UnicodeDecodeError:
                pass
            if offset != segment.file.size:
                raise CopimaError(f"{root / CHANGE_LOG_DIRECTORY} is damaged. Restore it from a backup.")
        return change_sets

    def list_changed_areas(self, resource: str, start: int) -> list[str]:
        """Return the areas whose stream has a change after the sequence number `start`, without the copies."""
        if start >= self._mirror.state.header.last_sequence:
            return []
        area_ids = [area_id for area_id, each in self._change_sets[resource].items() if each[-1][0] > start]
        return [area_id for area_id in area_ids if area_id == INSTANCE or resource not in AREA_RESOURCES]

    def find_changes(self, stream: StreamKey, start: int, end: int | None = None) -> dict[str, KeyChange]:
        """Return the keys whose version after the sequence number `end`, or now, differs from that after `start`."""
        if start >= self._mirror.state.header.last_sequence:
            return {}
        entries = self._change_sets[stream.resource].get(stream.area_id, [])
        changes: dict[str, KeyChange] = {}
        for sequence, path, offset in entries:
            if sequence > start and (end is None or sequence <= end):
                each = read_change_set(LogPosition(path, offset))
                versions = (*each.upserts, *((key, None) for key in each.deletes))
                changes |= {key: KeyChange(None, line_hash, each.timestamp) for key, line_hash in versions}
        unknown_keys = set(changes)
        for sequence, path, offset in reversed(entries):
            if sequence <= start and unknown_keys:
                each = read_change_set(LogPosition(path, offset))
                unknown_keys.difference_update(each.deletes)
                for key, line_hash in [pair for pair in each.upserts if pair[0] in unknown_keys]:
                    changes[key] = changes[key]._replace(old_hash=line_hash)
                    unknown_keys.discard(key)
        return {key: change for key, change in changes.items() if change.old_hash != change.new_hash}

    def read_versions(self, stream: StreamKey, keys_by_hash: Mapping[int, str]) -> dict[int, Record]:
        """Return the records of `stream` by hash, omitting any that was purged or edited by another program."""
        records: dict[int, Record] = {}
        # The earlier versions of a group or a project are in its own directory.
        owners = set(keys_by_hash.values()) if stream.resource in AREA_RESOURCES else set()
        for record in self._iterate_versions(stream, owners) if keys_by_hash else ():
            if (line_hash := compute_hash(encode_record(record))) in keys_by_hash:
                records[line_hash] = record
                if len(records) == len(keys_by_hash):
                    break
        return records

    def _iterate_versions(self, stream: StreamKey, other_area_ids: set[str]) -> Iterator[Record]:
        areas = [area for area_id in (stream.area_id, *other_area_ids) for area in self._areas.get(area_id, ())]
        quoted_resource = f'"{stream.resource}"'.encode()
        for area in areas:
            for text in read_lines(self._find_path(area, HISTORY)):
                entry = decode_object(text) if quoted_resource in text else None
                if entry and entry.get("resource") == stream.resource and isinstance(entry.get("record"), dict):
                    yield entry["record"]
        for area in areas:
            yield from filter(None, map(decode_object, read_lines(self._find_path(area, stream.resource))))

    def _find_path(self, area: AreaState, resource: str) -> Path:
        if area.is_removed:
            return self._mirror.root / area.get_file_name(resource)
        return self._mirror.find_file_path(StreamKey(area.id, resource))
