"""The record types of the optional resources. The derived field `record_key` is a row's key in a mirror."""

import hashlib
from collections.abc import Callable
from typing import Any

from copima.demo.git import Commit, Repository
from copima.demo.record_types import create_titled_defaults, create_web_url_getter, declare_record_type
from copima.demo.rows import EXTERNAL_URL, RECORD_TYPES, Fields, Row
from copima.demo.world import USER_FIELDS

ID_OFFSET = 1_000_000
THREAD_EVENT_RESOURCES = ("label_events", "state_events", "milestone_events")


def declare_optional_type(resource: str, graphql_type: str, defaults: Callable[[Row], Fields], **options: Any) -> None:
    """Declare an optional record type. Without `model_name` it is a REST resource, whose key is the numeric id."""
    get_key = (lambda row: row.id) if "model_name" in options else (lambda row: str(row.number))
    options.setdefault("record_key", get_key)
    declare_record_type(resource, graphql_type, defaults, is_optional=True, **options)


def add_id_offset(offset: int, defaults: Callable[[Row], Fields]) -> Callable[[Row], Fields]:
    """Wrap `defaults` to add `offset` to each id, for a type that shares its id sequence with another."""

    def assign_offset_id(row: Row) -> Fields:
        row.number += offset
        row.fields["id"] = f"{row.id.rpartition('/')[0]}/{row.number}"
        return defaults(row)

    return assign_offset_id


def hash_row_id(row: Row) -> str:
    return hashlib.sha1(row.id.encode()).hexdigest()


def get_merge_request_commits(merge_request: Row) -> list[Commit]:
    git: Repository = merge_request.area["git"]
    if not merge_request["diffHeadSha"]:
        return []
    base = (merge_request["diffRefs"] or {}).get("baseSha") or merge_request["targetBranch"]
    return git.list_commits(git.resolve_ref(merge_request["diffHeadSha"]), git.resolve_ref(base))


def get_changed_files(merge_request: Row) -> list[Fields]:
    changes = {
        path: content
        for commit in reversed(get_merge_request_commits(merge_request))
        for path, content in commit.changes.items()
    }
    return [
        {"path": path, "additions": (content or b"").count(b"\n"), "deletions": 0} for path, content in changes.items()
    ]


def get_snippet_blobs(snippet: Row) -> list[Fields]:
    files: dict[str, bytes] = snippet["files"] or {snippet["fileName"]: b"make run\n"}
    return [
        {"path": path, "size": len(data), "binary": b"\0" in data}
        | {"rawPlainData": None if b"\0" in data else data.decode(errors="replace")}
        for path, data in files.items()
    ]


RECORD_TYPES["merge_requests"].derived_fields["diffStats"] = get_changed_files
RECORD_TYPES["issues"].derived_fields["children"] = lambda issue: [
    other for other in issue.area.get_list("issues") if other["parent"] is issue
]
RECORD_TYPES["snippets"].derived_fields["blobs"] = get_snippet_blobs
RECORD_TYPES["jobs"].derived_fields["log"] = lambda job: (
    f"\x1b[0KRunning {job['name']} as job {job.number}\r\n".encode()
)

declare_optional_type(
    "personal_snippets",
    "Snippet",
    add_id_offset(ID_OFFSET, RECORD_TYPES["snippets"].get_defaults),
    model_name="PersonalSnippet",
    default_sort="id_desc",
    blobs=get_snippet_blobs,
    webUrl=lambda row: f"{EXTERNAL_URL}/-/snippets/{row.number}",
    rawUrl=lambda row: row["webUrl"] + "/raw",
)
declare_optional_type(
    "snippet_notes",
    "Note",
    add_id_offset(ID_OFFSET, RECORD_TYPES["notes"].get_defaults),
    model_name="Note",
    list_field="notes",
    **RECORD_TYPES["notes"].derived_fields,
)
declare_optional_type(
    "issue_links",
    "LinkedWorkItemType",
    lambda row: {"linkType": "relates_to"},
    model_name="WorkItems::RelatedWorkItemLink",
)
declare_optional_type(
    "closing_merge_requests",
    "WorkItemClosingMergeRequest",
    lambda row: {"fromMrDescription": True},
    model_name="MergeRequestsClosingIssues",
    list_field="closingMergeRequests",
)
declare_optional_type(
    "timelogs", "Timelog", lambda row: {"timeSpent": 3600, "spentAt": row["createdAt"]}, model_name="Timelog"
)
declare_optional_type(
    "iterations",
    "Iteration",
    create_titled_defaults(
        "Sprint", state="current", iterationCadence={"id": "gid://gitlab/Iterations::Cadence/1", "title": "Sprints"}
    ),
    model_name="Iteration",
    sequence=lambda row: int(row["iid"]),
    webUrl=create_web_url_getter("iterations", "number"),
)
declare_optional_type(
    "packages",
    "Package",
    lambda row: {"name": "client", "version": f"1.{row['iid']}.0", "packageType": "PYPI", "status": "DEFAULT"},
    model_name="Packages::Package",
)
declare_optional_type(
    "ci_variables",
    "Ci{}Variable",
    lambda row: (
        {"key": f"DEPLOY_KEY_{row['iid']}", "value": f"secret-value-{row.number}", "variableType": "ENV_VAR"}
        | {"environmentScope": "*", "protected": False, "masked": True, "hidden": False, "raw": False}
    ),
    model_name="Ci::Variable",
    list_field="ciVariables",
    default_sort="id_desc",
)
declare_optional_type(
    "vulnerabilities",
    "Vulnerability",
    create_titled_defaults("Vulnerability", state="DETECTED", severity="HIGH", reportType="SAST"),
    model_name="Vulnerability",
    detectedAt=lambda row: row["createdAt"],
    scanner=lambda row: {"name": "Semgrep", "vendor": "GitLab"},
    primaryIdentifier=lambda row: {"name": "CWE-79", "externalType": "cwe", "externalId": "79"},
    webUrl=create_web_url_getter("security/vulnerabilities", "number"),
)

declare_optional_type("label_events", "ResourceLabelEvent", lambda row: {"action": "add"})
declare_optional_type("state_events", "ResourceStateEvent", lambda row: {"state": "closed", "sourceCommit": None})
declare_optional_type("milestone_events", "ResourceMilestoneEvent", lambda row: {"action": "add"})
declare_optional_type("commit_comments", "Note", lambda row: {"body": f"Comment {row.number}"}, record_key=hash_row_id)
declare_optional_type(
    "wikis",
    "WikiPage",
    lambda row: {"slug": f"page-{row['iid']}", "format": "markdown", "content": "# Welcome\n", "encoding": "UTF-8"},
    record_key=lambda row: row["slug"],
    title=lambda row: row["slug"].rpartition("/")[2],
)
declare_optional_type(
    "attachments",
    "Upload",
    lambda row: {
        "secret": hash_row_id(row)[:32],
        "name": "screenshot.png",
        "content": b"\x89PNG\r\n\x00%d" % row.number,
    },
    record_key=lambda row: f"{row['secret']}/{row['name']}",
    link=lambda row: f"[{row['name']}](/uploads/{row['record_key']})",
)
declare_optional_type(
    "environments",
    "Environment",
    lambda row: {"name": f"review-{row['iid']}", "state": "available", "tier": "development", "externalUrl": None},
    slug=lambda row: row["name"],
)
declare_optional_type(
    "deployments", "Deployment", lambda row: {"ref": "main", "sha": hash_row_id(row), "status": "success"}
)
declare_optional_type("events", "Event", lambda row: {"actionName": "joined", "targetType": None, "targetId": None})
declare_optional_type(
    "protected_branches",
    "ProtectedBranch",
    lambda row: {"name": f"release-{row['iid']}", "allowForcePush": False},
    list_field="protectedBranches",
    record_key=lambda row: row["name"],
)
declare_optional_type(
    "project_audit_events",
    "AuditEvent",
    add_id_offset(ID_OFFSET, RECORD_TYPES["audit_events"].get_defaults),
    list_field="auditEvents",
)
declare_optional_type(
    "instance_audit_events", "AuditEvent", add_id_offset(2 * ID_OFFSET, RECORD_TYPES["audit_events"].get_defaults)
)

USER_FIELDS.update(dict.fromkeys((*THREAD_EVENT_RESOURCES, "timelogs", "deployments"), "user"))
USER_FIELDS.update(dict.fromkeys(("personal_snippets", "snippet_notes", "commit_comments", "events"), "author"))
USER_FIELDS.update(dict.fromkeys(("project_audit_events", "instance_audit_events"), "author"))
