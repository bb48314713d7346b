"""Writes each view as a table of a DuckDB file, or as a Parquet file in a directory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from copima.analysis import inventory
from copima.analysis.inventory import CHECKSUMS_COLUMN, INNER_WORKSPACE, PARQUET_SUFFIX
from copima.analysis.tables import ROW_GROUP_SIZE, quote_literal
from copima.analysis.views import LOW_MEMORY_SETTINGS, MANIFEST_VIEW, MirrorViews, open_views
from copima.config.directories import get_working_directory
from copima.exceptions import UsageError
from copima.storage.reader import require_mirror
from copima.utils import filesystem
from copima.utils.paths import is_directory, path_exists

DATABASE_SUFFIXES = (".duckdb", ".ddb", ".db")
UNSUPPORTED_SUFFIXES = (".parquet", ".csv", ".tsv", ".json", ".jsonl", ".sqlite", ".sqlite3", ".xlsx", ".zip")
LOCK_FILE, STAGING_DIRECTORY = "lock", "work"


def export_mirror(
    mirror_directory: Path, target: Path, use_cache: bool = True, as_of: datetime | None = None
) -> tuple[dict[str, int], list[str]]:
    """Write the mirror to `target`, and return the row count of each table and the coverage warnings."""
    require_mirror(mirror_directory)
    target = target.resolve()
    _validate_target_path(mirror_directory, target)
    is_database = target.suffix.lower() in DATABASE_SUFFIXES
    is_in_place = not is_database and is_directory(target) and not _can_rename(target)
    workspace = target / INNER_WORKSPACE if is_in_place else filesystem.get_temporary_path(target)
    with _open_workspace(workspace, target) as staging_directory:
        new_export = staging_directory / "new"
        with (
            inventory.verify_target(target, is_database),
            open_views(
                mirror_directory, staging_directory, use_cache=use_cache, as_of=as_of, **LOW_MEMORY_SETTINGS
            ) as views,
        ):
            row_counts = _write_database(views, new_export) if is_database else _write_parquet(views, new_export)
            warnings = views.get_warnings(views.outline.list_reported_resources())
            for path in [new_export] if is_database else new_export.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        if is_in_place:
            _replace_files(new_export, target)
        else:
            _replace_target(new_export, target)
    return row_counts, warnings


def _validate_target_path(mirror_directory: Path, target: Path) -> None:
    if target.is_relative_to(mirror_directory.resolve()):
        raise UsageError(f"--to ({target}) must be outside the output directory, where it could be taken for a group.")
    if target.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise UsageError(f"Cannot export to a {target.suffix} file. Pass a .duckdb file, or a directory for Parquet.")


def _can_rename(directory: Path) -> bool:
    """Return True if `directory` can be replaced as a whole, which a mounted volume, for example, cannot."""
    is_movable = os.access(directory.parent, os.W_OK) and not directory.is_mount()
    is_owner = not hasattr(os, "getuid") or directory.stat().st_uid == os.getuid()
    has_system_files = any(path_exists(directory / name) for name in inventory.SYSTEM_FILES)
    return is_movable and is_owner and not has_system_files and directory != get_working_directory()


@contextmanager
def _open_workspace(workspace: Path, target: Path) -> Iterator[Path]:
    """Lock `workspace`, delete the files of a killed export, and yield an empty staging directory in it."""
    if path_exists(workspace):
        is_plain_directory = is_directory(workspace) and not workspace.is_symlink()
        names = {path.name for path in workspace.iterdir()} if is_plain_directory else None
        if names not in (set(), {LOCK_FILE}, {LOCK_FILE, STAGING_DIRECTORY}):
            raise UsageError(
                f"{workspace} exists, and copima did not create it. Move it, or pass another path to --to."
            )
    filesystem.create_directory(workspace)
    try:
        lock = FileLock(workspace / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another export is writing {target}. Wait for it, or pass another path to --to.") from None
    previous_umask = os.umask(0o077)  # not chmod, which some mounted file systems reject
    with lock:
        try:
            shutil.rmtree(workspace / STAGING_DIRECTORY, ignore_errors=True)
            (workspace / STAGING_DIRECTORY).mkdir()
            yield workspace / STAGING_DIRECTORY
        finally:
            os.umask(previous_umask)
            shutil.rmtree(workspace / STAGING_DIRECTORY, ignore_errors=True)
            shutil.rmtree(workspace, ignore_errors=True)


def _replace_target(new_export: Path, target: Path) -> None:
    if is_directory(target):
        target.replace(new_export.with_name("old"))  # rename() cannot replace a non-empty directory
    new_export.replace(target)
    filesystem.fsync_directory(target.parent)


def _replace_files(new_export: Path, target: Path) -> None:
    obsolete_paths = set(inventory.list_entries(target))
    for path in list(new_export.iterdir()):
        obsolete_paths.discard(path.replace(target / path.name))
    for path in obsolete_paths:
        path.unlink()
    filesystem.fsync_directory(target)


def _load_each_view(views: MirrorViews) -> Iterator[str]:
    for view in views.list_views():
        views.load_views(view)
        yield view


def _build_manifest_query(checksums: dict[str, str]) -> str:
    items = ", ".join(f"{quote_literal(name)}: {quote_literal(checksum)}" for name, checksum in checksums.items())
    return f"SELECT *, MAP {{{items}}} AS {CHECKSUMS_COLUMN} FROM memory.{MANIFEST_VIEW}"


def _write_database(views: MirrorViews, path: Path) -> dict[str, int]:
    row_counts, checksums = {}, {}

    def write_table(name: str, query: str) -> None:
        views.db.execute(f"ATTACH {quote_literal(path)} AS target (ROW_GROUP_SIZE {ROW_GROUP_SIZE})")
        row_counts[name] = views.db.execute(f'CREATE TABLE target."{name}" AS {query}').fetchall()[0][0]
        checksums[name] = inventory.compute_table_checksum(views.db, f'target."{name}"')
        views.db.execute("CHECKPOINT target; DETACH target")

    for view in _load_each_view(views):
        write_table(view, f'FROM memory."{view}"')
    write_table(MANIFEST_VIEW, _build_manifest_query(checksums))
    return row_counts


def _write_parquet(views: MirrorViews, directory: Path) -> dict[str, int]:
    row_counts, checksums = {}, {}

    def write_file(name: str, query: str) -> None:
        path = directory / f"{name}{PARQUET_SUFFIX}"
        options = f"FORMAT parquet, COMPRESSION zstd, ROW_GROUP_SIZE {ROW_GROUP_SIZE}"
        row_counts[name] = views.db.execute(f"COPY ({query}) TO {quote_literal(path)} ({options})").fetchall()[0][0]
        checksums[name] = inventory.compute_file_checksum(path)

    directory.mkdir()
    for view in _load_each_view(views):
        write_file(view, f'FROM "{view}"')
    write_file(MANIFEST_VIEW, _build_manifest_query(checksums))
    return row_counts
