"""The declarations of the resources, and the relations between them."""

from functools import cache

from copima.gitlab.resources.registry import PERSONAL_FIELDS
from copima.gitlab.resources.sources import (
    GRAPHQL_SOURCES,
    PARENT_RESOURCES,
    PER_PARENT_RESOURCES,
    RESOURCES,
    REST_SOURCES,
    VOLATILE_FIELDS,
    GraphQLSource,
    RestSource,
    track_resources,
)
from copima.records import INSTANCE, AreaType, Gap, GapCode, get_area_type, is_group

__all__ = [
    "AREA_RESOURCES",
    "GRAPHQL_SOURCES",
    "PARENT_RESOURCES",
    "PERSONAL_FIELDS",
    "PER_PARENT_RESOURCES",
    "RESOURCES",
    "REST_SOURCES",
    "VOLATILE_FIELDS",
    "GraphQLSource",
    "RestSource",
    "get_area_resource",
    "get_invalidated_resources",
    "get_listing_resources",
    "get_nesting_depth",
    "get_parent_resources",
    "get_stored_resources",
    "track_resources",
]

AREA_RESOURCES = ("groups", "projects")


def get_area_resource(area_id: str) -> str:
    return "groups" if is_group(area_id) else "projects"


def get_stored_resources(area_id: str) -> frozenset[str]:
    """Return the resources that have files in an area of this type. A group's rollups are not among them."""
    return _get_resources_of_type(get_area_type(area_id))


@cache
def _get_resources_of_type(area_type: AreaType) -> frozenset[str]:
    names = {source.resource.name for source in GRAPHQL_SOURCES.values() if source.area_type == area_type}
    names |= {source.resource.name for source in REST_SOURCES.values() if source.endpoint.owner == area_type}
    if area_type == get_area_type(INSTANCE):
        return frozenset(names)
    return frozenset({*names.difference(AREA_RESOURCES), f"{area_type.lower()}s"})


def get_parent_resources(resource: str) -> frozenset[str]:
    """Return the resources whose records contain those of `resource`, or are its per-parent endpoint's parents."""
    return PARENT_RESOURCES.get(resource) or RESOURCES[resource].parent_resources


@cache
def get_nesting_depth(resource: str) -> int:
    return max((get_nesting_depth(parent) + 1 for parent in get_parent_resources(resource)), default=0)


track_resources(_get_resources_of_type.cache_clear)
track_resources(get_nesting_depth.cache_clear)


def get_listing_resources(resource: str) -> frozenset[str]:
    """Return the resources whose lists return the records of `resource`: its parents if it is nested, else itself."""
    return PARENT_RESOURCES.get(resource) or frozenset([resource])


def get_invalidated_resources(gap: Gap) -> frozenset[str]:
    """Return the resources to list in full again, because requesting only changes would never resolve the gap."""
    resource = RESOURCES[gap.resource]
    if gap.code == GapCode.IMPORT_IN_PROGRESS:
        return get_listing_resources(gap.resource)
    if resource.is_per_parent:  # a parent that was not fetched completely is always requested again
        return frozenset()
    is_denied_part = gap.reason == "denied" and gap.key and (gap.resource in PARENT_RESOURCES or resource.is_raw)
    return get_listing_resources(gap.resource) if gap.reason == "failed" or is_denied_part else frozenset()
