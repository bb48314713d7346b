"""REST routes for accounts, areas and their records."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from copima.demo.authorizations import compute_access_level, list_all_members, list_visible_shares, serialize_share
from copima.demo.graphql_pagination import filter_rows, to_camel_case
from copima.demo.http import FakeRequest, FakeResponse, HttpError
from copima.demo.permissions import Viewer, get_descendant_groups, get_feature_access_level, get_members
from copima.demo.rest import (
    create_not_found_error,
    get_boolean_param,
    get_integer_param,
    paginate_by_keyset,
    paginate_by_offset,
    register_route,
    require_permission,
    require_user,
)
from copima.demo.rows import RECORD_TYPES, Fields, Row

DERIVED_FIELDS = ("name", "webUrl", "upvotes", "downvotes", "userNotesCount", "projectId")
TIME_FILTERS = ("created_after", "created_before", "updated_after", "updated_before")


@cache
def to_snake_case(name: str) -> str:
    return re.sub(r"[A-Z]", lambda match: "_" + match[0].lower(), name)


FEATURE_FIELDS = {name: name for name in ("issues", "repository", "snippets", "releases")}
FEATURE_FIELDS |= {"merge_requests": "mergeRequests", "builds": "pipelines", "wiki": "wikis"}


def serialize_user(user: Row) -> Fields:
    return {"id": user.number} | {
        to_snake_case(name): user[name] for name in ("username", "name", "state", "avatarUrl", "webUrl")
    }


def serialize_profile(user: Row, *, private: bool) -> Fields:
    public_field_names = ("createdAt", "bio", "location", "publicEmail", "organization", "jobTitle", "pronouns")
    fields = (
        serialize_user(user)
        | {to_snake_case(name): user[name] for name in public_field_names}
        | {"bot": bool(user["bot"])}
    )
    private_fields = {
        "email": user["privateEmail"],
        "confirmed_at": user["createdAt"],
        "is_admin": user["role"] == "admin",
        "external": bool(user["external"]),
        "two_factor_enabled": user["twoFactorEnabled"] is not False and user["human"],
        "last_activity_on": user["lastActivityOn"],
        "current_sign_in_at": user["currentSignInAt"],
        "last_sign_in_at": user["createdAt"] if user["currentSignInAt"] else None,
        "identities": [{"provider": name, "extern_uid": f"uid={user['username']}"} for name in user["providers"] or ()],
    }
    return fields | private_fields if private else fields


def serialize_row(row: Row) -> Fields:
    """Return the scalar fields and user references of `row`, with snake_case names."""
    fields: Fields = {}
    for name, value in (
        row.fields | {name: row[name] for name in DERIVED_FIELDS if name in row.kind.derived_fields}
    ).items():
        if isinstance(value, Row) and value.kind.name == "users":
            fields[to_snake_case(name)] = serialize_user(value)
        elif isinstance(value, str | int | float | None):
            fields[to_snake_case(name)] = (
                value.lower() if name in ("status", "type") and isinstance(value, str) else value
            )
    if row.kind.name in ("issues", "merge_requests"):
        fields["labels"] = [label["title"] for label in row.get_list("labels") if not label.deleted]
        fields["assignees"] = [serialize_user(user) for user in row.get_list("assignees")]
    return fields | {"id": row.number, "iid": int(row["iid"])}


def serialize_area(area: Row) -> Fields:
    fields, namespace = serialize_row(area), area.owner
    if area.type == "Group":
        return fields | {
            "full_path": area["fullPath"],
            "full_name": area["fullName"],
            "parent_id": namespace and namespace.number,
        }
    namespace_kind = "group" if area["group"] else "user"
    return fields | {
        "path_with_namespace": area["fullPath"],
        "namespace": {
            "id": namespace and namespace.number,
            "kind": namespace_kind,
            "full_path": area["fullPath"].rpartition("/")[0],
        },
        "default_branch": area["git"].default_branch,
        "empty_repo": not area["git"].branches,
        "topics": area["topics"],
    }


def paginate_rows(
    request: FakeRequest, rows: list[Row], serialize: Callable[[Row], Any] = serialize_row, sort: str = "desc"
) -> FakeResponse:
    filters = {to_camel_case(name): request.params.get(name) for name in (*TIME_FILTERS, "state", "source", "username")}
    column, is_descending = (
        to_camel_case(request.params.get("order_by", "id")),
        request.params.get("sort", sort) == "desc",
    )
    rows = request.viewer.filter_visible_rows(filter_rows(rows, filters))
    rows.sort(key=lambda row: ("" if column == "id" else row[column] or "", row.number), reverse=is_descending)
    if request.params.get("pagination") != "keyset":
        return paginate_by_offset(request, rows, serialize)
    if column != "id":
        raise HttpError(405, error="Keyset pagination is not yet available for this type of request")
    if last_id := get_integer_param(request, "cursor", 0):
        rows = [row for row in rows if (row.number < last_id if is_descending else row.number > last_id)]
    return paginate_by_keyset(request, rows, serialize, "cursor", lambda row: row.number)


@register_route("/version", "/metadata")
def get_version(request: FakeRequest) -> Fields:
    require_user(request)
    return request.settings.version


@register_route("/user")
def get_current_user(request: FakeRequest) -> Fields:
    return serialize_profile(require_user(request), private=True)


@register_route("/personal_access_tokens/self")
def get_current_token(request: FakeRequest) -> Fields:
    user = require_user(request)
    state = {"active": True, "revoked": False, "scopes": list(request.settings.token_scopes), "expires_at": None}
    return {"id": user.number, "name": "demo", "user_id": user.number, "created_at": user["createdAt"], **state}


@register_route("/application/appearance")
def get_appearance(request: FakeRequest) -> Fields:
    require_user(request)
    if request.viewer.role != "admin":
        raise HttpError(403, message="403 Forbidden")
    return {"title": "", "description": ""}


@register_route("/users")
def list_users(request: FakeRequest) -> FakeResponse:
    if request.viewer.user is None:
        raise HttpError(403, message="403 Forbidden")
    serialize = partial(serialize_profile, private=True) if request.viewer.role == "admin" else serialize_user
    return paginate_rows(
        request, list(filter(request.viewer.can_list_user, request.world.get_rows("users"))), serialize
    )


@register_route("/users/{id}")
def get_user(request: FakeRequest, user_id: str) -> Fields:
    if user_id.isdecimal() and (row := request.world.tables["users"].get(int(user_id))):
        return serialize_profile(row, private=request.viewer.role == "admin")
    raise create_not_found_error("User")


@register_route("/groups")
def list_groups(request: FakeRequest) -> FakeResponse:
    """List only an authenticated user's own groups, unless `all_available` is set. GraphQL lists all by default."""
    lists_all_by_default = request.viewer.role in ("admin", "anonymous") and "all_available" not in request.params
    lists_all = lists_all_by_default or get_boolean_param(request, "all_available")
    return paginate_rows(
        request,
        [
            group
            for group in request.world.get_rows("groups")
            if lists_all or request.viewer.has_membership_below(group)
        ],
        serialize_area,
        "asc",
    )


@register_route("/projects")
def list_projects(request: FakeRequest) -> FakeResponse:
    rows = [
        row
        for row in request.world.get_rows("projects")
        if not get_boolean_param(request, "membership") or request.viewer.is_member(row)
    ]
    return paginate_rows(request, rows, partial(serialize_area_details, request.viewer))


@register_route("/groups/{group}/projects")
def list_group_projects(request: FakeRequest, group: Row) -> FakeResponse:
    require_permission(request, group, "projects")
    groups = [group, *(get_descendant_groups(group) if get_boolean_param(request, "include_subgroups") else ())]
    rows = [project for group in groups for project in group.get_list("projects")]
    return paginate_rows(request, rows, partial(serialize_area_details, request.viewer))


@register_route("/projects/{project}", "/groups/{group}")
def get_area(request: FakeRequest, row: Row) -> Fields:
    return serialize_area_details(request.viewer, row)


def serialize_area_details(viewer: Viewer, area: Row) -> Fields:
    """Return the fields of `area`. An anonymous `viewer` gets only the basic fields (lib/api/projects.rb)."""
    if viewer.user is None:
        return serialize_area(area)
    shares = list(map(serialize_share, list_visible_shares(area, viewer)))
    fields = serialize_area(area) | {"shared_with_groups": shares, "runners_token": "secret-value"}
    return fields | (serialize_project_features(area) if area.type == "Project" else {})


def serialize_project_features(project: Row) -> Fields:
    levels = {
        f"{name}_access_level": get_feature_access_level(project, field) for name, field in FEATURE_FIELDS.items()
    }
    return {"id": project.number, **levels}


def serialize_audit_event(event: Row) -> Fields:
    author, area = event["author"], event.owner
    path = area["fullPath"] if area else author["username"]
    return {
        "id": event.number,
        "author_id": author.number,
        "entity_id": (area or author).number,
        "entity_type": area.type if area else "User",
        "details": event["details"] | {"author_name": author["name"], "entity_path": path},
        "created_at": event["createdAt"].replace("Z", ".000Z"),
    }


@register_route("/groups/{group}/audit_events", "/projects/{project}/audit_events", ee=True)
def list_audit_events(request: FakeRequest, area: Row) -> FakeResponse:
    require_user(request)
    require_permission(request, area, "auditEvents")
    return paginate_rows(request, area.get_list("auditEvents"), serialize_audit_event)


@register_route("/projects/{project}/members", "/groups/{group}/members")
@register_route("/projects/{project}/members/all", "/groups/{group}/members/all")
def list_members(request: FakeRequest, area: Row) -> FakeResponse:
    require_permission(request, area, f"{area.type.lower()}Members")
    lists_all = request.path.endswith("/all")

    def serialize_member(member: Row) -> Fields:
        level = compute_access_level(area, member["user"]) if lists_all else member["level"]
        return serialize_user(member["user"]) | {"access_level": level, "created_at": member["createdAt"]}

    rows = list_all_members(area, request.viewer) if lists_all else [row for row in get_members(area) if row["user"]]
    return paginate_rows(request, rows, serialize_member, "asc")


def list_area_rows(resource: str, request: FakeRequest, area: Row) -> FakeResponse:
    require_permission(request, area, RECORD_TYPES[resource].list_field)
    rows = [
        row
        for row in area.get_list(RECORD_TYPES[resource].list_field)
        if "source" in request.params or not row["child"]
    ]
    return paginate_rows(request, rows, serialize_area if resource in ("groups", "projects") else serialize_row)


for resource in ("labels", "milestones", "issues", "merge_requests", "pipelines", "releases", "snippets", "boards"):
    register_route(f"/projects/{{project}}/{resource}")(partial(list_area_rows, resource))
for resource in ("labels", "milestones", "boards", "epics"):
    register_route(f"/groups/{{group}}/{resource}", ee=resource == "epics")(partial(list_area_rows, resource))
register_route("/groups/{group}/subgroups")(partial(list_area_rows, "groups"))


def find_thread(request: FakeRequest, project: Row, resource: str, iid: str) -> Row:
    rows = project.get_list(RECORD_TYPES[resource].list_field) if resource in ("issues", "merge_requests") else []
    for row in rows:
        if row["iid"] == iid and request.viewer.can_fetch_row(row):
            return row
    raise HttpError(404, message="404 Not found")


@register_route("/projects/{project}/issues/{iid}", "/projects/{project}/merge_requests/{iid}")
def get_thread(request: FakeRequest, project: Row, iid: str) -> Fields:
    return serialize_row(find_thread(request, project, request.path.split("/")[-2], iid))


@register_route("/projects/{project}/{kind}/{iid}/notes")
def list_notes(request: FakeRequest, project: Row, resource: str, iid: str) -> FakeResponse:
    return paginate_rows(request, find_thread(request, project, resource, iid).get_list("notes"))


@register_route(
    "/projects/{project}/{kind}/{iid}/award_emoji", "/projects/{project}/{kind}/{iid}/notes/{note}/award_emoji"
)
def list_reactions(request: FakeRequest, project: Row, resource: str, iid: str, note_id: str = "") -> FakeResponse:
    owners = [find_thread(request, project, resource, iid)]
    if note_id and not (owners := [row for row in owners[0].get_list("notes") if str(row.number) == note_id]):
        raise create_not_found_error("Note")
    return paginate_rows(request, owners[0].get_list("awardEmoji"), sort="asc")


@register_route(
    "/projects/{project}/merge_requests/{iid}/versions", "/projects/{project}/merge_requests/{iid}/versions/{id}"
)
def get_diff_versions(request: FakeRequest, project: Row, iid: str, version_id: str = "") -> FakeResponse | Fields:
    merge_request = find_thread(request, project, "merge_requests", iid)
    diff_version = {
        "id": merge_request.number,
        "head_commit_sha": merge_request["diffHeadSha"],
        "created_at": merge_request["createdAt"],
    }
    return (
        diff_version | {"commits": [], "diffs": []} if version_id else paginate_by_offset(request, [diff_version], dict)
    )
