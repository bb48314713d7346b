"""The units of work: tasks, the batches in which they are sent, and the results that are committed together."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from copima.records import Gap, GapCode, GapReason, Record, RecordBatch
from copima.streams import StreamEffect, StreamKey

# The delay in seconds before each repetition of a task whose response had an error that may be transient.
RETRY_DELAYS = (0.3, 1.5)
# Work is measured in GraphQL rows. A separate request costs as much as the rows that it displaces.
TASK_COST, REQUEST_COST = 3, 300


class SchedulingInfo(Struct, frozen=True, omit_defaults=True, gc=False):
    priority: int = 0
    # A task that waits for its barrier becomes ready when all other tasks with that barrier are done.
    barrier: str = ""
    waits_for_barrier: bool = False
    # After a failure, the tasks of one retry group are sent apart from all others.
    retry_group: str = ""
    attempt_count: int = 0
    # The tasks of one bundle are offered to their transport together, whatever their batch keys.
    bundle: str = ""

    @property
    def delay(self) -> float:
        return RETRY_DELAYS[self.attempt_count - 1] if self.attempt_count else 0


class Task(Struct, frozen=True, tag=True, kw_only=True, omit_defaults=True):
    """The base of the tagged union that the frontier stores. A task contains no token and no request."""

    # The name of the transport that executes tasks of this type.
    transport: ClassVar[str]
    # A probe counts rows, so the amount of work is unknown until it is done.
    is_probe: ClassVar[bool] = False

    scheduling: SchedulingInfo = SchedulingInfo()
    # The frontier's row, once the task is stored.
    id: int = 0

    @property
    def stream(self) -> StreamKey:
        raise NotImplementedError

    @property
    def parent_id(self) -> str:
        """The key of the record whose children this task fetches, if it fetches children."""
        return ""

    @property
    def batch_key(self) -> str:
        """Tasks with the same key are offered to their transport together."""
        return ""

    @property
    def cost(self) -> int:
        return TASK_COST

    @property
    def remaining_cost(self) -> int:
        """The cost of this task and of those that are known to follow from it."""
        return self.cost

    def create_follow_up(self, *, priority: int | None = None, **changes: Any) -> Self:
        """Return the next task of the same type, with its retry state reset."""
        return replace(self, id=0, scheduling=self.inherit_scheduling(priority), **changes)

    def inherit_scheduling(self, priority: int | None = None, *, waits_for_barrier: bool = False) -> SchedulingInfo:
        priority = self.scheduling.priority if priority is None else priority
        return SchedulingInfo(priority, self.scheduling.barrier, waits_for_barrier)

    def copy_for_retry(self, retry_group: str | None = None, **changes: Any) -> Self:
        """Return a copy for an immediate retry in `retry_group`, by default the task's current retry group."""
        group = self.scheduling.retry_group if retry_group is None else retry_group
        return replace(
            self, id=0, scheduling=replace(self.scheduling, waits_for_barrier=False, retry_group=group), **changes
        )

    def create_next_attempt(self, **changes: Any) -> Self | None:
        """Return a copy for a delayed retry, or None if the task's attempts are exhausted."""
        if (attempt_count := self.scheduling.attempt_count + 1) > len(RETRY_DELAYS):
            return None
        scheduling = replace(self.scheduling, waits_for_barrier=False, attempt_count=attempt_count)
        return replace(self, id=0, scheduling=scheduling, **changes)


class StagedValue(NamedTuple):
    """Intermediate data that later tasks read from the staging store."""

    namespace: str
    kind: str
    key: str
    value: str = ""
    body: bytes | None = None
    sort_key: float = 0


@dataclass
class ResponseBatch:
    """The unit of commit: the records, gaps, effects and follow-up tasks from one response."""

    tasks: list[Task] = field(default_factory=list)
    record_batches: list[RecordBatch] = field(default_factory=list)
    # The records that a user's pipeline or hook has dropped, as they were fetched. Only their keys are indexed.
    dropped_batches: list[RecordBatch] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    next_tasks: list[Task] = field(default_factory=list)
    effects: list[StreamEffect] = field(default_factory=list)
    staged_values: list[StagedValue] = field(default_factory=list)
    cleared_namespaces: list[str] = field(default_factory=list)
    # The user's pipelines and hooks have processed these records in an earlier batch.
    is_filtered: bool = False
    # Called once the user's pipelines and hooks have processed the records, and before they are stored.
    after_filtering: Callable[[ResponseBatch], None] | None = None
    is_committed: bool = False

    def add_record(self, stream: StreamKey, record: Record) -> None:
        for batch in self.record_batches[-1:-6:-1]:  # threads and their children alternate
            if batch.resource == stream.resource and batch.area_id == stream.area_id:
                batch.records.append(record)
                return
        self.record_batches.append(RecordBatch(*stream, [record]))

    def add_gap(
        self, task: Task, reason: GapReason, detail: str, key: str | None = None, code: GapCode | None = None
    ) -> None:
        """Add a gap for `task`. A nested list's gap has its parent's key, so that it affects no other record."""
        if task.parent_id:
            detail, key = (f"{key}: {detail}" if key else detail), task.parent_id
        self.gaps.append(Gap(*task.stream, reason, detail, key, code))

    def add_tasks(self, tasks: Iterable[Task]) -> None:
        self.next_tasks.extend(tasks)

    def remove_children(self, parent_ids: Set[str]) -> None:
        """Remove the records that are nested in `parent_ids`, and the tasks that would fetch more of them."""
        if parent_ids:
            for batch in self.record_batches:
                batch.records = [record for record in batch.records if record.get("_parent") not in parent_ids]
            self.next_tasks = [task for task in self.next_tasks if task.parent_id not in parent_ids]

    def retry_task(self, task: Task, **changes: Any) -> bool:
        """Schedule the task's next attempt. Return False if it has none left."""
        if attempt := task.create_next_attempt(**changes):
            self.next_tasks.append(attempt)
        return attempt is not None

    def __repr__(self) -> str:
        record_count = sum(len(batch.records) for batch in self.record_batches)
        return f"<ResponseBatch: {record_count} records, {len(self.gaps)} gaps>"
