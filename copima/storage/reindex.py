"""Synchronizes the index and the state with the files, which are authoritative.

They differ after a kill, when the index is lost, and when another program has changed a file.
"""

import logging
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from uuid import uuid4

from copima.gitlab.resources import RESOURCES, get_listing_resources
from copima.records import GapCode
from copima.storage.changes import ChangeSet, read_changes, repair_change_log
from copima.storage.compaction import compact_streams
from copima.storage.evidence import compute_masks, read_evidence
from copima.storage.index import IndexedFile
from copima.storage.journal import FileUpdate, Transaction
from copima.storage.layout import list_file_resources
from copima.storage.lines import (
    UserReferences,
    compute_hash,
    create_line,
    decode_record,
    find_user_references,
    measure_file,
    read_lines,
)
from copima.storage.mirror import Mirror
from copima.storage.paths import HISTORY
from copima.storage.state import EMPTY_FILE, AreaState, FileState, StoredGap, StreamState
from copima.streams import StreamKey
from copima.utils import filesystem
from copima.utils.text import get_current_timestamp

logger = logging.getLogger(__name__)
MAX_TRANSACTION_CHANGES = 100_000
MAX_UPSERTS_PER_CHANGE_SET = 5_000
NOT_INDEXED = IndexedFile(0, "0", 0)


@dataclass
class _ChangedFile:
    stream: StreamKey
    file: FileState
    has_invalid_lines: bool = False


def synchronize_index(mirror: Mirror, *, verify_checksums: bool = False) -> None:
    """Update the index. With `verify_checksums`, also read the files whose size and change time are as expected."""
    header = mirror.state.header
    if repair_change_log(mirror.root, header, verify_checksums=verify_checksums):
        mirror.save_state()
    for area_id in mirror.index.list_area_ids() - mirror.state.areas.keys():
        mirror.index.delete_area(area_id)
    reindex_areas(mirror, list(mirror.state.areas.values()), verify_checksums=verify_checksums)
    mirror.is_index_current = True
    if header.needs_log_baseline:
        header.needs_log_baseline = False
        mirror.save_state()
    else:
        mirror.commit_index()


def reindex_areas(
    mirror: Mirror, areas: Collection[AreaState], *, verify_checksums: bool = False, are_returning: bool = False
) -> None:
    """Reindex `areas`. `are_returning` means that the change log lacks their records, though no file has changed."""
    changed_files = [each for area in areas for each in _reindex_area(mirror, area, verify_checksums)]
    is_baseline = mirror.state.header.needs_log_baseline and not are_returning
    streams = {changed_file.stream for changed_file in changed_files}
    if is_baseline or are_returning:
        streams |= {StreamKey(area.id, resource) for area in areas for resource in area.streams}
    if streams or is_baseline:
        _log_differences(mirror, streams, {each.stream: each.file for each in changed_files}, is_baseline)
    # Nothing can be appended after a torn line.
    compact_streams(mirror, {each.stream: () for each in changed_files if each.has_invalid_lines})


def _reindex_area(mirror: Mirror, area: AreaState, verify_checksums: bool) -> Iterator[_ChangedFile]:
    """Index the area's files where necessary, and yield those that differ from the state."""
    indexed_files, stats = mirror.index.list_files(area.id), _stat_files(mirror, area)
    stored = {resource for resource, stream in area.streams.items() if stream.file.size}
    for resource in sorted((stats.keys() | stored | indexed_files.keys()) & list_file_resources(area.id)):
        key, indexed = StreamKey(area.id, resource), indexed_files.get(resource, NOT_INDEXED)
        expected, stat = mirror.state.get_file(*key), stats.get(resource)
        size, changed_at = (stat.st_size, stat.st_ctime_ns) if stat else (0, 0)
        is_indexed = indexed.matches_file(expected)
        if is_indexed and (size, changed_at) == (expected.size, indexed.changed_at) and not verify_checksums:
            continue
        is_intact = size == expected.size and measure_file(mirror.get_file_path(key)).has_same_content(expected)
        if resource == HISTORY and not is_intact:
            yield _adopt_history(mirror, key)
        elif resource != HISTORY and not (is_indexed and is_intact):
            actual = _index_file(mirror, key, is_intact)
            if actual.file != expected or actual.has_invalid_lines:
                yield actual
        if not is_indexed or changed_at != indexed.changed_at:
            mirror.index.set_file(key, expected, changed_at if is_intact else -1)
    for resource in area.streams.keys() - indexed_files.keys():
        if resource in RESOURCES and RESOURCES[resource].is_per_parent:
            key = StreamKey(area.id, resource)
            mirror.index.add_fetched_parents(key, read_evidence(mirror.root, key).fetched_parents)


def _stat_files(mirror: Mirror, area: AreaState) -> dict[str, os.stat_result]:
    """Return the area's record files by resource, and delete the temporary ones that a kill has left."""
    stats, resources = {}, list_file_resources(area.id)
    try:
        entries = list(os.scandir(mirror.root / area.directory))
    except FileNotFoundError, NotADirectoryError:
        return {}
    for entry in entries:
        resource, _, suffix = entry.name.partition(".")
        if resource in resources and suffix == "jsonl" and entry.is_file():
            stats[resource] = entry.stat()
        elif resource in RESOURCES and suffix == f"jsonl{filesystem.TEMPORARY_SUFFIX}":
            os.unlink(entry.path)  # noqa: PTH108 (a DirEntry has no Path)
    return stats


def _adopt_history(mirror: Mirror, key: StreamKey) -> _ChangedFile:
    """Accept the current content of the history file `key`, and terminate an unfinished last line."""
    path = mirror.get_file_path(key)
    size = filesystem.get_file_size(path)
    if size and next(read_lines(path, size - 1)) != b"\n":
        filesystem.append_to_files([(path, [b"\n"])])
    return _ChangedFile(key, measure_file(path))


def _index_file(mirror: Mirror, key: StreamKey, is_intact: bool) -> _ChangedFile:
    """Index the file `key`. The saved evidence applies only if `is_intact`; otherwise no line has any."""
    stream = mirror.state.find_stream(*key) or StreamState()
    mask, exceptions = compute_masks(stream, read_evidence(mirror.root, key)) if is_intact else (0, {})
    result = _ChangedFile(key, EMPTY_FILE)
    references: UserReferences = set()

    def create_rows() -> Iterator[tuple[object, ...]]:
        size = line_count = checksum = 0
        for text in read_lines(mirror.get_file_path(key)):
            if record := decode_record(text, *key):
                line = create_line(key.resource, record)
                references.update(find_user_references(key.resource, line.text))
                yield *line[:4], size, 0, *exceptions.get(line.key, (mask, mask))
            result.has_invalid_lines |= not record or not text.endswith(b"\n")
            size, line_count, checksum = size + len(text), line_count + 1, checksum + compute_hash(text)
        result.file = EMPTY_FILE.add_lines(size, line_count, 0, checksum)

    record_count = mirror.index.replace_rows(key, create_rows())
    result.file = result.file.add_lines(0, 0, record_count, 0)
    mirror.index.add_user_references(key, references, replace=True)
    return result


def _iterate_logged_changes(
    mirror: Mirror, streams: Collection[StreamKey] | None
) -> Iterator[tuple[str, str, str, int | None]]:
    header = mirror.state.header
    for change in read_changes(mirror.root, header, header.log_start - 1):
        if streams is None or (change.area_id, change.resource) in streams:
            yield from ((change.area_id, change.resource, key, line_hash) for key, line_hash in change.upserts)
            yield from ((change.area_id, change.resource, key, None) for key in change.deletes)


def _log_differences(
    mirror: Mirror, streams: set[StreamKey], actual_files: dict[StreamKey, FileState], is_baseline: bool
) -> None:
    """Update the change log and the state from the index rows of `streams`."""
    index = mirror.index
    index.load_logged_versions(_iterate_logged_changes(mirror, None if is_baseline else streams))
    transaction, changes, change_count = Transaction(), list[ChangeSet](), 0
    for key in sorted(streams | index.list_logged_streams()):
        logged = index.get_logged_versions(key)
        stored = ((row.key, row.hash) for row in index.iterate_rows(key) if row.hash is not None)
        upserts = [(name, line_hash) for name, line_hash in stored if logged.pop(name, None) != line_hash]
        changes += _split_changes(key, upserts, list(logged), is_baseline)
        change_count += len(upserts) + len(logged)
        if key in actual_files:
            _add_file_update(mirror, transaction, key, actual_files[key], has_changed_records=bool(upserts or logged))
        if change_count >= MAX_TRANSACTION_CHANGES:
            mirror.commit_transaction(transaction, changes=changes)
            transaction, changes, change_count = Transaction(), [], 0
    mirror.commit_transaction(transaction, changes=changes)
    index.load_logged_versions(())


def _split_changes(
    key: StreamKey, upserts: list[tuple[str, int]], deletes: list[str], is_baseline: bool
) -> Iterable[ChangeSet]:
    for start in range(0, len(upserts), MAX_UPSERTS_PER_CHANGE_SET):
        yield ChangeSet(*key, upserts[start : start + MAX_UPSERTS_PER_CHANGE_SET], is_baseline=is_baseline)
    yield ChangeSet(*key, deletes=deletes, is_baseline=is_baseline)


def _add_file_update(
    mirror: Mirror, transaction: Transaction, key: StreamKey, actual: FileState, *, has_changed_records: bool
) -> None:
    expected = mirror.state.get_file(*key)
    is_modified = not actual.has_same_content(expected)
    transaction.files.append(FileUpdate(key, actual, 0 if is_modified and has_changed_records else None))
    if not is_modified or key.resource == HISTORY:
        return
    transaction.invalidated_streams += [StreamKey(key.area_id, name) for name in get_listing_resources(key.resource)]
    mirror.index.add_fetched_parents(key, {}, replace=True)
    mirror.index_info.id = str(uuid4())
    if has_changed_records and expected.size:
        logger.warning("%s was changed by another program, so its records are fetched again", mirror.get_file_path(key))
        detail = "the file was changed by another program"
        transaction.gaps.append((key, StoredGap("failed", detail, get_current_timestamp(), code=GapCode.FILE_MODIFIED)))
