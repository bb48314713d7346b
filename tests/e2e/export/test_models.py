"""The modelled views and the join columns, on the demo's data and on a mirror of a real GitLab."""

import json
import re
import tarfile
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import replace

import pytest
from harness import SHARED_DIRECTORY, Shell, read_records

from copima.analysis.columns import list_stored_resources
from copima.analysis.views import connect_to_views
from copima.demo import SIZES, USER_TOKEN, FakeGitLab, create_seeded_world

REFERENCE_NAME = re.compile(r"(^|_)ids?$|[a-z]Ids?$|^_parent$|^_area$")
# The ids of objects that no view has.
UNSTORED_OBJECTS = re.compile(
    r"(lists|stage|discussion|access_levels|iterationCadence|manifest|commit_comments\.notes)\.id$"
    r"|\.(short_id|linkId|externalId)$"
)


def crawl_demo(directory, *options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SIZES, "tiny", replace(SIZES["tiny"], merge_requests=30, commits=80, collaborative_projects=6))
        world = create_seeded_world("tiny")
    with closing(Shell(directory)) as shell, FakeGitLab(world) as gitlab:
        shell.set_server(gitlab, USER_TOKEN)
        shell.run_command("crawl", *options, expected_exit_code=None)
        return shell.output_directory


@pytest.fixture(scope="module")
def demo_views(tmp_path_factory):
    return connect_to_views(crawl_demo(tmp_path_factory.mktemp("demo"), "--with", "all"), use_cache=False)[0]


@pytest.fixture(scope="module")
def real_mirror(tmp_path_factory):
    with tarfile.open(SHARED_DIRECTORY / "gitlab/mirrors/owner.tar.gz") as archive:
        archive.extractall(directory := tmp_path_factory.mktemp("real"), filter="data")
    return directory / "owner"


@pytest.fixture(scope="module")
def real_views(real_mirror):
    return connect_to_views(real_mirror, use_cache=False)[0]


def iterate_references(path, value):
    if isinstance(value, dict):
        for name, each in value.items():
            yield from iterate_references(f"{path}.{name}", each)
    elif isinstance(value, list):
        for each in value:
            yield from iterate_references(path, each)
    elif value is not None and REFERENCE_NAME.search(path.rpartition(".")[2]):
        yield path, str(value)


def list_references_that_never_join(db):
    """Return each field that is named as a reference, but has no value that is the key of a row."""
    values = defaultdict(set)
    for (view,) in db.sql("SELECT view_name FROM duckdb_views() WHERE NOT internal").fetchall():
        for (row,) in db.sql(f'SELECT to_json(r) FROM "{view}" AS r').fetchall():
            for path, value in iterate_references(view, json.loads(row) | {"_extra": None, "record": None}):
                values[path].add(value)
    keys = {path: values.pop(path) for name in list_stored_resources() if (path := f"{name}.id") in values}
    # An integer could equal the key of an unrelated row, so it counts only in the view that its name suggests.
    return sorted(
        path
        for path, each in values.items()
        if not UNSTORED_OBJECTS.search(path)
        and not any(
            not value.isdecimal() or key_path.removesuffix("s.id") in path.partition(".")[2]
            for key_path in keys
            for value in keys[key_path] & each
        )
    )


@pytest.mark.parametrize(
    "fixture",
    [pytest.param("demo_views", marks=pytest.mark.slow), pytest.param("real_views", marks=pytest.mark.shared)],
)
def test_every_reference_joins_with_a_key(request, fixture):
    assert list_references_that_never_join(request.getfixturevalue(fixture)) == []


@pytest.mark.slow
def test_demo_exercises_each_modelled_view(demo_views):
    def select_values(view, column):
        return {value for (value,) in demo_views.sql(f"SELECT {column} FROM {view}").fetchall()}

    event_types = {"opened", "commented", "approved", "review_requested", "pushed", "labelled", "closed", "merged"}
    assert select_values("timeline_events", "type") >= event_types
    assert select_values("cross_references", "type") >= {
        "closes",
        "mentions",
        "contains",
        "ran_for",
        "moved_to",
        "duplicates",
    }
    assert select_values("commit_authors", "match_method") >= {"public_address", "no_reply_address", "unique_name"}
    assert select_values("merge_request_reviews", "review_round_count") >= {0, 1, 2}
    assert select_values("contributors", "is_bot") == {True, False, None}
    assert select_values("deployment_metrics", "(status, is_failure)") == {
        ("success", False),
        ("success", True),
        ("failed", True),
    }


@pytest.mark.slow
def test_commit_authors_are_equal_under_pseudonyms(demo_views, tmp_path):
    root = crawl_demo(tmp_path, "--pseudonymize", "--with", "merge_request_commits")
    sql = """
        SELECT list((_area, commit_id, match_method) ORDER BY _area, commit_id) AS commits
        FROM commit_authors GROUP BY contributor_id ORDER BY commits
    """
    views = connect_to_views(root, ["commit_authors"], use_cache=False)[0]
    assert views.sql(sql).fetchall() == demo_views.sql(sql).fetchall()


@pytest.mark.shared
def test_timeline_events_classify_real_system_notes(real_mirror, real_views):
    bodies = [
        note["body"] for path in real_mirror.rglob("notes.jsonl") for note in read_records(path) if note["system"]
    ]
    types_by_word = {"mentioned": "mentioned", "approved": "approved", "assigned": "assigned"}
    expected = Counter(types_by_word[word] for body in bodies if (word := body.split()[0]) in types_by_word)
    expected["review_requested"] = sum(body.startswith("requested review") for body in bodies)
    expected["pushed"] = sum(" commit\n" in body or " commits\n" in body for body in bodies)
    actual = dict(real_views.sql("SELECT type, count(*) FROM timeline_events GROUP BY 1").fetchall())
    assert all(expected.values()) and {name: actual[name] for name in expected} == expected


@pytest.mark.shared
def test_merge_request_reviews_count_real_rounds_and_late_approvals(real_views):
    columns = "max(review_round_count), count(first_approval_at), max(first_approval_at - merged_at)"
    ((round_count, approved_count, latest_approval),) = real_views.sql(
        f"SELECT {columns} FROM merge_request_reviews"
    ).fetchall()
    assert (round_count, latest_approval.total_seconds()) == (3, 0) and approved_count >= 6
