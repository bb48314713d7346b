"""GraphQL resolvers for the optional resources, and for issues and epics as work items."""

from typing import Any

from copima.demo.clock import format_timestamp
from copima.demo.git import Commit, Submodule, compute_object_id
from copima.demo.graphql_pagination import parse_numeric_id
from copima.demo.http import FakeRequest
from copima.demo.optional_types import ID_OFFSET, get_merge_request_commits
from copima.demo.permissions import Viewer
from copima.demo.portal_support import decode_text_blob
from copima.demo.query_plan import FIXED_COMPLEXITIES, GITALY_FIELDS, PlannedField
from copima.demo.resolvers import (
    DENIED_AS_EMPTY,
    DENIED_WITH_ERROR,
    RESOLVERS,
    collect_rows,
    get_ancestor_groups,
    register_resolver,
)
from copima.demo.rows import Fields, Row
from copima.demo.schema import SCHEMA_FILES
from copima.demo.world import World

SCHEMA_FILES.append("optional.graphql")
DENIED_AS_EMPTY.update(("timelogs", "vulnerabilities"))
DENIED_WITH_ERROR.add("iterations")
FIXED_COMPLEXITIES.update({"Project.timelogs": 5, "SnippetBlob.rawPlainData": 10})
FIXED_COMPLEXITIES["WorkItemWidgetDevelopment.closingMergeRequests"] = 10
GITALY_FIELDS.update(("MergeRequest.commits", "MergeRequest.diffStats", "Snippet.blobs", "Repository.blobs"))
DEFAULT_PACKAGE_STATUSES = ("DEFAULT", "DEPRECATED", "ERROR")
INVERSE_LINK_TYPES = {"blocks": "is_blocked_by", "is_blocked_by": "blocks"}


def get_work_item_id(thread: Row) -> str:
    """Return the global id of the work item. An issue has the same numeric id; an epic has a different one."""
    return f"gid://gitlab/WorkItem/{thread.number + ID_OFFSET * (thread.kind.name == 'epics')}"


def get_issue_links(world: World, viewer: Viewer, issue: Row) -> list[Fields]:
    """Return the links of `issue`. A link is listed under both of its issues, with the same id."""
    links = []
    for link in world.get_rows("issue_links"):
        is_source, link_type = link.owner is issue, link["linkType"]
        linked_issue: Any = link["target"] if is_source else link.owner
        if (is_source or link["target"] is issue) and viewer.can_fetch_row(linked_issue):
            link_fields = {
                "linkType": link_type if is_source else INVERSE_LINK_TYPES.get(link_type, link_type),
                "workItem": linked_issue,
            }
            links.append({"linkId": link.id, "linkCreatedAt": link["createdAt"], **link_fields})
    return links


def get_readable_timelogs(viewer: Viewer, project: Row) -> list[Row]:
    return [
        row
        for row in project.get_list("timelogs")
        if viewer.can_fetch_row(row["issue"] or row["mergeRequest"] or project)
    ]


RESOLVERS["WorkItem.id"] = lambda request, thread, field: get_work_item_id(thread)
RESOLVERS["WorkItem.state"] = lambda request, thread, field: "OPEN" if thread["state"] == "opened" else "CLOSED"
RESOLVERS["WorkItem.workItemType"] = lambda request, thread, field: {
    "name": (thread["type"] or "EPIC").replace("_", " ").title()
}
RESOLVERS["Project.timelogs"] = lambda request, project, field: get_readable_timelogs(request.viewer, project)


@register_resolver("Query.workItem", "Query.note")
def resolve_work_item_or_note(request: FakeRequest, _: Any, field: PlannedField) -> Row | None:
    tables, numeric_id = request.world.tables, parse_numeric_id(field.args["id"])
    if field.name == "note":
        row = tables["notes"].get(numeric_id) or tables["snippet_notes"].get(numeric_id)
    else:
        row = tables["issues"].get(numeric_id) or tables["epics"].get(numeric_id - ID_OFFSET)
    return row if row and request.viewer.can_fetch_row(row) else None


@register_resolver("Group.workItems")
def resolve_group_work_items(request: FakeRequest, group: Row, field: PlannedField) -> list[Row]:
    lists_epics = request.settings.edition == "ee" and "EPIC" in (field.args.get("types") or ["EPIC"])
    return collect_rows([group], "epics", request) if lists_epics else []


@register_resolver("WorkItem.widgets")
def resolve_widgets(request: FakeRequest, thread: Row, field: PlannedField) -> list[Fields]:
    widget_builders: dict[str, Any] = {
        "DESCRIPTION": lambda: {"description": thread["description"]},
        "AWARD_EMOJI": lambda: {"awardEmoji": thread["awardEmoji"]},
        "ASSIGNEES": lambda: {"assignees": thread["assignees"]},
        "MILESTONE": lambda: {"milestone": thread["milestone"]},
        "TIME_TRACKING": lambda: {name: thread[name] or 0 for name in ("timeEstimate", "totalTimeSpent")},
        "WEIGHT": lambda: {"weight": thread["weight"]},
        "LABELS": lambda: {"labels": thread["labels"]},
        "NOTES": lambda: {"notes": collect_rows([thread], "notes", request)},
        "HIERARCHY": lambda: {"parent": thread["parent"], "children": thread["children"]},
        "DEVELOPMENT": lambda: {"closingMergeRequests": thread["closingMergeRequests"]},
        "LINKED_ITEMS": lambda: {"linkedItems": get_issue_links(request.world, request.viewer, thread)},
        "START_AND_DUE_DATE": lambda: {name: thread[name] and thread[name][:10] for name in ("startDate", "dueDate")},
    }
    type_names = {
        name: "WorkItemWidget" + name.title().replace("_", "")
        for name in field.args.get("onlyTypes") or widget_builders
    }
    return [
        {"__typename": type_name, "type": name, **widget_builders[name]()}
        for name, type_name in type_names.items()
        if type_name in field.children_by_type
    ]


@register_resolver("Query.snippets")
def resolve_snippets(request: FakeRequest, _: Any, field: PlannedField) -> list[Row]:
    resources_by_type = {"personal": ["personal_snippets"], "project": ["snippets"]}
    resources = resources_by_type.get(field.args.get("type") or "", ["personal_snippets", "snippets"])
    rows = [row for name in resources for row in request.world.get_rows(name) if request.viewer.can_fetch_row(row)]
    return [row for row in rows if field.args.get("authorId") in (None, row["author"] and row["author"].id)]


@register_resolver("Group.iterations")
def resolve_iterations(request: FakeRequest, group: Row, field: PlannedField) -> list[Fields]:
    """Return the iterations, paginated by offset. Include the ancestors' unless `includeAncestors` is false."""
    owners = [group, *(() if field.args.get("includeAncestors") is False else get_ancestor_groups(group))]
    rows = request.viewer.filter_visible_rows(collect_rows(owners, "iterations", request))
    return [{name: row[name] for name in (*row.fields, *row.kind.derived_fields)} for row in rows]


@register_resolver("Project.packages")
def resolve_packages(request: FakeRequest, project: Row, field: PlannedField) -> list[Row]:
    package_type, status = field.args.get("packageType"), field.args.get("status")
    return [
        row
        for row in project.get_list("packages")
        if (row["packageType"] == package_type if package_type else row["packageType"] != "TERRAFORM_MODULE")
        and row["status"] in ([status] if status else DEFAULT_PACKAGE_STATUSES)
        and (row["version"] or field.args["includeVersionless"])
    ]


def serialize_merge_request_commit(world: World, commit: Commit) -> Fields:
    name, address = commit.identity
    users = (user for user in world.get_rows("users") if address in (user["publicEmail"], user["privateEmail"]))
    return (
        {"id": f"gid://gitlab/Commit/{commit.sha}", "sha": commit.sha, "message": commit.message}
        | {"title": commit.message.partition("\n")[0], "authorName": name}
        | {"authorEmail": address, "author": next(users, None)}
        | dict.fromkeys(("authoredDate", "committedDate"), format_timestamp(commit.timestamp))
    )


@register_resolver("MergeRequest.commits")
def resolve_merge_request_commits(request: FakeRequest, merge_request: Row, field: PlannedField) -> list[Fields]:
    return [serialize_merge_request_commit(request.world, each) for each in get_merge_request_commits(merge_request)]


@register_resolver("Repository.blobs")
def resolve_blobs(request: FakeRequest, repository: Fields, field: PlannedField) -> list[Fields]:
    files = repository["git"].get_files(field.args.get("ref"))
    matching_files = {path: files[path] for path in field.args["paths"] if path in files}
    return [
        {
            "path": path,
            "oid": compute_object_id("blob", data),
            "size": str(len(data)),
            "rawTextBlob": decode_text_blob(data),
        }
        for path, data in matching_files.items()
        if not isinstance(data, Submodule)
    ]
