"""The REST lists of the optional resources."""

from collections.abc import Callable
from functools import partial

from copima.demo.clock import DAY, parse_timestamp
from copima.demo.http import FakeRequest, FakeResponse, HttpError
from copima.demo.optional_types import THREAD_EVENT_RESOURCES
from copima.demo.rest import (
    create_list_response,
    create_not_found_error,
    get_boolean_param,
    register_route,
    require_permission,
    require_user,
)
from copima.demo.rest_records import find_thread, paginate_rows, serialize_audit_event, serialize_row
from copima.demo.rest_repository import require_repository
from copima.demo.rows import RECORD_TYPES, Fields, Row

AUDIT_EVENT_RESOURCES = ("audit_events", "project_audit_events", "instance_audit_events")
MAINTAINER_ACCESS_LEVELS = [{"id": 1, "access_level": 40, "access_level_description": "Maintainers"}]


def serialize_without_iid(row: Row) -> Fields:
    return {name: value for name, value in serialize_row(row).items() if name != "iid"}


def serialize_thread_event(event: Row) -> Fields:
    assert event.owner
    targets = {name: serialize_row(event[name]) for name in ("label", "milestone") if event[name]}
    return (
        serialize_without_iid(event) | {"resource_type": event.owner.type, "resource_id": event.owner.number} | targets
    )


def serialize_environment(environment: Row) -> Fields:
    return serialize_without_iid(environment) | {"slug": environment["slug"]}


def serialize_deployment(deployment: Row) -> Fields:
    environment = deployment["environment"] and serialize_without_iid(deployment["environment"])
    return serialize_row(deployment) | {"environment": environment, "deployable": None}


def serialize_protected_branch(branch: Row) -> Fields:
    access_levels = dict.fromkeys(("push_access_levels", "merge_access_levels"), MAINTAINER_ACCESS_LEVELS)
    return serialize_without_iid(branch) | access_levels


def serialize_wiki_page(wiki_page: Row, *, with_content: bool = True) -> Fields:
    names = ("slug", "title", "format", *(("content", "encoding") if with_content else ()))
    return {name: wiki_page[name] for name in names}


def serialize_project_event(event: Row) -> Fields:
    author = event["author"]
    references = {"project_id": event.area.number, "author_id": author.number, "author_username": author["username"]}
    return serialize_without_iid(event) | references


def serialize_commit_discussion(note: Row) -> Fields:
    serialized_note = serialize_without_iid(note) | {"system": False, "noteable_type": "Commit"}
    return {"id": note["record_key"], "individual_note": True, "notes": [serialized_note]}


REST_SERIALIZERS: dict[str, Callable[[Row], Fields]] = {
    **dict.fromkeys(THREAD_EVENT_RESOURCES, serialize_thread_event),
    "environments": serialize_environment,
    "deployments": serialize_deployment,
    "protected_branches": serialize_protected_branch,
    "wikis": serialize_wiki_page,
    "events": serialize_project_event,
    "commit_comments": serialize_commit_discussion,
}


def list_thread_events(
    resource: str, request: FakeRequest, project: Row, thread_resource: str, iid: str
) -> FakeResponse:
    require_user(request)
    return paginate_rows(
        request, find_thread(request, project, thread_resource, iid).get_list(resource), serialize_thread_event, "asc"
    )


def list_authenticated_resource(resource: str, request: FakeRequest, project: Row) -> FakeResponse:
    require_user(request)
    require_permission(request, project, RECORD_TYPES[resource].list_field)
    return paginate_rows(
        request, project.get_list(RECORD_TYPES[resource].list_field), REST_SERIALIZERS[resource], "asc"
    )


for resource in THREAD_EVENT_RESOURCES:
    register_route(f"/projects/{{project}}/{{kind}}/{{iid}}/resource_{resource}")(partial(list_thread_events, resource))
for resource in ("environments", "deployments", "protected_branches"):
    register_route(f"/projects/{{project}}/{resource}")(partial(list_authenticated_resource, resource))


@register_route("/projects/{project}/packages")
@register_route("/projects/{project}/vulnerabilities", ee=True)
def list_packages_or_vulnerabilities(request: FakeRequest, project: Row) -> FakeResponse:
    """List the rows, or respond with HTTP 403 in the cases where GraphQL returns an empty list."""
    resource = request.path.rpartition("/")[2]
    require_permission(request, project, resource)
    return paginate_rows(request, project.get_list(resource), serialize_without_iid, "asc")


@register_route("/projects/{project}/wikis")
@register_route("/groups/{group}/wikis", ee=True)
def list_wiki_pages(request: FakeRequest, area: Row) -> FakeResponse:
    require_permission(request, area, "wikis")
    serialize = partial(serialize_wiki_page, with_content=get_boolean_param(request, "with_content"))
    return create_list_response(request, request.viewer.filter_visible_rows(area.get_list("wikis")), serialize, {})


@register_route("/projects/{project}/events")
def list_project_events(request: FakeRequest, project: Row) -> FakeResponse:
    """List the events, filtered by the parameters `after` and `before`, which are exclusive dates."""
    require_permission(request, project, "events")
    after, before = request.params.get("after", "0")[:10], request.params.get("before", "9")[:10]
    events = [event for event in project.get_list("events") if after < event["createdAt"][:10] < before]
    return paginate_rows(request, events, serialize_project_event)


@register_route("/projects/{project}/repository/commits/{sha}/discussions")
def list_commit_discussions(request: FakeRequest, project: Row, sha: str) -> FakeResponse:
    require_user(request)
    if not require_repository(request, project).resolve_ref(sha):
        raise create_not_found_error("Commit")
    notes = [note for note in project.get_list("commit_comments") if note["sha"] == sha]
    return paginate_rows(request, notes, serialize_commit_discussion, "asc")


@register_route("/audit_events", ee=True)
def list_instance_audit_events(request: FakeRequest) -> FakeResponse:
    """List the events of all areas. Omit, without an error, those more than 30 days before `created_before`."""
    require_permission(
        request, require_user(request), "auditEvents"
    )  # a denial on the account simulates an expired licence
    if request.viewer.role != "admin":
        raise HttpError(403, message="403 Forbidden")
    end_time = (
        parse_timestamp(request.params["created_before"])
        if "created_before" in request.params
        else request.world.clock.get_time()
    )
    events = (event for resource in AUDIT_EVENT_RESOURCES for event in request.world.get_rows(resource))
    return paginate_rows(
        request,
        [event for event in events if parse_timestamp(event["createdAt"]) >= end_time - 30 * DAY],
        serialize_audit_event,
    )
