"""Adds plugins' resources and users' fields to the tables in `sources`, which change in place.

They come from the mirrors that this process has opened and, in a crawl, from the installed plugins and the options.
"""

from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from xxhash import xxh3_64_hexdigest

from copima.gitlab.resources.added_fields import AddedField, add_field
from copima.gitlab.resources.plugin_types import Extensions, PluginResource, RestResource
from copima.gitlab.resources.sources import BUILT_IN_RESOURCES, PARENT_RESOURCES, replace_resources
from copima.gitlab.resources.types import Connection, PersonalKind, Resource

# The declarations and fields that are in effect.
PLUGIN_RESOURCES: dict[str, PluginResource] = {}
ADDED_FIELDS: list[AddedField] = []
# By resource and by dotted path in the stored record.
PERSONAL_FIELDS: dict[str, dict[str, PersonalKind]] = {}


@dataclass
class _Registrations:
    stored: Extensions = field(default_factory=Extensions)
    installed_resources: dict[str, PluginResource] = field(default_factory=dict)
    # The fields of this process's crawl, which replace the stored ones.
    requested_fields: list[str] | None = None


_registrations = _Registrations()


def register_stored_extensions(extensions: Extensions) -> None:
    """Register a mirror's `extensions`. The resources of other open mirrors stay registered."""
    stored = Extensions(_registrations.stored.resources | extensions.resources, list(extensions.fields))
    if stored != _registrations.stored:
        _registrations.stored = stored
        _update_tables()


def register_installed_resources(declarations: dict[str, PluginResource]) -> None:
    if declarations != _registrations.installed_resources:
        _registrations.installed_resources = declarations
        _update_tables()


def register_requested_fields(fields: list[AddedField]) -> None:
    _registrations.requested_fields = list(map(str, fields))
    if fields != ADDED_FIELDS:
        _update_tables()


def is_plugin_missing(resource: str) -> bool:
    """Return True if only a mirror declares `resource`. It is not fetched, because a mirror is untrusted input."""
    return resource in PLUGIN_RESOURCES and resource not in _registrations.installed_resources


def get_declaration_hash(resource: str) -> str:
    """Return a hash of the added fields and the plugin declaration of `resource`, or "" if it has neither."""
    fields = [
        str(each) for each in ADDED_FIELDS if resource in (each.resource, *PARENT_RESOURCES.get(each.resource, ()))
    ]
    declaration = PLUGIN_RESOURCES.get(resource)
    return xxh3_64_hexdigest(msgspec.json.encode([sorted(fields), declaration])) if fields or declaration else ""


def validate_declaration(declaration: PluginResource) -> None:
    """Raise ValueError if `declaration` conflicts with the built-in resources."""
    if declaration.name in BUILT_IN_RESOURCES:
        raise ValueError("a built-in resource has this name")
    if isinstance(declaration, RestResource) and declaration.parent:
        parent = BUILT_IN_RESOURCES.get(declaration.parent)
        if not parent or parent.key != "id" or parent.is_per_parent or parent.step in ("areas", "users"):
            raise ValueError("parent must be a built-in list whose records have an id, such as issues or pipelines")
        connections = [source for source in parent.sources if isinstance(source, Connection)]
        if "iid" in declaration.placeholders and not any("iid" in each.selection.fields for each in connections):
            raise ValueError(f"{declaration.parent} have no iid, so use {{id}} in the path")
        if parent.sources and not {source.owner for source in parent.sources}.issuperset(declaration.owners):
            raise ValueError(f"not all of {', '.join(declaration.owners)} have {declaration.parent}")


def add_field_to_all(resources: dict[str, Resource], added_field: AddedField) -> dict[str, Resource]:
    """Return `resources` with `added_field`. Raise ValueError if the field cannot be added."""
    return {name: add_field(resource, added_field) for name, resource in resources.items()}


def _update_tables() -> None:
    """Rebuild the tables. A stored declaration that this release rejects must not prevent opening the mirror."""
    resources, stored, requested_fields = (
        dict(BUILT_IN_RESOURCES),
        _registrations.stored,
        _registrations.requested_fields,
    )
    for table in (PLUGIN_RESOURCES, ADDED_FIELDS, PERSONAL_FIELDS):
        table.clear()
    for declaration in (stored.resources | _registrations.installed_resources).values():
        with suppress(ValueError):
            validate_declaration(declaration)
            resources[declaration.name], PLUGIN_RESOURCES[declaration.name] = declaration.create_resource(), declaration
            PERSONAL_FIELDS[declaration.name] = dict(declaration.personal_fields or {})
    for text in stored.fields if requested_fields is None else requested_fields:
        with suppress(ValueError):
            resources = add_field_to_all(resources, added_field := AddedField.from_text(text))
            ADDED_FIELDS.append(added_field)
            if added_field.personal_kind:
                PERSONAL_FIELDS.setdefault(added_field.resource, {})[added_field.stored_path] = (
                    added_field.personal_kind
                )
    replace_resources(resources)
