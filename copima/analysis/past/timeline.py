"""Maps a time to a position in the change log and in the run log."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from copima.exceptions import UsageError
from copima.storage.changes import ChangeSet, read_changes
from copima.storage.manifest import Manifest
from copima.storage.runs import ResourceCoverage, Run, read_runs
from copima.storage.state import StateHeader
from copima.utils.text import format_timestamp

# A mirror that is synced daily is never older than this.
MAX_FRESH_AGE = timedelta(days=2)


@dataclass(frozen=True)
class PointInTime:
    timestamp: str
    # The last change that had been committed.
    sequence: int
    # The state after the last run. None and empty if the run log lacks it, in which case the current state applies.
    coverage: ResourceCoverage | None
    manifest_fields: dict[str, Any]
    warnings: list[str]


def find_point_in_time(root: Path, header: StateHeader, manifest: Manifest, time: datetime) -> PointInTime:
    """Raise UsageError unless the mirror's content at `time` is known exactly."""
    timestamp, runs = format_timestamp(time.timestamp()), read_runs(root)
    ended_runs = [run for run in runs if run.finished_at and run.finished_at <= timestamp]
    if header.needs_log_baseline or not header.log_segments:
        _require_no_later_run(root, manifest, runs, timestamp)
        sequence = header.last_sequence
    else:
        start = min(ended_runs[-1].last_sequence, header.last_sequence) if ended_runs else 0
        sequence = _find_sequence(root, header, max(start, header.log_start - 1), timestamp)
    coverage = next((run.coverage for run in reversed(ended_runs) if run.coverage is not None), None)
    fields = next((asdict(run.manifest) for run in reversed(ended_runs) if run.manifest), {})
    return PointInTime(timestamp, sequence, coverage, fields, _list_run_warnings(runs, manifest, timestamp))


def _require_no_later_run(root: Path, manifest: Manifest, runs: list[Run], timestamp: str) -> None:
    """Raise UsageError unless all runs had finished by `timestamp`. This applies if there is no change log."""
    steps = manifest.steps.values()
    times = [step.finished_at or "" for step in steps] + [run.finished_at or "" for run in runs]
    is_settled = all(step.state not in ("running", "interrupted") for step in steps) and times and all(times)
    if not is_settled or timestamp < max(times):
        remedy = f"Pass {max(times)} or a later time" if is_settled else "Run `copima sync`, which creates one"
        raise UsageError(f"{root} has no change log, so its content at {timestamp} is unknown. {remedy}.")


def _find_sequence(root: Path, header: StateHeader, sequence: int, timestamp: str) -> int:
    change_sets = read_changes(root, header, sequence)
    for change_set in change_sets:
        if change_set.timestamp > timestamp:
            if change_set.is_baseline:
                baseline = takewhile(lambda each: each.is_baseline, chain([change_set], change_sets))
                raise _create_unknown_time_error(timestamp, list(baseline)[-1])
            if sequence < header.log_start:
                raise UsageError(
                    f"{timestamp} is before the first crawl of {root}. Pass {change_set.timestamp} or a later time."
                )
            break
        sequence = change_set.next_sequence - 1
    return sequence


def _create_unknown_time_error(timestamp: str, last_baseline: ChangeSet) -> UsageError:
    return UsageError(
        f"The mirror's content at {timestamp} is unknown: it was migrated or merged, or its change log was rebuilt, "
        f"after that time. Results are exact from {last_baseline.timestamp} on, so pass that or a later time."
    )


def _list_run_warnings(runs: list[Run], manifest: Manifest, timestamp: str) -> list[str]:
    # A purge, for example, has no result, and fetches nothing.
    started_runs = [run for run in runs if run.started_at <= timestamp and (run.result or not run.finished_at)]
    end_times = [run.finished_at for run in started_runs if run.finished_at and run.result != "interrupted"]
    end_times = end_times if runs else [step.finished_at for step in manifest.steps.values() if step.finished_at]
    warnings = []
    if started_runs and not ((run := started_runs[-1]).finished_at and run.finished_at <= timestamp):
        warnings.append(
            f"The run that began at {run.started_at} had not ended at {timestamp}, so the result is partial."
        )
    if last_end := max((end_time for end_time in end_times if end_time <= timestamp), default=None):
        age = datetime.fromisoformat(timestamp) - datetime.fromisoformat(last_end)
        if age > MAX_FRESH_AGE:
            warnings.append(f"The last run before {timestamp} ended {age.days} days earlier, at {last_end}.")
    return warnings
