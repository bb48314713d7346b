"""Compares the fetched rows of one REST list with the stored records, and classifies each mismatch."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from copima.records import Record, get_numeric_id
from copima.verification.checks import CREATED_AT, IID, UPDATED_AT, Field, ListCheck
from copima.verification.mirror_reader import Project, StreamCoverage
from copima.verification.rest_list import RestList
from copima.verification.results import Outcome

Finding = tuple[Outcome, str]  # with its description, which is empty if no example is needed
# GitLab allocates iids consecutively. One that is this far above all others in its project was never allocated.
MAX_IID_GAP = 100
MAX_VALUE_LENGTH = 60


@dataclass
class ListComparison:
    check: ListCheck
    project: Project
    coverage: StreamCoverage
    rest_list: RestList
    records: list[Record]
    has_hooks: bool
    # For notes: the global id of the issue or merge request.
    parent_id: str | None = None
    # For a row without updated_at: True if it changed after the crawl, False if not, and None if that is unknown.
    has_changed: Callable[[str], bool | None] = lambda _: False

    def list_findings(self) -> Iterator[Finding]:
        records, rows = dict(self.check.index_records(self.records)), dict(self.check.index_rows(self.rest_list.rows))
        for key, count in Counter(str(record["id"]) for record in self.records).items():
            if count > 1:
                yield Outcome.DIFFERENT, f"id {get_numeric_id(key)} is stored {count} times"
        for key, row in rows.items():
            yield self._compare_fields(key, records[key], row) if key in records else self._classify_missing(key, row)
        extra_records = {
            key: record
            for key, record in records.items()
            if key not in rows and self.is_expected_in_list(record) and self.rest_list.covers_record(record)
        }
        if extra_records:
            yield from self._classify_extra(
                extra_records, [r for key, r in records.items() if key not in extra_records]
            )

    def is_expected_in_list(self, record: Record) -> bool:
        """Return True if the REST list, with its filters, should contain the stored `record`."""
        updated_after, updated_at = self.coverage.updated_after, UPDATED_AT.get_mirror_value(record)
        return self.check.is_listed(record) and not (updated_after and updated_at and updated_at <= updated_after)

    def _compare_fields(self, key: str, record: Record, row: Record) -> Finding:
        # A field that this GitLab version lacks is absent from the record or from the row.
        mismatches = [
            f"{field.mirror_path} is {_format_value(field.get_mirror_value(record))} in the mirror"
            f" and {_format_value(field.get_rest_value(row))} on the server"
            for field in self.check.fields
            if field.mirror_path.partition(".")[0] in record
            and field.rest_name in row
            and field.get_mirror_value(record) != field.get_rest_value(row)
        ]
        if not mismatches:
            return Outcome.EQUAL, ""
        return self._classify_mismatch(
            key, row, f"{_describe_key(key, IID.get_rest_value(row))}: {'; '.join(mismatches)}"
        )

    def _classify_missing(self, key: str, row: Record) -> Finding:
        description = f"{_describe_key(key, IID.get_rest_value(row))} is missing from the mirror"
        if any(gap.reason == "denied" and not gap.key for gap in self.coverage.gaps):
            description += ", although gaps.jsonl reports the list as denied"
        return self._classify_mismatch(key, row, description)

    def _classify_mismatch(self, key: str, row: Record, description: str) -> Finding:
        has_changed = self._has_row_changed(key, row)
        if has_changed:
            return Outcome.CHANGED, ""
        for gap in self.coverage.gaps:
            # REST has returned this row, so a gap that marks the whole list as denied is wrong or outdated.
            is_affected = gap.key and (gap.key == self.parent_id or get_numeric_id(gap.key) == key)
            if is_affected or (not gap.key and gap.reason != "denied"):
                return Outcome.UNVERIFIED, f"{description}; gaps.jsonl reports it as {gap.reason}"
        if self.has_hooks:
            return Outcome.UNVERIFIED, f"{description}; a hook or an item pipeline can be the cause"
        if has_changed is None:
            return Outcome.UNVERIFIED, f"{description}; it can have changed after the crawl"
        return Outcome.DIFFERENT, description

    def _has_row_changed(self, key: str, row: Record) -> bool | None:
        # A system note can be added without changing its thread's updatedAt, so only a full refresh fetches it.
        cutoff = self.coverage.full_refresh_at if row.get("system") else self.coverage.fetched_at
        timestamps = filter(None, (CREATED_AT.get_rest_value(row), UPDATED_AT.get_rest_value(row)))
        return any(timestamp >= cutoff for timestamp in timestamps) or self.has_changed(key)

    def _classify_extra(self, extra_records: dict[str, Record], other_records: list[Record]) -> Iterator[Finding]:
        """Classify records that the server lacks. Deletions are not logged, so only an impossible one is an error."""
        unique_field = self.check.unique_field
        value_counts: Counter[Any] = Counter()
        if unique_field:
            value_counts.update(map(unique_field.get_mirror_value, [*other_records, *extra_records.values()]))
        iids = [*map(IID.get_mirror_value, other_records), *map(IID.get_rest_value, self.rest_list.rows)]
        max_iid = max(filter(None, iids), default=None)
        for key, record in sorted(extra_records.items(), key=lambda item: IID.get_mirror_value(item[1]) or 0):
            iid = IID.get_mirror_value(record)
            description = f"{_describe_key(key, iid)} is in the mirror, but not on the server"
            if record.get("_area", self.project.id) != self.project.id:
                yield Outcome.DIFFERENT, f"{description}; it belongs to {record['_area']}"
            elif unique_field and self._is_duplicate(unique_field, record, value_counts):
                yield Outcome.DIFFERENT, f"{description}; another record has the same {unique_field.mirror_path}"
            elif iid and max_iid and iid > max_iid + MAX_IID_GAP:
                yield Outcome.DIFFERENT, f"{description}; the project's highest iid is {max_iid}"
            else:
                max_iid = max_iid and max(max_iid, iid or 0)
                yield Outcome.UNVERIFIED, f"{description}; it can have been deleted or hidden after the crawl"

    def _is_duplicate(self, unique_field: Field, record: Record, value_counts: Counter[Any]) -> bool:
        value = unique_field.get_mirror_value(record)
        return value is not None and value_counts[value] > 1 and not self.has_hooks


def _describe_key(key: str, iid: int | None) -> str:
    return f"{'id' if key.isdecimal() else 'record'} {key}" + (f" (iid {iid})" if iid else "")


def _format_value(value: Any) -> str:
    if isinstance(value, datetime):
        return value.isoformat()
    return repr(value[:MAX_VALUE_LENGTH] + "…" * (len(value) > MAX_VALUE_LENGTH) if isinstance(value, str) else value)
