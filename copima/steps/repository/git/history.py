"""Reads commits, and each commit's files and diffs, from a fetched repository."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field
from itertools import batched, islice
from typing import IO

from copima.core.tasks import SchedulingInfo
from copima.git.output import LOG_COMMAND, PATCH_COMMAND, parse_log, parse_patches
from copima.git.program import GitError
from copima.git.repository import TemporaryRepository
from copima.steps.downloads import MEGABYTE
from copima.steps.parents import ANY_VERSION, stage_parent_record
from copima.steps.repository.commits import CommitUpdater, TipComparison
from copima.steps.repository.git.clones import PROCESS_COUNT, BatchWriter, ClonePool
from copima.steps.repository.git.records import CommitConverter, convert_changes, convert_patches
from copima.steps.repository.refs import RepositoryRefs
from copima.steps.repository.rest.commit_pages import FetchCommitsById
from copima.steps.targets import StreamTarget
from copima.storage.index import RecordIndex
from copima.storage.streams import StreamTracker
from copima.streams import KeepRecords, MarkParentFetched, StreamKey

logger = logging.getLogger(__name__)
# The number of commits that one Git process reads.
CHUNK_SIZE = 1000
CHILD_RESOURCES = ("commit_files", "commit_diffs")


@dataclass
class _Chunk:
    """Consecutive commits of the history, and which of them each resource lacks."""

    kept_ids: list[str]
    missing_ids: dict[str, list[str]]
    log: IO[bytes] | None = None
    patches: IO[bytes] | None = None
    # The commits that must be fetched from the server, because of their encoding for example.
    irregular_ids: list[str] = field(default_factory=list)


def _run_commands(repository: TemporaryRepository, chunk: _Chunk) -> _Chunk:
    if commit_ids := dict.fromkeys((*chunk.missing_ids["commits"], *chunk.missing_ids.get("commit_files", ()))):
        chunk.log = repository.run_command(*LOG_COMMAND, stdin=commit_ids)
    if patch_ids := chunk.missing_ids.get("commit_diffs"):
        try:
            chunk.patches = repository.run_command(*PATCH_COMMAND, stdin=patch_ids)
        except GitError as error:
            logger.info("%d diffs are left to the REST API: %s", len(patch_ids), error)
    return chunk


@dataclass
class HistoryReader:
    index: RecordIndex
    tracker: StreamTracker
    updater: CommitUpdater
    pool: ClonePool
    repository: TemporaryRepository
    converter: CommitConverter
    streams: dict[str, StreamTarget]
    refs: RepositoryRefs
    writer: BatchWriter

    async def read_commits(self) -> None:
        """Read the commits, files and diffs. The per-parent phase uses REST for any not marked as fetched here."""
        target = self.streams["commits"]
        comparison = self.updater.begin_update(target, self.refs, self.writer.batch)
        children = [self.streams[name] for name in CHILD_RESOURCES if name in self.streams]
        views = [self.tracker.find_current_view(each.key, each.context, each.options) for each in children]
        if comparison.is_unchanged and all(views):
            return
        limit = [f"--max-count={depth}"] if (depth := target.context.commits_depth) else []
        command, tips = ("rev-list", "--stdin", *limit), sorted(set(self.refs.tips.values()))
        with await self.pool.run_in_thread(self.repository.run_command, *command, stdin=tips) as id_file:
            id_lists = batched((line.decode().strip() for line in id_file), CHUNK_SIZE, strict=False)
            async with aclosing(self._prefetch_chunks(self._plan_chunk(ids, comparison) for ids in id_lists)) as chunks:
                async for chunk in chunks:
                    with ExitStack() as stack:
                        for output in filter(None, (chunk.log, chunk.patches)):
                            stack.enter_context(output)
                        await self._emit_chunk(chunk)

    def _plan_chunk(self, commit_ids: tuple[str, ...], comparison: TipComparison) -> _Chunk:
        """Return the chunk of `commit_ids`. An unreliable stored commit is read again, at most once per crawl."""
        rows = self.index.find_rows(self.streams["commits"].key, commit_ids)
        kept = {key for key, row in rows.items() if comparison.known.ref_tips or row.crawl >= self.tracker.crawl.number}
        missing_ids = {"commits": [commit_id for commit_id in commit_ids if commit_id not in kept]}
        undropped_ids = [each for each in commit_ids if each not in kept or rows[each].hash is not None]
        for resource in (name for name in CHILD_RESOURCES if name in self.streams):
            fetched = self.index.get_fetched_parents(self.streams[resource].key, commit_ids)
            missing_ids[resource] = [undropped_id for undropped_id in undropped_ids if undropped_id not in fetched]
        return _Chunk([] if comparison.is_unchanged else list(kept), missing_ids)

    async def _prefetch_chunks(self, chunks: Iterator[_Chunk]) -> AsyncGenerator[_Chunk]:
        """Yield `chunks`. Git reads the next ones while this process parses and commits the current one."""
        running: deque[asyncio.Task[_Chunk]] = deque()
        try:
            while True:
                for chunk in islice(chunks, PROCESS_COUNT + 1 - len(running)):
                    running.append(asyncio.create_task(self.pool.run_in_thread(_run_commands, self.repository, chunk)))
                if not running:
                    return
                yield await running.popleft()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _emit_chunk(self, chunk: _Chunk) -> None:
        """Emit each commit before its files and diffs, so that a hook that drops the commit drops them too."""
        area_id, writer, key = self.refs.area_id, self.writer, self.streams["commits"].key
        commit_ids, file_parent_ids = (set(chunk.missing_ids.get(name, ())) for name in ("commits", "commit_files"))
        postponed = []
        for entry in parse_log(chunk.log) if chunk.log else ():
            if (commit_id := entry.commit.id.decode()) in commit_ids:
                if not (record := self.converter.convert_commit(entry)):
                    chunk.irregular_ids.append(commit_id)
                    postponed += [entry] * (commit_id in file_parent_ids)
                    continue
                writer.batch.add_record(key, record)
            if commit_id in file_parent_ids:
                await self._emit_children("commit_files", commit_id, convert_changes(area_id, entry))
            if writer.count_results(1, len(entry.commit.message)):
                await writer.commit_batch()
        if chunk.irregular_ids:
            scheduling = SchedulingInfo(self.refs.scheduling.priority, self.refs.scheduling.barrier)
            writer.batch.next_tasks.append(FetchCommitsById(area_id, tuple(chunk.irregular_ids), scheduling=scheduling))
            await writer.commit_batch()
        for entry in postponed:
            await self._emit_children("commit_files", entry.commit.id.decode(), convert_changes(area_id, entry))
        if chunk.patches:
            max_bytes = (self.streams["commit_diffs"].options.max_file_mb or 0) * MEGABYTE
            for commit_id, patches in parse_patches(chunk.patches, max_bytes):
                if patches is not None and (rows := convert_patches(area_id, commit_id, patches)) is not None:
                    await self._emit_children("commit_diffs", commit_id, rows)
        if chunk.kept_ids:
            writer.batch.effects.append(KeepRecords(key, chunk.kept_ids))
            if writer.count_results(len(chunk.kept_ids) // 5):
                await writer.commit_batch()

    async def _emit_children(self, resource: str, commit_id: str, records: Iterable[dict[str, str]]) -> None:
        key, writer = StreamKey(self.refs.area_id, resource), self.writer
        for record in records:
            writer.batch.add_record(key, record)
            if writer.count_results(1, len(record.get("diff", ""))):
                await writer.commit_batch()
        writer.batch.effects.append(MarkParentFetched(key, commit_id, ANY_VERSION))

    async def stage_detached_commits(self, merge_request_tips: Iterable[str]) -> None:
        """Stage all detached commits. Merge requests select among them later, after this clone is deleted."""
        key, writer = self.streams["detached_commits"].key, self.writer
        revisions = [*merge_request_tips, *(f"^{tip}" for tip in self.refs.tips.values())]
        commit_ids = await self.pool.run_in_thread(self.repository.read_lines, "rev-list", "--stdin", stdin=revisions)
        for chunk_ids in batched(commit_ids, CHUNK_SIZE, strict=False):
            with await self.pool.run_in_thread(self.repository.run_command, *LOG_COMMAND, stdin=chunk_ids) as log:
                for record in filter(None, map(self.converter.convert_commit, parse_log(log))):
                    writer.batch.staged_values.append(stage_parent_record(key, record))
                    if writer.count_results(1, len(record.get("message", ""))):
                        await writer.commit_batch()
