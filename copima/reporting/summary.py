"""Formats a run's progress line and its closing summary."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from copima.config.options import STEPS
from copima.gitlab.resources import RESOURCES
from copima.records import GapCode
from copima.reporting.result import CrawlResult
from copima.storage.runs import ChangeCounts
from copima.utils.text import format_table

MAX_LISTED_GAPS = 10


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def format_throughput(progress: Mapping[str, Any]) -> str:
    """Format the throughput in `progress`, the content of progress.yaml."""
    parts = [format_duration(progress["elapsedSeconds"])]
    if "records" in progress:
        parts.append(f"{progress['records']:,} records ({progress['recordsPerSecond']:,.0f}/s)")
    parts.append(f"{progress['requests']:,} requests ({progress['requestsPerSecond']:,.1f}/s)")
    if limit := progress.get("concurrency"):
        parts.append(f"concurrency {limit} (limited by {progress['concurrencyLimitedBy']})")
    if progress.get("secondsLeft"):
        parts.append(f"about {format_duration(progress['secondsLeft'])} left")
    return ", ".join(parts)


def list_wait_reasons(progress: Mapping[str, Any]) -> list[str]:
    return [*([progress["state"]] if progress["state"] in ("paused", "stopping") else []), *progress["waits"]]


def format_progress_line(progress: Mapping[str, Any]) -> str:
    steps = [
        name + ("" if step["percent"] is None else f" {step['percent']}%")
        for name, step in progress.get("steps", {}).items()
        if step["state"] == "running"
    ]
    return " | ".join(filter(None, (", ".join(steps), format_throughput(progress), *list_wait_reasons(progress))))


def format_summary(result: CrawlResult, request_count: int | None) -> list[str]:
    """Return the summary lines for `result`. `request_count` is None for a merge."""
    cost = "" if request_count is None else f" This run took {request_count:,} requests."
    lines = [
        *_format_record_table(result),
        f"{result.output} holds {sum(result.record_counts.values()):,} records.{cost}",
    ]
    if result.changes is not None:
        total = sum(result.changes.values(), ChangeCounts())
        lines.append(f"Changes: {total.added:,} added, {total.updated:,} updated, {total.deleted:,} deleted.")
    if result.is_incremental:
        lines.append(f"This sync fetched only changes. The last full refresh was at {result.last_full_refresh}.")
    if result.resumed_from:
        lines.append(f"This run resumed the crawl of {result.resumed_from}. Run `copima sync` for the changes since.")
    lines += [*_format_gaps(result), *result.notices]
    if result.is_finished and result.partial_steps:
        names = " and ".join(result.partial_steps)
        lines.append(f"Some areas have never had the step {names}. `copima status` shows the coverage.")
    if result.is_finished and result.is_first_crawl and not result.has_failures:
        lines.append("To check the mirror against GitLab's REST API, run `copima verify --sample 20`.")
    return [*lines, _format_conclusion(result)]


def _format_record_table(result: CrawlResult) -> Iterator[str]:
    changes = result.changes or {}
    # A column of zeros is omitted.
    optional_columns: dict[str, Mapping[str, int]] = {
        "Added": {name: counts.added for name, counts in changes.items()},
        "Updated": {name: counts.updated for name, counts in changes.items()},
        "Deleted": {name: counts.deleted for name, counts in changes.items()},
        "Gaps": Counter(gap.resource for gap in result.gaps),
    }
    columns = {heading: counts for heading, counts in optional_columns.items() if any(counts.values())}
    names = [name for name in RESOURCES if any(name in each for each in (result.record_counts, *columns.values()))]
    names.sort(key=lambda name: STEPS.index(RESOURCES[name].step))
    rows, previous_step = [("Step", "Resource", "Records", *columns)], ""
    for name in names:
        step, record_count = RESOURCES[name].step, result.record_counts.get(name, 0)
        cells = (f"{counts[name]:,}" if counts.get(name) else "" for counts in columns.values())
        rows.append((step if step != previous_step else "", name, f"{record_count:,}", *cells))
        previous_step = step
    return (f"  {line}" for line in (format_table(rows, "<<>" + ">" * len(columns)) if names else ()))


def _format_gaps(result: CrawlResult) -> Iterator[str]:
    if not result.gaps:
        return
    reason_counts = Counter(gap.reason for gap in result.gaps)
    yield f"Gaps ({', '.join(f'{n:,} {reason}' for reason, n in reason_counts.items())}), all in gaps.jsonl:"
    # Unsupported fields are numerous, and must not displace a failure from the list.
    ranked = sorted(result.gaps, key=lambda gap: (gap.reason != "failed", gap.key is not None))
    for gap in ranked[:MAX_LISTED_GAPS]:
        yield f"  {gap.reason}: {' '.join(filter(None, (gap.full_path, gap.resource, gap.key)))}: {gap.detail}"
    if len(ranked) > MAX_LISTED_GAPS:
        yield f"  and {len(ranked) - MAX_LISTED_GAPS:,} more"


def _format_conclusion(result: CrawlResult) -> str:
    if not result.is_finished:
        return "The crawl is not finished. Run the same command again to resume it."
    if any(gap.code == GapCode.UNCONFIRMED_REMOVALS for gap in result.gaps):
        return "Incomplete: many areas are no longer visible. Check the token, or run again with --confirm-removals."
    if result.has_failures:
        return "Incomplete: some requests failed. Run again with --retry-failed to fetch only what is missing."
    if any(gap.reason == "failed" for gap in result.gaps):
        return "Done, but failures of earlier runs remain. Run `copima crawl --retry-failed` to fetch what is missing."
    return "Done: nothing failed."
