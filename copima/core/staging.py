"""Intermediate data of a crawl, such as commits that are not yet known to be reachable. It is part of the job state."""

import sqlite3
from collections.abc import Iterable, Iterator

from copima.core.tasks import StagedValue
from copima.storage.database import IN_LIST, encode_list

STAGING_SCHEMA = """
CREATE TABLE IF NOT EXISTS staged (
    namespace TEXT, kind TEXT, key TEXT, value TEXT, body BLOB, sort_key REAL, UNIQUE (namespace, kind, key));
CREATE TABLE IF NOT EXISTS reachable (
    namespace TEXT, position INTEGER, PRIMARY KEY (namespace, position)) WITHOUT ROWID;
"""
# CROSS JOIN fixes the join order. Otherwise SQLite scans all nodes for each step, which takes quadratic time.
GRAPH_WALK = """
WITH RECURSIVE walk(node) AS (
    SELECT value FROM staged WHERE namespace = :namespace AND kind = :root_kind
    UNION
    SELECT edge.value FROM walk
        CROSS JOIN staged ON namespace = :namespace AND kind = :node_kind AND staged.key = node,
        json_each(staged.value) AS edge)
SELECT node, staged.rowid FROM walk LEFT JOIN staged ON namespace = :namespace AND kind = :node_kind AND key = node
"""


class StagingStore:
    """Values that handlers stage through a ResponseBatch are committed with the acknowledgement of its tasks."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def put_values(self, values: Iterable[StagedValue]) -> None:
        self._db.executemany(
            "INSERT INTO staged VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value,"
            " body = excluded.body, sort_key = excluded.sort_key",
            values,
        )

    def get_values(self, namespace: str, kind: str, keys: Iterable[str] | None = None) -> dict[str, str]:
        query = "SELECT key, value FROM staged WHERE namespace = ? AND kind = ?"
        if keys is None:
            return dict(self._db.execute(query, (namespace, kind)))
        return dict(self._db.execute(f"{query} AND key {IN_LIST}", (namespace, kind, encode_list(keys))))

    def iterate_bodies(self, namespace: str, kind: str, after_key: str = "", limit: int = -1) -> Iterator[bytes]:
        """Yield the bodies in the order of their keys."""
        query = "SELECT body FROM staged WHERE namespace = ? AND kind = ? AND key > ? ORDER BY key LIMIT ?"
        return (body for (body,) in self._db.execute(query, (namespace, kind, after_key, limit)))

    def get_bodies(self, namespace: str, kind: str, keys: Iterable[str]) -> dict[str, bytes]:
        query = f"SELECT key, body FROM staged WHERE namespace = ? AND kind = ? AND key {IN_LIST}"
        return dict(self._db.execute(query, (namespace, kind, encode_list(keys))))

    def delete_value(self, namespace: str, kind: str, key: str) -> None:
        self._db.execute("DELETE FROM staged WHERE namespace = ? AND kind = ? AND key = ?", (namespace, kind, key))

    def delete_namespace(self, namespace: str) -> None:
        for table in ("staged", "reachable"):
            self._db.execute(f"DELETE FROM {table} WHERE namespace = ?", (namespace,))

    def clear(self) -> None:
        for table in ("staged", "reachable"):
            self._db.execute(f"DELETE FROM {table}")

    def mark_reachable(self, namespace: str, root_kind: str, node_kind: str) -> tuple[int, list[str]]:
        """Walk a graph whose roots' values are node keys, and whose nodes' values are JSON lists of node keys.

        Return the number of nodes reached, and the keys that were reached but are not staged.
        """
        self._db.execute("DELETE FROM reachable WHERE namespace = ?", (namespace,))
        missing_keys: list[str] = []

        def create_rows() -> Iterator[tuple[str, int]]:
            parameters = {"namespace": namespace, "root_kind": root_kind, "node_kind": node_kind}
            for key, position in self._db.execute(GRAPH_WALK, parameters):
                if position:
                    yield namespace, position
                else:
                    missing_keys.append(key)

        return self._db.executemany("INSERT INTO reachable VALUES (?, ?)", create_rows()).rowcount, missing_keys

    def limit_reachable(self, namespace: str, limit: int) -> None:
        """Keep only the reachable nodes with the highest sort keys."""
        self._db.execute(
            "DELETE FROM reachable WHERE namespace = ?1 AND position NOT IN (SELECT position FROM reachable JOIN staged"
            " ON staged.rowid = position WHERE reachable.namespace = ?1 ORDER BY sort_key DESC, position LIMIT ?2)",
            (namespace, limit),
        )

    def list_reachable(self, namespace: str, after_position: int, limit: int) -> list[tuple[int, str, bytes | None]]:
        """Return the position, key and body of the next reachable nodes."""
        return self._db.execute(
            "SELECT position, key, body FROM reachable JOIN staged ON staged.rowid = position"
            " WHERE reachable.namespace = ? AND position > ? ORDER BY position LIMIT ?",
            (namespace, after_position, limit),
        ).fetchall()
