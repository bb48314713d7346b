"""The output of `copima status`."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from copima.gitlab.resources import PARENT_RESOURCES, RESOURCES
from copima.planning.saved import mask_sealed_options
from copima.storage.coverage import STATUS_ORDER, describe_coverage, summarize_coverage
from copima.storage.gaps import list_gap_lines
from copima.storage.paths import GAPS_FILE
from copima.storage.reader import MirrorReader


def get_status(mirror: MirrorReader) -> dict[str, Any]:
    """Return the object that --json prints."""
    manifest, steps, record_counts = mirror.manifest, mirror.get_steps(), mirror.state.count_records()
    finished_at = min((datetime.fromisoformat(s.finished_at) for s in steps.values() if s.finished_at), default=None)
    coverage = summarize_coverage(mirror.state)
    return {
        "host": manifest.host,
        "gitlabVersion": manifest.gitlab_version,
        "account": manifest.account,
        "options": mask_sealed_options(manifest.options)
        if manifest.pseudonyms and manifest.options
        else manifest.options,
        "lastExactPass": manifest.last_full_refresh,
        "pseudonymized": bool(manifest.pseudonyms),
        "ageSeconds": finished_at and max(0, round((datetime.now(UTC) - finished_at).total_seconds())),
        "lastSequence": mirror.state.header.last_sequence,
        "steps": msgspec.to_builtins(steps),
        "records": {name: record_counts[name] for name in RESOURCES if record_counts[name]},
        "gaps": dict(Counter(gap.reason for gap in list_gap_lines(mirror.state))),
        "coverage": {name: {s: counts[s] for s in STATUS_ORDER if counts[s]} for name, counts in coverage.items()},
    }


def list_health_problems(mirror: MirrorReader, max_age_seconds: float) -> list[str]:
    """Return the reasons why `mirror` is stale or incomplete. A running crawl is not such a reason."""
    steps, state, problems = mirror.get_steps(), mirror.state, []
    for name, step in steps.items():
        if not step.finished_at:
            problems.append(f"The step {name} has never finished.")
        elif step.state not in ("complete", "running"):
            problems.append(f"The step {name} is {step.state}.")
    if failure_count := sum(gap.reason == "failed" for gap in list_gap_lines(state)):
        problems.append(f"Failed requests in {GAPS_FILE}: {failure_count:,}.")
    # A run with a narrower scope renews the times of its steps, but not those of the streams that it omits.
    fetches = [(step.finished_at, f"The step {name}") for name, step in steps.items() if step.finished_at]
    for area, resource, stream in state.iterate_streams():
        times = (state.get_checkpoint(view).attempted_at for view in stream.views)
        if resource not in PARENT_RESOURCES and (attempted_at := max(filter(None, times), default=None)):
            fetches.append((attempted_at, f"The list of {resource} of {area.path or 'the instance'}"))
    if not steps:
        problems.append("No crawl has finished.")
    elif fetches:
        fetched_at, subject = min(fetches, key=lambda fetch: datetime.fromisoformat(fetch[0]))
        if (datetime.now(UTC) - datetime.fromisoformat(fetched_at)).total_seconds() > max_age_seconds:
            problems.append(f"{subject} was last fetched at {fetched_at}, which is longer ago than --max-age.")
    return [*problems, "Run `copima sync`."] if problems else []


def format_status_lines(status: dict[str, Any]) -> list[str]:
    age = "never finished" if status["ageSeconds"] is None else f"{timedelta(seconds=status['ageSeconds'])} old"
    pseudonymized = ", pseudonymized" if status["pseudonymized"] else ""
    lines = [f"A mirror of {status['host']}, as seen by {status['account']}{pseudonymized}: {age}."]
    lines += [f"The last full refresh was at {status['lastExactPass']}."] if status["lastExactPass"] else []
    lines += [f"Option {name}: {value}" for name, value in (status["options"] or {}).items()]
    lines += [
        "Steps:",
        *(f"  {name:<24}{s['state']:>12}  {s.get('finishedAt', '')}" for name, s in status["steps"].items()),
    ]
    lines += ["Records:"]
    for name in (name for name in RESOURCES if name in status["records"] or name in status["coverage"]):
        coverage = describe_coverage(Counter(status["coverage"][name])) if name in status["coverage"] else ""
        lines += [f"  {name:<24}{status['records'].get(name, 0):>12,}  {coverage}".rstrip()]
    lines += ["Gaps:" if status["gaps"] else "Gaps: none"]
    return lines + [f"  {reason:<24}{count:>12,}" for reason, count in status["gaps"].items()]
