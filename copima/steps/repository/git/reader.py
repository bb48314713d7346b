"""Converts a fetched repository into records, and delegates to the REST API the data that Git cannot supply."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass

from copima.core.staging import StagingStore
from copima.git.output import TREE_COMMAND, parse_tree
from copima.git.program import GitError
from copima.git.protocol import extract_pack
from copima.git.repository import TemporaryRepository
from copima.gitlab.server_info import ServerInfo
from copima.steps.repository.commits import CommitUpdater
from copima.steps.repository.git.backup import BackupUpdater
from copima.steps.repository.git.clones import BatchWriter, Clone, ClonePool
from copima.steps.repository.git.history import CHILD_RESOURCES, HistoryReader
from copima.steps.repository.git.policy import GitPolicy, Refusal
from copima.steps.repository.git.records import CommitConverter, has_valid_path
from copima.steps.repository.git.tasks import ReadClone
from copima.steps.repository.git.tree import TreeReader, apply_repository_settings
from copima.steps.repository.refs import RepositoryRefs, read_refs
from copima.steps.repository.rest.reader import RestReader
from copima.steps.repository.tree import TreeUpdater
from copima.steps.targets import CrawlTargets, StreamTarget
from copima.storage.mirror import Mirror
from copima.storage.streams import StreamTracker

logger = logging.getLogger(__name__)
HISTORY_RESOURCES, TREE_RESOURCES = ("commits", *CHILD_RESOURCES, "detached_commits"), ("tree", "files")
# Earlier releases do not apply .mailmap (Gitaly's internal/git/catfile/object_reader.go).
FIRST_MAILMAP_RELEASE = (16, 2)


def _index_pack(clone: Clone, repository: TemporaryRepository) -> None:
    if clone.backup and clone.stored_refs:
        repository.borrow_objects(clone.backup.directory)
    if clone.has_pack:
        extract_pack(clone.response_path)
        repository.add_pack(clone.response_path)


@dataclass
class CloneReader:
    mirror: Mirror
    staging: StagingStore
    tracker: StreamTracker
    targets: CrawlTargets
    server: ServerInfo
    policy: GitPolicy
    pool: ClonePool
    backups: BackupUpdater
    commit_updater: CommitUpdater
    tree_updater: TreeUpdater
    rest_reader: RestReader

    async def read_clone(self, task: ReadClone, clone: Clone, writer: BatchWriter) -> None:
        refs = read_refs(self.staging, task.area_id, task.scheduling) if task.kind == "repository" else None
        if not clone.refusal:
            clone.repository = repository = self.pool.create_repository(clone.advertisement.object_format)
            try:
                await self.pool.run_in_thread(_index_pack, clone, repository)
            except GitError as error:
                clone.refusal = Refusal("failed", str(error))
        if clone.backup:
            await self.backups.update_backup(clone, refs, writer)
        if not refs:
            return
        targets = self.targets.list_streams(clone.area, (*HISTORY_RESOURCES, *TREE_RESOURCES))
        remaining = {target.resource: target for target in targets}
        if remaining and self.policy.mode != "never" and refs.sample_commit and not refs.errors:
            try:
                cause = (
                    clone.refusal.detail if clone.refusal else await self._read_records(clone, remaining, refs, writer)
                )
            except GitError as error:
                cause = str(error)
            if cause:
                logger.info("The REST API reads %s in place of Git: %s", clone.area.id, cause)
                self.policy.fallback_counts[cause] += 1
        self.rest_reader.plan_tasks(remaining, refs, writer.batch)

    async def _read_records(
        self, clone: Clone, remaining: dict[str, StreamTarget], refs: RepositoryRefs, writer: BatchWriter
    ) -> str:
        """Read the streams in `remaining`, and remove them from it. Return the reason why any was not read."""
        repository, streams, cause = clone.repository, dict(remaining), ""
        assert repository and refs.sample_commit
        converter, has_mailmap = CommitConverter(refs.area_id, refs.sample_commit), False
        with ExitStack() as stack:
            listing = None
            if refs.default_tip:
                listing = await self.pool.run_in_thread(repository.run_command, *TREE_COMMAND, refs.default_tip)
                entries = parse_tree(stack.enter_context(listing))
                has_mailmap = await self.pool.run_in_thread(apply_repository_settings, repository, entries)
            if "commits" in streams and not (cause := self._find_commit_mismatch(converter, has_mailmap)):
                index, updater = self.mirror.index, self.commit_updater
                history = HistoryReader(
                    index, self.tracker, updater, self.pool, repository, converter, streams, refs, writer
                )
                await history.read_commits()
                del remaining["commits"]
                tips = [
                    tip for name, tip in clone.advertisement.refs.items() if name.startswith("refs/merge-requests/")
                ]
                if "detached_commits" in streams and tips:
                    await history.stage_detached_commits(tips)
            if "tree" in streams and listing:
                if not all(map(has_valid_path, parse_tree(listing))):
                    return cause or "the tree has a path that is not UTF-8"
                directory = self.mirror.get_directory(refs.area_id)
                tree = TreeReader(self.tree_updater, self.pool, repository, directory, streams, refs, writer)
                await tree.read_tree(listing)
                for resource in TREE_RESOURCES:
                    remaining.pop(resource, None)
        return cause

    def _find_commit_mismatch(self, converter: CommitConverter, has_mailmap: bool) -> str:
        """Return why Git's commits would differ from this server's."""
        if converter.unknown_fields:
            return f"this server's commits have the field {converter.unknown_fields[0]}, which is not in Git"
        numbers = [int(each) for each in (self.server.version or "").split(".")[:2] if each.isdecimal()]
        return (
            "this server does not apply .mailmap"
            if has_mailmap and numbers and tuple(numbers) < FIRST_MAILMAP_RELEASE
            else ""
        )
