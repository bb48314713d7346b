"""The cache's storage: for each view, immutable Parquet files and an index that lists them.

A table is a base, and a small delta that replaces or deletes rows of the base. Replacing the index commits an update,
so a kill leaves the previous version, and a reader keeps the version that it has opened.
"""

import os
import secrets
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from glob import escape
from pathlib import Path

import duckdb
import msgspec
from msgspec import Struct, field

from copima.analysis.rows import ROW_HASH, ROW_ID
from copima.utils import filesystem

# Each thread buffers one row group, so this limits the memory that a write needs.
ROW_GROUP_SIZE = 16_384
# The delta is merged into the base when it reaches this share of the base's rows, or if the base is small.
MAX_DELTA_SHARE, MIN_BASE_ROW_COUNT = 0.1, 5_000
INDEX_SUFFIX = ".index"


class Part(Struct, frozen=True, array_like=True):
    name: str
    size: int
    row_count: int


class TableIndex(Struct):
    # A hash of the table's definition. If it changes, the table is rebuilt.
    signature: int
    base: list[Part] = field(default_factory=list)
    delta: Part | None = None
    # A checksum of the rows.
    version: str = ""
    # A hash of all inputs, and by area a hash of that area's inputs, as they were when the rows were computed.
    input_hash: int = 0
    area_hashes: dict[str, int] = field(default_factory=dict)
    # By file name.
    invalid_line_counts: dict[str, int] = field(default_factory=dict)
    # For an earlier time: the records whose version of that time is no longer stored.
    lost_row_count: int = 0
    # By area that has no file: the change time of its directory.
    empty_directories: dict[str, int] = field(default_factory=dict)

    def list_parts(self) -> list[Part]:
        return [*self.base, *([self.delta] if self.delta else [])]


def quote_literal(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"


def format_value_list(values: Iterable[str]) -> str:
    """Return a subquery that has one row for each value."""
    return f"(SELECT unnest({quote_literal(msgspec.json.encode(list(values)).decode())}::JSON::VARCHAR[]))"


class TableStore:
    """Reads and writes the cached tables. The caller must hold the cache's lock during every call."""

    def __init__(self, directory: Path, db: duckdb.DuckDBPyConnection, open_files: ExitStack) -> None:
        self.directory, self.db, self._open_files = directory, db, open_files

    def read_index(self, name: str, signature: int) -> TableIndex:
        """Return an empty index if the table is missing, is damaged, or has another definition."""
        index = self._decode_index(self.directory / f"{name}{INDEX_SUFFIX}")
        if index and index.signature == signature:
            parts = index.list_parts()
            if all(filesystem.get_file_size(self.directory / part.name) == part.size for part in parts):
                return index
        return TableIndex(signature)

    def _decode_index(self, path: Path) -> TableIndex | None:
        try:
            return msgspec.msgpack.decode(path.read_bytes(), type=TableIndex)
        except FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError:
            return None

    def write_index(self, name: str, index: TableIndex) -> None:
        """Commit `index`, and delete the table's obsolete files and those of killed updates, unless in use."""
        with filesystem.open_replacement(self.directory / f"{name}{INDEX_SUFFIX}") as file:
            file.write(msgspec.msgpack.encode(index))
        current_names = {f"{name}{INDEX_SUFFIX}", *(part.name for part in index.list_parts())}
        for path in self.directory.glob(f"{escape(name)}.*"):
            if path.name not in current_names:
                with suppress(OSError):
                    if sys.platform != "win32":  # Windows cannot delete an open file
                        with path.open("rb") as file:
                            _lock_file(file.fileno(), is_exclusive=True)
                    path.unlink()

    def retain_files(self, index: TableIndex) -> None:
        """Prevent other processes from deleting the files of `index` until `open_files` is closed."""
        for part in index.list_parts():
            file = self._open_files.enter_context((self.directory / part.name).open("rb"))
            if sys.platform != "win32":
                _lock_file(file.fileno(), is_exclusive=False)

    def build_query(self, index: TableIndex) -> str:
        changes = self._read_parts([index.delta]) if index.delta else None
        return self._overlay_changes(self._read_parts(index.base), changes)

    def _read_parts(self, parts: Iterable[Part]) -> str:
        paths = ", ".join(quote_literal(escape(str(self.directory / part.name))) for part in parts)
        return f"FROM read_parquet([{paths}], hive_partitioning = false)"

    @staticmethod
    def _overlay_changes(rows: str, changes: str | None, *, keeps_deletions: bool = False) -> str:
        condition = "" if keeps_deletions else f" WHERE {ROW_HASH} NOTNULL"
        return (
            f"FROM ({rows}) ANTI JOIN ({changes}) USING ({ROW_ID}) UNION ALL FROM ({changes}){condition}"
            if changes
            else rows
        )

    def create_path(self, name: str, suffix: str) -> Path:
        """Return the path of a new, empty file that only the owner can read."""
        path = self.directory / f"{name}.{secrets.token_hex(8)}{suffix}"
        path.touch(0o600)
        return path

    def write_part(self, name: str, query: str, db: duckdb.DuckDBPyConnection | None = None) -> Part:
        """Write the rows of `query` to a new Parquet file. Another thread must pass its own cursor as `db`."""
        path = self.create_path(name, ".parquet")
        options = f"FORMAT parquet, COMPRESSION lz4, ROW_GROUP_SIZE {ROW_GROUP_SIZE}, USE_TMP_FILE false"
        (row_count,) = (db or self.db).execute(f"COPY ({query}) TO {quote_literal(path)} ({options})").fetchall()[0]
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        return Part(path.name, path.stat().st_size, row_count)

    def apply_changes(self, name: str, index: TableIndex, changes: list[Part]) -> None:
        """Update `index` with the new, changed and deleted rows in `changes`. They become an empty table's base."""
        if not index.base:
            index.base = changes
        elif any(part.row_count for part in changes):
            delta = self._read_parts(changes)
            if index.delta:
                delta = self._overlay_changes(self._read_parts([index.delta]), delta, keeps_deletions=True)
            base_row_count = sum(part.row_count for part in index.base)
            delta_row_count = sum(part.row_count for part in (*changes, index.delta) if part)
            if base_row_count < MIN_BASE_ROW_COUNT or delta_row_count > base_row_count * MAX_DELTA_SHARE:
                merged_rows = self._overlay_changes(self._read_parts(index.base), delta)
                index.base, index.delta = [self.write_part(name, merged_rows)], None
            else:
                index.delta = self.write_part(name, delta) if index.delta or len(changes) > 1 else changes[0]
        else:
            return
        index.version = compute_version(self.db, self.build_query(index))


def compute_version(db: duckdb.DuckDBPyConnection, query: str) -> str:
    """Return a checksum of the rows, which any SQL database can compute too."""
    return str(db.execute(f"SELECT count(*) || '-' || coalesce(sum({ROW_HASH}), 0) FROM ({query})").fetchall()[0][0])


def list_changed_areas(old_hashes: Mapping[str, int], new_hashes: Mapping[str, int]) -> list[str]:
    return [area_id for area_id in {**new_hashes, **old_hashes} if old_hashes.get(area_id) != new_hashes.get(area_id)]


def _lock_file(descriptor: int, *, is_exclusive: bool) -> None:
    import fcntl

    fcntl.flock(descriptor, (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
