"""Adds GraphQL fields, which users name by dotted paths such as `movedTo.id`, to a resource's selections."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast, get_args

from copima.gitlab.resources.selections import UNSTORED_FIELDS
from copima.gitlab.resources.types import SCALAR, Connection, Nested, PersonalKind, Resource, SelectionSet

FIELD_PATH = re.compile(r"[A-Za-z]\w{0,99}(\.[A-Za-z]\w{0,99}){0,7}", re.ASCII)
PERSONAL_KINDS: tuple[PersonalKind, ...] = get_args(PersonalKind)
# The server's schema has the types of added objects, but their names are not needed here.
EMPTY_SELECTION = SelectionSet("", {})
NODES, LIST_PAGE_SIZE = "nodes", 30


class AddedField(NamedTuple):
    resource: str
    path: str
    # None if the user has not declared whether the field is personal.
    personal_kind: PersonalKind | None = None

    @classmethod
    def from_text(cls, text: str) -> AddedField:
        """Parse `RESOURCE.PATH` or `RESOURCE.PATH=KIND`. Raise ValueError if it is neither."""
        name, has_kind, kind = (part.strip() for part in text.partition("="))
        resource, _, path = name.partition(".")
        if not FIELD_PATH.fullmatch(path):
            raise ValueError("expected a resource and a dotted path, such as issues.severity or issues.movedTo.id")
        if has_kind and kind.lower() not in PERSONAL_KINDS:
            raise ValueError(f"after =, expected one of {', '.join(PERSONAL_KINDS)}")
        return cls(resource, path, cast(PersonalKind, kind.lower()) if has_kind else None)

    def __str__(self) -> str:
        return f"{self.resource}.{self.path}" + (f"={self.personal_kind}" if self.personal_kind else "")

    @property
    def stored_path(self) -> str:
        """The path in a stored record, which has a connection's nodes as a plain list."""
        return ".".join(name for name in self.path.split(".") if name != NODES)


def add_path(selection: SelectionSet, path: str) -> SelectionSet:
    """Return a copy of a row's selection that also has `path`. Raise ValueError if that could lose data."""
    names = path.split(".")
    if names[0] in UNSTORED_FIELDS:
        raise ValueError("it describes the account or a transient state, so it is not stored")
    return _add_names(selection, names, is_row=True)


def _add_names(selection: SelectionSet, names: Sequence[str], *, is_row: bool) -> SelectionSet:
    name, *rest = names
    field = selection.fields.get(name, EMPTY_SELECTION)
    if name in (NODES, "edges"):
        raise ValueError("this list could not be paginated. Only LIST.nodes.FIELD directly in a record can be added")
    if isinstance(field, Nested) and field.resource:
        raise ValueError(f"{name} are records of their own, so add the field to the resource {field.resource}")
    if not rest:
        return selection if name in selection.fields else replace(selection, fields={**selection.fields, name: None})
    if field is None or (isinstance(field, Nested) and field.selection is SCALAR):
        raise ValueError(f"{name} is selected as a scalar, so it has no subfields")
    if field is EMPTY_SELECTION and rest[0] == NODES and is_row and selection.locator:
        field = Nested(EMPTY_SELECTION, LIST_PAGE_SIZE)
    if isinstance(field, Nested):
        if not (rest := rest[1:] if rest[0] == NODES and field.is_paginated else rest):
            raise ValueError(f"name a field of the nodes, as in {name}.nodes.id")
        field = replace(field, selection=_add_names(field.selection, rest, is_row=False))
    else:
        field = _add_names(field, rest, is_row=False)
    return replace(selection, fields={**selection.fields, name: field})


def add_field(resource: Resource, field: AddedField) -> Resource:
    """Return `resource` with the field in its own rows, or in the rows of the field's resource that it nests."""

    def extend_selection(selection: SelectionSet, owner: str) -> SelectionSet:
        changes = {
            name: replace(nested, selection=extended)
            for name, nested in selection.fields.items()
            if isinstance(nested, Nested) and nested.resource
            if (extended := extend_selection(nested.selection, nested.resource)) is not nested.selection
        }
        selection = replace(selection, fields={**selection.fields, **changes}) if changes else selection
        return add_path(selection, field.path) if owner == field.resource else selection

    sources = tuple(
        replace(source, selection=extended)
        if isinstance(source, Connection)
        and (extended := extend_selection(source.selection, resource.name)) is not source.selection
        else source
        for source in resource.sources
    )
    return resource if sources == resource.sources else replace(resource, sources=sources)
