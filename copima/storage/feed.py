"""The change feed: the change log's entries, each joined with its record. Nothing in this module writes.

    feed = ChangeFeed(root)
    for change in feed.iterate_changes(saved_cursor if feed.accepts_cursor(saved_cursor) else START):
        ...
    saved_cursor = feed.cursor

A record is identified by its resource, area and key. Only the last change to each record is returned, so a consumer
that applies the changes in order, from START or from any cursor, ends with exactly the mirror's records.
"""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import orjson
from msgspec import Struct

from copima.exceptions import CopimaError, UsageError
from copima.gitlab.resources import AREA_RESOURCES, RESOURCES
from copima.records import INSTANCE, Record
from copima.storage.changes import ChangeSet, LogPosition, read_change_set, read_changes, scan_change_log
from copima.storage.lines import compute_hash, decode_object, encode_record, get_record_key, read_lines
from copima.storage.paths import CHANGE_LOG_DIRECTORY
from copima.storage.reader import open_committed_mirror
from copima.streams import StreamKey

# A running crawl can rewrite a file after the feed has found its lines.
MAX_READ_ATTEMPTS = 4
# In place of a line's offset: a later change replaces this one, or the file lacks the logged version.
SUPERSEDED, NOT_FOUND = -1, -2


class FeedCursor(NamedTuple):
    sequence: int
    # The run that made that change, if known. A mirror that was restored or recrawled reuses sequence numbers.
    run_id: str = ""


START = FeedCursor(0)


class Change(Struct, frozen=True, gc=False):
    sequence: int
    timestamp: str | None
    run_id: str | None
    resource: str
    # The group or project that owns the record, or None. A group's or project's own record has its own id here.
    area_id: str | None
    key: str
    # The record as a line of JSON, or None if it was deleted.
    line: bytes | None

    @property
    def record(self) -> Record | None:
        return orjson.loads(self.line) if self.line else None


@dataclass
class _StreamPlan:
    """The location of the requested changes to one stream."""

    positions: list[LogPosition]
    # By change set: the offset of each change's line in the stream's file, which is 0 for a delete.
    offsets: dict[int, array[int]] | None = None


class ChangeFeed:
    """The changes up to the last one that was committed when the feed was opened. A crawl may be running."""

    def __init__(self, root: Path, state_directory: Path | None = None) -> None:
        self._root, self._state_directory = root, state_directory
        self.mirror = self._latest_mirror = open_committed_mirror(root, state_directory)
        self._header = self.mirror.state.header
        # The keys that a crawl has changed since the feed was opened.
        self._later_keys: dict[StreamKey, set[str]] = defaultdict(set)

    @property
    def cursor(self) -> FeedCursor:
        """The cursor from which to continue after all changes. It is START while the log lacks stored records."""
        sequence = self._header.last_sequence
        if self._header.needs_log_baseline or sequence < self._header.log_start:
            return START
        return FeedCursor(sequence, self._find_run_id(sequence))

    def accepts_cursor(self, cursor: FeedCursor) -> bool:
        """Return False if `cursor` is invalid. The consumer must then discard its records and restart from START."""
        return not self._describe_invalid_cursor(cursor)

    def iterate_changes(self, after: FeedCursor = START, resources: Collection[str] | None = None) -> Iterator[Change]:
        """Yield the changes in the order of their sequence numbers."""
        if reason := self._describe_invalid_cursor(after):
            raise UsageError(reason)
        if not after.sequence and self._header.needs_log_baseline:
            yield from self._iterate_stored_records(resources)
            return
        plans = self._plan_streams(after.sequence, resources)
        for change_set in read_changes(self._root, self._header, self._get_start(after.sequence)):
            if plan := plans.get(StreamKey(change_set.area_id, change_set.resource)):
                yield from self._resolve_change_set(change_set, plan, after.sequence)

    def list_changed_streams(self, after: FeedCursor = START) -> set[StreamKey]:
        """Return the streams that have changes, without reading any record. Groups and projects are the root's."""
        if reason := self._describe_invalid_cursor(after):
            raise UsageError(reason)
        if not after.sequence and self._header.needs_log_baseline:
            return set(self._list_stored_streams(None))
        return set(self._plan_streams(after.sequence, None))

    def _find_run_id(self, sequence: int) -> str:
        return next((change.run_id for change in read_changes(self._root, self._header, sequence - 1)), "")

    def _describe_invalid_cursor(self, cursor: FeedCursor) -> str | None:
        header, remedy = self._header, "Discard the records that you have read, and start again with --after 0."
        if not cursor.sequence:
            return None
        if not header.log_segments:
            return f"{self._root} has no change log. Run `copima sync` once, which creates it."
        if cursor.sequence < header.log_start:
            return f"The change log was lost after the sequence number {cursor.sequence}, and was restarted. {remedy}"
        if cursor.sequence < header.min_feed_cursor:
            return f"The change log was rewritten after the sequence number {cursor.sequence}. {remedy}"
        if cursor.sequence > header.last_sequence:
            return (
                f"The sequence number {cursor.sequence} is after this mirror's last one, {header.last_sequence}, so "
                f"it belongs to another mirror, or this one was restored from a backup. {remedy}"
            )
        if cursor.run_id and cursor.run_id != self._find_run_id(cursor.sequence):
            return (
                f"The change {cursor.sequence} was not made by the run {cursor.run_id}, so this mirror was replaced "
                f"or restored from a backup. {remedy}"
            )
        return None

    def _get_start(self, after_sequence: int) -> int:
        return max(after_sequence, self._header.log_start - 1)

    def _plan_streams(self, after_sequence: int, resources: Collection[str] | None) -> dict[StreamKey, _StreamPlan]:
        plans: dict[StreamKey, _StreamPlan] = defaultdict(lambda: _StreamPlan([]))
        covered_sequence = self._get_start(after_sequence)
        for position, change_set in scan_change_log(self._root, self._header, covered_sequence):
            if change_set.sequence > covered_sequence + 1:
                break
            covered_sequence = change_set.next_sequence - 1
            if _is_selected(stream := StreamKey(change_set.area_id, change_set.resource), resources):
                plans[stream].positions.append(position)
        if covered_sequence < self._header.last_sequence:
            raise CopimaError(
                f"{self._root / CHANGE_LOG_DIRECTORY} is damaged after the sequence number {covered_sequence}. "
                "Restore it from a backup, or run `copima crawl`, which restarts it."
            )
        return plans

    def _resolve_change_set(self, change_set: ChangeSet, plan: _StreamPlan, after_sequence: int) -> list[Change]:
        """Return the set's changes that are not superseded, with their records."""
        stream = StreamKey(change_set.area_id, change_set.resource)
        for attempt in range(MAX_READ_ATTEMPTS):
            if attempt > 1:  # the first retry uses the state that was read for an earlier stream
                self._reload_state()
            if attempt or plan.offsets is None:
                plan.offsets = self._locate_changes(stream, plan.positions, after_sequence)
            if (changes := self._read_records(change_set, plan.offsets[change_set.sequence])) is not None:
                del plan.positions[0], plan.offsets[change_set.sequence]
                return changes
        path = self._latest_mirror.get_file_path(stream) if stream.area_id in self._latest_mirror.state.areas else ""
        raise CopimaError(
            f"{path or stream.area_id} lacks a record that the change log lists, so another program has changed it. "
            "Run `copima sync`, which repairs it, and continue after the last change that you have read."
        )

    def _reload_state(self) -> None:
        known_sequence = self._latest_mirror.state.header.last_sequence
        self._latest_mirror = open_committed_mirror(self._root, self._state_directory)
        for change in read_changes(self._root, self._latest_mirror.state.header, known_sequence):
            later_keys = self._later_keys[StreamKey(change.area_id, change.resource)]
            later_keys.update((key for key, _ in change.upserts), change.deletes)

    def _locate_changes(
        self, stream: StreamKey, positions: list[LogPosition], after_sequence: int
    ) -> dict[int, array[int]]:
        offsets: dict[int, array[int]] = {}
        # By key: the last change, as its change set's offsets, its index in them and the hash of its line.
        last_changes: dict[str, tuple[array[int], int, int | None]] = {}
        for change_set in map(read_change_set, positions):
            set_offsets = offsets[change_set.sequence] = array("q", [SUPERSEDED]) * change_set.change_count
            entries = (*change_set.upserts, *((key, None) for key in change_set.deletes))
            for index in range(max(0, after_sequence + 1 - change_set.sequence), len(entries)):
                last_changes[entries[index][0]] = set_offsets, index, entries[index][1]
        line_offsets = self._find_lines(stream, {each[2] for each in last_changes.values() if each[2] is not None})
        later_keys = self._later_keys.get(stream, ())
        for key, (set_offsets, index, line_hash) in last_changes.items():
            offset = 0 if line_hash is None else line_offsets.get(line_hash, NOT_FOUND)
            set_offsets[index] = SUPERSEDED if offset == NOT_FOUND and key in later_keys else offset
        return offsets

    def _find_path(self, stream: StreamKey) -> Path | None:
        mirror = self._latest_mirror
        return mirror.find_file_path(stream) if stream.area_id in mirror.state.areas else None

    def _find_lines(self, stream: StreamKey, hashes: set[int]) -> dict[int, int]:
        """Return the offset of each line that has one of `hashes`."""
        offsets: dict[int, int] = {}
        path = self._find_path(stream)
        # The log has the hash of a record as copima writes it, which an editor or Git may have reformatted since.
        for normalize in (bytes, _normalize_line):
            offset = 0
            for text in read_lines(path) if path and len(offsets) < len(hashes) else ():
                if (line_hash := compute_hash(normalize(text))) in hashes:
                    offsets[line_hash] = offset
                offset += len(text)
        return offsets

    def _read_records(self, change_set: ChangeSet, offsets: array[int]) -> list[Change] | None:
        """Return the changes of `change_set` with their records, or None if a line is not at its offset."""
        stream, upsert_count = StreamKey(change_set.area_id, change_set.resource), len(change_set.upserts)
        lines: dict[int, bytes | None] = {}
        if indexes := [index for index in range(upsert_count) if offsets[index] != SUPERSEDED]:
            if NOT_FOUND in offsets or not (path := self._find_path(stream)):
                return None
            with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
                for index in indexes:
                    file.seek(offsets[index])
                    line, expected_hash = file.readline(), change_set.upserts[index][1]
                    if (
                        compute_hash(line) == expected_hash
                        or compute_hash(line := _normalize_line(line)) == expected_hash
                    ):
                        lines[index] = line
            if len(lines) < len(indexes):
                return None
        lines |= {index: None for index in range(upsert_count, len(offsets)) if offsets[index] != SUPERSEDED}
        keys = [*(key for key, _ in change_set.upserts), *change_set.deletes]
        sequence, timestamp, run_id = change_set.sequence, change_set.timestamp, change_set.run_id
        return [
            Change(sequence + index, timestamp, run_id, stream.resource, _get_owner(stream, key), key, line)
            for index, line in lines.items()
            for key in [keys[index]]
        ]

    def _list_stored_streams(self, resources: Collection[str] | None) -> Iterator[StreamKey]:
        for area, resource, state in self.mirror.state.iterate_streams():
            if state.file.size and resource in RESOURCES and _is_selected(StreamKey(area.id, resource), resources):
                yield StreamKey(area.id, resource)

    def _iterate_stored_records(self, resources: Collection[str] | None) -> Iterator[Change]:
        """Yield every record with the sequence number 0, for a mirror whose log does not list them all yet."""
        for stream in self._list_stored_streams(resources):
            records = self.mirror.iterate_records(stream)
            for key, line in {get_record_key(stream.resource, each): encode_record(each) for each in records}.items():
                yield Change(0, None, None, stream.resource, _get_owner(stream, key), key, line)


def _is_selected(stream: StreamKey, resources: Collection[str] | None) -> bool:
    """Return True if `stream` is in `resources`, and is not an area's copy of its record in the root's list."""
    is_copy = stream.resource in AREA_RESOURCES and stream.area_id != INSTANCE
    return not is_copy and (resources is None or stream.resource in resources)


def _get_owner(stream: StreamKey, key: str) -> str | None:
    return stream.area_id or (key if stream.resource in AREA_RESOURCES else None)


def _normalize_line(text: bytes) -> bytes:
    return encode_record(record) if (record := decode_object(text)) else b""


def encode_change(change: Change) -> bytes:
    """Return the line that `copima changes` prints."""
    fields = {
        "sequence": change.sequence,
        "timestamp": change.timestamp,
        "operation": "upsert" if change.line else "delete",
        "resource": change.resource,
        "key": change.key,
        "_area": change.area_id,
        "run": change.run_id,
        "record": orjson.Fragment(change.line[:-1]) if change.line else None,
    }
    return encode_record(fields)
