"""The SQLite index: each stored record's key and hash, and the working data of the current crawl."""

from collections.abc import Collection, Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from copima.gitlab.areas import AreaInfo
from copima.planning.access import AccessContext, FetchOptions
from copima.records import Gap, GapCode
from copima.storage import database
from copima.storage.database import IN_LIST, encode_list
from copima.storage.lines import UserReferences
from copima.storage.state import FileState
from copima.streams import NO_METADATA, StreamKey, StreamMetadata, SyncMode

INDEX_FILE, INDEX_VERSION = "index.sqlite", 1
OF_STREAM = "stream = (SELECT id FROM streams WHERE area = ? AND resource = ?)"
ROW_COLUMNS = "key, parent, hash, volatile_hash, position, crawl, returned_by, owned_by"


class IndexInfo(Struct):
    # A job resumes only with the index that it started with. Damage to the files replaces the id.
    id: str
    mirror_id: str
    # The revision of the portable state that the index describes.
    revision: str | None = None
    commit_count: int = 0
    # The latest crawl that ran each step. An earlier one cannot resume.
    crawls_by_step: dict[str, int] = field(default_factory=dict)
    account: AccessContext | None = None
    is_restore_detected: bool = False


class IndexRow(NamedTuple):
    key: str
    parent: str | None
    hash: int | None
    volatile_hash: int | None
    position: int | None
    crawl: int
    returned_by: int
    owned_by: int


class IndexedFile(NamedTuple):
    size: int
    checksum: str
    changed_at: int

    def matches_file(self, file: FileState) -> bool:
        return (self.size, self.checksum) == (file.size, str(file.checksum))


class Attempt(Struct, omit_defaults=True):
    """The current crawl's latest listing of a stream."""

    mode: SyncMode
    context: AccessContext
    options: FetchOptions
    # How many times this crawl has listed the stream.
    fetch_count: int = 1
    # This crawl has listed it in full before, and lists it again to confirm that records are missing.
    is_confirmation: bool = False
    # The server's count of each source's rows.
    server_counts: dict[str, int | None] = field(default_factory=dict)
    metadata: StreamMetadata = NO_METADATA

    @property
    def server_count(self) -> int | None:
        """The sum of the counts, or None if there is none or one of them failed."""
        counts = [count for count in self.server_counts.values() if count is not None]
        return sum(counts) if counts and len(counts) == len(self.server_counts) else None


_decode_attempt = msgspec.json.Decoder(Attempt).decode


class RecordIndex:
    """The index of the stored records. Only `commit` commits the transaction."""

    def __init__(self, state_directory: Path) -> None:
        schema = files(__package__).joinpath("index.sql").read_text()
        self._db = database.connect_database(state_directory / INDEX_FILE, schema, INDEX_VERSION, "FULL")
        self.crawl_number = 0

    def commit(self) -> None:
        self._db.commit()

    def rollback(self) -> None:
        self._db.rollback()

    def close(self) -> None:
        self._db.close()

    def load_value[T](self, value_type: type[T]) -> T | None:
        return database.load_value(self._db, value_type)

    def save_value(self, value: Struct) -> None:
        database.save_value(self._db, value)

    # Streams

    def get_stream_id(self, stream: StreamKey) -> int:
        """Return the id of `stream`, and register the stream if it is new."""
        row = self._db.execute("SELECT id FROM streams WHERE area = ? AND resource = ?", stream).fetchone()
        row = (
            row
            or self._db.execute("INSERT INTO streams (area, resource) VALUES (?, ?) RETURNING id", stream).fetchone()
        )
        return int(row[0])

    def list_files(self, area_id: str) -> dict[str, IndexedFile]:
        rows = self._db.execute("SELECT resource, size, checksum, changed_at FROM streams WHERE area = ?", (area_id,))
        return {row[0]: IndexedFile(*row[1:]) for row in rows}

    def set_file(self, stream: StreamKey, file: FileState, changed_at: int) -> None:
        self._db.execute(
            "INSERT INTO streams (area, resource, size, checksum, changed_at) VALUES (?, ?, ?, ?, ?) ON CONFLICT DO"
            " UPDATE SET size = excluded.size, checksum = excluded.checksum, changed_at = excluded.changed_at",
            (*stream, file.size, str(file.checksum), changed_at),
        )

    def list_area_ids(self) -> set[str]:
        return {area_id for (area_id,) in self._db.execute("SELECT DISTINCT area FROM streams")}

    def delete_area(self, area_id: str) -> None:
        for table in ("records", "user_references", "fetched_parents"):
            self._db.execute(f"DELETE FROM {table} WHERE stream IN (SELECT id FROM streams WHERE area = ?)", (area_id,))
        for table in ("streams", "attempts", "crawl_gaps"):
            self._db.execute(f"DELETE FROM {table} WHERE area = ?", (area_id,))

    def list_streams_with_dropped_lines(self) -> list[StreamKey]:
        return list(
            map(StreamKey._make, self._db.execute("SELECT area, resource FROM streams WHERE has_dropped_lines"))
        )

    # Records

    def _select_rows(self, stream: StreamKey, condition: str = "1", *values: object) -> Iterator[IndexRow]:
        query = f"SELECT {ROW_COLUMNS} FROM records WHERE {OF_STREAM} AND {condition}"
        return map(IndexRow._make, self._db.execute(query, (*stream, *values)))

    def iterate_rows(self, stream: StreamKey) -> Iterator[IndexRow]:
        return self._select_rows(stream)

    def find_rows(self, stream: StreamKey, keys: Iterable[str]) -> dict[str, IndexRow]:
        return {row.key: row for row in self._select_rows(stream, f"key {IN_LIST}", encode_list(keys))}

    def list_missing_rows(self, stream: StreamKey, crawl: int, parents: Iterable[str] | None = None) -> list[IndexRow]:
        """Return the rows that `crawl` has not returned, limited to the children of `parents` if given."""
        if parents is None:
            return list(self._select_rows(stream, "crawl < ?", crawl))
        return list(self._select_rows(stream, f"crawl < ? AND parent {IN_LIST}", crawl, encode_list(parents)))

    def list_returned_keys(self, stream: StreamKey, crawl: int, column: str = "key") -> set[str]:
        """Return the keys, or with column="parent" the parents, of the rows that `crawl` has returned."""
        rows = self._db.execute(f"SELECT {column} FROM records WHERE {OF_STREAM} AND crawl >= ?", (*stream, crawl))
        return {key for (key,) in rows}

    def has_rows(self, stream: StreamKey, parent: str | None = None) -> bool:
        query = f"SELECT 1 FROM records WHERE {OF_STREAM} AND (?3 IS NULL OR parent = ?3)"
        return bool(self._db.execute(query, (*stream, parent)).fetchone())

    def count_rows(self, stream: StreamKey, bit: int) -> tuple[int, int]:
        """Return the number of rows that the view `bit` has returned, and the number of those that a hook dropped."""
        query = f"SELECT count(*), count(hash) FROM records WHERE {OF_STREAM} AND returned_by & ?"
        row_count, stored_count = self._db.execute(query, (*stream, bit)).fetchone()
        return row_count, row_count - stored_count

    def upsert_rows(self, stream: StreamKey, rows: Iterable[tuple[object, ...]]) -> None:
        """Insert or update `rows`, which have the fields of IndexRow. `returned_by` is added to the stored mask."""
        self._db.executemany(
            f"INSERT INTO records VALUES ({self.get_stream_id(stream)}, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE"
            " SET parent = excluded.parent, hash = excluded.hash, volatile_hash = excluded.volatile_hash,"
            " position = excluded.position, crawl = excluded.crawl, returned_by = returned_by | excluded.returned_by,"
            " owned_by = excluded.owned_by",
            rows,
        )

    def mark_returned(self, stream: StreamKey, keys: Collection[str], crawl: int, bit: int, owner_bit: int) -> None:
        if keys:
            self._db.execute(
                "UPDATE records SET crawl = ?, returned_by = returned_by | ?, owned_by = owned_by | ?"
                f" WHERE {OF_STREAM} AND key {IN_LIST}",
                (crawl, bit, owner_bit, *stream, encode_list(keys)),
            )

    def mark_parents_unchanged(self, stream: StreamKey, parents: Iterable[str], crawl: int, bit: int) -> None:
        self._db.execute(
            "UPDATE records SET crawl = ?, returned_by = returned_by | ?"
            f" WHERE {OF_STREAM} AND coalesce(parent, key) {IN_LIST}",
            (crawl, bit, *stream, encode_list(parents)),
        )

    def mark_dropped(self, stream: StreamKey, key: str, parent: str | None, crawl: int, bit: int) -> None:
        stream_id = self.get_stream_id(stream)
        (position,) = self._db.execute(
            "INSERT INTO records VALUES (?, ?, ?, NULL, NULL, NULL, ?, ?, 0) ON CONFLICT DO UPDATE SET hash = NULL,"
            " crawl = excluded.crawl, returned_by = returned_by | excluded.returned_by RETURNING position",
            (stream_id, key, parent, crawl, bit),
        ).fetchone()
        if position is not None:
            self._db.execute("UPDATE streams SET has_dropped_lines = 1 WHERE id = ?", (stream_id,))

    def mark_children_dropped(self, stream: StreamKey, parents: Collection[str]) -> bool:
        """Mark the children of `parents` as dropped. Return True if `stream` had a stored record of any."""
        values = (*stream, encode_list(parents))
        self._db.execute(f"DELETE FROM fetched_parents WHERE {OF_STREAM} AND parent {IN_LIST}", values)
        query = (
            f"UPDATE records SET hash = NULL WHERE {OF_STREAM} AND hash NOT NULL AND coalesce(parent, key) {IN_LIST}"
        )
        if has_children := self._db.execute(query, values).rowcount > 0:
            self._db.execute("UPDATE streams SET has_dropped_lines = 1 WHERE area = ? AND resource = ?", stream)
        return has_children

    def clear_bit(self, stream: StreamKey, bit: int) -> None:
        self._db.execute(
            f"UPDATE records SET returned_by = returned_by & ~?, owned_by = owned_by & ~? WHERE {OF_STREAM}",
            (bit, bit, *stream),
        )

    def apply_compaction(
        self, stream: StreamKey, positions: Iterable[tuple[int | None, str]], deleted_keys: Iterable[str]
    ) -> None:
        stream_id = self.get_stream_id(stream)
        self._db.executemany(f"UPDATE records SET position = ? WHERE stream = {stream_id} AND key = ?", positions)
        self._db.execute(
            f"DELETE FROM records WHERE stream = ? AND key {IN_LIST}", (stream_id, encode_list(deleted_keys))
        )
        self._db.execute("UPDATE streams SET has_dropped_lines = 0 WHERE id = ?", (stream_id,))

    def replace_rows(self, stream: StreamKey, rows: Iterable[tuple[object, ...]]) -> int:
        """Replace the rows of `stream` with `rows`, which are those of its file, and return their number.

        Each row has the fields of IndexRow. A key that is already indexed keeps its crawl and its masks.
        """
        stream_id = self.get_stream_id(stream)
        self._db.execute("UPDATE records SET position = NULL WHERE stream = ?", (stream_id,))
        self._db.executemany(
            f"INSERT INTO records VALUES ({stream_id}, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET parent ="
            " excluded.parent, hash = excluded.hash, volatile_hash = excluded.volatile_hash,"
            " position = excluded.position",
            rows,
        )
        self._db.execute("DELETE FROM records WHERE stream = ? AND position IS NULL AND hash IS NOT NULL", (stream_id,))
        return int(self._db.execute("SELECT count(hash) FROM records WHERE stream = ?", (stream_id,)).fetchone()[0])

    # The change log's view of the streams, in a temporary table

    def load_logged_versions(self, changes: Iterable[tuple[str, str, str, int | None]]) -> None:
        """Load `changes`, each an area, resource, key and hash, in log order. A deletion's hash is None."""
        self._db.execute("DROP TABLE IF EXISTS temp.logged")
        self._db.execute("CREATE TEMP TABLE logged (area, resource, key, hash, PRIMARY KEY (area, resource, key))")
        self._db.executemany("INSERT OR REPLACE INTO logged VALUES (?, ?, ?, ?)", changes)

    def get_logged_versions(self, stream: StreamKey) -> dict[str, int]:
        query = "SELECT key, hash FROM logged WHERE area = ? AND resource = ? AND hash IS NOT NULL"
        return dict(self._db.execute(query, stream))

    def list_logged_streams(self) -> set[StreamKey]:
        query = "SELECT DISTINCT area, resource FROM logged WHERE hash IS NOT NULL"
        return set(map(StreamKey._make, self._db.execute(query)))

    # References to users

    def add_user_references(self, stream: StreamKey, references: UserReferences, *, replace: bool = False) -> None:
        if replace:
            self._db.execute(f"DELETE FROM user_references WHERE {OF_STREAM}", stream)
        if references:
            self._db.executemany(
                f"INSERT OR IGNORE INTO user_references VALUES ({self.get_stream_id(stream)}, ?, ?)",
                [(int(user), username.decode() or None) for user, username in references],
            )

    def list_referenced_users(self, area_ids: Iterable[str] | None = None) -> dict[int, str | None]:
        """Return each referenced user's username, or None if no reference has it, in the given areas or in all."""
        query = "SELECT user, max(username) FROM user_references {} GROUP BY user"
        if area_ids is None:
            return dict(self._db.execute(query.format("")))
        return dict(
            self._db.execute(
                query.format(f"JOIN streams ON id = stream WHERE area {IN_LIST}"), (encode_list(area_ids),)
            )
        )

    # Parents of per-parent endpoints

    def get_fetched_parents(self, stream: StreamKey, parents: Iterable[str] | None = None) -> dict[str, int]:
        """Return the hashes of all fetched parents, or of those among `parents`."""
        query = f"SELECT parent, hash FROM fetched_parents WHERE {OF_STREAM}"
        if parents is None:
            return dict(self._db.execute(query, stream))
        return dict(self._db.execute(f"{query} AND parent {IN_LIST}", (*stream, encode_list(parents))))

    def add_fetched_parents(self, stream: StreamKey, parents: dict[str, int], *, replace: bool = False) -> None:
        if replace:
            self._db.execute(f"DELETE FROM fetched_parents WHERE {OF_STREAM}", stream)
        if parents:
            query = f"INSERT OR REPLACE INTO fetched_parents VALUES ({self.get_stream_id(stream)}, ?, ?)"
            self._db.executemany(query, parents.items())

    # The crawl that `crawl_number` names

    def delete_other_crawls(self, kept_numbers: Iterable[int]) -> None:
        for table in ("attempts", "crawl_gaps", "discovered_areas"):
            self._db.execute(f"DELETE FROM {table} WHERE crawl NOT {IN_LIST}", (encode_list(kept_numbers),))

    def find_attempt(self, stream: StreamKey) -> tuple[Attempt, bool] | None:
        """Return the attempt and whether it is open."""
        query = "SELECT body, is_open FROM attempts WHERE area = ? AND resource = ? AND crawl = ?"
        row = self._db.execute(query, (*stream, self.crawl_number)).fetchone()
        return (_decode_attempt(row[0]), bool(row[1])) if row else None

    def save_attempt(self, stream: StreamKey, attempt: Attempt, is_open: bool = True) -> None:
        values = (*stream, self.crawl_number, is_open, msgspec.json.encode(attempt))
        self._db.execute("INSERT OR REPLACE INTO attempts VALUES (?, ?, ?, ?, ?)", values)

    def iterate_attempts(
        self, resources: Iterable[str], *, only_open: bool = True
    ) -> Iterator[tuple[StreamKey, Attempt]]:
        """Yield the attempts ordered by area."""
        rows = self._db.execute(
            f"SELECT area, resource, body FROM attempts WHERE crawl = ? AND is_open >= ? AND +resource {IN_LIST}"
            " ORDER BY area",
            (self.crawl_number, only_open, encode_list(resources)),
        )
        return ((StreamKey(area_id, resource), _decode_attempt(body)) for area_id, resource, body in rows)

    def close_attempts(self, resources: Iterable[str]) -> None:
        query = f"UPDATE attempts SET is_open = 0 WHERE crawl = ? AND is_open AND resource {IN_LIST}"
        self._db.execute(query, (self.crawl_number, encode_list(resources)))

    def list_incremental_resources(self) -> set[str]:
        """Return the resources of which at least one stream was last listed incrementally."""
        query = "SELECT DISTINCT resource FROM attempts WHERE crawl = ? AND CAST(body AS TEXT) ->> 'mode' = ?"
        return {resource for (resource,) in self._db.execute(query, (self.crawl_number, SyncMode.INCREMENTAL))}

    def add_crawl_gaps(self, gaps: Iterable[Gap]) -> None:
        rows = [(g.area, g.resource, g.key or "", g.detail, g.reason, g.code, self.crawl_number) for g in gaps]
        self._db.executemany("INSERT OR REPLACE INTO crawl_gaps VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def list_crawl_gaps(self) -> list[Gap]:
        """Return the gaps that the crawl has encountered."""
        query = "SELECT area, resource, reason, detail, key, code FROM crawl_gaps WHERE crawl = ?"
        return [
            Gap(area_id, resource, reason, detail, key or None, code and GapCode(code))
            for area_id, resource, reason, detail, key, code in self._db.execute(query, (self.crawl_number,))
        ]

    def set_discovered_areas(self, crawl_number: int, areas: Iterable[AreaInfo]) -> None:
        self._db.execute("DELETE FROM discovered_areas WHERE crawl = ?", (crawl_number,))
        rows = ((crawl_number, msgspec.json.encode(area)) for area in areas)
        self._db.executemany("INSERT INTO discovered_areas VALUES (?, ?)", rows)

    def list_discovered_areas(self, crawl_number: int) -> list[AreaInfo]:
        rows = self._db.execute("SELECT body FROM discovered_areas WHERE crawl = ? ORDER BY rowid", (crawl_number,))
        return [msgspec.json.decode(body, type=AreaInfo) for (body,) in rows]
