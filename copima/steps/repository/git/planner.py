"""Chooses between Git and REST for each repository, and creates the first tasks of its fetches."""

from collections.abc import Iterator
from dataclasses import dataclass

from copima.core.tasks import SchedulingInfo, Task
from copima.gitlab.areas import AreaInfo
from copima.gitlab.http import MAX_PAGE_SIZE
from copima.steps.downloads import MEGABYTE
from copima.steps.repository.commits import CommitUpdater
from copima.steps.repository.git.backup import BackupUpdater
from copima.steps.repository.git.history import CHILD_RESOURCES
from copima.steps.repository.git.policy import GitPolicy
from copima.steps.repository.git.tasks import CheckBackup, ListGitRefs
from copima.steps.repository.refs import RepositoryRefs
from copima.steps.repository.tree import TreeUpdater
from copima.steps.targets import CrawlTargets, StreamTarget
from copima.storage.mirror import Mirror
from copima.storage.repositories import RepositoryKind
from copima.storage.streams import StreamTracker

# The per-parent resources that a fetch supplies ahead of their phase.
PREFETCHED_RESOURCES = (*CHILD_RESOURCES, "detached_commits")
# With `auto`, a fetch must replace this many REST requests, one more for each BYTES_PER_REQUEST of the repository,
# and more again if it would transfer commits that are stored already.
MIN_REPLACED_REQUESTS, BYTES_PER_REQUEST, REFETCH_PENALTY = 2, 25 * MEGABYTE, 8
# The length that is assumed if the account may not read a project's statistics.
UNKNOWN_COMMIT_COUNT = MAX_PAGE_SIZE


def is_fetch_worthwhile(policy: GitPolicy, area: AreaInfo, replaced_count: int, is_refetch: bool = False) -> bool:
    """Return True if a fetch is cheaper than the `replaced_count` REST requests that it would replace."""
    price = MIN_REPLACED_REQUESTS + (area.repository_size or 0) // BYTES_PER_REQUEST + REFETCH_PENALTY * is_refetch
    return policy.allows_fetch(area) and replaced_count >= (1 if policy.mode == "always" else price)


@dataclass
class GitPlanner:
    mirror: Mirror
    tracker: StreamTracker
    targets: CrawlTargets
    policy: GitPolicy
    backups: BackupUpdater
    commit_updater: CommitUpdater
    tree_updater: TreeUpdater

    def _count_stored(self, area: AreaInfo, resource: str) -> int:
        return self.mirror.state.get_file(area.id, resource).record_count

    def _has_current_view(self, target: StreamTarget) -> bool:
        return bool(self.tracker.find_current_view(target.key, target.context, target.options))

    def list_prefetched_streams(self, area: AreaInfo, streams: dict[str, StreamTarget]) -> list[StreamTarget]:
        may_fetch = self.policy.allows_fetch(area) or ("repositories" in streams and self.policy.mode != "never")
        return self.targets.list_streams(area, PREFETCHED_RESOURCES) if may_fetch else []

    def has_pending_work(self, area: AreaInfo, streams: dict[str, StreamTarget]) -> bool:
        """Return True if a fetch may be needed although no ref has moved."""
        prefetched = self.list_prefetched_streams(area, streams)
        return not all(map(self._has_current_view, prefetched)) or self.backups.may_be_damaged(streams)

    def may_defer_tags(self, area: AreaInfo, streams: dict[str, StreamTarget]) -> bool:
        """Return True if a fetch is likely, since its ref list may make the request for tags unnecessary."""
        is_first_fetch = "commits" in streams and not self._count_stored(area, "commits")
        is_likely = "repositories" in streams or (is_first_fetch and self.policy.allows_fetch(area))
        return is_likely and not area.is_repository_empty and not self._count_stored(area, "tags")

    def is_fetch_chosen(
        self, area: AreaInfo, streams: dict[str, StreamTarget], refs: RepositoryRefs, defers_tags: bool
    ) -> bool:
        if not refs.tips or "branches" in refs.errors:
            return False
        if "repositories" in streams:
            return True
        if refs.errors or not self.policy.allows_fetch(area):
            return False
        request_count = defers_tags + self._estimate_commit_requests(area, streams, refs)
        if "tree" in streams and not self.tree_updater.has_current_tip(streams, refs):
            request_count += 1 + len(streams["tree"].options.children)
        return is_fetch_worthwhile(self.policy, area, request_count, bool(self._count_stored(area, "commits")))

    def _estimate_commit_requests(self, area: AreaInfo, streams: dict[str, StreamTarget], refs: RepositoryRefs) -> int:
        if not (target := streams.get("commits")):
            return 0
        comparison, stored_count = self.commit_updater.compare_tips(target, refs), self._count_stored(area, "commits")
        total_count = max(stored_count, UNKNOWN_COMMIT_COUNT) if area.commit_count is None else area.commit_count
        total_count = min(total_count, target.context.commits_depth or total_count)
        new_tips = set(refs.tips.values()).difference(self.mirror.index.find_rows(target.key, refs.tips.values()))
        new_count = max(total_count - stored_count, len(new_tips) * (not comparison.is_unchanged))
        request_count = 0 if comparison.is_unchanged else 1 + total_count // MAX_PAGE_SIZE
        if comparison.known.ref_tips:
            request_count = min(request_count, len(new_tips) + new_count // MAX_PAGE_SIZE)
        for child in self.list_prefetched_streams(area, streams):
            if child.resource not in CHILD_RESOURCES:
                request_count += 0 if self._has_current_view(child) else self._count_stored(area, "merge_requests")
            elif self._has_current_view(child):
                request_count += new_count
            else:
                request_count += new_count + max(
                    0, stored_count - len(self.mirror.index.get_fetched_parents(child.key))
                )
        return request_count

    def create_fetch_tasks(
        self,
        streams: dict[str, StreamTarget],
        area: AreaInfo,
        kind: RepositoryKind,
        scheduling: SchedulingInfo,
        defers_tags: bool = False,
    ) -> Iterator[Task]:
        target = streams.get("repositories")
        needs_check = target and self.backups.needs_check(target, kind) and not self.policy.find_refusal(area)
        yield (CheckBackup if needs_check else ListGitRefs)(area.id, kind, defers_tags, scheduling=scheduling)
