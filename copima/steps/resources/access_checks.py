"""Uses REST to distinguish an empty list from a denied one, which GraphQL can also return as empty."""

from copima.core.tasks import ResponseBatch
from copima.core.transports import RequestTask
from copima.gitlab.graphql.tasks import FetchPage, PlanPages
from copima.gitlab.http import ApiRequest, ApiResponse
from copima.gitlab.rest import classify_failure
from copima.records import ANONYMOUS, get_numeric_id
from copima.steps.base import Handlers
from copima.steps.targets import CrawlTargets
from copima.storage.index import RecordIndex
from copima.storage.streams import StreamTracker
from copima.streams import StreamKey


class CheckListAccess(RequestTask, frozen=True):
    empty_task: PlanPages | FetchPage

    @property
    def stream(self) -> StreamKey:
        return self.empty_task.stream


class AccessChecker:
    def __init__(self, index: RecordIndex, tracker: StreamTracker, targets: CrawlTargets) -> None:
        self._index, self._tracker, self._targets = index, tracker, targets
        self.handlers = Handlers(request={CheckListAccess: self})

    def schedule_access_check(self, task: PlanPages | FetchPage, batch: ResponseBatch) -> None:
        """Schedule an empty list's check. A default list is checked only if records would be lost or may be hidden."""
        source = task.target.source
        if source.connection.access_check_path and (
            source.resource.is_optional
            or task.remaining_row_count
            or self._index.has_rows(task.stream)
            or self._may_hide_pipelines(task)
            or self._may_be_members_only(task)
        ):
            batch.next_tasks.append(CheckListAccess(task))

    def _may_hide_pipelines(self, task: PlanPages | FetchPage) -> bool:
        area = self._targets.get_area(task.target.area_id)
        return task.stream.resource == "pipelines" and area.has_public_jobs is False and area.commit_count is None

    def _may_be_members_only(self, task: PlanPages | FetchPage) -> bool:
        """Return True if the list may be members-only. At one request per project, a sync rechecks only denials."""
        access, target = self._tracker.crawl.access, self._targets.find_stream(*task.stream)
        if not (target and task.target.source.connection.may_be_members_only) or access.is_admin:
            return False
        is_member = access.account != ANONYMOUS and target.area.access_level != 0
        view = self._tracker.find_current_view(target.key, target.context, target.options)
        return not (is_member or target.area.is_repository_empty or self._tracker.get_watermark(view))

    def build_request(self, task: CheckListAccess) -> ApiRequest:
        path = task.empty_task.target.source.connection.access_check_path
        return ApiRequest(f"/api/v4/projects/{get_numeric_id(task.stream.area_id)}/{path}?per_page=1")

    def parse_response(self, task: CheckListAccess, response: ApiResponse, batch: ResponseBatch) -> None:
        empty_task, target = task.empty_task, task.empty_task.target
        if response.status != 200:
            if (failure := classify_failure(response))[0] != "unsupported":
                batch.add_gap(task, *failure)
            return
        is_same_list = not (target.args or target.source.connection.variant or target.source.resource.is_optional)
        is_first_page = isinstance(empty_task, PlanPages) or not empty_task.position.cursor
        if is_same_list and is_first_page and response.data and not batch.retry_task(empty_task):
            batch.add_gap(task, "failed", "GraphQL returns an empty list, although REST returns rows")
