"""Reduces the requests for audit events, which GitLab lists for one group or project at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, SchedulingInfo, StagedValue, Task
from copima.gitlab.areas import DEVELOPER, AreaInfo
from copima.gitlab.http import ApiRequest, ApiResponse
from copima.gitlab.rest import RestListHandler, RestPageTask, RestPosition
from copima.gitlab.server_info import ServerInfo
from copima.records import Record, get_area_type, get_numeric_id, is_group
from copima.steps.base import Handlers
from copima.steps.targets import CrawlTargets, StreamTarget
from copima.storage.streams import StreamTracker
from copima.utils.durations import SECONDS_PER_DAY
from copima.utils.text import format_timestamp

# The value of the parameter `entity_type`, by resource.
ENTITY_TYPES = {"audit_events": "Group", "project_audit_events": "Project"}
INSTANCE_SOURCE = "instance_audit_events:Query/audit_events"
# One query covers at most 30 days (doc/api/audit_events.md).
MAX_PROBE_AGE_SECONDS = 29 * SECONDS_PER_DAY
MIN_AREA_COUNT = 3
CHANGED, COMPLETE = "changed", "complete"
REFUSAL = "HTTP 403: this account's role shows no audit events, or the licence lacks them"


class FetchAuditEvents(RestPageTask, frozen=True):
    """Store one page of an area's audit events."""


class ProbeAuditEvents(RestPageTask, frozen=True):
    """Stage the areas that have new events, from an administrator's list of all (ee/lib/api/audit_events.rb)."""

    max_page_count: int = 0


def create_audit_task(source_name: str, area: AreaInfo, params: dict[str, str]) -> Task:
    """Return the task of `area`. A subgroup waits for its top-level group, whose response can make it unnecessary."""
    top_level_path, _, subpath = area.path.partition("/")
    scheduling = SchedulingInfo(barrier=f"audit events {top_level_path}", waits_for_barrier=bool(subpath))
    return FetchAuditEvents(
        source_name, area.id, params=params, scheduling=scheduling if is_group(area.id) else SchedulingInfo()
    )


def _get_namespace(entity_type: str) -> str:
    return f"audit probe {entity_type}"


class AuditEventProbes:
    def __init__(
        self, staging: StagingStore, tracker: StreamTracker, targets: CrawlTargets, server: ServerInfo
    ) -> None:
        self._staging, self._tracker, self._targets = staging, tracker, targets
        self._is_admin = bool(server.user and server.is_admin and server.user.is_admin_in_rest is not False)
        list_handler = _AuditEventHandler(targets, self._is_admin)
        self.handlers = Handlers(request={FetchAuditEvents: list_handler, ProbeAuditEvents: _ProbeHandler()})

    def _get_watermark(self, target: StreamTarget) -> float | None:
        """Return the watermark of `target`, or None if the probe cannot cover all events since then."""
        tracker = self._tracker
        watermark = tracker.get_watermark(tracker.find_current_view(target.key, target.context, target.options))
        return watermark if watermark and tracker.crawl.watermark - watermark < MAX_PROBE_AGE_SECONDS else None

    def create_tasks(self) -> Iterator[Task]:
        for resource, entity_type in ENTITY_TYPES.items() if self._is_admin else ():
            watermarks = list(filter(None, map(self._get_watermark, self._targets.iterate_streams([resource]))))
            if len(watermarks) >= MIN_AREA_COUNT:
                params = {"entity_type": entity_type, "created_after": format_timestamp(min(watermarks))}
                yield ProbeAuditEvents(INSTANCE_SOURCE, params=params, max_page_count=len(watermarks) // 2)

    def is_unchanged(self, target: StreamTarget) -> bool:
        """Return True if `target` has no new events. Call this only after the tasks of `create_tasks` finish."""
        if target.resource not in ENTITY_TYPES or not self._get_watermark(target):
            return False
        namespace, area_id = _get_namespace(get_area_type(target.area.id)), get_numeric_id(target.area.id)
        get_values = self._staging.get_values
        return bool(get_values(namespace, COMPLETE)) and not get_values(namespace, CHANGED, [area_id])


class _ProbeHandler(RestListHandler[ProbeAuditEvents]):
    """Handles the probe. An incomplete probe adds no gap, because each area's own list is then fetched."""

    def parse_response(self, task: ProbeAuditEvents, response: ApiResponse, batch: ResponseBatch) -> None:
        super().parse_response(task, response, batch)
        if batch.gaps:
            batch.gaps, batch.staged_values, batch.next_tasks = [], [], []

    def handle_page(
        self, task: ProbeAuditEvents, rows: list[Record], next_position: RestPosition | None, batch: ResponseBatch
    ) -> None:
        entity_type = task.params["entity_type"]
        if not all("entity_id" in row for row in rows):
            return
        namespace = _get_namespace(entity_type)
        batch.staged_values += [StagedValue(namespace, CHANGED, str(row["entity_id"])) for row in rows]
        if not next_position:
            batch.staged_values.append(StagedValue(namespace, COMPLETE, ""))
        elif next_position.page_count < task.max_page_count:
            batch.next_tasks.append(task.create_follow_up(position=next_position))


@dataclass(frozen=True)
class _RefusalCause:
    resource: str
    # Either the top-level group whose licence lacks the feature, or the role that cannot read audit events.
    top_level_path: str | None = None
    access_level: int | None = None


class _AuditEventHandler(RestListHandler[FetchAuditEvents]):
    """Handles audit events. After a denial, areas with the same cause are skipped. An auditor is never denied."""

    def __init__(self, targets: CrawlTargets, is_admin: bool) -> None:
        self._targets, self._is_admin = targets, is_admin
        self._known_causes: set[_RefusalCause] = set()

    def _get_cause(self, task: FetchAuditEvents) -> _RefusalCause | None:
        """Return the cause of a denial of `task`, if the account's role determines it."""
        area = self._targets.get_area(task.area_id)
        if self._is_admin or (area.access_level or 0) >= task.source.endpoint.complete_from_level:
            return _RefusalCause(task.stream.resource, area.path.partition("/")[0])
        # Roles are not ordered: Security Manager is below Developer, and reads all (config/authz/roles/).
        is_role_too_low = area.access_level is not None and area.access_level < DEVELOPER
        return _RefusalCause(task.stream.resource, access_level=area.access_level) if is_role_too_low else None

    def build_request(self, task: FetchAuditEvents) -> ApiRequest | None:
        return None if self._get_cause(task) in self._known_causes else super().build_request(task)

    def parse_response(self, task: FetchAuditEvents, response: ApiResponse, batch: ResponseBatch) -> None:
        cause, is_skipped = self._get_cause(task), not (response.status or response.error)
        if not cause or not (is_skipped or response.status == 403):
            super().parse_response(task, response, batch)
            return
        # A licence applies to a whole top-level group, so a subgroup's own denial is no evidence about it.
        if cause.top_level_path in (None, self._targets.get_area(task.area_id).path):
            self._known_causes.add(cause)
        batch.add_gap(task, "denied", REFUSAL)
