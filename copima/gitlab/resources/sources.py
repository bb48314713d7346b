"""The declared lists by name, together with the lists that are nested in their rows. Tasks refer to these names."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from copima.gitlab.resources.default import DEFAULT_RESOURCES
from copima.gitlab.resources.optional import OPTIONAL_RESOURCES
from copima.gitlab.resources.types import WORK_ITEM_LOCATOR, Connection, Locator, Nested, Resource, RestEndpoint, Widget

BUILT_IN_RESOURCES = {resource.name: resource for resource in DEFAULT_RESOURCES + OPTIONAL_RESOURCES}
# `registry` changes these tables in place, so a value that is derived from them at import time needs `track_resources`.
RESOURCES: dict[str, Resource] = {}
GRAPHQL_SOURCES: dict[str, GraphQLSource] = {}
REST_SOURCES: dict[str, RestSource] = {}
# For each nested resource, the resources in whose rows it is nested: {"jobs": {"pipelines"}}.
PARENT_RESOURCES: dict[str, frozenset[str]] = {}
PER_PARENT_RESOURCES: set[str] = set()
VOLATILE_FIELDS: dict[str, tuple[str, ...]] = {}
_updates: list[Callable[[], None]] = []


@dataclass(frozen=True, eq=False)
class GraphQLSource:
    name: str
    resource: Resource
    connection: Connection
    # The type of the area that owns the records, or "Query" for the instance.
    area_type: str
    # For a list that is nested in a row: how to select that row, and the widget that has the list.
    locator: Locator | None = None
    widget: Widget | None = None

    def get_nested_source(self, field: str) -> GraphQLSource:
        return GRAPHQL_SOURCES[f"{self.name}/{field}"]


@dataclass(frozen=True, eq=False)
class RestSource:
    name: str
    resource: Resource
    endpoint: RestEndpoint


def get_source_name(resource: Resource, source: Connection | RestEndpoint) -> str:
    target = f".{source.field}" if isinstance(source, Connection) else f"/{source.path}"
    return f"{resource.name}:{source.owner}{target}" + (f"#{source.variant}" if source.variant else "")


def _iterate_with_nested(source: GraphQLSource) -> Iterator[GraphQLSource]:
    yield source
    selection = source.connection.selection
    for field, nested in selection.fields.items():
        if not isinstance(nested, Nested):
            continue
        if selection.locator is None:
            raise ValueError(f"{source.resource.name}: {selection.type} needs a locator to paginate {field}")
        if nested.resource:
            owner = nested.widget.type if nested.widget else selection.type
            connection = Connection(owner, field, nested.selection, nested.args, is_single=not nested.is_paginated)
            locator = WORK_ITEM_LOCATOR if nested.widget else selection.locator
            name, resource = f"{source.name}/{field}", RESOURCES[nested.resource]
            yield from _iterate_with_nested(
                GraphQLSource(name, resource, connection, source.area_type, locator, nested.widget)
            )


def track_resources(update: Callable[[], None]) -> None:
    """Call `update` now and after each change to the tables, to recompute a value that is derived from them."""
    _updates.append(update)
    update()


def replace_resources(resources: Mapping[str, Resource]) -> None:
    for table in (RESOURCES, GRAPHQL_SOURCES, REST_SOURCES, PARENT_RESOURCES, PER_PARENT_RESOURCES, VOLATILE_FIELDS):
        table.clear()
    RESOURCES.update(resources)
    for resource in resources.values():
        for each in resource.sources:
            name = get_source_name(resource, each)
            if isinstance(each, Connection):
                sources = _iterate_with_nested(GraphQLSource(name, resource, each, each.owner))
                GRAPHQL_SOURCES.update((source.name, source) for source in sources)
            else:
                REST_SOURCES[name] = RestSource(name, resource, each)
    for source in GRAPHQL_SOURCES.values():
        name = source.resource.name
        if source.locator:
            PARENT_RESOURCES[name] = PARENT_RESOURCES.get(name, frozenset()) | {source.name.partition(":")[0]}
        if source.connection.volatile_fields:
            VOLATILE_FIELDS[name] = source.connection.volatile_fields
    PER_PARENT_RESOURCES.update(name for name, resource in resources.items() if resource.is_per_parent)
    for update in _updates:
        update()


replace_resources(BUILT_IN_RESOURCES)
