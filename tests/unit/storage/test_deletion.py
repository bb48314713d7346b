import shutil

import pytest

from copima.planning.access import AccessContext
from copima.records import ANONYMOUS, Gap
from copima.storage.coverage import get_coverage
from copima.streams import SyncMode

PROJECT_ID = "gid://gitlab/Project/1"
A, B, C = ({"id": key} for key in "abc")
OTHER_CONTEXTS = [
    AccessContext("2", role=50),
    AccessContext("1", role=10),
    AccessContext("1", role=20, token_grant="7"),
    AccessContext("1", role=20, is_admin=True),
    AccessContext(ANONYMOUS),
]


def get_status(store):
    return get_coverage(store.mirror.state, PROJECT_ID, "issues").status


def test_full_listing_by_the_same_context_deletes_a_missing_record(store):
    store.crawl_issues([A, B])
    store.crawl_issues([A])
    assert (store.read_issues(), store.read_history(), get_status(store)) == ([A], [("gone", "b")], "complete")


@pytest.mark.parametrize("context", OTHER_CONTEXTS)
def test_other_context_reports_a_record_that_it_never_returned_as_unverified(store, context):
    store.crawl_issues([A, B])
    store.crawl_issues([A], context)
    assert (store.read_issues(), get_status(store)) == ([A, B], "unverified")


@pytest.mark.parametrize("loses_index", [False, True])
def test_other_context_deletes_only_what_it_has_returned(store, loses_index):
    store.crawl_issues([A, B, C])
    store.crawl_issues([A, B], OTHER_CONTEXTS[0])
    if loses_index:
        shutil.rmtree(store.root / ".copima")
    store.reopen_mirror()
    store.crawl_issues([A], OTHER_CONTEXTS[0])
    assert store.read_issues() == [A, C]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": SyncMode.INCREMENTAL},
        {"mode": SyncMode.FILTERED},
        {"server_count": 2},
        {"gaps": [Gap(PROJECT_ID, "issues", "failed", "HTTP 500")]},
        {"gaps": [Gap(PROJECT_ID, "issues", "denied", "HTTP 403")]},
        {"gaps": [Gap(PROJECT_ID, "issues", "failed", "title: error", "b")]},
    ],
)
def test_listing_that_may_be_incomplete_deletes_nothing(store, options):
    store.crawl_issues([A, B])
    store.crawl_issues([A], **options)
    assert store.read_issues() == [A, B]


def test_empty_listing_deletes_only_when_it_is_repeated(store):
    store.crawl_issues([A])
    store.crawl_issues([])
    assert store.read_issues() == [A]
    assert store.tracker.list_stale_streams() == {(PROJECT_ID, "issues")}
    store.open_stream()
    store.list_issues([])
    assert (store.read_issues(), store.tracker.list_stale_streams()) == ([], set())


def test_coverage_keeps_the_last_full_refresh_apart_from_the_last_attempt(store):
    assert get_status(store) == "never_fetched"
    store.crawl_issues([A])
    store.crawl_issues([], gaps=[Gap(PROJECT_ID, "issues", "denied", "HTTP 403")])
    coverage = get_coverage(store.mirror.state, PROJECT_ID, "issues")
    assert (coverage.status, coverage.last_full_refresh) == ("denied", 1000)
    store.crawl_issues([A])
    assert get_status(store) == "complete"
