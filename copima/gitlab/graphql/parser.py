"""Converts GraphQL rows into records. Connections become plain lists, and those with more pages get tasks."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from copima.core.tasks import ResponseBatch, SchedulingInfo
from copima.gitlab.graphql.builder import QueryBuilder, is_work_item_field
from copima.gitlab.graphql.response import EMPTY_CONNECTION, ResponseNode
from copima.gitlab.graphql.tasks import FetchInlineList, FetchPage, ListReference, PagePosition, PageTask
from copima.gitlab.resources import GraphQLSource
from copima.gitlab.resources.types import Nested
from copima.records import INSTANCE, Record, get_numeric_id
from copima.streams import StreamKey

# Most nested lists that overflow do so by a few rows, and a smaller page has a lower complexity.
OVERFLOW_PAGE_SIZE = 40
# A nested list's remaining pages may be many, so they precede short lists. An incomplete record precedes both.
OVERFLOW_SCHEDULING, INLINE_LIST_SCHEDULING = SchedulingInfo(priority=1), SchedulingInfo(priority=300)


class RowParser:
    """Adds the records in one list's rows to a ResponseBatch."""

    def __init__(self, builder: QueryBuilder, target: ListReference, batch: ResponseBatch) -> None:
        self._builder, self._target, self._batch = builder, target, batch
        self._row_builder = builder.get_row_builder(target)
        self._nested_fields: dict[GraphQLSource, list[tuple[str, Nested]]] = {}
        # The rows that the server has produced, nested ones included.
        self.row_count = 0

    def _list_nested_fields(self, source: GraphQLSource) -> list[tuple[str, Nested]]:
        if source not in self._nested_fields:
            fields = self._row_builder.get_fields(source.connection.selection)
            self._nested_fields[source] = [(name, field) for name, field in fields.items() if isinstance(field, Nested)]
        return self._nested_fields[source]

    def parse_row(self, row: Record, work_item: Record | None = None, failed_fields: Collection[str] = ()) -> None:
        """Add the records of `row`. `failed_fields` are nested resources with errors, which separate tasks fetch."""
        self._parse_row(self._target.source, self._target.parent_id, row, work_item, failed_fields)

    def _parse_row(
        self,
        source: GraphQLSource,
        parent_id: str,
        row: Record,
        work_item: Record | None = None,
        failed_fields: Collection[str] = (),
    ) -> None:
        selection, pending_fields = source.connection.selection, []
        self.row_count += 1
        if source.connection.id_marker and source.connection.id_marker not in row["id"]:
            return
        for name, nested in self._list_nested_fields(source):
            owner = work_item if is_work_item_field(selection, nested) else row
            if owner is None or name not in owner or name in failed_fields:
                row.pop(name, None)
                if is_work_item_field(selection, nested) and not nested.resource:
                    pending_fields.append(name)
                continue
            row[name] = value = _find_in_widgets(owner[name], name, nested) if nested.widget else owner[name]
            self.row_count += 2 * bool(nested.widget)
            if value and nested.is_paginated and not nested.resource:
                row[name] = value["nodes"]
                self.row_count += len(value["nodes"])
                if value["pageInfo"]["hasNextPage"] or None in value["nodes"]:
                    pending_fields.append(name)
        if not pending_fields:
            self._add_record(source, parent_id, row)
            return
        locator_value = row.get(selection.locator.key) if selection.locator else None
        target = replace(
            self._target, source_name=source.name, args={}, parent_id=parent_id, locator_value=locator_value or ""
        )
        task = FetchInlineList(
            target, record=row, pending_fields=tuple(pending_fields), scheduling=INLINE_LIST_SCHEDULING
        )
        self._batch.next_tasks.append(task)

    def sort_fields(self, row: Record) -> Record:
        """Return `row`, which was assembled from several responses, in the field order of a complete row."""
        return {name: row[name] for name in self._target.source.connection.selection.fields if name in row}

    def add_complete_row(self, row: Record) -> None:
        self._add_record(self._target.source, self._target.parent_id, self.sort_fields(row))

    def _add_record(self, source: GraphQLSource, parent_id: str, row: Record) -> None:
        """Add the record of `row` before its children, so that a hook that drops it can drop them too."""
        children = [(name, row.pop(name, None)) for name, nested in self._list_nested_fields(source) if nested.resource]
        record, resource = source.resource.normalize(row), source.resource
        area_id = INSTANCE if resource.step in ("areas", "users") else self._target.area_id
        if area_id:
            record["_area"] = area_id
        if parent_id:
            record["_parent"] = parent_id
        self._batch.add_record(StreamKey(area_id, resource.name), record)
        for name, value in children:
            self._parse_children(source.get_nested_source(name), record, value)

    def _parse_children(self, source: GraphQLSource, parent: Record, connection: Any) -> None:
        if source.connection.is_single and connection is not None:
            connection = EMPTY_CONNECTION | {"nodes": connection}
        elif (
            connection
            and self._builder.is_fine_grained
            and report_redacted_list(self._create_task(source, parent), connection, self._batch)
        ):
            return
        key, position = source.connection.selection.key, PagePosition()
        rows = connection["nodes"] if connection else None
        if rows is not None and all(row and row[key] is not None for row in rows):
            for row in rows:
                self._parse_row(source, parent["id"], row)
            if not connection["pageInfo"]["hasNextPage"]:
                return
            if cursor := connection["pageInfo"]["endCursor"]:
                position = PagePosition(cursor, fetched_row_count=len(rows))
        self._batch.next_tasks.append(self._create_task(source, parent, position))

    def _create_task(self, source: GraphQLSource, parent: Record, position: PagePosition | None = None) -> FetchPage:
        locator_value = parent.get(source.locator.key) if source.locator else None
        target = replace(
            self._target, source_name=source.name, args={}, parent_id=parent["id"], locator_value=locator_value or ""
        )
        return FetchPage(target, position or PagePosition(), OVERFLOW_PAGE_SIZE, scheduling=OVERFLOW_SCHEDULING)


def report_redacted_list(task: PageTask, connection: Record, batch: ResponseBatch) -> bool:
    """For a fine-grained token: add a gap and return True if a first page is empty without a count of 0."""
    if task.position.cursor or connection["nodes"] != [] or connection.get("count") == 0:
        return False
    if not task.target.area_id and connection["pageInfo"]["hasNextPage"]:
        return False  # the rows of an instance-wide list differ in their permissions
    detail = "the list is empty, or this fine-grained token may not read its rows"
    if "count" in connection:
        detail = "GitLab counts rows that this fine-grained token may not read"
    batch.add_gap(task, "denied", f"{detail}; use a token with the read_api scope")
    return True


def get_gap_key(source: GraphQLSource, row_key: str) -> str:
    """Return the key that the row's record has in the mirror."""
    key_field = source.connection.selection.key
    return str(source.resource.normalize({key_field: row_key})[key_field])


def index_work_items(rows: list[ResponseNode]) -> dict[str, Record]:
    """Return the rows without errors by numeric id, which an issue shares with its work item."""
    return {get_numeric_id(row.value["id"]): row.value for row in rows if row.value and not row.errors}


def _find_in_widgets(widgets: list[Record | None] | None, name: str, nested: Nested) -> Any:
    """Return the field `name` from `widgets`, or an empty result if the work item type lacks the widget."""
    values = (widget[name] for widget in widgets or () if widget and widget.get(name) is not None)
    return next(values, EMPTY_CONNECTION | {"nodes": []} if nested.is_paginated else None)
