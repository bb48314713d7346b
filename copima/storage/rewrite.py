"""Changes or deletes stored records in place, so that no file of the mirror keeps their earlier form.

The new record files, histories and change log segments are written beside the old ones, and one transaction renames
them all. Group rollups and gaps.jsonl are derived files, which the caller must update afterwards.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from dataclasses import replace as replace_fields
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from copima.gitlab.resources import RESOURCES
from copima.records import Record
from copima.storage.changes import ChangeSet
from copima.storage.evidence import StreamEvidence, ViewEvidence, read_evidence, write_evidence
from copima.storage.index import IndexRow
from copima.storage.journal import FileRename, FileUpdate, Transaction
from copima.storage.layout import list_file_resources
from copima.storage.lines import (
    UserReferences,
    compute_hash,
    create_line,
    decode_object,
    decode_record,
    encode_record,
    find_user_references,
    get_record_key,
    measure_file,
    read_lines,
)
from copima.storage.log_rewrite import rewrite_change_log
from copima.storage.mirror import Mirror
from copima.storage.paths import HISTORY
from copima.storage.state import AreaState, FileState
from copima.streams import StreamKey
from copima.utils import filesystem

LINES_PER_PREFILTER_CALL = 200
MAX_UPSERTS_PER_CHANGE_SET = 5_000


def _keep_change_set(change_set: ChangeSet) -> ChangeSet:
    return change_set


@dataclass(frozen=True)
class Rewrite:
    """The functions of a rewrite. Each must be idempotent, because the caller repeats the rewrite after a kill."""

    # Takes the resource and one version of a record, which it must not modify. Returns the new one, or None to delete.
    rewrite_record: Callable[[str, Record], Record | None]
    # Takes the resource and a key. Returns the key that `rewrite_record` gives that record.
    rewrite_key: Callable[[str, str], str] = lambda resource, key: key
    rewrite_gap_detail: Callable[[str], str] = lambda detail: detail
    # Takes one or more lines. If it returns False, they are not parsed.
    prefilter: Callable[[bytes], bool] | None = None
    # This function is applied to each entry of the change log, in any stream, and must keep the number of changes.
    rewrite_change_set: Callable[[ChangeSet], ChangeSet] = _keep_change_set
    is_history_only: bool = False


@dataclass
class _NewFile:
    area: AreaState
    resource: str
    state: FileState
    # The hash of each record whose current version has changed, and the keys that were deleted.
    upserts: dict[str, int] = field(default_factory=dict)
    deleted_keys: list[str] = field(default_factory=list)
    # The new key of each record whose key has changed.
    renamed_keys: dict[str, str] = field(default_factory=dict)

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.area.id, self.resource)

    @property
    def is_indexed(self) -> bool:
        return not self.area.is_removed and self.resource != HISTORY


def rewrite_mirror(mirror: Mirror, rewrite: Rewrite, streams: Collection[StreamKey] | None = None) -> int:
    """Apply `rewrite` to the records and history entries of `streams`, or of all. Return the number of changed files.

    Removed areas are included. The index must be current, and no other commit may be in progress.
    """
    rewriter = _Rewriter(mirror, rewrite, None if streams is None else set(streams))
    try:
        new_files = rewriter.write_files()
        if new_files or rewrite.rewrite_change_set is not _keep_change_set:
            rewriter.commit_files(new_files)
    finally:
        if not mirror.pending_transaction:  # otherwise recovery may still have to rename them
            for name in rewriter.replaced_names:
                filesystem.get_temporary_path(mirror.root / name).unlink(missing_ok=True)
    rewriter.rewrite_evidence(keep_old_keys=False)
    if rewriter.rewrite_gaps() or new_files:
        mirror.save_state()  # this also clears the journal, which repeats the gaps
    return len(new_files)


class _Rewriter:
    def __init__(self, mirror: Mirror, rewrite: Rewrite, streams: set[StreamKey] | None) -> None:
        self._mirror, self._rewrite, self._streams = mirror, rewrite, streams
        self._areas = [*mirror.state.areas.values(), *mirror.state.removed_areas]
        # The files that have a temporary file beside them, relative to the root.
        self.replaced_names: list[str] = []
        # By old hash. With the rest of a line known, the old hash in the change log would confirm a guessed name.
        self._new_hashes: dict[int, int] = {}

    def _is_selected(self, area_id: str, resource: str) -> bool:
        return resource in RESOURCES and (self._streams is None or (area_id, resource) in self._streams)

    # Record files and histories

    def write_files(self) -> list[_NewFile]:
        new_files, area_ids = [], {stream.area_id for stream in self._streams or ()}
        for area in (area for area in self._areas if self._streams is None or area.id in area_ids):
            for resource in self._list_stored_resources(area):
                is_selected = resource == HISTORY or (
                    not self._rewrite.is_history_only and self._is_selected(area.id, resource)
                )
                if is_selected and (new_file := self._write_file(area, resource)):
                    new_files.append(new_file)
        return new_files

    @staticmethod
    def _list_stored_resources(area: AreaState) -> list[str]:
        if area.is_removed:  # after a migration or a merge, the state does not list a removed area's files
            return sorted(list_file_resources(area.id) | area.streams.keys())
        return [resource for resource, stream in area.streams.items() if stream.file.size]

    def _write_file(self, area: AreaState, resource: str) -> _NewFile | None:
        """Write the new file of `resource` in `area`. Return None, and write nothing, if no line changes."""
        name = area.get_file_name(resource)
        lines = self._rewrite_lines(area, resource)
        unchanged_size = 0
        for old_line, new_line in lines:
            if new_line is not old_line:
                break
            unchanged_size += len(old_line)
        else:
            return None
        new_lines = chain(
            read_lines(self._mirror.root / name, 0, unchanged_size), [new_line], (new for _, new in lines)
        )
        new_file = _NewFile(area, resource, self._write_temporary_file(name, new_lines))
        if resource != HISTORY:
            self._compare_versions(new_file, self._mirror.root / name)
        return new_file

    def _write_temporary_file(self, name: str, lines: Iterable[bytes]) -> FileState:
        self.replaced_names.append(name)
        with filesystem.open_durable(path := filesystem.get_temporary_path(self._mirror.root / name)) as file:
            file.writelines(lines)
        filesystem.fsync_directory(path.parent)
        return measure_file(path)

    def _rewrite_lines(self, area: AreaState, resource: str) -> Iterator[tuple[bytes, bytes]]:
        """Yield each line with its replacement, which is the same object if it is unchanged, and empty if deleted."""
        prefilter, path = self._rewrite.prefilter, self._mirror.root / area.get_file_name(resource)
        for lines in batched(read_lines(path), LINES_PER_PREFILTER_CALL, strict=False):
            if prefilter and not prefilter(chunk := b"".join(lines)):
                yield chunk, chunk
                continue
            for line in lines:
                yield line, self._rewrite_line(area.id, resource, line) if not prefilter or prefilter(line) else line

    def _rewrite_line(self, area_id: str, resource: str, line: bytes) -> bytes:
        entry = decode_object(line) if resource == HISTORY else None
        if entry:
            resource, record = str(entry.get("resource")), entry.get("record")
        else:
            record = None if resource == HISTORY else decode_record(line, area_id, resource)
        if not (isinstance(record, dict) and self._is_selected(area_id, resource)):
            return line
        if (new_record := self._rewrite.rewrite_record(resource, record)) == record:
            return line
        new_line = encode_record(new_record) if new_record else b""
        old_hash = compute_hash(encode_record(record))
        if not (self._rewrite.is_history_only and self._is_current(StreamKey(area_id, resource), record, old_hash)):
            self._new_hashes[old_hash] = compute_hash(new_line)
        return encode_record(entry | {"record": new_record}) if entry and new_record else new_line

    def _is_current(self, stream: StreamKey, record: Record, line_hash: int) -> bool:
        """Return True if `line_hash` is the current version of `record`. A record can revert to an earlier version."""
        rows = self._mirror.index.find_rows(stream, [get_record_key(stream.resource, record)])
        return any(row.hash == line_hash for row in rows.values())

    def _compare_versions(self, new_file: _NewFile, path: Path) -> None:
        old_hashes = _read_current_hashes(path, new_file.stream)
        new_hashes = _read_current_hashes(filesystem.get_temporary_path(path), new_file.stream)
        new_file.state = replace(new_file.state, record_count=len(new_hashes))
        new_file.upserts = {key: line_hash for key, line_hash in new_hashes.items() if old_hashes.get(key) != line_hash}
        for key in (key for key in old_hashes if key not in new_hashes):
            if (new_key := self._rewrite.rewrite_key(new_file.resource, key)) in new_hashes:
                new_file.renamed_keys[key] = new_key
                new_file.upserts[new_key] = new_hashes[new_key]
            else:
                new_file.deleted_keys.append(key)

    # The transaction

    def commit_files(self, new_files: list[_NewFile]) -> None:
        mirror, transaction = self._mirror, Transaction()
        for new_file in new_files:
            name = new_file.area.get_file_name(new_file.resource)
            transaction.renames.append(
                FileRename(name + filesystem.TEMPORARY_SUFFIX, name) if new_file.state.size else FileRename(name, None)
            )
            if not new_file.area.is_removed:
                transaction.files.append(FileUpdate(new_file.stream, new_file.state))
            elif new_file.resource in new_file.area.streams:
                transaction.removed_area_files.append((new_file.area.directory, new_file.resource, new_file.state))
        indexed_files = [new_file for new_file in new_files if new_file.is_indexed]
        self._rewrite_change_log(transaction, indexed_files)
        # After a kill, the index is rebuilt from the files. A key that it lacked would count as never returned by this
        # crawl, and would be deleted. So both the old and the new keys are committed first.
        for new_file in indexed_files:
            self._copy_renamed_rows(new_file)
        mirror.commit_index()
        self.rewrite_evidence(keep_old_keys=True)
        mirror.log_run_start()
        mirror.begin_transaction(transaction, [])
        mirror.write_transaction(transaction, [])
        for new_file in indexed_files:
            self._index_file(new_file.stream)
        mirror.finish_transaction(transaction)

    def _rewrite_change_log(self, transaction: Transaction, new_files: list[_NewFile]) -> None:
        change_sets = []
        for new_file in new_files:
            upserts = batched(new_file.upserts.items(), MAX_UPSERTS_PER_CHANGE_SET, strict=False)
            change_sets += [ChangeSet(*new_file.stream, upsert) for upsert in upserts]
            change_sets += [ChangeSet(*new_file.stream, deletes=new_file.deleted_keys)] * bool(new_file.deleted_keys)
        new_sets = list(map(self._rewrite.rewrite_change_set, change_sets))
        rewrite_change_log(self._mirror, transaction, self._rewrite_change_set, new_sets, self._write_temporary_file)

    def _rewrite_change_set(self, old: ChangeSet) -> ChangeSet:
        """Replace the old keys and hashes."""
        if self._is_selected(old.area_id, old.resource):
            rewrite_key, get_hash = partial(self._rewrite.rewrite_key, old.resource), self._new_hashes.get
            upserts = tuple((rewrite_key(key), get_hash(line_hash, line_hash)) for key, line_hash in old.upserts)
            old = replace(old, upserts=upserts, deletes=tuple(map(rewrite_key, old.deletes)))
        return self._rewrite.rewrite_change_set(old)

    # The index

    def _copy_renamed_rows(self, new_file: _NewFile) -> None:
        index, renamed_keys = self._mirror.index, new_file.renamed_keys
        rows = index.find_rows(new_file.stream, [*renamed_keys, *renamed_keys.values()]) if renamed_keys else {}
        for old_key, new_key in renamed_keys.items():
            old = rows[old_key]
            new = rows.get(new_key) or old._replace(key=new_key, position=None)
            rows[new_key] = new._replace(
                crawl=max(old.crawl, new.crawl),
                returned_by=old.returned_by | new.returned_by,
                owned_by=old.owned_by | new.owned_by,
            )
        index.upsert_rows(new_file.stream, [rows[new_key] for new_key in renamed_keys.values()])

    def _index_file(self, stream: StreamKey) -> None:
        """Update the hashes and offsets. Each row keeps its evidence, and stays dropped if a hook has dropped it."""
        index = self._mirror.index
        references: UserReferences = set()
        dropped_rows = [row for row in index.iterate_rows(stream) if row.hash is None]

        def create_rows() -> Iterator[IndexRow]:
            position = 0
            for text in read_lines(self._mirror.get_file_path(stream)):
                if record := decode_record(text, *stream):
                    references.update(find_user_references(stream.resource, text))
                    yield IndexRow(*create_line(stream.resource, record)[:4], position, 0, 0, 0)
                position += len(text)

        index.replace_rows(stream, create_rows())
        index.add_user_references(stream, references, replace=True)
        for row in dropped_rows:
            key = self._rewrite.rewrite_key(stream.resource, row.key)
            index.mark_dropped(stream, key, row.parent, row.crawl, row.returned_by)

    # The other state that contains keys

    def rewrite_evidence(self, *, keep_old_keys: bool) -> None:
        for area in self._areas:
            for resource, stream in area.streams.items():
                if any(view.evidence != "all" for view in stream.views) and self._is_selected(area.id, resource):
                    self._rewrite_stream_evidence(StreamKey(area.id, resource), keep_old_keys)

    def _rewrite_stream_evidence(self, stream: StreamKey, keep_old_keys: bool) -> None:
        def rewrite_keys(keys: list[str]) -> list[str]:
            new_keys = [self._rewrite.rewrite_key(stream.resource, key) for key in keys]
            return list(dict.fromkeys(keys + new_keys if keep_old_keys else new_keys))

        old = read_evidence(self._mirror.root, stream)
        views = {
            bit: ViewEvidence(rewrite_keys(view.never_returned), rewrite_keys(view.not_owned))
            for bit, view in old.views.items()
        }
        if views != old.views:
            write_evidence(self._mirror.root, stream, StreamEvidence(views, old.fetched_parents))

    def rewrite_gaps(self) -> bool:
        """Rewrite the stored gaps, and return True if the state has changed."""
        rewrite, index, has_changed = self._rewrite, self._mirror.index, False

        def get_new_fields(resource: str, key: str | None, detail: str) -> dict[str, Any]:
            return {"key": key and rewrite.rewrite_key(resource, key), "detail": rewrite.rewrite_gap_detail(detail)}

        # A stored gap counts as resolved unless the crawl has encountered an equal one.
        crawl_gaps = [gap for gap in index.list_crawl_gaps() if self._is_selected(gap.area, gap.resource)]
        new_crawl_gaps = {
            replace_fields(gap, **get_new_fields(gap.resource, gap.key, gap.detail)) for gap in crawl_gaps
        }
        if new_crawl_gaps := new_crawl_gaps.difference(crawl_gaps):
            index.add_crawl_gaps(new_crawl_gaps)
            self._mirror.commit_index()
        for area in self._areas:
            for resource, stream in area.streams.items():
                if (gaps := stream.list_gaps()) and self._is_selected(area.id, resource):
                    stream.set_gaps(replace(gap, **get_new_fields(resource, gap.key, gap.detail)) for gap in gaps)
                    has_changed |= stream.list_gaps() != gaps
        return has_changed


def _read_current_hashes(path: Path, stream: StreamKey) -> dict[str, int]:
    records = filter(None, (decode_record(line, *stream) for line in read_lines(path)))
    return {get_record_key(stream.resource, record): compute_hash(encode_record(record)) for record in records}
