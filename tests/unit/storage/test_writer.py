import os
import shutil

import pytest

from copima.planning.access import AccessContext
from copima.records import Gap
from copima.storage.changes import read_changes
from copima.storage.paths import JOURNAL_FILE
from copima.storage.verify import verify_files
from copima.storage.writer import merge_partial_record

A, B = {"id": "a", "title": "First"}, {"id": "b", "title": "Second"}


def list_logged_keys(store):
    changes = read_changes(store.root, store.mirror.state.header)
    return [key for change_set in changes for key, _ in change_set.upserts]


def test_unchanged_record_is_neither_written_nor_logged_again(store):
    store.crawl_issues([A, B])
    store.crawl_issues([A, B])
    assert (store.read_issues(), list_logged_keys(store), store.read_history()) == ([A, B], ["a", "b"], [])


def test_changed_record_replaces_its_line_and_moves_the_old_version_to_the_history(store):
    store.crawl_issues([A, B])
    store.crawl_issues([edited := A | {"title": "Edited"}, B])
    assert (store.read_issues(), store.read_history()) == ([B, edited], [("updated", "a")])
    assert not verify_files(store.mirror)


def test_field_with_a_gap_keeps_its_stored_value(store):
    store.crawl_issues([A])
    store.crawl_issues([{"id": "a"}], gaps=[Gap("gid://gitlab/Project/1", "issues", "failed", "title: error", "a")])
    assert store.read_issues() == [A]


def test_other_account_adds_values_and_removes_none(store):
    store.crawl_issues([A | {"weight": None}])
    store.crawl_issues([A | {"title": None, "weight": 3}], AccessContext("2", role=10))
    assert store.read_issues() == [A | {"weight": 3}]


@pytest.mark.parametrize(
    ("stored", "returned", "is_same_version", "expected"),
    [
        ("x", None, True, "x"),
        ("x", None, False, None),
        ({"id": 1}, None, False, {"id": 1}),
        ([1, 2], [1], True, [1, 2]),
    ],
)
def test_merge_partial_record_distinguishes_hidden_from_cleared_values(stored, returned, is_same_version, expected):
    assert merge_partial_record(stored, returned, is_same_version) == expected


@pytest.mark.parametrize(("cut_size", "expected"), [(0, [A, B]), (5, [A])])
@pytest.mark.parametrize("loses_index", [False, True])
def test_recovery_completes_a_whole_append_and_undoes_a_torn_one(store, cut_size, expected, loses_index):
    store.crawl_issues([A])
    store.start_crawl()
    store.prepare_commit([B]).write_files()
    for path, size in ((store.root / JOURNAL_FILE, len("done\n")), (store.root / "acme/app/issues.jsonl", cut_size)):
        os.truncate(path, path.stat().st_size - size)
    if loses_index:
        shutil.rmtree(store.root / ".copima")
    store.reopen_mirror()
    assert (store.read_issues(), list_logged_keys(store)) == (expected, [issue["id"] for issue in expected])
    assert not verify_files(store.mirror)
