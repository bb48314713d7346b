"""Detects the changes that a sync's `updatedAfter` does not return: deletions, volatile fields and restores."""

from collections.abc import Iterator
from datetime import datetime
from heapq import nlargest
from itertools import batched

from msgspec.structs import replace

from copima.core.tasks import ResponseBatch, SchedulingInfo, Task
from copima.gitlab.graphql.builder import Nesting
from copima.gitlab.graphql.complexity import Fragment, format_literal
from copima.gitlab.graphql.handlers import CountHandler, ListServices, PageHandler, raise_if_timed_out
from copima.gitlab.graphql.response import TaskError, TaskResponse
from copima.gitlab.graphql.tasks import (
    PROBE_SCHEDULING,
    CountRows,
    FetchPage,
    GraphQLTask,
    ListReference,
    PagePosition,
    PageTask,
    PlanPages,
)
from copima.gitlab.resources import RESOURCES
from copima.gitlab.resources.sources import get_source_name
from copima.steps.base import Handlers
from copima.storage.index import RecordIndex
from copima.storage.lines import hash_volatile_fields
from copima.storage.state import MirrorState
from copima.streams import InvalidateStream, StreamKey, StreamMetadata, SyncMode, UpdateAttempt

IIDS_PER_TASK = 10
# Every list of these resources has the argument `iids` and the order UPDATED_DESC.
THREAD_RESOURCES = ("issues", "merge_requests")
NEWEST_FIRST = {"sort": "UPDATED_DESC"}
# How many of the newest records a sync checks for a restore.
RESTORE_CHECK_COUNT = 5


class CountAndCheckLatestUpdate(GraphQLTask, frozen=True):
    """Count all rows of a list and, unless its latest `updatedAt` is before `target`'s bound, fetch the changed ones.

    It opens the list once, where a count of all rows and one of the changed rows open it twice.
    """

    is_probe = True


class FetchVolatileFields(PageTask, frozen=True):
    def create_page_task(self, position: PagePosition, max_page_size: int, priority: int | None = None) -> PageTask:
        return self.create_follow_up(position=position, max_page_size=max_page_size, priority=priority)


class CheckNewestRecord(GraphQLTask, frozen=True):
    """Count one stored record with its `updatedAt` as the lower bound. A restore from a backup makes that 0."""


def create_incremental_tasks(target: ListReference, *, has_since: bool, has_records: bool) -> Iterator[Task]:
    """Yield the tasks that detect changes in `target`, which has the argument `updatedAfter`.

    A deletion changes the count of all rows, unless --since has excluded some of them from the mirror. Each project is
    counted separately, because in a group's count a backdated addition to another project would cancel it out.
    """
    connection = target.source.connection
    is_probably_empty = not has_records or bool(connection.variant)
    if not has_since and (target.source.resource.name in THREAD_RESOURCES or is_probably_empty):
        yield CountAndCheckLatestUpdate(target, scheduling=PROBE_SCHEDULING)
    else:
        yield PlanPages(target, scheduling=PROBE_SCHEDULING)
        if not has_since:
            yield CountRows(replace(target, args={}), scheduling=PROBE_SCHEDULING)
    if connection.volatile_fields and has_records:
        yield FetchVolatileFields(replace(target, args={"state": "opened"}), scheduling=SchedulingInfo(priority=1))


def create_restore_checks(state: MirrorState, index: RecordIndex) -> Iterator[Task]:
    """Yield checks of the incremental streams' newest records, since a restore loses the latest changes first."""
    attempts = index.iterate_attempts(THREAD_RESOURCES)
    views = (
        (key, state.get_stream(*key).views[-1]) for key, attempt in attempts if attempt.mode == SyncMode.INCREMENTAL
    )
    newest = [(view.metadata.newest_record, key) for key, view in views if view.metadata.newest_record]
    for (updated_at, iid), key in nlargest(RESTORE_CHECK_COUNT, newest):
        args = {"iids": format_literal([iid]), "updatedAfter": format_literal(updated_at)}
        yield CheckNewestRecord(ListReference(_get_primary_source_name(key.resource), key.area_id, args=args))


def _get_primary_source_name(resource: str) -> str:
    return get_source_name(RESOURCES[resource], RESOURCES[resource].sources[0])


def create_change_handlers(services: ListServices, index: RecordIndex) -> Handlers:
    return Handlers(
        graphql={
            CountAndCheckLatestUpdate: _LatestUpdateHandler(services),
            FetchVolatileFields: _VolatileFieldHandler(services, index),
            CheckNewestRecord: _NewestRecordHandler(services),
        },
        batch_processors=[_report_newest_records],
    )


def _report_newest_records(batch: ResponseBatch) -> None:
    for records in (record_batch for record_batch in batch.record_batches if record_batch.resource in THREAD_RESOURCES):
        versions = ((r["updatedAt"], str(r["iid"])) for r in records.records if r.get("updatedAt") and r.get("iid"))
        if newest := max(versions, default=None):
            batch.effects.append(
                UpdateAttempt(StreamKey(records.area_id, records.resource), StreamMetadata(newest_record=newest))
            )


class _LatestUpdateHandler(CountHandler[CountAndCheckLatestUpdate]):
    """Handles the update check. If a list cannot be sorted by `updatedAt`, only a count of 0 proves no change."""

    def build_selection(
        self, task: CountAndCheckLatestUpdate, alias: str, page_size: int, nesting: Nesting
    ) -> Fragment:
        target = task.target
        args = self._builder.capabilities.filter_arguments(target.source.connection.field, NEWEST_FIRST)
        if args and target.source.resource.name in THREAD_RESOURCES:
            return self._builder.select_count(replace(target, args=args), alias, Fragment("updatedAt", 1))
        return self._builder.select_count(replace(target, args={}), alias)

    def parse_response(self, task: CountAndCheckLatestUpdate, response: TaskResponse, batch: ResponseBatch) -> None:
        if not (node := self._get_connection(task, response, batch)):
            return
        self.handle_count(task, row_count := int(node.value["count"]), batch)
        # The row is missing if it is hidden from this account.
        latest = ((node.value.get("nodes") or [None])[0] or {}).get("updatedAt")
        since = task.target.args["updatedAfter"].strip('"')
        if row_count and not (latest and datetime.fromisoformat(latest) < datetime.fromisoformat(since)):
            batch.next_tasks.append(PlanPages(task.target, scheduling=PROBE_SCHEDULING))

    def handle_missing_count(self, task: CountAndCheckLatestUpdate, page_size: int, batch: ResponseBatch) -> None:
        batch.next_tasks.append(PlanPages(task.target, scheduling=PROBE_SCHEDULING))
        batch.next_tasks.append(CountRows(replace(task.target, args={}), scheduling=PROBE_SCHEDULING))


class _NewestRecordHandler(CountHandler[CheckNewestRecord]):
    def handle_count(self, task: CheckNewestRecord, row_count: int, batch: ResponseBatch) -> None:
        if not row_count:  # the full listing then determines whether it was deleted or reverted
            batch.effects.append(InvalidateStream(task.stream))

    def handle_missing_count(self, task: CheckNewestRecord, page_size: int, batch: ResponseBatch) -> None:
        pass


class _VolatileFieldHandler(PageHandler[FetchVolatileFields]):
    def __init__(self, services: ListServices, index: RecordIndex) -> None:
        super().__init__(services)
        self._index = index

    def build_selection(self, task: FetchVolatileFields, alias: str, page_size: int, nesting: Nesting) -> Fragment:
        names = ["id", "iid", *task.target.source.connection.volatile_fields]
        return self._builder.select_page(task.target, task.position, alias, page_size, nesting, names)

    def parse_response(self, task: FetchVolatileFields, response: TaskResponse, batch: ResponseBatch) -> None:
        if not (node := self._get_connection(task, response, batch)):
            return
        raise_if_timed_out(node)
        rows = [row.value for row in self._list_rows(task, node, response)]
        if node.errors or None in rows:
            raise TaskError("some rows have errors")
        stored = self._index.find_rows(task.stream, (row["id"] for row in rows))
        changed_iids = [
            row["iid"]
            for row in rows
            if (old := stored.get(row["id"]))
            and old.hash
            and old.volatile_hash != hash_volatile_fields(task.stream.resource, row)
        ]
        for iids in batched(changed_iids, IIDS_PER_TASK, strict=False):
            target, position = (
                replace(task.target, args={"iids": format_literal(iids)}),
                PagePosition(remaining_row_count=len(iids)),
            )
            batch.next_tasks.append(FetchPage(target, position, scheduling=task.inherit_scheduling()))
        self._services.paginator.schedule_next_page(task, response.page_size, node.value, batch)

    def handle_error(self, task: FetchVolatileFields, page_size: int, error: TaskError, batch: ResponseBatch) -> None:
        batch.effects.append(InvalidateStream(task.stream))
