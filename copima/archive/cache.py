"""Opens the search index and the site's build cache. Both hold private text, in the mirror's cache directory."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock

from copima import __version__
from copima.exceptions import CopimaError
from copima.storage.cache import open_cache_directory
from copima.storage.reader import require_mirror
from copima.utils import filesystem


@contextmanager
def open_cache(root: Path, name: str, schema: str) -> Iterator[sqlite3.Connection]:
    """Lock and open the database `name`. It is reset if it is unreadable, or of another schema or release.

    If no cache directory is available, the database is temporary.
    """
    require_mirror(root)
    if not (directory := open_cache_directory(root)):
        with closing(_connect_database("", schema)) as database:
            yield database
        return
    path = directory / f"archive-{name}.sqlite"
    with FileLock(path.with_suffix(".lock"), mode=0o600):
        try:
            filesystem.open_private(path, "ab").close()
            database = _connect_database(path, schema)
        except sqlite3.DatabaseError:
            filesystem.open_private(path).close()
            database = _connect_database(path, schema)
        try:
            with closing(database):
                yield database
        except sqlite3.DatabaseError as error:
            path.unlink()
            raise CopimaError(
                f"Cannot use the cache {path}: {error}. It has been deleted. Check the free disk space, and run the "
                "command again."
            ) from None


def _connect_database(path: Path | str, schema: str) -> sqlite3.Connection:
    version = int.from_bytes(hashlib.sha256(f"{__version__}{schema}".encode()).digest()[:3]) + 1
    database = sqlite3.connect(path, check_same_thread=False)
    try:
        database.execute("PRAGMA secure_delete = ON")
        if (stored_version := database.execute("PRAGMA user_version").fetchone()[0]) not in (0, version):
            raise sqlite3.DatabaseError(f"user_version is {stored_version} instead of {version}")
        if not stored_version:
            database.executescript(f"BEGIN; {schema}; PRAGMA user_version = {version}; COMMIT")
    except BaseException:
        database.close()
        raise
    return database
