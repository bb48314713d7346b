"""Opens the streams of shares and settings, which are closed together with the other lists."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby

from copima.core.phases import Phase
from copima.core.session import CrawlSession
from copima.core.tasks import Task
from copima.gitlab.graphql.builder import QueryBuilder
from copima.gitlab.server_info import ServerInfo
from copima.records import INSTANCE, Gap
from copima.steps import omissions
from copima.steps.access_review import probes, settings, shares
from copima.steps.base import Handlers, StreamFilter
from copima.steps.targets import CrawlTargets, StreamTarget
from copima.storage.streams import StreamTracker
from copima.streams import SyncMode

SETTINGS_RESOURCES = ("merge_settings", "group_settings", "approval_settings")
ACCESS_REVIEW_RESOURCES = (shares.RESOURCE, *SETTINGS_RESOURCES)


class AccessReviewStep:
    def __init__(
        self,
        session: CrawlSession,
        tracker: StreamTracker,
        targets: CrawlTargets,
        server: ServerInfo,
        builder: QueryBuilder,
    ) -> None:
        self._mirror, self._tracker, self._targets, self._server = session.mirror, tracker, targets, server
        self._availability = omissions.ResourceAvailability(server, targets.plan.resources)
        self._planner = shares.SharePlanner(session.mirror, session.frontier.staging, targets, server)
        self.handlers = Handlers(
            request={
                shares.FetchAreaShares: shares.AreaSharesHandler(session.mirror),
                shares.ListProjectShares: shares.ProjectListHandler(session.mirror),
                settings.FetchRestSettings: settings.RestSettingsHandler(),
            },
            graphql={
                probes.ProbeShares: probes.ProbeHandler(builder),
                settings.FetchSettings: settings.SettingsHandler(builder),
            },
        )

    def add_first_tasks(self, other_tasks: Iterable[Task], is_due: StreamFilter) -> Iterator[Task]:
        """Yield an area's tasks after its `other_tasks`, so that they share a query. `list_phases` must follow."""
        tasks_by_area = defaultdict(list)
        for task in self._open_lists(is_due):
            tasks_by_area[task.stream.area_id].append(task)
        for area_id, tasks in groupby(other_tasks, lambda task: task.stream.area_id):
            yield from chain(tasks, tasks_by_area.pop(area_id, ()))
        yield from chain.from_iterable(tasks_by_area.values())

    def _open_lists(self, is_due: StreamFilter) -> Iterator[Task]:
        self._report_own_tokens_only(is_due)
        area_ids = []
        for target in self._open_streams(is_due):
            if target.resource == shares.RESOURCE:
                area_ids.append(target.area.id)
            else:
                yield settings.create_settings_task(target)
        yield from self._planner.create_probes(area_ids)

    def list_phases(self) -> list[Phase]:
        planner = self._planner
        return [
            Phase("list shares", "resources", lambda: planner.list_projects(self._list_open_share_areas())),
            Phase("fetch shares", "resources", lambda: planner.fetch_remaining_areas(self._list_open_share_areas())),
        ]

    def open_stale_lists(self, is_retry: bool) -> Iterator[Task]:
        stale = self._tracker.list_stale_streams(only_attempted=is_retry)
        has_stale_stream = any(key.resource in ACCESS_REVIEW_RESOURCES for key in stale)
        for target in self._open_streams(lambda target: target.key in stale) if has_stale_stream else ():
            is_share = target.resource == shares.RESOURCE
            yield shares.create_area_task(target.area.id) if is_share else settings.create_settings_task(target)

    def _open_streams(self, is_due: StreamFilter) -> Iterator[StreamTarget]:
        for target in self._targets.iterate_streams(self._targets.plan.resources.intersection(ACCESS_REVIEW_RESOURCES)):
            if self._availability.includes(target) and is_due(target):
                self._tracker.open_stream(target.key, SyncMode.FULL, target.context, target.options)
                yield target

    def _list_open_share_areas(self) -> list[str]:
        return [key.area_id for key, _ in self._mirror.index.iterate_attempts([shares.RESOURCE])]

    def _report_own_tokens_only(self, is_due: StreamFilter) -> None:
        """Add a gap if GitLab silently lists only the account's own tokens (lib/api/personal_access_tokens.rb)."""
        user, target = self._server.user, self._targets.find_stream(INSTANCE, "personal_access_tokens")
        if user and target and is_due(target) and (not user.is_admin or user.is_admin_in_rest is False):
            remedy = omissions.ADMIN_MODE_REMEDY if user.is_admin else "the others need an administrator's token"
            self._tracker.add_gaps([Gap(*target.key, "denied", f"only the account's own tokens are listed; {remedy}")])
