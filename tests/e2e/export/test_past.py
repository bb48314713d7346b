"""Compares `--as-of` and `diff` with the output of the same commands after each of several crawls."""

import csv
import io
import json
import shutil
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import duckdb
import pytest
from harness import Shell, edit_state, read_records

from copima.analysis.past.mirror import PastMirror
from copima.analysis.views import open_views
from copima.demo import USER_TOKEN, FakeGitLab, create_seeded_world
from copima.exceptions import UsageError
from copima.storage.changes import restart_change_log
from copima.storage.reader import open_mirror
from copima.streams import StreamKey

QUICK_VIEWS = ("projects", "members", "issues", "label_events", "history", "gaps", "timeline_events")


@dataclass
class Timeline:
    root: object
    # After each crawl: the time, and a copy of the mirror.
    times: list = field(default_factory=list)
    copies: list = field(default_factory=list)

    def format_time(self, index):
        return self.times[index].isoformat()


def read_views(root, names=None, **options):
    with open_views(root, **options) as views:
        views.load_views(*(names := names or views.list_views()))
        rows = {name: views.db.sql(f'SELECT to_json(r) FROM "{name}" AS r').fetchall() for name in names}
        return {name: Counter(each) for name, each in rows.items()}


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    """Three crawls. The second fetches edits, a move and a removal, and the third fetches reversals of some."""
    directory, world = tmp_path_factory.mktemp("past"), create_seeded_world("tiny")
    app, old, moving = (world.ensure_project(f"acme/{name}") for name in ("app", "old", "moving"))
    issues = [world.add_row("issues", area, title="First") for area in (app, app, old, moving)]
    members = [world.add_row("members", area, user=world.guest) for area in (app, old)]
    label = world.add_row("labels", app)
    world.add_row("label_events", issues[0], label=label)
    world.deny_field(app, "releases")
    with closing(Shell(directory)) as shell, FakeGitLab(world) as gitlab:
        shell.set_server(gitlab, USER_TOKEN)
        result = Timeline(shell.output_directory)

        def run_crawl(*options):
            shell.run_command("crawl", "--with", "label_events", *options, expected_exit_code=None)
            result.times.append(datetime.now(UTC))
            result.copies.append(shutil.copytree(shell.output_directory, directory / str(len(result.times))))
            time.sleep(1.01 - time.time() % 1)  # the logs have whole seconds

        run_crawl()
        world.update_row(issues[0], title="Second")
        world.update_row(issues[2], title="Second")
        world.update_row(members[0], level=40)
        world.delete_row(issues[1])
        world.add_row("issues", app, title="Added")
        world.transfer_area(moving, world.ensure_group("other"))
        app.denied_roles.clear()
        run_crawl()
        world.update_row(issues[0], title="First")
        world.delete_row(label)
        world.delete_row(old)
        run_crawl("--with", "wikis")
    return result


@pytest.fixture(autouse=True)
def select_mirror(timeline, shell, monkeypatch):
    shell.environment |= {"COPIMA_OUTPUT": timeline.root, "XDG_CACHE_HOME": timeline.root.parent / "cache"}
    monkeypatch.setenv("XDG_CACHE_HOME", str(timeline.root.parent / "cache"))


@pytest.mark.parametrize("names", [QUICK_VIEWS, pytest.param(None, marks=pytest.mark.slow)])
def test_views_as_of_each_crawl_equal_views_of_that_time(timeline, names):
    for index in (0, 2, 1):
        actual = read_views(timeline.root, names, as_of=timeline.times[index])
        assert actual == read_views(timeline.copies[index], names, use_cache=False)


def test_past_mirror_has_areas_and_records_of_that_time(timeline):
    past, expected = PastMirror(timeline.root, timeline.times[0]), open_mirror(timeline.copies[0])
    assert {a.id: a.path for a in past.state.areas.values()} == {a.id: a.path for a in expected.state.areas.values()}
    assert (
        past.state.count_records() == expected.state.count_records() and past.manifest.steps == expected.manifest.steps
    )
    for stream in (StreamKey(area_id, "issues") for area_id in expected.state.areas):
        assert sorted(past.iterate_records(stream), key=str) == sorted(expected.iterate_records(stream), key=str)


def test_history_view_keeps_versions_and_members_of_removed_project(run_query):
    sql = "SELECT resource, change, record->>'title' AS title, seenAt NOTNULL AS is_dated FROM history"
    rows = run_query(f"{sql} WHERE _area_path = 'acme/old' AND resource IN ('issues', 'members') ORDER BY ALL")
    assert [tuple(row.values()) for row in rows] == [
        ("issues", "gone", "Second", True),
        ("issues", "updated", "First", True),
        ("members", "gone", None, True),
    ]


def test_query_as_of_warns_about_resource_that_was_not_fetched_yet(shell, timeline):
    result = shell.run_command("query", "FROM wikis", "--as-of", timeline.format_time(1), "--format", "json")
    assert json.loads(result.stdout) == [] and "wikis: never fetched" in result.stderr


def test_views_as_of_warn_when_last_run_is_old(timeline):
    with open_views(timeline.root, as_of=timeline.times[2] + timedelta(days=9)) as views:
        assert "ended 9 days earlier" in views.get_warnings()[0]


@pytest.mark.parametrize(
    ("value", "cause"),
    [("2020-01-01", "before the first crawl"), ("2999-01-01", "future"), ("01/02/2026", "not a date")],
)
def test_query_rejects_invalid_time(shell, value, cause):
    assert cause in shell.run_command("query", "SELECT 1", "--as-of", value, expected_exit_code=2).stderr


@pytest.mark.slow
def test_export_as_of_has_records_of_that_time(shell, timeline):
    shell.run_command("export", "--to", "past", "--as-of", timeline.format_time(0))
    sql = f"SELECT list(DISTINCT title) FROM '{shell.working_directory}/past/issues.parquet' WHERE _area_path ^@ 'acme'"
    assert duckdb.sql(sql).fetchall() == [(["First"],)]


def test_views_as_of_report_version_that_is_no_longer_stored(timeline, tmp_path):
    root = shutil.copytree(timeline.root, tmp_path / "copy")
    (root / "acme/app/history.jsonl").unlink()
    with open_views(root, as_of=timeline.times[0]) as views:
        views.load_views("members")
        assert any("lacks 1 records" in warning for warning in views.get_warnings())


def test_views_as_of_reject_time_before_baseline_of_change_log(timeline, tmp_path):
    from copima.storage.mirror import Mirror
    from copima.storage.reindex import synchronize_index

    root = shutil.copytree(timeline.root, tmp_path / "copy")
    edit_state(root, lambda state: restart_change_log(state.header))
    with pytest.raises(UsageError, match="no change log"):
        read_views(root, ["issues"], as_of=timeline.times[0])
    with Mirror(root, open_mirror(root).manifest.host, "sync") as mirror:
        synchronize_index(mirror)
    with pytest.raises(UsageError, match="exact from"):
        read_views(root, ["issues"], as_of=timeline.times[2])
    assert read_views(root, ["issues"], as_of=datetime.now(UTC)) == read_views(root, ["issues"])


def run_diff(shell, *options):
    rows = json.loads(shell.run_command("diff", "--format", "json", *options).stdout)
    return [row for row in rows if row["field"] != "updatedAt"]


def test_diff_lists_added_changed_and_deleted_records_with_values(shell, timeline):
    interval = ("--since", timeline.format_time(0), "--until", timeline.format_time(1))
    rows = run_diff(shell, *interval, "--only", "Members,issues", "--area", "ACME/app/")
    assert [(row["change"], row["name"], row["field"]) for row in rows] == [
        ("changed", "user2", "accessLevel.integerValue"),
        ("changed", "user2", "accessLevel.stringValue"),
        ("changed", "Second", "title"),
        ("deleted", "First", None),
        ("added", "Added", None),
    ]
    assert [(row["old"], row["new"]) for row in rows[:3]] == [
        (30, 40),
        ("DEVELOPER", "MAINTAINER"),
        ("First", "Second"),
    ]
    assert rows[3]["old"] in read_records(timeline.copies[0] / "acme/app/issues.jsonl") and rows[3]["new"] is None


def test_diff_omits_reverted_change_and_includes_removed_project(shell, timeline):
    rows = run_diff(shell, "--since", timeline.format_time(0), "--area", "acme", "--only", "projects,issues")
    changes = {(row["area"], row["resource"], row["field"] or row["change"]) for row in rows}
    assert changes >= {("acme/old", "projects", "deleted"), ("acme/old", "issues", "deleted")}
    assert ("other/moving", "projects", "fullPath") in changes and ("acme/app", "issues", "title") not in changes


def test_diff_prints_table_and_csv_and_warns_about_new_resource(shell, timeline):
    result = shell.run_command("diff", "--since", timeline.format_time(1))
    assert "acme/old" in result.stdout and "listed as added: wikis" in result.stderr
    text = shell.run_command("diff", "--since", timeline.format_time(1), "--only", "labels", "--format", "csv").stdout
    assert [row["change"] for row in csv.DictReader(io.StringIO(text))] == ["deleted"]


@pytest.mark.parametrize("options", [("--only", "isues"), ("--area", "acme/ap"), ("--until", "2020-01-01")])
def test_diff_rejects_invalid_filter(shell, timeline, options):
    result = shell.run_command("diff", "--since", timeline.format_time(0), *options, expected_exit_code=2)
    assert options[0] in result.stderr and not result.stdout
