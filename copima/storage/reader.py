"""Opens a mirror read-only. Nothing in this module creates or modifies a file."""

import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from copima.config.directories import get_data_directory
from copima.exceptions import UsageError
from copima.planning.saved import SavedScope
from copima.records import Record
from copima.storage import journal
from copima.storage.lines import decode_record, get_record_key, read_lines
from copima.storage.locking import is_locked
from copima.storage.manifest import Manifest, StepStatus, read_manifest
from copima.storage.paths import CACHE_DIRECTORY, MANIFEST_FILE, SNAPSHOT_FILE, get_safe_name
from copima.storage.state import FORMAT_VERSION, MirrorState, StateHeader, read_header, read_snapshot
from copima.streams import StreamKey
from copima.utils import filesystem


def get_state_directory(root: Path, manifest: Manifest, configured_directory: Path | None) -> Path:
    """Return the index and job state directory. It has real names, so a pseudonymized mirror's is outside `root`."""
    if configured_directory:
        return configured_directory.absolute()
    return (
        get_data_directory() / "mirrors" / get_safe_name(manifest.id) if manifest.pseudonyms else root / CACHE_DIRECTORY
    )


def reconcile_manifest(manifest: Manifest | None, header: StateHeader) -> Manifest:
    """Return `manifest`, corrected from `header` if they disagree. Its host is kept, because users may edit it."""
    manifest = manifest or Manifest(format=FORMAT_VERSION, id=header.id, host=header.host)
    header.host = manifest.host
    return replace(manifest, format=FORMAT_VERSION, id=header.id, pseudonyms=header.pseudonym_fingerprint)


class MirrorReader:
    def __init__(
        self, root: Path, manifest: Manifest, state: MirrorState, pending: journal.Transaction | None = None
    ) -> None:
        self.root, self.manifest, self.state = root, manifest, state
        # The transaction that a running or killed crawl has not finished.
        self.pending_transaction = pending
        # By new name: the earlier name of each file that a committed transaction may not have renamed yet.
        self.unfinished_renames: dict[str, str] = {}

    def get_file_path(self, stream: StreamKey) -> Path:
        return self.root / self.state.areas[stream.area_id].get_file_name(stream.resource)

    def find_file_path(self, stream: StreamKey) -> Path:
        """Like `get_file_path`, but also finds a file that a killed crawl has not finished moving."""
        name = self.state.areas[stream.area_id].get_file_name(stream.resource)
        is_unmoved = name in self.unfinished_renames and not filesystem.get_stat(self.root / name)
        return self.root / (self.unfinished_renames[name] if is_unmoved else name)

    def get_directory(self, area_id: str) -> Path:
        return self.root / self.state.areas[area_id].directory

    def iterate_records(self, stream: StreamKey) -> Iterator[Record]:
        """Yield the current version of each record in the stream, skipping invalid lines."""
        lines = read_lines(self.find_file_path(stream))
        records = filter(None, (decode_record(text, *stream) for text in lines))
        if self.state.get_file(*stream).needs_compaction:
            return iter({get_record_key(stream.resource, record): record for record in records}.values())
        return records

    def get_steps(self) -> dict[str, StepStatus]:
        """Return the status of each step. The steps that a killed crawl left as running are reported as interrupted."""
        steps = self.manifest.steps
        if is_locked(self.root):
            return steps
        return {name: replace(s, state="interrupted") if s.state == "running" else s for name, s in steps.items()}


def find_mirror(root: Path, state_directory: Path | None = None) -> MirrorReader | None:
    """Return None if `root` holds no mirror. A mirror of an older format is converted in memory."""
    # The journal is read first. If a crawl saves a snapshot in between, the snapshot includes these entries.
    entries = journal.read_journal(root)
    manifest = read_manifest(root)
    if state := read_snapshot(root):
        pending = journal.replay_journal(state, entries)
        return MirrorReader(root, reconcile_manifest(manifest, state.header), state, pending)
    if manifest:
        from copima.storage import migrations  # slow to import, and seldom needed

        migration = migrations.rebuild_state(root, manifest, get_state_directory(root, manifest, state_directory))
        return MirrorReader(root, manifest, migration.state)
    require_no_damaged_mirror(root)
    return None


def read_description(root: Path) -> tuple[Manifest, SavedScope] | None:
    """Return the manifest and the saved scope without loading the streams, or None if `root` holds no mirror."""
    manifest = read_manifest(root)
    if header := read_header(root):
        return reconcile_manifest(manifest, header), header.scope
    if manifest:
        from copima.storage import migrations

        return manifest, migrations.convert_saved_scope(manifest)
    require_no_damaged_mirror(root)
    return None


def require_mirror(root: Path) -> Manifest:
    if description := read_description(root):
        return description[0]
    raise _create_no_mirror_error(root)


def open_mirror(root: Path, state_directory: Path | None = None) -> MirrorReader:
    if mirror := find_mirror(root, state_directory):
        return mirror
    raise _create_no_mirror_error(root)


def open_committed_mirror(root: Path, state_directory: Path | None = None) -> MirrorReader:
    """Open the mirror with its unfinished transaction applied, if recovery would complete that one."""
    mirror = open_mirror(root, state_directory)
    if (pending := mirror.pending_transaction) and journal.confirm_commit(root, pending):
        pending.apply_to(mirror.state)
        mirror.pending_transaction = None
        mirror.unfinished_renames = {rename.target: rename.source for rename in pending.renames if rename.target}
    return mirror


def _create_no_mirror_error(root: Path) -> UsageError:
    return UsageError(
        f"{root} holds no mirror: it has no {MANIFEST_FILE}. Pass its directory as --output, or crawl first."
    )


def require_no_damaged_mirror(root: Path) -> None:
    """Raise UsageError if `root` has a manifest or a state file. Call this when neither is valid."""
    if os.path.lexists(root / MANIFEST_FILE) or os.path.lexists(root / SNAPSHOT_FILE):
        raise UsageError(
            f"{root} has no valid {MANIFEST_FILE} and no valid {SNAPSHOT_FILE}. If it is a mirror, restore one of "
            "them from a backup. Otherwise, pass another directory as --output."
        )
