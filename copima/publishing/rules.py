"""Declares the resources, fields and system notes that GitLab exposes anonymously. All others are omitted."""

import re
from typing import NamedTuple

from copima.gitlab.resources import RESOURCES


class ResourceRule(NamedTuple):
    fields: str
    # In a project, one feature of each group must be public: "a|b c" means (a or b) and c.
    features: str = ""
    # The resources that can hold the record that `_parent` references. That record must be public too.
    parents: tuple[str, ...] = ()


def _declare_repository_rule(resource: str) -> ResourceRule:
    return ResourceRule(f"{RESOURCES[resource].fields} size {_DERIVED}", "repository")


THREADS = ("issues", "merge_requests", "epics")
_DATES = "createdAt updatedAt"
_AREA = f"id name path fullPath visibility description webUrl markedForDeletion markedForDeletionOn {_DATES}"
_THREAD = f"id iid title description state closedAt webUrl author labels awardEmoji {_DATES}"
_TRACKED_THREAD = f"{_THREAD} milestone assignees timeEstimate totalTimeSpent"
_NOTE = (
    "id body system systemNoteMetadata internal resolvable resolved resolvedAt resolvedBy author discussion "
    f"awardEmoji {_DATES}"
)
# The pseudonymizer derives these from a commit's addresses.
_DERIVED = " ".join(
    f"{name}_{part}" for name in ("author_email", "committer_email", "authorEmail") for part in ("user_id", "username")
)
_RUN = "id status createdAt startedAt finishedAt duration queuedDuration coverage"

# The features are those of app/policies/project_policy.rb.
RULES = {
    "groups": ResourceRule(f"{_AREA} fullName parent"),
    "projects": ResourceRule(
        f"{_AREA} lastActivityAt archived httpUrlToRepo topics starCount forksCount namespace group forkedFrom "
        "repository languages publicJobs issuesAccessLevel mergeRequestsAccessLevel"
    ),
    # The API returns no profile without a token.
    "users": ResourceRule("id username"),
    # The API returns a group's direct members without a token, but no member of a project.
    "members": ResourceRule(f"id user accessLevel expiresAt {_DATES}", "members"),
    "labels": ResourceRule(f"id title description color textColor archived {_DATES}", "issues|merge_requests"),
    "milestones": ResourceRule(f"id iid title description state dueDate startDate {_DATES}", "issues|merge_requests"),
    "boards": ResourceRule(f"id name lists {_DATES}", "issues"),
    "issues": ResourceRule(f"{_TRACKED_THREAD} type confidential dueDate weight epic", "issues"),
    "merge_requests": ResourceRule(
        f"{_TRACKED_THREAD} mergedAt draft sourceBranch targetBranch sourceProjectId diffHeadSha mergeCommitSha "
        "mergeUser headPipeline diffRefs reviewers approvedBy",
        "merge_requests",
    ),
    "epics": ResourceRule(f"{_THREAD} confidential startDate dueDate parent children"),
    "notes": ResourceRule(f"{_NOTE} position", parents=THREADS),
    "merge_request_commits": ResourceRule(
        f"sha title message authorName authorEmail authoredDate committedDate author {_DERIVED}",
        "merge_requests",
        ("merge_requests",),
    ),
    "merge_request_files": ResourceRule("path additions deletions", "merge_requests", ("merge_requests",)),
    "pipelines": ResourceRule(f"{_RUN} iid ref sha source updatedAt user upstream mergeRequest", "builds"),
    "jobs": ResourceRule(f"{_RUN} name kind retried allowFailure stage pipeline", "builds", ("pipelines",)),
    "releases": ResourceRule(
        "id name tagName tagPath description releasedAt createdAt author milestones", "releases repository"
    ),
    "snippets": ResourceRule(f"id title description visibilityLevel fileName webUrl author {_DATES}", "snippets"),
    "snippet_files": ResourceRule("path size binary rawPlainData", "snippets", ("snippets",)),
    "snippet_notes": ResourceRule(_NOTE, "snippets", ("snippets",)),
    "wikis": ResourceRule(RESOURCES["wikis"].fields, "wiki"),
    "attachments": ResourceRule(RESOURCES["attachments"].fields),
    **{name: _declare_repository_rule(name) for name in ("branches", "tags", "commits", "tree", "files")},
    **{name: _declare_repository_rule(name) for name in ("commit_diffs", "commit_files")},
}
# The public fields of the objects in a record, by the name of the field that has the object or a list of them.
NESTED_FIELDS = {
    **dict.fromkeys(("author", "user", "assignees", "reviewers", "approvedBy"), "id username"),
    **dict.fromkeys(("mergeUser", "resolvedBy"), "id username"),
    **dict.fromkeys(("label", "labels", "milestone", "milestones"), "id title"),
    **dict.fromkeys(("issuesAccessLevel", "mergeRequestsAccessLevel", "accessLevel"), "integerValue stringValue"),
    **dict.fromkeys(("discussion", "epic", "mergeRequest", "pipeline", "upstream"), "id"),
    **dict.fromkeys(("group", "namespace"), "id fullPath"),
    "awardEmoji": "name user",
    "children": "id iid",
    "commit": f"{RESOURCES['commits'].fields} created_at extended_trailers {_DERIVED}",
    "diffRefs": "baseSha headSha startSha",
    "forkedFrom": "id fullPath group",
    "headPipeline": "id status",
    "languages": "name share",
    "lists": "id title position listType label",
    "parent": "id iid fullPath",
    "position": "positionType filePath oldPath newPath oldLine newLine diffRefs",
    "release": "tag_name description",
    "repository": "empty exists rootRef",
    "stage": "id name",
    "stats": "additions deletions total",
    "systemNoteMetadata": "action",
}
# The project's field that is false if the feature is disabled, or denied to the account that crawled.
ENABLED_FIELDS = {
    "issues": "issuesEnabled",
    "merge_requests": "mergeRequestsEnabled",
    "builds": "jobsEnabled",
    "snippets": "snippetsEnabled",
    "wiki": "wikiEnabled",
}
ACCESS_LEVEL_FIELDS = {"issues": "issuesAccessLevel", "merge_requests": "mergeRequestsAccessLevel"}

# GitLab hides a system note if the reader cannot read all records that it references. It also hides or redacts those
# about branches, CRM contacts and email participants (app/policies/note_policy.rb, app/services/system_notes/). A
# record does not have its action, so the action is recognized by the start of its text.
PUBLIC_SYSTEM_NOTE = re.compile(
    r"""(?:<p>)?(?:
      (?:un)?assigned\  | requested\ (?:review|changes) | removed\ review\ request | left\ review\ comments
    | (?:un)?approved\ this | resolved\ all\ threads | (?:un)?locked\ (?:this|the\ discussion)
    | changed\ (?:the\ description|title|type|due\ date|start\ date|time\ estimate|weight|target\ branch|this\ line)
    | removed\ (?:due\ date|start\ date|time\ estimate|time\ spent|the\ weight|the\ relation\ with|child\ |parent\ )
    | added\ (?:time\ estimate|\d+\ commits?\b|\S+\ as\ (?:child|parent)\ ) | set\ weight
    | (?:added|subtracted|deleted)\ [\dmowdhs\ ]+\ of\ (?:time\ spent|spent\ time)
    | marked\ (?:this|the\ (?:task|checklist\ item)|\S+\ as\ a\ duplicate) | made\ the\ \w+\ (?:confidential|visible)
    | (?:enabled|canceled|aborted)\ (?:an|the)\ automatic\ merge | (?:restored|deleted)\ (?:source|target)\ branch
    | mentioned\ in\ (?:issue|task|incident|merge\ request|epic|commit|snippet)\ \S+$
    | (?:moved|cloned)\ (?:to|from)\ \S+$ | (?:closed|merged|reopened)(?:$|\ via\ )
    )""",
    re.VERBOSE,
)
# References to records that the mirror cannot check: [vulnerability:1], *iteration:1, ^alert#1 and full URLs.
UNCHECKED_REFERENCE = re.compile(r"[\[*][a-z_]+:\S|\^alert#|://")
