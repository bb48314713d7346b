"""Validates the added fields and the plugins' declarations against the server, before a crawl.

GitLab validates a query before it executes it, so the queries select a group or project that cannot exist.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from copima.exceptions import CopimaError, UsageError
from copima.gitlab.capabilities import ServerCapabilities
from copima.gitlab.graphql.builder import Nesting, QueryBuilder, RowBuilder
from copima.gitlab.graphql.complexity import Fragment, format_literal, select_field
from copima.gitlab.http import GRAPHQL_PATH, ApiRequest, get_error_messages
from copima.gitlab.resources import GRAPHQL_SOURCES, RESOURCES, GraphQLSource
from copima.gitlab.resources.plugin_types import GraphQLResource
from copima.gitlab.resources.registry import ADDED_FIELDS, PLUGIN_RESOURCES
from copima.gitlab.resources.types import Nested, SelectionSet
from copima.gitlab.server_info import SendRequest

ABSENT_PATH = format_literal("-/-")
ANY_NODE = "nodes{__typename}"


async def validate_extensions(send_request: SendRequest, resources: Collection[str]) -> None:
    """Raise UsageError for the first field or declaration that the server rejects. A missing list becomes a gap."""
    for name, declaration in PLUGIN_RESOURCES.items():
        if name in resources and isinstance(declaration, GraphQLResource):
            for source in _list_sources(name):
                await _check_queries(send_request, source, dict(_build_plugin_queries(source, declaration)))
    fields = sorted((field for field in ADDED_FIELDS if field.resource in resources), key=lambda field: field.resource)
    for resource, group in groupby(fields, key=lambda field: field.resource):
        paths = {f"the added field {resource}.{field.path}": field.stored_path for field in group}
        await _check_fields(send_request, resource, paths)


def _list_sources(resource: str) -> list[GraphQLSource]:
    """Return the GraphQL sources of `resource`. A source that replaces another is last."""
    sources = (s for s in GRAPHQL_SOURCES.values() if s.resource.name == resource)
    sources = (source for source in sources if not _get_root(source).connection.is_single)
    return sorted(sources, key=lambda source: bool(_get_root(source).connection.replaces_field))


def _get_root(source: GraphQLSource) -> GraphQLSource:
    return GRAPHQL_SOURCES[source.name.partition("/")[0]]


async def _check_fields(send_request: SendRequest, resource: str, paths: Mapping[str, str]) -> None:
    """Check each path on each type of row that the crawl will select."""
    checked_types: dict[str, set[str]] = {subject: set() for subject in paths}
    for source in _list_sources(resource):
        row_type, is_replacement = source.connection.selection.type, _get_root(source).connection.replaces_field
        queries = {
            subject: query
            for subject, types in checked_types.items()
            if not (types if is_replacement else row_type in types)
            if (query := _build_path_query(source, paths[subject]))
        }
        if queries and await _check_queries(send_request, source, queries):
            for subject in queries:
                checked_types[subject].add(row_type)


async def _check_queries(send_request: SendRequest, source: GraphQLSource, queries: Mapping[str, str]) -> bool:
    """Validate `queries`, which are keyed by subject. Return False if the server lacks the list of `source`."""
    if not await _fetch_rejection(send_request, " ".join(f"q{n}:{each}" for n, each in enumerate(queries.values()))):
        return True
    is_nested = source is not _get_root(source)
    control = (
        _build_path_query(source, source.connection.selection.key) if is_nested else _build_query(source, ANY_NODE)
    )
    if await _fetch_rejection(send_request, control):
        return False
    for subject, query in queries.items():
        if message := await _fetch_rejection(send_request, query):
            remedy = "Correct the plugin" if source.resource.is_plugin else "Correct --fields (resources.fields)"
            raise UsageError(f"GitLab rejects {subject}: {message.rstrip('.')}. {remedy}. Nothing was changed.")
    return True


async def _fetch_rejection(send_request: SendRequest, selection: str) -> str:
    """Return the server's validation errors, or "" if it accepts the query."""
    response = await send_request(ApiRequest(GRAPHQL_PATH, {"query": f"{{{selection}}}"}, use_extended_retries=False))
    if response.status == 200 and isinstance(response.data, dict) and isinstance(response.data.get("data"), dict):
        return ""
    if response.status in (200, 400) and (messages := get_error_messages(response.data)):
        return "; ".join(messages)
    raise CopimaError(f"The added fields cannot be checked ({response.error or response.message}). Try again later.")


def _build_query(source: GraphQLSource, children: str, args: Mapping[str, str] | None = None) -> str:
    connection = source.connection
    field = select_field(connection.owner, connection.field, Fragment(children, 0), {**(args or {}), "first": "1"})
    return _select_in_area(connection.owner, field.text)


def _select_in_area(owner: str, selection: str) -> str:
    return selection if owner == "Query" else f"{owner.lower()}(fullPath:{ABSENT_PATH}){{{selection}}}"


def _build_path_query(source: GraphQLSource, path: str) -> str:
    """Return the query for `path`, or "" if it passes through a widget that only another source's rows have."""
    root, names = _get_root(source), [*source.name.split("/")[1:], *path.split(".")]
    builder = RowBuilder(QueryBuilder(ServerCapabilities()), tuple(RESOURCES))
    row = builder.select_row(_prune_selection(root.connection.selection, names), Nesting.SHORT)
    return row.text and _build_query(root, f"nodes{{{row.text}}}")


def _prune_selection(selection: SelectionSet, names: Sequence[str]) -> SelectionSet:
    """Return the selection of one path, without the built-in fields, which the server may lack."""
    field = selection.fields[names[0]]
    if isinstance(field, Nested) and field.selection.fields:
        field = replace(field, selection=_prune_selection(field.selection, names[1:] or [field.selection.key]))
    elif isinstance(field, SelectionSet):
        field = _prune_selection(field, names[1:] or [field.key])
    return replace(selection, fields={names[0]: field})


def _build_plugin_queries(source: GraphQLSource, declaration: GraphQLResource) -> Iterator[tuple[str, str]]:
    suffix, owner = f"of the plugin's resource {declaration.name}", source.connection.owner
    yield f"the node_type {suffix}", _build_query(source, f"nodes{{... on {declaration.node_type}{{__typename}}}}")
    for path in (declaration.key, *declaration.fields):
        yield f"the field {path} {suffix}", _build_path_query(source, path)
    for name, value in declaration.arguments.items():
        yield f"the argument {name} {suffix}", _build_query(source, ANY_NODE, {name: value})
    if declaration.is_incremental:
        arguments = {"updatedAfter": format_literal("2000-01-01T00:00:00Z")}
        yield f"is_incremental {suffix}", _build_query(source, "count", arguments)
    if declaration.permission:
        yield f"the permission {suffix}", _select_in_area(owner, f"userPermissions{{{declaration.permission}}}")
