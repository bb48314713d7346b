"""A crawl that only counts records, into a temporary mirror. --dry-run and `verify` use it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from copima.core.phases import Phase, Workflow
from copima.core.session import CrawlSession
from copima.core.tasks import Task
from copima.exceptions import CopimaError
from copima.gitlab.areas import AreaInfo
from copima.gitlab.graphql.bundling import bundle_tasks
from copima.gitlab.graphql.tasks import PROBE_SCHEDULING, CountRows, FetchPage, ListReference
from copima.gitlab.resources import AREA_RESOURCES, RESOURCES, GraphQLSource
from copima.gitlab.server_info import ServerInfo
from copima.planning.access import AccessContext, FetchOptions
from copima.planning.saved import SavedScope
from copima.records import get_area_type
from copima.steps.omissions import ResourceAvailability
from copima.steps.resources.step import LIST_RESOURCES, SOURCES, create_list_reference
from copima.steps.setup import CrawlSetup
from copima.steps.users.step import LIST_SOURCE, USERS, lists_all_users
from copima.steps.workflow import LIST_PHASE, WorkflowBuilder
from copima.storage.deletion import CrawlGaps
from copima.storage.state import MirrorState
from copima.streams import StreamKey, SyncMode


@dataclass
class ServerCounts:
    server: ServerInfo
    access: AccessContext
    areas: dict[str, AreaInfo]
    # The areas' paths as a mirror stores them.
    output_paths: dict[str, str]
    # The areas of the compared mirror that are in the scope.
    expected_area_ids: set[str]
    # The survey's own queries, and how long the server worked on them.
    query_count: int
    service_seconds: float
    # A stream that could not be counted is absent.
    counts: dict[StreamKey, int] = field(default_factory=dict)
    contexts: dict[StreamKey, tuple[AccessContext, FetchOptions]] = field(default_factory=dict)

    def rename_account(self, account: str) -> None:
        """Use a pseudonymized mirror's name for the account, which cannot be derived without its key."""
        self.access = replace(self.access, account=account)
        self.contexts = {
            key: (replace(each, account=account), options) for key, (each, options) in self.contexts.items()
        }


class Survey:
    def __init__(self, compared_state: MirrorState | None = None) -> None:
        """With `compared_state`, count the streams of that mirror, and list those that GitLab cannot count."""
        self._compared_state = compared_state
        self.result: ServerCounts | None = None

    def create_workflow(self, session: CrawlSession, setup: CrawlSetup, server: ServerInfo) -> Workflow:
        saved_scope = self._compared_state.header.scope if self._compared_state else SavedScope()
        self._builder = builder = WorkflowBuilder(session, setup, server, saved_scope)
        phases = [
            Phase(LIST_PHASE, "resources", lambda: bundle_tasks(self._count_streams())),
            Phase("finish", "resources", self._collect_counts),
        ]
        return builder.build_workflow([*builder.list_discovery_phases(lambda: None), *phases])

    def _is_requested(self, key: StreamKey) -> bool:
        if not (state := self._compared_state):
            return True
        stream = state.find_stream(*key)
        return bool(stream and stream.views) and not RESOURCES[key.resource].is_optional

    def _count_streams(self) -> Iterator[Task]:
        builder = self._builder
        tracker, targets, server = builder.tracker, builder.targets, builder.server
        for gap in builder.session.mirror.index.list_crawl_gaps():
            if gap.reason == "failed" and gap.resource in AREA_RESOURCES:
                raise CopimaError(f"The {gap.resource} cannot be listed ({gap.detail}). Try again later.")
        availability = ResourceAvailability(server, targets.plan.resources)
        for target in targets.iterate_streams(LIST_RESOURCES):
            sources = [
                s for s in SOURCES[get_area_type(target.area.id), target.resource] if isinstance(s, GraphQLSource)
            ]
            sources = [source for source in sources if source.connection.is_counted or self._compared_state]
            if sources and availability.includes(target) and self._is_requested(target.key):
                target = target._replace(options=replace(target.options, children=()))
                tracker.open_stream(target.key, SyncMode.FILTERED, target.context, target.options)
                for source in sources:
                    reference = create_list_reference(target, source, server, target.options.since)
                    yield (
                        CountRows(reference, scheduling=PROBE_SCHEDULING)
                        if source.connection.is_counted
                        else FetchPage(reference)
                    )
        if lists_all_users(targets.plan, server) and self._is_requested(USERS):
            tracker.open_stream(USERS, SyncMode.FILTERED, tracker.crawl.access, FetchOptions())
            yield CountRows(ListReference(LIST_SOURCE), scheduling=PROBE_SCHEDULING)

    def _collect_counts(self) -> None:
        builder, compared_areas = self._builder, self._compared_state.areas if self._compared_state else {}
        mirror, gaps = builder.session.mirror, CrawlGaps(builder.session.mirror.index.list_crawl_gaps())
        result = ServerCounts(
            builder.server,
            builder.tracker.crawl.access,
            builder.targets.areas,
            {area.id: area.path for area in mirror.state.areas.values()},
            {area.id for area in builder.areas.create_matcher().list_expected_areas(compared_areas)},
            builder.services.batch_size.response_count,
            builder.services.batch_size.service_seconds,
        )
        for key, attempt in mirror.index.iterate_attempts([*LIST_RESOURCES, USERS.resource]):
            if gaps.is_listed(key) and None not in attempt.server_counts.values():
                result.counts[key] = mirror.state.get_file(*key).record_count + (attempt.server_count or 0)
                result.contexts[key] = attempt.context, attempt.options
        self.result = result
