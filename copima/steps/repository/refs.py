"""Lists and stages a project's refs, which determine the other repository data to fetch."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import orjson

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, SchedulingInfo, StagedValue
from copima.gitlab.http import ApiResponse
from copima.gitlab.rest import RestListHandler, RestPageTask
from copima.records import Gap, GapReason, Record

# The resources that are derived from refs, and the refs that each needs.
REQUIRED_REFS: dict[str, tuple[str, ...]] = {
    "branches": ("branches",),
    "tags": ("tags",),
    "commits": ("branches", "tags"),
    "tree": ("branches",),
    "files": ("branches",),
    "repositories": ("branches",),
    "lfs": ("branches",),
    "wiki_attachments": (),
}
type StagedErrors = dict[str, tuple[GapReason, str]]


class FetchRefs(RestPageTask, frozen=True):
    # False if the refs are fetched only for their tips.
    is_stored: bool = True


class RepositoryRefs(NamedTuple):
    area_id: str
    # Commit ids by "branches/NAME" and "tags/NAME". They are staged as the kind "tip" in the namespace `area_id`.
    tips: dict[str, str]
    default_tip: str | None
    # One of the refs' commits, which determines the fields of this server's commits.
    sample_commit: Record | None
    # By "branches" and "tags": why that list is incomplete.
    errors: StagedErrors
    # For follow-up tasks. The namespace is cleared unless one of them has this barrier.
    scheduling: SchedulingInfo


def stage_error(namespace: str, key: str, reason: GapReason, detail: str) -> StagedValue:
    return StagedValue(namespace, "error", key, orjson.dumps([reason, detail]).decode())


def read_errors(staging: StagingStore, namespace: str) -> StagedErrors:
    return {key: tuple(orjson.loads(value)) for key, value in staging.get_values(namespace, "error").items()}


def read_refs(staging: StagingStore, area_id: str, scheduling: SchedulingInfo) -> RepositoryRefs:
    tips, default_tip = staging.get_values(area_id, "tip"), staging.get_values(area_id, "default").get("")
    return RepositoryRefs(
        area_id,
        tips,
        default_tip,
        next(map(orjson.loads, staging.iterate_bodies(area_id, "sample")), None),
        read_errors(staging, area_id),
        SchedulingInfo(scheduling.priority, scheduling.barrier),
    )


def list_ref_gaps(resources: Iterable[str], refs: RepositoryRefs) -> Iterator[Gap]:
    """Yield a gap for each resource that needs a ref list that is incomplete. That list has a gap of its own."""
    for resource in resources:
        failed_lists = [name for name in REQUIRED_REFS.get(resource, ()) if name in refs.errors and name != resource]
        if failed_lists:
            reason, detail = refs.errors[failed_lists[0]]
            yield Gap(refs.area_id, resource, reason, f"the {failed_lists[0]} cannot be listed: {detail}")


def create_ref_task(area_id: str, resource: str, is_stored: bool, scheduling: SchedulingInfo) -> FetchRefs:
    return FetchRefs(f"{resource}:Project/repository/{resource}", area_id, is_stored=is_stored, scheduling=scheduling)


class RefHandler(RestListHandler[FetchRefs]):
    # Branches are created and deleted so often that an addition and a deletion can leave the total unchanged.
    trusts_total = False

    def parse_response(self, task: FetchRefs, response: ApiResponse, batch: ResponseBatch) -> None:
        super().parse_response(task, response, batch)
        batch.staged_values += [
            stage_error(task.area_id, task.stream.resource, gap.reason, gap.detail) for gap in batch.gaps
        ]
        if not task.is_stored:
            batch.gaps.clear()

    def handle_rows(self, task: FetchRefs, rows: list[Record], batch: ResponseBatch) -> None:
        for row in rows:
            if isinstance(commit := row.get("commit"), dict):  # a tag may point to a blob or a tree
                batch.staged_values.append(
                    StagedValue(task.area_id, "tip", f"{task.stream.resource}/{row['name']}", commit["id"])
                )
                if row.get("default"):
                    batch.staged_values.append(StagedValue(task.area_id, "default", "", commit["id"]))
        if commit := next((row["commit"] for row in rows if isinstance(row.get("commit"), dict)), None):
            batch.staged_values.append(StagedValue(task.area_id, "sample", "commit", body=orjson.dumps(commit)))
        if task.is_stored:
            super().handle_rows(task, rows, batch)
