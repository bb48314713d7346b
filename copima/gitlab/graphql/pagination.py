"""Schedules the task after a count or a page: the next page, backward pagination, or time windows of the list."""

from datetime import UTC, datetime
from itertools import pairwise
from math import ceil

from msgspec.structs import replace

from copima.core.tasks import ResponseBatch, SchedulingInfo
from copima.gitlab.capabilities import ServerCapabilities
from copima.gitlab.graphql.complexity import format_literal
from copima.gitlab.graphql.tasks import (
    PROBE_PRIORITY,
    FetchPage,
    FetchPageKeys,
    GraphQLTask,
    PagePosition,
    PageTask,
    PlanPages,
)
from copima.gitlab.http import MAX_EMPTY_PAGES, MAX_PAGE_SIZE
from copima.records import Record
from copima.utils.text import format_timestamp

# A list's pages are fetched one after another, so a long list is split into time windows of about this duration.
WINDOW_SECONDS = 10
MIN_WINDOW_ROW_COUNT, MAX_WINDOW_ROW_COUNT, MAX_WINDOW_COUNT = 200, 900, 8
# A list is split only if it fills this many windows.
MIN_SPLIT_RATIO = 5 / 3
# This only positions the boundaries. The first window has no lower bound.
EARLIEST_TIME = datetime(2011, 1, 1, tzinfo=UTC).timestamp()


class Paginator:
    def __init__(self, capabilities: ServerCapabilities, crawl_start: float) -> None:
        """`crawl_start` is a time on the server's clock that is certainly before the crawl began."""
        self._capabilities, self._crawl_start = capabilities, crawl_start

    def plan_pages(self, task: PlanPages, row_count: int, batch: ResponseBatch, seconds_per_record: float = 0) -> None:
        window_size = min(
            MAX_WINDOW_ROW_COUNT, max(MIN_WINDOW_ROW_COUNT, WINDOW_SECONDS / (seconds_per_record or 1e-9))
        )
        window_count = min(MAX_WINDOW_COUNT, ceil(row_count / window_size))
        is_long = row_count > MIN_SPLIT_RATIO * window_size
        if row_count and not (is_long and self._split_by_time(task, window_count, batch)):
            position = PagePosition(remaining_row_count=row_count)
            batch.next_tasks.append(FetchPage(task.target, position, scheduling=task.inherit_scheduling(row_count)))

    def schedule_next_page(self, task: PageTask, page_size: int, connection: Record, batch: ResponseBatch) -> None:
        position, info = task.position, connection["pageInfo"]
        has_more = info["hasPreviousPage" if position.is_backward else "hasNextPage"]
        cursor = info["startCursor" if position.is_backward else "endCursor"]
        if not has_more:
            if position.cursor and not position.is_refetch and self._has_unstable_order(task):
                batch.next_tasks.append(task.create_page_task(PagePosition(is_refetch=True), MAX_PAGE_SIZE))
        elif cursor is None and page_size < MAX_PAGE_SIZE and not (isinstance(task, FetchPageKeys) and task.is_widened):
            # Every row of the page is hidden, so there is no cursor. Keys alone are inexpensive enough for a full page.
            batch.next_tasks.append(
                FetchPageKeys(task.target, position, is_widened=True, scheduling=task.inherit_scheduling())
            )
        elif not position.can_advance_to(cursor) or position.page_count > position.fetched_row_count + MAX_EMPTY_PAGES:
            self._bypass_obstacle(task, connection.get("count"), 0 if cursor else page_size, batch)
        else:
            position = position.advance_to(cursor, len(connection.get("nodes") or ()), page_size)
            max_page_size = min(MAX_PAGE_SIZE, 3 * task.max_page_size)
            batch.next_tasks.append(task.create_page_task(position, max_page_size, position.remaining_row_count))

    def _has_unstable_order(self, task: PageTask) -> bool:
        connection = task.target.source.connection
        return connection.has_unstable_order and "sort" not in self._capabilities.filter_arguments(
            connection.field, connection.args
        )

    def _bypass_obstacle(
        self, task: PageTask, total_count: int | None, hidden_count: int, batch: ResponseBatch
    ) -> None:
        """Paginate backward or by time. `hidden_count` is the hidden page's size, or 0 for a cursor cycle."""
        covered_count = task.position.fetched_row_count + hidden_count
        if not task.position.is_backward:
            position = PagePosition(
                is_backward=True, fetched_row_count=covered_count, is_refetch=task.position.is_refetch
            )
            batch.next_tasks.append(FetchPage(task.target, position, scheduling=task.inherit_scheduling()))
        elif hidden_count and total_count is not None and total_count <= covered_count:
            return  # the rows that were not fetched are all in the two hidden pages
        elif not (hidden_count and self._split_by_time(task, 2, batch)):
            obstacle = "more than 100 consecutive hidden rows" if hidden_count else "a cursor that leads back"
            batch.add_gap(task, "failed", f"the middle of the list is unreachable because of {obstacle}")

    def _split_by_time(self, task: GraphQLTask, window_count: int, batch: ResponseBatch) -> bool:
        """Split the list into `window_count` time windows. The bounds are inclusive, so no row is missed."""
        target, connection = task.target, task.target.source.connection
        after, before = f"{connection.window_filter}After", f"{connection.window_filter}Before"
        if not connection.window_filter or not all(
            self._capabilities.has_argument(connection.field, n) for n in (after, before)
        ):
            return False
        start, end = (
            datetime.fromisoformat(target.args[name].strip('"')).timestamp() if name in target.args else default
            for name, default in ((after, EARLIEST_TIME), (before, self._crawl_start))
        )
        if end - start < window_count:
            return False
        times = [start + (end - start) * n / window_count for n in range(1, window_count)]
        # A row that is updated during the crawl leaves its window, so the newest window is fetched after all others.
        has_final_window = connection.window_filter == "updated" and before not in target.args
        boundaries = [format_literal(format_timestamp(time)) for time in (*times, *([end] if has_final_window else ()))]
        barrier = task.scheduling.barrier or f"{target.area_id} {target.source_name}"
        for lower, upper in pairwise([target.args.get(after), *boundaries, target.args.get(before)]):
            bounds = {name: bound for name, bound in ((after, lower), (before, upper)) if bound}
            scheduling = SchedulingInfo(PROBE_PRIORITY, barrier, waits_for_barrier=has_final_window and upper is None)
            batch.next_tasks.append(PlanPages(replace(target, args=target.args | bounds), scheduling=scheduling))
        return True
