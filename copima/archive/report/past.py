"""Collects the report's data for an earlier time."""

from datetime import datetime
from pathlib import Path
from typing import Any

from copima.analysis.past.mirror import PastMirror
from copima.analysis.past.timeline import find_point_in_time
from copima.archive.content import MirrorContent
from copima.archive.report.data import collect_report_data
from copima.archive.report.findings import Finding
from copima.archive.report.statistics import compute_all_statistics
from copima.storage.coverage import summarize_coverage


def collect_past_data(root: Path, time: datetime) -> dict[str, Any]:
    mirror = PastMirror(root, time)
    point = find_point_in_time(root, mirror.state.header, mirror.manifest, time)
    content = MirrorContent(mirror)
    # The state has the current checkpoints. The run log counts the lists that had not been fetched in full, but does
    # not identify them, so no list of such a resource may be shown as complete.
    past_coverage = point.coverage or {}
    for resource, counts in summarize_coverage(mirror.state, past_coverage).items():
        past_counts = past_coverage[resource]
        if any(past_counts.get(status, 0) > counts[status] for status in ("never_fetched", "filtered")):
            is_absent = past_counts.keys() == {"never_fetched"}
            content.status_limits[resource] = "never_fetched" if is_absent else "filtered"
    data = collect_report_data(content, compute_all_statistics(content), None, point.timestamp)
    for finding in data["findings"]:  # a crawl cannot change an earlier state
        finding.remedy, finding.commands = "", []
    data["findings"] += [Finding("This limits the report's accuracy.", [text.rstrip(".")]) for text in mirror.warnings]
    return data
