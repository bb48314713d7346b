import os
import shutil

import pytest

from copima.exceptions import CopimaError, UsageError
from copima.storage import changes
from copima.storage.feed import START, ChangeFeed, FeedCursor
from copima.storage.paths import CHANGE_LOG_DIRECTORY, JOURNAL_FILE, SNAPSHOT_FILE, STATE_DIRECTORY
from copima.storage.runs import ChangeCounts
from copima.streams import StreamKey

A, B, C = ({"id": name, "title": "First"} for name in "abc")
EDITED_A = A | {"title": "Edited"}
ISSUES_FILE = "acme/app/issues.jsonl"


def summarize_changes(iterator):
    return [(change.key, change.record and change.record["title"]) for change in iterator]


def read_feed(store, after=START):
    return summarize_changes(ChangeFeed(store.root).iterate_changes(after))


def test_feed_returns_only_last_change_of_each_record(store):
    store.crawl_issues([A, B, C])
    cursor = ChangeFeed(store.root).cursor
    store.crawl_issues([EDITED_A, C])
    assert read_feed(store) == [("c", "First"), ("a", "Edited"), ("b", None)]
    assert read_feed(store, cursor) == [("a", "Edited"), ("b", None)]
    assert read_feed(store, FeedCursor(2)) == read_feed(store)
    assert read_feed(store, ChangeFeed(store.root).cursor) == []
    assert ChangeFeed(store.root).list_changed_streams(cursor) == {StreamKey("gid://gitlab/Project/1", "issues")}


def test_feed_resumes_at_any_sequence_number_of_long_log(store, monkeypatch):
    monkeypatch.setattr(changes, "MAX_SEGMENT_SIZE", 200_000)
    issues = [{"id": f"{number:0500}", "title": ""} for number in range(900)]
    store.start_crawl()
    for start in range(0, len(issues), 60):
        commit = store.prepare_commit(issues[start : start + 60])
        commit.write_files()
        commit.finish()
    feed = ChangeFeed(store.root)
    assert len(feed.mirror.state.header.log_segments) == 3
    for after in (*range(0, 900, 60), *range(59, 900, 60), *range(1, 900, 60), 900):
        assert [change.sequence for change in feed.iterate_changes(FeedCursor(after))] == list(range(after + 1, 901))


def test_feed_omits_version_that_running_crawl_has_replaced(store):
    store.crawl_issues([A, B, C])
    feed = ChangeFeed(store.root)
    store.crawl_issues([EDITED_A, C])
    assert summarize_changes(feed.iterate_changes()) == [("c", "First")]
    assert read_feed(store, feed.cursor) == [("a", "Edited"), ("b", None)]


def test_feed_finds_lines_again_when_file_is_compacted_between_two_changes(store):
    store.crawl_issues([A])
    store.crawl_issues([A, B])
    store.crawl_issues([A, B, C])
    iterator = ChangeFeed(store.root).iterate_changes()
    assert next(iterator).key == "a"
    store.crawl_issues([B, C])
    assert summarize_changes(iterator) == [("b", "First"), ("c", "First")]


@pytest.mark.parametrize(("cut_size", "expected_keys"), [(0, ["a", "b"]), (5, ["a"])])
def test_feed_includes_unfinished_transaction_only_if_recovery_keeps_it(store, cut_size, expected_keys):
    store.crawl_issues([A])
    store.start_crawl()
    store.prepare_commit([B]).write_files()
    for path, size in ((store.root / JOURNAL_FILE, len("done\n")), (store.root / ISSUES_FILE, cut_size)):
        os.truncate(path, path.stat().st_size - size)
    assert [key for key, _ in read_feed(store)] == expected_keys


def test_feed_reads_file_that_was_reformatted(store):
    store.crawl_issues([A, B])
    expected = list(ChangeFeed(store.root).iterate_changes())
    path = store.root / ISSUES_FILE
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").replace(b'":', b'": '))
    assert list(ChangeFeed(store.root).iterate_changes()) == expected
    store.reopen_mirror()
    assert list(ChangeFeed(store.root).iterate_changes()) == expected


def test_feed_fails_on_edited_file_until_next_run_logs_the_edit(store):
    store.crawl_issues([A, B])
    path = store.root / ISSUES_FILE
    path.write_bytes(path.read_bytes().replace(b"First", b"Other", 1))
    with pytest.raises(CopimaError, match="another program"):
        read_feed(store)
    store.reopen_mirror()
    assert read_feed(store) == [("b", "First"), ("a", "Other")]


@pytest.mark.parametrize("lost_name", [CHANGE_LOG_DIRECTORY, STATE_DIRECTORY])
def test_feed_refuses_old_cursor_and_restarts_when_log_was_lost(store, lost_name):
    store.crawl_issues([A, B, C])
    store.crawl_issues([A, C])
    shutil.rmtree(store.root / lost_name)
    store.reopen_mirror()
    assert read_feed(store) == [("a", "First"), ("c", "First")]
    with pytest.raises(UsageError, match="was lost"):
        read_feed(store, FeedCursor(2))


def test_feed_keeps_cursors_when_only_snapshot_was_lost(store):
    store.crawl_issues([A, B])
    cursor = ChangeFeed(store.root).cursor
    store.crawl_issues([A])
    (store.root / SNAPSHOT_FILE).unlink()
    assert [(change.sequence, change.key) for change in ChangeFeed(store.root).iterate_changes()] == [(0, "a")]
    store.reopen_mirror()
    assert read_feed(store, cursor) == [("b", None)]


def test_feed_fails_on_damaged_log(store):
    store.crawl_issues([A])
    store.crawl_issues([A, B])
    (path,) = (store.root / CHANGE_LOG_DIRECTORY).iterdir()
    path.write_bytes(b"#" + path.read_bytes()[1:])
    with pytest.raises(CopimaError, match="damaged"):
        read_feed(store)


def test_feed_refuses_cursor_of_replaced_mirror(store, tmp_path):
    store.crawl_issues([A])
    backup = shutil.copytree(store.root, tmp_path / "backup")
    store.crawl_issues([A, B])
    cursor = ChangeFeed(store.root).cursor
    shutil.rmtree(store.root)
    backup.rename(store.root)
    assert not ChangeFeed(store.root).accepts_cursor(cursor)
    store.reopen_mirror()
    store.crawl_issues([A, C])
    feed = ChangeFeed(store.root)
    assert feed.cursor.sequence == cursor.sequence and not feed.accepts_cursor(cursor)


def test_run_counts_added_updated_and_deleted_records(store):
    store.crawl_issues([A, B])
    store.reopen_mirror()
    store.crawl_issues([EDITED_A, C])
    assert store.mirror.run.changes == {"issues": ChangeCounts(added=1, updated=1, deleted=1)}
