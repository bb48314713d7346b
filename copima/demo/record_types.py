"""The record types of the default resources, with their default and derived field values."""

import hashlib
from collections import Counter
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from copima.demo.git import Repository
from copima.demo.permissions import get_feature_access_level
from copima.demo.rows import EXTERNAL_URL, RECORD_TYPES, Fields, RecordType, Row

ACCESS_LEVEL_NAMES = {
    0: "NO_ACCESS",
    10: "GUEST",
    15: "PLANNER",
    20: "REPORTER",
    30: "DEVELOPER",
    40: "MAINTAINER",
    50: "OWNER",
}
LANGUAGES_BY_SUFFIX = {
    ".py": "Python",
    ".go": "Go",
    ".ts": "TypeScript",
    ".rs": "Rust",
    ".java": "Java",
    ".sh": "Shell",
}
FEATURES = ("issues", "mergeRequests", "jobs", "snippets", "wiki", "containerRegistry")


def declare_record_type(
    resource: str,
    graphql_type: str,
    defaults: Callable[[Row], Fields],
    *,
    model_name: str = "",
    list_field: str = "",
    default_sort: str = "id_asc",
    is_default: bool = True,
    is_optional: bool = False,
    **derived_fields: Callable[[Row], Any],
) -> None:
    RECORD_TYPES[resource] = RecordType(
        resource,
        graphql_type,
        model_name or graphql_type,
        list_field or resource,
        defaults,
        derived_fields,
        default_sort,
        is_default and not is_optional,
        is_optional,
    )


def serialize_access_level(level: int) -> Fields:
    return {"integerValue": level, "stringValue": ACCESS_LEVEL_NAMES[level]}


def get_full_path(row: Row) -> str:
    return "/".join(reversed([ancestor["path"] or ancestor["username"] for ancestor in row.get_lineage()]))


def get_full_name(row: Row) -> str:
    return " / ".join(reversed([ancestor["name"] for ancestor in row.get_lineage()]))


def get_parent_group(row: Row) -> Row | None:
    return row.owner if row.owner and row.owner.is_area else None


def is_marked_for_deletion(area: Row) -> bool:
    return any(ancestor["markedForDeletionOn"] for ancestor in area.get_lineage())


def get_web_path(row: Row, section: str, key: str = "iid") -> str:
    prefix = "/groups" if row.area.type == "Group" else ""
    return f"{prefix}/{get_full_path(row.area)}/-/{section}/{row[key] or row.number}"


def create_web_url_getter(section: str, key: str = "iid") -> Callable[[Row], str]:
    return lambda row: EXTERNAL_URL + get_web_path(row, section, key)


def compute_languages(project: Row) -> list[Fields]:
    suffixes = (PurePosixPath(path).suffix for path in project["git"].get_files())
    counts = Counter(LANGUAGES_BY_SUFFIX[suffix] for suffix in suffixes if suffix in LANGUAGES_BY_SUFFIX)
    return [
        {"name": name, "share": round(100 * file_count / counts.total(), 2)}
        for name, file_count in counts.most_common()
    ]


def compute_statistics(project: Row) -> Fields:
    git: Repository = project["git"]
    size = float(sum(map(len, git.get_files().values())))
    return {
        "commitCount": float(len(git.list_commits(git.resolve_ref(git.default_branch)))),
        "repositorySize": size,
        "storageSize": size,
    }


def create_vote_counter(name: str) -> Callable[[Row], int]:
    return lambda row: sum(award["name"] == name for award in row.get_list("awardEmoji"))


def create_thread_fields(section: str, reference_prefix: str) -> dict[str, Any]:
    return {
        "webUrl": create_web_url_getter(section),
        "reference": lambda row: f"{reference_prefix}{row['iid']}",
        "projectId": lambda row: row.area.number,
        "upvotes": create_vote_counter("thumbsup"),
        "downvotes": create_vote_counter("thumbsdown"),
        "userNotesCount": lambda row: sum(not note["system"] for note in row.get_list("notes")),
        "userDiscussionsCount": lambda row: len(
            {file_count["discussionNumber"] for file_count in row.get_list("notes") if not file_count["system"]}
        ),
    }


def get_discussion(note: Row) -> Fields:
    """Return the discussion of the notes with `note`'s `discussionNumber`. It has its first note's resolution state."""
    assert note.owner
    notes = [
        sibling for sibling in note.owner.get_list("notes") if sibling["discussionNumber"] == note["discussionNumber"]
    ]
    digest = hashlib.sha1(str(note["discussionNumber"]).encode()).hexdigest()
    resolution_fields = {
        name: notes[0][name] for name in ("createdAt", "resolvable", "resolved", "resolvedAt", "resolvedBy")
    }
    return {"id": f"gid://gitlab/Discussion/{digest}", "notes": notes, **resolution_fields}


def create_titled_defaults(noun: str, **extra_fields: Any) -> Callable[[Row], Fields]:
    return lambda row: {"title": f"{noun} {row['iid']}", "description": "", **extra_fields}


declare_record_type(
    "users",
    "UserCore",
    lambda row: {"username": f"user{row.number}", "state": "active", "type": "HUMAN", "role": "guest", "bio": ""},
    model_name="User",
    name=lambda row: row["username"].capitalize(),
    webPath=lambda row: f"/{row['username']}",
    webUrl=lambda row: f"{EXTERNAL_URL}/{row['username']}",
    avatarUrl=lambda row: f"/uploads/-/system/user/avatar/{row.number}/avatar.png",
    email=lambda row: row["publicEmail"],
    human=lambda row: row["type"] == "HUMAN" and not row["bot"],
    privateEmail=lambda row: f"{row['username']}@private.example.com",
)
declare_record_type(
    "groups",
    "Group",
    lambda row: {"path": f"group{row.number}", "description": "", "visibility": "internal", "epicsEnabled": True},
    name=lambda row: row["path"],
    fullPath=get_full_path,
    fullName=get_full_name,
    maxAccessLevel=lambda row: serialize_access_level(row["level"] or 50),
    markedForDeletion=is_marked_for_deletion,
    parent=get_parent_group,
    archived=lambda row: False,
    shareWithGroupLock=lambda row: False,
    requireTwoFactorAuthentication=lambda row: False,
    twoFactorGracePeriod=lambda row: 48,
    webUrl=lambda row: f"{EXTERNAL_URL}/groups/{get_full_path(row)}",
)
declare_record_type(
    "projects",
    "Project",
    lambda row: {
        **{f"{feature}Enabled": True for feature in FEATURES},
        "path": f"project{row.number}",
        "visibility": "internal",
        "archived": False,
        "publicJobs": True,
        "importStatus": "none",
        "topics": [],
        "lastActivityAt": row["createdAt"],
        "git": Repository(),
    },
    default_sort="id_desc",
    name=lambda row: row["path"],
    fullPath=get_full_path,
    nameWithNamespace=get_full_name,
    maxAccessLevel=lambda row: serialize_access_level(row["level"] or 50),
    markedForDeletion=is_marked_for_deletion,
    group=get_parent_group,
    issuesAccessLevel=lambda row: {"stringValue": get_feature_access_level(row, "issues").upper()},
    mergeRequestsAccessLevel=lambda row: {"stringValue": get_feature_access_level(row, "mergeRequests").upper()},
    onlyAllowMergeIfPipelineSucceeds=lambda row: False,
    isForked=lambda row: row["forkedFrom"] is not None,
    openIssuesCount=lambda row: sum(issue["state"] == "opened" for issue in row.get_list("issues")),
    webUrl=lambda row: f"{EXTERNAL_URL}/{get_full_path(row)}",
    httpUrlToRepo=lambda row: f"{EXTERNAL_URL}/{get_full_path(row)}.git",
    sshUrlToRepo=lambda row: f"git@gitlab.example.com:{get_full_path(row)}.git",
    repository=lambda row: {"exists": True, "empty": not row["git"].branches, "rootRef": row["git"].default_branch},
    languages=compute_languages,
    statistics=compute_statistics,
)
declare_record_type(
    "members",
    "{}Member",
    lambda row: {"level": 30},
    list_field="{}Members",
    accessLevel=lambda r: serialize_access_level(r["level"]),
    group=get_parent_group,
)
declare_record_type(
    "labels",
    "Label",
    lambda row: {"title": f"label{row.number}", "color": "#6699cc", "textColor": "#FFFFFF", "archived": False},
    model_name="{}Label",
    default_sort="title_asc",
)
declare_record_type(
    "milestones",
    "Milestone",
    create_titled_defaults("Milestone", state="active"),
    webPath=lambda r: get_web_path(r, "milestones"),
)
declare_record_type(
    "issues",
    "Issue",
    create_titled_defaults("Issue", state="opened", type="ISSUE", severity="UNKNOWN"),
    **create_thread_fields("issues", "#"),
)
declare_record_type(
    "merge_requests",
    "MergeRequest",
    create_titled_defaults("Merge request", state="opened", sourceBranch="feature", targetBranch="main"),
    list_field="mergeRequests",
    sourceProjectId=lambda row: row.area.number,
    targetProjectId=lambda row: row.area.number,
    approved=lambda row: bool(row["approvedBy"]),
    **create_thread_fields("merge_requests", "!"),
)
declare_record_type(
    "epics",
    "Epic",
    create_titled_defaults("Epic", state="opened", confidential=False),
    default_sort="id_desc",
    children=lambda row: [epic for epic in row.area.get_list("epics") if epic["parent"] is row],
    **create_thread_fields("epics", "&"),
)
declare_record_type(
    "notes",
    "Note",
    lambda row: {"body": f"Note {row.number}", "internal": False, "discussionNumber": row.number},
    discussion=get_discussion,
    url=lambda row: row.owner and f"{row.owner['webUrl']}#note_{row.number}",
)
declare_record_type(
    "reactions", "AwardEmoji", lambda row: {"name": "thumbsup"}, list_field="awardEmoji", is_default=False
)
declare_record_type(
    "boards", "Board", lambda row: {"name": "Development"}, webUrl=create_web_url_getter("boards", "number")
)
declare_record_type(
    "lists", "BoardList", create_titled_defaults("List", listType="label"), model_name="List", is_default=False
)
declare_record_type(
    "pipelines",
    "Pipeline",
    lambda row: {"status": "SUCCESS", "ref": "main", "sha": f"{row.number:040x}", "source": "push"},
    model_name="Ci::Pipeline",
    default_sort="id_desc",
    child=lambda row: row["source"] == "parent_pipeline",
    path=lambda row: get_web_path(row, "pipelines", "number"),
)
declare_record_type(
    "jobs",
    "CiJob",
    lambda row: {"name": "test", "status": "SUCCESS", "kind": "BUILD", "retried": False, "pipeline": row.owner},
    model_name="Ci::Build",
    default_sort="id_desc",
    refName=lambda row: row["pipeline"]["ref"],
    webPath=lambda row: get_web_path(row, "jobs", "number"),
)
declare_record_type(
    "releases",
    "Release",
    lambda row: {"tagName": f"v{row['iid']}.0", "releasedAt": row["createdAt"], "assets": {"count": 0}},
    name=lambda row: row["tagName"],
    tagPath=lambda row: get_web_path(row, "tags", "tagName"),
)
declare_record_type(
    "snippets",
    "Snippet",
    create_titled_defaults("Snippet", visibilityLevel="internal", fileName="snippet.txt"),
    model_name="ProjectSnippet",
    default_sort="id_desc",
    webUrl=create_web_url_getter("snippets", "number"),
    rawUrl=lambda row: row["webUrl"] + "/raw",
)
declare_record_type(
    "container_repositories",
    "ContainerRepository",
    lambda row: {"name": f"image{row['iid']}"},
    list_field="containerRepositories",
    path=lambda row: f"{get_full_path(row.area)}/{row['name']}",
    location=lambda row: f"registry.example.com/{row['path']}",
)
declare_record_type(
    "audit_events", "AuditEvent", lambda row: {"details": {"change": "visibility"}}, list_field="auditEvents"
)
