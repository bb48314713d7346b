"""Builds the selection of a declared list, from the fields that the task requests and the server supports."""

from collections.abc import Iterable, Iterator
from enum import IntEnum

from copima.gitlab.capabilities import ServerCapabilities
from copima.gitlab.graphql.complexity import (
    EMPTY_FRAGMENT,
    Fragment,
    format_literal,
    join_fragments,
    select_field,
    select_nodes,
)
from copima.gitlab.graphql.tasks import ListReference, PagePosition
from copima.gitlab.http import MAX_PAGE_SIZE
from copima.gitlab.resources.types import SCALAR, WORK_ITEM_LOCATOR, Connection, Locator, Nested, SelectionSet, Widget
from copima.records import INSTANCE, Gap, get_numeric_id

type Field = SelectionSet | Nested | None
# As the prefix of a field's name, this selects only the ids inside the field.
IDS_ONLY_PREFIX = "~"
# As the suffix of a list's alias, this selects the same page as work items.
WORK_ITEM_ALIAS_SUFFIX = "w"
ID = Fragment("id", 1)
COUNT = Fragment("count", 1)
# Select this before `nodes`. With offset pagination, graphql-ruby otherwise derives hasNextPage from the loaded rows,
# from which GitLab has removed the hidden ones.
FORWARD_PAGE_INFO = Fragment("pageInfo{hasNextPage endCursor}", 3)
BACKWARD_PAGE_INFO = Fragment("pageInfo{hasPreviousPage startCursor}", 3)
OVERFLOW_PAGE_INFO = Fragment("pageInfo{hasNextPage}", 2)
SHORT_PAGE_SIZE = 10


class Nesting(IntEnum):
    """How many of a row's nested records are selected with it."""

    FULL = 0
    SHORT = 1
    NONE = 2


def is_work_item_field(selection: SelectionSet, field: Field) -> bool:
    """Return True if `field` is selected on the row's work item, because an issue has no widgets."""
    return isinstance(field, Nested) and field.widget is not None and selection.locator is not WORK_ITEM_LOCATOR


def create_page_arguments(position: PagePosition, page_size: int) -> dict[str, str]:
    size_name, cursor_name = ("last", "before") if position.is_backward else ("first", "after")
    cursor = {cursor_name: format_literal(position.cursor)} if position.cursor else {}
    return {size_name: str(min(page_size, MAX_PAGE_SIZE)), **cursor}


class RowBuilder:
    """Builds the selection of a row with one set of nested resources, for one revision of the capabilities."""

    def __init__(self, builder: QueryBuilder, children: tuple[str, ...]) -> None:
        self._builder, self._capabilities, self._children = builder, builder.capabilities, children
        self._fields: dict[SelectionSet, dict[str, Field]] = {}
        self._rows: dict[tuple[SelectionSet, Nesting], Fragment] = {}

    def get_fields(self, selection: SelectionSet) -> dict[str, Field]:
        if selection not in self._fields:
            self._fields[selection] = {
                name: field
                for name, field in selection.fields.items()
                if self._is_requested(field) and self._is_supported(selection, name) and self._has_subfields(field)
            }
        return self._fields[selection]

    def _is_requested(self, field: Field) -> bool:
        return not isinstance(field, Nested) or field.resource is None or field.resource in self._children

    def _has_subfields(self, field: Field) -> bool:
        selection = field.selection if isinstance(field, Nested) else field
        return selection is None or selection is SCALAR or bool(self.get_fields(selection))

    def _is_supported(self, selection: SelectionSet, name: str) -> bool:
        field, capabilities = selection.fields[name], self._capabilities
        if isinstance(field, Nested) and (widget := field.widget):
            is_reachable = capabilities.has_type(widget.type) and capabilities.has_field(
                "Query", WORK_ITEM_LOCATOR.field
            )
            return is_reachable and capabilities.has_field(widget.type, name)
        return capabilities.has_field(selection.type, name)

    def list_unsupported_fields(self, selection: SelectionSet, resource: str) -> Iterator[Gap]:
        for name, field in selection.fields.items():
            if not self._is_requested(field):
                continue
            qualified_name, detail = f"{selection.type}.{name}", "this GitLab's version or edition lacks"
            if self._is_supported(selection, name):
                if isinstance(field, Nested):
                    yield from self.list_unsupported_fields(field.selection, field.resource or resource)
                elif field:
                    yield from self.list_unsupported_fields(field, resource)
            elif isinstance(field, Nested) and field.resource:
                yield Gap(INSTANCE, field.resource, "unsupported", f"{detail} {qualified_name}")
            elif service := self._capabilities.disabled_services.get((selection.type, name)):
                detail = f"the field causes HTTP 500, as it does while {service} is disabled on the server"
                yield Gap(INSTANCE, resource, "disabled", detail, qualified_name)
            else:
                yield Gap(INSTANCE, resource, "unsupported", f"{detail} the field", qualified_name)

    def select_row(self, selection: SelectionSet, nesting: Nesting) -> Fragment:
        if (selection, nesting) not in self._rows:
            self._rows[selection, nesting] = self.select_some_fields(selection, selection.fields, nesting)
        return self._rows[selection, nesting]

    def select_some_fields(self, selection: SelectionSet, names: Iterable[str], nesting: Nesting) -> Fragment:
        fields, fragments = self.get_fields(selection), []
        for requested in dict.fromkeys(names):
            name, is_ids_only = requested.removeprefix(IDS_ONLY_PREFIX), requested.startswith(IDS_ONLY_PREFIX)
            if name not in fields or is_work_item_field(selection, field := fields[name]):
                continue
            if isinstance(field, Nested):
                fragments.append(self._select_nested(selection, name, field, nesting, is_ids_only))
            else:
                children = (ID if is_ids_only else self.select_row(field, nesting)) if field else EMPTY_FRAGMENT
                fragments.append(select_field(selection.type, name, children))
        return join_fragments(fragments)

    def select_work_item_fields(self, selection: SelectionSet, nesting: Nesting) -> Fragment:
        return join_fragments(
            self._select_nested(selection, name, field, nesting)
            for name, field in self.get_fields(selection).items()
            if isinstance(field, Nested) and is_work_item_field(selection, field)
        )

    def _select_nested(
        self, selection: SelectionSet, name: str, nested: Nested, nesting: Nesting, is_ids_only: bool = False
    ) -> Fragment:
        if nested.resource and nesting is Nesting.NONE:
            return EMPTY_FRAGMENT
        builder, args = self._builder, self._capabilities.filter_arguments(name, nested.args)
        children = ID if is_ids_only else self.select_row(nested.selection, nesting)
        if nested.is_paginated:
            needs_count = nested.resource and builder.is_fine_grained and builder.has_count(nested.selection)
            count = _select_count_field(nested.selection) if needs_count else EMPTY_FRAGMENT
            page_info = FORWARD_PAGE_INFO if nested.resource else OVERFLOW_PAGE_INFO
            children = join_fragments([page_info, count, select_nodes(children)])
            is_short = nested.resource and nesting is Nesting.SHORT
            args["first"] = str(min(SHORT_PAGE_SIZE, nested.page_size) if is_short else nested.page_size)
        if nested.widget:
            return builder.select_widget(nested.widget, name, select_field(nested.widget.type, name, children, args))
        return select_field(selection.type, name, children, args)


class QueryBuilder:
    def __init__(self, capabilities: ServerCapabilities, is_fine_grained: bool = False) -> None:
        self.capabilities = capabilities
        # A fine-grained token gets lists without the rows whose type it may not read, and no error
        # (lib/gitlab/graphql/authorize/field_extension.rb). Only `count` reveals it, so first pages select it.
        self.is_fine_grained = is_fine_grained
        self._row_builders: dict[tuple[tuple[str, ...], int], RowBuilder] = {}

    def get_row_builder(self, target: ListReference) -> RowBuilder:
        if (key := (target.children, self.capabilities.revision)) not in self._row_builders:
            self._row_builders[key] = RowBuilder(self, target.children)
        return self._row_builders[key]

    def get_fields(self, target: ListReference) -> dict[str, Field]:
        return self.get_row_builder(target).get_fields(target.source.connection.selection)

    def has_count(self, selection: SelectionSet) -> bool:
        return self.capabilities.has_field(f"{selection.type}Connection", "count")

    def has_list(self, target: ListReference) -> bool:
        source, connection, capabilities = target.source, target.source.connection, self.capabilities
        has_variant = not connection.variant or connection.variant in capabilities.filter_arguments(
            connection.field, connection.args
        )
        is_reachable = self.can_locate(target, source.locator, source.widget)
        return is_reachable and has_variant and capabilities.has_field(connection.owner, connection.field)

    def can_locate(self, target: ListReference, locator: Locator | None, widget: Widget | None) -> bool:
        if widget and not self.capabilities.has_type(widget.type):
            return False
        return not locator or (
            bool(target.locator_value) and self.capabilities.has_field(get_anchor(target, locator), locator.field)
        )

    def select_widget(self, widget: Widget, alias: str, children: Fragment) -> Fragment:
        """Select `children` in `widget`. The response has a list of widgets under `alias`."""
        fragment = Fragment(f"... on {widget.type}{{{children.text}}}", children.complexity)
        args = self.capabilities.filter_arguments("widgets", {"onlyTypes": f"[{widget.name}]"})
        return select_field("WorkItem", "widgets", fragment, args, alias)

    def select_parent_row(
        self, target: ListReference, locator: Locator, widget: Widget | None, field: str, children: Fragment, alias: str
    ) -> Fragment:
        """Wrap `children`, which select `field`, in the selection of the row that has that field."""
        value = f"gid://gitlab/WorkItem/{get_numeric_id(target.locator_value)}" if widget else target.locator_value
        children = self.select_widget(widget, field, children) if widget else children
        if locator.takes_list:
            args = {f"{locator.key}s": format_literal([value]), "first": "1"}
            return select_field("Query", locator.field, select_nodes(children), args, alias)
        return select_field(
            get_anchor(target, locator), locator.field, children, {locator.key: format_literal(value)}, alias
        )

    def select_count(self, target: ListReference, alias: str, first_row: Fragment = EMPTY_FRAGMENT) -> Fragment:
        connection, children = target.source.connection, join_fragments([COUNT, select_nodes(first_row)])
        args = self._get_arguments(target) | {"first": "1"}
        count = select_field(connection.owner, connection.field, children, args, alias)
        return join_fragments([self._select_feature_flag(connection), self._select_permission(connection), count])

    def select_page(
        self,
        target: ListReference,
        position: PagePosition,
        alias: str,
        page_size: int,
        nesting: Nesting,
        field_names: Iterable[str] | None = None,
    ) -> Fragment:
        """Select whole rows, or only `field_names` of them."""
        source, rows = target.source, self.get_row_builder(target)
        connection, selection, args = source.connection, source.connection.selection, self._get_arguments(target)
        list_alias = "" if source.locator else alias
        row = (
            rows.select_row(selection, nesting)
            if field_names is None
            else rows.select_some_fields(selection, field_names, nesting)
        )
        if connection.is_single:
            fragments = [select_field(connection.owner, connection.field, row, args, list_alias)]
        else:
            args |= create_page_arguments(position, page_size)
            needs_count = position.is_backward or (self.is_fine_grained and not position.cursor)
            count = _select_count_field(selection) if needs_count and self.has_count(selection) else EMPTY_FRAGMENT
            # pageInfo comes first, so that the cursor is returned despite a timeout in the rows.
            page = join_fragments(
                [BACKWARD_PAGE_INFO if position.is_backward else FORWARD_PAGE_INFO, count, select_nodes(row)]
            )
            is_first_request = position.remaining_row_count is None and not position.cursor
            fragments = [
                self._select_feature_flag(connection),
                self._select_permission(connection) if is_first_request else EMPTY_FRAGMENT,
                select_field(connection.owner, connection.field, page, args, list_alias),
            ]
            work_item = rows.select_work_item_fields(selection, nesting) if field_names is None else EMPTY_FRAGMENT
            if work_item.text and self.capabilities.has_field("Project", "workItems"):
                # Issues and work items are rows of one table, so the cursor is valid for both lists.
                nodes, work_item_args = (
                    select_nodes(join_fragments([ID, work_item])),
                    self.capabilities.filter_arguments("workItems", args),
                )
                fragments.append(
                    select_field("Project", "workItems", nodes, work_item_args, alias + WORK_ITEM_ALIAS_SUFFIX)
                )
        if source.locator:
            return self.select_parent_row(
                target, source.locator, source.widget, connection.field, join_fragments(fragments), alias
            )
        return join_fragments(fragments)

    def _get_arguments(self, target: ListReference) -> dict[str, str]:
        connection = target.source.connection
        return self.capabilities.filter_arguments(connection.field, {**connection.args, **target.args})

    def _select_feature_flag(self, connection: Connection) -> Fragment:
        name = connection.feature_enabled_field
        return Fragment(name, 1) if name and self.capabilities.has_field(connection.owner, name) else EMPTY_FRAGMENT

    def _select_permission(self, connection: Connection) -> Fragment:
        owner, name, has_field = connection.owner, connection.permission, self.capabilities.has_field
        is_supported = name and has_field(owner, "userPermissions") and has_field(f"{owner}Permissions", name)
        return select_field(owner, "userPermissions", Fragment(name, 1)) if is_supported else EMPTY_FRAGMENT


def get_anchor(target: ListReference, locator: Locator | None) -> str:
    """Return the type on which the list's selection starts: Query, Group or Project."""
    return "Query" if locator and not locator.is_under_area else target.source.area_type


def _select_count_field(selection: SelectionSet) -> Fragment:
    """This connection alone declares a complexity of 0 for its count."""
    return Fragment("count", 0) if selection.type == "WorkItemClosingMergeRequest" else COUNT
