"""Converts the references that REST returns as integers into the global ids that the other views use."""

import re
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from copima.records import Record, get_numeric_id

GLOBAL_ID_PREFIX = "gid://gitlab/"
# A work item in a project is the same database row as its issue.
MODELS_BY_REST_TYPE = {"WorkItem": "Issue"}


@dataclass(frozen=True)
class Reference:
    # The field names on the path to the id. A list is traversed item by item.
    path: tuple[str, ...]
    # The model in the global id, or "" if the id joins without conversion.
    model: str = ""
    # The field of the record that names the model, if that varies.
    model_field: str = ""
    # A resource and a model. REST does not specify the model, so the area's records of that resource determine it.
    alternative: tuple[str, str] | None = None
    # The column that gets a copy of the id, because `path` leads into a JSON column.
    column: str = ""


def _declare_reference(path: str, model: str = "", **options: Any) -> Reference:
    return Reference(tuple(path.split(".")), model, **options)


_THREAD_EVENT = (_declare_reference("user.id", "User"), _declare_reference("resource_id", model_field="resource_type"))
_AUDIT_EVENT = (_declare_reference("author_id", "User"), _declare_reference("entity_id", model_field="entity_type"))
_ACCESS_LEVELS = ("push_access_levels", "merge_access_levels")
REFERENCES: dict[str, tuple[Reference, ...]] = {
    "merge_requests": (_declare_reference("sourceProjectId", "Project"),),
    "issues": (_declare_reference("parent.id", "Issue"),),
    "issue_links": (_declare_reference("workItem.id", "Issue"),),
    "issue_children": (_declare_reference("id", "Issue"),),
    "label_events": (
        *_THREAD_EVENT,
        _declare_reference("label.id", "GroupLabel", alternative=("labels", "ProjectLabel"), column="label_id"),
    ),
    "state_events": (*_THREAD_EVENT, _declare_reference("source_merge_request_id", "MergeRequest")),
    "milestone_events": (
        *_THREAD_EVENT,
        _declare_reference("milestone.id", "Milestone", column="milestone_id"),
        _declare_reference("milestone.project_id", "Project"),
        _declare_reference("milestone.group_id", "Group"),
    ),
    "deployments": (
        _declare_reference("user.id", "User"),
        _declare_reference("environment.id", column="environment_id"),
        _declare_reference("deployable.id", "Ci::Build", alternative=("jobs", "Ci::Bridge"), column="job_id"),
        _declare_reference("deployable.pipeline.id", "Ci::Pipeline", column="pipeline_id"),
        _declare_reference("deployable.user.id", "User"),
    ),
    "events": (_declare_reference("author_id", "User"), _declare_reference("target_id", model_field="target_type")),
    **dict.fromkeys(("audit_events", "project_audit_events", "instance_audit_events"), _AUDIT_EVENT),
    **dict.fromkeys(("branches", "tags"), (_declare_reference("commit.id", column="commit_id"),)),
    "commit_comments": (
        _declare_reference("notes.author.id", "User"),
        _declare_reference("notes.project_id", "Project"),
    ),
    "protected_branches": tuple(
        _declare_reference(f"{name}.{model.lower()}_id", model)
        for name in _ACCESS_LEVELS
        for model in ("User", "Group")
    ),
    **dict.fromkeys(("project_features", "approval_settings"), (_declare_reference("id", "Project"),)),
    "shares": (_declare_reference("group_id", "Group"),),
    **dict.fromkeys(("personal_access_tokens", "access_tokens"), (_declare_reference("user_id", "User"),)),
    "approval_rules": (_declare_reference("users.id", "User"), _declare_reference("groups.id", "Group")),
}


def collect_alternative_ids(view: str, read_lines: Callable[[str], Iterable[bytes]]) -> dict[str, set[str]]:
    """Return the numeric ids by model. `read_lines` returns a resource's lines in the area being converted."""
    ids = {}
    for resource, model in filter(None, (each.alternative for each in REFERENCES.get(view, ()))):
        pattern = re.compile(rb'"gid://gitlab/%s/(\d+)"' % model.encode())
        ids[model] = {match[1].decode() for text in read_lines(resource) if (match := pattern.search(text))}
    return ids


def convert_references(view: str, record: Record, alternative_ids: Mapping[str, Container[str]]) -> None:
    """Convert the references in `record` in place. `alternative_ids` has the area's numeric ids by model."""
    for reference in REFERENCES[view]:
        *parents, name = reference.path
        model = str(record.get(reference.model_field) or "") if reference.model_field else reference.model
        for owner in _find_objects(record, parents):
            if model and (numeric_id := _get_unconverted_id(owner, name)):
                is_alternative = reference.alternative and numeric_id in alternative_ids[reference.alternative[1]]
                actual_model = reference.alternative[1] if reference.alternative and is_alternative else model
                owner[name] = f"{GLOBAL_ID_PREFIX}{MODELS_BY_REST_TYPE.get(actual_model, actual_model)}/{numeric_id}"
            if reference.column:
                record[reference.column] = owner.get(name)


def _find_objects(value: object, path: list[str]) -> list[Record]:
    if isinstance(value, list):
        return [found for item in value for found in _find_objects(item, path)]
    if not isinstance(value, dict):
        return []
    return _find_objects(value.get(path[0]), path[1:]) if path else [value]


def _get_unconverted_id(owner: Record, name: str) -> str | None:
    value = owner.get(name)
    if isinstance(value, int):
        return str(value) if value > 0 else None  # an audit event's author -1 is the system
    is_work_item = isinstance(value, str) and value.startswith(f"{GLOBAL_ID_PREFIX}WorkItem/")
    # A group's work item is an epic.
    return get_numeric_id(str(value)) if is_work_item and "/groups/" not in str(owner.get("webUrl")) else None
