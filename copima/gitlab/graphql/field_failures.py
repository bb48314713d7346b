"""Tracks the fields that make a whole request fail. Isolating one again for each row of a list would take hours."""

from collections import Counter, defaultdict

from copima.gitlab.graphql.tasks import ListReference

MIN_CONSECUTIVE_FAILURES = 3


def _list_scopes(target: ListReference) -> tuple[tuple[str, ...], ...]:
    return (target.source_name,), (target.source_name, target.area_id)


class FieldFailureTracker:
    def __init__(self) -> None:
        # For a source in one area and in all: how many rows each field has failed for since the last successful page.
        self._failure_counts: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)

    def record_failure(self, target: ListReference, field: str) -> None:
        for scope in _list_scopes(target):
            self._failure_counts[scope][field] += 1

    def record_success(self, target: ListReference) -> None:
        for scope in _list_scopes(target):
            self._failure_counts.pop(scope, None)

    def list_failing_fields(self, target: ListReference) -> list[str]:
        """Return the fields that are presumed to fail for every row of the list `target`."""
        counters = (self._failure_counts.get(scope, Counter()) for scope in _list_scopes(target))
        return sorted(
            {field for counter in counters for field, count in counter.items() if count >= MIN_CONSECUTIVE_FAILURES}
        )
