"""Resolvers for the GraphQL fields that are not stored values, with GitLab's default filters.

A resolver returns every candidate row. The executor then applies visibility, common filters, sorting and pagination.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from copima.demo.authorizations import compute_access_level, list_all_members
from copima.demo.clock import parse_timestamp
from copima.demo.graphql_pagination import FieldError, filter_rows, parse_numeric_id
from copima.demo.http import FakeRequest, HttpError
from copima.demo.permissions import get_descendant_groups, get_members
from copima.demo.query_plan import PlannedField
from copima.demo.record_types import get_discussion, serialize_access_level
from copima.demo.rows import Row

Resolver = Callable[[FakeRequest, Any, PlannedField], Any]

RESOLVERS: dict[str, Resolver] = {}
ACCESS_DENIED_MESSAGE = (
    "The resource that you are attempting to access does not exist or you don't have permission to perform this action"
)
# A denied field is null without an error, except for the fields in these sets.
DENIED_AS_EMPTY = {"issues", "workItems", "mergeRequests", "pipelines", "notes", "discussions", "epics"}
DENIED_AS_EMPTY |= {"releases"}
DENIED_WITH_ERROR = {"labels", "milestones", "groupMembers", "projectMembers"}
DENIED_AFTER_COUNTING = {"packages"}  # each row is redacted after pagination
CALL_LIMITS = {"Project.jobs": 1}
ROOT_FIELD_RESOURCES = {"issue": "issues", "mergeRequest": "merge_requests"}


def register_resolver(*coordinates: str) -> Callable[[Resolver], Resolver]:
    def decorate(function: Resolver) -> Resolver:
        RESOLVERS.update(dict.fromkeys(coordinates, function))
        return function

    return decorate


def collect_rows(owners: list[Row], field: str, request: FakeRequest) -> list[Row]:
    readable_owners = (
        owner for owner in request.viewer.filter_visible_rows(owners) if request.viewer.can_read_field(owner, field)
    )
    return [row for owner in readable_owners for row in owner.get_list(field)]


def get_ancestor_groups(area: Row) -> list[Row]:
    return [ancestor for ancestor in area.get_lineage() if ancestor.is_area][1:]


RESOLVERS["Query.currentUser"] = lambda request, _, field: request.viewer.user
RESOLVERS["Query.metadata"] = lambda request, _, field: request.settings.version if request.viewer.user else None
RESOLVERS["Project.workItems"] = lambda request, project, field: project["issues"]
RESOLVERS["Project.userPermissions"] = lambda request, project, field: {
    "readMergeRequest": request.viewer.can_read_field(project, "mergeRequests")
}
RESOLVERS["Project.snippetsEnabled"] = lambda request, project, field: request.viewer.can_read_field(
    project, "snippets"
)
RESOLVERS["Project.jobs"] = lambda request, project, field: collect_rows(project.get_list("pipelines"), "jobs", request)


@register_resolver(*(f"Query.{name}" for name in ROOT_FIELD_RESOURCES))
def resolve_thread_by_id(request: FakeRequest, _: Any, field: PlannedField) -> Row | None:
    row = request.world.tables[ROOT_FIELD_RESOURCES[field.name]].get(parse_numeric_id(field.args["id"]))
    return row if row and request.viewer.can_fetch_row(row) else None


@register_resolver("Query.group", "Query.project")
def resolve_area_by_path(request: FakeRequest, _: Any, field: PlannedField) -> Row | None:
    area = request.world.find_area(field.args["fullPath"])
    return area if area and area.type.lower() == field.name else None


@register_resolver("Query.user")
def resolve_user(request: FakeRequest, _: Any, field: PlannedField) -> Row | None:
    if field.args.get("id"):
        return request.world.tables["users"].get(parse_numeric_id(field.args["id"]))
    return next(iter(filter_rows(request.world.get_rows("users"), field.args)), None)


@register_resolver("Project.pipeline", "Project.board", "Project.release", "Group.board", "Group.epic")
def resolve_single_row(request: FakeRequest, area: Row, field: PlannedField) -> Row | None:
    return next(iter(filter_rows(area.get_list(f"{field.name}s"), field.args)), None)


@register_resolver("Project.namespace")
def resolve_namespace(request: FakeRequest, project: Row, field: PlannedField) -> Any:
    """Return the project's namespace. A personal namespace is visible only to its owner and to administrators."""
    owner = project.owner
    if owner is None or owner.is_area:
        return owner
    name_fields = {"name": owner["name"], "path": owner["username"], "fullPath": owner["username"]}
    is_visible = owner is request.viewer.user or request.viewer.role == "admin"
    return {"id": f"gid://gitlab/Namespaces::UserNamespace/{owner.number}", **name_fields} if is_visible else None


@register_resolver("Project.maxAccessLevel")
def resolve_max_access_level(request: FakeRequest, project: Row, field: PlannedField) -> Any:
    if request.viewer.is_privileged:
        return project["maxAccessLevel"]
    return serialize_access_level(10 if request.viewer.user and request.viewer.is_member(project) else 0)


@register_resolver("ContainerRepository.location")
def resolve_registry_location(request: FakeRequest, repository: Row, field: PlannedField) -> Any:
    if not request.settings.has_registry_key:
        raise HttpError(500, errors=[{"message": "Internal server error"}])
    return repository["location"]


@register_resolver("CiJob.queuedDuration", "CiJob.duration")
def resolve_job_duration(request: FakeRequest, job: Row, field: PlannedField) -> Any:
    """Return the duration of `job`. An interval that has not ended is measured up to the request time."""
    start, end = ("startedAt", "finishedAt") if field.name == "duration" else ("queuedAt", "startedAt")
    return (
        int(request.world.clock.get_time() - parse_timestamp(job[start]))
        if job[start] and not job[end]
        else job[field.name]
    )


@register_resolver("MergeRequest.notes")
def resolve_merge_request_notes(request: FakeRequest, merge_request: Row, field: PlannedField) -> list[Row]:
    """Return the notes, including `commitNotes`: the commit comments, which other merge requests can list too."""
    return [*merge_request.get_list("notes"), *merge_request.get_list("commitNotes")]


@register_resolver("Query.users")
def resolve_users(request: FakeRequest, _: Any, field: PlannedField) -> list[Row]:
    if not request.viewer.user:
        raise FieldError(ACCESS_DENIED_MESSAGE)
    return list(filter(request.viewer.can_list_user, request.world.get_rows("users")))


@register_resolver("Query.groups")
def resolve_groups(request: FakeRequest, _: Any, field: PlannedField) -> list[Row]:
    includes_non_member_groups = field.args.get("allAvailable") is not False
    return [
        group
        for group in request.world.get_rows("groups")
        if includes_non_member_groups or request.viewer.has_membership_below(group)
    ]


@register_resolver("Query.projects")
def resolve_projects(request: FakeRequest, _: Any, field: PlannedField) -> list[Row]:
    rows = filter_rows(request.world.get_rows("projects"), {"ids": field.args.get("ids")})
    if paths := {path.lower() for path in field.args.get("fullPaths") or ()}:
        if len(paths) > 50:
            raise FieldError("You cannot provide more than 50 full_paths")
        rows = [row for row in rows if row["fullPath"].lower() in paths]
    if term := field.args.get("search"):
        name = "fullPath" if field.args.get("searchNamespaces") else "path"
        rows = [row for row in rows if term.lower() in row[name].lower()]
    if field.args.get("membership"):
        rows = list(filter(request.viewer.is_member, rows))
    # Versions without the `archived` argument include archived projects.
    archived = field.args.get("archived") or ("EXCLUDE" if "archived" in field.field.args else "INCLUDE")
    return [row for row in rows if archived == "INCLUDE" or row["archived"] == (archived == "ONLY")]


@register_resolver("Group.descendantGroups")
def resolve_descendant_groups(request: FakeRequest, group: Row, field: PlannedField) -> list[Row]:
    return (
        get_descendant_groups(group) if field.args.get("includeParentDescendants", True) else group.get_list("groups")
    )


@register_resolver("Group.projects")
def resolve_group_projects(request: FakeRequest, group: Row, field: PlannedField) -> list[Row]:
    rows = collect_rows(
        [group, *(get_descendant_groups(group) if field.args.get("includeSubgroups") else ())], "projects", request
    )
    return [row for row in rows if field.args.get("includeArchived", True) or not row["archived"]]


@register_resolver("Group.issues", "Group.mergeRequests")
def resolve_group_threads(request: FakeRequest, group: Row, field: PlannedField) -> list[Row]:
    return collect_rows(resolve_group_projects(request, group, field), field.name, request)


@register_resolver("Group.epics")
def resolve_epics(request: FakeRequest, group: Row, field: PlannedField) -> list[Row]:
    descendant_groups = get_descendant_groups(group) if field.args.get("includeDescendantGroups") else []
    return collect_rows(
        [group, *descendant_groups, *(get_ancestor_groups(group) if field.args.get("includeAncestorGroups") else ())],
        "epics",
        request,
    )


@register_resolver("Group.groupMembers", "Project.projectMembers")
def resolve_members(request: FakeRequest, area: Row, field: PlannedField) -> list[Row]:
    relations = field.args["relations"]
    includes_inherited = "INHERITED" in relations or (area.type == "Project" and relations != ["DIRECT"])
    sources = ([area] if "DIRECT" in relations else []) + (get_ancestor_groups(area) if includes_inherited else [])
    rows = {row["user"] or row: row for source in reversed(sources) for row in get_members(source)}
    if "INVITED_GROUPS" in relations or "SHARED_FROM_GROUPS" in relations:
        # Each user has one row, with the highest role of all their grants (app/finders/members_finder.rb).
        all_rows = list_all_members(area, request.viewer)
        rows |= {row["user"]: _copy_with_level(row, compute_access_level(area, row["user"])) for row in all_rows}
    return list(rows.values())


def _copy_with_level(member: Row, level: int) -> Row:
    return replace(member, fields=member.fields | {"level": level})


@register_resolver("Group.labels", "Project.labels")
def resolve_labels(request: FakeRequest, area: Row, field: PlannedField) -> list[Row]:
    owners = [area, *(get_descendant_groups(area) if field.args.get("includeDescendantGroups") else ())]
    if area.type == "Group" and not field.args.get("onlyGroupLabels"):
        owners += [project for project in collect_rows(owners, "projects", request) if not project["archived"]]
    if field.args.get("includeAncestorGroups"):
        owners += get_ancestor_groups(area)
    elif area.type == "Project":  # a project's list always includes its parent group's labels
        owners += get_ancestor_groups(area)[:1]
    archived = field.args.get("archived") if request.settings.filters_archived_labels else None
    return [row for row in collect_rows(owners, "labels", request) if archived in (None, row["archived"])]


@register_resolver("Group.milestones", "Project.milestones")
def resolve_milestones(request: FakeRequest, area: Row, field: PlannedField) -> list[Row]:
    owners = _list_subtree(request, area) if field.args.get("includeDescendants") else [area]
    owners += get_ancestor_groups(area) if field.args.get("includeAncestors") else ()
    return collect_rows(owners, "milestones", request)


@register_resolver("Group.releases")
def resolve_group_releases(request: FakeRequest, group: Row, field: PlannedField) -> list[Row]:
    return collect_rows([each for each in _list_subtree(request, group) if each.type == "Project"], "releases", request)


def _list_subtree(request: FakeRequest, group: Row) -> list[Row]:
    groups = [group, *get_descendant_groups(group)]
    return [*groups, *collect_rows(groups, "projects", request)]


@register_resolver("Project.pipelines")
def resolve_pipelines(request: FakeRequest, project: Row, field: PlannedField) -> list[Row]:
    return [row for row in project.get_list("pipelines") if field.args.get("source") or not row["child"]]


@register_resolver("Issue.discussions", "MergeRequest.discussions", "Epic.discussions")
def resolve_discussions(request: FakeRequest, thread: Row, field: PlannedField) -> list[Any]:
    notes = {
        note["discussionNumber"]: note
        for note in collect_rows([thread], "notes", request)
        if request.viewer.can_fetch_row(note)
    }
    return [get_discussion(note) for note in notes.values()]
