"""Formatting of a cluster's progress and result."""

from collections.abc import Iterator, Sequence
from typing import Any

from copima.cluster.cluster import ACTIVE_STATES, ShardJob
from copima.reporting.summary import format_duration, list_wait_reasons

STATE_DESCRIPTIONS = {
    "incomplete": "Some requests failed: see its gaps.jsonl.",
    "interrupted": "It was cancelled or stopped.",
    "killed": "Its process ended without writing a final report.",
}


def _get_percent(job: ShardJob) -> int | None:
    return job.report.get("percent")


def _describe_activity(job: ShardJob) -> str:
    if job.state != "running" or "waits" not in job.report:
        return job.state
    return str(next(iter(list_wait_reasons(job.report)), None) or job.report.get("resource") or job.state)


def _sum_field(jobs: Sequence[ShardJob], name: str) -> Any:
    return sum(job.report.get(name) or 0 for job in jobs)


def format_totals(jobs: Sequence[ShardJob]) -> str:
    active_jobs = [job for job in jobs if job.state in ACTIVE_STATES]
    rate = f" ({_sum_field(active_jobs, 'requestsPerSecond'):,.1f}/s)" if active_jobs else ""
    parts = [f"{_sum_field(jobs, 'records'):,} records", f"{_sum_field(jobs, 'requests'):,} requests{rate}"]
    if all(_get_percent(job) is not None for job in jobs):
        parts.insert(0, f"{_sum_field(jobs, 'percent') // len(jobs)}%")
    if active_jobs and all(job.report.get("secondsLeft") for job in active_jobs):
        parts.append(f"about {format_duration(max(job.report['secondsLeft'] for job in active_jobs))} left")
    return ", ".join(parts)


def format_progress_line(jobs: Sequence[ShardJob]) -> str:
    shard_texts = (
        f"{job.name} {_describe_activity(job)}" + ("" if _get_percent(job) is None else f" {_get_percent(job)}%")
        for job in jobs
    )
    return f"{', '.join(shard_texts)} | {format_totals(jobs)}"


def build_progress_rows(jobs: Sequence[ShardJob]) -> list[tuple[str, str, int | None, int, str]]:
    labels = [f"{job.name} {job.node.url.partition('://')[2]}" for job in jobs]
    return [
        (label, job.state, _get_percent(job), job.report.get("records", 0), _describe_activity(job))
        for label, job in zip(labels, jobs, strict=True)
    ]


def format_summary(jobs: Sequence[ShardJob]) -> Iterator[str]:
    for job in jobs:
        yield f"Shard {job.name} on {job.node.url}: {job.state}, in {job.arguments['output']}"
        if job.state == "unreachable":
            yield f"  {job.error_message}. Check that scrapyd is running there."
        elif cause := job.error_message or STATE_DESCRIPTIONS.get(job.state):
            yield f"  {cause}"
            yield f"  Log: {job.log_url}"
