"""Executes the tasks of a fetch, and decides when the next fetch may start."""

import re
from typing import ClassVar

from copima.core.frontier import Frontier
from copima.core.tasks import ResponseBatch, StagedValue, Task
from copima.core.transports import TaskBatch
from copima.git import protocol
from copima.git.program import GitError
from copima.gitlab.http import ApiRequest, ApiResponse
from copima.steps.downloads import MEGABYTE
from copima.steps.repository.git.backup import BackupUpdater
from copima.steps.repository.git.clones import BatchWriter, Clone, ClonePool
from copima.steps.repository.git.policy import GitPolicy, Refusal
from copima.steps.repository.git.reader import CloneReader
from copima.steps.repository.git.tasks import (
    NEW_FETCHES,
    CheckBackup,
    FetchPack,
    GitTask,
    ListGitRefs,
    ReadClone,
    get_repository_path,
)
from copima.steps.repository.refs import create_ref_task
from copima.steps.targets import CrawlTargets

PUBLIC_REF = re.compile(r"refs/(heads|tags)/")
PUBLIC_OR_MERGE_REQUEST_REF = re.compile(r"refs/(heads/|tags/|merge-requests/\d+/head$)")
MAX_ADVERTISEMENT_BYTES, MAX_PACK_BYTES = 1000 * MEGABYTE, 1_000_000 * MEGABYTE
# A pack's timeout grows with its expected size. That can be outdated, and REST cannot replace a backup's fetch.
PACK_TIMEOUT_SECONDS, BACKUP_TIMEOUT_SECONDS, MIN_BYTES_PER_SECOND = 300, 3600, 100_000
# The size that is assumed if the account may not read a project's statistics.
UNKNOWN_SIZE_BYTES = 250 * MEGABYTE
# The staging location of the evidence of a ban, so that it also stops a run that resumes the crawl.
BAN_NAMESPACE, BAN_KIND = "git", "ban"


class GitTransport:
    name: ClassVar[str] = GitTask.transport
    has_exceeded_share = False

    def __init__(
        self, targets: CrawlTargets, policy: GitPolicy, pool: ClonePool, backups: BackupUpdater, reader: CloneReader
    ) -> None:
        self._targets, self._policy, self._pool, self._backups, self._reader = targets, policy, pool, backups, reader
        # The task whose response must arrive before another request of its kind is sent.
        self._exclusive_task_id: int | None = None

    @property
    def task_types(self) -> list[type[Task]]:
        return [CheckBackup, ListGitRefs, FetchPack, ReadClone]

    def release_batch(self, first_task: Task) -> None:
        pass

    def create_batch(self, frontier: Frontier) -> TaskBatch | None:
        for task in frontier.peek_tasks(self.name, "", 1) or frontier.peek_tasks(self.name, NEW_FETCHES, 1):
            if isinstance(task, ListGitRefs):
                return self._start_fetch(task)
            return TaskBatch(self, [task], self._build_pack_request(task) if isinstance(task, FetchPack) else None)
        return None

    def _start_fetch(self, task: ListGitRefs) -> TaskBatch | None:
        """Start the fetch of `task`. Fetches run serially until Git has succeeded, and if they can cause a ban."""
        area, policy = self._targets.get_area(task.area_id), self._policy
        backup = self._backups.get_backup(area.id, task.kind)
        refusal = (backup and self._backups.find_obstacle(area, backup)) or policy.find_refusal(area)
        is_exclusive = not refusal and (not policy.has_succeeded or policy.counts_toward_ban(area))
        known_size = UNKNOWN_SIZE_BYTES if area.repository_size is None else area.repository_size
        size = 0 if refusal or task.kind == "wiki" else known_size
        if (is_exclusive and self._exclusive_task_id) or not self._pool.has_capacity(size):
            return None
        clone = Clone(area, task.kind, self._pool.create_file_path(), size, backup, refusal=refusal)
        self._pool.add_clone(clone)
        if refusal:
            return TaskBatch(self, [task])
        self._exclusive_task_id = task.id if is_exclusive else self._exclusive_task_id
        request = self._build_request(clone, protocol.ADVERTISEMENT_PATH)
        request.max_bytes = MAX_ADVERTISEMENT_BYTES
        return TaskBatch(self, [task], request)

    def _build_request(self, clone: Clone, endpoint: str) -> ApiRequest:
        """Return the request for `endpoint`. Only a backup gets extended retries; REST can replace other fetches."""
        self._policy.request_count += 1
        path = f"{get_repository_path(clone.area, clone.kind)}/{endpoint}"
        return ApiRequest(path, use_extended_retries=bool(clone.backup), output_file=clone.response_path, is_git=True)

    def _build_pack_request(self, task: FetchPack) -> ApiRequest | None:
        if not (clone := self._pool.find_clone(task.area_id, task.kind)):
            return None
        clone.refusal = self._policy.find_refusal(clone.area) if self._policy.ban_sign else None
        if clone.refusal:
            return None
        request, stored_ids = self._build_request(clone, protocol.UPLOAD_PACK_PATH), set(clone.stored_refs.values())
        wanted_ids = sorted(set(clone.advertisement.refs.values()) - stored_ids)
        request.raw_body = protocol.build_pack_request(clone.advertisement, wanted_ids, sorted(stored_ids))
        request.headers = protocol.UPLOAD_PACK_HEADERS
        transfer_seconds = clone.expected_bytes / MIN_BYTES_PER_SECOND
        request.timeout = transfer_seconds + (BACKUP_TIMEOUT_SECONDS if clone.backup else PACK_TIMEOUT_SECONDS)
        is_limited = self._policy.mode == "auto" and not clone.backup
        request.max_bytes = self._policy.max_bytes if is_limited else MAX_PACK_BYTES
        return request

    def parse_response(self, batch: TaskBatch, response: ApiResponse) -> ResponseBatch:
        (task,), result, policy = batch.tasks, ResponseBatch(batch.tasks), self._policy
        assert isinstance(task, GitTask)
        clone = self._pool.find_clone(task.area_id, task.kind)
        assert clone
        self._exclusive_task_id = None if self._exclusive_task_id == task.id else self._exclusive_task_id
        policy.fetch_count += isinstance(task, ListGitRefs) and response.status == 200 and not response.error
        if response.is_too_large:
            clone.refusal = Refusal("truncated", "the repository is larger than --git-max-mb")
        elif response.status == 404 and isinstance(task, ListGitRefs) and clone.is_new_wiki:
            pass  # a wiki has no repository until it has a page
        elif response.error or response.status != 200:
            clone.refusal = policy.record_failure(clone.area, task.kind, response)
            result.staged_values += [StagedValue(BAN_NAMESPACE, BAN_KIND, "", policy.ban_sign)] * bool(policy.ban_sign)
        elif isinstance(task, ListGitRefs):
            policy.record_success()
            self._read_advertisement(clone)
        else:
            clone.has_pack = True
            policy.byte_count += clone.response_path.stat().st_size
        if isinstance(task, ListGitRefs):
            self._continue_fetch(task, clone, result)
        return result

    def _read_advertisement(self, clone: Clone) -> None:
        needs_all = clone.backup or self._targets.find_stream(clone.area.id, "detached_commits")
        pattern = PUBLIC_OR_MERGE_REQUEST_REF if needs_all else PUBLIC_REF
        try:
            clone.advertisement = protocol.read_advertisement(clone.response_path, pattern.match)
        except GitError as error:
            clone.refusal = Refusal("failed", str(error))
        clone.stored_refs = clone.backup.read_refs() if clone.backup else {}

    def _continue_fetch(self, task: ListGitRefs, clone: Clone, batch: ResponseBatch) -> None:
        refs, scheduling = clone.advertisement.refs, task.inherit_scheduling()
        # REST has listed branches, so a list without any is no evidence that there are no tags.
        if task.defers_tags and (not refs or any(name.startswith("refs/tags/") for name in refs)):
            is_stored = bool(self._targets.find_stream(task.area_id, "tags"))
            batch.next_tasks.append(create_ref_task(task.area_id, "tags", is_stored, scheduling))
        if not set(refs.values()).issubset(clone.stored_refs.values()):
            batch.next_tasks.append(FetchPack(task.area_id, task.kind, scheduling=scheduling))
        scheduling = task.inherit_scheduling(waits_for_barrier=True)
        batch.next_tasks.append(ReadClone(task.area_id, task.kind, scheduling=scheduling))

    async def execute_batch(self, batch: TaskBatch) -> ResponseBatch:
        (task,), result = batch.tasks, ResponseBatch(batch.tasks)
        assert isinstance(task, GitTask)
        clone = self._pool.find_clone(task.area_id, task.kind)
        next_fetch = ListGitRefs(task.area_id, task.kind, task.defers_tags, scheduling=task.inherit_scheduling())
        if isinstance(task, CheckBackup):
            await self._backups.check_backup(self._targets.get_area(task.area_id), task.kind)
            result.next_tasks.append(next_fetch)
        elif isinstance(task, ListGitRefs) and clone:
            self._continue_fetch(task, clone, result)
        elif isinstance(task, ReadClone) and clone:
            await self._read_clone(task, clone, result)
        elif isinstance(task, ReadClone):  # the clone belonged to an earlier run
            result.next_tasks.append(next_fetch)
        return result

    async def _read_clone(self, task: ReadClone, clone: Clone, batch: ResponseBatch) -> None:
        clone.writer = clone.writer or BatchWriter(lambda writer: self._reader.read_clone(task, clone, writer))
        if await clone.writer.fill_batch(batch):
            scheduling = task.inherit_scheduling(waits_for_barrier=True)
            batch.next_tasks.append(ReadClone(task.area_id, task.kind, scheduling=scheduling))
        else:
            await self._pool.delete_clone(clone)
