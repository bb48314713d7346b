"""Counts a project's records for the report's tree and charts."""

from bisect import bisect_right
from collections import Counter, defaultdict

from msgspec import Struct

from copima.archive.content import MirrorContent, parse_time
from copima.records import is_group

CHARTED_RESOURCES = ("issues", "merge_requests", "commits", "pipelines")
# The exclusive upper bound of each histogram bin, in hours. The last bin is unbounded.
MERGE_TIME_BINS = {"< 1 hour": 1, "1–8 hours": 8, "8–24 hours": 24, "1–3 days": 72, "3–7 days": 168, "1–4 weeks": 672}
ISSUE_AGE_BINS = {"< 1 week": 168, "1–4 weeks": 672, "1–3 months": 2191, "3–12 months": 8766, "1–2 years": 17_532}
BIN_LABELS = {"merge": [*MERGE_TIME_BINS, "> 4 weeks"], "age": [*ISSUE_AGE_BINS, "> 2 years"]}


class ProjectStatistics(Struct, array_like=True):
    """The counts of one project. They depend only on its files, so a site build can cache them."""

    # By series, then by month or by the index of a bin. The key "" counts the records without a valid date.
    series: dict[str, dict[str, int]]
    # In seconds. Their ages depend on the time of the crawl.
    open_issue_times: list[int]
    # The resources whose files have fewer valid records than the count in the mirror's state.
    damaged_resources: list[str]


def compute_all_statistics(content: MirrorContent) -> dict[str, ProjectStatistics]:
    return {area.id: compute_statistics(content, area.id) for area in content.areas.values() if not is_group(area.id)}


def compute_statistics(content: MirrorContent, area_id: str) -> ProjectStatistics:
    series: dict[str, Counter[str]] = defaultdict(Counter)
    open_issue_times, damaged_resources = [], []
    for resource in CHARTED_RESOURCES:
        records = content.get_records(area_id, resource)
        if not content.public_view and len(records) < content.mirror.state.get_file(area_id, resource).record_count:
            damaged_resources.append(resource)
        for record in records:
            if record.get("movedTo"):  # the closed original of an issue that another project now has
                series["moved"][""] += 1
                continue
            created_at = parse_time(record.get("committed_date" if resource == "commits" else "createdAt"))
            name = str(record.get("status")).lower() if resource == "pipelines" else resource
            if name in (resource, "success", "failed"):
                series[name][f"{created_at.year:04}-{created_at.month:02}" if created_at else ""] += 1
            if created_at and resource == "issues" and record.get("state") == "opened":
                open_issue_times.append(int(created_at.timestamp()))
            elif record.get("state") == "merged":
                merged_at = parse_time(record.get("mergedAt"))
                seconds = (merged_at - created_at).total_seconds() if created_at and merged_at else None
                series["merge"]["" if seconds is None else get_bin_index(MERGE_TIME_BINS, seconds)] += 1
    return ProjectStatistics({name: dict(each) for name, each in series.items()}, open_issue_times, damaged_resources)


def get_bin_index(bins: dict[str, int], seconds: float) -> str:
    return str(bisect_right(list(bins.values()), seconds / 3600))
