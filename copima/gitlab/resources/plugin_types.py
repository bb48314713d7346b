"""The declarations of plugins' resources. They are plain data, so a mirror can store them and be read without plugins.

A stored declaration can come from someone else's mirror, so the constructors validate every name.
"""

import re
from collections.abc import Iterator, Mapping
from functools import reduce
from string import Formatter
from typing import Literal

from msgspec import Struct, field

from copima.gitlab.resources.added_fields import FIELD_PATH, PERSONAL_KINDS, add_path
from copima.gitlab.resources.types import Connection, ParentResource, PersonalKind, Resource, RestEndpoint, SelectionSet
from copima.records import Record, get_numeric_id

RESOURCE_NAME = re.compile(r"[a-z][a-z0-9_]{0,62}")
RESERVED_NAMES = ("all", "none", "gaps", "history", "manifest")
IDENTIFIER = re.compile(r"[A-Za-z]\w{0,99}", re.ASCII)
REST_PATH = re.compile(r"([\w-][\w.-]*|\{i?id\})(/([\w-][\w.-]*|\{i?id\}))*", re.ASCII)
MAX_FIELD_COUNT = 200


def _require_condition(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


class _PluginResource(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    # The name for --with, of the file NAME.jsonl, and of the SQL view.
    name: str
    fields: tuple[str, ...]
    # The field that identifies a record.
    key: str = "id"
    owners: tuple[Literal["Project", "Group"], ...] = ("Project",)
    # The kind of each field that can identify a person, by dotted path. None makes --pseudonymize reject the resource.
    personal_fields: Mapping[str, PersonalKind] | None = None

    def __post_init__(self) -> None:
        is_valid_name = RESOURCE_NAME.fullmatch(self.name) and self.name not in RESERVED_NAMES
        _require_condition(
            is_valid_name, f"name must be in snake_case, and none of {', '.join(RESERVED_NAMES)}: {self.name!r}"
        )
        _require_condition(IDENTIFIER.fullmatch(self.key), f"key must be the name of a field: {self.key!r}")
        is_list = not isinstance(self.fields, str) and len(self.fields) <= MAX_FIELD_COUNT
        _require_condition(is_list, f"fields must be a tuple of at most {MAX_FIELD_COUNT} names")
        for path in (*self.fields, *(self.personal_fields or ())):
            _require_condition(FIELD_PATH.fullmatch(path), f"{path!r} is not a field's name or a dotted path")
        _require_condition(
            self.owners and set(self.owners) <= {"Project", "Group"}, "owners must be a tuple of Project and Group"
        )
        for path, kind in (self.personal_fields or {}).items():
            _require_condition(
                kind in PERSONAL_KINDS, f"personal_fields: {path} must be one of {', '.join(PERSONAL_KINDS)}"
            )
            _require_condition(
                path != self.key or kind == "none", "key must not be personal, because gaps and the state have it"
            )


class GraphQLResource(_PluginResource, frozen=True, kw_only=True):
    """The nodes of a GraphQL connection of each project or group, such as `Project.terraformStates`."""

    connection: str
    node_type: str
    # The values are GraphQL literals: {"sort": "CREATED_ASC", "search": '"text"'}.
    arguments: Mapping[str, str] = field(default_factory=dict)
    # The connection has `count` and `updatedAfter`, and every change updates a node's `updatedAt`.
    is_incremental: bool = False
    # The field of the owner's `userPermissions` that is false if an empty list may be a denial.
    permission: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (self.connection, self.node_type, *self.arguments, *filter(None, [self.permission])):
            _require_condition(IDENTIFIER.fullmatch(name), f"{name!r} is not a GraphQL name")
        _require_condition(
            all(isinstance(argument, str) for argument in self.arguments.values()), "arguments must be GraphQL literals"
        )
        for path in self.personal_fields or ():
            is_selected = any(f"{each}.".startswith(f"{path}.") for each in (self.key, *self.fields))
            _require_condition(is_selected, f"personal_fields: {path} is not among the fields")
        self.create_resource()

    def create_resource(self) -> Resource:
        selection = reduce(add_path, (self.key, *self.fields), SelectionSet(self.node_type, {}))
        connections = tuple(
            Connection(
                owner,
                self.connection,
                selection,
                self.arguments,
                permission=self.permission,
                is_counted=self.is_incremental,
                first_page_size=30,
                is_incremental=self.is_incremental,
                has_unstable_order="sort" not in self.arguments,
            )
            for owner in dict.fromkeys(self.owners)
        )
        return Resource(self.name, "resources", connections, self.key, is_optional=True, is_plugin=True, role="")


def _extract_parent(record: Record) -> Iterator[Record]:
    yield record | {"numeric_id": get_numeric_id(str(record["id"]))}


class RestResource(_PluginResource, frozen=True, kw_only=True):
    """The rows of a REST list under each project or group. Records keep every field; `fields` are the SQL columns."""

    # The path after /projects/:id/ or /groups/:id/. With `parent`, {id} and {iid} are that record's values.
    path: str
    params: Mapping[str, str] = field(default_factory=dict)
    # The parent resource. The list is requested once for each of its records.
    parent: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_condition(
            REST_PATH.fullmatch(self.path), f"path must be relative, as in merge_requests/{{iid}}/x: {self.path!r}"
        )
        _require_condition(
            bool(self.placeholders) == bool(self.parent), "path needs {id} or {iid} if and only if parent is set"
        )
        _require_condition(not any("." in name for name in self.fields), "fields must be top-level names")

    @property
    def placeholders(self) -> set[str]:
        return {name for _, name, _, _ in Formatter().parse(self.path) if name}

    def create_resource(self) -> Resource:
        parent = ParentResource((self.parent,), _extract_parent) if self.parent else None
        path = self.path.replace("{id}", "{numeric_id}")
        return Resource(
            self.name,
            "resources",
            tuple(RestEndpoint(owner, path, self.params, parent=parent) for owner in dict.fromkeys(self.owners)),
            self.key,
            is_key_per_parent=bool(self.parent),
            fields=" ".join(dict.fromkeys((self.key, *self.fields))),
            is_optional=True,
            is_plugin=True,
            role="",
        )


type PluginResource = GraphQLResource | RestResource


class Extensions(Struct, omit_defaults=True):
    """The resources and fields that plugins and --fields add to the built-in resources."""

    resources: dict[str, GraphQLResource | RestResource] = field(default_factory=dict)
    # The added fields, in the text format of `AddedField`.
    fields: list[str] = field(default_factory=list)
