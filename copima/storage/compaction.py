"""Rewrites a file with one line per key, and moves its superseded and deleted records to the area's history."""

import logging
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

from copima.gitlab.resources import AREA_RESOURCES, RESOURCES
from copima.records import INSTANCE, Record
from copima.storage.changes import ChangeSet
from copima.storage.journal import FileAppend, FileRename, FileUpdate, Transaction
from copima.storage.lines import (
    UserReferences,
    compute_hash,
    decode_record,
    encode_record,
    find_user_references,
    get_record_key,
    read_lines,
)
from copima.storage.mirror import Mirror, Payloads
from copima.storage.paths import DAMAGED_SUFFIX, HISTORY
from copima.storage.state import EMPTY_FILE, FileState, MirrorState
from copima.streams import StreamKey
from copima.utils import filesystem
from copima.utils.text import get_current_timestamp

logger = logging.getLogger(__name__)
FILES_PER_TRANSACTION = 64
MAX_HISTORY_BUFFER_SIZE = 2**20


@dataclass
class _HistoryBuffer:
    file: FileState
    lines: IO[bytes]


@dataclass
class _CompactedFile:
    stream: StreamKey
    file: FileState = EMPTY_FILE
    # The new offset of each line that has moved, or None for a dropped record's, with the record's key.
    positions: list[tuple[int | None, str]] = field(default_factory=list)
    removed_keys: list[str] = field(default_factory=list)
    user_references: UserReferences = field(default_factory=set)
    # The `alternate_key` values of the records that remain, if some are deleted.
    kept_alternate_keys: set[object] = field(default_factory=set)
    has_changed_title: bool = False
    has_reverted_record: bool = False


def compact_mirror(mirror: Mirror, deletions: Mapping[StreamKey, Collection[str]]) -> None:
    """Compact every stream that needs it, and delete the keys in `deletions`."""
    streams = [
        StreamKey(a.id, name) for a, name, stream in mirror.state.iterate_streams() if stream.file.needs_compaction
    ]
    compact_streams(
        mirror, dict.fromkeys([*streams, *mirror.index.list_streams_with_dropped_lines()], ()) | {**deletions}
    )


def compact_streams(mirror: Mirror, deletions: Mapping[StreamKey, Collection[str]]) -> None:
    streams = sorted(key for key in deletions if key.resource in RESOURCES)
    for batch in batched(streams, FILES_PER_TRANSACTION, strict=False):
        with ExitStack() as stack:
            compactor = _Compactor(mirror, stack)
            compactor.commit([compactor.write_file(key, set(deletions[key])) for key in batch], deletions)


def list_all_streams(state: MirrorState) -> list[StreamKey]:
    return [StreamKey(area.id, resource) for area, resource, stream in state.iterate_streams() if stream.views]


class _Compactor:
    """Writes each new file beside the old one. One transaction appends to the histories and renames the new files."""

    def __init__(self, mirror: Mirror, stack: ExitStack) -> None:
        self._mirror, self._stack = mirror, stack
        self._histories: dict[StreamKey, _HistoryBuffer] = {}
        self._timestamp = get_current_timestamp()

    def write_file(self, key: StreamKey, deleted_keys: set[str]) -> _CompactedFile:
        path, result = self._mirror.get_file_path(key), _CompactedFile(key)
        rows = self._mirror.index.iterate_rows(key)
        current_lines = {row.position: (row.key, row.hash is None) for row in rows if row.position is not None}
        superseded: dict[str, Record] = {}
        result.kept_alternate_keys = self._list_kept_alternate_keys(key, deleted_keys)
        old_position = size = line_count = checksum = 0
        self._stack.callback(self._remove_temporary_file, path)
        with filesystem.open_durable(filesystem.get_temporary_path(path)) as new_file:
            for text in read_lines(path):
                position, old_position = old_position, old_position + len(text)
                record_key, is_dropped = current_lines.get(position) or (None, False)
                is_removed = is_dropped or record_key in deleted_keys
                if record_key is None or is_removed or record_key in superseded:
                    is_latest = record_key is not None
                    self._process_version(
                        result, text, superseded, is_latest=is_latest, is_removed=is_removed, is_dropped=is_dropped
                    )
                if record_key is None:
                    continue
                if is_removed:
                    result.removed_keys.append(record_key)
                    result.positions.append((None, record_key))
                    continue
                if position != size:
                    result.positions.append((size, record_key))
                line = text if text.endswith(b"\n") else text + b"\n"
                size, line_count, checksum = size + new_file.write(line), line_count + 1, checksum + compute_hash(line)
                result.user_references |= find_user_references(key.resource, line)
        filesystem.fsync_directory(path.parent)
        result.file = EMPTY_FILE.add_lines(size, line_count, line_count, checksum)
        return result

    def _list_kept_alternate_keys(self, key: StreamKey, deleted_keys: set[str]) -> set[object]:
        if not (deleted_keys and (name := RESOURCES[key.resource].alternate_key)):
            return set()
        records = self._mirror.iterate_records(key)
        return {each.get(name) for each in records if get_record_key(key.resource, each) not in deleted_keys} - {None}

    def _remove_temporary_file(self, path: Path) -> None:
        if not self._mirror.pending_transaction:  # otherwise recovery may still have to rename it
            filesystem.get_temporary_path(path).unlink(missing_ok=True)

    def _process_version(
        self,
        result: _CompactedFile,
        text: bytes,
        superseded: dict[str, Record],
        *,
        is_latest: bool,
        is_removed: bool,
        is_dropped: bool,
    ) -> None:
        """Write the previous version of this line's record to the history, and the line too if it is removed."""
        key = result.stream
        if (record := decode_record(text, *key)) is None:
            self._save_damaged_line(key, text)
            return
        record_key = get_record_key(key.resource, record)
        if (previous := superseded.pop(record_key, None)) and previous != record:
            result.has_changed_title |= previous.get("title") != record.get("title")
            result.has_reverted_record |= str(record.get("updatedAt") or "~") < str(previous.get("updatedAt") or "")
            if key.area_id != INSTANCE or key.resource not in AREA_RESOURCES:  # the area's own history has that version
                self._add_history_entry(key, "updated", previous)
        if is_removed:
            result.has_changed_title = True
            is_replaced = record.get(RESOURCES[key.resource].alternate_key) in result.kept_alternate_keys
            change = "dropped" if is_dropped else "updated" if is_replaced else self._get_removal_type(key)
            self._add_history_entry(key, change, record)
        elif not is_latest:
            superseded[record_key] = record

    def _get_removal_type(self, key: StreamKey) -> str:
        """Return "trimmed" if --commits-depth limited the listing, as older commits may still exist, or else "gone"."""
        state = self._mirror.state
        views = state.get_stream(*key).views
        return "trimmed" if views and state.get_context(views[-1]).commits_depth else "gone"

    def _add_history_entry(self, key: StreamKey, change: str, record: Record) -> None:
        history_key = StreamKey(key.area_id, HISTORY)
        if (history := self._histories.get(history_key)) is None:
            lines = self._stack.enter_context(SpooledTemporaryFile(MAX_HISTORY_BUFFER_SIZE, dir=str(self._mirror.root)))  # noqa: SIM115
            history = self._histories[history_key] = _HistoryBuffer(self._mirror.state.get_file(*history_key), lines)
        text = encode_record({"resource": key.resource, "change": change, "seenAt": self._timestamp, "record": record})
        history.file = history.file.add_lines(history.lines.write(text), 1, 1, compute_hash(text))

    def _save_damaged_line(self, key: StreamKey, text: bytes) -> None:
        if text.strip():
            path = self._mirror.get_file_path(key)
            filesystem.append_to_files([(path.with_name(path.name + DAMAGED_SUFFIX), [text.rstrip(b"\n"), b"\n"])])

    def commit(self, results: list[_CompactedFile], deletions: Mapping[StreamKey, Collection[str]]) -> None:
        mirror, transaction = self._mirror, Transaction()
        payloads: Payloads = []
        for key, history in self._histories.items():
            name = mirror.state.areas[key.area_id].get_file_name(HISTORY)
            transaction.appends.append(FileAppend(name, mirror.state.get_file(*key), history.file))
            transaction.files.append(FileUpdate(key, history.file))
            history.lines.seek(0)
            payloads.append(history.lines)
        for result in results:
            name = mirror.state.areas[result.stream.area_id].get_file_name(result.stream.resource)
            is_empty = not result.file.size
            transaction.renames.append(
                FileRename(name, None) if is_empty else FileRename(name + filesystem.TEMPORARY_SUFFIX, name)
            )
            transaction.files.append(FileUpdate(result.stream, result.file))
            if result.has_changed_title:
                transaction.invalidated_streams += _list_denormalizing_streams(mirror.state, result.stream)
            mirror.index.apply_compaction(result.stream, result.positions, deletions[result.stream])
            mirror.index.add_user_references(result.stream, result.user_references, replace=True)
        if any(result.has_reverted_record for result in results):
            transaction.invalidated_streams += report_restore(mirror, "a record's updatedAt has moved backward")
        mirror.commit_transaction(
            transaction, payloads, [ChangeSet(*r.stream, deletes=r.removed_keys) for r in results]
        )


def report_restore(mirror: Mirror, evidence: str) -> list[StreamKey]:
    """Return the streams to invalidate because the server was restored from a backup: all, once per crawl."""
    if mirror.index_info.is_restore_detected:
        return []
    mirror.index_info.is_restore_detected = True
    logger.warning(
        "The server seems to have been restored from a backup (%s), so every list is fetched in full", evidence
    )
    return list_all_streams(mirror.state)


def _list_denormalizing_streams(state: MirrorState, changed: StreamKey) -> list[StreamKey]:
    """Return the streams, in the area and below it, whose records repeat the titles of the `changed` stream's."""
    resources = [name for name, each in RESOURCES.items() if changed.resource in each.denormalized_resources]
    if not resources:
        return []
    prefix = f"{state.areas[changed.area_id].path}/"
    areas = [area for area in state.areas.values() if f"{area.path}/".startswith(prefix)]
    return [StreamKey(area.id, resource) for area in areas for resource in resources if resource in area.streams]
