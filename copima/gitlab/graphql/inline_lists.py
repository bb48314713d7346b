"""Paginates an inline list of a record, such as an issue's labels. An incomplete list is not stored."""

from collections.abc import Sequence

from copima.core.tasks import ResponseBatch
from copima.gitlab.graphql.batching import GraphQLHandler
from copima.gitlab.graphql.builder import FORWARD_PAGE_INFO, Nesting, QueryBuilder, create_page_arguments, get_anchor
from copima.gitlab.graphql.complexity import Fragment, join_fragments, select_field, select_nodes
from copima.gitlab.graphql.handlers import reduce_page_size
from copima.gitlab.graphql.parser import RowParser, get_gap_key
from copima.gitlab.graphql.response import TaskError, TaskResponse
from copima.gitlab.graphql.tasks import FetchInlineList, PagePosition
from copima.gitlab.http import MAX_PAGE_SIZE
from copima.gitlab.resources.types import WORK_ITEM_LOCATOR, Locator, Nested
from copima.records import GapReason, Record


def _get_declaration(task: FetchInlineList) -> tuple[str, Nested, Locator]:
    name, selection = task.pending_fields[0], task.target.source.connection.selection
    nested = selection.fields[name]
    assert isinstance(nested, Nested) and selection.locator  # checked when the sources are built
    return name, nested, WORK_ITEM_LOCATOR if nested.widget else selection.locator


class InlineListHandler(GraphQLHandler[FetchInlineList]):
    def __init__(self, builder: QueryBuilder) -> None:
        self._builder = builder

    def is_supported(self, task: FetchInlineList) -> bool:
        name, nested, locator = _get_declaration(task)
        return self._builder.can_locate(task.target, locator, nested.widget) and name in self._builder.get_fields(
            task.target
        )

    def get_anchor(self, task: FetchInlineList) -> str:
        return get_anchor(task.target, _get_declaration(task)[2])

    def get_page_sizes(self, tasks: Sequence[FetchInlineList], row_limit: float) -> range:
        return range(1, tasks[0].max_page_size + 1)

    def build_selection(self, task: FetchInlineList, alias: str, page_size: int, nesting: Nesting) -> Fragment:
        (name, nested, locator), builder = _get_declaration(task), self._builder
        args = builder.capabilities.filter_arguments(name, nested.args) | create_page_arguments(
            task.position, page_size
        )
        rows = select_nodes(builder.get_row_builder(task.target).select_row(nested.selection, nesting))
        owner = nested.widget.type if nested.widget else task.target.source.connection.selection.type
        page = select_field(owner, name, join_fragments([FORWARD_PAGE_INFO, rows]), args)
        return builder.select_parent_row(task.target, locator, nested.widget, name, page, alias)

    def parse_response(self, task: FetchInlineList, response: TaskResponse, batch: ResponseBatch) -> None:
        name, nested, locator = _get_declaration(task)
        node = response.node.get_first_row() if locator.takes_list else response.node
        node = node.get_widget_field(name) if nested.widget else node.get_child(name)
        if error := node.first_error:
            raise error
        if node.value is None:
            self._omit_list(task, "denied", "it cannot be read, or its record is no longer visible", batch)
            return
        if None in node.value["nodes"]:
            raise TaskError("the list contains a null")
        record = task.record | {name: (task.record[name] if task.position.cursor else []) + node.value["nodes"]}
        page_info = node.value["pageInfo"]
        if not page_info["hasNextPage"]:
            self._continue_with_next_list(task, record, batch)
        elif task.position.can_advance_to(page_info["endCursor"]):
            position = task.position.advance_to(page_info["endCursor"], 0, response.page_size)
            batch.next_tasks.append(
                task.create_follow_up(position=position, record=record, max_page_size=MAX_PAGE_SIZE)
            )
        else:
            raise TaskError("endCursor is null or repeated")

    def handle_error(self, task: FetchInlineList, page_size: int, error: TaskError, batch: ResponseBatch) -> None:
        if not batch.retry_task(task, max_page_size=reduce_page_size(page_size, error)):
            self._omit_list(task, "failed", error.detail, batch)

    def handle_unsupported(self, task: FetchInlineList, batch: ResponseBatch) -> None:
        self._omit_list(task, "unsupported", "this GitLab cannot list them", batch)

    def _omit_list(self, task: FetchInlineList, reason: GapReason, detail: str, batch: ResponseBatch) -> None:
        name = task.pending_fields[0]
        batch.add_gap(task, reason, f"{name}: {detail}", get_gap_key(task.target.source, task.record["id"]))
        self._continue_with_next_list(task, {key: value for key, value in task.record.items() if key != name}, batch)

    def _continue_with_next_list(self, task: FetchInlineList, record: Record, batch: ResponseBatch) -> None:
        if pending_fields := task.pending_fields[1:]:
            batch.next_tasks.append(
                task.create_follow_up(position=PagePosition(), record=record, pending_fields=pending_fields)
            )
        else:
            RowParser(self._builder, task.target, batch).add_complete_row(record)
