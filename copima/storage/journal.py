"""The write-ahead journal, which makes a change to several files atomic.

A transaction is written to the journal and synced. Then its appends are written and synced, which commits it. Then its
renames are done. After a kill, recovery completes the renames if all appends are complete, and otherwise truncates the
appends.
"""

import os
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from copima.exceptions import CopimaError
from copima.storage.lines import measure_file, read_lines
from copima.storage.paths import JOURNAL_FILE, require_relative_path
from copima.storage.state import FileState, LogSegment, MirrorState, StoredGap
from copima.streams import StreamKey
from copima.utils import filesystem

COMPLETION_MARKER = b"done\n"


class FileAppend(Struct, frozen=True, array_like=True):
    path: str
    before: FileState
    after: FileState


class FileRename(Struct, frozen=True, array_like=True):
    source: str
    # None deletes the source.
    target: str | None


class FileUpdate(Struct, frozen=True, array_like=True):
    stream: StreamKey
    file: FileState
    # The bit of the view that stored new lines, 0 if their origin is unknown, or None if there are none.
    writer_bit: int | None = None


class AreaMove(Struct, frozen=True, array_like=True):
    area_id: str
    source: str
    target: str
    is_removed: bool


class Transaction(Struct, omit_defaults=True):
    """Paths are relative to the root of the mirror."""

    previous_revision: str = ""
    revision: str = ""
    appends: list[FileAppend] = field(default_factory=list)
    renames: list[FileRename] = field(default_factory=list)
    # The changes to the state.
    files: list[FileUpdate] = field(default_factory=list)
    moves: list[AreaMove] = field(default_factory=list)
    gaps: list[tuple[StreamKey, StoredGap]] = field(default_factory=list)
    invalidated_streams: list[StreamKey] = field(default_factory=list)
    log_segment: LogSegment | None = None
    # Only `rewrite.py` sets these. A removed area's file is named by the area's directory and the resource.
    removed_area_files: list[tuple[str, str, FileState]] = field(default_factory=list)
    rewritten_log_segments: list[LogSegment] = field(default_factory=list)
    min_feed_cursor: int = 0

    def apply_to(self, state: MirrorState) -> None:
        header = state.header
        header.previous_revision, header.revision = self.previous_revision, self.revision
        for move in self.moves:
            _apply_move(state, move)
        for update in self.files:
            stream = state.get_stream(*update.stream)
            stream.file = update.file
            if update.writer_bit is not None:
                stream.views = tuple(
                    view if view.bit == update.writer_bit else replace(view, evidence="unknown")
                    for view in stream.views
                )
        for key, gap in self.gaps:
            state.get_stream(*key).add_gap(gap)
        for stream in filter(None, (state.find_stream(*key) for key in self.invalidated_streams)):
            stream.views = tuple(replace(view, is_current=False) for view in stream.views)
        if segment := self.log_segment:
            earlier = [each for each in header.log_segments if each.first_sequence != segment.first_sequence]
            header.log_segments = [*earlier, segment]
        removed_areas = {area.directory: area for area in state.removed_areas} if self.removed_area_files else {}
        for directory, resource, file in self.removed_area_files:
            removed_areas[directory].streams[resource].file = file
        if rewritten := {each.first_sequence: each for each in self.rewritten_log_segments}:
            header.log_segments = [rewritten.get(each.first_sequence, each) for each in header.log_segments]
        header.min_feed_cursor = max(header.min_feed_cursor, self.min_feed_cursor)


def _apply_move(state: MirrorState, move: AreaMove) -> None:
    require_relative_path(move.target)
    if removed := next((area for area in state.removed_areas if area.directory == move.source), None):
        state.removed_areas.remove(removed)
        state.areas[removed.id] = removed
    area = state.areas[move.area_id]
    area.directory, area.is_removed = move.target, move.is_removed
    if move.is_removed:
        state.removed_areas.append(state.areas.pop(area.id))


def create_revision() -> str:
    return secrets.token_hex(8)


def read_journal(root: Path) -> list[tuple[Transaction, bool]]:
    """Return each transaction, and whether it is marked as completed. A torn last line changed no file."""
    entries: list[tuple[Transaction, bool]] = []
    decoder = msgspec.json.Decoder(Transaction)
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        for text in read_lines(root / JOURNAL_FILE):
            if entries:
                entries[-1] = entries[-1][0], True
            if not COMPLETION_MARKER.startswith(text):
                entries.append((decoder.decode(text), False))
    return entries


def replay_journal(state: MirrorState, entries: Iterable[tuple[Transaction, bool]]) -> Transaction | None:
    """Apply the completed transactions that follow the state's revision, and return the unfinished one, if any."""
    for transaction, is_completed in entries:
        if transaction.previous_revision == state.header.revision:
            if not is_completed:
                return transaction
            transaction.apply_to(state)
    return None


def write_transaction(root: Path, transaction: Transaction, payloads: Sequence[Iterable[bytes]]) -> None:
    """Write `transaction`; `payloads` has each append's bytes. It uses no shared object, so can run in a thread."""
    for append in transaction.appends:
        if filesystem.get_file_size(root / append.path) != append.before.size:
            raise CopimaError(
                f"{root / append.path} was modified while the crawl was running. Run the command again to reindex it."
            )
    journal_path = root / JOURNAL_FILE
    filesystem.append_to_files([(journal_path, [msgspec.json.encode(transaction), b"\n"])])
    filesystem.append_to_files(zip((root / append.path for append in transaction.appends), payloads, strict=True))
    _rename_files(root, transaction.renames)
    with filesystem.open_private(journal_path, "ab") as journal:
        journal.write(COMPLETION_MARKER)


def recover_transaction(root: Path, transaction: Transaction) -> bool:
    """Complete or undo an unfinished transaction. Return True if it is committed."""
    _require_relative_paths(transaction)
    if is_committed(root, transaction):
        filesystem.append_to_files((root / append.path, []) for append in transaction.appends)
        _rename_files(root, transaction.renames)
        return True
    for append in transaction.appends:
        path, before = root / append.path, append.before
        is_ours = before.size <= filesystem.get_file_size(path) <= append.after.size
        if is_ours and measure_file(path, 0, before.size).has_same_content(before):
            _truncate_file(path, before.size)
    return False


def is_committed(root: Path, transaction: Transaction) -> bool:
    for append in transaction.appends:
        tail = measure_file(root / append.path, append.before.size, append.after.size)
        if not append.before.add_lines(tail.size, 0, 0, tail.checksum).has_same_content(append.after):
            return False
    return True


def confirm_commit(root: Path, transaction: Transaction) -> bool:
    """Return True if the appends are complete. They are then synced, so that a power cut cannot undo them."""
    _require_relative_paths(transaction)
    if not is_committed(root, transaction):
        return False
    for append in transaction.appends:
        with suppress(OSError), (root / append.path).open("rb") as file:  # a read-only file system has nothing to sync
            os.fsync(file.fileno())
            filesystem.fsync_directory((root / append.path).parent)
    return True


def clear_journal(root: Path) -> None:
    _truncate_file(root / JOURNAL_FILE, 0)


def _require_relative_paths(transaction: Transaction) -> None:
    rename_paths = (path for rename in transaction.renames for path in (rename.source, rename.target) if path)
    for path in (*(append.path for append in transaction.appends), *rename_paths):
        require_relative_path(path)


def _truncate_file(path: Path, size: int) -> None:
    if size:
        os.truncate(path, size)
        filesystem.append_to_files([(path, [])])
    elif filesystem.get_stat(path):
        path.unlink()
        filesystem.fsync_directory(path.parent)


def _rename_files(root: Path, renames: Sequence[FileRename]) -> None:
    """Perform `renames`. This is idempotent, because no target in a transaction is also a source."""
    directories = set()
    for rename in renames:
        if not os.path.lexists(source := root / rename.source):
            continue
        directories.add(source.parent)
        if rename.target is None:
            source.unlink()
        else:
            filesystem.create_directory((target := root / rename.target).parent)
            source.replace(target)
            directories.add(target.parent)
    for directory in directories:
        filesystem.fsync_directory(directory)
