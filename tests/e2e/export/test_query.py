import csv
import io
import json
import shutil
import sys

import pytest
from fakes.oracle import get_expected_keys
from harness import edit_state, find_record_files, read_records
from hypothesis import example, given, settings
from hypothesis import strategies as st

from copima.analysis.columns import get_view_columns, list_stored_resources
from copima.demo import USER_TOKEN
from copima.storage.state import StoredGap
from copima.utils.spreadsheet import escape_formulas

PROJECT_PATH = "files/files/files"
COUNT_ALL_SQL = "SELECT " + ", ".join(
    f'(SELECT count(*) FROM "{name}") AS "{name}"' for name in list_stored_resources()
)


def test_query_counts_each_record_once_despite_rollups_and_copies(mirror, expected_counts, run_query):
    assert (mirror / "files/issues.jsonl").exists() and (mirror / "users.jsonl~/issues.jsonl~").is_dir()
    for destination in (
        f"{PROJECT_PATH}/files",
        f"{PROJECT_PATH}/files/deep",
        f"{PROJECT_PATH}/@attachments",
        "@removed/9",
    ):
        shutil.copytree(mirror / "users.jsonl~", mirror / destination, dirs_exist_ok=True)
    shutil.copy(mirror / PROJECT_PATH / "issues.jsonl", mirror / PROJECT_PATH / "issues.jsonl@new")
    assert run_query(COUNT_ALL_SQL) == [expected_counts]


def test_query_ignores_copies_and_symlinks_and_warns_about_missing_files(shell, mirror, expected_counts, run_query):
    shutil.copytree(mirror / PROJECT_PATH, mirror / f"{PROJECT_PATH}.bak")
    (mirror / "shortcut").symlink_to(mirror / "files")
    assert run_query(COUNT_ALL_SQL) == [expected_counts]
    (mirror / PROJECT_PATH / "issues.jsonl").unlink()
    assert f"Missing files: 1, such as {PROJECT_PATH}/issues.jsonl" in shell.run_command("query", "FROM issues").stderr


def test_query_sets_area_path_of_each_record(crawled_mirror, mirror, run_query):
    actual = run_query("SELECT _area_path AS path, list(id) AS ids FROM issues GROUP BY 1")
    expected = {
        path: resource_data["issues"]
        for path, resource_data in crawled_mirror[1].items()
        if resource_data.get("issues")
    }
    assert {row["path"]: set(row["ids"]) for row in actual} == expected


def test_query_returns_latest_versions_and_warns_after_killed_crawl(shell, mirror, append_records):
    file = mirror / PROJECT_PATH / "issues.jsonl"
    (issue,) = read_records(file)
    append_records(file, issue | {"title": "second"}, issue | {"title": "third"})
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b'{"id": "gid://gitlab/Iss')
    manifest = mirror / "manifest.yaml"
    manifest.write_text(manifest.read_text().replace("state: complete", "state: running"))
    edit_state(mirror, lambda state: state.get_stream(issue["_area"], "issues").add_gap(StoredGap("failed", "500", "")))
    result = shell.run_command(
        "query", f"SELECT title FROM issues WHERE _area_path = '{PROJECT_PATH}'", "--format", "csv"
    )
    assert result.stdout.split() == ["title", "third"]
    assert "resources is running" in result.stderr and f"skipped: 1, for example in {PROJECT_PATH}" in result.stderr
    assert "issues: failed for 1 of" in result.stderr


def test_query_keeps_equal_keys_with_different_parents(mirror, run_query, append_records):
    rows = [{"path": "README.md", "additions": n, "_parent": parent} for n, parent in enumerate("aba")]
    append_records(mirror / PROJECT_PATH / "merge_request_files.jsonl", *rows)
    assert run_query("SELECT list(additions ORDER BY _parent) AS n FROM merge_request_files") == [{"n": [2, 1]}]


def test_history_view_contains_every_version(mirror, expected_counts, run_query, append_records):
    (issue,) = read_records(mirror / PROJECT_PATH / "issues.jsonl")
    line = {"resource": "issues", "change": "updated", "seenAt": "2025-01-01T00:00:00Z", "record": issue}
    append_records(mirror / PROJECT_PATH / "history.jsonl", line, line)
    actual = run_query("SELECT record->>'id' AS id, _area, (SELECT count(*) FROM issues) AS n FROM history")
    assert actual == [{"id": issue["id"], "_area": issue["_area"], "n": expected_counts["issues"]}] * 2


def test_extra_column_contains_fields_added_by_hooks(mirror, run_query, append_records):
    (issue,) = read_records(mirror / PROJECT_PATH / "issues.jsonl")
    hook_fields = {"team": "it's", "author": {"id": "1", "unit": 7}, "description": "x" * 20_000_000}
    append_records(mirror / PROJECT_PATH / "issues.jsonl", issue | hook_fields)
    sql = "SELECT _extra, author.id, len(description) AS size FROM issues WHERE _extra NOTNULL"
    assert run_query(sql) == [
        {"_extra": {"team": "it's", "author": hook_fields["author"]}, "id": "1", "size": 20_000_000}
    ]


@pytest.mark.slow
def test_column_types_preserve_every_stored_value(shell, tiny_gitlab, run_query):
    shell.run_command("crawl", "--with", "all", expected_exit_code=None)
    stored_records = {}
    for path in find_record_files(shell.output_directory):
        if path.stem not in ("groups", "projects") or path.parent == shell.output_directory:
            stored_records.setdefault(path.stem, []).extend(read_records(path))
    assert get_expected_keys(tiny_gitlab, USER_TOKEN)[""].keys() <= stored_records.keys()
    expected = {
        f"{view}.{name}": sum(record.get(name) is not None for record in resource_data)
        for view, resource_data in stored_records.items()
        for name in get_view_columns(view).keys() & set().union(*resource_data) - {"_area"}
    }
    subqueries = (
        f"SELECT COLUMNS(*) AS '{view}.\\0' FROM (SELECT count(COLUMNS(*)) FROM \"{view}\")" for view in stored_records
    )
    (actual,) = run_query("FROM " + ", ".join(f"({sql})" for sql in subqueries))
    assert {name: actual[name] for name in expected} == expected


def test_view_schema_is_unchanged_when_resource_is_empty(mirror, run_query):
    schema = run_query("DESCRIBE issues")
    for file in mirror.rglob("issues.jsonl"):
        file.write_text("")
    assert run_query("DESCRIBE issues") == schema and run_query("FROM issues") == []
    types = {row["column_name"]: row["column_type"] for row in schema}
    assert [types[name] for name in ("iid", "dueDate", "confidential")] == ["BIGINT", "DATE", "BOOLEAN"]


def test_query_returns_utc_timestamps_in_any_time_zone(shell, mirror, append_records):
    append_records(
        mirror / PROJECT_PATH / "commits.jsonl", {"id": "a", "committed_date": "2025-03-01T01:00:00.000+05:30"}
    )
    sql = "SELECT committed_date AS t, month(committed_date) AS m, authored_date AS a FROM commits WHERE id = 'a'"
    out = shell.run_command("query", sql, "--format", "json", TZ="Asia/Tokyo").stdout
    assert json.loads(out) == [{"t": "2025-02-28T19:30:00Z", "m": 2, "a": None}]


def test_csv_format_escapes_formula_cells(shell, mirror, append_records):
    titles = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\tx", "  =1", "\nx"]
    append_records(
        mirror / PROJECT_PATH / "labels.jsonl",
        *({"id": n, "title": title} for n, title in enumerate([*titles, 'a,"é"'])),
    )
    sql = f"SELECT title AS \"=x\", -1.5 AS n FROM labels WHERE _area_path = '{PROJECT_PATH}' ORDER BY id"
    rows = list(csv.reader(io.StringIO(shell.run_command("query", sql, "--format", "CSV").stdout)))
    assert rows == [["'=x", "n"], *(["'" + title, "-1.5"] for title in titles), ['a,"é"', "-1.5"]]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text('a1=+-@;,\t\r\n" ', max_size=8), min_size=1, max_size=3), st.sampled_from(",;\t"))
@example(["a;=1+1;b"], ";")
def test_escape_formulas_leaves_no_formula_cell_for_any_delimiter(fields, delimiter):
    output = io.StringIO(newline="")
    csv.writer(output).writerow(map(escape_formulas, fields))
    rows = csv.reader(io.StringIO(output.getvalue(), newline=""), delimiter=delimiter)
    assert not [cell for row in rows for cell in row if cell.lstrip(" ").startswith(tuple("=+-@"))]
    assert [escape_formulas(field).replace("'", "") for field in fields] == fields


def test_csv_format_escapes_formula_after_semicolon(shell, mirror):
    assert shell.run_command("query", "SELECT 'a;=1+1;b' AS t", "--format", "csv").stdout.split() == ["t", "a;'=1+1;b"]


def test_table_format_escapes_control_characters_and_reports_truncation(shell, mirror):
    out = shell.run_command(
        "query", "-- a comment\nSELECT '[red]' || chr(27) || '[2J' AS \"[b]\" FROM range(1001)"
    ).stdout
    assert out.startswith("[b]") and out.count("[red]\\x1b[2J") == 1000 and "1,000 of 1,001 rows" in out


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("SELECT titel FROM issues", "DESCRIBE"),
        ("SELEC 1", "syntax error"),
        (" ", "empty"),
        ("INSTALL json", "no DuckDB extensions"),
        ("SET autoinstall_known_extensions = true", "locked"),
        ("SELECT count(*) FROM query_table('iss' || 'ues')", "Name issues"),
        ("SELECT 1 AS a, 2 AS a", "Two columns"),
    ],
)
def test_invalid_query_reports_cause_and_prints_no_rows(shell, mirror, sql, cause):
    result = shell.run_command("query", sql, "--format", "json", expected_exit_code=2)
    assert cause in result.stderr and not result.stdout


def test_query_disables_automatic_extension_loading(mirror, run_query):
    assert run_query("SELECT DISTINCT value FROM duckdb_settings() WHERE name LIKE 'auto%known_extensions'") == [
        {"value": "false"}
    ]


def block_duckdb_import():
    sys.modules["duckdb"] = None


@pytest.mark.slow
@pytest.mark.parametrize("command", [("query", "SELECT 1"), ("export", "--to", "x"), ("diff", "--since", "2020-01-01")])
def test_commands_report_missing_mirror_or_extra(shell, command):
    assert "holds no mirror" in shell.run_command(*command, expected_exit_code=2).stderr
    assert (
        '".[analysis]"' in shell.run_command(*command, expected_exit_code=2, setup_function=block_duckdb_import).stderr
    )
    assert not list(shell.working_directory.iterdir())


def test_negative_interval_is_printed_with_minus_sign(mirror, run_query):
    assert run_query("SELECT -INTERVAL 1 HOUR AS t") == [{"t": "-1:00:00"}]
