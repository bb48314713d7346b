"""One process's part of a crawl: it resumes or starts the crawl, dispatches tasks, and commits their results."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path

from msgspec import Struct

from copima.core.dispatcher import Dispatcher
from copima.core.frontier import JOBS_DIRECTORY, Frontier, FrontierPosition, get_frontier_path
from copima.core.phases import Workflow
from copima.core.tasks import ResponseBatch
from copima.core.transports import TaskBatch
from copima.gitlab.http import ApiResponse
from copima.planning.access import AccessContext
from copima.planning.saved import SavedPlan
from copima.storage import database
from copima.storage.index import INDEX_FILE
from copima.storage.locking import acquire_lock
from copima.storage.mirror import Mirror
from copima.storage.paths import LOCK_FILE
from copima.storage.reader import get_state_directory, read_description
from copima.storage.reindex import synchronize_index
from copima.storage.views import CrawlInfo
from copima.storage.writer import Commit, RecordDiff, compare_records, list_drop_effects
from copima.utils.text import get_current_timestamp

logger = logging.getLogger(__name__)


class JobDefinition(Struct, frozen=True):
    """The parameters of a job. An interrupted crawl resumes only with an equal definition."""

    command: str
    access: AccessContext
    plans: list[SavedPlan]
    is_retry: bool = False
    record_processors: tuple[str, ...] = ()

    @property
    def steps(self) -> set[str]:
        return {step for plan in self.plans for step in plan.steps}


class CrawlState(Struct):
    definition: JobDefinition
    index_id: str
    info: CrawlInfo
    started_at: str
    # The phase that began last, and whether it added tasks to the frontier.
    phase: str = ""
    has_phase_tasks: bool = False


class CrawlSession:
    """Owns `mirror`, and closes it in `close`. Call `start` before any other method."""

    def __init__(self, mirror: Mirror, job_directory: Path | None, name: str) -> None:
        self.mirror = mirror
        with ExitStack() as stack:
            stack.enter_context(mirror)
            self.frontier = Frontier(job_directory or mirror.state_directory / JOBS_DIRECTORY, name)
            stack.callback(self.frontier.close)
            self.close = stack.pop_all().close
        self.is_finished = False
        # Of this process: the records by resource as they arrived, and the tasks that were finished.
        self.record_counts: Counter[str] = Counter()
        self.finished_task_count = 0
        self._diffs: dict[int, list[RecordDiff]] = {}

    def start(self, definition: JobDefinition, create_info: Callable[[int], CrawlInfo], may_resume: bool) -> None:
        """Resume the job in the frontier, or start a crawl with the info that `create_info` returns for its number."""
        stored = self.frontier.load_value(CrawlState) if may_resume else None
        # A new crawl reads every file, so that it also repairs damage that left a file's size and times unchanged.
        synchronize_index(self.mirror, verify_checksums=definition.command == "crawl" and not stored)
        if stored and not self._can_resume(stored, definition):
            logger.warning(
                "The interrupted crawl had another mirror, account, options or pipelines, so a new one starts"
            )
            stored = None
        self.is_resumed = stored is not None
        self.state = stored or self._create_state(definition, create_info)
        self.mirror.index.crawl_number = self.mirror.run.crawl_number = self.state.info.number
        self.mirror.run.account = definition.access.account

    def _can_resume(self, stored: CrawlState, definition: JobDefinition) -> bool:
        info, position = self.mirror.index_info, self.frontier.load_value(FrontierPosition)
        is_latest = all(info.crawls_by_step.get(step) == stored.info.number for step in definition.steps)
        # An index that is behind the frontier was restored from an older copy.
        is_same_index = stored.index_id == info.id and (not position or position.commit_count <= info.commit_count)
        return stored.definition == definition and info.account == definition.access and is_latest and is_same_index

    def _create_state(self, definition: JobDefinition, create_info: Callable[[int], CrawlInfo]) -> CrawlState:
        mirror, info = self.mirror, self.mirror.index_info
        number = max([mirror.state.header.crawl_count, *info.crawls_by_step.values()]) + 1
        if info.account != definition.access:
            info.crawls_by_step = {}
        mirror.index.delete_other_crawls(info.crawls_by_step.values())
        info.crawls_by_step |= dict.fromkeys(definition.steps, number)
        info.account, info.is_restore_detected = definition.access, False
        state = CrawlState(definition, info.id, create_info(number), get_current_timestamp())
        mirror.commit_index()
        self.frontier.reset()
        self.frontier.save_checkpoint(state)
        return state

    def set_workflow(self, workflow: Workflow) -> None:
        self.workflow = workflow
        self.frontier.set_task_types(each for transport in workflow.transports for each in transport.task_types)
        self._dispatcher = Dispatcher(self.frontier, workflow.transports)

    def has_reached_phase(self, name: str) -> bool:
        names = [phase.name for phase in self.workflow.phases]
        return self.is_finished or self.state.phase in names[names.index(name) :]

    def lease_batch(self) -> TaskBatch | None:
        while not self.is_finished and not self.frontier.task_count:
            self._begin_next_phase()
        return None if self.is_finished else self._dispatcher.lease_batch()

    def _begin_next_phase(self) -> None:
        if not (phase := self.workflow.get_next_phase(self.state.phase, self.state.has_phase_tasks)):
            self.frontier.reset()
            self.is_finished = True
            return
        tasks = iter(phase.begin() or ())
        first_tasks = list(islice(tasks, 1))
        self.state.phase, self.state.has_phase_tasks = phase.name, bool(first_tasks)
        self.frontier.save_checkpoint(self.state, chain(first_tasks, tasks))

    def parse_response(self, batch: TaskBatch, response: ApiResponse) -> ResponseBatch:
        return self._process_batch(batch.transport.parse_response(batch, response))

    async def execute_batch(self, batch: TaskBatch) -> ResponseBatch:
        return self._process_batch(await batch.transport.execute_batch(batch))

    def _process_batch(self, batch: ResponseBatch) -> ResponseBatch:
        for process in self.workflow.batch_processors:
            process(batch)
        return batch

    def deduplicate_records(self, batch: ResponseBatch) -> None:
        """Remove the records that this crawl has already returned. Only the others are written by `commit_batches`."""
        diffs = [compare_records(self.mirror, records, self.state.info.number) for records in batch.record_batches]
        self._diffs[batch.tasks[0].id] = diffs

    async def commit_batches(self, batches: Sequence[ResponseBatch]) -> None:
        """Write the files, the index and the frontier in that order. A kill in between makes these tasks run again."""
        diffs = [self._diffs.pop(batch.tasks[0].id, []) for batch in batches]
        gaps = [gap for batch in batches for gap in batch.gaps]
        effects = [effect for batch in batches for effect in batch.effects]
        effects += [effect for batch in batches for each in batch.dropped_batches for effect in list_drop_effects(each)]
        commit = Commit(self.mirror, self.state.info, list(chain.from_iterable(diffs)), gaps, effects)
        if commit.has_file_changes:
            await asyncio.to_thread(commit.write_files)
        commit.finish()
        self.frontier.acknowledge_batches(batches, FrontierPosition(self.mirror.index_info.commit_count))
        for batch, batch_diffs in zip(batches, diffs, strict=True):
            batch.is_committed = True
            self._dispatcher.release_batch(batch.tasks)
            self.finished_task_count += len(batch.tasks)
            for records, diff in zip(batch.record_batches, batch_diffs, strict=False):
                records.written_keys = diff.written_keys
                self.record_counts[records.resource] += len(records.records)


def discard_databases(
    root: Path, configured_state_directory: Path | None, job_directory: Path | None, name: str
) -> None:
    """Delete the index and the job state, one of which is damaged. The next run rebuilds the index from the files."""
    if description := read_description(root):
        state_directory = get_state_directory(root, description[0], configured_state_directory)
        with acquire_lock(root / LOCK_FILE, str(root)):
            database.remove_database(state_directory / INDEX_FILE)
            database.remove_database(get_frontier_path(job_directory or state_directory / JOBS_DIRECTORY, name))
