"""Opens the streams of steps 3 and 4, checks access before their deletions, and reopens the stale streams."""

from collections.abc import Collection, Iterator

from copima.core.tasks import Task
from copima.gitlab.resources import PER_PARENT_RESOURCES, get_listing_resources
from copima.gitlab.server_info import ServerInfo
from copima.records import INSTANCE
from copima.steps import omissions
from copima.steps.access import create_access_checks
from copima.steps.base import StreamFilter
from copima.steps.parents import ParentStreams
from copima.steps.repository.step import RepositoryStep
from copima.steps.resources.step import LIST_RESOURCES, ResourcesStep
from copima.steps.targets import CrawlTargets, StreamTarget
from copima.storage.state import MirrorState
from copima.storage.streams import StreamTracker
from copima.streams import StreamKey


class StreamOpener:
    def __init__(
        self,
        tracker: StreamTracker,
        targets: CrawlTargets,
        server: ServerInfo,
        resources: ResourcesStep,
        repository: RepositoryStep,
        parents: ParentStreams,
    ) -> None:
        self._tracker, self._targets = tracker, targets
        self._resources, self._repository, self._parents = resources, repository, parents
        self._availability = omissions.ResourceAvailability(server, targets.plan.resources)

    def open_lists(self, is_due: StreamFilter) -> Iterator[Task]:
        self._tracker.add_gaps(self._availability.gaps)
        opened_areas = []
        for area in (*self._targets.areas.values(), self._targets.instance):
            for target in self._targets.list_streams(area, LIST_RESOURCES):
                if self._availability.includes(target) and is_due(target):
                    self._tracker.add_gaps(omissions.list_import_gaps(target))
                    yield from self._resources.open_stream(target)
            streams = self._repository.list_streams(area)
            streams = {name: each for name, each in streams.items() if self._availability.includes(each)}
            if any(map(is_due, streams.values())) and self._repository.may_have_changed(area, streams):
                self._tracker.add_gaps(gap for stream in streams.values() for gap in omissions.list_import_gaps(stream))
                yield from self._repository.open_streams(area, streams)
                opened_areas.append(area)
        self._repository.report_ban_risk(opened_areas)

    def open_stale_lists(self, is_retry: bool) -> Iterator[Task]:
        """Reopen the stale streams. If `is_retry`, skip those not yet opened, which the next sync fetches."""
        if stale := self._tracker.list_stale_streams(only_attempted=is_retry):
            yield from self.open_lists(lambda target: target.key in stale)

    def open_per_parent_streams(self) -> Iterator[Task]:
        for target in self._targets.iterate_streams(PER_PARENT_RESOURCES & self._targets.plan.resources):
            if self._availability.includes(target):
                self._tracker.add_gaps(omissions.list_import_gaps(target))
                yield from self._parents.open_stream(target)

    def check_access(self, resources: Collection[str]) -> Iterator[Task]:
        streams = self._tracker.find_deletions(resources).keys
        return create_access_checks(streams, self._targets, self._tracker.crawl.access.is_admin)


def create_retry_filter(state: MirrorState) -> StreamFilter:
    """Select the streams that have a failure, or that no crawl has finished."""
    failed = {
        StreamKey(area.id, name)
        for area, resource, stream in state.iterate_streams()
        if any(gap.reason == "failed" for gap in stream.list_gaps())
        for name in get_listing_resources(resource)
    }

    def is_due(target: StreamTarget) -> bool:
        views = stream.views if (stream := state.find_stream(*target.key)) else ()
        has_finished = any(state.get_checkpoint(view).attempted_at for view in views)
        return not has_finished or target.key in failed or (INSTANCE, target.resource) in failed

    return is_due
