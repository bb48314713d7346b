"""Creates the first tasks of each list: for all of its rows or, in a sync, for those that have changed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain, pairwise
from typing import Final, Protocol

from copima.core.tasks import ResponseBatch, Task
from copima.gitlab.areas import DEVELOPER, AreaInfo
from copima.gitlab.graphql.complexity import format_literal
from copima.gitlab.graphql.tasks import PROBE_SCHEDULING, FetchPage, ListReference, PlanPages
from copima.gitlab.resources import GRAPHQL_SOURCES, RESOURCES, REST_SOURCES, GraphQLSource, RestSource, track_resources
from copima.gitlab.resources.types import RestEndpoint
from copima.gitlab.rest import RestListHandler, RestPageTask
from copima.gitlab.server_info import ServerInfo
from copima.records import Gap, get_area_type, is_group
from copima.steps.base import Handlers
from copima.steps.omissions import ADMIN_MODE_REMEDY
from copima.steps.resources.audit_events import ENTITY_TYPES, create_audit_task
from copima.steps.resources.changes import create_incremental_tasks
from copima.steps.targets import CrawlTargets, StreamTarget
from copima.storage.index import RecordIndex
from copima.storage.streams import StreamTracker
from copima.streams import SyncMode
from copima.utils.durations import SECONDS_PER_DAY
from copima.utils.text import format_timestamp

NAME: Final = "resources"
# The newest value is last, because values are removed from the end of a list that the server rejects.
ALL_MEMBER_RELATIONS = {
    "Group": "[DIRECT,INHERITED,SHARED_FROM_GROUPS]",
    "Project": "[DIRECT,INHERITED,INVITED_GROUPS,SHARED_INTO_ANCESTORS]",
}
# By area type and resource.
SOURCES: dict[tuple[str, str], list[GraphQLSource | RestSource]] = defaultdict(list)
LIST_RESOURCES: set[str] = set()


def _index_sources() -> None:
    SOURCES.clear()
    for each in GRAPHQL_SOURCES.values():
        if each.resource.step == NAME and not (each.locator or each.connection.is_on_demand):
            SOURCES[each.area_type, each.resource.name].append(each)
    for rest in REST_SOURCES.values():
        if rest.resource.step == NAME and not (rest.endpoint.parent or rest.endpoint.is_on_demand):
            SOURCES[rest.endpoint.owner, rest.resource.name].append(rest)
    LIST_RESOURCES.clear()
    LIST_RESOURCES.update(resource for _, resource in SOURCES)


track_resources(_index_sources)


class ChangeProbes(Protocol):
    """Detects unchanged streams in bulk, before a sync opens them."""

    handlers: Handlers

    def create_tasks(self) -> Iterator[Task]: ...

    def is_unchanged(self, target: StreamTarget) -> bool: ...


class FetchRestPage(RestPageTask, frozen=True):
    """Store the rows of a REST list unchanged."""


def _create_rest_task(source_name: str, area: AreaInfo, params: dict[str, str]) -> Task:
    return FetchRestPage(source_name, area.id, params=params)


def create_list_reference(
    target: StreamTarget, source: GraphQLSource, server: ServerInfo, since: float | None
) -> ListReference:
    args = {} if since is None else {"updatedAfter": format_literal(format_timestamp(since))}
    if target.context.includes_inherited:
        args["relations"] = ALL_MEMBER_RELATIONS[source.area_type]
    if target.context.is_scoped and source.connection.user_argument:
        args[source.connection.user_argument] = format_literal(server.user.id if server.user else "gid://gitlab/User/0")
    group_path = target.area.path if is_group(target.area.id) else ""
    return ListReference(source.name, target.area.id, group_path, args, target.options.children)


class ResourcesStep:
    def __init__(
        self,
        tracker: StreamTracker,
        targets: CrawlTargets,
        server: ServerInfo,
        index: RecordIndex,
        probes: Sequence[ChangeProbes],
    ) -> None:
        self._tracker, self._targets, self._server = tracker, targets, server
        self._index, self._probes = index, probes
        self.handlers = Handlers(request={FetchRestPage: RestListHandler()})
        for probe in probes:
            self.handlers |= probe.handlers
        if targets.plan.is_narrowed or targets.plan.record_processors:
            self.handlers.batch_processors.append(self._remove_records_outside_scope)

    def probe_for_changes(self) -> Iterator[Task]:
        return chain.from_iterable(probe.create_tasks() for probe in self._probes)

    def open_stream(self, target: StreamTarget) -> Iterator[Task]:
        if any(probe.is_unchanged(target) for probe in self._probes):
            # In this mode the stream's last full refresh keeps its date, so its own list is still fetched in time.
            self._tracker.open_stream(target.key, SyncMode.INCREMENTAL, target.context, target.options)
            return
        sources = SOURCES[get_area_type(target.area.id), target.resource]
        mode, since = self._choose_mode(target, sources[0])
        self._tracker.open_stream(target.key, mode, target.context, target.options)
        for source in sources:
            if isinstance(source, RestSource):
                self._report_own_rows_only(target, source.endpoint)
                all_params = _list_time_params(
                    source.endpoint, since, target.area.created_at, self._tracker.crawl.watermark
                )
                create_task = create_audit_task if target.resource in ENTITY_TYPES else _create_rest_task
                yield from (create_task(source.name, target.area, params) for params in all_params)
                continue
            reference = create_list_reference(target, source, self._server, since)
            if mode == SyncMode.INCREMENTAL:
                has_since, has_records = target.options.since is not None, self._index.has_rows(target.key)
                yield from create_incremental_tasks(reference, has_since=has_since, has_records=has_records)
            elif source.connection.is_counted:
                yield PlanPages(reference, scheduling=PROBE_SCHEDULING)
            else:
                yield FetchPage(reference)

    def _choose_mode(self, target: StreamTarget, source: GraphQLSource | RestSource) -> tuple[SyncMode, float | None]:
        """Return the mode, and the time from which to request rows."""
        tracker, since = self._tracker, target.options.since
        if target.context.is_scoped:  # the scope may have grown since the watermark
            return SyncMode.FULL if self._targets.plan.covers_saved_scope else SyncMode.FILTERED, None
        if source.endpoint.since_param if isinstance(source, RestSource) else source.connection.is_incremental:
            watermark = tracker.get_watermark(tracker.find_current_view(target.key, target.context, target.options))
            if watermark is not None:
                return SyncMode.INCREMENTAL, max(watermark, since or watermark)
        return (SyncMode.FULL, None) if since is None else (SyncMode.FILTERED, since)

    def _report_own_rows_only(self, target: StreamTarget, endpoint: RestEndpoint) -> None:
        user = self._server.user
        if DEVELOPER <= (target.area.access_level or 0) < endpoint.complete_from_level and not self._server.is_admin:
            self._tracker.add_gaps([Gap(*target.key, "denied", "this role sees only its own actions")])
        elif endpoint.complete_from_level and user and user.is_admin_in_rest is False:
            detail = f"only the account's own actions may be listed; {ADMIN_MODE_REMEDY}"
            self._tracker.add_gaps([Gap(*target.key, "denied", detail)])

    def _remove_records_outside_scope(self, batch: ResponseBatch) -> None:
        removed_ids = set()
        for records in batch.record_batches:
            if get_reference := RESOURCES[records.resource].get_scope_reference:
                removed_ids |= {r["id"] for r in records.records if not self._targets.is_in_scope(get_reference(r))}
                records.records = [record for record in records.records if record["id"] not in removed_ids]
        batch.remove_children(removed_ids)


def _list_time_params(
    endpoint: RestEndpoint, since: float | None, oldest_area_time: str | None, now: float
) -> list[dict[str, str]]:
    """Return the time parameters of each request with which a REST list begins."""
    if endpoint.window_days:
        start = since or (datetime.fromisoformat(oldest_area_time).timestamp() if oldest_area_time else now)
        times = range(int(start), int(max(start, now)) + 1, endpoint.window_days * SECONDS_PER_DAY)
        # Without `since`, the first window has no lower bound, in case a row is older than the oldest area.
        windows = pairwise([*([] if since else [""]), *map(format_timestamp, times), ""])
        return [
            {name: time for name, time in zip(("created_after", "created_before"), window, strict=True) if time}
            for window in windows
        ]
    if since is None:
        return [{}]
    # `after` is an exclusive date in the server's time zone (lib/api/project_events.rb).
    is_date = endpoint.since_param == "after"
    return [
        {
            endpoint.since_param: format_timestamp(since - 2 * SECONDS_PER_DAY)[:10]
            if is_date
            else format_timestamp(since)
        }
    ]
