"""Fetches the default branch's tree and, on request, the sizes and contents of its files.

The rounds are: the archive, the text blobs and then the single blobs that it lacked, and the remaining sizes.
"""

from collections.abc import Callable, Iterator
from typing import Literal

from msgspec.structs import replace

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, SchedulingInfo, Task
from copima.gitlab.areas import AreaInfo
from copima.gitlab.http import ApiResponse
from copima.gitlab.rest import RestListHandler, RestPageTask, RestPosition
from copima.records import Gap, Record
from copima.steps.base import Handlers
from copima.steps.repository.blob_queries import BlobQueries
from copima.steps.repository.files import get_tree_namespace
from copima.steps.repository.refs import RepositoryRefs, read_errors, stage_error
from copima.steps.repository.rest import contents
from copima.steps.repository.tree import EmitTree, TreeTask, TreeUpdater, stage_entry
from copima.steps.targets import CrawlTargets, StreamTarget

type ContentRound = Literal["archive", "text blobs", "single blobs", "sizes"]
NEXT_ROUNDS: dict[ContentRound, ContentRound] = {
    "archive": "text blobs",
    "text blobs": "single blobs",
    "single blobs": "sizes",
}


class FetchTree(RestPageTask, frozen=True):
    is_staged: bool = False


class PlanContents(TreeTask, frozen=True):
    # None if the server has marked no branch as the default.
    commit_id: str | None
    round: ContentRound = "archive"


class RestTreeReader:
    def __init__(
        self,
        updater: TreeUpdater,
        staging: StagingStore,
        targets: CrawlTargets,
        counts_toward_ban: Callable[[AreaInfo], bool],
    ) -> None:
        self._updater, self._files, self._staging, self._targets = updater, updater.files, staging, targets
        self._counts_toward_ban = counts_toward_ban
        self._blob_queries = BlobQueries(self._files)
        self.handlers = self._blob_queries.handlers | Handlers(
            local={PlanContents: self._plan_contents},
            request={
                FetchTree: _TreeHandler(),
                contents.FetchArchive: contents.ArchiveHandler(self._files),
                contents.FetchBlob: contents.BlobHandler(self._files),
            },
        )

    def plan_tasks(self, streams: dict[str, StreamTarget], refs: RepositoryRefs, batch: ResponseBatch) -> None:
        if not self._updater.begin_update(streams, refs, batch):
            return
        tip = refs.default_tip
        is_staged = bool(streams["tree"].options.children)
        scheduling = replace(refs.scheduling, barrier=get_tree_namespace(refs.area_id) if is_staged else "")
        # A commit's tree never changes, so its pages cannot shift and need no refetch.
        params, position = {"ref": tip} if tip else {}, RestPosition(is_refetch=bool(tip))
        batch.next_tasks.append(
            FetchTree(
                "tree:Project/repository/tree", refs.area_id, {}, params, position, is_staged, scheduling=scheduling
            )
        )
        if is_staged:
            batch.next_tasks.append(
                PlanContents(refs.area_id, tip, scheduling=replace(scheduling, waits_for_barrier=True))
            )

    def _plan_contents(self, task: PlanContents, batch: ResponseBatch) -> None:
        files, tree = (self._targets.find_stream(task.area_id, name) for name in ("files", "tree"))
        assert tree
        scheduling = task.inherit_scheduling()
        if task.round == "archive":
            sizes = self._updater.stage_stored_sizes(task.area_id, batch)
            if files:
                self._plan_files(task, files, sizes, batch)
        elif task.round == "text blobs" and files:
            batch.add_tasks(self._blob_queries.create_text_tasks(files, task.commit_id, scheduling))
        elif task.round == "single blobs" and files:
            batch.add_tasks(self._create_blob_tasks(files, scheduling))
        elif task.round == "sizes":
            batch.add_tasks(self._create_size_tasks(task, tree))
        next_round, scheduling = NEXT_ROUNDS.get(task.round), task.inherit_scheduling(waits_for_barrier=True)
        next_task = PlanContents(task.area_id, task.commit_id, next_round) if next_round else EmitTree(task.area_id)
        batch.next_tasks.append(replace(next_task, scheduling=scheduling))

    def _plan_files(self, task: PlanContents, files: StreamTarget, sizes: dict[str, int], batch: ResponseBatch) -> None:
        if error := read_errors(self._staging, get_tree_namespace(task.area_id)).get("tree"):
            batch.gaps.append(Gap(*files.key, error[0], f"the tree cannot be listed: {error[1]}"))
            return
        counts = self._files.plan_files(files, sizes, batch)
        if contents.is_archive_worthwhile(counts) and not self._counts_toward_ban(files.area):
            batch.next_tasks.append(
                contents.FetchArchive(
                    contents.ARCHIVE_SOURCE,
                    task.area_id,
                    params={"sha": task.commit_id or "HEAD"},
                    max_megabytes=files.options.max_file_mb or 0,
                    scheduling=task.inherit_scheduling(),
                )
            )

    def _create_blob_tasks(self, files: StreamTarget, scheduling: SchedulingInfo) -> Iterator[Task]:
        for file in self._files.list_missing_files(files.area.id):
            yield contents.FetchBlob(
                contents.BLOB_SOURCE,
                files.area.id,
                {"id": file.blob_id},
                file=file,
                max_megabytes=files.options.max_file_mb or 0,
                scheduling=scheduling,
            )

    def _create_size_tasks(self, task: PlanContents, tree: StreamTarget) -> Iterator[Task]:
        """Return tasks for the unknown sizes, including those of files that any transport skipped as too large."""
        skipped_paths, needs_all = self._files.list_skipped_paths(task.area_id), "file_sizes" in tree.options.children
        known = self._staging.get_values(get_tree_namespace(task.area_id), "size")
        paths = {
            each["id"]: each["path"]
            for each in self._files.iterate_entries(task.area_id)
            if each.get("type") == "blob" and each["id"] not in known and (needs_all or each["path"] in skipped_paths)
        }
        return self._blob_queries.create_size_tasks(tree.area, task.commit_id, paths, task.inherit_scheduling())


class _TreeHandler(RestListHandler[FetchTree]):
    def parse_response(self, task: FetchTree, response: ApiResponse, batch: ResponseBatch) -> None:
        super().parse_response(task, response, batch)
        for gap in batch.gaps if task.is_staged else ():
            batch.staged_values.append(stage_error(get_tree_namespace(task.area_id), "tree", gap.reason, gap.detail))

    def handle_rows(self, task: FetchTree, rows: list[Record], batch: ResponseBatch) -> None:
        if not task.is_staged:
            super().handle_rows(task, rows, batch)
            return
        batch.staged_values += [stage_entry(task.area_id, row) for row in rows]
