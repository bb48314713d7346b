"""Lists a project's branches and tags. Their tips determine whether to fetch the rest, with Git or through REST."""

import logging
from collections.abc import Iterator
from datetime import datetime
from typing import Final

from copima.core.staging import StagingStore
from copima.core.tasks import REQUEST_COST, ResponseBatch, SchedulingInfo, Task
from copima.core.transports import LocalTask
from copima.gitlab.areas import AreaInfo
from copima.gitlab.http import MAX_PAGE_SIZE
from copima.records import is_group
from copima.steps.base import Handlers
from copima.steps.repository.git.planner import GitPlanner
from copima.steps.repository.git.policy import describe_ban_risk
from copima.steps.repository.refs import REQUIRED_REFS, FetchRefs, RefHandler, create_ref_task, read_refs
from copima.steps.repository.rest.reader import RestReader
from copima.steps.repository.tree import TreeUpdater
from copima.steps.targets import CrawlTargets, StreamTarget
from copima.storage.state import MirrorState
from copima.storage.streams import StreamTracker
from copima.streams import NO_METADATA, StreamKey, StreamMetadata, SyncMode

logger = logging.getLogger(__name__)
NAME: Final = "repository"
# A push updates lastActivityAt only if that is more than an hour old (app/models/event.rb).
ACTIVITY_THROTTLE_SECONDS = 3600
# A started repository has priority over the next one, which limits the number of staged commits.
STARTED_PRIORITY = 100


class PlanRepository(LocalTask, frozen=True):
    area_id: str
    expected_commit_count: int = 0
    # The tags have not been listed yet.
    defers_tags: bool = False

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.area_id, "commits")

    @property
    def remaining_cost(self) -> int:
        return self.cost + REQUEST_COST * (2 + self.expected_commit_count // MAX_PAGE_SIZE)


class RepositoryStep:
    def __init__(
        self,
        state: MirrorState,
        staging: StagingStore,
        tracker: StreamTracker,
        targets: CrawlTargets,
        tree_updater: TreeUpdater,
        rest_reader: RestReader,
        git: GitPlanner,
    ) -> None:
        self._state, self._staging, self._tracker, self._targets = state, staging, tracker, targets
        self._tree_updater, self._rest_reader, self._git = tree_updater, rest_reader, git
        self._has_reported_risk = False
        self.handlers = Handlers(local={PlanRepository: self._plan_repository}, request={FetchRefs: RefHandler()})
        self.handlers |= tree_updater.handlers | rest_reader.handlers

    def list_streams(self, area: AreaInfo) -> dict[str, StreamTarget]:
        return {target.resource: target for target in self._targets.list_streams(area, REQUIRED_REFS)}

    def may_have_changed(self, area: AreaInfo, streams: dict[str, StreamTarget]) -> bool:
        views = [self._tracker.find_current_view(each.key, each.context, each.options) for each in streams.values()]
        watermarks = [watermark for view in views if (watermark := self._tracker.get_watermark(view)) is not None]
        if len(watermarks) < len(views) or not area.last_activity_at:
            return True
        has_activity = (
            datetime.fromisoformat(area.last_activity_at).timestamp() >= min(watermarks) - ACTIVITY_THROTTLE_SECONDS
        )
        has_same_attributes = any(view and view.metadata.repository_hash == area.repository_hash for view in views)
        if has_activity or not has_same_attributes:
            return True
        return self._tree_updater.has_damaged_files(streams) or self._git.has_pending_work(area, streams)

    def report_ban_risk(self, areas: list[AreaInfo]) -> None:
        """Warn once, before the first download. `areas` are those whose streams were opened."""
        project_count = sum(self._git.policy.risks_ban(area, self.list_streams(area)) for area in areas)
        if project_count and not self._has_reported_risk:
            self._has_reported_risk = True
            logger.warning("%s", describe_ban_risk(project_count))

    def open_streams(self, area: AreaInfo, streams: dict[str, StreamTarget]) -> Iterator[Task]:
        metadata = StreamMetadata(repository_hash=area.repository_hash)
        for target in (*streams.values(), *self._git.list_prefetched_streams(area, streams)):
            self._tracker.open_stream(target.key, SyncMode.FULL, target.context, target.options, metadata)
            metadata = NO_METADATA
        if "repositories" in streams:
            yield from self._git.create_fetch_tasks(streams, area, "wiki", SchedulingInfo(barrier=f"{area.id} wiki"))
        if not is_group(area.id):
            yield from self._list_refs(area, streams)

    def _list_refs(self, area: AreaInfo, streams: dict[str, StreamTarget]) -> Iterator[Task]:
        # Tags can exist without a branch, unless the repository has no size either. A repository whose storage is
        # missing is also reported as empty, so stored refs are always listed again.
        has_stored_refs = any(
            self._state.get_file(area.id, resource).size for resource in ("branches", "tags", "commits", "tree")
        )
        has_fresh_area = not self._tracker.crawl.reuses_discovery
        has_no_branch = has_fresh_area and area.is_repository_empty and area.has_repository and not has_stored_refs
        has_no_tag = has_no_branch and area.commit_count == area.repository_size == 0
        required = {resource for name in streams for resource in REQUIRED_REFS[name]}
        defers_tags = "tags" in required and self._git.may_defer_tags(area, streams)
        commit_count, barrier = area.commit_count or 0, f"{area.id} git"
        scheduling = SchedulingInfo(commit_count.bit_length(), barrier)
        for resource, is_skipped in (("branches", has_no_branch), ("tags", has_no_tag or defers_tags)):
            if resource in required and not is_skipped:
                yield create_ref_task(area.id, resource, resource in streams, scheduling)
        scheduling = SchedulingInfo(STARTED_PRIORITY, barrier, waits_for_barrier=True)
        yield PlanRepository(area.id, commit_count, defers_tags, scheduling=scheduling)

    def _plan_repository(self, task: PlanRepository, batch: ResponseBatch) -> None:
        area = self._targets.get_area(task.area_id)
        streams, refs = self.list_streams(area), read_refs(self._staging, task.area_id, task.scheduling)
        if self._git.is_fetch_chosen(area, streams, refs, task.defers_tags):
            batch.add_tasks(
                self._git.create_fetch_tasks(streams, area, "repository", refs.scheduling, task.defers_tags)
            )
        elif task.defers_tags:
            batch.next_tasks.append(create_ref_task(area.id, "tags", "tags" in streams, refs.scheduling))
            scheduling = task.inherit_scheduling(waits_for_barrier=True)
            batch.next_tasks.append(PlanRepository(area.id, task.expected_commit_count, scheduling=scheduling))
        else:
            if "repositories" in streams and not refs.errors:
                self._git.backups.keep_stored_records(area.id, "repository", batch)
            self._rest_reader.plan_tasks(streams, refs, batch)
