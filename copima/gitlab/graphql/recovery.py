"""Recovers the readable fields of a page with failing rows.

One failing field makes its whole row null, or fails the whole request. So the page is fetched again for its keys alone,
and then for successively smaller sets of fields, until each row lacks only the fields that fail for it. If even a row's
key fails, the row is skipped.
"""

from collections.abc import Sequence

from copima.core.tasks import ResponseBatch
from copima.gitlab.graphql.builder import IDS_ONLY_PREFIX, Nesting, is_work_item_field
from copima.gitlab.graphql.complexity import Fragment
from copima.gitlab.graphql.handlers import PageHandler, list_failed_fields, raise_if_timed_out
from copima.gitlab.graphql.parser import RowParser, get_gap_key
from copima.gitlab.graphql.response import MAX_DETAIL_LENGTH, ResponseNode, TaskError, TaskResponse
from copima.gitlab.graphql.tasks import FetchPageFields, FetchPageKeys, RecoveryTask, SkipRow
from copima.gitlab.resources.types import Nested
from copima.records import Record

type FieldSets = Sequence[tuple[str, ...]]


class _RecoveryHandler[T: RecoveryTask](PageHandler[T]):
    def get_page_sizes(self, tasks: Sequence[T], row_limit: float) -> range:
        return range(tasks[0].max_page_size, tasks[0].max_page_size + 1)

    def get_nestings(self, task: T) -> Sequence[Nesting]:
        return super().get_nestings(task)[:1]

    def estimate_row_count(self, tasks: Sequence[T], page_size: int) -> float:
        return 2 * len(tasks)

    def build_selection(self, task: T, alias: str, page_size: int, nesting: Nesting) -> Fragment:
        return self._builder.select_page(task.target, task.position, alias, page_size, nesting, self._list_fields(task))

    def _list_fields(self, task: T) -> list[str]:
        return [task.target.source.connection.selection.key]

    def _fetch_or_store(self, task: T, records: dict[str, Record], field_sets: FieldSets, batch: ResponseBatch) -> None:
        if records and field_sets:
            batch.next_tasks.append(
                task.create_step(FetchPageFields, records=records, pending_field_sets=tuple(field_sets))
            )
            return
        parser = RowParser(self._builder, task.target, batch)
        for record in records.values():
            parser.parse_row(parser.sort_fields(record))


class PageKeysHandler(_RecoveryHandler[FetchPageKeys]):
    def parse_response(self, task: FetchPageKeys, response: TaskResponse, batch: ResponseBatch) -> None:
        if not (node := self._get_connection(task, response, batch)):
            return
        raise_if_timed_out(node)
        rows, selection = self._list_rows(task, node, response), task.target.source.connection.selection
        if _has_transient_errors(rows) and batch.retry_task(task):
            return
        if null_rows := [row for row in rows if row.value is None]:
            error = null_rows[0].first_error
            batch.add_gap(task, "failed", f"{len(null_rows)} rows cannot be read: {error.detail if error else 'null'}")
        self._services.paginator.schedule_next_page(task, task.max_page_size, node.value, batch)
        records = {
            key: row.value for row in rows if row.value and (key := row.value[selection.key]) not in task.stored_keys
        }
        fields = self._builder.get_fields(task.target).items()
        names = [name for name, field in fields if name != selection.key and not is_work_item_field(selection, field)]
        self._fetch_or_store(task, records, split_fields(names, task.suspect_fields, should_halve=False), batch)

    def handle_error(self, task: FetchPageKeys, page_size: int, error: TaskError, batch: ResponseBatch) -> None:
        is_single = task.target.source.connection.is_single
        if task.max_page_size > 1:
            batch.next_tasks.append(task.copy_for_retry(max_page_size=task.max_page_size // 4 or 1))
        elif (is_single or task.is_list_responsive) and batch.retry_task(task):
            pass
        elif is_single:
            batch.add_gap(task, "failed", error.detail)
        else:
            batch.next_tasks.append(
                task.create_step(SkipRow, error_detail=error.detail, is_final=task.is_list_responsive)
            )


class SkipRowHandler(_RecoveryHandler[SkipRow]):
    def is_last_resort(self, task: SkipRow) -> bool:
        return True

    def _list_fields(self, task: SkipRow) -> list[str]:
        return []

    def parse_response(self, task: SkipRow, response: TaskResponse, batch: ResponseBatch) -> None:
        if not (node := self._get_connection(task, response, batch)):
            return
        raise_if_timed_out(node)
        if task.is_final:
            batch.add_gap(task, "failed", f"one row cannot be read at all: {task.error_detail}")
            self._services.paginator.schedule_next_page(task, task.max_page_size, node.value, batch)
        else:
            batch.next_tasks.append(task.create_step(FetchPageKeys, is_list_responsive=True))

    def handle_error(self, task: SkipRow, page_size: int, error: TaskError, batch: ResponseBatch) -> None:
        batch.add_gap(task, "failed", error.detail)


class PageFieldsHandler(_RecoveryHandler[FetchPageFields]):
    def _list_fields(self, task: FetchPageFields) -> list[str]:
        return [*super()._list_fields(task), *task.pending_field_sets[0]]

    def parse_response(self, task: FetchPageFields, response: TaskResponse, batch: ResponseBatch) -> None:
        if node := self._get_connection(task, response, batch):
            rows = self._list_rows(task, node, response)
            if not (len(task.pending_field_sets[0]) == 1 and _has_transient_errors(rows) and batch.retry_task(task)):
                self._merge_fields(task, rows, "", batch)

    def handle_error(self, task: FetchPageFields, page_size: int, error: TaskError, batch: ResponseBatch) -> None:
        """Retry the request if it selects a single field. Split a set of several fields instead."""
        (name, *others), connection = task.pending_field_sets[0], task.target.source.connection
        failures, is_first_attempt = self._services.field_failures, not task.scheduling.attempt_count
        if not others and error.status == 500 and (service := connection.required_services.get(name)):
            if not (is_first_attempt and batch.retry_task(task)):
                self._builder.capabilities.disable_field(connection.selection.type, name, service)
                self._fetch_or_store(task, task.records, task.pending_field_sets[1:], batch)
            return
        is_known_failure = is_first_attempt and name in failures.list_failing_fields(task.target)
        should_retry = not (others or name.startswith(IDS_ONLY_PREFIX) or is_known_failure)
        if should_retry and is_first_attempt:
            failures.record_failure(task.target, name)
        if not (should_retry and batch.retry_task(task)):
            self._merge_fields(task, [], error.detail, batch)

    def _merge_fields(self, task: FetchPageFields, rows: list[ResponseNode], detail: str, batch: ResponseBatch) -> None:
        (requested, *field_sets), records = task.pending_field_sets, dict(task.records)
        key_field, fields = task.target.source.connection.selection.key, self._builder.get_fields(task.target)
        names = [name for each in requested if (name := each.removeprefix(IDS_ONLY_PREFIX)) in fields]
        for row in (row for row in rows if row.value and row.value[key_field] in records):
            failed_fields = list_failed_fields([row])
            values = {name: row.value[name] for name in names if name in row.value and name not in failed_fields}
            records[row.value[key_field]] = values | records[row.value[key_field]]
        missing = [name for name in names if any(name not in record for record in records.values())]
        if len(missing) > 1 or (missing and len(requested) > 1):
            field_sets[:0] = split_fields(missing, list_failed_fields(rows), should_halve=True)
        elif missing and _has_only_null_violations(rows):
            records = {key: {missing[0]: None} | record for key, record in records.items()}
        elif missing and not requested[0].startswith(IDS_ONLY_PREFIX):
            field = fields[missing[0]]
            if not (isinstance(field, Nested) and field.resource):  # a nested resource gets tasks of its own
                _report_missing_field(task, records, missing[0], rows, detail, batch)
                if field and "id" in (field.selection if isinstance(field, Nested) else field).fields:
                    field_sets.insert(0, (IDS_ONLY_PREFIX + missing[0],))
        self._fetch_or_store(task, records, field_sets, batch)


def _report_missing_field(
    task: RecoveryTask,
    records: dict[str, Record],
    name: str,
    rows: list[ResponseNode],
    detail: str,
    batch: ResponseBatch,
) -> None:
    errors = [error for row in rows for error in row.errors]
    is_denied = bool(errors) and all(error.is_denial for error in errors)
    detail = detail or (errors[0].message[:MAX_DETAIL_LENGTH] if errors else "the response has no value")
    for key in (key for key, record in records.items() if name not in record):
        batch.add_gap(
            task, "denied" if is_denied else "failed", f"{name}: {detail}", get_gap_key(task.target.source, key)
        )


def _has_only_null_violations(rows: Sequence[ResponseNode]) -> bool:
    errors = [error for row in rows for error in row.errors]
    return bool(errors) and all(error.is_null_violation for error in errors)


def _has_transient_errors(rows: Sequence[ResponseNode]) -> bool:
    return any((row.value is None or row.first_error) and not _has_only_null_violations([row]) for row in rows)


def split_fields(names: Sequence[str], suspects: Sequence[str], *, should_halve: bool) -> list[tuple[str, ...]]:
    """Split `names` so that each of `suspects` is a separate set. Without any, `should_halve` bisects `names`."""
    isolated = [(name,) for name in names if name in suspects]
    others = tuple(name for name in names if name not in suspects)
    sets = [others[: len(others) // 2], others[len(others) // 2 :]] if should_halve and not isolated else [others]
    return [each for each in (*sets, *isolated) if each]
