"""Describes each resource, for `copima resources --list` and for docs/resources.md.

`python -m copima.gitlab.resources.reference docs/resources.md` rewrites the table in that page.
"""

import sys
from pathlib import Path

from copima.gitlab.resources import GRAPHQL_SOURCES, PARENT_RESOURCES, RESOURCES
from copima.gitlab.resources.selections import UNSTORED_FIELDS
from copima.gitlab.resources.types import Nested, Resource, RestEndpoint

HEADINGS = ("Resource", "Default", "File", "API", "Edition", "Role", "Requests", "Fields")
TABLE_MARKER = "<!-- table of resources -->"


def describe_resource(resource: Resource) -> tuple[str, ...]:
    """Return a value for each of HEADINGS."""
    connections = [source.connection for source in GRAPHQL_SOURCES.values() if source.resource is resource]
    fields = resource.fields.split() or [
        name
        for connection in connections
        for name, field in connection.selection.fields.items()
        if not (isinstance(field, Nested) and field.resource) and name not in UNSTORED_FIELDS
    ]
    apis = [f"{each.owner}.{each.field}" for each in connections if not each.is_on_demand or each.replaces_field]
    apis = apis or [each.owner for each in connections if not each.field]  # the fields of the area itself
    apis = apis or [f"GET {each.path or each.owner.lower() + 's/:id'}" for each in _list_endpoints(resource)]
    return (
        resource.name,
        "no" if resource.is_optional else "yes",
        f"{resource.file_stem}.jsonl",
        ", ".join(dict.fromkeys(apis or ["Repository.blobs"])),
        "EE" if resource.is_enterprise else "any",
        resource.role,
        resource.cost or _describe_cost(resource),
        " ".join(dict.fromkeys(fields)),
    )


def _list_endpoints(resource: Resource) -> list[RestEndpoint]:
    return [source for source in resource.sources if isinstance(source, RestEndpoint)]


def _describe_cost(resource: Resource) -> str:
    if resource.name in PARENT_RESOURCES:
        return f"come with their {' or '.join(sorted(PARENT_RESOURCES[resource.name]))}"
    if resource.is_batched:
        return "batched: many areas in one"
    if resource.is_per_parent:
        return f"1 for each of the {' and '.join(sorted(resource.parent_resources))}"
    endpoints = _list_endpoints(resource)
    owners = " or ".join(dict.fromkeys(endpoint.owner.lower() for endpoint in endpoints))
    return f"1 for each {owners}" + ("" if endpoints[0].is_single else ", and for each further 100 records")


def replace_table(page: str) -> str:
    rows = [HEADINGS, ("---",) * len(HEADINGS)]
    rows += [(f"`{name}`", *describe_resource(resource)[1:]) for name, resource in RESOURCES.items()]
    before, _, after = page.split(TABLE_MARKER)
    return f"{before}{TABLE_MARKER}\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"{TABLE_MARKER}{after}"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(replace_table(Path(sys.argv[1]).read_text("utf-8")), "utf-8")
