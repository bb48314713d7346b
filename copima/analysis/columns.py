"""The schema of each view. It is derived from the resource declarations, so it is identical for every mirror."""

import re
from collections.abc import Mapping

from copima.analysis.references import REFERENCES
from copima.gitlab.resources import GRAPHQL_SOURCES, PARENT_RESOURCES, RESOURCES
from copima.gitlab.resources.access import APPROVAL_RULE_LISTS, APPROVAL_SETTING_FIELDS, MERGE_SETTINGS
from copima.gitlab.resources.types import Nested, Resource, SelectionSet
from copima.storage.paths import HISTORY

# The name of a SQL type, a struct, or a list of structs.
ColumnType = str | dict[str, "ColumnType"] | list["ColumnType"]
StructType = dict[str, ColumnType]

GAPS_VIEW = "gaps"
AREA_COLUMN, AREA_PATH_COLUMN, PARENT_COLUMN, EXTRA_COLUMN = "_area", "_area_path", "_parent", "_extra"
OTHER_FILE_FIELDS = {
    GAPS_VIEW: "fullPath resource key reason detail code seenAt",
    HISTORY: "resource change seenAt record",
}

# Each word is a snake_case suffix of a field name: "at" matches createdAt and created_at. The longest suffix applies.
SUFFIXES_BY_TYPE = {
    "VARCHAR": "id name username title description path url email state status type kind body message sha ref branch "
    "source target color visibility visibility_level string_value bio location organization mode key slug content "
    "format version action scope resource reason detail change sha256 _file diff encoding tier summary severity "
    "source_commit code vendor plain_data url_to_repo access_level",
    "VARCHAR[]": "topics ids",
    "BIGINT": "iid count size weight line position integer_value time_estimate time_spent additions deletions total "
    "sequence offset_minutes",
    "DOUBLE": "duration coverage share",
    "BOOLEAN": "enabled archived bot system internal resolvable resolved confidential draft retried allow_failure "
    "merged protected default empty exists active locked masked hidden raw binary truncated new_file "
    "renamed_file deleted_file individual_note allow_force_push required on_default_branch from_mr_description",
    "TIMESTAMPTZ": "at authored_date committed_date",
    "DATE": "due_date start_date",
}
TYPES_BY_SUFFIX = {suffix: type_name for type_name, suffixes in SUFFIXES_BY_TYPE.items() for suffix in suffixes.split()}


def _declare_columns(column_type: ColumnType, names: str) -> StructType:
    return dict.fromkeys(names.split(), column_type)


# By view: the columns whose types cannot be inferred from their names.
_TOKEN_TYPES: StructType = {"scopes": "VARCHAR[]", "revoked": "BOOLEAN"}
DECLARED_TYPES: dict[str, StructType] = {
    "groups": {"shareWithGroupLock": "BOOLEAN"},
    "users": {
        **_declare_columns("BOOLEAN", "human confirmed isAdmin external twoFactorEnabled"),
        **_declare_columns("TIMESTAMPTZ", "confirmedAt lastSignInAt"),
        "email": "VARCHAR",
        "lastActivityOn": "DATE",
        "identityProviders": "VARCHAR[]",
    },
    "shares": {"group_access_level": "BIGINT"},
    "personal_access_tokens": _TOKEN_TYPES,
    "access_tokens": {**_TOKEN_TYPES, "access_level": "BIGINT"},
    "deploy_tokens": _TOKEN_TYPES,
    "deploy_keys": {"can_push": "BOOLEAN"},
    "approval_rules": {
        **_declare_columns("BOOLEAN", "applies_to_all_protected_branches contains_hidden_groups"),
        **{name: [_declare_columns("VARCHAR", fields)] for name, fields in APPROVAL_RULE_LISTS.items()},
        "approvals_required": "BIGINT",
    },
    "approval_settings": _declare_columns("BOOLEAN", APPROVAL_SETTING_FIELDS),
    "merge_settings": {name: "BOOLEAN" for name in MERGE_SETTINGS.fields if name != "id"},
    "group_settings": {
        **_declare_columns("VARCHAR", "projectCreationLevel subgroupCreationLevel"),
        "requireTwoFactorAuthentication": "BOOLEAN",
        "twoFactorGracePeriod": "BIGINT",
    },
}
REST_OBJECT_FIELDS = {"stats": "additions deletions total", "user": "id username"}
# GraphQL returns these as plain lists of objects, which cannot be inferred from a selection.
LIST_FIELDS = ("languages",)
# TIMESTAMPTZ has no time zone, so the UTC offset of each of these gets a column of its own.
UTC_OFFSET_COLUMNS = {
    **dict.fromkeys(("authored_date", "authoredDate"), "authored_offset_minutes"),
    **dict.fromkeys(("committed_date", "committedDate"), "committed_offset_minutes"),
}


def _infer_scalar_type(name: str) -> ColumnType:
    words = re.sub("(?=[A-Z])", "_", name).lower().split("_")
    suffixes = ("_".join(words[start:]) for start in range(len(words)))
    return next((TYPES_BY_SUFFIX[suffix] for suffix in suffixes if suffix in TYPES_BY_SUFFIX), "JSON")


def _infer_field_types(names: str) -> StructType:
    return {
        name: _infer_field_types(REST_OBJECT_FIELDS[name]) if name in REST_OBJECT_FIELDS else _infer_scalar_type(name)
        for name in names.split()
    }


def _infer_struct_type(fields: Mapping[str, SelectionSet | Nested | None]) -> StructType:
    struct: StructType = {}
    for name, field in fields.items():
        if field is None:
            struct[name] = _infer_scalar_type(name)
        elif isinstance(field, SelectionSet):
            struct[name] = (
                [_infer_struct_type(field.fields)] if name in LIST_FIELDS else _infer_struct_type(field.fields)
            )
        elif not field.resource:
            item_type = _infer_struct_type(field.selection.fields) or _infer_scalar_type(name)
            struct[name] = [item_type] if field.is_paginated else item_type
    return struct


def _infer_columns(resource: Resource) -> StructType:
    columns = _infer_field_types(
        " ".join(other.fields for other in RESOURCES.values() if other.file_stem == resource.name)
    )
    for source in GRAPHQL_SOURCES.values():
        if source.resource is resource:
            columns |= _infer_struct_type(source.connection.selection.fields)
    columns |= DECLARED_TYPES.get(resource.name, {})
    columns.setdefault(resource.key, _infer_scalar_type(resource.key))
    columns |= {UTC_OFFSET_COLUMNS[name]: "BIGINT" for name in columns if name in UTC_OFFSET_COLUMNS}
    for reference in REFERENCES.get(resource.name, ()):
        if reference.column or len(reference.path) == 1:
            columns[reference.column or reference.path[0]] = "VARCHAR"
    has_parent = resource.name in PARENT_RESOURCES or resource.is_per_parent
    return columns | ({PARENT_COLUMN: "VARCHAR"} if has_parent else {})


def format_sql_type(column_type: ColumnType) -> str:
    if isinstance(column_type, dict):
        return (
            "STRUCT("
            + ", ".join(f'"{name}" {format_sql_type(field_type)}' for name, field_type in column_type.items())
            + ")"
        )
    return column_type if isinstance(column_type, str) else format_sql_type(column_type[0]) + "[]"


def list_stored_resources() -> list[str]:
    """Return the resources that have files. Plugins can add resources, so the list is not a constant."""
    return [name for name, resource in RESOURCES.items() if resource.file_stem == name]


def list_file_views() -> list[str]:
    """Return the views that have a row for each line of their files."""
    return [*list_stored_resources(), *OTHER_FILE_FIELDS]


def get_view_columns(view: str) -> StructType:
    columns = (
        _infer_field_types(OTHER_FILE_FIELDS[view]) if view in OTHER_FILE_FIELDS else _infer_columns(RESOURCES[view])
    )
    return columns | {AREA_COLUMN: "VARCHAR", AREA_PATH_COLUMN: "VARCHAR", EXTRA_COLUMN: "JSON"}
