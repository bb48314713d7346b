import sqlite3
from contextlib import closing

from copima.core.staging import STAGING_SCHEMA, StagingStore
from copima.core.tasks import StagedValue


def walk_chain(length):
    """Return the result of walking a chain whose last link is missing, and the thousands of SQLite steps it took."""
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(STAGING_SCHEMA)
        store, steps = StagingStore(connection), []
        store.put_values([StagedValue("graph", "root", "main", "0"), StagedValue("graph", "node", "unreachable", "[]")])
        store.put_values(StagedValue("graph", "node", str(index), f'["{index + 1}"]') for index in range(length))
        connection.set_progress_handler(lambda: steps.append(None), 1000)
        return store.mark_reachable("graph", "root", "node"), len(steps)


def test_walk_finds_missing_nodes_in_linear_time():
    (result, step_count), (_, longer_step_count) = walk_chain(500), walk_chain(2000)
    assert result == (500, ["500"])
    assert longer_step_count < 5 * step_count
