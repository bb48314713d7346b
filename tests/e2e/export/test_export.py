import os
import shutil
import signal

import duckdb
import pytest

from copima.analysis import export
from copima.analysis.columns import list_file_views
from copima.analysis.models import MODELS
from copima.exceptions import UsageError

TARGETS = ["it's.duckdb", "new/it's"]


def select_rows(target, expression, table):
    with duckdb.connect(target if target.is_file() else ":memory:") as db:
        if target.is_file():
            return db.execute(f'SELECT {expression} FROM "{table}"').fetchall()
        return db.execute(f"SELECT {expression} FROM read_parquet(?)", [str(target / f"{table}.parquet")]).fetchall()


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_export_contains_every_record_with_its_column_type(shell, mirror, expected_counts, name):
    shell.run_command("export", "--to", name)
    target = shell.working_directory / name
    assert {table: select_rows(target, "count(*)", table)[0][0] for table in expected_counts} == expected_counts
    assert select_rows(target, "DISTINCT typeof(createdAt), typeof(labels[1].title)", "issues") == [
        ("TIMESTAMP WITH TIME ZONE", "VARCHAR")
    ]
    assert select_rows(target, "exportFormat", "manifest") == [(2,)]
    assert not target.stat().st_mode & 0o077
    expected_tables = {"manifest", *list_file_views(), *(name for name in MODELS if MODELS[name].is_public)}
    assert target.is_file() or {path.stem for path in target.iterdir()} == expected_tables


def kill_process_at_notes_view():
    load_views = export.MirrorViews.load_views
    export.MirrorViews.load_views = lambda self, view: (
        os.kill(os.getpid(), signal.SIGKILL) if view == "notes" else load_views(self, view)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_export_keeps_previous_export_when_killed(shell, mirror, expected_counts, append_records, name):
    target = shell.working_directory / name
    shell.run_command("export", "--to", name)
    append_records(mirror / "users.jsonl", {"id": "new"})
    shell.run_command(
        "export", "--to", name, setup_function=kill_process_at_notes_view, expected_exit_code=-signal.SIGKILL
    )
    assert select_rows(target, "count(*)", "users") == [(expected_counts["users"],)]
    shell.run_command("export", "--to", name)
    assert select_rows(target, "count(*)", "users") == [(expected_counts["users"] + 1,)]
    assert not list(target.parent.glob("*@new"))


def snapshot_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def export_to(mirror, target):
    return export.export_mirror(mirror, target)[0]


def assert_export_is_rejected(mirror, target, cause):
    before = snapshot_files(target.parent)
    with pytest.raises(UsageError, match=cause):
        export_to(mirror, target)
    assert snapshot_files(target.parent) == before


@pytest.fixture(scope="module")
def exports(crawled_mirror, tmp_path_factory):
    """A directory with x.duckdb and the Parquet directory x, both exported from the crawled mirror."""
    directory = tmp_path_factory.mktemp("exports")
    for name in ("x.duckdb", "x"):
        export_to(crawled_mirror[0], directory / name)
    return directory


@pytest.fixture
def database(exports, tmp_path):
    (tmp_path / "copy").mkdir()
    return (exports / "x.duckdb").copy_into(tmp_path / "copy")


@pytest.fixture
def parquet_directory(exports, tmp_path):
    return shutil.copytree(exports / "x", tmp_path / "copy/[x]=1")


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("CREATE SCHEMA mine; CREATE TABLE mine.issues AS SELECT 1", "mine"),
        ("CREATE TABLE results AS SELECT 1", "the table results"),
        ("CREATE VIEW recent AS FROM issues", "the view recent"),
        ("CREATE MACRO twice(x) AS 2 * x", "the macro twice"),
        ("CREATE INDEX by_id ON issues (id)", "the index by_id"),
        ("CREATE TYPE mood AS ENUM ('ok')", "the type mood"),
        ("CREATE SEQUENCE ids", "the sequence ids"),
        ("COMMENT ON COLUMN issues.id IS 'key'", "issues.id"),
        ("ALTER TABLE issues ADD COLUMN team VARCHAR", "table issues"),
        ("ALTER TABLE wikis ADD COLUMN team VARCHAR", "table wikis"),
        ("ALTER TABLE manifest ADD COLUMN note VARCHAR", "did not write"),
        ("UPDATE issues SET title = 'edited' WHERE iid = 1", "table issues"),
        ("INSERT INTO wikis (slug) VALUES ('added')", "table wikis"),
        ("CREATE TABLE logged AS SELECT 1; PRAGMA disable_checkpoint_on_shutdown", r"\.wal"),
    ],
)
def test_export_rejects_database_that_user_modified(crawled_mirror, database, statement, cause):
    with duckdb.connect(database) as db:
        db.execute(statement)
    assert_export_is_rejected(crawled_mirror[0], database, cause)


@pytest.mark.parametrize(
    "name", ["notes.txt", "notes", "mine.parquet", "issues.parquet", "manifest.parquet", "issues/part-0.parquet"]
)
def test_export_rejects_parquet_directory_with_user_file(crawled_mirror, parquet_directory, name):
    (parquet_directory / name).parent.mkdir(exist_ok=True)
    shutil.copy(parquet_directory / "users.parquet", parquet_directory / name)
    assert_export_is_rejected(crawled_mirror[0], parquet_directory, "did not write")


def test_export_rejects_target_that_changes_during_export(crawled_mirror, parquet_directory, monkeypatch):
    monkeypatch.setattr(export.MirrorViews, "save_outline", lambda *_: (parquet_directory / "late.txt").touch())
    with pytest.raises(UsageError, match="modified during the export"):
        export_to(crawled_mirror[0], parquet_directory)
    assert (parquet_directory / "late.txt").exists()


def test_export_replaces_files_in_place_and_keeps_system_file(mirror, parquet_directory, append_records):
    (parquet_directory / ".DS_Store").write_text("view settings")
    append_records(mirror / "users.jsonl", {"id": "new"})
    inode = parquet_directory.stat().st_ino
    row_counts = export_to(mirror, parquet_directory)
    assert parquet_directory.stat().st_ino == inode
    assert {path.stem for path in parquet_directory.iterdir()} == {*row_counts, ".DS_Store"}
    assert select_rows(parquet_directory.rename(parquet_directory.with_name("y")), "max(id)", "users") == [("new",)]


def create_legacy_export(target):
    """Write two tables as release 0.1.0 did: with these columns, and a manifest table without checksums."""
    gap_columns = "fullPath resource key reason detail seenAt _area _area_path _extra"
    queries = {
        "manifest": "SELECT 1 AS exportFormat, 'https://example.org' AS host, '{}'::JSON AS manifest",
        "gaps": "SELECT " + ", ".join(f"'x' AS {name}" for name in gap_columns.split()),
    }
    if not target.suffix:
        target.mkdir()
    with duckdb.connect(target if target.suffix else ":memory:") as db:
        for name, query in queries.items():
            db.execute(
                f"CREATE TABLE {name} AS {query}" if target.suffix else f"COPY ({query}) TO '{target}/{name}.parquet'"
            )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["old.duckdb", "old"])
def test_export_replaces_export_of_first_release(crawled_mirror, expected_counts, tmp_path, name):
    create_legacy_export(tmp_path / name)
    export_to(crawled_mirror[0], tmp_path / name)
    assert select_rows(tmp_path / name, "count(*)", "issues") == [(expected_counts["issues"],)]


def test_export_rejects_export_of_first_release_with_added_column(crawled_mirror, tmp_path):
    create_legacy_export(tmp_path / "old.duckdb")
    with duckdb.connect(tmp_path / "old.duckdb") as db:
        db.execute("ALTER TABLE gaps ADD COLUMN note VARCHAR")
    assert_export_is_rejected(crawled_mirror[0], tmp_path / "old.duckdb", "columns of the table gaps")


def test_export_rejects_invalid_targets_without_modifying_them(shell, mirror):
    for name in ("user_data/issues.parquet", "notes.db", "plain", "x@new/work/data.csv", "y@new"):
        (shell.working_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (shell.working_directory / name).write_text("user data")
    before = snapshot_files(shell.working_directory)
    for name in ("user_data", "notes.db", "plain", "x", "y", ".", "x.csv", mirror, mirror / "x.duckdb", mirror.parent):
        shell.run_command("export", "--to", name, expected_exit_code=2)
    assert snapshot_files(shell.working_directory) == before
