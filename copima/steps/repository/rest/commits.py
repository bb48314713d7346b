"""Fetches the commits that are reachable from a project's branches and tags.

all=true lists a repository's commits in the fewest requests, but it includes internal refs, and is paginated by commit
date, which need not follow the ancestry. So commits are staged, and then walked from the tips. A commit that the walk
does not reach is omitted, and one that it reaches but lacks is fetched. Stored commits are walked without a request.
"""

from math import ceil

import orjson
from msgspec.structs import replace

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, StagedValue
from copima.core.transports import LocalTask
from copima.gitlab.http import MAX_PAGE_SIZE
from copima.records import Gap
from copima.steps.base import Handlers
from copima.steps.repository.commits import CommitUpdater
from copima.steps.repository.refs import RepositoryRefs, read_errors
from copima.steps.repository.rest.commit_pages import (
    FINAL_ERROR,
    PAGE_ERROR,
    CommitPageHandler,
    CommitsByIdHandler,
    FetchCommitRange,
    FetchCommits,
    FetchCommitsByDate,
    FetchCommitsById,
)
from copima.steps.targets import StreamTarget
from copima.storage.index import RecordIndex
from copima.streams import KeepRecords, StreamKey, StreamMetadata

EMIT_BATCH_SIZE = 1000
MISSING_COMMITS_PER_ROUND = 8
MAX_COMMITS_PER_ROUND = 64 * MAX_PAGE_SIZE
MIN_COMMIT_COUNT_FOR_WINDOWS = 2000


class _CommitTask(LocalTask, frozen=True):
    area_id: str

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.area_id, "commits")


class WalkCommits(_CommitTask, frozen=True):
    depth: int | None = None
    # Of the previous round: the commits requested from each missing one, which ones those were, how many were missing
    # in all, and the date cursor.
    request_size: int = MAX_PAGE_SIZE
    requested_ids: tuple[str, ...] = ()
    missing_count: int = 0
    until: int | None = None


class EmitCommits(_CommitTask, frozen=True):
    after_position: int = 0


class RestCommitReader:
    def __init__(self, index: RecordIndex, staging: StagingStore, updater: CommitUpdater) -> None:
        self._index, self._staging, self._updater = index, staging, updater
        self.handlers = Handlers(
            local={WalkCommits: self._walk_commits, EmitCommits: self._emit_commits},
            request={
                FetchCommitsByDate: CommitPageHandler(),
                FetchCommitRange: CommitPageHandler(),
                FetchCommitsById: CommitsByIdHandler(),
            },
        )

    def plan_tasks(self, streams: dict[str, StreamTarget], refs: RepositoryRefs, batch: ResponseBatch) -> None:
        if not (target := streams.get("commits")) or not refs.tips:
            return
        tips, known = comparison = self._updater.begin_update(target, refs, batch)
        if comparison.is_unchanged:
            return
        area_id, depth = target.area.id, target.context.commits_depth
        page_size = min(MAX_PAGE_SIZE, max(20, 2 * depth)) if depth else MAX_PAGE_SIZE
        tasks: list[FetchCommits]
        if depth:
            tasks = [FetchCommitsByDate(area_id, page_size, is_last_resort=True)]
        elif (revisions := self._list_new_revisions(target.key, tips, known)) is not None:
            tasks = [FetchCommitRange(area_id, continues=True, revision=revision) for revision in revisions]
        else:
            is_long = (target.area.commit_count or 0) >= MIN_COMMIT_COUNT_FOR_WINDOWS
            tasks = [FetchCommitsByDate(area_id, continues=True, splits_into_windows=is_long)]
        batch.add_tasks(replace(task, scheduling=refs.scheduling) for task in tasks)
        batch.next_tasks.append(
            WalkCommits(area_id, depth, page_size, scheduling=replace(refs.scheduling, waits_for_barrier=True))
        )

    def _list_new_revisions(self, key: StreamKey, tips: dict[str, str], known: StreamMetadata) -> list[str] | None:
        """Stage the stored commits and return the ranges to fetch, or return None if listing all commits is cheaper.

        Ranges ignore dates and stay valid after a force push, whereas `since` would miss an old commit that is pushed
        late.
        """
        if not known.ref_tips:
            return None
        stored_tips = self._index.find_rows(key, tips.values())
        bases = {
            tip: known.ref_tips.get(name) or known.default_tip for name, tip in tips.items() if tip not in stored_tips
        }
        if len(bases) > self._index.count_rows(key, -1)[0] // MAX_PAGE_SIZE:
            return None
        rows = self._index.iterate_rows(key)
        self._staging.put_values(
            StagedValue(key.area_id, "commit", r.key, orjson.dumps((r.parent or "").split()).decode()) for r in rows
        )
        return [f"{base}..{tip}" if base else tip for tip, base in bases.items()]

    def _walk_commits(self, task: WalkCommits, batch: ResponseBatch) -> None:
        reached_count, missing_ids = self._staging.mark_reachable(task.area_id, "tip", "commit")
        has_enough = task.depth and reached_count >= task.depth
        if missing_ids and not has_enough and self._request_missing_commits(task, missing_ids, batch):
            return
        if task.depth:
            self._staging.limit_reachable(task.area_id, task.depth)
        self._emit_commits(EmitCommits(task.area_id, scheduling=task.inherit_scheduling()), batch)

    def _request_missing_commits(self, task: WalkCommits, missing_ids: list[str], batch: ResponseBatch) -> bool:
        """Request `missing_ids`. Return False, and add a gap, if every method of fetching them has failed."""
        area_id, errors = task.area_id, read_errors(self._staging, task.area_id)
        is_stuck = PAGE_ERROR not in errors and not set(task.requested_ids).isdisjoint(missing_ids)
        if FINAL_ERROR in errors or is_stuck:
            reason, detail = errors.get(FINAL_ERROR, ("failed", "the server does not list it"))
            batch.gaps.append(
                Gap(*task.stream, reason, f"the history from {min(missing_ids)[:12]} back is missing: {detail}")
            )
            return False
        scheduling, next_round = task.inherit_scheduling(), task.inherit_scheduling(waits_for_barrier=True)
        if (until := self._staging.get_values(area_id, "until").get("")) and int(until) != task.until:
            page = FetchCommitsByDate(
                area_id, task.request_size, is_last_resort=True, until=int(until), scheduling=scheduling
            )
            batch.add_tasks(
                [page, WalkCommits(area_id, task.depth, task.request_size, until=int(until), scheduling=next_round)]
            )
            return True
        if PAGE_ERROR in errors:
            size = max(1, min(task.request_size, MAX_PAGE_SIZE) // 10)
            self._staging.delete_value(area_id, "error", PAGE_ERROR)
        elif task.request_size >= MAX_PAGE_SIZE and len(missing_ids) < task.missing_count:
            size = MAX_PAGE_SIZE  # the last round completed one line of history, and the next may lack a single commit
        else:
            size = min(task.request_size * (2 if task.requested_ids else 1), MAX_COMMITS_PER_ROUND)
        # Long listings from several commits would overlap.
        commit_ids = tuple(missing_ids[: MISSING_COMMITS_PER_ROUND if size <= MAX_PAGE_SIZE else 1])
        batch.add_tasks(
            FetchCommitRange(
                area_id, min(size, MAX_PAGE_SIZE), revision=commit_id, page_index=index, scheduling=scheduling
            )
            for commit_id in commit_ids
            for index in range(ceil(size / MAX_PAGE_SIZE))
        )
        batch.next_tasks.append(
            WalkCommits(area_id, task.depth, size, commit_ids, len(missing_ids), task.until, scheduling=next_round)
        )
        return True

    def _emit_commits(self, task: EmitCommits, batch: ResponseBatch) -> None:
        rows = self._staging.list_reachable(task.area_id, task.after_position, EMIT_BATCH_SIZE)
        for body in (body for _, _, body in rows if body):
            batch.add_record(task.stream, orjson.loads(body))
        if stored_ids := [commit_id for _, commit_id, body in rows if not body]:
            batch.effects.append(KeepRecords(task.stream, stored_ids))
        if len(rows) == EMIT_BATCH_SIZE:
            batch.next_tasks.append(task.create_follow_up(after_position=rows[-1][0]))
        else:
            batch.cleared_namespaces.append(task.area_id)
