"""The handlers for counting and paginating a declared list."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from copima.core.tasks import ResponseBatch
from copima.gitlab.graphql.batch_size import AdaptiveBatchSize
from copima.gitlab.graphql.batching import GraphQLHandler
from copima.gitlab.graphql.builder import WORK_ITEM_ALIAS_SUFFIX, Nesting, QueryBuilder, get_anchor
from copima.gitlab.graphql.complexity import Fragment
from copima.gitlab.graphql.field_failures import FieldFailureTracker
from copima.gitlab.graphql.pagination import Paginator
from copima.gitlab.graphql.parser import RowParser, index_work_items, report_redacted_list
from copima.gitlab.graphql.response import GraphQLError, ResponseNode, TaskError, TaskResponse
from copima.gitlab.graphql.tasks import (
    CountRows,
    FetchPage,
    FetchPageKeys,
    GraphQLTask,
    ListReference,
    PageTask,
    PlanPages,
)
from copima.gitlab.http import MAX_PAGE_SIZE
from copima.gitlab.resources import GRAPHQL_SOURCES
from copima.gitlab.resources.types import Nested
from copima.records import INSTANCE, Gap, GapCode, get_numeric_id
from copima.streams import SetServerCount

# The first page's size after a count has failed.
CAUTIOUS_PAGE_SIZE = 12
type EmptyListCallback = Callable[[PlanPages | FetchPage, ResponseBatch], None]


@dataclass
class ListServices:
    """The services that the handlers of declared lists share."""

    builder: QueryBuilder
    paginator: Paginator
    batch_size: AdaptiveBatchSize
    # Called for a list that is empty although it may have rows which the account cannot read.
    on_empty_list: EmptyListCallback = lambda task, batch: None
    field_failures: FieldFailureTracker = field(default_factory=FieldFailureTracker)


class ListHandler[T: GraphQLTask](GraphQLHandler[T]):
    def __init__(self, services: ListServices) -> None:
        self._services, self._builder = services, services.builder

    def is_supported(self, task: T) -> bool:
        return self._builder.has_list(task.target)

    def get_anchor(self, task: T) -> str:
        return get_anchor(task.target, task.target.source.locator)

    def handle_unsupported(self, task: T, batch: ResponseBatch) -> None:
        source, resource = task.target.source, task.target.source.resource
        connection = source.connection
        replacements = (
            s
            for s in GRAPHQL_SOURCES.values()
            if s.resource is resource and s.connection.replaces_field == connection.field
        )
        if task.parent_id:
            batch.add_gap(task, "failed", "this GitLab cannot select the rest of the list")
        elif not connection.replaces_field and self._builder.capabilities.has_field(connection.owner, connection.field):
            argument = f"{connection.owner}.{connection.field}({connection.variant})"
            detail = "this GitLab's version or edition lacks the argument"
            batch.gaps.append(Gap(INSTANCE, resource.name, "unsupported", detail, argument))
        elif replacement := next(replacements, None):
            batch.next_tasks.append(self._replace_list(task, replace(task.target, source_name=replacement.name)))
        else:
            detail = f"this GitLab has no {connection.owner}.{connection.replaces_field or connection.field}"
            batch.gaps.append(Gap(INSTANCE, resource.name, "unsupported", detail, code=GapCode.LIST_NOT_SUPPORTED))

    def _estimate_rows_per_record(self, task: T) -> float:
        """Return the estimated number of rows per record of the list, including its nested rows."""
        nested = [field for field in self._builder.get_fields(task.target).values() if isinstance(field, Nested)]
        default = 1 + sum(4 if each.resource else 1 for each in nested)
        return self._services.batch_size.get_rows_per_record(task.target.source_name, default)

    def _replace_list(self, task: T, target: ListReference) -> GraphQLTask:
        return PlanPages(target, scheduling=task.inherit_scheduling())

    def _get_connection(self, task: T, response: TaskResponse, batch: ResponseBatch) -> ResponseNode | None:
        """Return the list's node, or add a gap and return None if the account may not read the list."""
        source, node, owner = task.target.source, response.node, response.owner.value or {}
        connection = source.connection
        if source.locator:
            node = node.get_first_row() if source.locator.takes_list else node
            node = node.get_widget_field(connection.field) if source.widget else node.get_child(connection.field)
        node = node.convert_to_connection() if connection.is_single else node
        is_disabled = owner.get(connection.feature_enabled_field) is False
        # A disabled list may be null with an error of its own (app/graphql/resolvers/projects/snippets_resolver.rb).
        if node.value is None and not is_disabled and (error := node.first_error):
            raise error
        if not _is_empty(node):
            return node
        if is_disabled:
            batch.add_gap(task, "disabled", "the feature is disabled, or restricted for this account")
        elif (owner.get("userPermissions") or {}).get(connection.permission) is False:
            batch.add_gap(task, "denied", f"this account lacks the permission {connection.permission}")
        elif node.value is None:
            detail = "this account may not read it" if node.errors else "not visible to this account"
            subject = next((value.strip('"') for value in task.target.args.values() if connection.is_single), None)
            batch.add_gap(task, "denied", detail, subject)
        else:
            return node
        return None


def _is_empty(node: ResponseNode) -> bool:
    return node.value is None or not (node.value.get("count") or node.value.get("nodes"))


def _may_hide_rows(task: GraphQLTask) -> bool:
    """Return True for a whole list or one of its time windows. Access can be lost between any two requests."""
    is_whole_list = not task.target.args and not task.target.source.connection.variant
    return is_whole_list or (bool(task.scheduling.barrier) and not task.scheduling.waits_for_barrier)


class CountHandler[T: GraphQLTask](ListHandler[T]):
    """The base of the handlers that select a list's `count`."""

    def is_supported(self, task: T) -> bool:
        return super().is_supported(task) and self._builder.has_count(task.target.source.connection.selection)

    def build_selection(self, task: T, alias: str, page_size: int, nesting: Nesting) -> Fragment:
        return self._builder.select_count(task.target, alias)

    def parse_response(self, task: T, response: TaskResponse, batch: ResponseBatch) -> None:
        if node := self._get_connection(task, response, batch):
            self.handle_count(task, int(node.value["count"]), batch)

    def handle_error(self, task: T, page_size: int, error: TaskError, batch: ResponseBatch) -> None:
        self.handle_missing_count(task, CAUTIOUS_PAGE_SIZE, batch)

    def handle_unsupported(self, task: T, batch: ResponseBatch) -> None:
        if self._builder.has_list(task.target):
            self.handle_missing_count(task, MAX_PAGE_SIZE, batch)
        else:
            super().handle_unsupported(task, batch)

    def _replace_list(self, task: T, target: ListReference) -> GraphQLTask:
        return task.create_follow_up(target=target)

    def handle_count(self, task: T, row_count: int, batch: ResponseBatch) -> None:
        batch.effects.append(SetServerCount(task.stream, task.target.source_name, row_count))

    def handle_missing_count(self, task: T, page_size: int, batch: ResponseBatch) -> None:
        batch.effects.append(SetServerCount(task.stream, task.target.source_name, None))


class CountRowsHandler(CountHandler[CountRows]):
    pass


class PlanPagesHandler(CountHandler[PlanPages]):
    def handle_count(self, task: PlanPages, row_count: int, batch: ResponseBatch) -> None:
        if not task.target.args:
            super().handle_count(task, row_count, batch)
        if not row_count and _may_hide_rows(task):
            self._services.on_empty_list(task, batch)
        seconds_per_record = self._estimate_rows_per_record(task) * self._services.batch_size.seconds_per_row
        self._services.paginator.plan_pages(task, row_count, batch, seconds_per_record)

    def handle_missing_count(self, task: PlanPages, page_size: int, batch: ResponseBatch) -> None:
        super().handle_missing_count(task, page_size, batch)
        scheduling = replace(task.scheduling, waits_for_barrier=False, attempt_count=0)
        batch.next_tasks.append(FetchPage(task.target, max_page_size=page_size, scheduling=scheduling))


class PageHandler[T: PageTask](ListHandler[T]):
    """The base of the handlers that select a page of a list."""

    def get_page_sizes(self, tasks: Sequence[T], row_limit: float) -> range:
        size = min(max(map(_get_useful_page_size, tasks)), int(row_limit / self._get_rows_per_record(tasks[0])))
        return range(1, max(1, size) + 1)

    def get_nestings(self, task: T) -> Sequence[Nesting]:
        return [Nesting.NONE] if task.skips_nested else list(Nesting)

    def estimate_row_count(self, tasks: Sequence[T], page_size: int) -> float:
        first = tasks[0]
        if first.target.source.connection.is_single:
            return super().estimate_row_count(tasks, page_size)
        is_probably_full = first.position.cursor or not first.target.area_id
        default = (
            page_size
            if is_probably_full
            else min(page_size, self._services.batch_size.get_list_length(first.target.source_name))
        )
        lengths = (default if t.remaining_row_count is None else min(page_size, t.remaining_row_count) for t in tasks)
        return sum(lengths) * self._get_rows_per_record(first) + len(tasks) - 1

    def _get_rows_per_record(self, task: T) -> float:
        return 1

    def _list_rows(self, task: T, connection: ResponseNode, response: TaskResponse) -> list[ResponseNode]:
        """Return the rows of `connection`. An unusable row has the value None."""
        nodes, selection = connection.get_child("nodes"), task.target.source.connection.selection
        if nodes.value is None:
            raise nodes.first_error or TaskError("the list is null")
        rows = nodes.list_items()
        for row in rows:
            if row.value and row.value[selection.key] is None:
                row.value = None  # some ids are nullable, so their failure leaves the rest of the row in place
            if row.value is None and not row.errors:
                row.errors = [
                    GraphQLError((name,), "Cannot return null") for name in response.null_fields.get(selection.type, ())
                ]
        return rows


def _get_useful_page_size(task: PageTask) -> int:
    if task.remaining_row_count:
        return min(task.max_page_size, task.remaining_row_count)
    return (
        task.max_page_size
        if task.position.cursor
        else min(task.max_page_size, task.target.source.connection.first_page_size)
    )


def raise_if_timed_out(*nodes: ResponseNode) -> None:
    for node in nodes:
        if (error := node.first_error) and error.is_timeout:
            raise error


def list_failed_fields(rows: Sequence[ResponseNode]) -> list[str]:
    return list(dict.fromkeys(error.path[0] for row in rows for error in row.errors if error.path))


def reduce_page_size(page_size: int, error: TaskError) -> int:
    return max(1, page_size // (2 if error.is_timeout and page_size > 16 else 8))


class FetchPageHandler(PageHandler[FetchPage]):
    def get_min_complexity(self, task: FetchPage) -> int:
        selection = task.target.source.connection.selection
        return self._builder.get_row_builder(task.target).select_row(selection, Nesting.NONE).complexity

    def _get_rows_per_record(self, task: FetchPage) -> float:
        return self._estimate_rows_per_record(task)

    def build_selection(self, task: FetchPage, alias: str, page_size: int, nesting: Nesting) -> Fragment:
        return self._builder.select_page(task.target, task.position, alias, page_size, nesting)

    def parse_response(self, task: FetchPage, response: TaskResponse, batch: ResponseBatch) -> None:
        if not (node := self._get_connection(task, response, batch)):
            return
        source = task.target.source
        may_be_redacted = self._builder.is_fine_grained and not node.errors and not source.connection.is_single
        if may_be_redacted and report_redacted_list(task, node.value, batch):
            return
        work_item_list = response.owner.get_child(response.alias + WORK_ITEM_ALIAS_SUFFIX)
        raise_if_timed_out(node, work_item_list)
        rows = self._list_rows(task, node, response)
        expects_rows = _may_hide_rows(task) or task.position.cursor or task.remaining_row_count
        if _is_empty(node) and expects_rows and not node.value["pageInfo"].get("hasNextPage"):
            self._services.on_empty_list(task, batch)
        parser, selection = RowParser(self._builder, task.target, batch), source.connection.selection
        work_items = index_work_items(work_item_list.get_child("nodes").list_items())
        children = {name for name, each in selection.fields.items() if isinstance(each, Nested) and each.resource}
        stored_keys, failed_rows = [], []
        for row in rows:
            failed_fields = list_failed_fields([row]) if row.errors else []
            if row.value is None or not children.issuperset(failed_fields):
                failed_rows.append(row)
            else:
                stored_keys.append(key := row.value[selection.key])
                parser.parse_row(row.value, work_items.get(get_numeric_id(key)) if work_items else None, failed_fields)
        if failed_rows:
            _start_recovery(task, response.page_size, stored_keys, list_failed_fields(failed_rows), batch)
        else:
            self._services.paginator.schedule_next_page(task, response.page_size, node.value, batch)
        if stored_keys:
            self._services.field_failures.record_success(task.target)
        self._services.batch_size.record_page(source.name, len(stored_keys), parser.row_count)

    def handle_error(self, task: FetchPage, page_size: int, error: TaskError, batch: ResponseBatch) -> None:
        connection = task.target.source.connection
        suspect_fields = [
            *self._services.field_failures.list_failing_fields(task.target),
            *connection.required_services,
        ]
        if suspect_fields and not error.is_timeout:
            _start_recovery(task, page_size, [], suspect_fields, batch)
        elif page_size > 1 and not connection.is_single:
            batch.next_tasks.append(task.copy_for_retry(max_page_size=reduce_page_size(page_size, error)))
        elif error.is_timeout and not task.skips_nested:
            batch.next_tasks.append(task.copy_for_retry(max_page_size=1, skips_nested=True))
        else:
            _start_recovery(task, 1, [], [], batch)


def _start_recovery(
    task: FetchPage, page_size: int, stored_keys: list[str], suspect_fields: list[str], batch: ResponseBatch
) -> None:
    scheduling = replace(task.inherit_scheduling(), retry_group=task.scheduling.retry_group or str(task.id))
    page = (task.target, task.position, page_size, task.skips_nested)
    batch.next_tasks.append(FetchPageKeys(*page, tuple(stored_keys), tuple(suspect_fields), scheduling=scheduling))
