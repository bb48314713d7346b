"""Opens a mirror for writing, and commits changes to its files, state and index in that order."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self
from uuid import uuid4

from copima.exceptions import UsageError
from copima.gitlab.resources import get_stored_resources
from copima.planning.saved import Sealer
from copima.records import INSTANCE
from copima.storage import database, journal, migrations
from copima.storage.changes import ChangeSet, encode_changes, get_segment_name, restart_change_log
from copima.storage.closed_gaps import append_closed_gaps
from copima.storage.data_sets import require_no_data_set
from copima.storage.index import INDEX_FILE, IndexInfo, RecordIndex
from copima.storage.journal import FileAppend, Transaction
from copima.storage.lines import read_lines
from copima.storage.locking import acquire_lock
from copima.storage.manifest import Manifest, read_manifest, write_manifest
from copima.storage.paths import (
    DOWNLOADS_DIRECTORY,
    GAPS_FILE,
    HISTORY,
    JOURNAL_FILE,
    LOCK_FILE,
    MANIFEST_FILE,
    PROGRESS_FILE,
    SNAPSHOT_FILE,
)
from copima.storage.reader import MirrorReader, get_state_directory, reconcile_manifest, require_no_damaged_mirror
from copima.storage.runs import ChangeCounts, Run, append_run, append_run_end, count_changes
from copima.storage.state import FORMAT_VERSION, MirrorState, StateHeader, read_snapshot, write_snapshot
from copima.utils import filesystem
from copima.utils.text import get_current_timestamp

MAX_JOURNAL_SIZE = 16 * 2**20
type Payloads = list[Iterable[bytes]]


def require_usable_directory(root: Path) -> None:
    """Raise UsageError if a new mirror in `root` would overwrite a file that copima did not write."""
    if os.path.lexists(root) and not root.is_dir():
        raise UsageError(f"--output: {root} is not a directory. Pass a directory.")
    require_no_damaged_mirror(root)
    names = [f"{resource}.jsonl" for resource in sorted({*get_stored_resources(INSTANCE), HISTORY})]
    for name in (*names, GAPS_FILE, PROGRESS_FILE, DOWNLOADS_DIRECTORY):
        if os.path.lexists(root / name):
            raise UsageError(
                f"{root} is not a mirror, because it has no {MANIFEST_FILE}, but it contains {name}, which a crawl "
                "would overwrite. Move that away, or pass another directory as --output."
            )


def require_same_host(root: Path, manifest: Manifest, host: str) -> None:
    if manifest.host != host:
        raise UsageError(
            f"{root} is a mirror of {manifest.host}, not of {host}. Pass another directory as --output or, if that "
            f"GitLab has only changed its address, edit 'host' in {root / MANIFEST_FILE}."
        )


class Mirror(MirrorReader):
    """Holds the directory's lock until `close`. Call `reindex.synchronize_index` before the first change."""

    def __init__(
        self,
        root: Path,
        host: str,
        command: str,
        state_directory: Path | None = None,
        sealer: Sealer | None = None,
    ) -> None:
        """`sealer` is used only to create or to migrate the mirror."""
        self.root = root = root.absolute()
        require_no_data_set(root)
        self.run = Run(str(uuid4()), command, get_current_timestamp())
        self._is_run_logged = False
        self._pending_counts: dict[str, ChangeCounts] = {}
        with ExitStack() as stack:
            stack.callback(acquire_lock(root / LOCK_FILE, str(root)).release)
            manifest = read_manifest(root)
            state = self._recover_state() or self._create_state(manifest, host, state_directory, sealer)
            super().__init__(root, reconcile_manifest(manifest, state.header), state)
            require_same_host(root, self.manifest, host)
            if manifest != self.manifest:
                self.save_manifest()
            self.state_directory = get_state_directory(root, self.manifest, state_directory)
            migrations.remove_old_index(self.state_directory, self.manifest.id)
            self._open_index()
            self._initial_gap_lines = b"".join(read_lines(root / GAPS_FILE))
            self._release = stack.pop_all().close

    def _recover_state(self) -> MirrorState | None:
        """Load the state, and complete or undo the transaction that was in progress."""
        if not (state := read_snapshot(self.root)):
            return None
        shutil.rmtree(self.root / DOWNLOADS_DIRECTORY, ignore_errors=True)
        if entries := journal.read_journal(self.root):
            pending = journal.replay_journal(state, entries)
            if pending and journal.recover_transaction(self.root, pending):
                pending.apply_to(state)
            write_snapshot(self.root, state)
        journal.clear_journal(self.root)
        return state

    def _create_state(
        self, manifest: Manifest | None, host: str, state_directory: Path | None, sealer: Sealer | None
    ) -> MirrorState:
        if manifest:
            require_same_host(self.root, manifest, host)
            state = migrations.migrate_mirror(
                self.root, manifest, get_state_directory(self.root, manifest, state_directory), sealer
            )
            if manifest.format > 1 and not filesystem.get_stat(self.root / get_segment_name(1)):
                restart_change_log(state.header)  # the log was lost together with the state
        else:
            require_usable_directory(self.root)
            if [entry.name for entry in self.root.iterdir()] == [LOCK_FILE]:
                with suppress(PermissionError):  # a mounted volume may belong to another user
                    self.root.chmod(0o700)
            fingerprint = sealer.fingerprint if sealer else None
            header = StateHeader(format=FORMAT_VERSION, id=str(uuid4()), host=host, pseudonym_fingerprint=fingerprint)
            state = MirrorState(header)
        state.header.revision = journal.create_revision()
        journal.clear_journal(self.root)
        write_snapshot(self.root, state)
        return state

    def _open_index(self) -> None:
        """Open the index. One that is more than one transaction behind the state may be stale, and is replaced."""
        header, self.index = self.state.header, RecordIndex(self.state_directory)
        info = self.index.load_value(IndexInfo)
        if not (info and info.mirror_id == header.id and info.revision in (header.revision, header.previous_revision)):
            self.index.close()
            database.remove_database(self.state_directory / INDEX_FILE)
            self.index, info = RecordIndex(self.state_directory), IndexInfo(str(uuid4()), header.id)
        self.index_info = info
        # Until every stream is indexed, commits must not declare the index current.
        self.is_index_current = False

    def begin_transaction(
        self, transaction: Transaction, payloads: Payloads, changes: Sequence[ChangeSet] = ()
    ) -> None:
        """Add the change log's append to `transaction` and `payloads`, which `write_transaction` then takes."""
        header = self.state.header
        transaction.previous_revision, transaction.revision = header.revision, journal.create_revision()
        if changes := [change for change in changes if change.change_count]:
            self.log_run_start()
            before, after, lines = encode_changes(header, changes, self.run.id, get_current_timestamp())
            transaction.appends.append(FileAppend(get_segment_name(after.first_sequence), before.file, after.file))
            transaction.log_segment = after
            payloads.append(lines)
        self.pending_transaction = transaction
        self._pending_counts = count_changes(self.state, transaction, changes)

    def write_transaction(self, transaction: Transaction, payloads: Payloads) -> None:
        journal.write_transaction(self.root, transaction, payloads)

    def finish_transaction(self, transaction: Transaction) -> None:
        """Apply a written transaction to the state, and commit it to the index with the caller's changes."""
        transaction.apply_to(self.state)
        self.pending_transaction = None
        for resource, counts in self._pending_counts.items():
            self.run.changes[resource] = self.run.changes.get(resource, ChangeCounts()) + counts
        for update in transaction.files:
            stat = filesystem.get_stat(self.get_file_path(update.stream))
            self.index.set_file(update.stream, update.file, stat.st_ctime_ns if stat else 0)
        self.commit_index()
        if filesystem.get_file_size(self.root / JOURNAL_FILE) > MAX_JOURNAL_SIZE:
            self.save_state()

    def commit_transaction(
        self, transaction: Transaction, payloads: Payloads | None = None, changes: Sequence[ChangeSet] = ()
    ) -> None:
        payloads = payloads or []
        self.begin_transaction(transaction, payloads, changes)
        self.write_transaction(transaction, payloads)
        self.finish_transaction(transaction)

    def commit_index(self) -> None:
        self.index_info.revision = self.state.header.revision if self.is_index_current else None
        self.index_info.commit_count += 1
        self.index.save_value(self.index_info)
        self.index.commit()

    def save_state(self) -> None:
        """Make direct changes to `state` durable. Call this before any transaction that depends on them."""
        header = self.state.header
        header.previous_revision, header.revision = header.revision, journal.create_revision()
        write_snapshot(self.root, self.state)
        journal.clear_journal(self.root)
        self.commit_index()

    def save_manifest(self) -> None:
        write_manifest(self.root, self.manifest)

    def log_run_start(self) -> None:
        if not self._is_run_logged:
            self._is_run_logged = True
            append_run(self.root, self.run)

    def roll_back(self) -> None:
        """Discard the changes that an error or a signal has left uncommitted."""
        self.index.rollback()
        self.is_index_current &= not self.pending_transaction
        if self.pending_transaction or filesystem.get_stat(self.root / JOURNAL_FILE):
            self.state = self._recover_state() or self.state
            self.pending_transaction = None
        shutil.rmtree(self.root / DOWNLOADS_DIRECTORY, ignore_errors=True)
        filesystem.get_temporary_path(self.root / SNAPSHOT_FILE).unlink(missing_ok=True)

    def close(self) -> None:
        try:
            if self._is_run_logged:
                with suppress(OSError):  # a full disk has been reported already
                    append_closed_gaps(self.root, self._initial_gap_lines)
                    append_run_end(self.root, self.run, self.manifest, self.state)
        finally:
            self.index.close()
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
