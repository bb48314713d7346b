"""Applies the user's pipelines and hooks to the records of a response, before they are stored.

The children of a rejected record are rejected too, so parents are processed first. A crawl can fetch a record more than
once, but the processors receive each version only once: a processor that drops duplicates would otherwise drop the
original.
"""

import asyncio
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from enum import StrEnum
from itertools import groupby

import orjson
from xxhash import xxh3_64_hexdigest

from copima.core.session import CrawlSession
from copima.core.tasks import ResponseBatch, StagedValue
from copima.gitlab.resources import get_nesting_depth, get_parent_resources
from copima.items import create_item
from copima.pipelines.processors import ItemRunner, RecordProcessor, Rejection, apply_concurrently, convert_to_record
from copima.records import Gap, GapCode, Record, RecordBatch, get_numeric_id
from copima.spiders.mirroring import DROP_STAT_PREFIX
from copima.storage.dropping import delete_content
from copima.storage.lines import get_record_key
from copima.streams import StreamKey

# The mirror depends on these fields, and on CONTENT_FIELDS in a record that has `_file`, so they are restored.
LINK_FIELDS = ("_area", "_parent", "parent_ids", "iid")
CONTENT_FIELDS = ("_file", "id", "size", "sha256")
STAGING_NAMESPACE = "processed"


class Outcome(StrEnum):
    KEPT = "k"
    DROPPED = "d"
    FAILED = "f"


# By stream, key and hash: the outcomes of the records whose batches are not committed yet.
type PendingOutcomes = dict[tuple[StreamKey, str, str], asyncio.Future[Outcome]]


@dataclass(slots=True)
class _Entry:
    batch: RecordBatch
    stream: StreamKey
    key: str
    parent_id: str | None
    # The record as it was fetched. The processors can modify `record` in place.
    original: bytes
    hash: str
    record: Record | None
    outcome: Outcome | None = None


def _get_staging_kind(stream: StreamKey) -> str:
    return f"{stream.resource} {get_numeric_id(stream.area_id)}"


class BatchFilter:
    """Filters one batch. Call `release_outcomes` once that batch is committed or abandoned."""

    def __init__(
        self,
        session: CrawlSession,
        runner: ItemRunner,
        processors: Sequence[RecordProcessor],
        pending_outcomes: PendingOutcomes,
        batch: ResponseBatch,
    ) -> None:
        self._session, self._runner, self._processors, self._batch = session, runner, processors, batch
        self._pending_outcomes, self._own_outcomes = pending_outcomes, list[tuple[StreamKey, str, str]]()
        # By area and key, for the resources that have been processed.
        self._outcomes: dict[tuple[str, str], Outcome] = {}

    async def filter_records(self, max_concurrent_items: int) -> None:
        batches = sorted(self._batch.record_batches, key=lambda each: get_nesting_depth(each.resource))
        for _, level in groupby(batches, key=lambda each: get_nesting_depth(each.resource)):
            entries = [entry for records in level for entry in self._take_entries(records)]
            undecided = [entry for entry in entries if not entry.outcome]
            await apply_concurrently(self._process_entry, undecided, max_concurrent_items)
            self._store_outcomes(entries)
        rejected = {key for key, outcome in self._outcomes.items() if outcome != Outcome.KEPT}
        self._batch.next_tasks = [
            task
            for task in self._batch.next_tasks
            if not (task.parent_id and (task.stream.area_id, task.parent_id) in rejected)
        ]

    def release_outcomes(self) -> None:
        for identity in self._own_outcomes:
            del self._pending_outcomes[identity]

    def _take_entries(self, batch: RecordBatch) -> list[_Entry]:
        """Move the records of `batch` into entries. A duplicate, or a rejected parent's child, has a preset outcome."""
        stream, entries = StreamKey(batch.area_id, batch.resource), []
        for record in batch.records:
            key, original = get_record_key(batch.resource, record), orjson.dumps(record) + b"\n"
            entries.append(
                _Entry(batch, stream, key, record.get("_parent"), original, xxh3_64_hexdigest(original), record)
            )
        batch.records = []
        keys = (entry.key for entry in entries)
        staged = self._session.frontier.staging.get_values(STAGING_NAMESPACE, _get_staging_kind(stream), keys)
        rejected_parents = self._find_rejected_parents(stream, {entry.parent_id or "" for entry in entries} - {""})
        for entry in entries:
            if entry.parent_id in rejected_parents:
                entry.outcome, entry.record = rejected_parents[entry.parent_id], None
            elif (value := staged.get(entry.key)) and value[1:] == entry.hash:
                entry.outcome, entry.record = Outcome(value[0]), None
        return entries

    def _find_rejected_parents(self, stream: StreamKey, parent_ids: set[str]) -> dict[str, Outcome]:
        outcomes = {key: outcome for key in parent_ids if (outcome := self._outcomes.get((stream.area_id, key)))}
        earlier_ids = parent_ids - outcomes.keys()
        for resource in get_parent_resources(stream.resource) if earlier_ids else ():
            rows = self._session.mirror.index.find_rows(StreamKey(stream.area_id, resource), earlier_ids)
            outcomes |= {key: Outcome.DROPPED for key, row in rows.items() if row.hash is None}
        return {key: outcome for key, outcome in outcomes.items() if outcome != Outcome.KEPT}

    async def _process_entry(self, entry: _Entry) -> None:
        if earlier_outcome := self._pending_outcomes.get(identity := (entry.stream, entry.key, entry.hash)):
            entry.outcome, entry.record = await earlier_outcome, None
            return
        self._pending_outcomes[identity] = future = asyncio.get_running_loop().create_future()
        self._own_outcomes.append(identity)
        try:
            entry.outcome = await self._run_processors(entry)
        finally:
            future.set_result(entry.outcome or Outcome.FAILED)
        if entry.outcome != Outcome.FAILED:
            kind, value = _get_staging_kind(entry.stream), entry.outcome + entry.hash
            self._batch.staged_values.append(StagedValue(STAGING_NAMESPACE, kind, entry.key, value))

    async def _run_processors(self, entry: _Entry) -> Outcome:
        record, entry.record, stream = entry.record or {}, None, entry.stream
        names = (*LINK_FIELDS, *CONTENT_FIELDS) if "_file" in record else LINK_FIELDS
        links = {name: copy(record[name]) for name in names if name in record}
        result = await self._runner.run_processors(
            self._processors, item := create_item(stream.resource, record), stream
        )
        if not isinstance(result, Rejection):
            try:
                entry.record = _validate_record(convert_to_record(result) | links, entry)
                return Outcome.KEPT
            except (TypeError, ValueError) as error:
                description = " or ".join(processor.description for processor in self._processors)
                result = await self._runner.reject_item(
                    item, stream, Rejection(description, error.with_traceback(None))
                )
        if result.is_drop:
            self._runner.increment_stat(f"{DROP_STAT_PREFIX}/{stream.resource}")
            return Outcome.DROPPED
        # The exception's message may quote the record, which must not be written.
        detail = f"{result.description} failed with {type(result.exception).__name__}"
        detail = f"{entry.key}: {detail}" if entry.parent_id else detail
        self._batch.gaps.append(Gap(*stream, "failed", detail, entry.parent_id or entry.key, GapCode.COMPONENT_ERROR))
        return Outcome.FAILED

    def _store_outcomes(self, entries: list[_Entry]) -> None:
        dropped: dict[StreamKey, list[Record]] = {}
        for entry in entries:
            assert entry.outcome
            self._outcomes[entry.stream.area_id, entry.key] = entry.outcome
            if entry.record is not None:
                entry.batch.records.append(entry.record)
            elif entry.outcome != Outcome.KEPT:
                delete_content(self._session.mirror, entry.stream, original := orjson.loads(entry.original))
                if entry.outcome == Outcome.DROPPED:
                    dropped.setdefault(entry.stream, []).append(original)
        self._batch.dropped_batches += [RecordBatch(*stream, records) for stream, records in dropped.items()]


def _validate_record(record: Record, entry: _Entry) -> Record:
    """Return `record` with JSON values only, so that the pseudonymizer processes every written value."""
    try:
        has_same_key = get_record_key(entry.stream.resource, record) == entry.key
    except KeyError:
        has_same_key = False
    if not has_same_key:
        raise ValueError("the record's key was changed or removed")
    text = orjson.dumps(record)
    return record if text == entry.original[:-1] else orjson.loads(text)
