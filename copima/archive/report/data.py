"""Collects the data that the report's script displays."""

import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Any

from copima.archive.content import FileVersions, MirrorContent, get_area_kind, parse_time
from copima.archive.report import findings
from copima.archive.report.statistics import (
    BIN_LABELS,
    CHARTED_RESOURCES,
    ISSUE_AGE_BINS,
    ProjectStatistics,
    get_bin_index,
)
from copima.gitlab.resources import RESOURCES
from copima.records import INSTANCE, is_group
from copima.storage.coverage import STATUS_RANKS, format_status
from copima.storage.gaps import list_gap_lines
from copima.storage.reader import MirrorReader

MAX_LISTED_GAPS = 20_000
PUBLIC_NOTICE = "This site has only the records that are known to be public, so its counts can be lower than GitLab's."


def collect_report_data(
    content: MirrorContent,
    statistics: Mapping[str, ProjectStatistics],
    file_versions: Mapping[str, FileVersions] | None,
    as_of: str = "",
) -> dict[str, Any]:
    """Return the data that the report's script displays.

    `statistics` has each project of `content` by id, and `file_versions` each area and the instance. A report of the
    earlier time `as_of` has no `file_versions`.
    """
    manifest, crawl_time = content.mirror.manifest, get_crawl_time(content.mirror, as_of)
    # Most streams share a coverage, so an area has only its index in this list.
    coverage_indexes: dict[tuple[str, str, str], int] = {}
    areas = []
    for area in content.areas.values():
        record = content.area_records.get(area.id, {})
        row = [area.path, record.get("name"), get_area_kind(area), record.get("visibility"), record.get("archived")]
        if not is_group(area.id):
            project, series = statistics[area.id], statistics[area.id].series
            coverages = [_describe_stream(content, area.id, name, project, crawl_time) for name in CHARTED_RESOURCES]
            if project.open_issue_times and (fetched_at := parse_time(coverages[0][1])):
                ages = (fetched_at.timestamp() - created_at for created_at in project.open_issue_times)
                series = series | {"age": Counter(get_bin_index(ISSUE_AGE_BINS, age) for age in ages)}
            row += [series, [coverage_indexes.setdefault(coverage, len(coverage_indexes)) for coverage in coverages]]
        areas.append(row)
    data = {
        "host": manifest.host,
        "asOf": as_of,
        "crawledAt": crawl_time,
        "areas": areas,
        "resources": CHARTED_RESOURCES,
        "coverages": list(coverage_indexes),
        "binLabels": BIN_LABELS,
    }
    if content.public_view:
        return data | {"findings": [findings.Finding(PUBLIC_NOTICE)]}
    damaged_streams = {(area_id, name) for area_id, each in statistics.items() for name in each.damaged_resources}
    damaged_streams |= {
        (area.id, name)
        for area, name, stream in content.mirror.state.iterate_streams()
        if file_versions
        and name in RESOURCES
        and stream.file.size > file_versions.get(area.id, {}).get(name, (0, 0))[0]
    }
    return data | _collect_coverage(content, damaged_streams)


def get_crawl_time(mirror: MirrorReader, as_of: str) -> str:
    """Return the last time at which a crawl is known to have been running, or "" if the mirror records none."""
    times = [time for step in mirror.manifest.steps.values() for time in (step.started_at, step.finished_at)]
    times += [checkpoint.attempted_at for checkpoint in mirror.state.header.checkpoints.values()]
    limit = parse_time(as_of)
    latest_time = max((each for each in map(parse_time, times) if each and not (limit and each > limit)), default=limit)
    return latest_time.isoformat() if latest_time else ""


def _describe_stream(
    content: MirrorContent, area_id: str, resource: str, statistics: ProjectStatistics, crawl_time: str
) -> tuple[str, str, str]:
    """Return the status, the time of the last fetch and the date of --since."""
    state = content.mirror.state
    coverage = content.get_coverage(area_id, resource)
    status = content.get_status(area_id, resource) if content.public_view else coverage.status
    since = findings.get_since_date(state, area_id, resource) if status == "filtered" else ""
    fetched_at = min(filter(None, map(parse_time, (coverage.last_attempt, crawl_time))), default=None)
    status = "damaged" if resource in statistics.damaged_resources else status
    return status, fetched_at.isoformat() if fetched_at else "", since


def _collect_coverage(content: MirrorContent, damaged_streams: set[tuple[str, str]]) -> dict[str, Any]:
    mirror = content.mirror
    state, manifest = mirror.state, mirror.manifest
    table, record_counts = findings.build_coverage_table(content), state.count_records()
    tiles = []
    for resource, area_ids_by_shortfall in table.items():
        shortfalls = {key: ids for key, ids in area_ids_by_shortfall.items() if key and key.status != "unverified"}
        area_ids = {area_id for ids in shortfalls.values() for area_id in ids}
        area_ids |= {area_id for area_id, name in damaged_streams if name == resource}
        statuses = sorted({key.status for key in shortfalls}, key=STATUS_RANKS.__getitem__)
        is_absent = len(shortfalls) == len(area_ids_by_shortfall) and not record_counts[resource]
        location = findings.describe_areas(area_ids) or "the instance" * (INSTANCE in area_ids)
        is_uniform = len(statuses) == 1 and all(name != resource for _, name in damaged_streams)
        label = location and f"{format_status(statuses[0]) if is_uniform else 'incomplete'} in {location}"
        if RESOURCES[resource].file_stem == resource:
            tiles.append((resource, record_counts[resource], statuses[0] if is_absent else "", label))
    gaps = sorted(list_gap_lines(state), key=lambda gap: (STATUS_RANKS[gap.reason], gap.key is not None))
    damaged_files = [state.areas[area_id].get_file_name(name) for area_id, name in damaged_streams]
    scopes = findings.list_scope_flags(mirror)
    return {
        "gitlabVersion": manifest.gitlab_version,
        "account": manifest.account,
        "scope": "" if () in scopes else "; ".join(map(shlex.join, scopes)),
        "hasRecordHooks": state.header.has_record_hooks,
        "findings": findings.list_findings(mirror, table, damaged_files),
        "tiles": tiles,
        "unrequested": [name for name in RESOURCES if name not in table],
        "gapCount": len(gaps),
        "gaps": [(g.reason, g.resource, g.full_path, g.key, g.detail) for g in gaps[:MAX_LISTED_GAPS]],
    }
