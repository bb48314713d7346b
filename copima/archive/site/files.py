"""Writes and deletes a site's files. Each file is recorded first, and unrecorded files are never modified."""

import os
import sqlite3
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_digest

from copima.exceptions import UsageError
from copima.storage.locking import acquire_lock
from copima.storage.paths import require_relative_path
from copima.utils import filesystem
from copima.utils.paths import is_directory, path_exists

STATE_DIRECTORY = ".copima-site"
FORMAT_VERSION = 1
# copima owns a file if it has `hash` or, after an interrupted build, `previous_hash`. A unit is an area's path or "".
SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS files (path TEXT PRIMARY KEY, unit TEXT, hash BLOB, previous_hash BLOB) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS files_by_unit ON files (unit);
    CREATE INDEX IF NOT EXISTS replaced_files ON files (previous_hash) WHERE previous_hash NOTNULL;
    CREATE TABLE IF NOT EXISTS properties (name TEXT PRIMARY KEY, value);
    PRAGMA user_version = {FORMAT_VERSION}
"""
MAX_PENDING_FILES, MAX_PENDING_BYTES = 2000, 32 * 2**20
MAX_CLOCK_SKEW_SECONDS = 5
EMPTY_FILE_HASH = xxh3_128_digest(b"")  # a power cut can leave a new file empty


class PendingFile(NamedTuple):
    path: str
    content: bytes


@contextmanager
def open_site_files(directory: Path, root: Path) -> Iterator[SiteFiles]:
    """Open the site in `directory`, which may also be empty except for hidden entries such as .git, which are kept."""
    if directory.resolve().is_relative_to(root.resolve()) or root.resolve().is_relative_to(directory.resolve()):
        raise UsageError(f"--to: {directory} overlaps the mirror {root}. Pass a directory outside it.")
    state_directory = directory / STATE_DIRECTORY
    if path_exists(directory) and not path_exists(state_directory):
        if not is_directory(directory):
            raise UsageError(f"--to: {directory} is not a directory. Pass another path.")
        if names := [each.name for each in directory.iterdir() if each.name[0] != "." and each.name != "lost+found"]:
            raise UsageError(
                f"--to: {directory} contains {min(names)}, and is not a copima site. Pass a new directory."
            )
    directory.mkdir(parents=True, exist_ok=True)
    with acquire_lock(state_directory / "lock", str(directory)) as lock:
        try:
            filesystem.open_private(state_directory / "files.sqlite", "ab").close()
            with closing(sqlite3.connect(state_directory / "files.sqlite")) as database:
                yield SiteFiles(directory, database)
        finally:
            lock.release(force=True)


class SiteFiles:
    def __init__(self, directory: Path, database: sqlite3.Connection) -> None:
        self._directory, self._database = directory, database
        self._temporary_path = directory / STATE_DIRECTORY / "new"
        self._temporary_path.unlink(missing_ok=True)
        self._pending_files: list[PendingFile] = []
        self._pending_size = 0
        self.written_count = self.deleted_count = 0
        # The files that should have been replaced or deleted, but that another program has created or modified.
        self.foreign_paths: list[str] = []
        try:
            if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise UsageError(f"{directory} was written by a newer copima. Upgrade copima.")
            database.executescript(f"PRAGMA secure_delete = ON; {SCHEMA}")
        except sqlite3.DatabaseError as error:
            remedy = "Delete the site, or pass another directory to --to"
            raise UsageError(
                f"Cannot read the list of files in {directory / STATE_DIRECTORY}: {error}. {remedy}."
            ) from None

    def get_property(self, name: str) -> object:
        row = self._database.execute("SELECT value FROM properties WHERE name = ?", [name]).fetchone()
        return row[0] if row else None

    def set_property(self, name: str, value: object) -> None:
        self._database.execute("REPLACE INTO properties VALUES (?, ?)", [name, value])
        self._database.commit()

    def set_visibility(self, is_public: bool) -> None:
        """Apply `is_public`. A change deletes every file first, so that no private page remains in a public site.

        The directory stays private if it has other files, since they can be copies of private pages.
        """
        if self.get_property("is_public") not in (None, is_public):
            self.delete_units(())
            self.require_no_foreign_files()
            self._database.execute("VACUUM")
            if is_public and [each.name for each in self._directory.iterdir()] == [STATE_DIRECTORY]:
                os.umask(umask := os.umask(0o077))  # it can be read only by setting it
                self._directory.chmod(0o777 & ~umask)
        if not is_public:
            self._directory.chmod(0o700)
        self._file_mode, self._directory_mode = (0o666, 0o777) if is_public else (0o600, 0o700)
        self.set_property("is_public", is_public)

    def find_incomplete_units(self) -> set[str]:
        """Return the units that have a missing file."""
        units, finished_at = set(), float(str(self.get_property("finished_at") or 0))
        for unit, path in self._database.execute("SELECT unit, path FROM files"):
            path = f"{self._directory}/{path}"
            try:
                # Each page has a directory of its own, and reading all their entries takes long on a cold disk.
                if os.stat(path.rpartition("/")[0]).st_mtime > finished_at - MAX_CLOCK_SKEW_SECONDS:  # noqa: PTH116
                    os.stat(path)  # noqa: PTH116
            except FileNotFoundError, NotADirectoryError:
                units.add(unit)
        return units

    def finish_build(self, build_id: str) -> None:
        self.set_property("finished_at", time.time())
        self.set_property("build_id", build_id)

    def delete_units(self, kept_units: Collection[str]) -> None:
        for (unit,) in self._database.execute("SELECT DISTINCT unit FROM files").fetchall():
            if unit not in kept_units:
                self.delete_files(unit, ())
        self._database.commit()

    def delete_files(self, unit: str, kept_paths: Collection[str]) -> None:
        rows = self._database.execute("SELECT path, hash, previous_hash FROM files WHERE unit = ?", [unit]).fetchall()
        for path, *hashes in (row for row in rows if row[0] not in kept_paths):
            require_relative_path(path)
            if (current_hash := self._read_hash(path)) not in (None, EMPTY_FILE_HASH, *hashes):
                self.foreign_paths.append(path)
                continue
            if current_hash:
                (self._directory / path).unlink()
                self.deleted_count += 1
            for parent in Path(path).parents[:-1]:  # the name of an empty directory can be private too
                with suppress(OSError):
                    (self._directory / parent).rmdir()
            self._database.execute("DELETE FROM files WHERE path = ?", [path])

    def write_file(self, unit: str, path: str, content: bytes) -> None:
        """Queue `content` for the next `flush_files`, unless the file `path` already has it."""
        new_hash, current_hash = xxh3_128_digest(content), self._read_hash(path)
        if current_hash not in (None, new_hash):
            hashes = self._database.execute("SELECT hash, previous_hash FROM files WHERE path = ?", [path]).fetchone()
            if not hashes or current_hash not in (EMPTY_FILE_HASH, *hashes):
                self.foreign_paths.append(path)
                return
        previous_hash = None if current_hash == new_hash else current_hash
        self._database.execute("REPLACE INTO files VALUES (?, ?, ?, ?)", [path, unit, new_hash, previous_hash])
        if current_hash != new_hash:
            self._pending_files.append(PendingFile(path, content))
            self._pending_size += len(content)
        if len(self._pending_files) >= MAX_PENDING_FILES or self._pending_size >= MAX_PENDING_BYTES:
            self.flush_files()

    def flush_files(self) -> None:
        self._database.commit()
        for path, content in self._pending_files:
            target = f"{self._directory}/{path}"
            self._create_directory(target.rpartition("/")[0])
            descriptor = os.open(
                self._temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), self._file_mode
            )
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
            self._temporary_path.replace(target)
        self.written_count += len(self._pending_files)
        self._pending_files, self._pending_size = [], 0
        self._database.execute("UPDATE files SET previous_hash = NULL WHERE previous_hash NOTNULL")
        self._database.commit()

    def require_no_foreign_files(self) -> None:
        if self.foreign_paths:
            raise UsageError(
                f"The site is not up to date, and may show what it should omit: {len(self.foreign_paths):,} of its "
                f"files, such as {self._directory / self.foreign_paths[0]}, were created or modified by someone else. "
                "Move or delete them, and run the command again."
            )

    def _create_directory(self, directory: str) -> None:
        try:
            os.mkdir(directory, self._directory_mode)  # noqa: PTH102 (pathlib would take a fifth of the build time)
        except FileNotFoundError:
            self._create_directory(directory.rpartition("/")[0])
            self._create_directory(directory)
        except FileExistsError:
            pass

    def _read_hash(self, path: str) -> bytes | None:
        """Return the hash of the file `path`, None if it is missing, or a sentinel if it is not a regular file."""
        try:
            is_regular = stat.S_ISREG(os.lstat(f"{self._directory}/{path}").st_mode)
        except FileNotFoundError:
            return None
        except NotADirectoryError:
            is_regular = False
        return xxh3_128_digest((self._directory / path).read_bytes()) if is_regular else b"irregular"
