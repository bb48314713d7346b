"""The tasks that fetch a declared GraphQL list."""

from itertools import batched
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from copima.core.tasks import TASK_COST, SchedulingInfo, Task
from copima.gitlab.graphql.complexity import format_literal
from copima.gitlab.http import MAX_PAGE_SIZE
from copima.gitlab.resources import GRAPHQL_SOURCES, GraphQLSource
from copima.records import INSTANCE, Record
from copima.streams import StreamKey

# Counts have the highest priority, because they identify the longest lists.
PROBE_PRIORITY = 10_000_000
PAGE_SIZE_CLASSES = (5, 12, 25, 50, MAX_PAGE_SIZE)


class ListReference(Struct, frozen=True, omit_defaults=True):
    """One list: a source, for one area, with arguments."""

    source_name: str
    area_id: str = INSTANCE
    # A group's full path, because servers before 18 find groups by path only.
    group_path: str = ""
    # GraphQL literals that override the declared arguments.
    args: dict[str, str] = field(default_factory=dict)
    # The nested resources to select in its rows.
    children: tuple[str, ...] = ()
    # For a nested list: the id of the row that contains it, and the value by which that row is selected.
    parent_id: str = ""
    locator_value: str = ""

    @property
    def source(self) -> GraphQLSource:
        return GRAPHQL_SOURCES[self.source_name]


class PagePosition(Struct, frozen=True, omit_defaults=True, gc=False):
    cursor: str | None = None
    is_backward: bool = False
    # The number of rows from this position on, according to the server's count, if it returned one.
    remaining_row_count: int | None = None
    page_count: int = 0
    fetched_row_count: int = 0
    # An earlier cursor, renewed at every power of two. A repetition of it indicates a cycle (Brent's algorithm).
    cycle_check_cursor: str | None = None
    # The list has an unstable order, and is being read for the second time.
    is_refetch: bool = False

    def advance_to(self, cursor: str, row_count: int, page_size: int) -> PagePosition:
        page_count, remaining = self.page_count + 1, self.remaining_row_count
        return replace(
            self,
            cursor=cursor,
            remaining_row_count=None if remaining is None or remaining <= page_size else remaining - page_size,
            page_count=page_count,
            fetched_row_count=self.fetched_row_count + row_count,
            cycle_check_cursor=cursor if page_count.bit_count() == 1 else self.cycle_check_cursor,
        )

    def can_advance_to(self, cursor: str | None) -> bool:
        return cursor not in (None, self.cursor, self.cycle_check_cursor)


class GraphQLTask(Task, frozen=True):
    """A task that is sent in one query together with others."""

    transport = "graphql"
    target: ListReference

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.target.area_id, self.target.source.resource.name)

    @property
    def parent_id(self) -> str:
        return self.target.parent_id

    @property
    def batch_key(self) -> str:
        """The key of the task's selection. A query applies one selection to many areas."""
        target = self.target
        key = f"{type(self).__name__} {target.source_name} {target.args or ''} {target.children or ''}"
        return f"{key} {target.area_id} {target.locator_value}" if target.locator_value else key

    @property
    def remaining_row_count(self) -> int | None:
        return None


class PlanPages(GraphQLTask, frozen=True):
    """Count a list's rows, and then fetch them in pages of a matching size."""

    is_probe = True


class CountRows(GraphQLTask, frozen=True):
    """Count a list's rows without fetching them."""


class PageTask(GraphQLTask, frozen=True):
    position: PagePosition = PagePosition()
    max_page_size: int = MAX_PAGE_SIZE
    # After a timeout, the nested resources are fetched by tasks of their own.
    skips_nested: bool = False

    @property
    def batch_key(self) -> str:
        position, remaining = self.position, self.remaining_row_count
        size_class = (
            None if remaining is None else next(n for n in PAGE_SIZE_CLASSES if n >= min(remaining, MAX_PAGE_SIZE))
        )
        key = f"{super().batch_key} {size_class} {self.max_page_size} {self.skips_nested} {position.is_backward}"
        return f"{key} {self.target.area_id} {position.cursor}" if position.cursor else key

    @property
    def remaining_row_count(self) -> int | None:
        return self.position.remaining_row_count

    @property
    def cost(self) -> int:
        return TASK_COST + min(self.remaining_row_count or 0, MAX_PAGE_SIZE)

    @property
    def remaining_cost(self) -> int:
        return TASK_COST + (self.remaining_row_count or 0)

    def create_page_task(self, position: PagePosition, max_page_size: int, priority: int | None = None) -> PageTask:
        """Return the task that continues this one's list at `position`."""
        return FetchPage(self.target, position, max_page_size, scheduling=self.inherit_scheduling(priority))


class FetchPage(PageTask, frozen=True):
    """Fetch one page of a list, with the records that are nested in its rows."""


class FetchInlineList(PageTask, frozen=True):
    """Fetch one page of a list that belongs inside `record`, which is stored once its lists are complete."""

    record: Record = field(default_factory=dict)
    # The first of these fields is being fetched.
    pending_fields: tuple[str, ...] = ()

    @property
    def batch_key(self) -> str:
        return f"{super().batch_key} {self.pending_fields[0]}"


class RecoveryTask(PageTask, frozen=True):
    """A step in recovering a page with failing rows. Every step requests exactly `max_page_size` rows."""

    @property
    def batch_key(self) -> str:
        return f"{super().batch_key} {self.target.area_id}"

    def create_step[T: RecoveryTask](self, step_type: type[T], **fields: Any) -> T:
        """Return a task of `step_type` for the same page, in the same retry group."""
        scheduling = replace(self.scheduling, attempt_count=0)
        return step_type(
            self.target, self.position, self.max_page_size, self.skips_nested, scheduling=scheduling, **fields
        )


class FetchPageKeys(RecoveryTask, frozen=True):
    """Fetch only the keys of the page's rows, and the cursor after them."""

    # The keys of the rows that are already stored, and the fields that errors have reported.
    stored_keys: tuple[str, ...] = ()
    suspect_fields: tuple[str, ...] = ()
    # The page was enlarged because all of its rows were hidden.
    is_widened: bool = False
    # The list has responded when this row was skipped, so the fault is the row's.
    is_list_responsive: bool = False


class SkipRow(RecoveryTask, frozen=True):
    """Fetch only the cursor after a row whose key cannot be fetched."""

    error_detail: str = ""
    # The row's attempts are exhausted.
    is_final: bool = False


class FetchPageFields(RecoveryTask, frozen=True):
    """Fetch the first of `pending_field_sets` for the rows in `records`, which are incomplete and indexed by key."""

    records: dict[str, Record] = field(default_factory=dict)
    pending_field_sets: tuple[tuple[str, ...], ...] = ()


def create_lookup_tasks(source_name: str, ids: list[str]) -> list[FetchPage]:
    """Return the tasks that fetch the rows with these global ids."""
    return [
        FetchPage(
            ListReference(source_name, args={"ids": format_literal(batch)}),
            PagePosition(remaining_row_count=len(batch)),
        )
        for batch in batched(ids, MAX_PAGE_SIZE, strict=False)
    ]


PROBE_SCHEDULING = SchedulingInfo(PROBE_PRIORITY)
