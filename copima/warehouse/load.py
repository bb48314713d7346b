"""Makes the tables of a dataset equal to the views of a mirror.

Each row has an id and a hash, and each table a checksum of these. A table whose checksum is the view's is skipped. For
any other, the ids and hashes that it holds are compared with the view's, and only the difference is loaded.
"""

import csv
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from glob import escape
from pathlib import Path

import duckdb
from filelock import FileLock, Timeout

from copima.analysis.outline import hash_values
from copima.analysis.rows import ROW_HASH, ROW_HASH_BITS, ROW_ID
from copima.analysis.tables import compute_version, quote_literal
from copima.analysis.views import LOW_MEMORY_SETTINGS, MANIFEST_VIEW, MirrorViews, open_views
from copima.exceptions import UsageError
from copima.utils import filesystem
from copima.warehouse.destination import (
    Database,
    DatasetState,
    Disposition,
    TableFile,
    Warehouse,
    connect_to_warehouse,
    convert_dlt_errors,
)
from copima.warehouse.tables import WarehouseTable

LOADS_DIRECTORY, WORKING_DIRECTORY, LOCK_FILE = "loads", "work", "lock"


@dataclass
class LoadResult:
    upsert_count: int = 0
    delete_count: int = 0
    changed_table_count: int = 0
    warnings: list[str] = field(default_factory=list)


def load_mirror(
    root: Path, destination: str, dataset: str, *, replace: bool = False, use_cache: bool = True
) -> LoadResult:
    """Load the mirror `root` into `dataset`. `replace` rewrites every table, even one from another mirror."""
    with open_views(root, None, use_cache=use_cache, as_of=None, **LOW_MEMORY_SETTINGS) as views:
        directory = views.cache_directory / LOADS_DIRECTORY / f"{hash_values(destination.lower(), dataset):016x}"
        with _open_working_directory(directory) as working_directory, convert_dlt_errors(destination):
            warehouse = connect_to_warehouse(destination, dataset, working_directory)
            result = _Loader(views, warehouse, directory, replace).load_tables(dataset)
        result.warnings = views.get_warnings(views.outline.list_reported_resources())
    return result


@contextmanager
def _open_working_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty directory. This deletes the rows that a killed load has left in it."""
    filesystem.create_directory(parent)
    try:
        lock = FileLock(parent / LOCK_FILE, mode=0o600).acquire(timeout=0)
    except Timeout:
        raise UsageError("Another process is loading this mirror into this dataset. Wait for it to end.") from None
    directory, previous_umask = parent / WORKING_DIRECTORY, os.umask(0o077)
    with lock:
        try:
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            yield directory
        finally:
            os.umask(previous_umask)
            shutil.rmtree(directory, ignore_errors=True)


class _Loader:
    def __init__(self, views: MirrorViews, warehouse: Warehouse, directory: Path, replace: bool) -> None:
        self._views, self._warehouse, self._directory, self._replace = views, warehouse, directory, replace
        self._result = LoadResult()

    def load_tables(self, dataset: str) -> LoadResult:
        names = [MANIFEST_VIEW, *self._views.list_views()]
        state = self._warehouse.read_state(names)
        self._claim_dataset(state, dataset)
        files = [file for name in names if (file := self._prepare_file(name, state.versions.get(name)))]
        if files:
            self._warehouse.load_files(files, state)
        if isinstance(self._warehouse, Database):
            self._warehouse.create_indexes(names)
        for file in files:
            current_path = self._get_hashes_path(file.table, file.version)
            for path in set(self._directory.glob(f"{escape(file.table)}.*")) - {current_path}:
                path.unlink()
        return self._result

    def _claim_dataset(self, state: DatasetState, dataset: str) -> None:
        mirror_id = self._views.manifest["id"]
        if state.foreign_tables:
            raise UsageError(
                f"The dataset {dataset} has a table {state.foreign_tables[0]}, which copima did not write. "
                "Pass another name as --dataset."
            )
        if state.mirror_id not in ("", mirror_id) and not self._replace:
            raise UsageError(
                f"The dataset {dataset} was loaded from another mirror, whose rows this load would delete. "
                "Pass another name as --dataset, or pass --replace."
            )
        state.mirror_id = mirror_id

    def _get_table_query(self, name: str) -> tuple[str, str]:
        """Return the SQL of the rows, and their checksum."""
        if name != MANIFEST_VIEW:
            return self._views.get_table_query(name), self._views.get_table_version(name)
        manifest = self._views.manifest
        row_hash = hash_values(manifest) >> (64 - ROW_HASH_BITS)
        hidden_columns = f"0::BIGINT AS {ROW_ID}, {row_hash}::BIGINT AS {ROW_HASH}"
        return f"SELECT *, {quote_literal(manifest['id'])} AS mirrorId, {hidden_columns} FROM {name}", f"1-{row_hash}"

    def _prepare_file(self, name: str, loaded_version: str | None) -> TableFile | None:
        query, version = self._get_table_query(name)
        if version == loaded_version and not self._replace:
            return None
        warehouse = self._warehouse
        table = WarehouseTable(self._views.db, name, query, warehouse.naming)
        path = self._directory / WORKING_DIRECTORY / f"{name}.{warehouse.file_format}"
        disposition: Disposition = "append" if loaded_version in (None, "0-0") else "replace"
        if isinstance(warehouse, Database) and loaded_version and disposition == "replace" and not self._replace:
            disposition, loaded_rows = "merge", self._find_loaded_rows(warehouse, name, loaded_version)
            upsert_count, delete_count = table.write_changes(loaded_rows, path, warehouse.file_format)
        else:
            upsert_count, delete_count = table.write_rows(path, warehouse.file_format), 0
        if isinstance(warehouse, Database) and upsert_count + delete_count:
            table.write_row_hashes(hashes_path := path.with_suffix(".hashes"))
            hashes_path.replace(self._get_hashes_path(name, version))
        if name != MANIFEST_VIEW:
            self._result.upsert_count += upsert_count
            self._result.delete_count += delete_count
            self._result.changed_table_count += 1
        return TableFile(name, table.get_column_hints(), disposition, path, upsert_count + delete_count, version)

    def _get_hashes_path(self, name: str, version: str) -> Path:
        return self._directory / f"{name}.{version}.parquet"

    def _find_loaded_rows(self, database: Database, name: str, version: str) -> str:
        """Return SQL for the ids and hashes in the table. They are downloaded unless an earlier load has saved them."""
        if filesystem.get_file_size(path := self._get_hashes_path(name, version)):
            query = f"FROM read_parquet({quote_literal(escape(str(path)))}, hive_partitioning = false)"
            with suppress(duckdb.Error):  # a power cut can damage the file
                if compute_version(self._views.db, query) == version:
                    return query
        path = self._directory / WORKING_DIRECTORY / f"{name}.loaded"
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(database.read_rows(name, ROW_ID, ROW_HASH))
        options = (
            f"columns = {{{ROW_ID}: 'BIGINT', {ROW_HASH}: 'BIGINT'}}, auto_detect = false, hive_partitioning = false"
        )
        return f"FROM read_csv({quote_literal(escape(str(path)))}, {options})"
