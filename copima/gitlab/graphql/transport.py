"""Sends GraphQL tasks in batches. A task without a usable response is retried in a smaller batch, never discarded."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar, cast

from copima.core.frontier import BUNDLE_PREFIX, RETRY_GROUP_PREFIX, Frontier
from copima.core.tasks import ResponseBatch, Task
from copima.core.transports import TaskBatch
from copima.gitlab.capabilities import is_validation_error
from copima.gitlab.graphql.batching import BatchEntry, BatchQuery, GraphQLHandlers
from copima.gitlab.graphql.handlers import CountRowsHandler, FetchPageHandler, ListServices, PlanPagesHandler
from copima.gitlab.graphql.inline_lists import InlineListHandler
from copima.gitlab.graphql.recovery import PageFieldsHandler, PageKeysHandler, SkipRowHandler
from copima.gitlab.graphql.response import NULL_ERROR, BatchResponse, TaskError, TaskResponse
from copima.gitlab.graphql.tasks import (
    CountRows,
    FetchInlineList,
    FetchPage,
    FetchPageFields,
    FetchPageKeys,
    GraphQLTask,
    PageTask,
    PlanPages,
    SkipRow,
)
from copima.gitlab.http import GRAPHQL_PATH, MAX_PAGE_SIZE, ApiRequest, ApiResponse, get_error_messages, get_errors
from copima.gitlab.splitting import split_failed_items

logger = logging.getLogger(__name__)
QUERY_TIMEOUT_SECONDS = 40  # GitLab itself aborts a query after 30
MAX_SKIPPED_BATCH_KEYS = 60
# How many tasks of a retry group or a bundle are considered for one query, and how many of those of one area.
MAX_MIXED_TASK_COUNT, MAX_BUNDLE_WIDTH = 2000, 40


def create_list_handlers(services: ListServices) -> GraphQLHandlers:
    return {
        PlanPages: PlanPagesHandler(services),
        CountRows: CountRowsHandler(services),
        FetchPage: FetchPageHandler(services),
        FetchInlineList: InlineListHandler(services.builder),
        FetchPageKeys: PageKeysHandler(services),
        SkipRow: SkipRowHandler(services),
        FetchPageFields: PageFieldsHandler(services),
    }


@dataclass(eq=False)
class QueryBatch(TaskBatch):
    query: BatchQuery | None = None

    @property
    def has_counts(self) -> bool:
        return not all(isinstance(task, PageTask) for task in self.tasks)

    @property
    def is_isolated_retry(self) -> bool:
        """True if the batch is one task isolated from a failed query. The dispatcher does not wait for its response."""
        return len(self.tasks) == 1 and bool(self.tasks[0].scheduling.retry_group)


class GraphQLTransport:
    name: ClassVar[str] = GraphQLTask.transport

    def __init__(self, services: ListServices, handlers: GraphQLHandlers, concurrency: int, timeout: float) -> None:
        """`handlers` has the handlers of the task types that the steps define."""
        self._builder, self._capabilities = services.builder, services.builder.capabilities
        self._batch_size, self._handlers = services.batch_size, {**create_list_handlers(services), **handlers}
        # GraphQL loads the database and the repository endpoints load Gitaly, so a mix reduces the load on both.
        self._share = max(1, concurrency // 2)
        self._timeout = min(timeout, QUERY_TIMEOUT_SECONDS)
        self._in_flight: dict[int, QueryBatch] = {}
        self._deferred_at: tuple[int, int] | None = None
        self._checked_lists: set[tuple[str, tuple[str, ...], int]] = set()

    @property
    def task_types(self) -> list[type[Task]]:
        return list(self._handlers)

    @property
    def has_exceeded_share(self) -> bool:
        return len(self._in_flight) >= self._share

    def release_batch(self, first_task: Task) -> None:
        self._in_flight.pop(first_task.id, None)

    def create_batch(self, frontier: Frontier) -> TaskBatch | None:
        if (moment := (frontier.versions[self.name], len(self._in_flight))) == self._deferred_at:
            return None
        query = BatchQuery(self._handlers, self._capabilities, self._batch_size.row_limit)
        skipped_count, is_full = 0, False
        for batch_key in frontier.list_batch_keys(self.name):
            is_retry_group = batch_key.startswith(RETRY_GROUP_PREFIX)
            if is_retry_group and query.entries:
                continue
            # Decode only the first task, to check whether any task with this key fits.
            (first,) = self._peek_tasks(frontier, batch_key, 1)
            if not is_retry_group and self._is_supported(first) and not query.has_room_for(first):
                skipped_count, is_full = skipped_count + 1, True
                if skipped_count == MAX_SKIPPED_BATCH_KEYS:
                    break
                continue
            is_bundle = batch_key.startswith(BUNDLE_PREFIX)
            if is_bundle and not query.has_room_for_bundle(self._peek_tasks(frontier, batch_key, MAX_BUNDLE_WIDTH)):
                is_full = True
                continue
            tasks = self._peek_tasks(
                frontier, batch_key, MAX_MIXED_TASK_COUNT if is_retry_group or is_bundle else MAX_PAGE_SIZE
            )
            if unsupported := [task for task in tasks if not self._is_supported(task)]:
                return QueryBatch(self, list(unsupported))
            if is_bundle:
                is_full |= query.add_bundle(tasks) < len(tasks)
                continue
            for similar in _group_by_batch_key(tasks) if is_retry_group else [tasks]:
                is_full |= query.add_tasks(similar) < len(similar)
            if is_retry_group:
                break
        if not query.entries or not self._is_worth_sending(query, is_full):
            self._deferred_at = moment
            return None
        batch = QueryBatch(self, [entry.task for entry in query.entries], self._build_request(query), query)
        self._in_flight[batch.tasks[0].id] = batch
        return batch

    def _peek_tasks(self, frontier: Frontier, batch_key: str, limit: int) -> list[GraphQLTask]:
        return cast(list[GraphQLTask], frontier.peek_tasks(self.name, batch_key, limit))

    def _is_supported(self, task: GraphQLTask) -> bool:
        return self._handlers[type(task)].is_supported(task)

    def _is_worth_sending(self, query: BatchQuery, is_full: bool) -> bool:
        """Return False if `query` is small and responses are in flight, whose follow-up tasks can be added to it."""
        first, awaited = query.entries[0], [batch for batch in self._in_flight.values() if not batch.is_isolated_retry]
        if not awaited or first.task.scheduling.retry_group or query.row_count >= self._batch_size.row_limit / 2:
            return True
        if first.task.scheduling.bundle or not isinstance(first.task, PageTask):
            return is_full
        if (first.task.remaining_row_count or 0) > first.page_size or first.page_size == MAX_PAGE_SIZE:
            return True  # a sequence of pages, which nothing else can shorten
        return is_full and not any(batch.has_counts for batch in awaited)

    def _build_request(self, query: BatchQuery) -> ApiRequest:
        first = query.entries[0].task
        is_last_resort = len(query.entries) == 1 and self._handlers[type(first)].is_last_resort(first)
        return ApiRequest(
            GRAPHQL_PATH,
            query.build_body(),
            use_extended_retries=is_last_resort,
            is_split_retry=bool(first.scheduling.retry_group) and not is_last_resort,
            delay=max(entry.task.scheduling.delay for entry in query.entries),
            timeout=self._timeout,
        )

    async def execute_batch(self, batch: TaskBatch) -> ResponseBatch:
        result = ResponseBatch(batch.tasks)
        for task in cast(list[GraphQLTask], batch.tasks):
            self._handlers[type(task)].handle_unsupported(task, result)
        return result

    def parse_response(self, batch: TaskBatch, response: ApiResponse) -> ResponseBatch:
        assert isinstance(batch, QueryBatch) and batch.query
        result, errors = ResponseBatch(batch.tasks), get_errors(response.data)
        are_errors_located = all(error.get("path") or NULL_ERROR.match(str(error.get("message"))) for error in errors)
        if response.error or response.status != 200 or not response.data.get("data") or not are_errors_located:
            self._handle_rejection(batch.query, response, result)
        else:
            failures = self._parse_entries(batch.query, BatchResponse(response.data["data"], errors), result)
            if any(error.is_timeout for _, error in failures):
                self._batch_size.record_timeout(batch.query.row_count)
            else:
                self._batch_size.record_response(batch.query.row_count, response.seconds)
            self._split_failed_batch(batch.query, failures, result)
        self._report_unsupported_fields(batch.query, result)
        return result

    def _parse_entries(
        self, query: BatchQuery, response: BatchResponse, result: ResponseBatch
    ) -> list[tuple[BatchEntry, TaskError]]:
        failures = []
        for entry in query.entries:
            task = entry.task
            try:
                owner = response.get_owner(entry.block_alias, task.target.area_id, entry.alias)
                if owner.value is None and not owner.errors and len(query.entries) > 1:
                    raise TaskError("its area was omitted")  # because of a smaller page limit, or it no longer exists
                task_response = TaskResponse(owner, entry.alias, entry.page_size, response.null_fields)
                self._handlers[type(task)].parse_response(task, task_response, result)
            except TaskError as error:
                failures.append((entry, error))
            except (KeyError, TypeError, AttributeError, IndexError) as error:
                logger.debug("The response for %s has an unexpected structure", task.target.source_name, exc_info=True)
                failures.append((entry, TaskError(f"the response has an unexpected structure ({error!r})")))
        return failures

    def _handle_rejection(self, query: BatchQuery, response: ApiResponse, result: ResponseBatch) -> None:
        messages = get_error_messages(response.data)
        self._capabilities.update_from_errors(
            messages, query.build_body()["query"], query.complexity, query.source_names
        )
        if any(map(is_validation_error, messages)) and self._capabilities.revision != query.capabilities_revision:
            result.add_tasks(entry.task.copy_for_retry() for entry in query.entries)
            return
        if response.is_overloaded:
            self._batch_size.record_timeout(query.row_count)
        is_timeout = response.is_overloaded or any("timed out" in message for message in messages)
        error = TaskError(response.error or response.message, is_timeout, response.status)
        self._split_failed_batch(query, [(entry, error) for entry in query.entries], result)

    def _split_failed_batch(
        self, query: BatchQuery, failures: Sequence[tuple[BatchEntry, TaskError]], result: ResponseBatch
    ) -> None:
        if failures and len(query.entries) == 1:
            ((entry, error),) = failures
            task = entry.task.copy_for_retry(str(entry.task.id))
            self._handlers[type(task)].handle_error(task, entry.page_size, error, result)
            return
        tasks = sorted((entry.task for entry, _ in failures), key=lambda task: task.target.area_id)
        parts = split_failed_items(tasks, any(error.is_timeout for _, error in failures))
        result.add_tasks(task.copy_for_retry(str(part[0].id)) for part in parts for task in part)

    def _report_unsupported_fields(self, query: BatchQuery, result: ResponseBatch) -> None:
        for task in (entry.task for entry in query.entries) if (revision := self._capabilities.revision) else ():
            target, source = task.target, task.target.source
            if (key := (source.name, target.children, revision)) not in self._checked_lists and self._is_supported(
                task
            ):
                self._checked_lists.add(key)
                row_builder = self._builder.get_row_builder(target)
                result.gaps += row_builder.list_unsupported_fields(source.connection.selection, source.resource.name)


def _group_by_batch_key(tasks: list[GraphQLTask]) -> list[list[GraphQLTask]]:
    ordered = sorted(tasks, key=lambda task: task.batch_key)
    return [list(similar) for _, similar in groupby(ordered, key=lambda task: task.batch_key)]
