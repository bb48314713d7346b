import os
import shutil
from itertools import count

import pytest

from copima.planning.access import AccessContext, FetchOptions
from copima.records import Gap, RecordBatch
from copima.storage import changes
from copima.storage.directories import AreaLocation, DirectoryPlan
from copima.storage.evidence import read_evidence
from copima.storage.feed import ChangeFeed
from copima.storage.lines import decode_object, read_lines
from copima.storage.rewrite import Rewrite, rewrite_mirror
from copima.storage.streams import StreamTracker
from copima.storage.verify import verify_files
from copima.storage.writer import commit_records
from copima.streams import StreamKey, SyncMode

PROJECT_ID = "gid://gitlab/Project/1"
ISSUES, BRANCHES = StreamKey(PROJECT_ID, "issues"), StreamKey(PROJECT_ID, "branches")


def redact_text(text):
    return text.replace("secret", "x")


REDACTION = Rewrite(
    lambda resource, record: {name: redact_text(value) for name, value in record.items()},
    lambda resource, key: redact_text(key),
    redact_text,
    lambda lines: b"secret" in lines,
)


class SimulatedKill(BaseException):
    pass


def list_branches(store, *names, gaps=()):
    """Open the stream in the current crawl, and commit the branches without closing it."""
    store.tracker.open_stream(BRANCHES, SyncMode.FULL, store.tracker.crawl.access, FetchOptions())
    store.tracker.save()
    batch = RecordBatch(*BRANCHES, [{"name": name, "_area": PROJECT_ID} for name in names])
    commit_records(store.mirror, store.tracker.crawl, [batch], gaps)


def read_branches(store):
    return sorted(decode_object(line)["name"] for line in read_lines(store.mirror.get_file_path(BRANCHES)))


def find_files_with_text(store, text):
    paths = (path for path in store.root.rglob("*") if path.is_file() and ".copima" not in path.parts)
    return [path.name for path in paths if text.encode() in path.read_bytes()]


def assert_mirror_is_consistent(store):
    assert verify_files(store.mirror) == {}
    assert not changes.repair_change_log(store.root, store.mirror.state.header, verify_checksums=True)
    feed = {(each.resource, each.key): each.record for each in ChangeFeed(store.root).iterate_changes() if each.record}
    for stream, key_field in ((ISSUES, "id"), (BRANCHES, "name")):
        records = {record[key_field]: record for record in store.mirror.iterate_records(stream)}
        assert {key: record for (resource, key), record in feed.items() if resource == stream.resource} == records
        assert {row.key for row in store.mirror.index.iterate_rows(stream)} == records.keys()
    assert not list(store.root.rglob("*@new"))


@pytest.fixture
def filled_store(store, monkeypatch):
    """A store with a history, several log segments, and an open listing of branches."""
    monkeypatch.setattr(changes, "MAX_SEGMENT_SIZE", 400)
    store.crawl_issues([{"id": "1", "title": "old secret"}, {"id": "2", "title": "other"}])
    store.crawl_issues([{"id": "1", "title": "new secret"}, {"id": "2", "title": "other"}])
    list_branches(store, "main", "secret/a", "secret/b", gaps=[Gap(*BRANCHES, "truncated", "a secret", "secret/b")])
    return store


def test_rewrite_removes_text_keys_and_hashes_from_every_file(filled_store):
    store, old_cursor = filled_store, ChangeFeed(filled_store.root).cursor
    old_hash = store.mirror.index.find_rows(BRANCHES, ["secret/a"])["secret/a"].hash
    assert find_files_with_text(store, str(old_hash))
    assert rewrite_mirror(store.mirror, REDACTION) == 3
    store.tracker.close_streams(["branches"])
    assert find_files_with_text(store, "secret") == find_files_with_text(store, str(old_hash)) == []
    assert read_branches(store) == ["main", "x/a", "x/b"]
    assert store.read_history() == [("updated", "1")]
    assert [gap.key for gap in store.mirror.state.get_stream(*BRANCHES).list_gaps()] == ["x/b"]
    assert_mirror_is_consistent(store)
    feed = ChangeFeed(store.root)
    assert not feed.accepts_cursor(old_cursor) and feed.accepts_cursor(feed.cursor)


def test_rewrite_without_key_change_continues_feed(filled_store):
    cursor = ChangeFeed(filled_store.root).cursor
    rewrite_mirror(filled_store.mirror, REDACTION, [ISSUES])
    assert [change.record["title"] for change in ChangeFeed(filled_store.root).iterate_changes(cursor)] == ["new x"]
    assert read_branches(filled_store) == ["main", "secret/a", "secret/b"]


def test_rewrite_without_change_writes_no_file(filled_store):
    rewrite_mirror(filled_store.mirror, REDACTION)
    stats = {path: path.stat().st_mtime_ns for path in filled_store.root.rglob("*") if ".copima" not in path.parts}
    assert rewrite_mirror(filled_store.mirror, REDACTION) == 0
    assert {path: path.stat().st_mtime_ns for path in stats} == stats


def test_rewrite_adds_no_history_when_record_was_refetched_under_new_key(store):
    store.start_crawl()
    list_branches(store, "secret/a")
    store.tracker.close_streams(["branches"])
    store.start_crawl()
    list_branches(store, "x/a")
    rewrite_mirror(store.mirror, REDACTION)
    store.tracker.close_streams(["branches"])
    assert (read_branches(store), store.read_history()) == (["x/a"], [])
    assert_mirror_is_consistent(store)


def test_rewrite_deletes_record_and_its_history(filled_store):
    store, cursor = filled_store, ChangeFeed(filled_store.root).cursor
    rewrite_mirror(store.mirror, Rewrite(lambda resource, record: None if record.get("id") == "1" else record))
    assert (store.read_issues(), store.read_history()) == ([{"id": "2", "title": "other"}], [])
    assert [(change.key, change.record) for change in ChangeFeed(store.root).iterate_changes(cursor)] == [("1", None)]
    assert_mirror_is_consistent(store)


def test_rewrite_includes_removed_area_which_returns_intact(filled_store):
    store = filled_store
    DirectoryPlan(store.mirror, [], [PROJECT_ID], may_evict=True).apply()
    rewrite_mirror(store.mirror, REDACTION)
    assert find_files_with_text(store, "secret") == []
    store.reopen_mirror()
    DirectoryPlan(store.mirror, [AreaLocation(PROJECT_ID, None, "acme/app")], (), may_evict=True).apply()
    assert not store.mirror.state.get_stream(*ISSUES).gaps
    assert_mirror_is_consistent(store)


def test_rewrite_keeps_evidence_of_renamed_key_when_index_is_lost(store):
    for account, names in (("1", ["main", "secret/a"]), ("2", ["main"])):
        store.start_crawl(AccessContext(account))
        list_branches(store, *names)
        store.tracker.close_streams(["branches"])
    rewrite_mirror(store.mirror, REDACTION)
    assert [view.never_returned for view in read_evidence(store.root, BRANCHES).views.values()] == [["x/a"]]
    shutil.rmtree(store.root / ".copima")
    store.reopen_mirror()
    assert {row.key: row.returned_by for row in store.mirror.index.iterate_rows(BRANCHES)} == {"main": 3, "x/a": 1}


def test_rewrite_is_atomic_and_resumable_when_killed_at_any_fsync(filled_store, tmp_path, monkeypatch):
    store, crawl = filled_store, filled_store.tracker.crawl
    store.mirror.close()
    shutil.copytree(store.root, tmp_path / "backup")
    for fsync_count in count():
        remaining_calls = iter(range(fsync_count, -1, -1))

        def fsync_or_kill(descriptor, remaining_calls=remaining_calls):
            if not next(remaining_calls, 0):
                raise SimulatedKill

        shutil.rmtree(store.root)
        shutil.copytree(tmp_path / "backup", store.root)
        store.mirror = None
        store.reopen_mirror()
        store.mirror.index.crawl_number = crawl.number
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync_or_kill)
            try:
                rewrite_mirror(store.mirror, REDACTION)
                break
            except SimulatedKill:
                pass
        store.reopen_mirror()
        store.mirror.index.crawl_number = crawl.number
        assert verify_files(store.mirror) == {}
        assert len({"issues.jsonl", "branches.jsonl", "history.jsonl"} - {*find_files_with_text(store, "secret")}) in (
            0,
            3,
        )
        rewrite_mirror(store.mirror, REDACTION)
        StreamTracker(store.mirror, crawl).close_streams(["branches"])
        assert (read_branches(store), find_files_with_text(store, "secret")) == (["main", "x/a", "x/b"], [])
        assert_mirror_is_consistent(store)
        store.mirror.close()
    assert fsync_count > 10
