"""Opens the SQLite files. Each holds only data that can be rebuilt or fetched again."""

import sqlite3
from collections.abc import Iterable
from pathlib import Path

import msgspec

from copima.exceptions import UsageError
from copima.utils.filesystem import create_directory, open_private

METADATA_SCHEMA = "CREATE TABLE IF NOT EXISTS meta (name TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID;"
# SQL for the list that `encode_list` returns. It has no limit on the number of values.
IN_LIST = "IN (SELECT value FROM json_each(?))"


class _OlderFormatError(Exception):
    pass


def connect_database(path: Path, schema: str, version: int, synchronous: str) -> sqlite3.Connection:
    """Open the database `path`. A file that is damaged, or has an older format, is replaced by an empty one."""
    create_directory(path.parent)
    try:
        return _open_database(path, schema, version, synchronous)
    except (sqlite3.DatabaseError, _OlderFormatError) as error:
        if isinstance(error, sqlite3.Error) and not is_corruption_error(error):
            raise
    remove_database(path)
    return _open_database(path, schema, version, synchronous)


def is_corruption_error(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def _open_database(path: Path, schema: str, version: int, synchronous: str) -> sqlite3.Connection:
    open_private(path, "ab").close()  # SQLite gives its journal the mode of this file
    connection = sqlite3.connect(path)
    try:
        (stored_version,) = connection.execute("PRAGMA user_version").fetchone()
        if stored_version > version:
            raise UsageError(f"{path} was written by a newer copima (format {stored_version}). Upgrade copima.")
        if 0 < stored_version < version:
            raise _OlderFormatError
        connection.executescript(
            f"PRAGMA journal_mode=WAL; PRAGMA synchronous={synchronous}; PRAGMA cache_size=-12000;"
            f"PRAGMA wal_autocheckpoint=4000; BEGIN; {METADATA_SCHEMA} {schema} PRAGMA user_version={version}; COMMIT;"
        )
        connection.execute("SELECT * FROM meta").fetchall()
    except BaseException:
        connection.close()
        raise
    return connection


def remove_database(path: Path) -> None:
    for suffix in ("-wal", "-shm", ""):
        path.with_name(path.name + suffix).unlink(missing_ok=True)


def load_value[T](connection: sqlite3.Connection, value_type: type[T]) -> T | None:
    """Return the database's one value of this type."""
    row = connection.execute("SELECT value FROM meta WHERE name = ?", (value_type.__name__,)).fetchone()
    return msgspec.json.decode(row[0], type=value_type) if row else None


def save_value(connection: sqlite3.Connection, value: msgspec.Struct) -> None:
    connection.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (type(value).__name__, msgspec.json.encode(value)))


def encode_list(values: Iterable[str | int]) -> str:
    return msgspec.json.encode(list(values)).decode()
