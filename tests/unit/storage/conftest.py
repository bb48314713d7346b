"""A mirror with one project, which tests fill through the storage layer alone."""

import pytest

from copima.planning.access import AccessContext, FetchOptions
from copima.records import RecordBatch
from copima.storage.directories import AreaLocation, DirectoryPlan
from copima.storage.lines import decode_object, read_lines
from copima.storage.mirror import Mirror
from copima.storage.reindex import synchronize_index
from copima.storage.streams import StreamTracker
from copima.storage.views import CrawlInfo
from copima.storage.writer import Commit, compare_records
from copima.streams import SetServerCount, StreamKey, SyncMode

PROJECT_ID = "gid://gitlab/Project/1"
ISSUES = StreamKey(PROJECT_ID, "issues")
REPORTER = AccessContext("1", role=20)


class IssueStore:
    def __init__(self, root):
        self.root, self.mirror, self._crawl_number = root, None, 0
        self.reopen_mirror()
        DirectoryPlan(self.mirror, [AreaLocation(PROJECT_ID, None, "acme/app")], (), may_evict=True).apply()

    def reopen_mirror(self):
        if self.mirror:
            self.mirror.close()
        self.mirror = Mirror(self.root, "https://gitlab.example.com", "test")
        synchronize_index(self.mirror)

    def start_crawl(self, context=REPORTER, mode=SyncMode.FULL):
        self._crawl_number = self.mirror.index.crawl_number = self._crawl_number + 1
        self.tracker = StreamTracker(self.mirror, CrawlInfo(self._crawl_number, context, 1000, 0))
        self.open_stream(mode)

    def open_stream(self, mode=SyncMode.FULL):
        self.tracker.open_stream(ISSUES, mode, self.tracker.crawl.access, FetchOptions())
        self.tracker.save()

    def prepare_commit(self, issues, gaps=(), server_count=None):
        batch = RecordBatch(*ISSUES, [issue | {"_area": PROJECT_ID} for issue in issues])
        effects = [SetServerCount(ISSUES, "source", len(issues) if server_count is None else server_count)]
        return Commit(
            self.mirror, self.tracker.crawl, [compare_records(self.mirror, batch, self._crawl_number)], gaps, effects
        )

    def list_issues(self, issues, **options):
        """Commit one response, and close the stream."""
        commit = self.prepare_commit(issues, **options)
        commit.write_files()
        commit.finish()
        self.tracker.close_streams(["issues"])

    def crawl_issues(self, issues, context=REPORTER, mode=SyncMode.FULL, **options):
        self.start_crawl(context, mode)
        self.list_issues(issues, **options)

    def read_issues(self):
        records = map(decode_object, read_lines(self.mirror.get_file_path(ISSUES)))
        return [{name: value for name, value in record.items() if name != "_area"} for record in records]

    def read_history(self):
        entries = map(decode_object, read_lines(self.root / "acme/app/history.jsonl"))
        return [(entry["change"], entry["record"]["id"]) for entry in entries]


@pytest.fixture
def store(tmp_path):
    issue_store = IssueStore(tmp_path / "mirror")
    yield issue_store
    issue_store.mirror.close()
