"""Declares each REST list that is compared with the mirror. To add a comparison, add a ListCheck to PROJECT_CHECKS."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from copima.records import Record, get_numeric_id
from copima.verification.mirror_reader import Project, SampledMirror

KeyedRecords = Iterable[tuple[str, Record]]
# Only a stored issue of these types is expected in the REST list. Newer work item types can be absent from it.
REST_ISSUE_TYPES = ("ISSUE", "INCIDENT", "TEST_CASE", "TASK")
CHILD_PIPELINE_SOURCE = "parent_pipeline"


def parse_timestamp(text: Any) -> datetime:
    """Parse `text` and truncate it to seconds, since GraphQL omits the milliseconds that REST has."""
    return datetime.fromisoformat(text).replace(microsecond=0)


def normalize_text(value: Any) -> str:
    return str(value).lower()


@dataclass(frozen=True)
class Field:
    mirror_path: str  # dotted
    rest_name: str
    normalize: Callable[[Any], Any] = str
    is_free_text: bool = False  # pseudonymization can change it

    def get_mirror_value(self, record: Record) -> Any:
        value: Any = record
        for name in self.mirror_path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return self._normalize_value(value)

    def get_rest_value(self, row: Record) -> Any:
        return self._normalize_value(row.get(self.rest_name))

    def _normalize_value(self, value: Any) -> Any:
        try:
            return None if value is None else self.normalize(value)
        except TypeError, ValueError:
            return None


def index_by_id(records: Iterable[Record]) -> KeyedRecords:
    return ((get_numeric_id(str(record["id"])), record) for record in records)


def index_by_user_id(members: Iterable[Record]) -> KeyedRecords:
    """Index `members` by user id, as REST does. REST omits pending invitations, which have no user."""
    return ((get_numeric_id(str(member["user"]["id"])), member) for member in members if member.get("user"))


def index_by_access_level(members: Iterable[Record]) -> KeyedRecords:
    """Number the members within each access level. This compares their counts if user ids are pseudonyms."""
    counts: Counter[int] = Counter()
    for member in sorted(members, key=lambda member: member.get("created_at") or ""):
        if level := ACCESS_LEVEL.get_rest_value(member) or (
            member.get("user") and ACCESS_LEVEL.get_mirror_value(member)
        ):
            counts[level] += 1
            yield f"{counts[level]} of access level {level}", member


@dataclass(frozen=True)
class ListCheck:
    resource: str
    route: str  # relative to /api/v4/projects/:id/
    fields: tuple[Field, ...]
    parameters: Mapping[str, str] = field(default_factory=dict)
    # The field that `parameters` sort by, ascending. With it, single pages of a long list can be compared.
    sort_field: Field | None = None
    # A field that is unique within a project, so that two records with one value prove an error.
    unique_field: Field | None = None
    # False for a stored record that REST would not list, even if it exists.
    is_listed: Callable[[Record], bool] = lambda _: True
    index_records: Callable[[Iterable[Record]], KeyedRecords] = index_by_id
    index_rows: Callable[[Iterable[Record]], KeyedRecords] = index_by_id
    has_notes: bool = False
    # A GraphQL connection of Project and its fields. It dates a mismatched row if REST has no updated_at.
    timestamp_connection: tuple[str, str] | None = None
    # The source of the records, if it is not the stored resource: a SQL view, for example.
    read_records: Callable[[SampledMirror, Project], Iterable[Record]] | None = None

    def load_records(self, reader: SampledMirror, project: Project) -> Iterable[Record]:
        return self.read_records(reader, project) if self.read_records else reader.read_records(project, self.resource)


ID = Field("id", "id", lambda value: int(get_numeric_id(str(value))))
IID = Field("iid", "iid", int)
TITLE = Field("title", "title", is_free_text=True)
STATE = Field("state", "state", normalize_text)
CREATED_AT = Field("createdAt", "created_at", parse_timestamp)
UPDATED_AT = Field("updatedAt", "updated_at", parse_timestamp)
ACCESS_LEVEL = Field("accessLevel.integerValue", "access_level", int)
LABEL_TITLE = Field("title", "name", is_free_text=True)
OLDEST_FIRST = {"order_by": "created_at", "sort": "asc"}
THREAD_FIELDS = (IID, TITLE, STATE, CREATED_AT, UPDATED_AT)

ISSUES = ListCheck(
    "issues",
    "issues",
    (*THREAD_FIELDS, Field("confidential", "confidential", bool)),
    OLDEST_FIRST,
    CREATED_AT,
    IID,
    is_listed=lambda record: record.get("type", "ISSUE") in REST_ISSUE_TYPES,
    has_notes=True,
)
MERGE_REQUESTS = ListCheck(
    "merge_requests",
    "merge_requests",
    (*THREAD_FIELDS, Field("targetBranch", "target_branch", is_free_text=True)),
    OLDEST_FIRST,
    CREATED_AT,
    IID,
    has_notes=True,
)
PIPELINES = ListCheck(
    "pipelines",
    "pipelines",
    (IID, Field("status", "status", normalize_text), Field("sha", "sha"), UPDATED_AT),
    {"order_by": "id", "sort": "asc"},
    ID,
    IID,
    is_listed=lambda record: (
        record["source"] != CHILD_PIPELINE_SOURCE if "source" in record else not record.get("upstream")
    ),
)
# REST lists child pipelines only if they are requested alone (app/finders/ci/pipelines_finder.rb).
CHILD_PIPELINES = replace(
    PIPELINES,
    parameters={**PIPELINES.parameters, "source": CHILD_PIPELINE_SOURCE},
    is_listed=lambda record: record.get("source") == CHILD_PIPELINE_SOURCE,
)
MEMBERS = ListCheck(
    "members",
    "members",
    (ACCESS_LEVEL,),
    is_listed=lambda record: "/ProjectMember/" in str(record["id"]),
    index_records=index_by_user_id,
    timestamp_connection=(
        "projectMembers(first: 100, relations: [DIRECT])",
        "updatedAt user { id } accessLevel { integerValue }",
    ),
)
LABELS = ListCheck(
    "labels",
    "labels",
    (LABEL_TITLE, Field("color", "color", normalize_text)),
    {"include_ancestor_groups": "false"},
    unique_field=LABEL_TITLE,
    is_listed=lambda record: not record.get("archived"),
    timestamp_connection=("labels(first: 100)", "id updatedAt"),
)
MILESTONES = ListCheck("milestones", "milestones", (IID, TITLE, STATE, UPDATED_AT), unique_field=IID)
NOTES = ListCheck(
    "notes",
    "",  # depends on the thread
    (Field("body", "body", is_free_text=True), Field("system", "system", bool), CREATED_AT),
    OLDEST_FIRST,
    CREATED_AT,
    # Work items also have synthetic notes for label and state events, whose ids are hashes.
    is_listed=lambda record: get_numeric_id(str(record["id"])).isdecimal(),
)
PROJECT_CHECKS = (ISSUES, MERGE_REQUESTS, PIPELINES, CHILD_PIPELINES, MEMBERS, LABELS, MILESTONES)


def adapt_check(check: ListCheck, reader: SampledMirror) -> ListCheck:
    """Return `check` without the comparisons that do not apply to the mirror of `reader`."""
    if check is MEMBERS and reader.has_inherited_members:
        # The mirror then stores a direct member once, possibly as an inherited member with a higher access level.
        check = replace(check, fields=())
        if reader.is_pseudonymized:
            return replace(check, index_records=lambda _: (), index_rows=lambda _: ())
    elif check is MEMBERS and reader.is_pseudonymized:
        check = replace(check, index_records=index_by_access_level, index_rows=index_by_access_level)
    if reader.is_pseudonymized:
        check = replace(check, fields=tuple(field for field in check.fields if not field.is_free_text))
    return check
