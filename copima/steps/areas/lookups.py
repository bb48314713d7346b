"""Finds a group or project by its path, and follows one that has moved."""

import re
from urllib.parse import quote

from copima.core.tasks import ResponseBatch, StagedValue
from copima.core.transports import RequestTask
from copima.gitlab.graphql.batching import GraphQLHandler
from copima.gitlab.graphql.builder import ID, Nesting
from copima.gitlab.graphql.complexity import Fragment, format_literal, select_field
from copima.gitlab.graphql.response import TaskError, TaskResponse
from copima.gitlab.graphql.tasks import FetchPage, GraphQLTask, ListReference, create_lookup_tasks
from copima.gitlab.http import ApiRequest, ApiResponse
from copima.gitlab.rest import RestListHandler, RestPageTask, classify_failure
from copima.records import INSTANCE, Record
from copima.steps.base import Handlers
from copima.streams import StreamKey

PROJECTS_SOURCE, GROUPS_SOURCE = "projects:Query.projects", "groups:Query.groups"
NAMESPACE = "areas"  # in the staging store


class ResolveProject(GraphQLTask, frozen=True):
    """Find a project's id. The ids are then fetched a hundred at a time, which has a lower complexity."""

    path: str = ""


class TraceArea(RequestTask, frozen=True):
    """Find an area by its numeric id or by an old path. GraphQL has no redirects, but REST does."""

    resource: str
    id_or_path: str
    # The name in the scope that this is a lookup for, if any.
    name: str = ""

    @property
    def stream(self) -> StreamKey:
        return StreamKey(INSTANCE, self.resource)


class FetchGroupPaths(RestPageTask, frozen=True):
    """List the groups of a server that is too old to have `Query.groups`."""


def create_path_lookup(resource: str, path: str) -> GraphQLTask:
    if resource == "groups":
        return FetchPage(ListReference("groups:Query.group", args={"fullPath": format_literal(path)}))
    return ResolveProject(ListReference(PROJECTS_SOURCE), path)


def create_lookup_handlers() -> Handlers:
    projects = _ProjectResolver()
    return Handlers(
        request={TraceArea: _TraceHandler(), FetchGroupPaths: _GroupPathHandler()},
        graphql={ResolveProject: projects},
        batch_processors=[projects.fetch_resolved_projects],
    )


class _ProjectResolver(GraphQLHandler[ResolveProject]):
    def __init__(self) -> None:
        self._resolved_ids: list[str] = []

    def build_selection(self, task: ResolveProject, alias: str, page_size: int, nesting: Nesting) -> Fragment:
        return select_field("Query", "project", ID, {"fullPath": format_literal(task.path)}, alias)

    def parse_response(self, task: ResolveProject, response: TaskResponse, batch: ResponseBatch) -> None:
        if response.node.value:
            self._resolved_ids.append(response.node.value["id"])
        elif error := response.node.first_error:
            raise error

    def handle_error(self, task: ResolveProject, page_size: int, error: TaskError, batch: ResponseBatch) -> None:
        if not batch.retry_task(task):
            batch.add_gap(task, "failed", error.detail, task.path)

    def fetch_resolved_projects(self, batch: ResponseBatch) -> None:
        """Add lookup tasks for the resolved project ids to `batch`, directly after their response is parsed."""
        batch.add_tasks(create_lookup_tasks(PROJECTS_SOURCE, self._resolved_ids))
        self._resolved_ids = []


class _TraceHandler:
    def build_request(self, task: TraceArea) -> ApiRequest:
        query = "?with_projects=false" if task.resource == "groups" else ""
        return ApiRequest(f"/api/v4/{task.resource}/{quote(task.id_or_path, safe='')}{query}", may_have_moved=True)

    def parse_response(self, task: TraceArea, response: ApiResponse, batch: ResponseBatch) -> None:
        area = response.data if response.status == 200 and isinstance(response.data, dict) else {}
        redirect = re.search(r"/api/v4/\w+/(\d+)", response.headers.get("location", ""))
        if redirect and redirect[1] != task.id_or_path:
            batch.next_tasks.append(TraceArea(task.resource, redirect[1], task.name))
        elif path := area.get("full_path") or area.get("path_with_namespace"):
            batch.next_tasks.append(create_path_lookup(task.resource, path))
            if task.name:
                batch.staged_values.append(StagedValue(NAMESPACE, "redirect", task.name, path.lower()))
        elif response.error:
            batch.add_gap(task, *classify_failure(response), task.name or None)


class _GroupPathHandler(RestListHandler[FetchGroupPaths]):
    def handle_rows(self, task: FetchGroupPaths, rows: list[Record], batch: ResponseBatch) -> None:
        batch.add_tasks(create_path_lookup("groups", str(row.get("full_path") or row["path"])) for row in rows)
