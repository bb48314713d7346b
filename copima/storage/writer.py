"""Commits the records, gaps and effects of responses to the mirror."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import orjson

from copima.gitlab.resources import RESOURCES, get_invalidated_resources
from copima.records import Gap, Record, RecordBatch
from copima.storage.changes import ChangeSet
from copima.storage.index import IndexRow
from copima.storage.journal import FileAppend, FileUpdate, Transaction
from copima.storage.lines import (
    Line,
    create_line,
    decode_object,
    find_user_references,
    get_record_key,
    get_record_parent,
    read_lines,
)
from copima.storage.mirror import Mirror, Payloads
from copima.storage.state import FileState, StoredGap
from copima.storage.views import CrawlInfo, ViewMasks, get_view_masks
from copima.streams import (
    DropRecord,
    InvalidateStream,
    KeepRecords,
    MarkParentFetched,
    SetServerCount,
    StreamEffect,
    StreamKey,
    UpdateAttempt,
)
from copima.utils.text import get_current_timestamp


@dataclass
class RecordDiff:
    """Records as lines, with the index rows that their keys had when the stream's file was `file`."""

    stream: StreamKey
    file: FileState
    lines: dict[str, Line]
    rows: dict[str, IndexRow]
    # Set by the commit: the keys that were new or had changed.
    written_keys: set[str] = field(default_factory=set)


@dataclass
class _StreamWrite:
    stream: StreamKey
    masks: ViewMasks
    file: FileState
    texts: list[bytes] = field(default_factory=list)
    rows: list[tuple[str, str | None, int, int | None, int, int, int, int]] = field(default_factory=list)
    identical_keys: list[str] = field(default_factory=list)
    # The stored version has values that this account cannot read.
    partial_keys: list[str] = field(default_factory=list)


def compare_records(mirror: Mirror, batch: RecordBatch, crawl_number: int) -> RecordDiff:
    """Look up the records in the index, and remove from `batch` those that this crawl has already returned."""
    stream = StreamKey(batch.area_id, batch.resource)
    pairs = {line.key: (line, record) for record in batch.records for line in [create_line(batch.resource, record)]}
    rows = mirror.index.find_rows(stream, pairs)
    for key, row in rows.items() if RESOURCES[batch.resource].shared_parent_resource else ():
        line, record = pairs[key]
        pairs[key] = _keep_stored_parent(mirror, stream, line, row), record
    duplicates = {key for key, row in rows.items() if row.crawl == crawl_number and row.hash == pairs[key][0].hash}
    batch.records = [record for key, (_, record) in pairs.items() if key not in duplicates]
    lines = {key: line for key, (line, _) in pairs.items() if key not in duplicates}
    return RecordDiff(stream, mirror.state.get_file(*stream), lines, rows)


def list_drop_effects(batch: RecordBatch) -> list[DropRecord]:
    stream = StreamKey(batch.area_id, batch.resource)
    return [
        DropRecord(stream, get_record_key(batch.resource, record), get_record_parent(batch.resource, record))
        for record in batch.records
    ]


def _keep_stored_parent(mirror: Mirror, stream: StreamKey, line: Line, row: IndexRow) -> Line:
    """Return `line` with its stored parent, if several parents list the record and that parent is still stored.

    A merge request's notes include the comments on its commits (app/models/merge_request.rb, `related_notes`).
    """
    parents = StreamKey(stream.area_id, RESOURCES[stream.resource].shared_parent_resource)
    if not row.parent or row.parent == line.parent or not parents.resource:
        return line
    is_stored = any(each.hash is not None for each in mirror.index.find_rows(parents, [row.parent]).values())
    return create_line(stream.resource, orjson.loads(line.text) | {"_parent": row.parent}) if is_stored else line


def merge_partial_record(stored: Any, returned: Any, is_same_version: bool) -> Any:
    """Merge `returned`, another account's version, into `stored`. A value hidden from that account is kept."""
    if returned is None:  # in a later version, a scalar was cleared, but a reference may only be hidden
        return stored if is_same_version or isinstance(stored, dict | list) else None
    if isinstance(stored, dict) and isinstance(returned, dict) and stored.get("id") == returned.get("id"):
        names = stored | returned
        return {name: merge_partial_record(stored.get(name), returned.get(name), is_same_version) for name in names}
    if not is_same_version:
        return returned
    is_subset = isinstance(stored, list) and isinstance(returned, list) and all(each in stored for each in returned)
    # GitLab returns a withheld value as empty or masked, and "enabled" means enabled for this account.
    is_withheld = returned in ("", "****") or (stored is True and returned is False)
    return stored if is_subset or is_withheld else returned


class Commit:
    """One atomic write. Construct it, call `write_files` (which can run in a thread), and call `finish`."""

    def __init__(
        self,
        mirror: Mirror,
        crawl: CrawlInfo,
        diffs: Sequence[RecordDiff] = (),
        gaps: Sequence[Gap] = (),
        effects: Sequence[StreamEffect] = (),
    ) -> None:
        self._mirror, self._crawl, self._gaps, self._effects = mirror, crawl, gaps, effects
        self._transaction = transaction = Transaction()
        self._payloads: Payloads = []
        for gap in gaps:
            self._add_gap(gap)
        transaction.invalidated_streams += [effect.stream for effect in effects if isinstance(effect, InvalidateStream)]
        by_stream: dict[StreamKey, list[RecordDiff]] = defaultdict(list)
        for diff in diffs:
            if diff.lines:
                by_stream[diff.stream].append(diff)
        self._writes = [self._prepare_write(stream, each) for stream, each in by_stream.items()]
        changes = []
        for write in (write for write in self._writes if write.texts):
            name = mirror.state.areas[write.stream.area_id].get_file_name(write.stream.resource)
            transaction.appends.append(FileAppend(name, mirror.state.get_file(*write.stream), write.file))
            transaction.files.append(FileUpdate(write.stream, write.file, write.masks.own))
            self._payloads.append(write.texts)
            changes.append(ChangeSet(*write.stream, [(row[0], row[2]) for row in write.rows]))
        self.has_file_changes = bool(transaction.appends or transaction.gaps or transaction.invalidated_streams)
        if self.has_file_changes:
            mirror.begin_transaction(transaction, self._payloads, changes)

    def _add_gap(self, gap: Gap) -> None:
        key = StreamKey(gap.area, gap.resource)
        invalidated = [StreamKey(gap.area, resource) for resource in get_invalidated_resources(gap)]
        attempts = filter(None, map(self._mirror.index.find_attempt, invalidated))
        since = next((attempt.options.since for attempt, _ in attempts), None)
        stored = StoredGap(
            gap.reason, gap.detail, get_current_timestamp(), gap.key, gap.code, self._crawl.access.account, since
        )
        self._transaction.gaps.append((key, stored))
        self._transaction.invalidated_streams += invalidated  # immediately, because this crawl may never finish

    def _prepare_write(self, key: StreamKey, diffs: list[RecordDiff]) -> _StreamWrite:
        file = self._mirror.state.get_file(*key)
        lines = {record_key: line for diff in diffs for record_key, line in diff.lines.items()}
        if all(diff.file == file for diff in diffs):
            rows = {record_key: row for diff in diffs for record_key, row in diff.rows.items()}
        else:
            rows = self._mirror.index.find_rows(key, lines)
        write = _StreamWrite(key, get_view_masks(self._mirror, key), file)
        bit, position, new_count, checksum = write.masks.own, file.size, 0, 0
        list_keys_with_gaps = cache(partial(self._list_keys_with_gaps, key))
        for line in lines.values():
            row, owned_by = rows.get(line.key), bit
            if row and row.parent != line.parent:
                line = _keep_stored_parent(self._mirror, key, line, row)
            if row is None or row.position is None:
                new_count += 1
            elif row.hash == line.hash:
                write.identical_keys.append(line.key)
                continue
            elif row.hash is not None:
                is_incomplete = not list_keys_with_gaps().isdisjoint((line.key, line.parent))
                is_owner = not bit or not row.owned_by or bool(row.owned_by & write.masks.included)
                merged = line if is_owner and not is_incomplete else self._merge_with_stored(key, row, line, is_owner)
                if merged.hash == row.hash:
                    write.partial_keys.append(line.key)
                    continue
                line, owned_by = merged, bit if is_owner or merged.hash == line.hash else row.owned_by
            write.texts.append(line.text)
            write.rows.append((*line[:4], position, self._crawl.number, bit, owned_by))
            position, checksum = position + len(line.text), checksum + line.hash
        write.file = file.add_lines(position - file.size, len(write.texts), new_count, checksum)
        written_keys = {row[0] for row in write.rows}
        for diff in diffs:
            diff.written_keys = written_keys & diff.lines.keys()
            written_keys -= diff.written_keys
        return write

    def _list_keys_with_gaps(self, key: StreamKey) -> set[str]:
        stream = self._mirror.state.find_stream(*key)
        stored_keys = {gap.key for gap in stream.list_gaps() if gap.key} if stream else set()
        return stored_keys | {gap.key for gap in self._gaps if gap.key and (gap.area, gap.resource) == key}

    def _merge_with_stored(self, key: StreamKey, row: IndexRow, line: Line, is_owner: bool) -> Line:
        """Merge `line` with the stored record. If `is_owner`, keep failed fields; otherwise only add values."""
        stored = decode_object(next(read_lines(self._mirror.get_file_path(key), row.position or 0), b"")) or {}
        returned: Record = orjson.loads(line.text)
        is_same_version = stored.get("updatedAt") == returned.get("updatedAt")
        merged = stored | returned if is_owner else merge_partial_record(stored, returned, is_same_version)
        return line if merged == returned else create_line(key.resource, merged)

    def write_files(self) -> None:
        if self.has_file_changes:
            self._mirror.write_transaction(self._transaction, self._payloads)

    def finish(self) -> None:
        index, crawl_number = self._mirror.index, self._crawl.number
        for write in self._writes:
            bit = write.masks.own
            index.mark_returned(write.stream, write.identical_keys, crawl_number, bit, bit)
            index.mark_returned(write.stream, write.partial_keys, crawl_number, bit, 0)
            if write.rows:
                index.upsert_rows(write.stream, write.rows)
                index.add_user_references(
                    write.stream, find_user_references(write.stream.resource, b"".join(write.texts))
                )
        index.add_crawl_gaps(self._gaps)
        for effect in self._effects:
            self._apply_effect(effect)
        if self.has_file_changes:
            self._mirror.finish_transaction(self._transaction)
        elif self._writes or self._effects:
            self._mirror.commit_index()

    def _has_other_parent(self, stream: StreamKey, key: str, parent: str | None) -> bool:
        """Return True if `parent` is dropped, but the record is stored under another parent that lists it too."""
        index, parents = (
            self._mirror.index,
            StreamKey(stream.area_id, RESOURCES[stream.resource].shared_parent_resource),
        )
        row = index.find_rows(stream, [key]).get(key) if parents.resource and parent else None
        if not row or row.hash is None or row.parent == parent:
            return False
        return any(row.hash is None for row in index.find_rows(parents, [parent or ""]).values())

    def _apply_effect(self, effect: StreamEffect) -> None:
        index, crawl_number = self._mirror.index, self._crawl.number
        match effect:
            case KeepRecords(stream, keys):
                index.mark_returned(stream, keys, crawl_number, get_view_masks(self._mirror, stream).own, 0)
            case DropRecord(stream, key, parent):
                if not self._has_other_parent(stream, key, parent):
                    index.mark_dropped(stream, key, parent, crawl_number, get_view_masks(self._mirror, stream).own)
            case MarkParentFetched(stream, parent_id, parent_hash):
                index.add_fetched_parents(stream, {parent_id: parent_hash})
            case SetServerCount() | UpdateAttempt() if found := index.find_attempt(effect.stream):
                attempt, is_open = found
                if isinstance(effect, SetServerCount):
                    attempt.server_counts[effect.source] = effect.row_count
                else:
                    attempt.mode = effect.mode or attempt.mode
                    attempt.metadata = attempt.metadata.merge_with(effect.metadata)
                index.save_attempt(effect.stream, attempt, is_open)


def commit_records(
    mirror: Mirror, crawl: CrawlInfo, batches: Iterable[RecordBatch] = (), gaps: Sequence[Gap] = ()
) -> None:
    """Commit `batches` and `gaps` that belong to no response, bypassing the item pipelines."""
    commit = Commit(mirror, crawl, [compare_records(mirror, batch, crawl.number) for batch in batches], gaps)
    commit.write_files()
    commit.finish()
