"""The types with which resources are declared. The crawler's engine depends on these, not on specific resources."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from dataclasses import field as default
from functools import cached_property
from typing import Literal, NamedTuple

from copima.config.options import Step
from copima.gitlab.areas import AreaInfo
from copima.records import AreaType, Record

# The values are GraphQL literals: {"sort": "CREATED_ASC", "source": '"push"'}.
Arguments = Mapping[str, str]
# The content of an added field: no personal data, one form of a user's identity, prose, or data to omit.
PersonalKind = Literal["none", "id", "username", "name", "email", "text", "remove"]


@dataclass(frozen=True)
class Locator:
    """How to select one row again, to paginate a list inside it: issue(id: …), or pipeline(iid: …) in its project."""

    field: str
    key: str = "id"
    is_under_area: bool = False
    # The field is a connection that takes a list, as snippets(ids: […]) does.
    takes_list: bool = False


WORK_ITEM_LOCATOR = Locator("workItem")


@dataclass(frozen=True, eq=False)
class SelectionSet:
    """The fields to select on one GraphQL type. The value None is a scalar."""

    type: str
    fields: Mapping[str, SelectionSet | Nested | None]
    locator: Locator | None = None

    @property
    def key(self) -> str:
        """The first field, which identifies a row."""
        return next(iter(self.fields))


@dataclass(frozen=True)
class Widget:
    """The widget in which a work item has a field. For an issue, select the work item with the same numeric id."""

    type: str
    name: str


@dataclass(frozen=True)
class Nested:
    """A connection inside a row. It becomes a list in the record or, if `resource` is set, records of their own."""

    selection: SelectionSet
    page_size: int = 100
    args: Arguments = default(default_factory=dict)
    resource: str | None = None
    widget: Widget | None = None
    # False for a plain list or, in a widget, for an object or a scalar.
    is_paginated: bool = True


def select_fields(
    type_name: str, scalars: str, locator: Locator | None = None, /, **others: SelectionSet | Nested
) -> SelectionSet:
    return SelectionSet(type_name, {**dict.fromkeys(scalars.split()), **others}, locator)


SCALAR = select_fields("", "")


@dataclass(frozen=True, eq=False)
class Connection:
    """One GraphQL list that returns a resource's records."""

    owner: str
    field: str
    selection: SelectionSet
    args: Arguments = default(default_factory=dict)
    # The argument that distinguishes this list from another one of the same field. Without it, this one is redundant.
    variant: str = ""
    # The owner's field that is false if the feature is disabled. The list is then empty, without an error.
    feature_enabled_field: str = ""
    # The field of the owner's `userPermissions` that is false if an empty list may be a denial.
    permission: str = ""
    # Without a token, GitLab omits the rows and returns no error.
    requires_token: bool = False
    # The feature can be restricted to members, and only the response for `access_check_path` reveals that.
    may_be_members_only: bool = False
    # By field: the service of the instance that it needs. While that is disabled, the field causes HTTP 500.
    required_services: Mapping[str, str] = default(default_factory=dict)
    # The REST list that returns 403 in the cases where this one is empty because the account may not read it.
    access_check_path: str = ""
    # Count the rows first, because the list is often empty and has a high complexity.
    is_counted: bool = False
    first_page_size: int = 100
    # "created" or "updated": the time filter with which a long list is split into windows.
    window_filter: str = ""
    # The list has the argument updatedAfter, so --since applies to it.
    accepts_since: bool = False
    # In addition, a change to a row updates its updatedAt, so a sync requests only the changed rows.
    is_incremental: bool = False
    # Fields of open rows that change while updatedAt does not.
    volatile_fields: tuple[str, ...] = ()
    # Rows whose id does not contain this text belong to another area.
    id_marker: str = ""
    # The list is sorted by an editable field, so a row can move between two pages.
    has_unstable_order: bool = False
    # One object or a plain list, instead of a connection.
    is_single: bool = False
    # The list is requested only by a step's own code, with its own arguments.
    is_on_demand: bool = False
    # The list is requested from a server that lacks this other field of the same owner.
    replaces_field: str = ""
    # For a list of the whole instance: the argument that limits it to the token's user when the scope is narrowed.
    user_argument: str = ""


def _list_record(record: Record) -> Iterable[Record]:
    return [record]


@dataclass(frozen=True)
class ParentResource:
    """Declares that an endpoint is requested once for each stored record of other resources."""

    resources: tuple[str, ...]
    # Returns the parents in a record. Each has an `id`, and the values of the placeholders in the endpoint's path.
    extract_parents: Callable[[Record], Iterable[Record]] = _list_record
    # The response does not change while the parent's values do not, unless the parent has `is_growing`.
    is_immutable: bool = False
    # The response is also the same for every account, and wherever the project is moved.
    is_content: bool = False
    # No two records yield the same parent, so the ids need not be kept in memory.
    is_unique: bool = False
    # A parent whose id is a key of this resource is not requested.
    excluded_resource: str = ""


class TruncationTally(NamedTuple):
    """The truncation evidence accumulated from the pages of one list."""

    line_count: int = 0
    has_truncated_row: bool = False
    has_rename: bool = False


class ListedFile(NamedTuple):
    """The file that a row of a list describes."""

    # The paths to request, in order while the response is 404. Without any, the file cannot be downloaded.
    api_paths: tuple[str, ...]
    # The file's path under @RESOURCE/ in the area's directory. Different content has a different path.
    stored_names: tuple[str, ...]
    size: int | None = None
    # The name of a hash algorithm, and the hexadecimal digest.
    checksum: tuple[str, str] | None = None


@dataclass(frozen=True, eq=False)
class RestEndpoint:
    """One REST list that returns a resource's records. The path follows /api/v4/ and the owner's own path."""

    owner: AreaType
    path: str
    params: Mapping[str, str] = default(default_factory=dict)
    variant: str = ""
    # For a list whose rows never change: the parameter that selects those created since a time. `after` takes a date.
    since_param: str = ""
    # The parameters that make a refetch bypass the server's cache of the first fetch.
    refetch_params: Mapping[str, str] = default(default_factory=dict)
    # The parameters to use if the server rejects or cannot serve `params`.
    fallback_params: Mapping[str, str] | None = None
    is_on_demand: bool = False
    is_enterprise: bool = False
    # From Developer up to this access level, the response contains only the account's own rows, without an error.
    complete_from_level: int = 0
    # One object, or a list that is not paginated.
    is_single: bool = False
    parent: ParentResource | None = None
    # The response is a file, which is stored under this path in the area's directory and described by a record.
    download_path: str = ""
    # The response that indicates that the file does not exist, which is not a gap.
    absent_response: Literal["", "empty", "404"] = ""
    # The maximum number of days between created_after and created_before.
    window_days: int = 0
    # Takes the parent, a page's rows and the tally of the earlier pages. Returns the new tally and, if the list would
    # be incomplete if it ended here, a description of the omitted data.
    check_truncation: Callable[[Record, list[Record], TruncationTally], tuple[TruncationTally, str]] | None = None
    # For rows that do not correspond to records one to one: the field that each row has, and a function that takes the
    # parent, a page's rows and whether that is the only page, and returns the records.
    row_key: str = ""
    convert_page: Callable[[Record, list[Record], bool], list[Record]] | None = None
    # Each row describes a file to download. Takes the parent, the row, their area and the instance's base URLs.
    locate_file: Callable[[Record, Record, AreaInfo, tuple[str, ...]], ListedFile] | None = None


class ScopeReference(NamedTuple):
    """The group, project or personal namespace that an instance-level record refers to."""

    area_id: str = ""
    namespace: str = ""


def _keep_record(record: Record) -> Record:
    return record


@dataclass(frozen=True, eq=False)
class Resource:
    """One type of record, stored as NAME.jsonl. A resource without sources is nested in other resources' rows."""

    name: str
    step: Step
    sources: tuple[Connection | RestEndpoint, ...] = ()
    key: str = "id"
    # The key is unique only among the records with the same _parent.
    is_key_per_parent: bool = False
    # The field that identifies a record within its area if `key` differs between two APIs.
    alternate_key: str = ""
    # The parent resource of which several records can list the same record of this one.
    shared_parent_resource: str = ""
    # Converts a row into the stored record.
    normalize: Callable[[Record], Record] = _keep_record
    # For an instance-level list: returns the area that a record refers to, so that a narrowed scope can be applied.
    get_scope_reference: Callable[[Record], ScopeReference] | None = None
    # The main fields of a REST resource, for the manual and the SQL views. Records keep every field.
    fields: str = ""
    is_enterprise: bool = False
    requires_token: bool = False
    # The records are never deleted. A record that is no longer listed has expired.
    is_append_only: bool = False
    # The records are Git refs, from which the other resources of the repository are derived.
    is_ref_list: bool = False
    # The resources whose titles this resource's records repeat.
    denormalized_resources: tuple[str, ...] = ()
    # The resource is fetched only on request, together with its dependencies.
    is_optional: bool = False
    dependencies: tuple[str, ...] = ()
    # The resources to whose records this resource adds fields.
    adds_to: tuple[str, ...] = ()
    # A per-parent resource with the same endpoint and parents. If both are selected, one request serves both.
    shares_responses_with: str = ""
    # The resource contains the contents of files, in which identities cannot be replaced.
    is_raw: bool = False
    # The resource is declared by a plugin, or by a mirror that a plugin has written to.
    is_plugin: bool = False
    # The resource is part of a backup. `--with all` omits it from a pseudonymized mirror, instead of failing.
    is_backup: bool = False
    # For the manual: the lowest role that can read it in a private area, and its cost if that is unusual.
    role: str = "Guest"
    cost: str = ""

    @property
    def file_stem(self) -> str:
        """The name of the resource's data file, without .jsonl. A resource that only adds fields has no own file."""
        return self.adds_to[0] if self.adds_to and not self.sources else self.name

    @cached_property
    def parent_resources(self) -> frozenset[str]:
        """The parent resources. This resource needs one request for each of their records."""
        endpoints = (source for source in self.sources if isinstance(source, RestEndpoint))
        return frozenset(name for endpoint in endpoints if endpoint.parent for name in endpoint.parent.resources)

    @property
    def is_per_parent(self) -> bool:
        return bool(self.parent_resources)

    @cached_property
    def is_batched(self) -> bool:
        return any(isinstance(source, Connection) for source in self.sources)

    @cached_property
    def accepts_since(self) -> bool:
        return any(
            isinstance(each, Connection) and (each.accepts_since or each.is_incremental) for each in self.sources
        )
