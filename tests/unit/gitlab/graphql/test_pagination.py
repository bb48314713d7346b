from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st
from unit.gitlab.graphql.driver import create_services, run_tasks

from copima.core.tasks import ResponseBatch
from copima.demo import FakeGitLab
from copima.gitlab.graphql.tasks import FetchPage, ListReference, PagePosition, PlanPages

ISSUES = ListReference("issues:Project.issues", "gid://gitlab/Project/1")
NOW = 1_800_000_000


def schedule_after(task, end_cursor, has_more=True):
    page_info = {
        "hasNextPage": has_more,
        "hasPreviousPage": has_more,
        "endCursor": end_cursor,
        "startCursor": end_cursor,
    }
    batch = ResponseBatch()
    create_services().paginator.schedule_next_page(task, 100, {"pageInfo": page_info, "nodes": [{}] * 100}, batch)
    return batch


def test_next_page_continues_at_the_cursor_with_fewer_remaining_rows():
    (task,) = schedule_after(FetchPage(ISSUES, PagePosition(remaining_row_count=250)), "a").next_tasks
    assert (task.position.cursor, task.position.remaining_row_count) == ("a", 150)


def test_last_page_has_no_follow_up():
    assert schedule_after(FetchPage(ISSUES), "a", has_more=False) == ResponseBatch()


@given(prefix_length=st.integers(0, 20), cycle_length=st.integers(1, 20))
@settings(derandomize=True, max_examples=30)
def test_cursor_cycle_ends_in_a_gap(prefix_length, cycle_length):
    task = FetchPage(ISSUES)
    for page_index in range(400):
        position = page_index if page_index < prefix_length else prefix_length + page_index % cycle_length
        batch = schedule_after(task, str(position))
        if not batch.next_tasks:
            break
        (task,) = batch.next_tasks
    assert [gap.reason for gap in batch.gaps] == ["failed"]


def test_long_list_is_split_into_time_windows_that_cover_all_times():
    batch = ResponseBatch()
    create_services(crawl_start=NOW).paginator.plan_pages(PlanPages(ISSUES), 5000, batch)
    windows = [
        (task.target.args.get("createdAfter"), task.target.args.get("createdBefore")) for task in batch.next_tasks
    ]
    assert len(windows) > 2
    assert (windows[0][0], windows[-1][1]) == (None, None)
    assert all(earlier[1] == later[0] for earlier, later in pairwise(windows))


@given(
    row_count=st.integers(0, 40), page_size=st.integers(3, 12), hidden_indexes=st.sets(st.integers(0, 39), max_size=2)
)
@settings(derandomize=True, max_examples=25, deadline=None)
def test_each_visible_row_is_fetched_once_for_any_page_size(row_count, page_size, hidden_indexes):
    gitlab = FakeGitLab(max_page_size=page_size)
    project = gitlab.world.ensure_project("acme/app")
    issues = [gitlab.world.add_row("issues", project) for _ in range(row_count)]
    gitlab.world.redact_rows(*(issue for index, issue in enumerate(issues) if index in hidden_indexes))
    records, gaps = run_tasks(gitlab, [PlanPages(ISSUES)])
    assert sorted(record["id"] for record in records.get("issues", [])) == sorted(i.id for i in issues if not i.hidden)
    assert not gaps
