"""A row of the fake GitLab's data, and the declaration of a record type."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

EXTERNAL_URL = "https://gitlab.example.com"  # used in URL fields, so that records do not depend on the port

Fields = dict[str, Any]


@dataclass(frozen=True)
class RecordType:
    name: str  # the resource name, which is the file stem in a mirror
    graphql_type: str  # in this and the next two fields, {} is replaced by the owner's type
    model_name: str  # the model in a global id
    list_field: str  # the owner's field that lists these rows
    get_defaults: Callable[[Row], Fields]
    derived_fields: dict[str, Callable[[Row], Any]] = field(default_factory=dict)
    default_sort: str = "id_asc"
    is_default: bool = True  # a default crawl stores it as a resource
    is_optional: bool = False  # a crawl stores it only with --with


RECORD_TYPES: dict[str, RecordType] = {}


@dataclass(eq=False, slots=True, repr=False)
class Row:
    """A record with GraphQL field names. A reference is a `Row`, and a connection is a list of rows."""

    kind: RecordType
    number: int
    owner: Row | None
    fields: Fields
    restricted_roles: tuple[str, ...] = ()
    hidden: bool = False
    deleted: bool = False
    denied_roles: dict[str, tuple[str, ...]] = field(default_factory=dict)
    failing_fields: dict[str, bool] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        if name in self.fields:
            return self.fields[name]
        derive_value = self.kind.derived_fields.get(name)
        return derive_value(self) if derive_value else None

    def __repr__(self) -> str:
        return f"<{self.id}>"

    @property
    def id(self) -> str:
        return str(self.fields["id"])

    @property
    def type(self) -> str:
        return self.format_name(self.kind.graphql_type)

    @property
    def is_area(self) -> bool:
        return self.kind.name in ("groups", "projects")

    @property
    def area(self) -> Row:
        """The nearest group or project among the row and its ancestors."""
        return next(row for row in self.get_lineage() if row.is_area)

    def format_name(self, template: str) -> str:
        """Return `template` with the owner's type substituted: "{}Label" gives GroupLabel or ProjectLabel."""
        if "{}" not in template or self.owner is None:
            return template
        return template.format(self.owner.type.lower() if template == "{}Members" else self.owner.type)

    def get_lineage(self) -> Iterator[Row]:
        """Yield the row and then its ancestors, nearest first."""
        row: Row | None = self
        while row:
            yield row
            row = row.owner

    def get_list(self, name: str) -> list[Row]:
        return self[name] or []

    def get_children(self) -> list[Row]:
        lists = (value for value in self.fields.values() if isinstance(value, list))
        return [row for rows in lists for row in rows if isinstance(row, Row) and row.owner is self]
