"""The GraphQL endpoint: query limits, and execution with partial responses."""

from collections import Counter
from dataclasses import replace
from typing import Any

import graphql as gql
from graphql.execution.values import get_variable_values

from copima.demo.graphql_pagination import FieldError, filter_rows, paginate_by_keyset, paginate_by_offset
from copima.demo.http import FakeRequest, FakeResponse, HttpError
from copima.demo.permissions import is_feature_disabled
from copima.demo.query_plan import PlannedField, QueryPlanner, compute_complexity, generate_field_paths
from copima.demo.resolvers import (
    ACCESS_DENIED_MESSAGE,
    CALL_LIMITS,
    DENIED_AFTER_COUNTING,
    DENIED_AS_EMPTY,
    DENIED_WITH_ERROR,
    RESOLVERS,
)
from copima.demo.rows import Fields, Row
from copima.demo.schema import ErrorObject, build_schema, validate_query

COMPLEXITY_LIMITS = {"anonymous": 200, "admin": 300}
NON_NULL_DEFAULTS = {
    "Boolean!": False,
    "Int!": 0,
    "Float!": 0.0,
}  # for non-null fields with no value

ResponsePath = tuple[str | int, ...]


def create_request_error(status: int, message: str) -> HttpError:
    return HttpError(status, errors=[{"message": message}])


def execute_request(request: FakeRequest) -> FakeResponse:
    try:
        query, variables = request.query, request.variables
    except ValueError, TypeError:
        raise create_request_error(400, "Unexpected end of document") from None
    if len(query) > request.settings.max_query_size:
        raise create_request_error(422, "Query too large")
    schema = build_schema(request.settings.edition, frozenset(request.settings.without))
    document, errors = validate_query(schema, query)
    if document is None:
        raise HttpError(200, errors=errors)
    if "__schema" in query or "__type(" in query:
        return FakeResponse(body=gql.graphql_sync(schema, query, variable_values=variables).formatted)
    fields = _plan_query(schema, document, request.payload.get("operationName"), variables)
    complexity = _enforce_limits(request, fields)
    executor = QueryExecutor(request)
    data = executor.execute_object({"queryComplexity": complexity}, fields, ())
    return FakeResponse(body={"data": data, "errors": executor.errors} if executor.errors else {"data": data})


def _plan_query(
    schema: gql.GraphQLSchema, document: gql.DocumentNode, operation_name: str | None, variables: Fields
) -> list[PlannedField]:
    operation = gql.get_operation_ast(document, operation_name)
    if operation is None or schema.query_type is None:
        raise create_request_error(200, "An operation name is required")
    variable_values = get_variable_values(schema, operation.variable_definitions or (), variables)
    if isinstance(variable_values, list):
        node: Any = (variable_values[0].nodes or [])[0]
        variable = f"{gql.print_ast(node.variable)} of type {gql.print_ast(node.type)}"
        raise create_request_error(200, f"Variable {variable} was provided invalid value")
    fragments = {
        definition.name.value: definition
        for definition in document.definitions
        if isinstance(definition, gql.FragmentDefinitionNode)
    }
    return QueryPlanner(schema, fragments, variable_values).plan_fields(schema.query_type, [operation.selection_set])


def _enforce_limits(request: FakeRequest, fields: list[PlannedField]) -> Fields:
    max_depth = 20 if request.viewer.user else 15
    for path in generate_field_paths(fields):
        if len(path) > max_depth:
            raise create_request_error(200, f"Query has depth of {len(path)}, which exceeds max depth of {max_depth}")
        for name in path[:-1]:
            if name != "nodes" and path[:-1].count(name) > 2:
                raise create_request_error(
                    200, f"Recursive query - too many of fields '{name}' detected in single branch"
                )
    complexity = sum(map(compute_complexity, fields))
    limit = request.settings.max_complexity or COMPLEXITY_LIMITS.get(request.viewer.role, 250)
    if complexity > limit:
        raise create_request_error(
            200, f"Query has complexity of {complexity}, which exceeds max complexity of {limit}"
        )
    return {"score": complexity, "limit": limit}


class QueryExecutor:
    """Executes depth first and in query order, as GitLab does, so a timeout nulls the end of the response."""

    def __init__(self, request: FakeRequest) -> None:
        self.request = request
        self.errors: list[ErrorObject] = []
        self.request_counts: Counter[str] = Counter()
        self.max_row_count = float("inf") if request.settings.timeout_rows is None else request.settings.timeout_rows

    def execute_object(self, source: Row | Fields, fields: list[PlannedField], path: ResponsePath) -> Fields | None:
        result = {}
        for field in fields:
            previous_error_count = len(self.errors)
            try:
                value = self._resolve_field(source, field)
            except FieldError as error:
                value = self._add_error(str(error), field, path)
            if field.children_by_type and value is not None:
                value = self._complete_value(value, field, (*path, field.alias))
            if value is None and field.is_non_null:
                if len(self.errors) == previous_error_count:
                    # graphql-ruby reports this error without a path.
                    self.errors.append({"message": f"Cannot return null for non-nullable field {field.coordinate}"})
                return None
            result[field.alias] = value
        return result

    def _complete_value(self, value: Any, field: PlannedField, path: ResponsePath) -> Any:
        if isinstance(value, list):
            items = []
            for index, item in enumerate(value):
                self.request.row_count += field.name == "nodes" and self.request.row_count <= self.max_row_count
                items.append(self._complete_value(item, field, (*path, index)))
            return items
        if len(field.children_by_type) == 1:
            return self.execute_object(value, next(iter(field.children_by_type.values())), path)
        return self.execute_object(
            value, field.children_by_type[value.type if isinstance(value, Row) else value["__typename"]], path
        )

    def _resolve_field(self, source: Row | Fields, field: PlannedField) -> Any:
        if self.request.row_count > self.max_row_count:
            raise FieldError(f"Timeout on {field.coordinate}")
        if field.name == "__typename":
            return field.coordinate.partition(".")[0]
        if field.args or field.is_connection:
            self._check_field_limits(field)
        if isinstance(source, Row):
            if field.name in source.failing_fields:
                return self._raise_field_failure(source, field)
            if not self.request.viewer.can_read_field(source, field.name):
                return self._resolve_denied_field(source, field)
        if resolver := RESOLVERS.get(field.coordinate):
            value = resolver(self.request, source, field)
        else:
            value = source[field.name] if isinstance(source, Row) else source.get(field.name)
        if field.is_connection:
            return self._paginate_items(value or [], field)
        if value is None:
            return NON_NULL_DEFAULTS.get(str(field.field.type)) if field.is_non_null else None
        if isinstance(value, Row):
            return value if self.request.viewer.can_see_row(value) and not value.hidden else None
        if field.name == "count" and field.args.get("limit") is not None:
            return min(value, field.args["limit"] + 1)
        return value

    def _paginate_items(self, items: list[Any], field: PlannedField) -> Fields:
        limit = self.request.settings.max_page_size
        if items and not isinstance(items[0], Row):
            return paginate_by_offset(items, field.args, limit)
        rows = self.request.viewer.filter_visible_rows(filter_rows(items, field.args))
        if redacted_types := self.request.settings.redacted_types:
            rows = [replace(row, hidden=True) if row.type in redacted_types else row for row in rows]
        return paginate_by_keyset(rows, field.args, limit)

    def _check_field_limits(self, field: PlannedField) -> None:
        for name, value in field.args.items():
            if isinstance(value, list) and len(value) > 1000:
                raise FieldError(f"{name} cannot accept more than 1000 items")
        if limit := CALL_LIMITS.get(field.coordinate):
            self.request_counts[field.coordinate] += 1
            if self.request_counts[field.coordinate] > limit:
                parent = field.coordinate.partition(".")[0]
                raise FieldError(f'"{field.name}" field can be requested only for {limit} {parent}(s) at a time.')

    def _raise_field_failure(self, row: Row, field: PlannedField) -> None:
        if row.failing_fields[field.name]:
            raise create_request_error(500, "Internal server error")
        raise FieldError("Internal server error")

    def _resolve_denied_field(self, row: Row, field: PlannedField) -> Fields | None:
        if field.coordinate == "Project.snippets":
            raise FieldError("Snippets are not enabled for this Project")
        if field.name in DENIED_WITH_ERROR:
            raise FieldError(ACCESS_DENIED_MESSAGE)
        if field.name in DENIED_AFTER_COUNTING:
            return self._paginate_items(
                [replace(child, hidden=True) for child in RESOLVERS[field.coordinate](self.request, row, field)], field
            )
        is_empty = field.name in DENIED_AS_EMPTY or (field.is_connection and is_feature_disabled(row, field.name))
        return self._paginate_items([], field) if is_empty else None

    def _add_error(self, message: str, field: PlannedField, path: ResponsePath) -> Any:
        assert field.node.loc
        token = field.node.loc.start_token
        locations = [{"line": token.line, "column": token.column}]
        self.errors.append({"message": message, "locations": locations, "path": [*path, field.alias]})
