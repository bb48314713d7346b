"""Decides whether an export target contains only what copima wrote, so that a new export may replace it.

Each export stores a checksum of every table or Parquet file in the `checksums` column of its manifest table.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from glob import escape
from pathlib import Path

import duckdb

from copima.analysis.tables import quote_literal
from copima.analysis.views import MANIFEST_VIEW, OFFLINE_SETTINGS
from copima.exceptions import UsageError
from copima.utils.paths import is_directory, is_regular_file, path_exists

CHECKSUMS_COLUMN = "checksums"
MANIFEST_COLUMNS = ["exportFormat", "host", "manifest"]
PARQUET_SUFFIX = ".parquet"
INNER_WORKSPACE = ".copima-export"  # used if the target directory cannot be renamed
# File managers and mkfs create these without the user's action. An export does not delete them.
SYSTEM_FILES = frozenset({".DS_Store", "Thumbs.db", "desktop.ini", ".directory", "lost+found"})
# Release 0.1.0 stored no checksums. These are its tables, each with the hash of its column names. Never update them.
LEGACY_TABLES = """
    manifest:07231a5b groups:e7723a03 projects:98dec881 users:3cf082f6 members:9ccd5d5b labels:21c8460b
    milestones:d3bad85e issues:032e77e4 merge_requests:1a75915b epics:4c562a8d notes:d6ef30e9 boards:97d30544
    pipelines:f1c50f7b jobs:7c06052d releases:cd004177 snippets:c22bb789 container_repositories:ab7991dc
    audit_events:198cd7b6 branches:ddf59666 tags:81cfeefe commits:e8b02d43 tree:5e709e6b files:bd4b8b65
    commit_diffs:db35481f commit_comments:037ec65a detached_commits:ac68023b merge_request_commits:eb79ed62
    merge_request_files:1ead3628 label_events:3948ab81 state_events:5330a123 milestone_events:65d19c35
    issue_links:3f693c9e timelogs:10bbb3b1 iterations:9828cef7 wikis:1b5e29f5 personal_snippets:c22bb789
    snippet_files:fee75637 snippet_notes:b0b63d48 attachments:8377611d job_logs:8377611d artifacts:8377611d
    environments:c5c17a36 deployments:5da9fe9d packages:87b0944f ci_variables:9f2a21fd
    project_audit_events:198cd7b6 instance_audit_events:198cd7b6 events:7aa8ba7e protected_branches:86c3271c
    vulnerabilities:b9192e12 gaps:0af2dd44 history:698b5b99
"""
LEGACY_COLUMN_HASHES = dict(item.split(":") for item in LEGACY_TABLES.split())
# An export creates only plain tables in the schema main.
FOREIGN_OBJECTS_SQL = """
    SELECT object FROM (
        SELECT database_name, 'the table ' || schema_name || '.' || table_name AS object FROM duckdb_tables()
        WHERE schema_name != 'main'
        UNION ALL SELECT database_name, 'the schema ' || schema_name FROM duckdb_schemas() WHERE schema_name != 'main'
        UNION ALL SELECT database_name, 'the view ' || view_name FROM duckdb_views() WHERE NOT internal
        UNION ALL SELECT database_name, 'the index ' || index_name FROM duckdb_indexes()
        UNION ALL SELECT database_name, 'the sequence ' || sequence_name FROM duckdb_sequences()
        UNION ALL SELECT database_name, 'the macro ' || function_name FROM duckdb_functions() WHERE NOT internal
        UNION ALL SELECT database_name, 'the type ' || type_name FROM duckdb_types() WHERE NOT internal
        UNION ALL SELECT database_name, 'a constraint on ' || table_name FROM duckdb_constraints()
        UNION ALL SELECT database_name, 'a comment on ' || table_name FROM duckdb_tables() WHERE comment NOTNULL
        UNION ALL SELECT database_name, 'a comment or default on ' || table_name || '.' || column_name
        FROM duckdb_columns() WHERE comment NOTNULL OR column_default NOTNULL
    ) WHERE database_name = 'target'
"""


def compute_table_checksum(db: duckdb.DuckDBPyConnection, table: str) -> str:
    """Return a checksum of the column names and rows of `table`, which does not depend on the row order."""
    row_hashes = f"SELECT md5_number_lower(to_json(table_row)::VARCHAR) AS row_hash FROM {table} AS table_row"
    (checksum,) = db.sql(f"SELECT coalesce(sum(row_hash), 0) FROM ({row_hashes})").fetchall()[0]
    return f"{_hash_column_names(db, table)}-{checksum:x}"


def compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def verify_target(target: Path, is_database: bool) -> Iterator[None]:
    """Raise UsageError unless `target` is absent, empty or an unmodified export, both on entry and on exit."""
    if is_database and path_exists(log_path := target.with_name(f"{target.name}.wal")):
        # DuckDB would replay the log into the new file.
        raise UsageError(f"{log_path} contains changes that copima did not write. Pass another path to --to.")
    initial_state = _get_file_states(target)
    with duckdb.connect(config={**OFFLINE_SETTINGS, "threads": "2"}) as db:
        db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        if foreign_content := _find_foreign_content(db, target, is_database):
            remedy = "Pass another path to --to, or delete the target if you no longer need it"
            raise UsageError(f"{target} contains {foreign_content}, which copima did not write. {remedy}.")
        yield  # a database stays attached, so that its lock prevents other processes from writing to it
    if _get_file_states(target) != initial_state:
        raise UsageError(f"{target} was modified during the export, so it was not replaced. Run the command again.")


def _get_file_states(target: Path) -> dict[str, tuple[int, int]]:
    """Return the size and the modification time of the file `target`, or of each file in the directory `target`."""
    paths = list_entries(target) if is_directory(target) else [target] if path_exists(target) else []
    return {path.name: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in paths}


def list_entries(directory: Path) -> list[Path]:
    """Return the entries of an export directory, except SYSTEM_FILES and INNER_WORKSPACE."""
    return sorted(path for path in directory.iterdir() if path.name not in {*SYSTEM_FILES, INNER_WORKSPACE})


def _find_foreign_content(db: duckdb.DuckDBPyConnection, target: Path, is_database: bool) -> str | None:
    if not path_exists(target):
        return None
    if not (is_regular_file if is_database else is_directory)(target):
        expected_type = "regular file" if is_database else "directory"
        raise UsageError(f"{target} exists, and is not a {expected_type}. Pass another path to --to.")
    try:
        return _find_foreign_object(db, target) if is_database else _find_foreign_file(db, target)
    except duckdb.Error as error:
        remedy = "Close any program that has it open, or pass another path to --to"
        raise UsageError(f"Cannot verify that {target} is a copima export ({error}). {remedy}.") from None


def _find_foreign_object(db: duckdb.DuckDBPyConnection, database: Path) -> str | None:
    if not database.stat().st_size:
        return None
    db.execute(f"ATTACH {quote_literal(database)} AS target (TYPE duckdb, READ_ONLY)")
    if objects := db.sql(FOREIGN_OBJECTS_SQL).fetchall():
        return str(objects[0][0])
    rows = db.sql("SELECT table_name FROM duckdb_tables() WHERE database_name = 'target' ORDER BY 1").fetchall()
    tables = {name: 'target."' + name.replace('"', '""') + '"' for (name,) in rows}
    checksums = _read_checksums(db, tables.get(MANIFEST_VIEW))
    for name, table in tables.items():
        if name not in (LEGACY_COLUMN_HASHES if checksums is None else checksums):
            return f"the table {name}"
        if checksums is None and _hash_column_names(db, table) != LEGACY_COLUMN_HASHES[name]:
            return f"a change to the columns of the table {name}"
        if checksums and checksums[name] and compute_table_checksum(db, table) != checksums[name]:
            return f"a change to the columns or rows of the table {name}"
    return None


def _find_foreign_file(db: duckdb.DuckDBPyConnection, directory: Path) -> str | None:
    paths = list_entries(directory)
    for path in paths:
        if path.suffix != PARQUET_SUFFIX or path.is_symlink() or not is_regular_file(path):
            return path.name
    tables = {
        path.stem: f"read_parquet({quote_literal(escape(str(path)))}, hive_partitioning = false)" for path in paths
    }
    checksums = _read_checksums(db, tables.get(MANIFEST_VIEW))
    for path in paths:
        if path.stem not in (LEGACY_COLUMN_HASHES if checksums is None else checksums):
            return path.name
        if checksums is None and _hash_column_names(db, tables[path.stem]) != LEGACY_COLUMN_HASHES[path.stem]:
            return f"a change to the columns of {path.name}"
        if checksums and checksums[path.stem] and compute_file_checksum(path) != checksums[path.stem]:
            return f"a change to {path.name}"
    return None


def _read_checksums(db: duckdb.DuckDBPyConnection, manifest_table: str | None) -> Mapping[str, str] | None:
    """Return the checksums by table name, None for an export of release 0.1.0, or {} without a valid manifest table.

    The manifest table cannot contain its own checksum, so it is verified here, and its value is "".
    """
    if not manifest_table:
        return {}
    relation = db.sql(f"FROM {manifest_table} LIMIT 2")
    rows = relation.fetchall()
    if len(rows) == 1 and relation.columns == MANIFEST_COLUMNS:
        return None
    if len(rows) == 1 and relation.columns == [*MANIFEST_COLUMNS, CHECKSUMS_COLUMN] and isinstance(rows[0][-1], dict):
        return rows[0][-1] | {MANIFEST_VIEW: ""}
    return {}


def _hash_column_names(db: duckdb.DuckDBPyConnection, table: str) -> str:
    return hashlib.sha256(" ".join(db.sql(f"FROM {table}").columns).encode()).hexdigest()[:8]
