"""Updates the repository backups, and the files that are derived from them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import get_args

from copima.core.tasks import ResponseBatch
from copima.git.output import TREE_COMMAND, parse_tree
from copima.git.program import GitError
from copima.git.repository import TemporaryRepository
from copima.gitlab.areas import AreaInfo
from copima.records import Gap, Record
from copima.steps import downloads
from copima.steps.repository.git import lfs
from copima.steps.repository.git.clones import BatchWriter, Clone, ClonePool
from copima.steps.repository.git.policy import Refusal
from copima.steps.repository.git.tree import write_blobs
from copima.steps.repository.refs import RepositoryRefs
from copima.steps.targets import CrawlTargets, StreamTarget
from copima.storage.contents import is_content_intact
from copima.storage.mirror import Mirror
from copima.storage.paths import get_safe_name
from copima.storage.repositories import OVERWRITTEN_PREFIX, RepositoryBackup, RepositoryKind
from copima.storage.streams import StreamTracker
from copima.streams import KeepRecords, StreamKey, StreamMetadata

logger = logging.getLogger(__name__)
# The resource whose files each kind of repository references.
FILE_RESOURCES: dict[RepositoryKind, str] = {"repository": "lfs", "wiki": "wiki_attachments"}
MAX_PACK_COUNT = 50  # as Git's gc.autoPackLimit
# app/services/wikis/create_attachment_service.rb
WIKI_UPLOADS_DIRECTORY = b"uploads/"


def _merge_refs(repository: TemporaryRepository, stored: dict[str, str], fetched: dict[str, str]) -> dict[str, str]:
    """Return the fetched refs, and a ref under OVERWRITTEN_PREFIX for each stored tip unreachable from them."""
    refs = {name: tip for name, tip in stored.items() if name.startswith(OVERWRITTEN_PREFIX)} | fetched
    if not (replaced := {name: tip for name, tip in stored.items() if refs.get(name) != tip}):
        return refs
    revisions = [*replaced.values(), *(f"^{tip}" for tip in fetched.values())]
    unreachable_ids = set(repository.read_lines("rev-list", "--stdin", stdin=revisions))
    timestamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
    for name, tip in replaced.items():
        if tip in unreachable_ids or name.startswith("refs/tags/"):  # a tag's own object is on no branch
            refs[f"{OVERWRITTEN_PREFIX}{timestamp}-{tip[:8]}/{name.removeprefix('refs/')}"] = tip
    return refs


def _choose_head(clone: Clone, backup: RepositoryBackup) -> str:
    refs, default_ref = clone.advertisement.refs, f"refs/heads/{clone.area.default_branch}"
    branches = (name for name in (default_ref, *refs) if name in refs and name.startswith("refs/heads/"))
    return clone.advertisement.head or next(branches, backup.create_record()["head"] or "refs/heads/main")


def _install_fetch(clone: Clone, backup: RepositoryBackup, repository: TemporaryRepository, tips: set[str]) -> None:
    """Update `backup` from `clone`. `tips`, from REST, detect that another project has since taken the path."""
    fetched, stored = clone.advertisement.refs, clone.stored_refs
    if tips and not repository.find_objects(tips):
        raise GitError("the fetched repository has none of the project's branches")
    if not set(fetched.values()).issubset(stored.values()):
        repository.check_connectivity(fetched.values(), stored.values())
    backup.install_update(repository, _merge_refs(repository, stored, fetched), _choose_head(clone, backup))
    if len(backup.list_packs()) > MAX_PACK_COUNT:
        backup.combine_packs(repository)


@dataclass
class BackupUpdater:
    mirror: Mirror
    tracker: StreamTracker
    targets: CrawlTargets
    pool: ClonePool

    def get_backup(self, area_id: str, kind: RepositoryKind) -> RepositoryBackup | None:
        """Return the area's backup of `kind`, or None unless the crawl backs up its repositories."""
        is_selected = self.targets.find_stream(area_id, "repositories")
        return RepositoryBackup(self.mirror.get_directory(area_id), kind) if is_selected else None

    def _is_recorded(self, area_id: str, kind: RepositoryKind) -> bool:
        return bool(self.mirror.index.find_rows(StreamKey(area_id, "repositories"), [kind]))

    def find_obstacle(self, area: AreaInfo, backup: RepositoryBackup) -> Refusal | None:
        """Return why the backup cannot be updated, if that is known without a request."""
        if backup.kind == "wiki" and not area.has_wiki:
            return Refusal("disabled", "the wiki is disabled, or restricted to members")
        if backup.is_present and not backup.has_marker and not self._is_recorded(area.id, backup.kind):
            return Refusal("failed", f"{backup.directory.name} was not written by copima; move it away")
        return None

    def _get_verification_time(self, target: StreamTarget) -> float:
        view = self.tracker.find_current_view(target.key, target.context, target.options)
        return self.tracker.get_verification_time(view)

    def needs_check(self, target: StreamTarget, kind: RepositoryKind) -> bool:
        """Return True if the backup must be checked: always in a crawl, and in a sync if its files have changed."""
        backup = RepositoryBackup(self.mirror.get_directory(target.area.id), kind)
        return self._is_recorded(target.area.id, kind) and backup.is_modified_since(self._get_verification_time(target))

    def _has_damaged_files(self, target: StreamTarget) -> bool:
        directory, verified_at = self.mirror.get_directory(target.area.id), self._get_verification_time(target)
        return not all(
            is_content_intact(directory, record, verified_at) for record in self.mirror.iterate_records(target.key)
        )

    def may_be_damaged(self, streams: dict[str, StreamTarget]) -> bool:
        if "repositories" not in streams:
            return False
        return any(
            self.needs_check(streams["repositories"], kind) for kind in get_args(RepositoryKind.__value__)
        ) or any(self._has_damaged_files(streams[name]) for name in FILE_RESOURCES.values() if name in streams)

    async def check_backup(self, area: AreaInfo, kind: RepositoryKind) -> None:
        backup = RepositoryBackup(self.mirror.get_directory(area.id), kind)
        repository = self.pool.create_repository(backup.read_object_format())
        if backup.is_present and (damage := await self.pool.run_in_thread(backup.find_object_damage, repository)):
            logger.warning("%s is damaged (%s), so it is fetched again", backup.directory, damage)
            backup.quarantine_objects()
        repository.delete_directory()

    def keep_stored_records(self, area_id: str, kind: RepositoryKind, batch: ResponseBatch) -> None:
        """Keep the backup's stored records, because a backup is retained after the server's repository is deleted."""
        batch.effects.append(KeepRecords(StreamKey(area_id, "repositories"), [kind]))
        if target := self._find_file_stream(area_id, kind):
            batch.effects.append(
                KeepRecords(target.key, [row.key for row in self.mirror.index.iterate_rows(target.key)])
            )

    def _find_file_stream(self, area_id: str, kind: RepositoryKind) -> StreamTarget | None:
        return next(iter(self.targets.list_streams(self.targets.get_area(area_id), [FILE_RESOURCES[kind]])), None)

    async def update_backup(self, clone: Clone, refs: RepositoryRefs | None, writer: BatchWriter) -> None:
        area_id, backup, repository = clone.area.id, clone.backup, clone.repository
        assert backup
        files, refusal = self._find_file_stream(area_id, clone.kind), clone.refusal
        tips = set(refs.tips.values()) if refs else set()
        if not refusal and not (clone.advertisement.refs or tips):
            self.keep_stored_records(area_id, clone.kind, writer.batch)
            return
        try:
            if repository and not refusal:
                await self.pool.run_in_thread(_install_fetch, clone, backup, repository, tips)
                record = backup.create_record() | {"_area": area_id}
                writer.batch.add_record(StreamKey(area_id, "repositories"), record)
                if files:
                    await self._update_files(clone, repository, record["refs_sha256"], files, writer)
        except GitError as error:
            refusal = Refusal("failed", str(error))
        if refusal:
            self.keep_stored_records(area_id, clone.kind, writer.batch)
            resources = ["repositories", *([files.resource] if files else [])]
            writer.batch.gaps += [Gap(area_id, resource, *refusal, clone.kind) for resource in resources]

    async def _update_files(
        self, clone: Clone, repository: TemporaryRepository, refs_sha256: str, target: StreamTarget, writer: BatchWriter
    ) -> None:
        directory, verified_at = self.mirror.get_directory(clone.area.id), self._get_verification_time(target)
        # The refs may have been installed by a run that was killed, or that did not select these files.
        metadata = StreamMetadata(ref_tips={"all": refs_sha256})
        view = self.tracker.find_current_view(target.key, target.context, target.options)
        has_same_refs = view is not None and view.metadata.ref_tips == metadata.ref_tips
        is_unchanged = has_same_refs and not self._has_damaged_files(target)
        writer.batch.effects += self.tracker.create_plan_effects(target.key, metadata, is_unchanged)
        if is_unchanged:
            return
        max_megabytes, missing = target.options.max_file_mb or 0, []
        if clone.kind == "wiki":
            records = await self.pool.run_in_thread(lambda: list(_iterate_wiki_uploads(clone, repository)))
        else:
            records = await self.pool.run_in_thread(lfs.list_lfs_objects, repository)
        for record in records:
            if await self.pool.run_in_thread(is_content_intact, directory, record, verified_at):
                writer.batch.add_record(target.key, record | {"_area": clone.area.id})
            elif record["size"] > max_megabytes * downloads.MEGABYTE:
                key = record.get("path", record["id"])
                writer.batch.gaps.append(Gap(*target.key, *downloads.describe_size_limit(max_megabytes), key))
            elif clone.kind == "wiki":
                blob_ids = {directory / record["_file"]: record["id"]}
                await self.pool.run_in_thread(write_blobs, repository, blob_ids, self.pool.create_file_path())
                writer.batch.add_record(target.key, record | {"_area": clone.area.id})
            else:
                missing.append(lfs.LfsObject(record["id"], record["size"]))
            if writer.count_results(1):
                await writer.commit_batch()
        writer.batch.add_tasks(lfs.create_batch_tasks(clone.area.id, missing))


def _iterate_wiki_uploads(clone: Clone, repository: TemporaryRepository) -> Iterator[Record]:
    """Yield a record for each file that the wiki editor has committed. No API serves these files."""
    assert clone.backup
    if not (tip := clone.advertisement.refs.get(_choose_head(clone, clone.backup))):
        return
    with repository.run_command(*TREE_COMMAND, tip) as listing:
        for entry in parse_tree(listing):
            if entry.type == "blob" and entry.path.startswith(WIKI_UPLOADS_DIRECTORY):
                path = entry.path.decode(errors="backslashreplace")
                stored_path = f"@wiki_attachments/{entry.id}/{get_safe_name(path.rpartition('/')[2])}"
                yield {"path": path, "id": entry.id, "size": entry.size, "_file": stored_path}
