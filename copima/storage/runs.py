"""The run log: one line when a run starts to change the mirror, and one when it ends."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from copima.gitlab.resources import AREA_RESOURCES
from copima.records import INSTANCE
from copima.storage.changes import ChangeSet
from copima.storage.coverage import CoverageStatus, summarize_coverage
from copima.storage.journal import Transaction
from copima.storage.lines import read_lines
from copima.storage.manifest import Manifest, StepStatus
from copima.storage.paths import RUN_LOG_FILE
from copima.storage.state import MirrorState
from copima.streams import StreamKey
from copima.utils import filesystem
from copima.utils.text import get_current_timestamp

# By reported resource: the number of areas with each status.
type ResourceCoverage = dict[str, dict[CoverageStatus, int]]


class ChangeCounts(Struct, frozen=True, omit_defaults=True):
    added: int = 0
    updated: int = 0
    deleted: int = 0

    def __add__(self, other: ChangeCounts) -> ChangeCounts:
        return ChangeCounts(self.added + other.added, self.updated + other.updated, self.deleted + other.deleted)


class ManifestFields(Struct, omit_defaults=True):
    """The fields of the manifest that a run changes, and that contain no user name and no path."""

    copima: str | None = None
    gitlab_version: str | None = None
    last_full_refresh: str | None = None
    steps: dict[str, StepStatus] = field(default_factory=dict)


class Run(Struct, omit_defaults=True):
    id: str
    command: str
    started_at: str
    # A crawl that is interrupted and resumed has one number and several runs.
    crawl_number: int = 0
    account: str = ""
    # None for a run that is in progress or was killed.
    finished_at: str | None = None
    result: Literal["complete", "incomplete", "interrupted"] | None = None
    # The last sequence number in the change log when the run ended.
    last_sequence: int = 0
    # By resource.
    changes: dict[str, ChangeCounts] = field(default_factory=dict)
    # The values at the end of the run, for queries about an earlier time. `coverage` is None if it has not changed.
    manifest: ManifestFields | None = None
    coverage: ResourceCoverage | None = None


def count_changes(
    state: MirrorState, transaction: Transaction, change_sets: Iterable[ChangeSet]
) -> dict[str, ChangeCounts]:
    """Count the changes by resource, before `transaction` is applied to `state`. An area's own record counts once."""
    upsert_counts, delete_counts = Counter[StreamKey](), Counter[StreamKey]()
    for change_set in change_sets:
        if not change_set.is_baseline and (change_set.area_id == INSTANCE or change_set.resource not in AREA_RESOURCES):
            upsert_counts[StreamKey(change_set.area_id, change_set.resource)] += len(change_set.upserts)
            delete_counts[StreamKey(change_set.area_id, change_set.resource)] += len(change_set.deletes)
    new_files = {update.stream: update.file for update in transaction.files}
    counts: dict[str, ChangeCounts] = defaultdict(ChangeCounts)
    for stream, upsert_count in upsert_counts.items():
        added_count = upsert_count  # the files of an area that returns are unchanged
        if stream in new_files:
            growth = new_files[stream].record_count - state.get_file(*stream).record_count
            added_count = min(upsert_count, max(0, growth + delete_counts[stream]))
        counts[stream.resource] += ChangeCounts(added_count, upsert_count - added_count, delete_counts[stream])
    return counts


def append_run(root: Path, run: Run) -> None:
    # The line break comes first too, so that a torn line cannot damage the next one.
    filesystem.append_to_files([(root / RUN_LOG_FILE, [b"\n", msgspec.json.encode(run), b"\n"])])


def append_run_end(root: Path, run: Run, manifest: Manifest, state: MirrorState) -> None:
    coverage = {resource: dict(counts) for resource, counts in summarize_coverage(state).items()}
    last_coverage = next((run.coverage for run in reversed(read_runs(root)) if run.coverage is not None), None)
    finished_run = replace(
        run,
        finished_at=get_current_timestamp(),
        last_sequence=state.header.last_sequence,
        manifest=ManifestFields(manifest.copima, manifest.gitlab_version, manifest.last_full_refresh, manifest.steps),
        coverage=None if coverage == last_coverage else coverage,
    )
    append_run(root, finished_run)


def read_runs(root: Path) -> list[Run]:
    """Return the latest entry of each run, oldest run first."""
    runs: dict[str, Run] = {}
    for text in read_lines(root / RUN_LOG_FILE):
        try:
            run = msgspec.json.decode(text, type=Run)
        except msgspec.DecodeError, UnicodeDecodeError:
            continue
        runs[run.id] = run
    return list(runs.values())
