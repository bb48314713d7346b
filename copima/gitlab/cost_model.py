"""The server CPU time that a crawl costs, in milliseconds. docs/performance.md describes the measurements."""

from collections.abc import Mapping

REQUEST_MS = 45
# A thread's cost includes opening its notes and 4.5 of them. A pipeline's includes 2.5 jobs, and an area's its short
# lists with their rows.
RECORD_MS = {
    "groups": 110,
    "projects": 140,
    "users": 2.3,
    "issues": 49,
    "merge_requests": 55,
    "epics": 45,
    "pipelines": 7.5,
}
# The cost through REST, with stats. The cost through Git is negligible in comparison.
COMMIT_MS = 4
# The cost of a dry run: an area is listed, and selected again to count some of its lists.
SURVEY_MS = {"groups": 24, "projects": 42}


def estimate_seconds(record_counts: Mapping[str, int], prices: Mapping[str, float]) -> float:
    """Return the reference server's time in seconds for `record_counts` at `prices`, excluding per-request overhead."""
    return sum(count * prices.get(resource, 0) for resource, count in record_counts.items()) / 1000
