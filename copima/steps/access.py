"""Before records are deleted, checks that the account still has the access with which the crawl began."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from copima.core.tasks import ResponseBatch, Task
from copima.core.transports import RequestTask
from copima.gitlab.areas import ROLE_FIELDS, AreaInfo
from copima.gitlab.graphql.batching import GraphQLHandler
from copima.gitlab.graphql.builder import Nesting, QueryBuilder
from copima.gitlab.graphql.complexity import Fragment
from copima.gitlab.graphql.response import TaskError, TaskResponse
from copima.gitlab.graphql.tasks import GraphQLTask, ListReference
from copima.gitlab.http import ApiRequest, ApiResponse
from copima.gitlab.resources import get_area_resource
from copima.gitlab.server_info import CURRENT_USER_PATH
from copima.records import INSTANCE, Gap, GapCode, get_area_type
from copima.steps.base import Handlers
from copima.steps.targets import CrawlTargets
from copima.streams import StreamKey


class CheckRole(GraphQLTask, frozen=True):
    expected_role: int | None = None
    # The area's resources that have missing records.
    resources: tuple[str, ...] = ()

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.target.area_id, self.resources[0])


class CheckAdministrator(RequestTask, frozen=True):
    streams: tuple[StreamKey, ...]

    @property
    def stream(self) -> StreamKey:
        return self.streams[0]


def create_access_handlers(builder: QueryBuilder) -> Handlers:
    return Handlers(request={CheckAdministrator: _AdministratorHandler()}, graphql={CheckRole: _RoleHandler(builder)})


def create_access_checks(streams: Collection[StreamKey], targets: CrawlTargets, is_admin: bool) -> Iterator[Task]:
    """Yield the access checks for `streams`: one check if `is_admin`, and otherwise a role check per area."""
    if is_admin and streams:
        yield CheckAdministrator(tuple(streams))
    resources_by_area = defaultdict(list)
    for area_id, resource in (stream for stream in streams if stream.area_id != INSTANCE and not is_admin):
        resources_by_area[area_id].append(resource)
    for area_id, resources in resources_by_area.items():
        area, resource = targets.get_area(area_id), get_area_resource(area_id)
        yield CheckRole(ListReference(f"{resource}:Query.{resource}", area_id, area.path), area.role, tuple(resources))


def _report_changed_access(streams: Iterable[StreamKey], cause: str, batch: ResponseBatch) -> None:
    detail = f"{cause}, so no missing record was deleted; run the command again"
    batch.gaps += [Gap(*stream, "failed", detail, code=GapCode.ACCESS_CHANGED) for stream in streams]


class _AdministratorHandler:
    def build_request(self, task: CheckAdministrator) -> ApiRequest:
        return ApiRequest(CURRENT_USER_PATH)

    def parse_response(self, task: CheckAdministrator, response: ApiResponse, batch: ResponseBatch) -> None:
        if not (isinstance(response.data, dict) and response.data.get("is_admin") is True):
            _report_changed_access(task.streams, response.error or "the account is no longer an administrator", batch)


class _RoleHandler(GraphQLHandler[CheckRole]):
    def __init__(self, builder: QueryBuilder) -> None:
        self._builder = builder

    def get_anchor(self, task: CheckRole) -> str:
        return get_area_type(task.target.area_id)

    def build_selection(self, task: CheckRole, alias: str, page_size: int, nesting: Nesting) -> Fragment:
        selection = task.target.source.connection.selection
        fields = self._builder.get_row_builder(task.target).select_some_fields(selection, ROLE_FIELDS, nesting)
        return Fragment(f"{alias}:id {fields.text}", fields.complexity + 1)

    def parse_response(self, task: CheckRole, response: TaskResponse, batch: ResponseBatch) -> None:
        if error := response.owner.first_error:
            raise error
        if not response.owner.value or AreaInfo.from_record(response.owner.value).role != task.expected_role:
            _report_changed_access(self._list_streams(task), "the account's role changed during the crawl", batch)

    def handle_error(self, task: CheckRole, page_size: int, error: TaskError, batch: ResponseBatch) -> None:
        if not batch.retry_task(task):
            _report_changed_access(
                self._list_streams(task), f"the account's role cannot be read ({error.detail})", batch
            )

    @staticmethod
    def _list_streams(task: CheckRole) -> list[StreamKey]:
        return [StreamKey(task.target.area_id, resource) for resource in task.resources]
