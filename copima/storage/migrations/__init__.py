"""Builds the portable state of a mirror that has none: one of format 1, or one whose state was lost.

Format 1 kept its state in `registry.sqlite`. Where that file exists, it supplies the checksums, watermarks and
evidence. Without it, the streams are fetched again and nothing in them is deleted.
"""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson

from copima.config.catalog import OPTIONS
from copima.gitlab.resources import AREA_RESOURCES, PARENT_RESOURCES, RESOURCES, get_stored_resources
from copima.planning.access import AccessContext
from copima.planning.saved import (
    SEALED_OPTIONS,
    SavedPlan,
    SavedScope,
    Sealer,
)
from copima.records import INSTANCE
from copima.storage import database
from copima.storage.evidence import write_evidence
from copima.storage.gaps import read_gap_file
from copima.storage.layout import find_areas, list_file_resources
from copima.storage.lines import measure_file
from copima.storage.manifest import Manifest
from copima.storage.migrations.common import Migration, expand_options, parse_time, select_saved_streams
from copima.storage.migrations.registry import RegistryImporter
from copima.storage.paths import (
    DAMAGED_SUFFIX,
    FILES_DIRECTORY,
    REMOVED_DIRECTORY,
    REMOVED_SUFFIX,
    SNAPSHOT_FILE,
)
from copima.storage.state import EMPTY_FILE, Checkpoint, MirrorState, StateHeader, StoredGap, StreamView
from copima.storage.summary import ROLLUPS_KEY

REGISTRY_FILE = "registry.sqlite"


def convert_saved_scope(manifest: Manifest) -> SavedScope:
    """Return the saved scope from `manifest`, which has one crawl's options and whether other crawls' differed."""
    if manifest.options is None:
        return SavedScope()
    options = {key: value for key, value in expand_options(manifest).items() if key != ROLLUPS_KEY}
    if manifest.options_varied and not manifest.whole_instance:
        return SavedScope(is_unknown=True)
    return SavedScope([*([SavedPlan()] if manifest.options_varied and options else []), SavedPlan(options)])


def rebuild_state(root: Path, manifest: Manifest, state_directory: Path, sealer: Sealer | None = None) -> Migration:
    """Rebuild the state without writing. The first reindex supplies the change log and the exact record counts."""
    header = StateHeader(
        id=manifest.id,
        host=manifest.host,
        pseudonym_fingerprint=manifest.pseudonyms,
        crawl_count=max((step.crawl_number or 0 for step in manifest.steps.values()), default=0),
        scope=convert_saved_scope(manifest),
        has_rollups=bool((manifest.options or {}).get(ROLLUPS_KEY)),
        needs_log_baseline=True,
    )
    migration = Migration(state := MirrorState(header, find_areas(root)))
    with _open_registry(state_directory, manifest) as registry:
        header.is_rebuilt = not registry
        if registry:
            RegistryImporter(root, manifest, registry, migration, sealer).import_streams()
        elif manifest.format == 1:
            _infer_checkpoints(root, manifest, migration)
    state.set_checkpoints(migration.checkpoints)
    for area in state.areas.values():
        present = {path.stem for path in (root / area.directory).glob("*.jsonl") if path.is_file()}
        for resource in present & list_file_resources(area.id):
            if (stream := state.get_stream(area.id, resource)).file == EMPTY_FILE:
                stream.file = measure_file(root / area.get_file_name(resource))
    for gap in read_gap_file(root):
        if (area_id := gap.area_id or INSTANCE) in state.areas:
            stream = state.get_stream(INSTANCE if gap.resource in AREA_RESOURCES else area_id, gap.resource)
            stream.add_gap(StoredGap(gap.reason, gap.detail, gap.seen_at, gap.key, gap.code))
    return migration


def migrate_mirror(root: Path, manifest: Manifest, state_directory: Path, sealer: Sealer | None) -> MirrorState:
    """Prepare the files for format 2, and return the state for the caller to save."""
    with suppress(FileNotFoundError):  # it exists only if it is damaged
        shutil.copyfile(root / SNAPSHOT_FILE, root / f"{SNAPSHOT_FILE}{DAMAGED_SUFFIX}")
    with _open_registry(state_directory, manifest) as registry:
        moves = "SELECT folder, moving_to FROM areas WHERE moving_to IS NOT NULL AND folder IS NOT NULL"
        for source, target in registry.execute(moves) if registry else ():
            _finish_move(root, source, target)
    migration = rebuild_state(root, manifest, state_directory, sealer)
    for key, evidence in migration.evidence.items():
        write_evidence(root, key, evidence)
    return migration.state


def remove_old_index(state_directory: Path, mirror_id: str) -> None:
    """Delete this mirror's registry of format 1, once the state that replaces it is saved."""
    with _open_registry(state_directory, Manifest(format=1, id=mirror_id, host="")) as registry:
        if registry:
            database.remove_database(state_directory / REGISTRY_FILE)


@contextmanager
def _open_registry(state_directory: Path, manifest: Manifest) -> Iterator[sqlite3.Connection | None]:
    """Open a copy, because SQLite writes beside a file that it reads. Yield None if it is damaged or foreign."""
    if manifest.format != 1 or not (state_directory / REGISTRY_FILE).is_file():
        yield None
        return
    with TemporaryDirectory(prefix="copima-") as directory:
        for suffix in ("", "-wal"):
            with suppress(FileNotFoundError):
                shutil.copyfile(state_directory / f"{REGISTRY_FILE}{suffix}", Path(directory, REGISTRY_FILE + suffix))
        with closing(sqlite3.connect(Path(directory, REGISTRY_FILE))) as registry:
            try:
                is_intact = registry.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
                owner = registry.execute("SELECT value FROM meta WHERE name = 'mirror'").fetchone()
            except sqlite3.DatabaseError:
                is_intact, owner = False, None
            yield registry if is_intact and owner and orjson.loads(owner[0]) == manifest.id else None


def _finish_move(root: Path, source: str, target: str) -> None:
    """Finish moving an area's files from `source` to `target`, after a kill has left them in both."""
    is_project = any(
        (root / each / f"projects.jsonl{s}").exists() for each in (source, target) for s in ("", REMOVED_SUFFIX)
    )
    for path in list((root / source).glob("*")):
        if not path.is_dir() or path.name.startswith("@") or (is_project and path.name == FILES_DIRECTORY):
            suffix = REMOVED_SUFFIX if target.startswith(REMOVED_DIRECTORY) and path.suffix == ".jsonl" else ""
            if not os.path.lexists(destination := root / target / (path.name + suffix)):
                os.renames(path, destination)


def _infer_checkpoints(root: Path, manifest: Manifest, migration: Migration) -> None:
    """Without a registry, infer from `manifest` which streams the finished steps have fetched."""
    state, is_scoped = (
        migration.state,
        any(OPTIONS[name].yaml_key in (manifest.options or {}) for name in SEALED_OPTIONS),
    )
    for resource, selection in select_saved_streams(manifest).items():
        step = manifest.steps.get(RESOURCES[resource].step)
        if resource in PARENT_RESOURCES or not step or step.state not in ("complete", "incomplete"):
            continue
        refreshed_at = parse_time(manifest.last_full_refresh or step.started_at)
        checkpoint = Checkpoint(step.finished_at, refreshed_at, options=selection.options)
        for area in state.areas.values():
            is_applicable = resource in get_stored_resources(area.id) and (
                not area.id or resource not in AREA_RESOURCES
            )
            if is_applicable and (not manifest.options_varied or (root / area.get_file_name(resource)).exists()):
                context = AccessContext(commits_depth=selection.commits_depth, is_scoped=is_scoped and not area.id)
                view = StreamView(state.get_context_id(context), is_current=False, evidence="unknown")
                migration.checkpoints.append((state.get_stream(area.id, resource), view, checkpoint))
                for child in PARENT_RESOURCES.keys() & selection.options.children:
                    state.get_stream(area.id, child).views = (view,)
