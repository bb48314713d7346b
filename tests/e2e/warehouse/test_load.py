"""`copima load`, against a real PostgreSQL server, a DuckDB file and a directory."""

import os
import re
import shutil
import signal
from contextlib import closing

import duckdb
import pytest
from e2e.warehouse.postgres import PASSWORD, execute_sql, start_postgres
from harness import Shell

from copima.analysis.views import open_views
from copima.demo import USER_TOKEN, FakeGitLab, create_seeded_world

AWKWARD_TEXTS = ["", "\uf026private use", 'a,"b"\r\n\\.\n', "back\\u0000slash", "NULL", "nul\0here"]


@pytest.fixture(scope="module")
def postgres_url():
    with start_postgres() as url:
        yield url


@pytest.fixture(scope="module")
def mirrors(tmp_path_factory):
    """One mirror before and after a sync that adds, changes and deletes records, and removes a project."""
    root, world = tmp_path_factory.mktemp("load"), create_seeded_world("tiny")
    project = world.ensure_project("acme/app")
    for text in AWKWARD_TEXTS:
        world.add_row("issues", project, description=text, labels=[world.add_row("labels", project, title=text)])
    with closing(Shell(root)) as shell, FakeGitLab(world) as gitlab:
        shell.set_server(gitlab, USER_TOKEN)
        shell.run_command("crawl")
        shutil.copytree(shell.output_directory, root / "before")
        world.update_row(project["issues"][0], title="Changed")
        world.delete_row(project["issues"][1])
        world.add_row("notes", project["issues"][2])
        world.delete_row(world.get_rows("projects")[1])
        shell.run_command("crawl")
    return root / "before", shell.output_directory


@pytest.fixture
def select_mirror(shell):
    def copy_mirror(source):
        shutil.rmtree(shell.output_directory, ignore_errors=True)
        shutil.copytree(source, shell.output_directory)

    return copy_mirror


@pytest.fixture
def database(shell, postgres_url):
    shell.environment["DESTINATION__POSTGRES__CREDENTIALS"] = postgres_url
    execute_sql(postgres_url, "DROP SCHEMA IF EXISTS gitlab, gitlab_staging CASCADE")
    return lambda sql: execute_sql(postgres_url, sql)


def assert_tables_equal_views(run_sql, root, table_template="gitlab.{}"):
    """Compare each table's row count, and the values of some columns of each type."""
    with open_views(root, use_cache=False) as views:
        views.load_views(*(names := views.list_views()))
        counts = {name: views.db.sql(f'SELECT count(*) FROM "{name}"').fetchall() for name in names}
        columns = "id, iid, title, confidential, {}::DATE, {}, author->>'id'"
        issues = "SELECT * REPLACE (author::JSON AS author) FROM issues"
        query = f"SELECT {columns.format('dueDate', 'createdAt')} FROM ({issues})"
        expected_issues = views.db.sql(query).fetchall()
    assert {name: run_sql(f"SELECT count(*) FROM {table_template.format(name)}") for name in names} == counts
    query = f"SELECT {columns.format('due_date', 'created_at')} FROM {table_template.format('issues')}"
    assert sorted(run_sql(query)) == sorted(expected_issues)


@pytest.mark.slow
def test_load_into_postgres_writes_all_rows_and_then_only_changes(shell, mirrors, select_mirror, database):
    select_mirror(mirrors[0])
    shell.run_command("load", "postgres")
    assert_tables_equal_views(database, mirrors[0])
    texts = database(
        "SELECT description, labels->0->>'title' FROM gitlab.issues WHERE _area_path = 'acme/app' ORDER BY iid"
    )
    assert texts == [(text.replace("\0", "\ufffd"),) * 2 for text in AWKWARD_TEXTS]
    assert "up to date" in shell.run_command("load", "PostgreSQL").stdout
    row_versions_sql = "SELECT id, xmin::text FROM gitlab.issues"
    row_versions = set(database(row_versions_sql))

    select_mirror(mirrors[1])
    shell.run_command("load", "postgres")
    assert_tables_equal_views(database, mirrors[1])
    assert len(set(database(row_versions_sql)) - row_versions) == 1
    assert database("SELECT count(*) FROM gitlab_staging.issues") == [(0,)]
    assert not list(shell.home_directory.rglob("*.csv")) and not (shell.home_directory / ".dlt").exists()

    database("DELETE FROM gitlab.issues WHERE iid = 1; DROP TABLE gitlab.notes")
    database("INSERT INTO gitlab.users SELECT * FROM gitlab.users LIMIT 1")
    shell.run_command("load", "postgres")
    assert_tables_equal_views(database, mirrors[1])


def kill_process_after_issues_are_loaded():
    from dlt.common.storages.load_package import PackageStorage

    complete_job = PackageStorage.complete_job

    def complete_job_or_kill(self, load_id, file_name, *arguments, **options):
        if file_name.startswith("issues.") and file_name.endswith(os.environ["LAST_JOB_SUFFIX"]):
            os.kill(os.getpid(), signal.SIGKILL)
        return complete_job(self, load_id, file_name, *arguments, **options)

    PackageStorage.complete_job = complete_job_or_kill


@pytest.mark.slow
def test_load_after_kills_ends_with_exactly_the_mirror(shell, mirrors, select_mirror, database):
    for mirror, suffix in ((mirrors[0], ".csv"), (mirrors[1], ".sql")):
        select_mirror(mirror)
        options = {"setup_function": kill_process_after_issues_are_loaded, "LAST_JOB_SUFFIX": suffix}
        shell.run_command("load", "postgres", expected_exit_code=-signal.SIGKILL, **options)
    select_mirror(mirrors[0])
    shell.run_command("load", "postgres", "--no-cache")
    assert_tables_equal_views(database, mirrors[0])


@pytest.mark.slow
def test_load_rejects_dataset_with_other_tables_or_of_other_mirror(shell, mirrors, select_mirror, database):
    select_mirror(mirrors[0])
    database("CREATE SCHEMA gitlab; CREATE TABLE gitlab.users AS SELECT 1 AS id")
    assert "table users" in shell.run_command("load", "postgres", "--replace", expected_exit_code=2).stderr
    assert database("SELECT * FROM gitlab.users") == [(1,)]
    database(
        "DROP TABLE gitlab.users; CREATE TABLE gitlab.manifest (mirror_id varchar, _row_id bigint, _row_hash bigint)"
    )
    database("INSERT INTO gitlab.manifest VALUES ('another', 0, 1)")
    assert "another mirror" in shell.run_command("load", "postgres", expected_exit_code=2).stderr
    shell.run_command("load", "postgres", "--replace")
    assert database("SELECT count(*) FROM gitlab.manifest WHERE mirror_id != 'another'") == [(1,)]


@pytest.mark.slow
def test_load_reports_connection_error_without_password(shell, mirrors, select_mirror, postgres_url):
    select_mirror(mirrors[0])
    for url, exit_code, cause in (
        (postgres_url.replace(PASSWORD, f"{PASSWORD}-2"), 1, "password authentication failed"),
        (f"postgresql:/loader:{PASSWORD}", 2, "credentials"),
        (None, 2, "DESTINATION__POSTGRES__CREDENTIALS"),
    ):
        result = shell.run_command(
            "load", "postgres", expected_exit_code=exit_code, DESTINATION__POSTGRES__CREDENTIALS=url
        )
        assert cause in result.stderr and PASSWORD not in result.stderr + result.stdout
    assert "no destination named" in shell.run_command("load", "postgress", expected_exit_code=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("destination", ["duckdb", "filesystem"])
def test_load_of_parquet_files_follows_the_mirror(shell, mirrors, select_mirror, destination):
    database_path, bucket = shell.working_directory / "warehouse.duckdb", shell.working_directory / "bucket"
    shell.environment |= {
        "DESTINATION__DUCKDB__CREDENTIALS": database_path,
        "DESTINATION__FILESYSTEM__BUCKET_URL": bucket,
    }
    for mirror in mirrors:
        select_mirror(mirror)
        message = shell.run_command("load", destination).stdout
    assert int(re.search(r"in (\d+) tables", message)[1]) < 30
    with duckdb.connect(database_path) as db:
        template = "gitlab.{}" if destination == "duckdb" else f"'{bucket}/gitlab/{{}}/*.parquet'"
        assert_tables_equal_views(lambda sql: db.sql(sql).fetchall(), mirrors[1], template)


@pytest.mark.parametrize(
    "arguments",
    [
        ("load", "postgresql://loader:hunter2@127.0.0.1/gitlab"),
        ("load", "postgres", "--dataset", "hunter2; DROP"),
        ("export", "--to", "postgresql://loader:hunter2@127.0.0.1/gitlab"),
        ("export", "--to", "s3://hunter2/gitlab"),
        ("export", "--to", "host=127.0.0.1 password=hunter2"),
    ],
)
def test_url_argument_is_rejected_and_not_printed(shell, arguments):
    result = shell.run_command(*arguments, expected_exit_code=2)
    assert "hunter2" not in result.stderr and "no mirror" not in result.stderr
    assert not list(shell.working_directory.iterdir())
